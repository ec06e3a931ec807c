"""The code of one matrix product.

A *tile* is a few rows by a few vectors of columns, whose sums stay in registers all along the
depth. Vectors run across columns and never along the depth, so each sum takes its terms in the same
order in any tile, on any processor.

A product first lists where its rows start, in a table on the stack, and then works through the
table. So the windows of a convolution are read in place. With weights, the rows of all tokens go in
one table, however many each token has, and the weights are read once for all of them.

Weights are packed into *panels*, a few vectors wide, in the order in which they are read. A
*streamed* product is blocked for the caches. Its table holds as many rows as stay in the
second-level cache. They all pass over one panel, or over a piece of a deep one, while the next is
prefetched. Its epilogue then finds those sums still in the cache. Threads share out the panels.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence

import attrs

from dataflow import blobs
from dataflow.kernels.cpu.addressing import FOLLOWING, TEAM, Row, Rows, Span, spans
from dataflow.kernels.cpu.constants import number_of
from dataflow.kernels.cpu.functions import Maths
from dataflow.kernels.cpu.layout import WORD
from dataflow.kernels.cpu.llvm_text import Axis, Function, Integer, Vector, splat
from dataflow.kernels.cpu.loops import evaluate
from dataflow.kernels.cpu.memory import LINE
from dataflow.kernels.cpu.panels import Plain, Tile, Widening, format_of, in_place, packed
from dataflow.kernels.cpu.scheduling import streams
from dataflow.kernels.cpu.target import Target
from dataflow.kernels.cpu.team import JOB
from dataflow.kernels.ir import sizes
from dataflow.kernels.ir.instructions import INT64, Product, Tensor
from dataflow.kernels.ir.sizes import Dim, is_fixed, typical
from dataflow.kernels.passes.steps import FusedProduct

_TALLEST = 8
"""Each row of a tile takes a register for its address."""
_SUMS_IN_FLIGHT = 8
"""Two multiply-adds start in each cycle, and take four."""
_WHOLE_TILES = 24
_MOST_TABLED = 10 * _WHOLE_TILES
_TABLED_BYTES = 256 << 10
_DEEPEST_PIECE = 1536
_LEAST_PARTS = 8
_FAR_BYTES = 16 << 20
_MANY_ROWS = 32
"""For so many rows, a piece of narrow weights is widened once and not by each tile."""
_MOST_WIDENED_BYTES = 400 << 10
_WINDOW_BYTES = 128 << 10
_RUNS_FOR_ONE, _RUNS_FOR_FEW, _RUNS_FOR_MANY = 12, 6, 2
"""Memory gives a quarter more to several runs of prefetches than to one, but each takes a load's
place in the loop. So the more rows there are, the fewer runs."""

# The words of a job's context. The sizes that vary follow, and then the table.
_COUNT, _RIGHT, _FOLLOWING, _SIZES = range(4)
# The words of a row's entry in the table. The operands of an epilogue follow.
_RESULT, _LEFT = range(2)


def write_product(
    rows: Rows,
    step: Product | FusedProduct,
    define: Callable[[str, Function], str],
    target: Target,
    most_rows: int,
    weight_bytes: int,
) -> None:
    """`define` names a function of its parameters and code. A block has up to `most_rows`, and
    the routine's products have `weight_bytes` in all."""
    plan, code = _plan(step, target, most_rows, weight_bytes), rows.code
    job = Function()
    _Tiles(job, Maths(job, target), plan).write()
    context = code.alloca(WORD * (plan.table_start + plan.most_tabled * len(plan.tabled)))
    lister = _Lister(rows, plan, context, define(JOB, job))
    if plan.joins_tokens:
        for indices in lister.batches(rows.first):
            count = [splat(0, INT64, 1)]
            for row in rows.each(count):
                lister.list_rows(row, indices, count)
            lister.work_through(code.element(count[0], 0))
    else:
        for row in rows.each():
            for indices in lister.batches(row):
                lister.list_rows(row, indices, count := [splat(0, INT64, 1)])
                lister.work_through(code.element(count[0], 0))


