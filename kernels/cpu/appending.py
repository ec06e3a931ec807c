"""States that grow by appending, such as a decoder's KV cache.

Such a state's value is a *prefix* of some storage. A step writes the new rows after it, and the
next value is a longer prefix. No earlier one changes, so a snapshot or a long call may hold one at
no cost. A prefix may be appended to only once. After that, or if there is no room, or if the value
is a plain array as from a snapshot, it is first copied to storage of its own.
"""

from __future__ import annotations

import math

import attrs

from dataflow.kernels.cpu.memory import aligned_bytes
from dataflow.kernels.ir.instructions import Array

_LEAST_ROOM = 32


@attrs.frozen
class Storage:
    array: Array
    address: int
    capacity: int


class Prefix:
    __slots__ = ("shape", "storage", "turn")

    def __init__(self, storage: Storage, shape: tuple[int, ...]) -> None:
        self.storage, self.shape = storage, shape
        self.turn = [storage]
        """Whoever pops this may append. A pop is atomic, so two threads cannot both."""

    def view(self) -> Array:
        view = self.storage.array[tuple(map(slice, self.shape))]
        view.setflags(write=False)
        return view


def with_room(value: Prefix | Array, axis: int, length: int, number: int) -> Storage:
    """Storage that starts with `value`, and whose next rows up to `length` are the caller's.

    The room to spare, about a quarter, varies with the state's `number`. Else a model's caches
    would all move in one step, which would take twice as long as the others.
    """
    if isinstance(value, Prefix):
        try:
            if value.storage.capacity >= length:
                return value.turn.pop()
        except IndexError:
            pass
        value = value.view()
    shape = list(value.shape)
    shape[axis] = capacity = length + max(_LEAST_ROOM, length * (8 + number % 17) // 64)
    memory = aligned_bytes(math.prod(shape) * value.itemsize)
    array = memory.view(value.dtype).reshape(shape)
    array[tuple(map(slice, value.shape))] = value
    return Storage(array, memory.ctypes.data, capacity)
