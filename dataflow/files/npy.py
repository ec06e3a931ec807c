"""NumPy's .npy and .npz files, read a block at a time and never unpickled."""

from __future__ import annotations

import contextlib
import functools
import math
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from tokenize import TokenError
from typing import IO, Any, TypeAlias

import numpy as np

from dataflow.errors import InputError, choices
from dataflow.files.source import File, Source
from dataflow.graph.types import NUMERIC_KINDS, Array, TokenType

_Header: TypeAlias = tuple[tuple[int, ...], bool, np.dtype[Any]]
"""The shape, whether the order is Fortran's, and the dtype."""
_COPY_BYTES = 1 << 20
_DAMAGE = (
    ValueError, OverflowError, SyntaxError, TokenError, EOFError, RuntimeError,
    zipfile.BadZipFile, zlib.error,
)  # fmt: skip


def open_npy(file: File, member: str | None = None) -> Source:
    """`member` names an array in an .npz file."""
    with _opened(file, member) as (stream, size):
        arrays = _arrays(file, stream, size)
        shape, _, dtype = next(arrays)
        length, row = shape[0], TokenType(shape[1:], np.dtype(dtype.name))
        for number, (shape, _, dtype) in enumerate(arrays, 2):
            if (other := TokenType(shape[1:], np.dtype(dtype.name))) != row:
                raise InputError(
                    f"{file}: expected the arrays appended to it to have rows of {row}, but "
                    f"array {number} has rows of {other}; save each kind in a file of its own"
                )
            length += shape[0]
    return Source(file, length, row, functools.partial(_blocks, file, member))


def _arrays(file: File, stream: IO[bytes], size: int) -> Iterator[_Header]:
    """`numpy.save` appends to an open file. Each header is given with `stream` at its rows."""
    end = 0
    while end < size or not end:
        stream.seek(end)
        if end and stream.read(len(np.lib.format.MAGIC_PREFIX)) != np.lib.format.MAGIC_PREFIX:
            raise ValueError(f"{size - end:,} bytes follow the rows that it declares")
        stream.seek(end)
        shape, _, dtype = header = _header(stream)
        if dtype.hasobject:
            raise ValueError("it holds Python objects")
        if dtype.kind not in NUMERIC_KINDS or not shape or min(shape) < 0:
            raise InputError(
                f"{file}: expected rows of numbers, got {dtype} of shape {shape}; "
                "save a numeric array with one token in each row"
            )
        if (needed := math.prod(shape) * dtype.itemsize) > (present := size - stream.tell()):
            raise ValueError(f"shape {shape} needs {needed:,} bytes, and it has {present:,}")
        end = stream.tell() + needed
        yield header


def open_npz(file: File, port: str, asked: str | None, *, alone: bool) -> Source:
    """The array asked for, or the one named after the port, or the only one for a lone port."""
    with _refusing(file), zipfile.ZipFile(file.path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        start = min((each.header_offset for each in archive.infolist()), default=0)
    if start or len(set(names)) < len(names):
        raise InputError(
            f"{file}: it was saved to more than once, so the later arrays hide the earlier; "
            "save all rows with one call of numpy.savez, or append them to a .npy file"
        )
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
    with _opened(file, member) as (stream, size):
        for (length, *row), by_column, dtype in _arrays(file, stream, size):
            if by_column and length * math.prod(row):
                yield from _transposed(stream, (length, *row), dtype, rows)
                continue
            for start in range(0, length, rows):
                shape = (min(rows, length - start), *row)
                data = stream.read(math.prod(shape) * dtype.itemsize)
                yield np.frombuffer(data, dtype).reshape(shape).astype(dtype.name, copy=False)


def _transposed(
    stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any], rows: int
) -> Iterator[Array]:
    """Fortran's order scatters a row over the file, and an archive's member cannot be mapped."""
    with tempfile.TemporaryFile() as copy:
        size = math.prod(shape) * dtype.itemsize
        for start in range(0, size, _COPY_BYTES):
            copy.write(stream.read(min(_COPY_BYTES, size - start)))
        copy.flush()
        for start in range(0, shape[0], rows):
            mapped = np.memmap(copy, dtype, "r", shape=shape, order="F")
            yield np.array(mapped[start : start + rows], dtype.name, order="C")


def _header(stream: IO[bytes]) -> _Header:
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
