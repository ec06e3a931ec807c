"""Work that only moves or adds elements, done so that tapes see it.

It needs no tracing, which matters where no two firings have the same shapes or places. Picking and
placing are each other's gradients, and a join's is a pick, so all of it can be recorded again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from dataflow.autodiff.records import (
    Barrier,
    Entries,
    Layout,
    Manner,
    Record,
    Watchers,
    is_real,
    layout_of,
)
from dataflow.graph.node import Node
from dataflow.graph.types import Array

_AS_TUPLE = (
    "which joins its tokens as a tuple, since they are not arrays of one declared shape; "
    "declare shape= and dtype= where they are made"
)


@attrs.define
class SparseGradient:
    """A gradient that is zero but for `part`, which goes at `key`."""

    layout: Layout
    key: Any
    part: Array

    def add_to(self, total: Array) -> None:
        if any(isinstance(entry, np.ndarray) for entry in self.key):
            np.add.at(total, self.key, self.part)
        else:
            total[self.key] += self.part


class TupleBarrier(Barrier):
    """A tuple has no gradient, but its items keep their own links, so a Pop can undo it."""


class _Move(Entries):
    """`back` gives the gradient of one input."""

    def __init__(self, node: Node, result: Array, back: Callable[[Mover, Array, int], Any]) -> None:
        self.node, self.layouts, self._back = node, (layout_of(result),), back

    def run(self, record: Record, gradients: list[Any], wanted: int, how: Manner) -> Any:
        mover = Mover(self.node, how.outer)
        ports = (port for port in range(wanted.bit_length()) if wanted >> port & 1)
        return [(port, self._back(mover, gradients[0], port)) for port in ports]


@attrs.frozen
class Mover:
    """Moves elements in the name of a node. No `back` holds on to an array of tokens."""

    node: Node
    watchers: Watchers

    def pick(self, x: Array, key: Any) -> Array:
        key = key if isinstance(key, tuple) else (key,)
        key, layout = key if any(each is ... for each in key) else (*key, ...), layout_of(x)
        return self._note(
            x[key], [x], lambda mover, g, _: mover.place(SparseGradient(layout, key, g))
        )

    def place(self, piece: SparseGradient) -> Any:
        """While no tape looks on, a piece stays sparse."""
        if not self.watchers:
            return piece
        whole, key = np.zeros(*piece.layout), piece.key
        piece.add_to(whole)
        return self._note(whole, [piece.part], lambda mover, g, _: mover.pick(g, key))

    def stack(self, parts: Sequence[Array]) -> Array:
        whole: Array = self.gathered(np.stack(parts), parts)
        return whole

    def gathered(self, whole: Any, parts: Sequence[Any]) -> Any:
        """Note that `whole` is the stack of `parts`, or a tuple of them."""
        if isinstance(whole, np.ndarray):
            return self._joined(whole, parts, range(len(parts)))
        barrier = TupleBarrier(self.node, _AS_TUPLE)
        for history in self.watchers:
            history.block(barrier, [whole], history.reach(parts))
        return whole

    def concatenate(self, parts: Sequence[Array]) -> Array:
        ends = np.cumsum([len(part) for part in parts]).tolist()
        return self._joined(np.concatenate(parts), parts, list(map(slice, [0, *ends], ends)))

    def add(self, first: Array, second: Array) -> Array:
        return self._note(np.asarray(first + second), [first, second], lambda mover, g, _: g)

    def cast(self, x: Array, dtype: Any) -> Array:
        return x if x.dtype == dtype else self.same(x.astype(dtype), x)

    def same(self, copy: Any, original: Any) -> Any:
        """Note that one token is another, perhaps in another precision."""
        if copy is original or not is_real(original):
            return copy
        dtype = np.result_type(original)
        return self._note(copy, [original], lambda mover, g, _: mover.cast(g, dtype))

    def _joined(self, whole: Array, parts: Sequence[Array], keys: Sequence[Any]) -> Array:
        dtypes = [part.dtype for part in parts]
        return self._note(
            whole, parts, lambda mover, g, n: mover.cast(mover.pick(g, keys[n]), dtypes[n])
        )

    def _note(
        self, result: Array, operands: Sequence[Any], back: Callable[[Mover, Array, int], Any]
    ) -> Array:
        for history in self.watchers:
            sources = list(map(history.find, operands))
            if any(sources) and is_real(result):
                history.add(result, (Record(_Move(self.node, result, back), sources), 0))
        return result


class Followed(np.ndarray[Any, Any]):
    """A token as a node that `COPIES` sees it: whatever is made of it is recorded."""

    plain: Array
    mover: Mover
    stored_as_plain = True

    def __getitem__(self, key: Any) -> Any:
        return follow(self.mover.pick(self.plain, key), self.mover)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def copy(self, order: Any = "C") -> Any:
        return follow(self.mover.same(self.plain.copy(order), self.plain), self.mover)

    def astype(self, dtype: Any, **_: Any) -> Any:  # type: ignore[override]
        return follow(self.mover.cast(self.plain, dtype), self.mover)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        mover, (first, *rest) = self.mover, args
        if function in (np.concatenate, np.stack) and not (rest or kwargs):
            join = mover.stack if function is np.stack else mover.concatenate
            return follow(join([np.asarray(plain(part)) for part in first]), mover)
        if function is np.pad and rest[1:] == ["reflect"] and not np.any(rest[0][1:]):
            return self[np.pad(np.arange(len(self)), rest[0][0], "reflect")]
        return NotImplemented

    def __array_ufunc__(self, *_: Any, **__: Any) -> Any:
        return NotImplemented


def follow(token: Any, mover: Mover) -> Any:
    if type(token) is tuple:
        return tuple(follow(item, mover) for item in token)
    if isinstance(token, np.floating):
        token = mover.same(np.asarray(token), token)
    if type(token) is not np.ndarray or token.dtype.kind != "f":
        return token
    followed = token.view(Followed)
    followed.plain, followed.mover = token, mover
    return followed


def plain(token: Any) -> Any:
    if not isinstance(token, Followed):
        return token
    token.plain.setflags(write=False)
    return token.plain
