"""Where everything lives: constants in one pool, and each token's buffers in one row of the arena.

Buffers whose lifetimes do not overlap share a place in the row.
"""

from __future__ import annotations

import bisect
import threading
from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from dataflow.kernels.ir.instructions import Array, Buffer, Tensor

LINE = 64
"""Bytes in a cache line, and in the widest vector."""


def whole_lines(size: int) -> int:
    return -(-size // LINE) * LINE


def size_of(view: Tensor | Buffer) -> int:
    return view.size * view.dtype.itemsize


def aligned_bytes(size: int) -> Array:
    raw = np.zeros(size + LINE, np.uint8)
    start = -raw.ctypes.data % LINE
    return raw[start : start + size]


def typed_view(block: Array, offset: int, shape: Sequence[int], like: Tensor) -> Array:
    return np.ndarray(tuple(shape), like.dtype, block, offset)


class Pool:
    """The read-only data of one kernel, which all its streams share."""

    def __init__(self) -> None:
        self._offsets: WeakKeyDictionary[Buffer, int] = WeakKeyDictionary()
        self._contents: dict[bytes, int] = {}
        self._size = 0

    def offset(self, buffer: Buffer) -> int:
        """Equal buffers share a place, so weights that several steps pack are held once."""
        if buffer not in self._offsets:
            assert buffer.data is not None
            content = buffer.data.tobytes()
            if content not in self._contents:
                self._contents[content] = self.reserve(len(content))
            self._offsets[buffer] = self._contents[content]
        return self._offsets[buffer]

    def reserve(self, size: int) -> int:
        start, self._size = self._size, self._size + whole_lines(size)
        return start

    def fill(self) -> Array:
        block = aligned_bytes(self._size)
        for content, offset in self._contents.items():
            block[offset : offset + len(content)] = np.frombuffer(content, np.uint8)
        return block


def plan_row(moments: Iterable[Iterable[Tensor]]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset in a row, and the row's size, from what each moment touches."""
    touched = [dict.fromkeys(v.buffer for v in views if not v.is_constant) for views in moments]
    last_use = {buffer: time for time, buffers in enumerate(touched) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    space = _Space()
    for time, buffers in enumerate(touched):
        for buffer in buffers:
            if buffer not in offsets:
                offsets[buffer] = space.take(whole_lines(size_of(buffer)))
        for buffer in buffers:
            if last_use[buffer] == time:
                space.give_back(offsets[buffer], whole_lines(size_of(buffer)))
    # An odd number of lines, so that one buffer's rows fall in different cache sets.
    return offsets, space.size | LINE


class _Space:
    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []

    def take(self, size: int) -> int:
        for number, (start, stop) in enumerate(self._gaps):
            if stop - start >= size or stop == self.size:
                self._gaps[number : number + 1] = [(start + size, stop)] * (start + size < stop)
                self.size = max(self.size, start + size)
                return start
        self.size += size
        return self.size - size

    def give_back(self, start: int, size: int) -> None:
        if not size:
            return
        stop, number = start + size, bisect.bisect(self._gaps, (start, start))
        if number < len(self._gaps) and self._gaps[number][0] == stop:
            _, stop = self._gaps.pop(number)
        if number and self._gaps[number - 1][1] == start:
            number -= 1
            start, _ = self._gaps.pop(number)
        self._gaps.insert(number, (start, stop))


class _Arena(threading.local):
    block = np.zeros(0, np.uint8)


_ARENA = _Arena()


def arena(size: int) -> Array:
    """This thread's scratch memory, which all kernels share. Nothing in it outlives a call."""
    if len(_ARENA.block) < size:
        _ARENA.block = aligned_bytes(max(size, 2 * len(_ARENA.block)))
    return _ARENA.block
