"""The code of one fused loop: every row, then the result's axes, then any axes that are folded."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from dataflow.kernels.instructions import Buffer, DType, Tensor, merge_axes
from dataflow.kernels.native.functions import Maths
from dataflow.kernels.native.fusing import Loop, Term
from dataflow.kernels.native.ir import Axis, Function, Vector, splat
from dataflow.kernels.native.target import Target

_TERM_COSTS = {"exp": 16, "log": 24, "tanh": 24, "sigmoid": 20, "divide": 4, "sqrt": 6}


def loop_cost(loop: Loop) -> int:
    """Roughly the instructions for one element."""
    return sum(_TERM_COSTS.get(term.function, 1) for term in loop.terms.values())


def write_loop(code: Function, loop: Loop, row_bytes: int, target: Target) -> list[Tensor]:
    """Write the body of f(%rows, %p0, %p1, ...), and return the view that each pointer is to."""
    gathers = any(term.function == "gather" for term in loop.terms.values())
    loaded = [view for view in loop.operands if gathers or not _is_literal(view)]
    # Views that move together share a pointer.
    leaders: dict[tuple[Buffer, tuple[int, ...]], Tensor] = {}
    for view in loaded:
        leaders.setdefault((view.buffer, view.strides), view)
    views = [loop.result, *leaders.values()]
    places = {view: views.index(leaders[view.buffer, view.strides], 1) for view in loaded}
    kept, folded = _axes(loop, views)
    kept, along = _vectorise(kept, views, loop_cost(loop), target.vector_bytes // 4)
    strides = [s // view.dtype.itemsize for s, view in zip(along.strides, views, strict=True)]
    body = _Body(code, loop, along.width, views, places, strides)
    for row in code.loop(0, "%rows"):
        starts = [
            code.advance(f"%p{number}", row, 0 if view.is_constant else row_bytes)
            for number, view in enumerate(views)
        ]
        for pointers in code.walk(starts, kept):
            code.store(pointers[0], body.fold(pointers, folded), strides[0])
    return views


@attrs.frozen
class _Body:
    code: Function
    loop: Loop
    width: int
    views: Sequence[Tensor]
    places: Mapping[Tensor, int]
    strides: Sequence[int]

    def fold(self, pointers: Sequence[str], axes: Sequence[Axis]) -> Vector:
        function, dtype = self.loop.fold, self.loop.result.dtype
        if function is None:
            return self._compute(pointers)
        total = [splat(_identity(function, dtype), dtype, self.width)]
        for moved in self.code.walk(pointers, axes, total):
            total[0] = Maths(self.code)(function, total[0], self._compute(moved))
        return total[0]

    def _compute(self, pointers: Sequence[str]) -> Vector:
        values: dict[Tensor, Vector] = {}

        def value(view: Tensor) -> Vector:
            if view not in values:
                values[view] = self._read(view, pointers)
            return values[view]

        maths = Maths(self.code)
        for view, term in reversed(self.loop.terms.items()):
            if term.function == "gather":
                values[view] = self._gather(term, pointers)
            elif term.function == "cast":
                values[view] = maths.cast(value(term.operands[0]), view.dtype)
            else:
                values[view] = maths(term.function, *map(value, term.operands))
        return value(self.loop.source)

    def _read(self, view: Tensor, pointers: Sequence[str]) -> Vector:
        if view not in self.places:
            assert view.buffer.data is not None
            return splat(view.buffer.data[view.offset], view.dtype, self.width)
        stride = self.strides[self.places[view]]
        return self.code.load(self._address(view, pointers), view.dtype, self.width, stride)

    def _gather(self, term: Term, pointers: Sequence[str]) -> Vector:
        code, (source, table) = self.code, term.operands
        start, offsets = self._address(source, pointers), self._read(table, pointers)
        size, stride = source.dtype.itemsize, self.strides[self.places[source]]
        if self.strides[self.places[table]] == 0:  # one offset serves the whole vector
            first = code.advance(start, code.element(offsets, 0), size)
            return code.load(first, source.dtype, self.width, stride)
        singles = []
        for lane in range(self.width):
            base = code.advance(start, lane * stride * size)
            singles.append(
                code.load(code.advance(base, code.element(offsets, lane), size), source.dtype, 1)
            )
        return code.join(singles)

    def _address(self, view: Tensor, pointers: Sequence[str]) -> str:
        number = self.places[view]
        ahead = view.offset - self.views[number].offset
        return self.code.advance(pointers[number], ahead * view.dtype.itemsize)


def _is_literal(view: Tensor) -> bool:
    moves = any(stride and size > 1 for size, stride in zip(view.shape, view.strides, strict=True))
    return view.is_constant and not moves


def _axes(loop: Loop, views: Sequence[Tensor]) -> tuple[list[Axis], list[Axis]]:
    """The result's axes in their order in memory, and the folded ones in their given order."""
    result, shape = loop.result, loop.source.shape
    padding = (0,) * (len(shape) - result.ndim)
    in_bytes = [[s * view.dtype.itemsize for s in (*view.strides, *padding)] for view in views]

    def merged(order: Sequence[int]) -> list[Axis]:
        sizes, strides = merge_axes(
            [shape[axis] for axis in order], *([each[axis] for axis in order] for each in in_bytes)
        )
        return [Axis(size, [each[axis] for each in strides]) for axis, size in enumerate(sizes)]

    kept = sorted(range(result.ndim), key=lambda axis: -abs(result.strides[axis]))
    return merged(kept), merged(range(result.ndim, len(shape)))


def _vectorise(
    axes: list[Axis], views: Sequence[Tensor], work: int, widest: int
) -> tuple[list[Axis], Axis]:
    """Give a width to the one axis along which that takes the fewest instructions."""
    if not axes:
        return axes, Axis(1, [0] * len(views))
    options = [
        attrs.evolve(axis, width=min(widest, 1 << (axis.size.bit_length() - 1))) for axis in axes
    ]

    def cost(number: int) -> float:
        axis = options[number]
        apart = [s // view.dtype.itemsize for s, view in zip(axis.strides, views, strict=True)]
        moves = sum(1 if n in (0, 1) else 2 if n == -1 else axis.width for n in apart)
        return math.ceil(axis.size / axis.width) / axis.size * (work + moves + 1)

    best = min(reversed(range(len(axes))), key=cost)
    return [*axes[:best], options[best], *axes[best + 1 :]], options[best]


def _identity(function: str, dtype: DType) -> float:
    if function == "add":
        return 0
    if dtype.kind == "i":
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        return least if function == "maximum" else most
    lowest, highest = (-math.inf, math.inf) if dtype.kind == "f" else (0, 1)
    return lowest if function == "maximum" else highest
