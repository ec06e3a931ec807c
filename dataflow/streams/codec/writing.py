"""From a value to a JSON tree and the raw data that it points into.

Each list, array and object is numbered once its parts have been written, and wherever it appears
again the tree has only its number. The reader numbers what it builds in the same order. So a
reference always points back to something complete, and no file can hold a cycle.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import count
from operator import attrgetter
from typing import Any

import attrs
import numpy as np

from dataflow import envelope
from dataflow.graph.types import Array
from dataflow.streams.codec import arrays, runs
from dataflow.streams.codec.form import MAX_DEPTH, Opaque, Unstorable
from dataflow.streams.codec.registry import take_apart

_OPEN = -1
"""In place of a number: its parts are being written."""
_SHORTEST_RUN, _LONGEST_RUN = 16, 512
"""An item that is not plain slows its own run alone."""
_DEEPEST_TREE = 16
_LARGEST_INT = 1 << 2000
"""Python may refuse to write a longer one in decimal."""
_TOO_DEEP = f"it is nested over {MAX_DEPTH} levels deep; flatten it"
_DTYPE, _FLAGS = attrgetter("dtype"), attrgetter("flags.num")
_C_CONTIGUOUS, _OWNDATA, _WRITEABLE = 0x1, 0x4, 0x400
"""The bits of NumPy's C API. One number for an array costs less than three attributes."""


@attrs.frozen
class Plain:
    """Data that is known to be JSON already, and is stored without a look."""

    data: Any


@attrs.frozen
class Packed:
    """A value that was encoded earlier, before anyone could change it."""

    data: bytes


@attrs.frozen
class PlainTree:
    """Like `Packed`, for lists and dicts of leaves that cannot change, as a run of one item."""

    data: bytes


def pack_tree(value: Any) -> PlainTree | None:
    """Many times as quick as `encode`. None if the value has other parts, or has one twice."""
    seen: set[int] = set()
    try:
        for level in runs.levels([value], _DEEPEST_TREE):
            expected = len(seen) + len(level)
            seen.update(map(id, level))
            if len(seen) < expected:
                return None
        return PlainTree(runs.pack([value]))
    except (runs.NotPlain, RuntimeError):
        return None


def encode(value: Any, *, on_opaque: Callable[[Unstorable], None] | None = None) -> bytes:
    """With `on_opaque`, what cannot be stored becomes `Opaque`; without it, that raises."""
    writer = _TreeWriter(on_opaque)
    try:
        tree = writer.tree(value, 0)
        if shared := arrays.shared_memories(writer.writeable, writer.views):
            writer = _TreeWriter(on_opaque, shared, writer)
            tree = writer.tree(value, 0)
        return envelope.pack(tree, writer.blobs)
    except RuntimeError as error:  # the stack ran out, or another thread is changing the value
        why = _TOO_DEEP if isinstance(error, RecursionError) else str(error)
        return envelope.pack(writer.opaque(Unstorable(value, why)))


