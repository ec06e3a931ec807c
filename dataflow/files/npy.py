"""NumPy's .npy and .npz files, read a block at a time and never unpickled."""

from __future__ import annotations

import contextlib
import functools
import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from dataflow.errors import InputError, choices
from dataflow.files.source import File, Source
from dataflow.graph.types import NUMERIC_KINDS, Array, TokenType

_DAMAGE = (
    ValueError, OverflowError, SyntaxError, TokenError, EOFError, RuntimeError,
    zipfile.BadZipFile, zlib.error,
)  # fmt: skip


def open_npy(file: File, member: str | None = None) -> Source:
    """`member` names an array in an .npz file."""
    with _opened(file, member) as (stream, size):
        shape, _, dtype = _header(stream)
        if dtype.hasobject:
            raise ValueError("it holds Python objects")
        if dtype.kind not in NUMERIC_KINDS or not shape or min(shape) < 0:
            raise InputError(
                f"{file}: expected rows of numbers, got {dtype} of shape {shape}; "
                "save a numeric array with one token in each row"
            )
        if (needed := math.prod(shape) * dtype.itemsize) > (present := size - stream.tell()):
            raise ValueError(f"shape {shape} needs {needed:,} bytes, and it has {present:,}")
    row = TokenType(shape[1:], np.dtype(dtype.name))
    return Source(file, shape[0], row, functools.partial(_blocks, file, member))


def open_npz(file: File, port: str, asked: str | None, *, alone: bool) -> Source:
    """The array asked for, or the one named after the port, or the only one for a lone port."""
    with _refusing(file), zipfile.ZipFile(file.path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    if not names:
        raise InputError(
            f"{file}: expected an .npz file, got a zip file with no arrays; "
            "unpack it, or if it is a spreadsheet, save it as CSV"
        )
    name = asked or (names[0] if alone and len(names) == 1 else port)
    if name not in names:
        raise InputError(
            f"{file}: it has no array {name!r}; pick one for input {port!r} with "
            f"--columns {port}=NAME: {choices(name, names)}"
        )
    return open_npy(file, name)


def _blocks(file: File, member: str | None, rows: int) -> Iterator[Array]:
    with _opened(file, member) as (stream, _):
        (length, *row), by_column, dtype = _header(stream)
        if by_column and length * math.prod(row):
            yield from _transposed(stream, (length, *row), dtype, rows)
            return
        for start in range(0, length, rows):
            shape = (min(rows, length - start), *row)
            data = stream.read(math.prod(shape) * dtype.itemsize)
            yield np.frombuffer(data, dtype).reshape(shape).astype(dtype.name, copy=False)


def _transposed(
    stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any], rows: int
) -> Iterator[Array]:
    """Fortran's order scatters a row over the file, and an archive's member cannot be mapped."""
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.flush()
        for start in range(0, shape[0], rows):
            mapped = np.memmap(copy, dtype, "r", shape=shape, order="F")
            yield np.array(mapped[start : start + rows], dtype.name, order="C")


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


@contextlib.contextmanager
def _opened(file: File, member: str | None) -> Iterator[tuple[IO[bytes], int]]:
    with _refusing(file), file.path.open("rb") as whole:
        if member is None:
            yield whole, file.path.stat().st_size
            return
        with zipfile.ZipFile(whole) as archive, archive.open(f"{member}.npy") as stream:
            yield stream, archive.getinfo(f"{member}.npy").file_size


@contextlib.contextmanager
def _refusing(file: File) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise InputError(
            f"{file}: expected a .npy array of numbers, but it is truncated, pickled or in "
            f"another format ({error}); save it again with numpy.save or numpy.savez"
        ) from None
