"""The instructions that best do a matrix product, by its shapes and its weights.

These choices fix the order of sums, so they must never depend on the processor.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import attrs
import numpy as np

from dataflow.kernels.ir.instructions import Array, Map, Product, Tensor
from dataflow.kernels.ir.views import memory_order

if TYPE_CHECKING:
    from dataflow.kernels.ir.builder import Builder

_UNROLLED_DEPTH = 32
_LEAST_MIRRORED = 64
_FEW_COLUMNS, _LONG = 4, 16


def multiply(builder: Builder, left: Tensor, right: Tensor, batch: int, depth: int) -> Tensor:
    """As `Builder.contract`, for a right side with one axis of columns."""
    folded = _folded_product(builder, left, right, batch, depth)
    return folded or _product(builder, left, right, batch, depth)


def without_zero_terms(
    left: Tensor, right: Tensor, zeros: Array, batch: int, depth: int
) -> tuple[Tensor, Tensor]:
    """Drop the ends of each depth axis at which finite weights only ever meet padding."""
    if right.known is None or not np.isfinite(right.known).all():
        return left, right
    for axis in range(-depth, 0):
        others = tuple(other for other in range(-left.ndim, 0) if other != axis)
        used = np.flatnonzero(~left.view_of(zeros).all(others))
        span = slice(int(used[0]), int(used[-1]) + 1) if used.size else slice(1)
        left, right = left.along(axis, span), right.along(batch + depth + axis, span)
    return left, right


def _folded_product(
    builder: Builder, left: Tensor, right: Tensor, batch: int, depth: int
) -> Tensor | None:
    """Half the work where the weights mirror themselves: a w + b w = (a + b) w."""
    length, columns = max(right.shape[:-1], default=1), right.shape[-1]
    is_matrix = right.size == length * columns and math.prod(right.shape[:batch]) == 1
    if right.known is None or not is_matrix or min(length, columns) < _LEAST_MIRRORED:
        return None
    weights = right.known.reshape(length, columns)
    if not np.isfinite(weights).all() or (mirror := _find_mirror(weights)) is None:
        return None
    rows, pairs = builder.reshape(left, (*left.shape[: left.ndim - depth], length)), mirror.pairs
    kept = length - (pairs.stop - pairs.start)
    near, far, halves = rows[..., pairs], rows[..., : kept - 1 : -1], []
    for function, chosen in ("add", mirror.even), ("subtract", mirror.odd):
        if chosen.size:
            folded = builder.placeholder((*rows.shape[:-1], kept), rows.dtype)
            builder.add(Map(builder.path, folded[..., pairs], (near, far), function))
            for unpaired in slice(pairs.start), slice(pairs.stop, kept):
                builder.copy(folded[..., unpaired], rows[..., unpaired])
            halves.append(_product(builder, folded, builder.constant(weights[:kept, chosen]), 0, 1))
    order = np.argsort(np.concatenate([mirror.even, mirror.odd]))
    return builder.take(builder.concatenate(halves, -1), order, -1)


def _product(builder: Builder, left: Tensor, right: Tensor, batch: int, depth: int) -> Tensor:
    outer = left.ndim - depth
    order = [axis - outer for axis in memory_order(left) if axis >= outer]
    left = left.transpose([*range(outer), *(outer + axis for axis in order)])
    right = right.transpose([*range(batch), *(batch + axis for axis in order), -1])
    rows, terms, columns = left.shape[batch:outer], left.shape[outer:], right.shape[-1]
    if columns == 1 and math.prod(terms) <= _UNROLLED_DEPTH:
        return _weighted_sum(builder, left, right[..., 0], batch, depth)
    dense = [n for n in range(batch, outer) if left.strides[n] == 1 and left.shape[n] >= _LONG]
    if columns <= _FEW_COLUMNS and dense and not left.is_constant:
        return _product_along_rows(builder, left, right, batch, depth, dense[-1])
    is_scattered = not right.is_constant and columns > 1 and right.strides[-1] != 1
    is_one_row = is_scattered and math.prod(rows) == 1
    if (columns == 1 or is_one_row) and math.prod(terms) == max(terms) > _UNROLLED_DEPTH:
        spread = right[(*[slice(None)] * batch, *[None] * len(rows))]
        summed = range(outer, left.ndim)
        return builder.reduce("sum", builder.map("multiply", left[..., None], spread), summed)
    right = builder.contiguous(right) if is_scattered else right
    result = builder.placeholder((*left.shape[:outer], columns), left.dtype)
    return builder.add(Product(builder.path, result, (left, right), batch, depth))


def _product_along_rows(
    builder: Builder, left: Tensor, right: Tensor, batch: int, depth: int, axis: int
) -> Tensor:
    """Too few columns to fill a vector change places with a contiguous axis of the rows."""
    wide, others = left.moveaxis(axis, -1), left.ndim - depth - 1
    narrow = right.moveaxis(-1, batch)[(*[slice(None)] * batch, *[None] * (others - batch))]
    narrow = narrow.broadcast_to((*wide.shape[:others], *narrow.shape[others:]))
    result = builder.placeholder((*narrow.shape[: others + 1], wide.shape[-1]), left.dtype)
    return builder.add(Product(builder.path, result, (narrow, wide), others, depth)).moveaxis(
        -1, axis
    )


def _weighted_sum(
    builder: Builder, left: Tensor, weights: Tensor, batch: int, depth: int
) -> Tensor:
    """A short product with no columns to fill a vector, as maps, which use any axis."""
    weights = weights[(*[slice(None)] * batch, *[None] * (left.ndim - weights.ndim))]
    total = builder.constant(0, left.dtype)
    for term in np.ndindex(left.shape[left.ndim - depth :]):
        total = builder.map("multiply_add", left[(..., *term)], weights[(..., *term)], total)
    return total


@attrs.frozen(eq=False)
class _Mirror:
    """Rows `pairs` of a matrix are its last rows in reverse, with odd columns negated."""

    pairs: slice
    even: Array
    odd: Array


def _find_mirror(weights: Array) -> _Mirror | None:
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
                return _Mirror(pairs, np.flatnonzero(is_even), np.flatnonzero(~is_even))
    return None
