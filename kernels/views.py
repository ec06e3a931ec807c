"""What the builder works out about views and constants, without adding an instruction."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np

from dataflow.kernels.instructions import Array, Buffer, DType, Tensor, dense_strides, merge_axes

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


@attrs.frozen(eq=False)
class Mirror:
    """Rows `pairs` of a matrix are its last rows in reverse, with odd columns negated."""

    pairs: slice
    even: Array
    odd: Array


def find_mirror(weights: Array) -> Mirror | None:
    """Linear-phase filters have one about their middle, and a Fourier basis about the next row."""
    for start in 0, 1:
        count = (len(weights) - start) // 2
        near, far = weights[start : start + count], weights[: -count - 1 : -1]
        if np.array_equal(abs(near[-1]), abs(far[-1])):
            is_even, is_odd = (near == far).all(axis=0), (near == -far).all(axis=0)
            if (is_even | is_odd).all():
                # A column of zeros is both, and stays with its neighbours.
                decided = np.flatnonzero(is_even != is_odd)
                if decided.size:
                    after = np.searchsorted(decided, np.arange(is_even.size))
                    is_even = is_even[decided[np.minimum(after, decided.size - 1)]]
                pairs = slice(start, start + count)
                return Mirror(pairs, np.flatnonzero(is_even), np.flatnonzero(~is_even))
    return None
