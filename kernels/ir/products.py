"""The instructions that best do a matrix product, by its shapes and its weights.

These choices fix the order of sums. So they never depend on the processor, on how an operand lies
in memory, or on the number of rows: only the way to the same sums does.
"""

from __future__ import annotations

import math

import attrs
import numpy as np

from dataflow.kernels.ir import sizes
from dataflow.kernels.ir.emitter import Emitter
from dataflow.kernels.ir.instructions import Array, Map, Product, Tensor
from dataflow.kernels.ir.sizes import Dim
from dataflow.kernels.ir.views import rotated, seen_through

_UNROLLED_DEPTH = 32
_LEAST_MIRRORED = 64
_MOST_MIRRORED = 1 << 24
_FEW_COLUMNS, _LONG, _SMALL = 4, 16, 8192
_MOST_MAPS_SEEN_THROUGH = 4


def contract(builder: Emitter, left: Tensor, right: Tensor, batch: int, depth: int) -> Tensor:
    """As `Builder.contract`, for operands whose batch and depth axes agree."""
    outer, columns = left.shape[: left.ndim - depth], right.shape[batch + depth :]
    if left.size == 0 or right.size == 0:
        return builder.constant(0, left.dtype).broadcast_to((*outer, *columns))
    if _as_stored(builder, left).is_weights and not _as_stored(builder, right).is_weights:
        left, right = rotated(right, batch, depth), rotated(left, batch, len(outer) - batch)
        return rotated(contract(builder, left, right, batch, depth), batch, len(columns))
    right = _as_stored(builder, right)
    right = builder.reshape(right, (*right.shape[: batch + depth], sizes.product(columns)))
    if (zeros := builder.known_zeros.get(left.buffer)) is not None and left.is_fixed:
        left, right = _without_zero_terms(left, right, zeros, batch, depth)
    if batch and (group := _repeats(builder, right, batch - 1)) > 1:
        left, right = (_split(x, batch - 1, group) for x in (left, right))
        right = right.along(batch, 0)
    folded = _folded_product(builder, left, right, batch, depth)
    result = folded or _product(builder, left, right, batch, depth)
    return builder.reshape(result, (*outer, *columns))


def _as_stored(builder: Emitter, x: Tensor) -> Tensor:
    """The narrow weights that `x` is an exact conversion of, or else `x`."""
    view = x
    while (writer := builder.maps.get(view.buffer)) and writer.function == "cast":
        operands = seen_through(writer.result, writer.operands, view)
        if not operands or not np.can_cast(operands[0].dtype, view.dtype):
            break
        (view,) = operands
    return view if view.is_weights else x


def _repeats(builder: Emitter, x: Tensor, axis: int) -> int:
    """How many neighbours along an axis are equal, as the keys of grouped attention heads are.

    Those that share a right side are more rows of one product, and the copies are never made.
    """

    def is_same(view: Tensor, maps: int) -> bool:
        if view.strides[axis + 1] == 0:
            return True
        writer = builder.maps.get(view.buffer) if maps else None
        operands = writer and seen_through(writer.result, writer.operands, view)
        return bool(operands) and all(is_same(each, maps - 1) for each in operands or ())

    count = x.shape[axis]
    if not isinstance(count, int) or (x.strides[axis] and x.buffer not in builder.maps):
        return 1
    groups = (group for group in range(count, 1, -1) if count % group == 0)
    return next((n for n in groups if is_same(_split(x, axis, n), _MOST_MAPS_SEEN_THROUGH)), 1)


def _split(x: Tensor, axis: int, group: int) -> Tensor:
    return x.windows(axis, group, group).moveaxis(-1, axis + 1)


