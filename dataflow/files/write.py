"""A stream's outputs as .npy, .npz or .csv. A file appears whole or not at all."""

from __future__ import annotations

import csv
import io
import itertools
import secrets
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import attrs
import numpy as np

from dataflow.errors import InputError
from dataflow.graph.types import NUMERIC_KINDS, Array, TokenType

_FORMULA_STARTS = ("=", "+", "-", "@")


@attrs.frozen
class Output:
    """The tokens that one output of a stream gave."""

    name: str
    type: TokenType
    tokens: Sequence[Any]


def write_outputs(path: Path, outputs: Sequence[Output]) -> None:
    """Write the format that the suffix names."""
    target = path.resolve()
    draft = target.with_name(f".dataflow-{secrets.token_hex(8)}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            WRITERS[path.suffix.lower()](file, outputs)
        draft.replace(target)
    except OSError as error:
        raise InputError(
            f"cannot write {str(path)!r}: {error.strerror or error}; choose another place"
        ) from None
    finally:
        if draft.exists():
            draft.unlink()


def as_numbers(token: Any) -> Array | None:
    """The token as an array, if it is made of numbers."""
    array = _as_array(token)
    return array if array.dtype.kind in NUMERIC_KINDS else None


def _as_array(token: Any) -> Array:
    try:
        return np.asarray(token)
    except ValueError:  # a ragged list
        return np.asarray(None)


def _write_npy(file: BinaryIO, outputs: Sequence[Output]) -> None:
    (output,) = outputs
    np.save(file, _stacked(output), allow_pickle=False)


def _write_npz(file: BinaryIO, outputs: Sequence[Output]) -> None:
    # numpy.savez would take an output named `file` or `allow_pickle` for its own argument.
    with zipfile.ZipFile(file, "w") as archive:
        for output in outputs:
            with archive.open(f"{output.name}.npy", "w", force_zip64=True) as member:
                np.save(member, _stacked(output), allow_pickle=False)


def _stacked(output: Output) -> Array:
    if not output.tokens:
        dims = [size or 0 for size in output.type.shape or ()]
        return np.empty((0, *dims), output.type.dtype if output.type.is_array else np.float32)
    if all(isinstance(token, str) for token in output.tokens):
        return np.array(output.tokens)
    arrays: list[Array] = []
    for index, token in enumerate(output.tokens):
        array = as_numbers(token)
        if array is None or (arrays and array.shape != arrays[0].shape):
            expected = f"shape {arrays[0].shape}" if arrays else "one shape"
            got = f"a {type(token).__name__}" if array is None else f"of shape {array.shape}"
            raise InputError(
                f"output {output.name!r}: an array file needs numbers of {expected}, but token "
                f"{index} is {got}; write a .csv file, or leave out -o to print the tokens"
            )
        arrays.append(array)
    return np.stack(arrays)


def _write_csv(file: BinaryIO, outputs: Sequence[Output]) -> None:
    widths = [_width(output) for output in outputs]
    with io.TextIOWrapper(file, encoding="utf-8", errors="backslashreplace", newline="") as text:
        writer = csv.writer(text)
        writer.writerow(
            _text_cell(output.name if width == 1 else f"{output.name}[{index}]")
            for output, width in zip(outputs, widths, strict=True)
            for index in range(width)
        )
        for row in itertools.zip_longest(*(map(_cells, o.tokens) for o in outputs), fillvalue=()):
            writer.writerow(
                cell
                for cells, width in zip(row, widths, strict=True)
                for cell in (*cells, *[""] * (width - len(cells)))
            )


def _width(output: Output) -> int:
    sizes = (1 if array is None else array.size for array in map(as_numbers, output.tokens))
    return max(sizes, default=output.type.size or 1)


def _cells(token: Any) -> Sequence[str]:
    array = as_numbers(token)
    return [_text_cell(str(token))] if array is None else [str(number) for number in array.flat]


def _text_cell(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    risky = text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r"))
    return f"'{text}" if risky else text


WRITERS: Mapping[str, Callable[[BinaryIO, Sequence[Output]], None]] = {
    ".npy": _write_npy,
    ".npz": _write_npz,
    ".csv": _write_csv,
}
