"""What instructions become once they are fused. Each step is one function of machine code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import attrs

from dataflow.kernels.ir.instructions import Buffer, Product, Repeat, Scatter, Tensor
from dataflow.kernels.ir.sizes import Dim


@attrs.frozen
class Term:
    """An elementwise function, or "gather"."""

    function: str
    operands: tuple[Tensor, ...]


@attrs.define(eq=False)
class Loop:
    """result = source, or the `fold` of source's extra axes. A view in `terms` is not in memory."""

    path: str
    result: Tensor
    source: Tensor
    fold: str | None = None
    interleaved: bool = False
    """As a `Reduce` has it."""
    terms: dict[Tensor, Term] = attrs.Factory(dict)
    """Each comes before those that it reads."""

    @property
    def operands(self) -> tuple[Tensor, ...]:
        read = [self.source, *(view for term in self.terms.values() for view in term.operands)]
        return tuple(view for view in dict.fromkeys(read) if view not in self.terms)

    @property
    def gathers(self) -> bool:
        """If so, it reads outside the views that are its operands."""
        return any(term.function == "gather" for term in self.terms.values())

    @property
    def results(self) -> tuple[Tensor, ...]:
        return (self.result,)

    def with_views(self, change: Callable[[Tensor], Tensor]) -> Loop:
        terms = {
            change(view): Term(term.function, tuple(map(change, term.operands)))
            for view, term in self.terms.items()
        }
        result, source = change(self.result), change(self.source)
        return attrs.evolve(self, result=result, source=source, terms=terms)


@attrs.frozen(eq=False)
class FusedProduct:
    """A product whose sums go through an elementwise loop, its epilogue, before they are stored."""

    product: Product
    epilogue: Loop
    views: Mapping[Tensor, Tensor]
    """The epilogue's result and operands, along the product's axes."""

    @property
    def path(self) -> str:
        return self.product.path

    @property
    def operands(self) -> tuple[Tensor, ...]:
        sums = self.product.result.buffer
        others = (view for view in self.epilogue.operands if view.buffer is not sums)
        return (*self.product.operands, *others)

    @property
    def results(self) -> tuple[Tensor, ...]:
        return self.epilogue.results


@attrs.frozen(eq=False)
class Tiled:
    """Runs `body` for each value of the symbol `index` up to `count`, in any order."""

    path: str
    index: str
    count: Dim
    body: tuple[Step, ...]

    @functools.cached_property
    def results(self) -> tuple[Tensor, ...]:
        return _whole(view.buffer for step in self.body for view in step.results)

    @functools.cached_property
    def operands(self) -> tuple[Tensor, ...]:
        written = {view.buffer for view in self.results}
        read = (view.buffer for step in self.body for view in step.operands)
        return _whole(buffer for buffer in read if buffer not in written)


Step: TypeAlias = "Loop | Product | FusedProduct | Scatter | Tiled | Repeat[Step]"


def _whole(buffers: Iterable[Buffer]) -> tuple[Tensor, ...]:
    return tuple(Tensor.whole(buffer, [buffer.size]) for buffer in dict.fromkeys(buffers))


def readers_of(steps: Iterable[Step]) -> dict[Buffer, list[Step]]:
    readers: dict[Buffer, list[Step]] = {}
    for step in steps:
        for buffer in dict.fromkeys(view.buffer for view in step.operands):
            readers.setdefault(buffer, []).append(step)
    return readers
