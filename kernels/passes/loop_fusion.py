"""Turn a routine's maps, gathers and reductions into as few loops as possible.

Both rewrites rest on one fact: a view of a map's result is the same map of views of its operands,
whenever the view's axes never carry from one of the result's axes into the next.

    forwarding    a reader of a copy reads the original
    inlining      a map is computed inside the loops that read it, if that repeats no work
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import attrs

from dataflow.kernels.ir.instructions import (
    Buffer,
    Gather,
    Instruction,
    Map,
    Product,
    Reduce,
    Repeat,
    Tensor,
    Work,
    merge_axes,
)
from dataflow.kernels.passes.copy_propagation import route

_MOST_TERMS = 48
"""In one loop, so that its values fit the registers and compiling stays linear."""
_MOST_COPIES_SEARCHED = 64


@attrs.frozen
class Term:
    """An elementwise function, or "gather"."""

    function: str
    operands: tuple[Tensor, ...]


@attrs.define(eq=False)
class Loop:
    """result = source, or the `fold` of source's extra axes. A view in `terms` is not in memory."""

    path: str
    result: Tensor
    source: Tensor
    fold: str | None = None
    terms: dict[Tensor, Term] = attrs.Factory(dict)
    """Each comes before those that it reads."""

    @property
    def operands(self) -> tuple[Tensor, ...]:
        read = [self.source, *(view for term in self.terms.values() for view in term.operands)]
        return tuple(view for view in dict.fromkeys(read) if view not in self.terms)

    @property
    def gathers(self) -> bool:
        """If so, it reads outside the views that are its operands."""
        return any(term.function == "gather" for term in self.terms.values())

    @property
    def results(self) -> tuple[Tensor, ...]:
        return (self.result,)


Step: TypeAlias = "Loop | Product | Repeat[Step]"


def fuse(instructions: Sequence[Work], leaving: Sequence[Tensor]) -> list[Step]:
    """The steps that are needed to make the `leaving` views, in order."""
    instructions = _forward_copies(route(_forward_copies(instructions), leaving))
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
            step = instruction if isinstance(instruction, Product) else _loop_of(instruction)
            steps.append(step)
            if isinstance(step, Product) or isinstance(instruction, Gather):
                stored.update(view.buffer for view in instruction.operands)
                continue
            uses = [(step, view) for view in instruction.operands]
        for loop, view in uses:
            readers.setdefault(view.buffer, {})[loop, view] = None
    return steps[::-1]


def _loop_of(instruction: Instruction) -> Loop:
    path, result, operands = instruction.path, instruction.result, instruction.operands
    if isinstance(instruction, Reduce):
        return Loop(path, result, operands[0], instruction.function)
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
        or sum(view.size for _, view in readers) > result.size
        or any(len(loop.terms) >= _MOST_TERMS for loop, _ in readers)
    ):
        return None
    terms = []
    for _, view in readers:
        if (operands := _operands_seen_through(instruction, view)) is None:
            return None
        terms.append(Term(instruction.function, operands))
    uses = []
    for (loop, view), term in zip(readers, terms, strict=True):
        loop.terms[view] = term
        uses += [(loop, operand) for operand in term.operands]
    return uses


def _forward_copies(instructions: Sequence[Work]) -> list[Work]:
    copies: dict[Buffer, list[Map]] = {}

    def original(view: Tensor) -> Tensor:
        for copy in copies.get(view.buffer, [])[:_MOST_COPIES_SEARCHED]:
            if operands := _operands_seen_through(copy, view):
                return operands[0]
        return view

    rewritten: list[Work] = []
    for each in instructions:
        if isinstance(each, Repeat):  # which may write over a copy
            for view in each.results:
                copies.pop(view.buffer, None)
        elif isinstance(each, Product):  # its right side was copied in order to be contiguous
            each = attrs.evolve(each, operands=(original(each.operands[0]), each.operands[1]))
        elif not isinstance(each, Gather):  # which reads outside its view
            each = attrs.evolve(each, operands=tuple(map(original, each.operands)))
        rewritten.append(each)
        if isinstance(each, Map) and each.is_copy:
            copies.setdefault(each.result.buffer, []).append(each)
    return rewritten


def _operands_seen_through(map_: Map, view: Tensor) -> tuple[Tensor, ...] | None:
    """The views of a map's operands that give `view`, if it lies squarely within the result."""
    result = map_.result
    order = sorted(range(result.ndim), key=lambda axis: -result.strides[axis])
    sizes, (strides, *operand_strides) = merge_axes(
        [result.shape[axis] for axis in order],
        *([each.strides[axis] for axis in order] for each in (result, *map_.operands)),
    )
    start = _digits(view.offset - result.offset, strides)
    moves = [
        _digits(stride * (n > 1), strides)
        for n, stride in zip(view.shape, view.strides, strict=True)
    ]
    if start is None or None in moves:
        return None
    for axis, size in enumerate(sizes):
        reaches = [move[axis] * (n - 1) for move, n in zip(moves, view.shape, strict=True) if move]
        lowest = start[axis] + sum(reach for reach in reaches if reach < 0)
        if lowest < 0 or lowest + sum(map(abs, reaches)) >= size:
            return None
    return tuple(
        Tensor(
            operand.buffer,
            operand.offset + _dot(start, steps),
            view.shape,
            tuple(_dot(move or (), steps) for move in moves),
        )
        for operand, steps in zip(map_.operands, operand_strides, strict=True)
    )


def _digits(distance: int, strides: Sequence[int]) -> list[int] | None:
    """A distance in memory as a move along each axis, if it is one."""
    rest, digits = abs(distance), []
    for stride in strides:
        digit, rest = divmod(rest, stride)
        digits.append(digit if distance > 0 else -digit)
    return None if rest else digits


def _dot(digits: Sequence[int], strides: Sequence[int]) -> int:
    return sum(digit * stride for digit, stride in zip(digits, strides, strict=False))
