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

from collections.abc import Callable, Iterator, Sequence

import attrs

from dataflow.kernels.cpu.addressing import FOLLOWING, TEAM, Row, Rows, spans
from dataflow.kernels.cpu.functions import Maths
from dataflow.kernels.cpu.layout import WORD
from dataflow.kernels.cpu.llvm_text import Function, Integer, Vector, splat
from dataflow.kernels.cpu.product_plan import (
    COUNT,
    NEXT_WEIGHTS,
    RIGHT,
    SIZES,
    ProductPlan,
    plan_product,
)
from dataflow.kernels.cpu.target import Target
from dataflow.kernels.cpu.team import JOB
from dataflow.kernels.cpu.tiles import TileWriter
from dataflow.kernels.ir.instructions import INT64, Product, Tensor
from dataflow.kernels.passes.steps import FusedProduct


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
    plan, code = plan_product(step, target, most_rows, weight_bytes), rows.code
    job = Function()
    TileWriter(job, Maths(job, target), plan).write()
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
class _Lister:
    """Writes the step's own function, which fills the table and calls the job."""

    rows: Rows
    plan: ProductPlan
    context: str
    job: str

    def batches(self, row: Row) -> Iterator[list[Integer]]:
        """The loops over the batch axes. Each round's right side is put in the context."""
        code, plan = self.rows.code, self.plan
        for word, dim in enumerate(plan.varying, SIZES):
            code.write("i64", row.size(dim), self.context, word)

        def nested(indices: list[Integer]) -> Iterator[list[Integer]]:
            if len(indices) == plan.product.batch:
                code.write("ptr", self._start(row, plan.panels, indices), self.context, RIGHT)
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
        code.write("i64", count, self.context, COUNT)
        if not plan.is_streamed:
            code.do(f"call void {self.job}(ptr {self.context}, i64 0, i64 1, i64 0)")
            return
        if plan.prefetches:
            code.write("ptr", self.rows.argument(FOLLOWING), self.context, NEXT_WEIGHTS)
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
