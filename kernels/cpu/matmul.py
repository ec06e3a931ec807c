"""The code of one matrix product.

A *tile* is a few rows by a few vectors of columns, whose sums stay in registers all along the
depth. Vectors run across columns and never along the depth, so each sum takes its terms in the same
order in any tile, on any processor.

Weights are packed into panels, a few vectors wide, in the order in which they are read. With
weights, the rows of all tokens in a call are rows of one product. A table says where each row
starts, so the windows of a convolution are read in place.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import attrs
import numpy as np

from dataflow.kernels.cpu.functions import Maths
from dataflow.kernels.cpu.llvm_text import Axis, Function, Integer, Vector, merged_axes, splat
from dataflow.kernels.cpu.target import Target
from dataflow.kernels.ir.instructions import INT64, Array, Buffer, Product, Tensor

_TALLEST = 8
"""Each row of a tile takes a register for its address."""
_SUMS_IN_FLIGHT = 8
"""Two multiply-adds start in each cycle, and take four."""


def write_product(
    code: Function, product: Product, row_bytes: int, most_rows: int, target: Target
) -> Sequence[Tensor]:
    """Write the body of f(%rows, %p0, %p1, ...), and return the view that each pointer is to."""
    left, right = product.operands
    width, shared = target.vector_bytes // left.dtype.itemsize, right.is_constant
    each_token = math.prod(product.result.shape[product.batch : -1])
    tokens = most_rows if shared else 1
    counts = [each_token * (1 + more) for more in range(tokens)]
    panel, tiles = _tiling(math.ceil(right.shape[-1] / width), counts, target.registers)
    panels = (_packed if shared else _in_place)(product, panel * width)
    writer = _Tiles(code, Maths(code, target), product, panels, panel, width)
    batch = merged_axes(product.result.shape, [product.result, left, panels], range(product.batch))
    for token in [0] if shared else code.loop(0, "%rows"):
        starts = [
            code.advance(f"%p{number}", token, 0 if view.is_constant else row_bytes)
            for number, view in enumerate((product.result, left, panels))
        ]
        rows = code.integer("mul", "%rows", each_token) if shared else each_token
        for pointers in code.walk(starts, batch):
            done: Integer = 0
            for height, vectors in tiles:
                spare = code.integer("urem", code.integer("sub", rows, done), height)
                stop = code.integer("sub", rows, spare)
                writer.band(pointers, done, stop, height, vectors)
                done = stop
    return [product.result, left, panels, _row_table(product, row_bytes, tokens)]


def _tiling(
    vectors: int, counts: Sequence[int], registers: int
) -> tuple[int, list[tuple[int, int]]]:
    """The vectors in a panel, and the tiles, for the least time with the fewest and most rows."""

    def cycles(tiles: Sequence[tuple[int, int]], rows: int) -> float:
        total, left = 0, rows
        for height, span in tiles:
            bands, left = divmod(left, height)
            strips = (min(span, vectors - start) for start in range(0, vectors, span))
            total += bands * sum(max(height * n, _SUMS_IN_FLIGHT, height + n) + 1 for n in strips)
        return total / rows

    panels = [1] if vectors == 1 else range(2, min(vectors, 3 if registers == 16 else 4) + 1)
    options = [(panel, _tiles(panel, counts, registers)) for panel in panels]
    return min(options, key=lambda each: cycles(each[1], counts[0]) + cycles(each[1], counts[-1]))


def _tiles(panel: int, counts: Collection[int], registers: int) -> list[tuple[int, int]]:
    """(rows, vectors) of the tiles that these numbers of rows need, tallest first."""
    tallest, needed = min(_TALLEST, (registers - panel - 1) // panel), []
    for height in [tallest, *range(min(tallest - 1, 4), 0, -1)]:
        if max(counts) >= height:
            needed.append((height, panel * math.ceil(_SUMS_IN_FLIGHT / (height * panel))))
        counts = {count % height for count in counts}
    return needed


@attrs.frozen
class _Tiles:
    code: Function
    maths: Maths
    product: Product
    panels: Tensor
    """The right side, as [*batch, *depth, panel]; a panel's columns are contiguous."""
    panel: int
    """The vectors in a panel."""
    width: int

    def band(
        self, pointers: Sequence[str], start: Integer, stop: Integer, height: int, vectors: int
    ) -> None:
        """All columns of some rows. A panel stays in the cache while the rows go by."""
        code, size = self.code, self.panels.dtype.itemsize
        span = vectors * self.width
        whole, rest = divmod(self.product.result.shape[-1], span)
        strides = [span * size, 0, vectors // self.panel * self.panels.strides[-1] * size]
        for moved in code.walk(pointers, [Axis(whole, strides)]) if whole else ():
            for row in code.loop(start, stop, height):
                self._tile(moved, row, height, span)
        if rest:
            moved = [code.advance(p, whole, s) for p, s in zip(pointers, strides, strict=True)]
            for row in code.loop(start, stop, height):
                self._tile(moved, row, height, rest)

    def _tile(self, pointers: Sequence[str], row: str, height: int, columns: int) -> None:
        code, dtype = self.code, self.panels.dtype
        result, left, right = pointers
        entries = code.advance("%p3", row, 2 * INT64.itemsize)
        lefts = [self._look_up(left, entries, 2 * n) for n in range(height)]
        kept = [min(self.width, columns - start) for start in range(0, columns, self.width)]
        widths = [self.width] * len(kept) if self.panels.is_constant else kept
        sums = [splat(0, dtype, width) for _ in lefts for width in widths]
        for moved in code.walk([right, *lefts], self._depth(height), sums, unroll=True):
            self._add_terms(sums, moved[1:], moved[0], widths)
        for n in range(height):
            start = self._look_up(result, entries, 2 * n + 1)
            for vector, count in enumerate(kept):
                place = code.advance(start, vector * self.width * dtype.itemsize)
                code.store(place, code.pick(sums[n * len(kept) + vector], range(count)))

    def _add_terms(
        self, sums: list[Vector], lefts: Sequence[str], right: str, widths: Sequence[int]
    ) -> None:
        code, dtype = self.code, self.panels.dtype
        factors: dict[tuple[int, int], Vector] = {}
        weights: dict[int, Vector] = {}
        cells = [(n, vector) for n in range(len(lefts)) for vector in range(len(widths))]
        # The shorter side is held in registers while the longer one passes through.
        for n, vector in cells if len(lefts) >= len(widths) else sorted(cells, key=lambda c: c[1]):
            width = widths[vector]
            if (n, width) not in factors:
                factors[n, width] = code.load(lefts[n], dtype, width, stride=0)
            if vector not in weights:
                panel, part = divmod(vector, self.panel)
                ahead = panel * self.panels.strides[-1] + part * self.width
                place = code.advance(right, ahead, dtype.itemsize)
                weights[vector] = code.load(place, dtype, width)
            at = n * len(widths) + vector
            sums[at] = self.maths("multiply_add", factors[n, width], weights[vector], sums[at])

    def _depth(self, height: int) -> list[Axis]:
        left, batch, depth = self.product.operands[0], self.product.batch, self.product.depth
        left = left[(*[0] * (left.ndim - depth), ...)]
        views = [self.panels[(*[0] * batch, ...)], *[left] * height]
        return merged_axes(left.shape, views, range(depth))

    def _look_up(self, base: str, entries: str, number: int) -> str:
        entry = self.code.advance(entries, number * INT64.itemsize)
        return self.code.advance(base, self.code.let(f"load i64, ptr {entry}"))


def _packed(product: Product, span: int) -> Tensor:
    weights = product.operands[1].known
    assert weights is not None
    *outer, columns = weights.shape
    padded = np.zeros((*outer, math.ceil(columns / span), span), weights.dtype)
    padded.reshape(*outer, -1)[..., :columns] = weights
    by_panel = _constant(np.moveaxis(padded, -2, product.batch))
    return by_panel.moveaxis(product.batch, -2)[..., 0]


def _in_place(product: Product, span: int) -> Tensor:
    right = product.operands[1]
    shape = (*right.shape[:-1], math.ceil(right.shape[-1] / span))
    return Tensor(right.buffer, right.offset, shape, (*right.strides[:-1], span))


def _row_table(product: Product, row_bytes: int, tokens: int) -> Tensor:
    """For each row of so many tokens, where it starts on the left and in the result, in bytes."""
    columns = []
    for view in product.operands[0], product.result:
        starts = np.arange(tokens) * (0 if view.is_constant else row_bytes)
        for axis in range(product.batch, product.result.ndim - 1):
            step = view.strides[axis] * view.dtype.itemsize
            starts = np.add.outer(starts, np.arange(view.shape[axis]) * step)
        columns.append(starts.reshape(-1))
    return _constant(np.stack(columns, axis=-1).astype(INT64))


def _constant(array: Array) -> Tensor:
    return Tensor.whole(Buffer(array.dtype, array.size, array.reshape(-1)), array.shape)
