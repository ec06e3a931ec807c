"""Fuse a bias, an activation or a residual into the product that it follows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dataflow.kernels.ir.instructions import POSITIONS, Product, Tensor
from dataflow.kernels.ir.views import seen_through
from dataflow.kernels.passes.steps import FusedProduct, Loop, Step, readers_of

_MOST_OPERANDS = 12


def fuse_epilogues(
    steps: Sequence[Step], leaving: Sequence[Tensor], gains: Callable[[Product], bool]
) -> list[Step]:
    """A product waits for its one reader, whose other operands are then ready."""
    readers, stored = readers_of(steps), {view.buffer for view in leaving}
    fused: dict[Step, Step | None] = {}
    for step in reversed(steps):
        if isinstance(step, Product) and step.result.buffer not in stored and gains(step):
            match readers.get(step.result.buffer):
                case [Loop() as loop] if loop not in fused and (both := _fused(step, loop)):
                    fused[step], fused[loop] = None, both
    return [new for step in steps if (new := fused.get(step, step)) is not None]


def _fused(product: Product, loop: Loop) -> FusedProduct | None:
    result = product.result
    sums, *others = (view for view in loop.operands if view.buffer is result.buffer)
    if others or loop.fold or loop.gathers or sums.size != result.size:
        return None
    if loop.result.dtype.itemsize != result.dtype.itemsize:  # it holds unfinished sums
        return None
    views = [loop.result, *(view for view in loop.operands if not view.is_number)]
    # If all of the result lies within a view of the same size, that takes each element once.
    moved = seen_through(sums, views, result)
    if moved is None or len(views) > _MOST_OPERANDS or moved[0].strides[-1] != 1:
        return None
    if any(view.strides[-1] not in (0, 1) or view.buffer is POSITIONS for view in moved):
        return None
    return FusedProduct(product, loop, dict(zip(views, moved, strict=True)))
