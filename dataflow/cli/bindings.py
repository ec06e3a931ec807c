"""Which file feeds which input, in which job."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import attrs

from dataflow.cli.models import Model
from dataflow.cli.recipe import Recipe
from dataflow.errors import InputError, choices
from dataflow.files.notes import note
from dataflow.files.raw import container_of
from dataflow.files.read import RAW_SUFFIXES, SUFFIXES
from dataflow.files.source import STANDARD
from dataflow.files.text import open_text
from dataflow.graph.types import TokenType


@attrs.frozen
class Binding:
    files: Mapping[str, str]
    """One job's files by input. A bare file comes first."""
    short_name: Path
    """That file's name, or its path within the folder that was given."""


def bind_files(
    arguments: Sequence[str],
    listed: Sequence[str],
    model: Model,
    recipe: Recipe,
    earlier_results: Collection[Path],
) -> list[Binding]:
    """A job for each bare file, each file in a bare folder, and each of `listed`."""
    for port in recipe.table.columns:
        if port and port not in model.inputs:
            raise InputError(
                f"--columns: no input is named {port!r}; {choices(port, model.inputs)}"
            )
    named, bare = _sort_arguments(arguments, model.inputs)
    if [*named.values(), *bare].count(STANDARD) > 1 or (
        len(bare) > 1 and STANDARD in named.values()
    ):
        raise InputError("standard input can be read only once; save it to a file")
    takes_raw = recipe.audio.raw or any(port.dtype is bytes for port in model.inputs.values())
    suffixes = SUFFIXES | (RAW_SUFFIXES if takes_raw else set())
    found = [each for name in (*bare, *listed) for each in _expand(name, suffixes, earlier_results)]
    fed = _bare_ports(model, recipe, named, [name for name, _ in found])
    jobs = [Binding({**dict.fromkeys(fed, name), **named}, short) for name, short in found]
    return jobs or [Binding(named, Path(Path(next(iter(named.values()), model.path)).name))]


def names_several(arguments: Sequence[str]) -> bool:
    """Whether they look like several streams, before the model's inputs are known."""
    bare = [each for each in arguments if "=" not in each or os.path.exists(each)]
    return len(bare) > 1 or any(map(os.path.isdir, bare))


def read_list(path: Path) -> list[str]:
    try:
        with open_text(path) as text:
            names = [line.strip() for line in text if line.strip()]
    except OSError as error:
        raise InputError(f"--list: cannot read {str(path)!r}: {error.strerror}") from None
    if not names or any("\0" in name for name in names):
        raise InputError(f"--list: expected a path on each line of {str(path)!r}, found none")
    return [_listed_path(name) for name in names if not name.startswith("#")]


def _listed_path(line: str) -> str:
    """Windows quotes the paths that it copies. The locale may have no code for their letters."""
    name = line[1:-1] if line[0] == line[-1] == '"' else line
    return os.fsdecode(name.encode(errors="surrogateescape"))


def _bare_ports(
    model: Model, recipe: Recipe, named: Mapping[str, str], bare: Sequence[str]
) -> list[str]:
    """A bare file feeds one input, or several if it has columns or arrays for each."""
    unbound = [port for port in model.inputs if port not in named]
    if bare and not unbound:
        raise InputError(
            f"file {bare[0]!r} has no input left to feed; the model's free inputs are "
            f"{list(model.inputs)}, and each takes one file"
        )
    fed = [port for port in unbound if port in recipe.table.columns] or unbound[:1]
    fed = unbound if all(name.lower().endswith(".npz") for name in bare) else fed
    fed = fed if bare else []
    if missing := {port: model.inputs[port] for port in unbound if port not in fed}:
        listed = ", ".join(f"{port!r} ({type_})" for port, type_ in missing.items())
        feeds = f"the file feeds input {', '.join(map(repr, fed))}, but " if bare else ""
        raise InputError(
            f"model {str(model.path)!r}: {feeds}nothing feeds {listed}; {model.remedy(missing)}"
        )
    return fed


def _expand(name: str, suffixes: set[str], skipped: Collection[Path]) -> list[tuple[str, Path]]:
    if name == STANDARD or not os.path.isdir(name):
        return [(name, Path("stdin" if name == STANDARD else Path(name).name))]
    found, others = [], []
    for path in _walk(name):
        if path.suffix.lower() not in suffixes and not _has_known_header(path):
            others.append(path)
        elif not (skipped and path.resolve() in skipped):
            found.append((str(path), path.relative_to(name)))
    if not found:
        raise InputError(
            f"folder {name!r} has no audio, array or table file; name other files one by one"
        )
    if others:
        note(
            f"folder {name!r}: {len(others):,} file(s), such as {str(others[0])!r}, are not audio, "
            "arrays or tables by suffix or header; name any that should run"
        )
    return found


def _has_known_header(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return container_of(file.read(16)) is not None
    return False


def _walk(top: str) -> Iterator[Path]:
    """In order of name, without hidden files and folders, and through links that do not loop."""

    def refuse(error: OSError) -> None:
        raise InputError(f"folder {error.filename!r}: cannot read it: {error.strerror}")

    for folder, folders, files in os.walk(top, onerror=refuse, followlinks=True):
        above = {each.resolve() for each in (Path(folder), *Path(folder).absolute().parents)}
        shown = (name for name in folders if not name.startswith("."))
        folders[:] = sorted(name for name in shown if Path(folder, name).resolve() not in above)
        yield from (Path(folder, name) for name in sorted(files) if not name.startswith("."))


def _sort_arguments(
    arguments: Sequence[str], ports: Mapping[str, TokenType]
) -> tuple[dict[str, str], list[str]]:
    named: dict[str, str] = {}
    bare: list[str] = []
    for argument in arguments:
        port, equals, file = argument.partition("=")
        if equals and port in named:
            raise InputError(
                f"{argument!r}: input {port!r} has a file already; "
                f"for a stream for each file, leave out `{port}=`"
            )
        if equals and port in ports:
            named[port] = file
        elif equals and os.path.exists(file) and not os.path.exists(argument):
            raise InputError(
                f"{argument!r}: no free input is named {port!r}; {choices(port, ports)}"
            )
        else:
            bare.append(argument)
    return named, bare
