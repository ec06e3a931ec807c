"""Compute only the part of a result that is read, such as the logits of the last position.

An instruction whose readers all keep to one range of an axis is cut down to that range. It then
reads less itself, so the cut goes on up the routine.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import attrs

from dataflow.kernels.ir.instructions import (
    Buffer,
    Gather,
    Instruction,
    Map,
    Product,
    Routine,
    Scatter,
    Tensor,
    Work,
)
from dataflow.kernels.ir.sizes import Dim, at_most, is_fixed, typical
from dataflow.kernels.ir.views import laid_out_like, locate, memory_order


def narrow(routine: Routine) -> Routine:
    writers = Counter(view.buffer for each in routine.instructions for view in each.results)
    kept = {state.fed.buffer for state in routine.states}
    read: dict[Buffer, list[Tensor]] = {}
    for view in routine.outputs:
        read.setdefault(view.buffer, []).append(view)
    facts = [bound.slack for bound in routine.bounds]
    moved: dict[Tensor, Tensor] = {}
    work: list[Work] = []
    for each in reversed(routine.instructions):
        if not isinstance(each, Instruction) or isinstance(each, Gather | Scatter):
            kept.update(view.buffer for view in each.operands)
        elif writers[buffer := each.result.buffer] == 1 and buffer not in kept and buffer in read:
            each = _narrowed(each, read[buffer], facts, moved)
        work.append(each)
        for view in each.operands:
            read.setdefault(view.buffer, []).append(view)
    if not moved:
        return routine
    outputs = tuple(moved.get(view, view) for view in routine.outputs)
    instructions = tuple(
        attrs.evolve(each, operands=tuple(moved.get(view, view) for view in each.operands))
        if isinstance(each, Instruction)
        else each
        for each in reversed(work)
    )
    return attrs.evolve(routine, outputs=outputs, instructions=instructions)


def _narrowed(
    each: Instruction, readers: Sequence[Tensor], facts: Sequence[Dim], moved: dict[Tensor, Tensor]
) -> Instruction:
    """The instruction with a smaller result. `moved` gets its readers' new views."""
    result = each.result
    is_copy = isinstance(each, Map) and each.is_copy  # which copy propagation does better
    if is_copy or any(typical(view.size) >= typical(result.size) for view in readers):
        return each
    axes = [axis for axis in memory_order(result) if result.shape[axis] != 1]
    shape, strides = (tuple(dims[axis] for axis in axes) for dims in (result.shape, result.strides))
    places = [place for view in readers if (place := locate(view, result.offset, shape, strides))]
    if len(places) < len(readers):
        return each

    def holds(slack: Dim) -> bool:
        return any(at_most(fact, slack) for fact in (0, *facts))

    starts: list[Dim] = [0] * len(axes)
    narrower = each
    for number, axis in enumerate(axes):
        (low, high), *others = {(place.lowest[number], place.highest[number]) for place in places}
        size, count = shape[number], high - low + 1
        is_within = holds(low) and holds(count) and holds(size - 1 - high)
        if not others and count != size and is_within and _can_cut(each, axis, low, count):
            starts[number], narrower = low, _cut(narrower, axis, low, count)
    if narrower is each:
        return each
    smaller = laid_out_like([result], narrower.result.shape, result.dtype)
    new_strides = [smaller.strides[axis] for axis in axes]
    for view, place in zip(readers, places, strict=True):
        start = tuple(old - cut for old, cut in zip(place.start, starts, strict=True))
        moved[view] = attrs.evolve(place, start=start).view(view.shape, smaller, new_strides)
    return attrs.evolve(narrower, result=smaller)


def _can_cut(each: Instruction, axis: int, start: Dim, count: Dim) -> bool:
    """Weights are packed as the routine is compiled, so their part must be known by then."""
    is_row = not isinstance(each, Product) or each.batch <= axis < each.result.ndim - 1
    return is_row or (is_fixed(start, count) and each.operands[-1].buffer.blocks is None)


def _cut(each: Instruction, axis: int, start: Dim, count: Dim) -> Instruction:
    axes: Sequence[int | None] = [axis] * len(each.operands)
    if isinstance(each, Product):
        is_column = axis == each.result.ndim - 1
        axes = (None, -1) if is_column else (axis, axis if axis < each.batch else None)
    operands = tuple(
        view if own is None else view.part(own, start, count)
        for view, own in zip(each.operands, axes, strict=True)
    )
    return attrs.evolve(each, result=each.result.part(axis, start, count), operands=operands)
