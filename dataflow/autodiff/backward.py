"""The backward pass: the highest rank first, with no recursion."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from dataflow.autodiff.moves import Mover, SparseGradient
from dataflow.autodiff.records import Link, Manner, Record, wanted_inputs
from dataflow.graph.types import Array

_MOST_PRODUCTS = 128


@attrs.define
class LazyProduct:
    """The gradient `left @ right`, not yet multiplied out."""

    left: Array
    right: Array


class _Total:
    """A sum of gradients, in a buffer of its own.

    A weight gets a thin matrix product from every step. Joined along their depth, many of them
    are one product, which is far quicker than making and adding each.
    """

    __slots__ = ("_array", "_products")

    def __init__(self, first: Any) -> None:
        self._array: Array | None = None
        self._products: list[LazyProduct] = []
        self.add(first)

    def add(self, term: Any) -> None:
        if type(term) is LazyProduct:
            self._products.append(term)
            if len(self._products) == _MOST_PRODUCTS:
                self._multiply()
        elif type(term) is SparseGradient:
            if self._array is None:
                self._array = np.zeros(*term.layout)
            term.add_to(self._array)
        elif self._array is None:
            self._array = np.array(term)
        else:
            self._array += term

    def result(self) -> Array:
        if self._products:
            self._multiply()
        assert self._array is not None
        return self._array

    def _multiply(self) -> None:
        products, self._products = self._products, []
        left = np.concatenate([each.left for each in products], 1)
        self.add(left @ np.concatenate([each.right for each in products]))


class Pass:
    """`goals` has a bit for each `wrt`."""

    def __init__(self, goals: int, how: Manner) -> None:
        self._goals, self._how = goals, how
        self._visited: list[Record] = []
        self._gradients: dict[Record, list[Any]] = {}
        self._ranks: list[list[Record]] = [[]]

    def run(self, seeds: Iterable[tuple[Link, Array]]) -> None:
        for link, seed in seeds:
            if link[0].reach & self._goals:
                self._ranks += ([] for _ in range(len(self._ranks), link[0].rank + 1))
                self._send(link, seed)
        with np.errstate(all="ignore"):
            while len(self._ranks) > 1:
                records = self._ranks.pop()
                self._visited += records
                for record in records:
                    self._visit(record)

    def free(self) -> None:
        """Let go of what the records that it went through hold."""
        for record in self._visited:
            record.sources = record.kept = None

    def gradient(self, leaf: Record) -> Array | None:
        return self._complete(leaf)[0] if leaf in self._gradients else None

    def _visit(self, record: Record) -> None:
        wanted, sources = wanted_inputs(record, self._goals), record.sources
        assert sources is not None
        for port, gradient in record.entries.run(record, self._complete(record), wanted, self._how):
            self._send(sources[port], gradient)

    def _complete(self, record: Record) -> list[Any]:
        return [g.result() if type(g) is _Total else g for g in self._gradients.pop(record)]

    def _send(self, link: Link, gradient: Any) -> None:
        record, port = link
        gradients = self._gradients.get(record)
        if gradients is None:
            gradients = self._gradients[record] = [None] * len(record.entries.layouts)
            self._ranks[record.rank].append(record)
        held = gradients[port]
        if held is None:
            gradients[port] = (
                _Total(gradient) if type(gradient) in (SparseGradient, LazyProduct) else gradient
            )
        elif type(held) is _Total:
            held.add(gradient)
        elif self._how.outer:
            gradients[port] = Mover(record.entries.node, self._how.outer).add(held, gradient)
        else:
            total = gradients[port] = _Total(held)
            total.add(gradient)
