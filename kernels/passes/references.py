"""Choose the tokens and states that machine code reads and writes where they are.

A small token is copied into the scratch of its call, which costs less than telling the code where
it is. One that is large, or whose size varies, is passed by reference. So is such a state: a step
reads the old array and fills a new one, or appends to the old one.
"""

from __future__ import annotations

from collections.abc import Collection

import attrs
import numpy as np

from dataflow.kernels.ir.instructions import (
    FLOAT32,
    Buffer,
    Instruction,
    Map,
    Reduce,
    Routine,
    State,
    Tensor,
)
from dataflow.kernels.ir.sizes import at_most, is_fixed
from dataflow.kernels.ir.views import memory_order

_MOST_COPIED_BYTES = 256 << 10


def is_passed_by_reference(view: Tensor) -> bool:
    return not is_fixed(*view.shape) or not at_most(view.nbytes, _MOST_COPIED_BYTES)


def with_references(routine: Routine, held: Collection[int]) -> tuple[Routine, list[Buffer]]:
    """The buffers that the caller supplies, given the states that are `held` by reference.

    Each result among them becomes the whole of a buffer, by a copy if need be.
    """
    work = list(routine.instructions)
    given = [
        view for view in (*routine.inputs, *routine.parameters) if is_passed_by_reference(view)
    ]
    given += [routine.states[number].previous for number in held]
    supplied = dict.fromkeys(view.buffer for view in given)
    shareable = {view.buffer for each in work for view in each.results}
    shareable.update(view.buffer for view in given if view.is_whole)

    def whole(view: Tensor) -> Tensor:
        if not (view.is_whole and view.buffer in shareable):
            view, source = Tensor.new(view.shape, view.dtype), view
            work.extend([Map("", view, (source,), "cast")] if view.size else [])
        supplied[view.buffer] = None
        return view

    states = list(routine.states)
    for number in held:
        state = states[number]
        states[number] = state if state.growth else attrs.evolve(state, fed=whole(state.fed))
        supplied[states[number].fed.buffer] = None
    outputs = [whole(view) if is_passed_by_reference(view) else view for view in routine.outputs]
    changed = attrs.evolve(routine, states=tuple(states), outputs=tuple(outputs))
    return attrs.evolve(changed, instructions=tuple(work)), list(supplied)


def nan_probe(state: State) -> list[Instruction]:
    """Makes one number that is NaN if anything that is new in a state is."""
    new = state.fed
    if new.dtype.kind != "f" or new.size == 0:
        return []
    if state.growth is not None:
        axis = state.growth.axis
        length = state.previous.shape[axis]
        new = new.part(axis, length, new.shape[axis] - length)
    ordered = new.transpose(memory_order(new))
    wide = Tensor.new(ordered.shape, np.promote_types(new.dtype, FLOAT32))
    greatest = Reduce("", Tensor.new((), wide.dtype), (wide,), "maximum", interleaved=True)
    return [Map("", wide, (ordered,), "cast"), greatest]
