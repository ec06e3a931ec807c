"""States that grow by appending, such as a decoder's KV cache.

Such a state's value is a read-only view of the start of some storage. A step writes the new rows
after it, and the next value is a longer view. No earlier view changes, so a snapshot or a long call
may hold one at no cost. Only the longest view may be appended to, and only once: it is the *head*.
Any other, such as one from a snapshot, is first copied to storage of its own.
"""

from __future__ import annotations

import weakref

import attrs
import numpy as np

from dataflow.kernels.cpu.memory import aligned_bytes
from dataflow.kernels.ir.instructions import Array

_LEAST_CAPACITY = 32


@attrs.frozen
class Storage:
    array: Array
    axis: int
    address: int

    @property
    def capacity(self) -> int:
        return int(self.array.shape[self.axis])

    def head(self, length: int) -> Array:
        view = self._start(length)
        view.setflags(write=False)
        key = id(view)
        _heads[key] = self, weakref.ref(view, lambda _: _heads.pop(key, None))
        return view

    def _start(self, length: int) -> Array:
        return self.array[(*[slice(None)] * self.axis, slice(length))]


_heads: dict[int, tuple[Storage, object]] = {}
"""By the id of a live view. Taking an entry out is atomic, so two threads cannot both append."""


def with_room(value: Array, axis: int, length: int) -> Storage:
    """Storage that starts with `value`, and whose next rows up to `length` are the caller's."""
    storage, _ = _heads.pop(id(value), (None, None))
    if storage is not None and storage.axis == axis and storage.capacity >= length:
        return storage
    shape = list(value.shape)
    shape[axis] = max(_LEAST_CAPACITY, length + length // 2)
    memory = aligned_bytes(int(np.prod(shape)) * value.itemsize)
    storage = Storage(memory.view(value.dtype).reshape(shape), axis, memory.ctypes.data)
    storage._start(value.shape[axis])[...] = value
    return storage
