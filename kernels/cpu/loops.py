"""The code of one fused loop: every row, then the result's axes, then any axes that are folded.

Each round works on a *bundle* of the result's elements, as one LLVM vector. That may be several of
the processor's, which LLVM then interleaves, or several short runs that together fill one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import attrs
import numpy as np

from dataflow.kernels.cpu.constants import is_number, with_dense_constants, with_tabled_numbers
from dataflow.kernels.cpu.functions import Maths
from dataflow.kernels.cpu.llvm_text import Axis, Function, Vector, merged_axes, splat
from dataflow.kernels.cpu.target import Target
from dataflow.kernels.ir.instructions import Buffer, DType, Tensor
from dataflow.kernels.passes.loop_fusion import Loop, Term

_TERM_COSTS = {"exp": 16, "log": 24, "tanh": 24, "sigmoid": 20, "divide": 4, "sqrt": 6}
_LONG_CHAIN = 10
_CHAINS = 4
_MOST_PARTS = 4
_MOST_UNROLLED_WORK = 8


def loop_cost(loop: Loop) -> int:
    """Roughly the instructions for one element."""
    return sum(_TERM_COSTS.get(term.function, 1) for term in loop.terms.values())


def write_loop(code: Function, loop: Loop, row_bytes: int, target: Target) -> Sequence[Tensor]:
    """Write the body of f(%rows, %p0, %p1, ...), and return the view that each pointer is to."""
    views, write_row = row_writer(code, loop, target)
    for row in code.loop(0, "%rows"):
        steps = (0 if view.is_constant else row_bytes for view in views)
        write_row([code.advance(f"%p{number}", row, step) for number, step in enumerate(steps)])
    return views


def row_writer(
    code: Function, loop: Loop, target: Target
) -> tuple[Sequence[Tensor], Callable[[Sequence[str]], None]]:
    """Some views, and a function that writes the loop for one row, given a pointer to each."""
    loop, table = with_tabled_numbers(with_dense_constants(loop))
    loaded = [
        view
        for view in loop.operands
        if loop.gathers or view.buffer is table or not is_number(view)
    ]
    # Views that move together share a pointer.
    leaders: dict[tuple[Buffer, tuple[int, ...]], Tensor] = {}
    for view in loaded:
        leaders.setdefault((view.buffer, view.strides), view)
    views = [loop.result, *leaders.values()]
    places = {view: views.index(leaders[view.buffer, view.strides], 1) for view in loaded}
    kept, folded = _axes(loop, views)
    kept, bundle = _vectorise(kept, loop, views, [*places.values()], target)
    body = _Body(code, Maths(code, target), loop, bundle, views, places)
    is_short = not folded and loop_cost(loop) + len(loaded) <= _MOST_UNROLLED_WORK

    def write_row(starts: Sequence[str]) -> None:
        for pointers in code.walk(starts, kept, unroll=is_short):
            body.store(pointers[0], body.fold(pointers, folded))

    return views, write_row


@attrs.frozen
class _Bundle:
    """The elements of one round: `across.width` parts, each a vector `along` one axis."""

    along: Axis
    across: Axis

    @property
    def width(self) -> int:
        return self.along.width * self.across.width

    def transposes(self, number: int, view: Tensor) -> bool:
        """Whether a view that is scattered along each part is contiguous across them."""
        return (
            view.dtype.itemsize == self.across.strides[number] == self.across.width == 4
            and self.along.width >= 4
            and abs(self.along.strides[number]) > 8
        )


@attrs.frozen
class _Body:
    code: Function
    maths: Maths
    loop: Loop
    bundle: _Bundle
    views: Sequence[Tensor]
    places: Mapping[Tensor, int]

    def fold(self, pointers: Sequence[str], axes: Sequence[Axis]) -> Vector:
        function, dtype = self.loop.fold, self.loop.result.dtype
        if function is None:
            return self._compute(pointers)
        total = [splat(_identity(function, dtype), dtype, self.bundle.width)]
        for moved in self.code.walk(pointers, axes, total):
            total[0] = self.maths(function, total[0], self._compute(moved))
        return total[0]

    def store(self, pointer: str, vector: Vector) -> None:
        width = self.bundle.along.width
        starts = range(0, vector.width, width)
        parts = [self.code.pick(vector, range(start, start + width)) for start in starts]
        if self.bundle.transposes(0, self.loop.result):
            self.code.store_transposed(pointer, parts, self._stride(0))
            return
        for place, part in zip(self._parts(pointer, 0), parts, strict=True):
            self.code.store(place, part, self._stride(0))

    def _compute(self, pointers: Sequence[str]) -> Vector:
        values: dict[Tensor, Vector] = {}

        def value(view: Tensor) -> Vector:
            if view not in values:
                values[view] = self._read(view, pointers)
            return values[view]

        maths = self.maths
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
            return splat(view.buffer.data[view.offset], view.dtype, self.bundle.width)
        number, width = self.places[view], self.bundle.along.width
        start = self._address(view, pointers)
        if self.bundle.transposes(number, view):
            return self.code.load_transposed(start, view.dtype, width, self._stride(number))
        parts = self._parts(start, number)
        return self.code.join(
            [self.code.load(part, view.dtype, width, self._stride(number)) for part in parts]
        )

    def _gather(self, term: Term, pointers: Sequence[str]) -> Vector:
        code, (source, table) = self.code, term.operands
        offsets, width = self._read(table, pointers), self.bundle.along.width
        size, stride = source.dtype.itemsize, self._stride(self.places[source])
        run = width if self._stride(self.places[table]) == 0 else 1  # elements to an offset
        pieces = []
        starts = self._parts(self._address(source, pointers), self.places[source])
        for part, start in enumerate(starts):
            for lane in range(0, width, run):
                offset = code.element(offsets, part * width + lane)
                place = code.advance(code.advance(start, lane * stride * size), offset, size)
                pieces.append(code.load(place, source.dtype, run, stride))
        return code.join(pieces)

    def _parts(self, pointer: str, number: int) -> list[str]:
        across = self.bundle.across
        return [self.code.advance(pointer, n, across.strides[number]) for n in range(across.width)]

    def _stride(self, number: int) -> int:
        return self.bundle.along.strides[number] // self.views[number].dtype.itemsize

    def _address(self, view: Tensor, pointers: Sequence[str]) -> str:
        number = self.places[view]
        ahead = view.offset - self.views[number].offset
        return self.code.advance(pointers[number], ahead * view.dtype.itemsize)


def _axes(loop: Loop, views: Sequence[Tensor]) -> tuple[list[Axis], list[Axis]]:
    """The result's axes in their order in memory, and the folded ones in their given order."""
    result, shape = loop.result, loop.source.shape
    kept = sorted(range(result.ndim), key=lambda axis: -abs(result.strides[axis]))
    folded = range(result.ndim, len(shape))
    return merged_axes(shape, views, kept), merged_axes(shape, views, folded)


