"""The job of a product, which works through the rows in its table. See `matmul.py`."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import attrs

from dataflow.kernels.cpu.constants import number_of
from dataflow.kernels.cpu.functions import Maths
from dataflow.kernels.cpu.layout import WORD
from dataflow.kernels.cpu.llvm_text import Axis, Function, Integer, Vector, splat
from dataflow.kernels.cpu.loops import evaluate
from dataflow.kernels.cpu.memory import LINE
from dataflow.kernels.cpu.panels import Plain, Tile, Widening
from dataflow.kernels.cpu.product_plan import (
    DEEPEST_PIECE,
    LEFT,
    MANY_ROWS,
    NEXT_WEIGHTS,
    RESULT,
    RIGHT,
    SIZES,
    ProductPlan,
)
from dataflow.kernels.ir.instructions import Tensor
from dataflow.kernels.ir.sizes import Dim
from dataflow.kernels.passes.steps import FusedProduct

_MOST_WIDENED_BYTES = 400 << 10
_WINDOW_BYTES = 128 << 10
_RUNS_FOR_ONE, _RUNS_FOR_FEW, _RUNS_FOR_MANY = 12, 6, 2
"""Memory gives a quarter more to several runs of prefetches than to one, but each takes a load's
place in the loop. So the more rows there are, the fewer runs."""


@attrs.frozen
class _Strip:
    """Some columns over some of the depth. `column` and `term` are in bytes from a row's starts."""

    right: str
    column: Integer
    term: Integer
    depth: Sequence[Axis]
    format: Plain
    resumes: str | None = None
    """An i1 that says whether the result has sums to go on from."""


@attrs.frozen
class _Prefetch:
    """Each round of a tile's loop fetches a line at each offset, and moves on by `pace` bytes."""

    start: str
    pace: Integer
    offsets: range


