"""A kernel's read-only data, which all its streams share.

Small constants lie in one block, beside the code. Large ones live apart, each in a blob that is
known by its content, so that regions, programs and processes hold equal weights once. The block has
a word for the address of each, which is filled in as the kernel is loaded.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from dataflow import blobs
from dataflow.kernels.cpu.layout import WORD
from dataflow.kernels.cpu.memory import aligned_bytes, whole_lines
from dataflow.kernels.ir.instructions import Array, Buffer

Store: TypeAlias = Callable[[Array], Array]
"""Gives an equal array that lies in a blob."""


def in_memory(array: Array) -> Array:
    return np.asarray(blobs.Blob.copied(blobs.digest_of(array), blobs.bytes_of(array)))


class Pool:
    def __init__(self, store: Store) -> None:
        self.weights: dict[int, Array] = {}
        """By the offset of the word for each one's address."""
        self._store = store
        self._offsets: WeakKeyDictionary[Buffer, int] = WeakKeyDictionary()
        self._small: dict[bytes, int] = {}
        self._large: dict[str, int] = {}
        self._awaiting: list[int] = []
        self._size = 0

    def place(self, buffer: Buffer) -> tuple[int, bool]:
        """Its offset in the block, and whether only its address is there. Equal ones share it."""
        assert buffer.data is not None
        if buffer not in self._offsets:
            is_large = buffer.data.nbytes >= blobs.LARGE_BYTES
            self._offsets[buffer] = (self._add_large if is_large else self._add_small)(buffer.data)
        weights = self.weights.get(offset := self._offsets[buffer])
        while weights is not None and self._awaiting:
            self.weights[self._awaiting.pop()] = weights
        return offset, weights is not None

    def following(self) -> int:
        """The offset of a word for the address of the large constant that is placed next."""
        self._awaiting.append(self.reserve(WORD))
        return self._awaiting[-1]

    def reserve(self, size: int) -> int:
        start, self._size = self._size, self._size + whole_lines(max(size, 1))
        return start

    def fill(self) -> Array:
        """The last product is followed by the first, in the next call."""
        self.weights.update((offset, self.weights[min(self.weights)]) for offset in self._awaiting)
        block = aligned_bytes(self._size)
        for content, offset in self._small.items():
            block[offset : offset + len(content)] = np.frombuffer(content, np.uint8)
        return block

    def _add_small(self, data: Array) -> int:
        if (content := data.tobytes()) not in self._small:
            self._small[content] = self.reserve(len(content))
        return self._small[content]

    def _add_large(self, data: Array) -> int:
        stored = data if blobs.blob_of(data) else self._store(data)
        if (digest := blobs.digest_of(stored)) not in self._large:
            self._large[digest] = self.reserve(WORD)
            self.weights[self._large[digest]] = stored
        return self._large[digest]


def linked(constants: Array, weights: Mapping[int, Array]) -> Array:
    """The block, with the weights' addresses in it."""
    if weights and not constants.flags.writeable:
        constants, original = aligned_bytes(len(constants)), constants
        constants[:] = original
    for offset, array in weights.items():
        constants[offset : offset + WORD].view(np.int64)[0] = array.ctypes.data
    return constants