class _TreeWriter:
    def __init__(
        self,
        on_opaque: Callable[[Unstorable], None] | None,
        memories: Sequence[arrays.SharedBytes] = (),
        earlier: _TreeWriter | None = None,
    ) -> None:
        """`memories` go by the `id` of arrays that the `earlier` writer keeps alive."""
        self._on_opaque, self._earlier = on_opaque, earlier
        self.blobs: list[Any] = []
        self._size = 0
        self._numbers: dict[int, int] = {}
        self._numbered: list[Any] = []
        """A temporary must stay alive, or another would get its `id`."""
        self.writeable: list[Array] = []
        self.views: list[Array] = []
        self._shown: dict[int, list[int]] = {}
        for memory in memories:
            at = self._blob(memory.data)
            self._shown |= {key: [offset, *at] for key, offset in memory.offsets.items()}

    def tree(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is str or kind is bool or value is None:
            return value
        if kind is int:
            return value if abs(value) < _LARGEST_INT else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is bytes:
            return {"bytes": self._blob(value)}
        if kind is Packed:
            return {"packed": self._blob(value.data)}
        if kind is PlainTree:
            return {"tree": self._blob(value.data)}
        if kind is Plain:
            return {"json": value.data}
        if kind is Opaque:
            return {"missing": [value.type_name, value.reason]}
        key = id(value)
        if (number := self._numbers.get(key)) is not None:
            if number == _OPEN:
                return self.opaque(Unstorable(value, "it contains itself; break that cycle"))
            return {"ref": number}
        if depth >= MAX_DEPTH:
            return self.opaque(Unstorable(value, _TOO_DEEP))
        if kind is list:
            self._numbers[key] = _OPEN
            tree = self._items(value, depth + 1)
        elif kind is not dict and arrays.is_raw(value):
            tree = self._array(value)
        else:
            try:
                form, label, parts = take_apart(value)
            except Unstorable as error:
                return self.opaque(error)
            self._numbers[key] = _OPEN
            tree = {"object": [form.name, label, self._items(parts, depth + 1)]}
        self._numbers[key] = len(self._numbered)
        self._numbered.append(value)
        return tree

    def opaque(self, error: Unstorable) -> Any:
        if self._on_opaque is None:
            raise error
        self._on_opaque(error)
        return {"missing": [error.type_name, str(error)]}

    def _blob(self, data: bytes | bytearray | memoryview) -> list[int]:
        self.blobs.append(data)
        self._size += len(data)
        return [self._size - len(data), len(data)]

    def _items(self, items: list[Any], depth: int) -> Any:
        if len(items) > 1 and type(items[0]) is np.ndarray and (stack := self._stack(items)):
            return stack
        if len(items) < _SHORTEST_RUN:
            return [self.tree(item, depth) for item in items]
        pieces = []
        for start in range(0, len(items), _LONGEST_RUN):
            run = items[start : start + _LONGEST_RUN]
            pieces.append(self._run(run, depth) or [self.tree(item, depth) for item in run])
        return {"runs": pieces}

    def _run(self, items: list[Any], depth: int) -> Any:
        start = len(self._numbered)
        try:
            # Two levels are spare for the parts of a leaf.
            if all(map(self._number_all, runs.levels(items, MAX_DEPTH - depth - 2))):
                return {"msgpack": self._blob(runs.pack(items))}
        except runs.NotPlain:
            pass
        self._forget_from(start)
        return None

    def _number_all(self, values: list[Any]) -> bool:
        """Give them the next numbers, unless any appears twice or has appeared before."""
        keys, start, known = list(map(id, values)), len(self._numbered), len(self._numbers)
        if not self._numbers.keys().isdisjoint(keys):
            return False
        self._numbers.update(zip(keys, count(start), strict=False))
        self._numbered += values
        if len(self._numbers) < known + len(values):
            self._forget_from(start)
        return len(self._numbered) > start

    def _forget_from(self, number: int) -> None:
        while len(self._numbered) > number:
            self._numbers.pop(id(self._numbered.pop()), None)

    def _stack(self, items: list[Any]) -> Any:
        """Like arrays as one, if they are."""
        first = items[0]
        if self._shown or set(map(type, items)) != {np.ndarray}:
            return None
        if first.dtype.kind not in "biufc" or not (first.size and first.ndim <= 8):
            return None
        if len(set(map(_DTYPE, items))) > 1 or not arrays.is_raw(first):
            return None
        flags, writeable = set(map(_FLAGS, items)), first.flags.writeable
        if not all(x & _C_CONTIGUOUS and bool(x & _WRITEABLE) == writeable for x in flags):
            return None
        try:
            stacked = np.array(items, first.dtype)
        except ValueError:  # their shapes differ
            return None
        if not self._number_all(items):
            return None
        self.writeable += items if writeable else ()
        self.views += () if all(x & _OWNDATA for x in flags) else items
        at = self._blob(stacked.reshape(-1).view(np.uint8).data)
        return {"arrays": [first.dtype.str, stacked.shape, *at, *[True] * writeable]}

    def _array(self, value: Any) -> Any:
        array = np.asarray(value)
        dtype = arrays.describe(array.dtype)
        if not isinstance(value, np.ndarray):
            return {"scalar": [dtype, (), *self._blob(array.tobytes())]}
        flags = value.flags
        if id(value) in self._shown:
            return {
                "view": [
                    dtype,
                    array.shape,
                    array.strides,
                    *self._shown[id(value)],
                    flags.writeable,
                ]
            }
        if flags.writeable:
            self.writeable.append(value)
        if not flags.owndata:
            self.views.append(value)
        stored, axes = arrays.in_memory_order(array)
        body = [dtype, stored.shape, *self._blob(stored.tobytes())]
        return {"array": [*body, flags.writeable, axes] if flags.writeable or axes else body}
