"""The code of one fused loop: every row, then the result's axes, then any axes that are folded.

Each round works on a *bundle* of the result's elements, as one LLVM vector. That may be several of
the processor's, which LLVM then interleaves, or several short runs that together fill one.

A bundle's last round overlaps the one before, so an axis must be as long as the bundle is wide.
Where sizes vary there are a few versions of the loop, and a token takes the widest that it fills.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import attrs

from dataflow.kernels.cpu.addressing import Row, Rows, Span, spans
from dataflow.kernels.cpu.constants import number_of, with_dense_constants, with_tabled_numbers
from dataflow.kernels.cpu.functions import Maths
from dataflow.kernels.cpu.llvm_text import Axis, Function, Integer, Vector, splat
from dataflow.kernels.cpu.target import Target
from dataflow.kernels.ir.emitter import identity
from dataflow.kernels.ir.instructions import (
    INT64,
    PARTIAL_SUMS,
    POSITIONS,
    Buffer,
    Scatter,
    Shape,
    Tensor,
)
from dataflow.kernels.ir.sizes import Dim, is_fixed, typical
from dataflow.kernels.ir.views import memory_order
from dataflow.kernels.passes.costs import instructions_of
from dataflow.kernels.passes.steps import Loop, Term

_LONG_CHAIN = 10
_CHAINS = 4
_MOST_PARTS = 4
_MOST_UNROLLED_WORK = 8
_VERSIONS = (64, 8, 1)
"""The most elements of a varying axis in a bundle."""
_LONG_TRANSPOSE = 256


def write_loop(rows: Rows, loop: Loop, target: Target) -> None:
    write_row = row_writer(rows.code, loop, target)
    for row in rows.each():
        write_row(row)


def row_writer(code: Function, loop: Loop, target: Target) -> Callable[[Row], None]:
    """A function that writes the loop for one row."""
    loop, table = with_tabled_numbers(with_dense_constants(loop))
    loaded = [
        view for view in loop.operands if loop.gathers or view.buffer is table or not view.is_number
    ]
    # Views that move together share a pointer.
    leaders: dict[tuple[Buffer, Shape, Dim], int] = {}
    views, places = [loop.result], {}
    for view in loaded:
        key = view.buffer, view.strides, 0 if is_fixed(view.offset) else view.offset
        places[view] = leaders.setdefault(key, len(views))
        views += [view] * (places[view] == len(views))
    kept, folded = _spans(loop, views)
    is_short = not folded and instructions_of(loop) + len(loaded) <= _MOST_UNROLLED_WORK
    if loop.interleaved and _folds_across_lanes(kept, folded[-1], views):
        versions = [_Version(kept, len(kept), len(kept))]
    else:
        choices = (_vectorise(kept, loop, views, [*places.values()], target, n) for n in _VERSIONS)
        versions = [next(choices)]
        while versions[-1].needs:
            versions += [choice] if (choice := next(choices)) != versions[-1] else []

    def write(row: Row, version: _Version, starts: Sequence[str]) -> None:
        axes, inner = row.axes(version.loops), row.axes(folded)
        single = Axis(1, [0] * len(views))
        bundle = _Bundle(*([*axes, single][n] for n in (version.along, version.across)))
        body = _Body(code, Maths(code, target), loop, bundle, views, places)
        for pointers in code.walk(starts, axes, unroll=is_short):
            body.store(pointers[0], body.fold(pointers, inner))

    def write_row(row: Row) -> None:
        starts = [row.pointer(view) for view in views]
        if len(versions) == 1:
            write(row, versions[0], starts)
            return
        is_left = "true"
        for version in versions:
            fits = is_left
            for relation, dim, number in version.needs:
                fits = code.let(f"and i1 {fits}, {code.test(relation, row.size(dim), number)}")
            is_left = code.let(f"xor i1 {is_left}, {fits}")
            with code.when(fits):
                write(row, version, starts)

    return write_row


def evaluate(maths: Maths, loop: Loop, read: Callable[[Tensor], Vector]) -> Vector:
    """The loop's terms, for one bundle. `read` also gives the result of a gather."""
    values: dict[Tensor, Vector] = {}

    def value(view: Tensor) -> Vector:
        if view not in values:
            values[view] = read(view)
        return values[view]

    for view, term in reversed(loop.terms.items()):
        if term.function == "cast":
            values[view] = maths.cast(value(term.operands[0]), view.dtype)
        elif term.function != "gather":
            values[view] = maths(term.function, *map(value, term.operands))
    return value(loop.source)


