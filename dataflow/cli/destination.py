"""Where results go. Every path is checked before any work is done."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from dataflow.errors import InputError
from dataflow.files.write import WRITERS, Output, as_numbers


def plan_targets(
    output: str, streams: Sequence[Path], ports: Collection[str], inputs: Collection[Path]
) -> list[Path]:
    """The file to write for each stream. `streams` holds the file that each is named after."""
    path = Path(output)
    if _names_folder(output, several=len(streams) > 1):
        targets = _in_folder(path, streams)
    else:
        _check_file(path, len(streams), ports)
        targets = [path]
    for target in targets:
        if target.exists() and not target.is_file():
            raise InputError(f"-o: {str(target)!r} exists and is not a file; choose another name")
        if target.exists() and any(map(target.samefile, inputs)):
            raise InputError(f"-o: {str(target)!r} is also an input; choose another name")
    return targets


def _names_folder(output: str, *, several: bool) -> bool:
    suffix = Path(output).suffix.lower()
    if output.endswith(os.sep) or os.path.isdir(output):
        return True
    return suffix not in WRITERS and (several or not suffix)


def _in_folder(folder: Path, streams: Sequence[Path]) -> list[Path]:
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    if not existing.is_dir():
        raise InputError(f"-o: expected a folder, but {str(existing)!r} is not one; choose another")
    first_with_stem: dict[str, Path] = {}
    for stream in streams:
        stem = stream.stem.casefold()  # as some file systems do
        if stem in first_with_stem:
            raise InputError(
                f"-o: {str(first_with_stem[stem])!r} and {str(stream)!r} would both be written to "
                f"{stream.stem + '.npz'!r}; rename one, or run them into separate folders"
            )
        first_with_stem[stem] = stream
    return [folder / f"{stream.stem}.npz" for stream in streams]


def _check_file(path: Path, streams: int, ports: Collection[str]) -> None:
    where, suffix = f"-o {str(path)!r}", path.suffix.lower()
    if suffix not in WRITERS:
        raise InputError(
            f"{where}: expected {', '.join(WRITERS)} or a folder, got {path.suffix}; "
            f"change the suffix, or end a folder's name with {os.sep}"
        )
    if streams > 1:
        raise InputError(f"{where} holds one stream, but there are {streams}; name a folder")
    if suffix == ".npy" and len(ports) != 1:
        raise InputError(
            f"{where} holds one output, but the model has {list(ports)}; write .npz or .csv"
        )
    if not path.parent.is_dir():
        raise InputError(f"{where}: there is no folder {str(path.parent)!r}; make it first")


def print_outputs(outputs: Sequence[Output], stream: Path | None) -> None:
    """A line for each token, which starts with the stream's file if there are several."""
    prefix = "" if stream is None else f"{_printable(str(stream))}: "
    for output in outputs:
        label = prefix + _printable(output.name)
        sys.stdout.writelines(
            f"{label}[{index}] {_shown(token)}\n" for index, token in enumerate(output.tokens)
        )


def _shown(token: Any) -> str:
    array = as_numbers(token)
    return _printable(str(token)) if array is None else " ".join(map(str, array.flat))


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)
