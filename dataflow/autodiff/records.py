"""What firings leave on a tape.

Tokens never change, so a token is known by its identity. A `History` maps each token that depends
on a `wrt` to a *link*: the record that made it, and the port. Whatever only hands tokens on
(a channel, a Memorize, a merge, a reset) therefore needs no record at all.

A record's rank is one more than the highest among those that made its inputs. So when a backward
pass comes down to a rank, every gradient of the records there is complete.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from dataflow.errors import GraphError, UsageError
from dataflow.graph.node import Node
from dataflow.reach import reachable

Link: TypeAlias = tuple["Record", int]
Layout: TypeAlias = tuple[tuple[int, ...], np.dtype[Any]]


class Entries:
    """The ways back through one kind of firing, which all its records share."""

    node: Node
    layouts: Sequence[Layout | None] = (None,)
    """The shape and dtype of each output."""

    def run(self, record: Record, gradients: list[Any], wanted: int, how: Manner) -> Any:
        """Pairs of an input's number and its gradient, for the inputs whose bits are `wanted`."""
        raise NotImplementedError


class Record:
    """One firing. `reach` has a bit for each `wrt` that it depends on."""

    __slots__ = ("entries", "kept", "rank", "reach", "sources")
    rank: int
    reach: int

    def __init__(self, entries: Entries, sources: Sequence[Link | None], kept: Any = ()) -> None:
        rank = reach = 0
        for link in sources:
            if link is not None:
                maker = link[0]
                reach |= maker.reach
                if maker.rank > rank:
                    rank = maker.rank
        self.rank, self.reach = rank + 1, reach
        self.entries, self.kept = entries, kept
        self.sources: Sequence[Link | None] | None = sources


class Leaf(Entries):
    """Where a `wrt` begins."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def record(self, bit: int) -> Record:
        record = Record(self, ())
        record.rank, record.reach = 0, bit
        return record


class Barrier(Entries):
    """A firing with no way back."""

    def __init__(self, node: Node, problem: str) -> None:
        self.node, self._problem = node, problem

    def link(self, reach: int) -> Link:
        record = Record(self, ())
        record.reach = reach
        return record, 0

    def error(self) -> GraphError:
        return GraphError(f"the gradient has to pass through {self.node}, {self._problem}")


class History:
    """One tape's links. It holds no array, so a token that no record keeps is freed as usual."""

    def __init__(self) -> None:
        self.links: dict[int, tuple[Callable[[], Any], Link]] = {}
        self.has_barriers = False

    def find(self, token: Any) -> Link | None:
        found = self.links.get(id(token))
        return found[1] if found is not None and found[0]() is token else None

    def add(self, token: Any, link: Link) -> None:
        holder = weakref.ref(token) if isinstance(token, np.ndarray) else lambda: token
        self.links[id(token)] = holder, link

    def reach(self, tokens: Iterable[Any]) -> int:
        reach = 0
        for link in filter(None, map(self.find, tokens)):
            reach |= link[0].reach
        return reach

    def block(self, barrier: Barrier, tokens: Iterable[Any], reach: int) -> None:
        """Make it an error for a gradient to arrive at these tokens."""
        for token in tokens if reach else ():
            if may_vary(token):
                self.has_barriers = True
                self.add(token, barrier.link(reach))

    def clear(self) -> None:
        self.links.clear()
        self.has_barriers = False


Watchers: TypeAlias = Sequence[History]


@attrs.frozen
class Manner:
    """How one backward pass does its arithmetic."""

    outer: Watchers
    """The tapes that record it."""
    is_guarded: bool = False
    """Whether a zero gradient stays zero beside infinity and NaN, as `zeros.py` explains."""


def may_vary(token: Any) -> bool:
    """Whole numbers and truth values stay put under a small change, so they have no gradient."""
    if isinstance(token, np.ndarray | np.generic):
        return token.dtype.kind not in "biu"
    return not (token is None or isinstance(token, int))


def is_real(token: Any) -> bool:
    if isinstance(token, np.ndarray | np.generic):
        return token.dtype.kind == "f"
    return isinstance(token, float)


def layout_of(token: Any) -> Layout:
    array = np.asarray(token)
    return array.shape, array.dtype


def wanted_inputs(record: Record, goals: int) -> int:
    """A bit for each input that leads to one of the goals."""
    if record.sources is None:
        raise UsageError(
            f"the record of {record.entries.node} was freed by an earlier backward pass; give "
            "that pass keep=True, or call tape.unchain() after it and go on with new tokens"
        )
    wanted, bit = 0, 1
    for link in record.sources:
        if link is not None and link[0].reach & goals:
            wanted |= bit
        bit <<= 1
    return wanted


def check_way_back(starts: Iterable[Record], goals: int) -> None:
    """Meet any barrier before the pass frees anything, so that the tape stays usable."""

    def sources(record: Record) -> list[Record]:
        return [link[0] for link in record.sources or () if link and link[0].reach & goals]

    for record in reachable((each for each in starts if each.reach & goals), sources):
        if isinstance(record.entries, Barrier):
            raise record.entries.error()
