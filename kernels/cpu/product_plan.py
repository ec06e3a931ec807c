"""The tiles, panels and table that suit one product on one processor. See `matmul.py`."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import attrs

from dataflow import blobs
from dataflow.kernels.cpu.addressing import Span, spans
from dataflow.kernels.cpu.panels import Plain, format_of, in_place, packed
from dataflow.kernels.cpu.scheduling import streams
from dataflow.kernels.cpu.target import Target
from dataflow.kernels.ir import sizes
from dataflow.kernels.ir.instructions import Product, Tensor
from dataflow.kernels.ir.sizes import Dim, is_fixed, typical
from dataflow.kernels.passes.steps import FusedProduct

_TALLEST = 8
"""Each row of a tile takes a register for its address."""
_SUMS_IN_FLIGHT = 8
"""Two multiply-adds start in each cycle, and take four."""
_WHOLE_TILES = 24
_MOST_TABLED = 10 * _WHOLE_TILES
_TABLED_BYTES = 256 << 10
DEEPEST_PIECE = 1536
_LEAST_PARTS = 8
_FAR_BYTES = 16 << 20
MANY_ROWS = 32
"""For so many rows, arithmetic is the bound, and narrow weights are widened once for all tiles."""

# The words of a job's context. The sizes that vary follow, and then the table.
COUNT, RIGHT, NEXT_WEIGHTS, SIZES = range(4)
# The words of a row's entry in the table. The operands of an epilogue follow.
RESULT, LEFT = range(2)


@attrs.frozen
class ProductPlan:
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
        return SIZES + len(self.varying)

    @property
    def row_groups(self) -> int:
        """With few panels, threads share out the rows too."""
        return math.ceil(_LEAST_PARTS / int(self.panels.shape[-1]))


def plan_product(
    step: Product | FusedProduct, target: Target, most_rows: int, weight_bytes: int
) -> ProductPlan:
    product, fused = (step, None) if isinstance(step, Product) else (step.product, step)
    (left, right), batch, result = product.operands, product.batch, product.result
    width, is_packed = target.vector_bytes // result.dtype.itemsize, right.is_weights
    is_streamed = streams(product, weight_bytes)
    terms = slice(left.ndim - product.depth, None)
    joins_tokens = is_packed and is_fixed(*left.strides[terms])
    each_token, tokens = sizes.product(result.shape[batch:-1]), most_rows if joins_tokens else 1
    most_tabled = _MOST_TABLED
    if is_streamed:
        deepest = min(int(sizes.product(left.shape[terms])), DEEPEST_PIECE)
        most = _TABLED_BYTES // (deepest * left.dtype.itemsize)
        most_tabled = min(most_tabled, max(2 * _WHOLE_TILES, most - most % _WHOLE_TILES))
    may_overflow = not sizes.at_most(each_token * tokens, most_tabled)
    if isinstance(each_token, int) and not is_streamed:
        counts = [each_token * (1 + more) for more in range(tokens)]
    else:
        counts = [_TALLEST, *range(1, _WHOLE_TILES + 1)]
    vectors = math.ceil(max(1, typical(right.shape[-1])) / width)
    may_have_few_rows = not sizes.at_most(MANY_ROWS, each_token)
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
        tabled[RESULT], *others = fused.views.values()
        tabled += (view for view in others if view.buffer is not result.buffer)
    return ProductPlan(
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