@attrs.frozen
class _Plan:
    product: Product
    fused: FusedProduct | None
    panels: Tensor
    """The right side, as [*batch, *depth, panel]; a panel's columns are contiguous."""
    format: Plain
    is_packed: bool
    is_streamed: bool
    width: int
    panel: int
    """The vectors in a panel."""
    tiles: Sequence[tuple[int, int]]
    """The rows and vectors of each kind of tile, tallest first."""
    depth: Sequence[Span]
    """Its strides are those of the panels and of the left side."""
    tabled: Sequence[Tensor]
    most_tabled: int
    may_overflow: bool
    joins_tokens: bool

    @property
    def columns(self) -> Dim:
        return self.product.result.shape[-1]

    @property
    def panel_bytes(self) -> int:
        """From one panel to the next."""
        return int(self.panels.strides[-1] * self.panels.dtype.itemsize)

    @property
    def group_bytes(self) -> int:
        return self.panel * self.width * self.format.column_bytes

    @property
    def prefetches(self) -> bool:
        return self.is_streamed and self.panels.buffer.size >= blobs.LARGE_BYTES

    @property
    def varying(self) -> list[Dim]:
        dims = (self.columns, *(dim for span in self.depth for dim in (span.size, *span.strides)))
        return [dim for dim in dict.fromkeys(dims) if not is_fixed(dim)]

    @property
    def table_start(self) -> int:
        return _SIZES + len(self.varying)

    @property
    def row_groups(self) -> int:
        """With few panels, threads share out the rows too."""
        return math.ceil(_LEAST_PARTS / int(self.panels.shape[-1]))


def _plan(step: Product | FusedProduct, target: Target, most_rows: int, weight_bytes: int) -> _Plan:
    product, fused = (step, None) if isinstance(step, Product) else (step.product, step)
    (left, right), batch, result = product.operands, product.batch, product.result
    width, is_packed = target.vector_bytes // result.dtype.itemsize, right.is_weights
    is_streamed = streams(product, weight_bytes)
    terms = slice(left.ndim - product.depth, None)
    joins_tokens = is_packed and is_fixed(*left.strides[terms])
    each_token, tokens = sizes.product(result.shape[batch:-1]), most_rows if joins_tokens else 1
    most_tabled = _MOST_TABLED
    if is_streamed:
        deepest = min(int(sizes.product(left.shape[terms])), _DEEPEST_PIECE)
        most = _TABLED_BYTES // (deepest * left.dtype.itemsize)
        most_tabled = min(most_tabled, max(2 * _WHOLE_TILES, most - most % _WHOLE_TILES))
    may_overflow = not sizes.at_most(each_token * tokens, most_tabled)
    if isinstance(each_token, int) and not is_streamed:
        counts = [each_token * (1 + more) for more in range(tokens)]
    else:
        counts = [_TALLEST, *range(1, _WHOLE_TILES + 1)]
    vectors = math.ceil(max(1, typical(right.shape[-1])) / width)
    may_have_few_rows = not sizes.at_most(_MANY_ROWS, each_token)
    format_ = format_of(
        product, target, is_streamed and may_have_few_rows and weight_bytes > _FAR_BYTES
    )
    panel, tiles = _tiling(vectors, counts, format_, target.registers, is_streamed)
    span = panel * width
    panels = packed(product, format_, span) if is_packed else in_place(product, span)
    groups = left.windows(-1, format_.terms, format_.terms)[..., 0] if format_.terms > 1 else left
    moves = [
        attrs.evolve(view, shape=groups.shape[terms], strides=view.strides[axes])
        for view, axes in ((panels, slice(batch, -1)), (groups, terms))
    ]
    tabled = [result, left]
    if fused:
        tabled[_RESULT], *others = fused.views.values()
        tabled += (view for view in others if view.buffer is not result.buffer)
    return _Plan(
        product,
        fused,
        panels,
        format_,
        is_packed,
        is_streamed,
        width,
        panel,
        tiles,
        spans(groups.shape[terms], moves, range(product.depth)),
        tabled,
        min(most_tabled, each_token * tokens) if isinstance(each_token, int) else most_tabled,
        may_overflow,
        joins_tokens,
    )


def _tiling(
    vectors: int, counts: Sequence[int], format_: Plain, registers: int, is_streamed: bool
) -> tuple[int, list[tuple[int, int]]]:
    """The vectors in a panel, and the tiles, for the least time with the first and last counts."""

    def cycles(tiles: Sequence[tuple[int, int]], rows: int) -> float:
        total, left = 0, rows
        for height, span in tiles:
            bands, left = divmod(left, height)
            strips = (min(span, vectors - start) for start in range(0, vectors, span))
            total += bands * sum(max(height * n, _SUMS_IN_FLIGHT, height + n) + 1 for n in strips)
        return total / max(rows, 1)

    def tiles_of(panel: int) -> list[tuple[int, int]]:
        heights = _heights(min(_TALLEST, format_.tallest(panel, registers)), counts)
        if is_streamed:  # which waits for memory, and not for a sum
            return [(height, panel) for height in heights]
        return [(n, panel * math.ceil(_SUMS_IN_FLIGHT / (n * panel))) for n in heights]

    panels = [1] if vectors == 1 else range(2, min(vectors, 3 if registers == 16 else 4) + 1)
    options = [(panel, tiles_of(panel)) for panel in panels]
    return min(options, key=lambda each: cycles(each[1], counts[0]) + cycles(each[1], counts[-1]))


