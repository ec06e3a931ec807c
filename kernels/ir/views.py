"""What the builder works out about views, without adding an instruction."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dataflow.kernels.ir.instructions import Array, Buffer, DType, Tensor, dense_strides, merge_axes

_COPIED_RUNS = 4


def memory_order(x: Tensor) -> list[int]:
    """Axes from outermost to innermost. Those along which nothing varies come first."""
    steps = [abs(stride) * (size > 1) for size, stride in zip(x.shape, x.strides, strict=True)]
    return sorted(range(x.ndim), key=lambda axis: -(steps[axis] or math.inf))


def laid_out_like(operands: Sequence[Tensor], shape: Sequence[int], dtype: DType) -> Tensor:
    """A new tensor whose axes lie in memory like those of the largest run-time operand."""

    def weight(x: Tensor) -> tuple[bool, int]:
        distinct = math.prod(n for n, stride in zip(x.shape, x.strides, strict=True) if stride)
        return not x.is_constant, distinct

    order = memory_order(max(operands, key=weight))
    dense = Tensor.whole(Buffer(dtype, math.prod(shape)), [shape[axis] for axis in order])
    return dense.transpose([order.index(axis) for axis in range(len(order))])


def rotated(x: Tensor, start: int, count: int) -> Tensor:
    """Move `count` axes from `start` to the end."""
    return x.transpose([*range(start), *range(start + count, x.ndim), *range(start, start + count)])


def reshaped_strides(x: Tensor, shape: Sequence[int]) -> tuple[int, ...] | None:
    """Strides that give `x` the new shape, if each new axis lies within one evenly spaced run."""
    if x.size == 0:
        return dense_strides(tuple(shape))
    sizes, (steps,) = merge_axes(x.shape, x.strides)
    runs = zip(sizes, steps, strict=True)
    strides, left, step = [], 1, 0
    for size in shape:
        if left == 1 and size > 1:
            left, step = next(runs)
        if left % size:
            return None
        left //= size
        strides.append(left * step)
    return tuple(strides)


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
