"""NumPy's .npy files, mapped into memory and never unpickled."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError

import numpy as np

from dataflow.errors import InputError
from dataflow.files.source import Source
from dataflow.graph.types import NUMERIC_KINDS, Array, TokenType


def open_npy(path: Path) -> Source:
    array = _mapped(path)
    if array.dtype.kind not in NUMERIC_KINDS or array.ndim == 0:
        raise InputError(
            f"file {str(path)!r}: expected rows of numbers, got {array.dtype} of shape "
            f"{array.shape}; save a numeric array with one token in each row"
        )
    row = TokenType(array.shape[1:], np.dtype(array.dtype.name))
    return Source(path, len(array), row, functools.partial(_blocks, path))


def _blocks(path: Path, rows: int) -> Iterator[Array]:
    array = _mapped(path)
    for start in range(0, len(array), rows):
        yield np.array(array[start : start + rows], array.dtype.name, order="C")


def _mapped(path: Path) -> Array:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OverflowError, SyntaxError, TokenError) as error:
        raise InputError(
            f"file {str(path)!r}: expected a .npy array of numbers, but it is truncated, pickled "
            f"or in another format ({error}); save it again with numpy.save"
        ) from None
