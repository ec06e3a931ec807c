"""From a JSON tree and its raw data to a value. Nothing in either is trusted."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from dataflow import envelope
from dataflow.graph.types import Array
from dataflow.streams.codec import arrays, runs, version1
from dataflow.streams.codec.classes import Classes
from dataflow.streams.codec.form import MAX_DEPTH, Opaque, Unfit, short_name
from dataflow.streams.codec.registry import forms_named
from dataflow.streams.codec.walking import count_parts, find_opaque

_MALFORMED = (TypeError, LookupError, ArithmeticError, AttributeError, RecursionError)
_HASHED_PER_BYTE = 16


def decode(
    data: envelope.Bytes,
    classes: Classes | None = None,
    *,
    on_opaque: Callable[[Opaque], None] = lambda opaque: None,
) -> Any:
    """Raises `ValueError` for anything that `encode` did not make.

    What cannot come back whole is an `Opaque`, of which `on_opaque` is told. Finding a class can be
    slow, so the calls for one file should share `classes`.
    """
    try:
        return _TreeReader(data, {} if classes is None else classes, on_opaque).value
    except _MALFORMED as error:
        raise ValueError(f"malformed data ({type(error).__name__}: {error})") from None


class _TreeReader:
    def __init__(
        self, data: envelope.Bytes, classes: Classes, on_opaque: Callable[[Opaque], object]
    ) -> None:
        tree, self._blobs = envelope.unpack(data)
        self._classes, self._on_opaque = classes, on_opaque
        self._unread = len(self._blobs)
        self._numbered: list[Any] = []
        self._memories: dict[tuple[int, int], bytearray] = {}
        self._has_shared = self._has_opaque = False
        self._may_hash = _HASHED_PER_BYTE * len(data) + (1 << 12)
        self.value = self._value(tree, 0)

    def _value(self, tree: Any, depth: int) -> Any:
        body: Any
        if type(tree) is list:
            tag, body = "runs", None
        elif type(tree) is dict:
            ((tag, body),) = tree.items()
            if tag in version1.UPGRADES:
                tag, body = version1.UPGRADES[tag](body)
        else:
            return tree
        value: Any
        match tag:
            case "object":
                name, label, parts = body
                value = self._join(name, label, self._items(parts, depth + 1))
            case "runs" | "arrays":
                value = self._items(tree, depth + 1)
            case "array":
                value = self._array(*body)
            case "scalar":
                value = self._array(*body)[()]
            case "view":
                value = self._view(*body)
            case _:
                return self._unnumbered(tag, body)
        self._numbered.append(value)
        return value

    def _unnumbered(self, tag: str, body: Any) -> Any:
        match tag:
            case "ref" if body >= 0:
                self._has_shared = True
                return self._numbered[body]
            case "json":
                return body
            case "float":
                return float(body)
            case "int":
                return int(body, 16)
            case "bytes":
                return bytes(self._blob(*body))
            case "packed":
                inner = _TreeReader(self._blob(*body), self._classes, self._opaque)
                self._has_shared |= inner._has_shared
                return inner.value
            case "tree":
                run = runs.unpack(self._blob(*body), self._join)
                deque(runs.levels(run, MAX_DEPTH), 0)  # which refuses a deeper one
                (value,) = run
                return value
            case "missing":
                return self._opaque(Opaque(*map(str, body)))
        raise ValueError(f"it has a value of the unknown kind {tag!r:.40}")

    def _items(self, tree: Any, depth: int) -> list[Any]:
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested over {MAX_DEPTH} levels deep")
        if type(tree) is list:
            return [self._value(item, depth) for item in tree]
        if "arrays" in tree:
            return self._stack(*tree["arrays"])
        items: list[Any] = []
        for piece in tree["runs"]:
            if type(piece) is list:
                items += [self._value(item, depth) for item in piece]
            else:
                run = runs.unpack(self._blob(*piece["msgpack"]), self._join)
                for level in runs.levels(run, MAX_DEPTH - depth):
                    self._numbered += level
                items += run
        return items

    def _join(self, name: str, label: Any, parts: list[Any]) -> Any:
        try:
            return self._made(name, label, parts)
        except Unfit as error:
            return self._opaque(Opaque(short_name(name), str(error)))

    def _made(self, name: str, label: Any, parts: list[Any]) -> Any:
        refusals = []
        for form in forms_named(name, self._classes):
            if self._has_shared:
                # `t = (t, t)` sixty times over is a small file, and its hash would take for ever.
                self._may_hash -= count_parts(form.hashed(parts), self._may_hash)
                if self._may_hash < 0:
                    raise ValueError("its keys share so many parts that they cannot be hashed")
            is_codec = name.startswith("codec:")
            if self._has_opaque and is_codec and (opaque := find_opaque(parts)):
                return opaque  # a user's code must not take it for the real thing
            try:
                return form.join(label, parts)
            except Unfit as error:
                refusals.append(error)
            except RecursionError:
                raise
            except Exception as error:
                if self._has_opaque and (opaque := find_opaque(parts)):
                    return opaque
                if ":" not in name:
                    raise ValueError(f"a {name} is malformed ({error!r:.200})") from None
                remedy = "mend its codec" if is_codec else "has the class changed?"
                refusals.append(
                    Unfit(f"making a {short_name(name)} raised {error!r:.200}; {remedy}")
                )
        raise refusals[0]

    def _opaque(self, opaque: Opaque) -> Opaque:
        self._has_opaque = True
        self._on_opaque(opaque)
        return opaque

    def _blob(self, start: int, length: int) -> memoryview:
        self._unread -= length  # so that no blob can be read many times over
        if min(start, length, self._unread) < 0 or start + length > len(self._blobs):
            raise ValueError(f"it points at {length} bytes from {start}, past its own end")
        return self._blobs[start : start + length]

    def _array(
        self,
        dtype: Any,
        shape: list[int],
        start: int,
        length: int,
        writeable: bool = False,
        axes: list[int] | None = None,
    ) -> Array:
        stored = np.frombuffer(self._blob(start, length), arrays.dtype_of(dtype)).reshape(shape)
        return arrays.restored(arrays.checked(stored), axes, writeable)

    def _stack(
        self, dtype: Any, shape: list[int], start: int, length: int, writeable: bool = False
    ) -> list[Array]:
        stacked = self._array(dtype, shape, start, length)
        if not length or len(stacked) * (stacked.ndim - 1) > 8 * length:  # each axis takes memory
            raise ValueError(f"{length} bytes cannot be arrays of the shape {shape!r:.40}")
        views = (stacked[row, ...] for row in range(len(stacked)))
        rows = [row.copy() for row in views] if writeable else list(views)
        self._numbered += rows
        return rows

    def _view(
        self,
        dtype: Any,
        shape: list[int],
        strides: list[int],
        offset: int,
        start: int,
        length: int,
        writeable: bool,
    ) -> Array:
        if (start, length) not in self._memories:
            self._memories[start, length] = bytearray(self._blob(start, length))
        data = self._memories[start, length]
        array = arrays.view(data, arrays.dtype_of(dtype), shape, strides, offset)
        array.setflags(write=bool(writeable))
        return array
