"""Turn a routine's maps, gathers and reductions into as few loops as possible.

Both rewrites rest on one fact: a view of a map's result is the same map of views of its operands,
whenever the view's axes never carry from one of the result's axes into the next.

    forwarding    a reader of a copy reads the original
    inlining      a map is computed inside the loops that read it, if that repeats no work
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from dataflow.kernels.ir.instructions import (
    UINT8,
    Buffer,
    Gather,
    Instruction,
    Map,
    Product,
    Reduce,
    Repeat,
    Scatter,
    Tensor,
    Work,
)
from dataflow.kernels.ir.sizes import at_most, typical
from dataflow.kernels.ir.views import seen_through
from dataflow.kernels.passes.copy_propagation import propagate_copies
from dataflow.kernels.passes.steps import Loop, Step, Term

_MOST_TERMS = 48
"""In one loop, so that its values fit the registers and compiling stays linear."""
_MOST_COPIES_SEARCHED = 64


def fuse(instructions: Sequence[Work], leaving: Sequence[Tensor]) -> list[Step]:
    """The steps that are needed to make the `leaving` views, in order."""
    instructions = _forward_copies(propagate_copies(_forward_copies(instructions), leaving))
    stored = {view.buffer for view in leaving}
    readers: dict[Buffer, dict[tuple[Loop, Tensor], None]] = {}
    steps: list[Step] = []
    for instruction in reversed(instructions):
        if isinstance(instruction, Repeat):
            if any(view.buffer in stored or view.buffer in readers for view in instruction.results):
                shared = [Tensor.whole(buffer, [buffer.size]) for buffer in instruction.cursors]
                body = tuple(fuse(instruction.body, shared))
                steps.append(Repeat(instruction.path, instruction.count, body, instruction.cursors))
                stored.update(view.buffer for view in (*steps[-1].operands, *steps[-1].results))
            continue
        buffer = instruction.result.buffer
        if buffer not in stored and buffer not in readers:
            continue
        uses = None if buffer in stored else _inline(instruction, list(readers[buffer]))
        if uses is None:
            step = _step_of(instruction)
            steps.append(step)
            if not isinstance(step, Loop) or step.gathers:
                stored.update(view.buffer for view in instruction.operands)
                continue
            uses = [(step, view) for view in instruction.operands]
        for loop, view in uses:
            readers.setdefault(view.buffer, {})[loop, view] = None
    return steps[::-1]


def _step_of(instruction: Instruction) -> Loop | Product | Scatter:
    if isinstance(instruction, Product | Scatter):
        return instruction
    path, result, operands = instruction.path, instruction.result, instruction.operands
    if isinstance(instruction, Reduce):
        return Loop(path, result, operands[0], instruction.function, instruction.interleaved)
    function = instruction.function if isinstance(instruction, Map) else "gather"
    return Loop(path, result, result, terms={result: Term(function, operands)})


def _inline(
    instruction: Instruction, readers: list[tuple[Loop, Tensor]]
) -> list[tuple[Loop, Tensor]] | None:
    """Define a map in all its readers and return what they now read, or else change nothing."""
    result = instruction.result
    if (
        not isinstance(instruction, Map)
        or result.size != result.buffer.size
        or sum(typical(view.size) for _, view in readers) > typical(result.size)
        or any(len(loop.terms) >= _MOST_TERMS for loop, _ in readers)
    ):
        return None
    terms = []
    for _, view in readers:
        if (operands := seen_through(result, instruction.operands, view)) is None:
            return None
        terms.append(Term(instruction.function, tuple(operands)))
    uses = []
    for (loop, view), term in zip(readers, terms, strict=True):
        loop.terms[view] = term
        uses += [(loop, operand) for operand in term.operands]
    return uses


def _is_there(part: Tensor, view: Tensor) -> bool:
    """Whether a part of a buffer has elements whenever the view has. If not, the next is read."""
    return part.size == part.buffer.size or all(
        any(at_most(least, size) for least in (1, *view.shape)) for size in part.shape
    )


def _forward_copies(instructions: Sequence[Work]) -> list[Work]:
    copies: dict[Buffer, list[Map]] = {}

    def original(view: Tensor) -> Tensor:
        for copy in copies.get(view.buffer, [])[:_MOST_COPIES_SEARCHED]:
            if _is_there(copy.result, view) and (
                operands := seen_through(copy.result, copy.operands, view)
            ):
                return operands[0]
        return view

    rewritten: list[Work] = []
    for each in instructions:
        if isinstance(each, Repeat):  # which may write over a copy
            for view in each.results:
                copies.pop(view.buffer, None)
        elif isinstance(each, Product):
            left, right = map(original, each.operands)
            is_usable = (
                right.strides[-2:] == each.operands[1].strides[-2:] and not right.is_constant
            )
            if left.dtype == UINT8 or right.buffer.blocks:  # its terms must stay side by side
                left = each.operands[0]
            each = attrs.evolve(each, operands=(left, right if is_usable else each.operands[1]))
        elif not isinstance(each, Gather | Scatter):  # which reach outside their views
            each = attrs.evolve(each, operands=tuple(map(original, each.operands)))
        rewritten.append(each)
        if isinstance(each, Map) and each.is_copy:
            copies.setdefault(each.result.buffer, []).append(each)
    return rewritten
