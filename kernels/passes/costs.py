"""Roughly how long steps take, in the multiply-adds of a product."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from dataflow.kernels.ir import sizes
from dataflow.kernels.ir.instructions import Product, Repeat
from dataflow.kernels.ir.sizes import Dim
from dataflow.kernels.passes.steps import FusedProduct, Loop, Step, Tiled

ELEMENT_COST = 3
"""An instruction on one element of a loop."""

_TERM_COSTS = {"exp": 16, "log": 24, "tanh": 24, "sigmoid": 20, "divide": 4, "sqrt": 6}
_ROUND_COST = 100
_LEAST_COLUMNS = 8


def instructions_of(loop: Loop) -> int:
    """For one element."""
    return sum(_TERM_COSTS.get(term.function, 1) for term in loop.terms.values())


def cost_of(step: Step) -> Dim:
    if isinstance(step, Repeat):
        return step.count * sizes.total(_ROUND_COST + cost_of(each) for each in step.body)
    if isinstance(step, Product):
        columns = step.result.shape[-1]
        padded = max(columns, _LEAST_COLUMNS) if isinstance(columns, int) else columns
        return step.operands[0].size * padded
    if isinstance(step, Loop):
        return ELEMENT_COST * step.source.size * (1 + instructions_of(step))
    assert not isinstance(step, FusedProduct | Tiled), "costs are counted before those passes"
    return ELEMENT_COST * sizes.total(view.size for view in step.operands)


def weight_bytes_of(steps: Iterable[Step]) -> Iterator[int]:
    """Of the constants that products read, which the tokens of one call share."""
    for step in steps:
        if isinstance(step, Repeat):
            yield from weight_bytes_of(step.body)
        elif isinstance(step, Product) and step.operands[1].is_weights:
            weights, blocks = step.operands[1], step.operands[1].buffer.blocks
            yield int(weights.nbytes if blocks is None else weights.size * blocks.bits // 8)