def _heights(tallest: int, counts: Collection[int]) -> list[int]:
    """Those that these numbers of rows need, tallest first."""
    needed = []
    for height in [tallest, *range(min(tallest - 1, 4), 0, -1)]:
        if max(counts) >= height:
            needed.append(height)
        counts = {count % height for count in counts}
    return needed


@attrs.frozen
class _Lister:
    """Writes the step's own function, which fills the table and calls the job."""

    rows: Rows
    plan: _Plan
    context: str
    job: str

    def batches(self, row: Row) -> Iterator[list[Integer]]:
        """The loops over the batch axes. Each round's right side is put in the context."""
        code, plan = self.rows.code, self.plan
        for word, dim in enumerate(plan.varying, _SIZES):
            code.write("i64", row.size(dim), self.context, word)

        def nested(indices: list[Integer]) -> Iterator[list[Integer]]:
            if len(indices) == plan.product.batch:
                code.write("ptr", self._start(row, plan.panels, indices), self.context, _RIGHT)
                yield indices
                return
            count = row.size(plan.product.result.shape[len(indices)])
            for index in [0] if count == 1 else code.loop(0, count):
                yield from nested([*indices, index])

        return nested([])

    def list_rows(self, row: Row, indices: Sequence[Integer], count: list[Vector]) -> None:
        code, plan, result = self.rows.code, self.plan, self.plan.product.result
        starts = [self._start(row, view, indices) for view in plan.tabled]
        axes = row.axes(spans(result.shape, plan.tabled, range(len(indices), result.ndim - 1)))
        table = code.advance(self.context, plan.table_start, WORD)
        for pointers in code.walk(starts, axes, count):
            listed = code.element(count[0], 0)
            entry = code.advance(table, listed, WORD * len(pointers))
            for word, pointer in enumerate(pointers):
                code.write("ptr", pointer, entry, word)
            listed = code.integer("add", listed, 1)
            if plan.may_overflow:
                with code.when(is_full := code.test("eq", listed, plan.most_tabled)):
                    self.work_through(listed)
                listed = code.choose(is_full, 0, listed)
            count[0] = code.spread(listed, INT64, 1)

    def work_through(self, count: Integer) -> None:
        code, plan = self.rows.code, self.plan
        code.write("i64", count, self.context, _COUNT)
        if not plan.is_streamed:
            code.do(f"call void {self.job}(ptr {self.context}, i64 0, i64 1, i64 0)")
            return
        if plan.prefetches:
            code.write("ptr", self.rows.argument(FOLLOWING), self.context, _FOLLOWING)
        team, parts = self.rows.argument(TEAM), plan.panels.shape[-1] * plan.row_groups
        with code.when(code.test("sgt", count, 0)):
            code.do(
                f"call void @offer(ptr {team}, ptr {self.job}, ptr {self.context}, i64 {parts})"
            )

    def _start(self, row: Row, view: Tensor, indices: Sequence[Integer]) -> str:
        pointer = row.pointer(view)
        for index, stride in zip(indices, view.strides, strict=False):
            pointer = self.rows.code.advance(pointer, index, row.size(stride * view.dtype.itemsize))
        return pointer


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


class _Tiles:
    """Writes the job, which works through the rows in the table."""

    def __init__(self, code: Function, maths: Maths, plan: _Plan) -> None:
        self._code, self._maths, self._plan = code, maths, plan
        self._dtype, self._size = plan.product.result.dtype, plan.product.result.dtype.itemsize
        self._count, self._right = (
            code.read("i64", "%context"),
            code.read("ptr", "%context", _RIGHT),
        )
        self._sizes = {
            dim: code.read("i64", "%context", word) for word, dim in enumerate(plan.varying, _SIZES)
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
        counts = range(math.ceil(terms / _DEEPEST_PIECE), terms // (_DEEPEST_PIECE // 4) + 1)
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
        if widens or (plan.prefetches and plan.group_bytes <= _MANY_ROWS // tallest * LINE):
            stop = code.integer("sub", end, code.integer("urem", count, tallest))
            with code.when(are_many := code.test("sge", count, _MANY_ROWS)):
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
        other = code.read("ptr", "%context", _FOLLOWING)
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
        lefts = [code.advance(self._listed(row, n, _LEFT), strip.term) for n in range(height)]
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
            start = self._code.advance(self._listed(row, n, _RESULT), strip.column)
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
                place = code.advance(starts[_RESULT], column, self._size)
                read = functools.partial(self._operand, fused, starts, column, width)
                code.store(place, evaluate(self._maths, fused.epilogue, read))

    def _operand(
        self, fused: FusedProduct, starts: Sequence[str], column: str, width: int, view: Tensor
    ) -> Vector:
        if view not in fused.views:
            return splat(number_of(view), view.dtype, width)
        is_sums = view.buffer is fused.product.result.buffer
        word = _RESULT if is_sums else self._plan.tabled.index(fused.views[view], _LEFT + 1)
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
