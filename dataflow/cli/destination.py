"""Where results go. Every path is checked before any work is done."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import attrs

from dataflow.cli.bindings import Binding
from dataflow.cli.ledger import CompletedJobs
from dataflow.errors import InputError
from dataflow.files.source import STANDARD
from dataflow.files.write import FORMATS_BY_SUFFIX, WRITERS

_TEXT_FORMATS = (None, "csv", "jsonl")


@attrs.frozen
class Destination:
    """A file, a folder, or with neither, standard output."""

    format: str | None
    file: Path | None = None
    folder: Path | None = None


def find_destination(output: str | None, format_: str | None, *, several: bool) -> Destination:
    if output is None or output == STANDARD:
        format_ = format_ or (None if output is None else "raw")
        if format_ not in _TEXT_FORMATS and sys.stdout.isatty():
            raise InputError(f"{format_} is not for a terminal; pipe it, or name a file with -o")
        return Destination(format_)
    if not output:
        raise InputError("-o: expected a file or a folder, got an empty name; use . for this one")
    path, where = Path(output), f"-o {output!r}"
    by_suffix = FORMATS_BY_SUFFIX.get(path.suffix.lower())
    is_named_as_file = by_suffix or (path.suffix and not several)
    if output.endswith(os.sep) or path.is_dir() or not is_named_as_file:
        existing = next(each for each in (path, *path.parents) if each.exists())
        if not existing.is_dir():
            raise InputError(f"-o: expected a folder, but {str(existing)!r} is not one")
        return Destination(format_ or "npz", folder=path)
    if not (by_suffix or format_):
        raise InputError(
            f"{where}: expected {', '.join(f'.{name}' for name in WRITERS)} or a folder, got "
            f"{path.suffix}; change the suffix, or end a folder's name with {os.sep}"
        )
    if by_suffix and format_ not in (None, by_suffix):
        raise InputError(f"{where}: its suffix says {by_suffix}, and --format {format_}; drop one")
    return Destination(format_ or by_suffix, file=path)


def plan_targets(
    destination: Destination, bindings: Sequence[Binding], ledger: CompletedJobs | None
) -> list[Path | None]:
    if ledger is not None:
        return [ledger.folder / name for name in _names(bindings, f".{destination.format}", ledger)]
    if len(bindings) > 1 and destination.format is not None:
        where = "standard output" if destination.file is None else f"-o {str(destination.file)!r}"
        raise InputError(
            f"{where} holds one stream's file, but there are {len(bindings)}; name a folder with -o"
        )
    if destination.file is not None:
        check_parent("-o", destination.file)
    return [destination.file] * len(bindings)


def check_parent(option: str, path: Path) -> None:
    if not path.parent.is_dir():
        raise InputError(
            f"{option} {str(path)!r}: there is no folder {str(path.parent)!r}; make it first"
        )


def check_targets(targets: Iterable[tuple[str, Path]], inputs: Iterable[str | Path]) -> None:
    """Each target comes with the option that named it. None may be an input, even by a link."""
    taken = set(map(_identity, inputs)) - {None}
    seen: dict[Path, str] = {}
    for option, target in targets:
        where = f"{option}: {str(target)!r}"
        if target.exists() and not target.is_file():
            raise InputError(f"{where} exists and is not a file; choose another name")
        if _identity(target.absolute()) in taken:
            raise InputError(f"{where} is also an input; choose another name")
        if (other := seen.setdefault(target.resolve(), option)) != option:
            raise InputError(f"{where} is also given to {other}; choose another name")


def _identity(name: str | Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError, ValueError):
        status = os.fstat(sys.stdin.fileno()) if name == STANDARD else os.stat(name)
        return status.st_dev, status.st_ino
    return None


def _names(bindings: Sequence[Binding], suffix: str, ledger: CompletedJobs) -> list[str]:
    """A result keeps the name that it had. A new one takes the shortest that no other could."""
    sources = [ledger.source_of(binding.files) for binding in bindings]
    owned = ledger.names_by_source(suffix)
    taken = {name.casefold() for name in owned.values()}  # as some file systems compare them
    candidates = {
        source: [name + suffix for name in _candidates(binding, source)]
        for source, binding in zip(sources, bindings, strict=True)
        if source not in owned
    }
    wanted = collections.Counter(
        name for names in candidates.values() for name in {name.casefold() for name in names}
    )
    for source, names in candidates.items():
        free = (n for n in names if wanted[n.casefold()] == 1 and n.casefold() not in taken)
        owned[source] = next(free, names[-1])
    return [owned[source] for source in sources]


def _candidates(binding: Binding, source: str) -> list[str]:
    short, path = binding.short_name, Path(next(iter(binding.files.values()), "")).absolute()
    stem = (short.parent / short.stem).as_posix()
    above = Path(os.path.normpath(path)).parts[: -len(short.parts)][1:]
    digest = hashlib.sha256(os.fsencode(source)).hexdigest()[:12]
    return [stem, short.as_posix(), *(f"{name}/{stem}" for name in above[-1:]), f"{stem}-{digest}"]