def write_scatter(rows: Rows, scatter: Scatter, target: Target) -> None:
    code, result, (source, offsets, updates) = rows.code, scatter.result, scatter.operands
    loops = spans(offsets.shape, [offsets, updates], range(offsets.ndim))
    for row in rows.each():
        start = row.pointer(result)
        code.copy(start, row.pointer(source), row.size(result.nbytes))
        for offset, new in code.walk([row.pointer(offsets), row.pointer(updates)], row.axes(loops)):
            place = code.advance(start, code.read("i64", offset), result.dtype.itemsize)
            value = code.load(new, result.dtype, 1)
            if scatter.function is not None:
                old = code.load(place, result.dtype, 1)
                value = Maths(code, target)(scatter.function, old, value)
            code.store(place, value)


@attrs.frozen
class _Version:
    """The loops over the result, and the two that make the bundle. One past the last is none."""

    loops: Sequence[Span]
    along: int
    across: int
    needs: Sequence[tuple[str, Dim, int]] = ()
    """Relations between sizes and numbers, without which it would be wrong."""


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
        apart = self.along.strides[number]
        return (
            view.dtype.itemsize == self.across.strides[number] == self.across.width == 4
            and self.along.width >= 4
            and (not isinstance(apart, int) or abs(apart) > 8)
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
        function = self.loop.fold
        if function is None:
            return self._compute(pointers)
        if self.loop.interleaved:
            return self._fold_in_parts(function, pointers, axes)
        total = [self._identity(function, self.bundle.width)]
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

    def _fold_in_parts(
        self, function: str, pointers: Sequence[str], axes: Sequence[Axis]
    ) -> Vector:
        """The partial folds lie on the stack. For a bundle of one, they are one vector too."""
        code, dtype, width = self.code, self.loop.result.dtype, self.bundle.width
        *outer, last = axes
        size = width * dtype.itemsize
        parts = code.alloca(PARTIAL_SUMS * size)
        code.store(parts, self._identity(function, PARTIAL_SUMS * width))
        for starts in code.walk(pointers, outer):
            done = self._fold_vectors(function, starts, last, parts) if width == 1 else 0
            for position in code.loop(done, last.size) if done != last.size else ():
                place = code.advance(parts, code.integer("and", position, PARTIAL_SUMS - 1), size)
                term = self._compute(_moved(code, starts, position, last))
                code.store(place, self.maths(function, code.load(place, dtype, width), term))
        total = code.load(parts, dtype, PARTIAL_SUMS * width)
        while (half := total.width // 2) >= width:
            halves = (code.pick(total, range(start, start + half)) for start in (0, half))
            total = self.maths(function, *halves)
        return total

    def _fold_vectors(
        self, function: str, starts: Sequence[str], axis: Axis, parts: str
    ) -> Integer:
        """Fold in whole vectors of terms, and return how many terms that was."""
        code, size = self.code, axis.size
        done = (
            size & -PARTIAL_SUMS
            if isinstance(size, int)
            else code.integer("and", size, -PARTIAL_SUMS)
        )
        along = attrs.evolve(axis, width=PARTIAL_SUMS)
        wide = attrs.evolve(self, bundle=_Bundle(along, self.bundle.across))
        total = [code.load(parts, self.loop.result.dtype, PARTIAL_SUMS)]
        for position in code.loop(0, done, PARTIAL_SUMS, total):
            terms = wide._compute(_moved(code, starts, position, axis))
            total[0] = self.maths(function, total[0], terms)
        code.store(parts, total[0])
        return done

    def _identity(self, function: str, width: int) -> Vector:
        dtype = self.loop.result.dtype
        return splat(identity(function, dtype), dtype, width)

    def _compute(self, pointers: Sequence[str]) -> Vector:
        return evaluate(self.maths, self.loop, lambda view: self._read(view, pointers))

    def _read(self, view: Tensor, pointers: Sequence[str]) -> Vector:
        if view in self.loop.terms:
            return self._gather(self.loop.terms[view], pointers)
        if view not in self.places:
            return splat(number_of(view), view.dtype, self.bundle.width)
        code, number, width = self.code, self.places[view], self.bundle.along.width
        start, stride = self._address(view, pointers), self._stride(number)
        if self.bundle.transposes(number, view):
            return code.load_transposed(start, view.dtype, width, stride)
        parts = self._parts(start, number)
        if view.buffer is POSITIONS:
            return code.join([self._positions(part, width, stride) for part in parts])
        return code.join([code.load(part, view.dtype, width, stride) for part in parts])

    def _positions(self, address: str, width: int, stride: Integer) -> Vector:
        code = self.code
        first = code.integer("ashr", code.let(f"ptrtoint ptr {address} to i64"), 3)
        lanes = Vector(f"<{', '.join(f'i64 {lane}' for lane in range(width))}>", INT64, width)
        steps, start = (code.spread(each, INT64, width) for each in (stride, first))
        return self.maths("multiply_add", lanes, steps, start)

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
                place = code.advance(code.advance(start, lane * size, stride), offset, size)
                pieces.append(code.load(place, source.dtype, run, stride))
        return code.join(pieces)

    def _parts(self, pointer: str, number: int) -> list[str]:
        across = self.bundle.across
        return [self.code.advance(pointer, n, across.strides[number]) for n in range(across.width)]

    def _stride(self, number: int) -> Integer:
        stride, size = self.bundle.along.strides[number], self.views[number].dtype.itemsize
        if isinstance(stride, int):
            return stride // size
        return self.code.integer("ashr", stride, size.bit_length() - 1)

    def _address(self, view: Tensor, pointers: Sequence[str]) -> str:
        number = self.places[view]
        ahead = int(view.offset - self.views[number].offset)
        return self.code.advance(pointers[number], ahead * view.dtype.itemsize)


def _moved(code: Function, starts: Sequence[str], position: Integer, axis: Axis) -> list[str]:
    return [code.advance(p, position, s) for p, s in zip(starts, axis.strides, strict=True)]


def _spans(loop: Loop, views: Sequence[Tensor]) -> tuple[list[Span], list[Span]]:
    """The result's axes in their order in memory, and the folded ones in their given order."""
    result, shape = loop.result, loop.source.shape
    kept, folded = spans(shape, views, memory_order(result)), range(result.ndim, len(shape))
    if not loop.interleaved:
        return kept, spans(shape, views, folded)
    last = spans(shape, views, folded[-1:]) or [Span(1, (0,) * len(views))]
    return kept, [*spans(shape, views, folded[:-1]), *last]


def _folds_across_lanes(kept: Sequence[Span], last: Span, views: Sequence[Tensor]) -> bool:
    """Whether the folded axis fills vectors at least as well as any that is kept."""

    def scattered(span: Span) -> int:
        steps = zip(span.strides[1:], views[1:], strict=True)
        return sum(typical(stride) not in (0, view.dtype.itemsize) for stride, view in steps)

    return all(scattered(last) <= scattered(span) for span in kept)


def _vectorise(
    loops: Sequence[Span],
    loop: Loop,
    views: Sequence[Tensor],
    loads: Sequence[int],
    target: Target,
    most_varying: int,
) -> _Version:
    """Give widths to the one or two axes with which the loop takes the least time."""
    axes = [Axis(max(1, typical(s.size)), list(map(typical, s.strides))) for s in loops]
    axes.append(Axis(1, [0] * len(views)))
    counts = [int(axis.size) for axis in axes]
    # A size that varies may be short, and then a wide bundle would not be used.
    limits = [
        count if is_fixed(span.size) else most_varying
        for span, count in zip(loops, counts, strict=False)
    ] + [1]
    risks = [1 if is_fixed(span.size) else 1.3 for span in loops] + [1]
    native, work = target.vector_bytes // 4, instructions_of(loop) + bool(loop.fold)
    # A long chain of instructions leaves the processor idle, unless others go beside it.
    chains = _CHAINS if loop.fold or work >= _LONG_CHAIN else 1

    def bundle_of(first: int, width: int, second: int, parts: int) -> _Bundle:
        return _Bundle(
            attrs.evolve(axes[first], width=width), attrs.evolve(axes[second], width=parts)
        )

    def cost(choice: tuple[int, int, int, int]) -> float:
        first, width, second, parts = choice
        bundle = bundle_of(*choice)
        moves = sum(_moves(bundle, number, views[number], native) for number in (0, *loads))
        vectors = math.ceil(bundle.width / native)
        time = work * max(vectors, (vectors + chains) / 2) + moves * parts + 1
        rounds = math.ceil(counts[first] / width) * math.ceil(counts[second] / parts)
        risk = (risks[first] if width > 1 else 1) * (risks[second] if parts > 1 else 1)
        return risk * time * rounds / (counts[first] * counts[second])

    inner_first, most = range(len(axes))[::-1], native * _CHAINS
    choices = [
        (first, width, second, parts)
        for first in inner_first
        for width in _powers_of_two(min(most, limits[first]))
        for second in inner_first
        for parts in _powers_of_two(min(most // width, limits[second], _MOST_PARTS))
        if second != first or first == len(loops)
    ]
    first, width, second, parts = best = min(choices, key=cost)
    chosen, needs = list(loops), []
    for number, count in (first, width), (second, parts):
        if count > 1:
            chosen[number], more = _widened(loops[number], count, views, most_varying > 1)
            needs += more
    transposes = any(bundle_of(*best).transposes(n, views[n]) for n in loads)
    if transposes and second < first and counts[first] >= _LONG_TRANSPOSE:
        # So each line that is read is used up at once.
        chosen[first], chosen[second], first, second = chosen[second], chosen[first], second, first
    return _Version(chosen, first, second, needs)


def _widened(
    span: Span, width: int, views: Sequence[Tensor], may_assume: bool
) -> tuple[Span, list[tuple[str, Dim, int]]]:
    """An axis that may be broadcast has a stride of 0 or of one element, and mostly the latter."""
    needs = [] if is_fixed(span.size) else [("sge", span.size, width)]
    strides = list(span.strides)
    for number, (stride, view) in enumerate(zip(span.strides, views, strict=True)):
        if may_assume and not is_fixed(stride) and typical(stride) == view.dtype.itemsize:
            strides[number] = view.dtype.itemsize
            needs.append(("eq", stride, view.dtype.itemsize))
    return Span(span.size, tuple(strides), width), needs


def _moves(bundle: _Bundle, number: int, view: Tensor, native: int) -> float:
    """Roughly the instructions that load or store one part of a view."""
    width, apart = bundle.along.width, int(bundle.along.strides[number]) // view.dtype.itemsize
    scattered = 3 if bundle.transposes(number, view) else min(width, native)
    each = {0: 1, 1: 1, -1: 2, 2: 4}.get(apart, scattered)
    return each * math.ceil(width / native) * (1 if width >= native else 1.5)


def _powers_of_two(most: int) -> list[int]:
    return [1 << power for power in range(most.bit_length())]