class TileWriter:
    """Writes the job, which works through the rows in the table."""

    def __init__(self, code: Function, maths: Maths, plan: ProductPlan) -> None:
        self._code, self._maths, self._plan = code, maths, plan
        self._dtype, self._size = plan.product.result.dtype, plan.product.result.dtype.itemsize
        self._count, self._right = (
            code.read("i64", "%context"),
            code.read("ptr", "%context", RIGHT),
        )
        self._sizes = {
            dim: code.read("i64", "%context", word) for word, dim in enumerate(plan.varying, SIZES)
        }
        self._wide_panel = ""
        self._table = code.advance("%context", plan.table_start, WORD)
        self._depth = [
            Axis(self._known(span.size), list(map(self._known, span.strides)))
            for span in plan.depth
        ]

    def write(self) -> None:
        if self._plan.is_streamed:
            for part in self._code.loop("%first", "%stop"):
                self._streamed(part)
            return
        whole = _Strip(self._right, 0, 0, self._depth, self._plan.format)
        for start, stop, height, vectors in self._bands(0, self._count):
            for strip, columns, mask in self._strips(whole, vectors):
                for row in self._code.loop(start, stop, height):
                    self._tile(strip, row, height, columns, mask)

    def _bands(self, start: Integer, end: Integer) -> Iterator[tuple[Integer, Integer, int, int]]:
        """The rows that each kind of tile takes, and its rows and vectors."""
        code = self._code
        for height, vectors in self._plan.tiles:
            spare = code.integer("urem", code.integer("sub", end, start), height)
            stop = code.integer("sub", end, spare)
            with code.when(code.test("slt", start, stop)):
                yield start, stop, height, vectors
            start = stop

    def _strips(self, whole: _Strip, vectors: int) -> Iterator[tuple[_Strip, int, Vector | None]]:
        """All columns, so many vectors at a time. What is left of a varying number is masked."""
        code, plan, span = self._code, self._plan, vectors * self._plan.width

        def strip_at(column: Integer) -> _Strip:
            right = code.advance(whole.right, column, plan.panel_bytes // (plan.panel * plan.width))
            return attrs.evolve(whole, right=right, column=code.times(column, self._size))

        if isinstance(columns := self._known(plan.columns), int):
            filled, rest = columns - columns % span, columns % span
            for column in [0] if filled == span else code.loop(0, filled, span) if filled else ():
                yield strip_at(column), span, None
            if rest:
                yield strip_at(filled), rest, None
            return
        end = code.integer("sub", columns, code.integer("urem", columns, span))
        for column in code.loop(0, end, span):
            yield strip_at(column), span, None
        for column in code.loop(end, columns, plan.width):
            mask = code.first_lanes(code.integer("sub", columns, column), plan.width)
            yield strip_at(column), plan.width, mask

    def _streamed(self, part: str) -> None:
        """One panel, for one group of the rows."""
        code, plan = self._code, self._plan
        span, groups, (tallest, _) = plan.panel * plan.width, plan.row_groups, plan.tiles[0]
        panel, end = part, self._count
        start: Integer = 0
        if groups > 1:
            panel = code.integer("udiv", part, groups)
            share = code.times(self._rounded_up(end, groups * tallest), tallest)
            start = code.integer("smin", code.times(code.integer("urem", part, groups), share), end)
            end = code.integer("smin", code.integer("add", start, share), end)
        right = code.advance(self._right, panel, plan.panel_bytes)
        whole = _Strip(right, code.times(panel, span * self._size), 0, self._depth, plan.format)
        range_end = code.advance(self._right, self._rounded_up("%stop", groups), plan.panel_bytes)
        filled, rest = divmod(int(plan.columns), span)
        for columns, relation in (span * bool(filled), "slt"), (rest, "eq"):
            if columns:
                with code.when(code.test(relation, panel, filled)):
                    for strip in self._pieces(whole):
                        self._panel(strip, start, end, columns, range_end)
                    if plan.fused:
                        self._epilogue(plan.fused, whole, start, end, columns)

    def _pieces(self, whole: _Strip) -> Iterator[_Strip]:
        """A deep panel in equal pieces. The sums wait in the result, so their order is the same."""
        code, depth = self._code, whole.depth
        terms = math.prod(int(axis.size) for axis in depth)
        terms *= whole.format.terms if whole.format.is_widened else 1
        counts = range(math.ceil(terms / DEEPEST_PIECE), terms // (DEEPEST_PIECE // 4) + 1)
        pieces = next((count for count in counts if int(depth[0].size) % count == 0), 1)
        if pieces == 1:
            yield whole
            return
        outer = attrs.evolve(depth[0], size=int(depth[0].size) // pieces)
        for first in code.loop(0, depth[0].size, outer.size):
            right = code.advance(whole.right, first, outer.strides[0])
            term, resumes = code.times(first, outer.strides[1]), code.test("ne", first, 0)
            yield _Strip(right, whole.column, term, [outer, *depth[1:]], whole.format, resumes)

    def _panel(
        self, strip: _Strip, start: Integer, end: Integer, columns: int, range_end: str
    ) -> None:
        """Each of the n tiles prefetches an nth of the next piece, so that none waits for it."""
        code, plan = self._code, self._plan
        tallest, count = plan.tiles[0][0], code.integer("sub", end, start)
        groups = math.prod(int(axis.size) for axis in strip.depth)
        piece_bytes = groups * plan.group_bytes
        tiles = code.integer("smax", self._rounded_up(count, tallest), 1)
        window, turn = self._window(strip.right, piece_bytes)
        following = self._following(
            code.advance(strip.right, turn, -piece_bytes), window, range_end
        )

        def band(over: _Strip, first: Integer, stop: Integer, height: int, runs: int) -> None:
            each = plan.group_bytes * over.format.terms / plan.format.terms
            lines = math.ceil(each / LINE)
            runs = max(lines, min(runs, lines * runs // 3)) if runs > _RUNS_FOR_MANY else runs
            length, pace = math.ceil(piece_bytes / runs), math.ceil(each / runs)
            share, own_pace = code.integer("udiv", length, tiles), self._rounded_up(pace, tiles)
            offsets = range(0, window, math.ceil(window / runs))
            for row in code.loop(first, stop, height):
                number = code.integer("udiv", code.integer("sub", row, start), tallest)
                ahead = code.advance(code.advance(following, turn, length), number, share)
                prefetch = _Prefetch(ahead, own_pace, offsets) if plan.prefetches else None
                self._tile(over, row, height, columns, None, prefetch)

        rest = start
        wide_bytes = groups * plan.format.terms * plan.panel * plan.width * self._size
        widens = plan.format.is_widened and wide_bytes <= _MOST_WIDENED_BYTES
        if widens or (plan.prefetches and plan.group_bytes <= MANY_ROWS // tallest * LINE):
            stop = code.integer("sub", end, code.integer("urem", count, tallest))
            with code.when(are_many := code.test("sge", count, MANY_ROWS)):
                over = self._widened(strip, wide_bytes) if widens else strip
                band(over, start, stop, tallest, _RUNS_FOR_MANY)
            rest = code.choose(are_many, stop, start)
        if plan.prefetches:
            with code.when(is_alone := code.test("eq", count, 1)):
                band(strip, start, end, 1, _RUNS_FOR_ONE)
            rest = code.choose(is_alone, end, rest)
        for first, last, height, _ in self._bands(rest, end):
            band(strip, first, last, height, _RUNS_FOR_FEW)

    def _window(self, piece: str, size: int) -> tuple[int, Integer]:
        """Small pieces are prefetched a few together. Their bytes, and this one's place."""
        code, plan = self._code, self._plan
        pieces = int(plan.panels.shape[-1]) * plan.panel_bytes // size
        count = max(n for n in range(1, max(1, _WINDOW_BYTES // size) + 1) if pieces % n == 0)
        if count == 1:
            return size, 0
        addresses = (code.let(f"ptrtoint ptr {each} to i64") for each in (piece, self._right))
        number = code.integer("udiv", code.integer("sub", *addresses), size)
        return count * size, code.integer("urem", number, count)

    def _following(self, piece: str, size: int, range_end: str) -> str:
        """The piece that this thread reads next. After the last comes the next product's first.

        Where another thread has the next, this one has nothing better to fetch than its own.
        """
        code, plan = self._code, self._plan
        after = code.advance(piece, size)
        end = code.advance(self._right, int(plan.panels.shape[-1]), plan.panel_bytes)
        other = code.read("ptr", "%context", NEXT_WEIGHTS)
        for limit, beyond in (range_end, piece), (end, other):
            is_past = code.let(f"icmp uge ptr {code.advance(piece, size)}, {limit}")
            after = code.let(f"select i1 {is_past}, ptr {beyond}, ptr {after}")
        return after

    def _widened(self, strip: _Strip, size: int) -> _Strip:
        """The same weights as a plain panel on the stack."""
        code, plan, terms = self._code, self._plan, self._plan.format.terms
        span = plan.panel * plan.width
        self._wide_panel = self._wide_panel or code.alloca(size)
        wide = [
            int(a.strides[0]) // plan.group_bytes * terms * span * self._size for a in strip.depth
        ]
        pairs = list(zip(strip.depth, wide, strict=True))
        axes = [Axis(axis.size, [axis.strides[0], stride]) for axis, stride in pairs]
        for source, place in code.walk([strip.right, self._wide_panel], axes):
            groups, widths = (
                [self._group(source, n) for n in range(plan.panel)],
                [plan.width] * plan.panel,
            )
            plan.format.add_terms(
                Widening(code, self._maths, [], [place], groups, widths, None, span), span
            )
        depth = [Axis(axis.size, [stride, axis.strides[1]]) for axis, stride in pairs]
        if terms > 1:
            depth = [Axis(size // (span * self._size), [span * self._size, self._size])]
        plain = Plain(self._dtype, self._dtype)
        return attrs.evolve(strip, right=self._wide_panel, depth=depth, format=plain)

    def _tile(
        self,
        strip: _Strip,
        row: str,
        height: int,
        columns: int,
        mask: Vector | None,
        prefetch: _Prefetch | None = None,
    ) -> None:
        code, plan = self._code, self._plan
        kept = self._vectors(columns)
        widths = [plan.width] * len(kept) if plan.is_packed else kept
        sums = [splat(0, self._dtype, width) for _ in range(height) for width in widths]
        if strip.resumes is not None:
            places = self._places(strip, row, height, kept)
            sums = [self._resumed(strip.resumes, *pair) for pair in zip(places, sums, strict=True)]
        lefts = [code.advance(self._listed(row, n, LEFT), strip.term) for n in range(height)]
        pointers, span = [strip.right, *lefts], plan.panel * plan.width
        axes = [Axis(a.size, [a.strides[0], *[a.strides[1]] * height]) for a in strip.depth]
        if prefetch is not None:
            pointers.append(prefetch.start)
            group_bytes = span * strip.format.column_bytes
            paces = (code.times(prefetch.pace, int(a.strides[0]) // group_bytes) for a in axes)
            axes = [Axis(a.size, [*a.strides, pace]) for a, pace in zip(axes, paces, strict=True)]
        for moved in code.walk(pointers, axes, sums, unroll=strip.format.terms == 1):
            for offset in prefetch.offsets if prefetch else ():
                code.prefetch(code.advance(moved[-1], offset))
            groups = [self._group(moved[0], vector) for vector in range(len(widths))]
            tile = Tile(code, self._maths, sums, moved[1 : 1 + height], groups, widths, mask)
            strip.format.add_terms(tile, span)
        for (place, count), total in zip(self._places(strip, row, height, kept), sums, strict=True):
            if mask is None:
                code.store(place, code.pick(total, range(count)))
            else:
                code.store_masked(place, total, mask)

    def _resumed(self, resumes: str, place: tuple[str, int], zero: Vector) -> Vector:
        pointer, count = place
        stored = self._code.load(pointer, self._dtype, count)
        stored = self._code.pick(stored, [min(lane, count - 1) for lane in range(zero.width)])
        return attrs.evolve(zero, name=self._code.let(f"select i1 {resumes}, {stored}, {zero}"))

    def _places(
        self, strip: _Strip, row: str, height: int, kept: Sequence[int]
    ) -> Iterator[tuple[str, int]]:
        """Where each of a tile's vectors goes in the result, and how much of it."""
        for n in range(height):
            start = self._code.advance(self._listed(row, n, RESULT), strip.column)
            for vector, count in enumerate(kept):
                yield self._code.advance(start, vector * self._plan.width * self._size), count

    def _group(self, right: str, vector: int) -> tuple[str, int]:
        """Where a vector's panel has the group whose first panel is at `right`, and its column."""
        panel, part = divmod(vector, self._plan.panel)
        return self._code.advance(right, panel * self._plan.panel_bytes), part * self._plan.width

    def _epilogue(
        self, fused: FusedProduct, strip: _Strip, start: Integer, end: Integer, columns: int
    ) -> None:
        """In place, over the sums that the tiles have left in the result."""
        code, plan = self._code, self._plan
        first_column = code.integer("udiv", strip.column, self._size)
        for row in code.loop(start, end):
            starts = [self._listed(row, 0, word) for word in range(len(plan.tabled))]
            for vector, width in enumerate(self._vectors(columns)):
                column = code.integer("add", first_column, vector * plan.width)
                place = code.advance(starts[RESULT], column, self._size)
                read = functools.partial(self._operand, fused, starts, column, width)
                code.store(place, evaluate(self._maths, fused.epilogue, read))

    def _operand(
        self, fused: FusedProduct, starts: Sequence[str], column: str, width: int, view: Tensor
    ) -> Vector:
        if view not in fused.views:
            return splat(number_of(view), view.dtype, width)
        is_sums = view.buffer is fused.product.result.buffer
        word = RESULT if is_sums else self._plan.tabled.index(fused.views[view], LEFT + 1)
        stride = int(self._plan.tabled[word].strides[-1])
        pointer = self._code.advance(starts[word], column, stride * view.dtype.itemsize)
        return self._code.load(pointer, view.dtype, width, stride)

    def _vectors(self, columns: int) -> list[int]:
        return [min(self._plan.width, columns - n) for n in range(0, columns, self._plan.width)]

    def _listed(self, row: str, ahead: int, word: int) -> str:
        words = len(self._plan.tabled)
        entry = self._code.advance(self._table, row, WORD * words)
        return self._code.read("ptr", entry, ahead * words + word)

    def _known(self, dim: Dim) -> Integer:
        return dim if isinstance(dim, int) else self._sizes[dim]

    def _rounded_up(self, count: Integer, divisor: Integer) -> str:
        code = self._code
        return code.integer(
            "udiv", code.integer("add", count, code.integer("sub", divisor, 1)), divisor
        )