def _without_zero_terms(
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
    builder: Emitter, left: Tensor, right: Tensor, batch: int, depth: int
) -> Tensor | None:
    """Half the work where the weights mirror themselves: a w + b w = (a + b) w."""
    if (known := right.known) is None or known.size > _MOST_MIRRORED:
        return None
    length, columns = max(known.shape[:-1], default=1), known.shape[-1]
    is_matrix = known.size == length * columns and math.prod(known.shape[:batch]) == 1
    if not is_matrix or min(length, columns) < _LEAST_MIRRORED:
        return None
    weights = known.reshape(length, columns)
    if (mirror := _find_mirror(weights)) is None or not np.isfinite(weights).all():
        return None
    rows, pairs = builder.reshape(left, (*left.shape[: left.ndim - depth], length)), mirror.pairs
    kept = length - (pairs.stop - pairs.start)
    near, far, halves = rows[..., pairs], rows[..., : kept - 1 : -1], []
    for function, chosen in ("add", mirror.even), ("subtract", mirror.odd):
        if chosen.size:
            folded = Tensor.new((*rows.shape[:-1], kept), rows.dtype)
            builder.add(Map(builder.path, folded[..., pairs], (near, far), function))
            for unpaired in slice(pairs.start), slice(pairs.stop, kept):
                builder.copy(folded[..., unpaired], rows[..., unpaired])
            halves.append(_product(builder, folded, builder.constant(weights[:kept, chosen]), 0, 1))
    order = np.argsort(np.concatenate([mirror.even, mirror.odd]))
    return builder.take(builder.concatenate(halves, -1), order, -1)


def _product(builder: Emitter, left: Tensor, right: Tensor, batch: int, depth: int) -> Tensor:
    outer = left.ndim - depth
    terms, columns = sizes.product(left.shape[outer:]), right.shape[-1]
    if sizes.at_most(columns, _FEW_COLUMNS):
        right = builder.cast(right, left.dtype)
    if columns == 1 and isinstance(terms, int) and terms <= _UNROLLED_DEPTH:
        return _weighted_sum(builder, left, right[..., 0], batch, depth)
    has_long_axis = terms in left.shape[outer:] or sizes.at_most(_UNROLLED_DEPTH, left.shape[-1])
    if columns == 1 and has_long_axis:
        right = builder.contiguous(right) if right.is_weights else right
        spread = right[(*[slice(None)] * batch, *[None] * (outer - batch))]
        products = builder.map("multiply", left[..., None], spread)
        return builder.reduce("sum", products, range(outer, left.ndim))
    dense = [
        axis
        for axis in range(batch, outer)
        if left.strides[axis] == 1 and sizes.typical(left.shape[axis]) >= _LONG
    ]
    if sizes.at_most(columns, _FEW_COLUMNS) and dense and not left.is_constant:
        return _product_along_rows(builder, left, right, batch, depth, dense[-1])
    if right.known is None and columns != 1:
        right = _laid_out_for_tiles(builder, right, sizes.product(left.shape[batch:outer]))
    result = Tensor.new((*left.shape[:outer], columns), left.dtype)
    return builder.add(Product(builder.path, result, (left, right), batch, depth))


def _laid_out_for_tiles(builder: Emitter, right: Tensor, rows: Dim) -> Tensor:
    """Its columns must be contiguous. For many rows, its own rows should be close and aligned."""
    *outer, columns = right.shape
    is_small = sizes.at_most(right.size, _SMALL)
    is_read_often = not (is_small or sizes.at_most(rows, _LONG))
    if right.strides[-1] == 1 and not (is_read_often and outer and right.strides[-2] != columns):
        return right
    pitch = columns if is_small else (columns + _LONG - 1) // _LONG * _LONG
    return builder.copy(Tensor.new((*outer, pitch), right.dtype).part(-1, 0, columns), right)


def _product_along_rows(
    builder: Emitter, left: Tensor, right: Tensor, batch: int, depth: int, axis: int
) -> Tensor:
    """Too few columns to fill a vector change places with a contiguous axis of the rows."""
    wide, others = left.moveaxis(axis, -1), left.ndim - depth - 1
    narrow = right.moveaxis(-1, batch)[(*[slice(None)] * batch, *[None] * (others - batch))]
    narrow = narrow.broadcast_to((*wide.shape[:others], *narrow.shape[others:]))
    result = Tensor.new((*narrow.shape[: others + 1], wide.shape[-1]), left.dtype)
    return builder.add(Product(builder.path, result, (narrow, wide), others, depth)).moveaxis(
        -1, axis
    )


def _weighted_sum(
    builder: Emitter, left: Tensor, weights: Tensor, batch: int, depth: int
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
