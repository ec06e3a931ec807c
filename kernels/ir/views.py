"""What the builder works out about views, without adding an instruction."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np

from dataflow.kernels.ir import sizes
from dataflow.kernels.ir.instructions import (
    Array,
    DType,
    Shape,
    Tensor,
    dense_strides,
    merge_axes,
)
from dataflow.kernels.ir.sizes import Dim, at_most, typical

_COPIED_RUNS = 4


def memory_order(x: Tensor) -> list[int]:
    """Axes from outermost to innermost. Those along which nothing varies come first."""
    axes = zip(x.shape, x.strides, strict=True)
    steps = [abs(typical(stride)) * (size not in (0, 1)) for size, stride in axes]
    return sorted(range(x.ndim), key=lambda axis: -(steps[axis] or math.inf))


def laid_out_like(operands: Sequence[Tensor], shape: Sequence[Dim], dtype: DType) -> Tensor:
    """A new tensor whose axes lie in memory like those of the largest run-time operand.

    A row with a column, as of an attention mask, gives row-major order.
    """

    def weight(x: Tensor) -> tuple[bool, int]:
        axes = zip(x.shape, x.strides, strict=True)
        return not x.is_constant, math.prod(typical(n) for n, stride in axes if stride)

    model = max(operands, key=weight)
    is_outer = sum(map(bool, model.strides)) < 2 and sum(any(x.strides) for x in operands) > 1
    order = list(range(len(shape))) if is_outer else memory_order(model)
    dense = Tensor.new([shape[axis] for axis in order], dtype)
    return dense.transpose([order.index(axis) for axis in range(len(order))])


def rotated(x: Tensor, start: int, count: int) -> Tensor:
    """Move `count` axes from `start` to the end."""
    return x.transpose([*range(start), *range(start + count, x.ndim), *range(start, start + count)])


def reshaped_strides(x: Tensor, shape: Sequence[Dim]) -> Shape | None:
    """Strides that give `x` the new shape, if each new axis lies within one evenly spaced run."""
    if x.is_contiguous:
        return dense_strides(tuple(shape))
    lengths, (steps,) = merge_axes(x.shape, x.strides)
    runs = zip(lengths, steps, strict=True)
    strides: list[Dim] = []
    left: Dim = 1
    step: Dim = 0
    for size in shape:
        if left == 1 and size != 1:
            left, step = next(runs, (1, 0))
        left, rest = sizes.divided(left, size)
        if rest:
            return None
        strides.append(left * step)
    return tuple(strides) if left == 1 and next(runs, None) is None else None


@attrs.frozen
class Location:
    """Where a view lies along the axes of another: its first element, and how its own axes move."""

    start: Shape
    moves: tuple[Shape, ...]
    lowest: Shape
    highest: Shape

    def view(self, shape: Shape, of: Tensor, strides: Sequence[Dim]) -> Tensor:
        """The same elements of a tensor whose strides along those axes are `strides`."""
        moved = tuple(_dot(move, strides) for move in self.moves)
        return Tensor(of.buffer, of.offset + _dot(self.start, strides), shape, moved)


def locate(view: Tensor, offset: Dim, shape: Shape, strides: Shape) -> Location | None:
    """None unless it lies squarely within those axes, which come outermost first.

    Any moves that add up to the right distance, and provably stay within each axis, reach the right
    element. So they may be guessed. The proofs take it that nothing is empty, or nothing is read.
    """
    start = _digits(view.offset - offset, strides)
    if start is None:
        return None
    moves, lowest, highest = [], list(start), list(start)
    for count, stride in zip(view.shape, view.strides, strict=True):
        move = _digits(0 if count == 1 else stride, strides)
        if move is None:
            return None
        moves.append(move)
        for axis, digit in enumerate(move):
            if not digit:
                continue
            if at_most(0, digit):
                highest[axis] += digit * (count - 1)
            elif at_most(digit, 0):
                lowest[axis] += digit * (count - 1)
            else:
                return None
    for size, low, high in zip(shape, lowest, highest, strict=True):
        if not (at_most(0, low) or at_most(size - 1, low)):
            return None
        if not (at_most(high, 0) or at_most(high, size - 1)):
            return None
    return Location(start, tuple(moves), tuple(lowest), tuple(highest))


def seen_through(result: Tensor, operands: Sequence[Tensor], view: Tensor) -> list[Tensor] | None:
    """The views of a map's operands that give `view`, if it lies squarely within the result."""
    order = memory_order(result)
    shape, (strides, *others) = merge_axes(
        [result.shape[axis] for axis in order],
        *([each.strides[axis] for axis in order] for each in (result, *operands)),
    )
    location = locate(view, result.offset, shape, strides)
    if location is None:
        return None
    return [location.view(view.shape, *pair) for pair in zip(operands, others, strict=True)]


def _digits(distance: Dim, strides: Shape) -> Shape | None:
    """A distance in memory as a move along each axis, if it is one."""
    sign = -1 if typical(distance) < 0 else 1
    rest, digits = sign * distance, []
    for stride in strides:
        digit, rest = sizes.divided(rest, stride) if rest and stride else (0, rest)
        digits.append(sign * digit)
    return None if rest else tuple(digits)


def _dot(digits: Sequence[Dim], strides: Sequence[Dim]) -> Dim:
    return sizes.total(digit * stride for digit, stride in zip(digits, strides, strict=True))


def as_slices(table: Array) -> list[slice]:
    """The table as a few slices, or none if it is too irregular."""
    runs: list[slice] = []
    while table.size:
        if len(runs) == _COPIED_RUNS:
            return []
        steps = np.diff(table)
        first, step = int(table[0]), int(steps[0]) if steps.size else 0
        count = 1 + int(np.argmin(np.append(steps == step, False))) if step else 1
        stop = first + count * (step or 1)
        runs.append(slice(first, stop if stop >= 0 else None, step or 1))
        table = table[count:]
    return runs
