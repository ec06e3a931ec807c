"""Arrays as raw bytes: their dtypes, their memory order, and the memory that they share."""

from __future__ import annotations

import functools
import math
import re
import sys
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.lib.array_utils import byte_bounds

from dataflow.graph.types import Array
from dataflow.streams.codec.form import Split, Unstorable

_DTYPE = re.compile(r"[<>|]([biufcSUV][1-9]\d{0,7}|[Mm]8(\[\d{0,9}[A-Za-z]{1,2}\])?)")
MOST_OVERLAP = 4096
"""How many times a view may show each byte of its memory, as sliding windows do."""


def is_raw(value: Any) -> bool:
    """Whether it is an array or a NumPy scalar that is no more than its elements' bytes.

    A subclass may hold more that matters, such as a mask, unless it says otherwise.
    """
    if type(value) is np.ndarray:
        return describe(value.dtype) is not None
    if isinstance(value, np.ndarray):
        is_plain = type(value) is np.memmap or hasattr(type(value), "stored_as_plain")
    else:
        is_plain = isinstance(value, np.generic) and type(value) is value.dtype.type
    return is_plain and describe(np.asarray(value).dtype) is not None  # "" has no width itself


@functools.lru_cache(256)
def describe(dtype: np.dtype[Any]) -> Any:
    """A dtype as JSON, or None if bytes alone would not bring its elements back."""
    if dtype.fields is not None and dtype.itemsize:
        fields = [
            [name, describe(kind.base), kind.shape, offset]
            for name in dtype.names or ()
            for kind, offset in [dtype.fields[name][:2]]
        ]
        is_whole = all(field[1] is not None for field in fields)
        return [fields, dtype.itemsize, dtype.isalignedstruct] if is_whole else None
    return dtype.str if _DTYPE.fullmatch(dtype.str) and dtype.isbuiltin != 2 else None


def dtype_of(described: Any) -> np.dtype[Any]:
    if isinstance(described, list):
        fields, size, aligned = described
        return np.dtype(
            {
                "names": [field[0] for field in fields],
                "formats": [(dtype_of(field[1]), tuple(field[2])) for field in fields],
                "offsets": [field[3] for field in fields],
                "itemsize": size,
                "aligned": aligned,
            }
        )
    if not _DTYPE.fullmatch(described):
        raise ValueError(f"{described!r:.40} is not a dtype that can be stored")
    return np.dtype(str(described))


def in_memory_order(array: Array) -> tuple[Array, list[int] | None]:
    """The array with its slowest axis first, and the transposition that undoes that.

    NumPy sums in the order of memory, so an array that came back in C order could give other bits.
    """
    if array.ndim < 2 or array.flags.c_contiguous:
        return array, None
    strides = np.empty_like(array).strides
    order = sorted(range(array.ndim), key=lambda axis: -strides[axis])
    return array.transpose(order), [order.index(axis) for axis in range(array.ndim)]


def checked(array: Array) -> Array:
    """NumPy takes any four bytes for a character, and fails later with a `SystemError`."""
    for name in array.dtype.names or ():
        checked(array[name])
    if array.dtype.kind == "U":
        codes = np.frombuffer(array.tobytes(), f"{array.dtype.byteorder}u4")
        if codes.max(initial=0) > sys.maxunicode:
            raise ValueError("an array of text has a character that is none")
    return array


def restored(stored: Array, axes: list[int] | None, writeable: bool) -> Array:
    array = stored.copy() if axes is None else stored.transpose(axes).copy("K")
    array.setflags(write=bool(writeable))
    return array


def objects(array: Array) -> Split:
    """The elements of an array of objects or of strings of any length."""
    if array.dtype not in (np.dtype("O"), np.dtype("T")):
        raise Unstorable(array, f"it has the dtype {array.dtype}; convert it with .astype")
    return [array.dtype.char, list(array.shape)], list(array.flat)


def split_objects(array: Array) -> Split:
    stored, axes = in_memory_order(array)
    label, parts = objects(stored)
    return [*label, axes, array.flags.writeable], parts


def join_objects(label: Any, parts: list[Any]) -> Array:
    char, shape, axes, writeable = label
    if char != "O" and not (char == "T" and all(type(part) is str for part in parts)):
        raise ValueError(f"{char!r:.40} is not the dtype of these elements")
    return restored(np.fromiter(parts, char, len(parts)).reshape(shape), axes, writeable)


@attrs.define(eq=False)
class SharedBytes:
    """The bytes that several arrays show. Whatever lies between their elements is zeroed."""

    data: bytearray
    offsets: dict[int, int]
    """Where each array's first element is, by its `id`."""


def shared_memories(writeable: Sequence[Array], views: Sequence[Array]) -> list[SharedBytes]:
    """Where a change to one of these arrays would show in another. The two lists may overlap."""
    if not (writeable and views):
        return []
    owners = {id(_owner(array)) for array in writeable}
    if owners.isdisjoint(map(id, map(_owner, views))):
        return []
    arrays = {id(x): x for x in (*writeable, *views) if x.size and id(_owner(x)) in owners}
    groups: list[list[Array]] = []
    end = 0
    for (low, high), _, array in sorted((byte_bounds(x), key, x) for key, x in arrays.items()):
        if array.nbytes <= MOST_OVERLAP * (high - low):
            if low >= end:
                groups.append([])
            groups[-1].append(array)
            end = max(end, high)
    return [_memory(g) for g in groups if len(g) > 1 and any(x.flags.writeable for x in g)]


def _owner(array: Any) -> Any:
    while (base := getattr(array, "base", None)) is not None:
        array = base
    return array.obj if type(array) is memoryview else array


def _memory(arrays: list[Array]) -> SharedBytes:
    start, end = byte_bounds(arrays[0])[0], max(byte_bounds(x)[1] for x in arrays)
    memory = SharedBytes(bytearray(end - start), {id(x): x.ctypes.data - start for x in arrays})
    for x in arrays:
        view(memory.data, x.dtype, x.shape, x.strides, memory.offsets[id(x)])[...] = x
    return memory


def view(
    data: bytearray, dtype: np.dtype[Any], shape: Sequence[int], strides: Sequence[int], offset: int
) -> Array:
    """NumPy checks that it stays within the data."""
    if not 0 < math.prod(map(int, shape[:64])) * dtype.itemsize <= MOST_OVERLAP * len(data):
        raise ValueError(f"a view of {len(data)} bytes has the shape {shape!r:.40}")
    if max(map(abs, [offset, *(s for s, n in zip(strides, shape, strict=True) if n > 1)])) > len(
        data
    ):
        raise ValueError(f"a view reaches past its {len(data)} bytes")
    return checked(np.ndarray(shape, dtype, data, offset, strides))