def _vectorise(
    axes: list[Axis], loop: Loop, views: Sequence[Tensor], loads: Sequence[int], target: Target
) -> tuple[list[Axis], _Bundle]:
    """Give widths to the one or two axes with which the loop takes the least time."""
    axes = [*axes, Axis(1, [0] * len(views))]
    native, work = target.vector_bytes // 4, loop_cost(loop) + bool(loop.fold)
    # A long chain of instructions leaves the processor idle, unless others go beside it.
    chains = _CHAINS if loop.fold or work >= _LONG_CHAIN else 1

    def bundle_of(first: int, width: int, second: int, parts: int) -> _Bundle:
        return _Bundle(
            Axis(axes[first].size, axes[first].strides, width),
            Axis(axes[second].size, axes[second].strides, parts),
        )

    def cost(choice: tuple[int, int, int, int]) -> float:
        bundle = bundle_of(*choice)
        along, across = bundle.along, bundle.across
        moves = sum(_moves(bundle, number, views[number], native) for number in (0, *loads))
        vectors = math.ceil(bundle.width / native)
        time = work * max(vectors, (vectors + chains) / 2) + moves * across.width + 1
        rounds = math.ceil(along.size / along.width) * math.ceil(across.size / across.width)
        return time * rounds / (along.size * across.size)

    inner_first, most = range(len(axes))[::-1], native * _CHAINS
    choices = [
        (first, width, second, parts)
        for first in inner_first
        for width in _powers_of_two(min(most, axes[first].size))
        for second in inner_first
        for parts in _powers_of_two(min(most // width, axes[second].size, _MOST_PARTS))
        if second != first or axes[first].size == 1
    ]
    first, _, second, _ = best = min(choices, key=cost)
    bundle = bundle_of(*best)
    axes[first], axes[second] = bundle.along, bundle.across
    return axes[:-1], bundle


def _moves(bundle: _Bundle, number: int, view: Tensor, native: int) -> float:
    """Roughly the instructions that load or store one part of a view."""
    width, apart = bundle.along.width, bundle.along.strides[number] // view.dtype.itemsize
    scattered = 3 if bundle.transposes(number, view) else min(width, native)
    each = {0: 1, 1: 1, -1: 2, 2: 4}.get(apart, scattered)
    return each * math.ceil(width / native) * (1 if width >= native else 1.5)


def _powers_of_two(most: int) -> list[int]:
    return [1 << power for power in range(most.bit_length())]


def _identity(function: str, dtype: DType) -> float:
    if function == "add":
        return 0
    if dtype.kind == "i":
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        return least if function == "maximum" else most
    lowest, highest = (-math.inf, math.inf) if dtype.kind == "f" else (0, 1)
    return lowest if function == "maximum" else highest
