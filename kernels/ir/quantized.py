"""Products of quantised operands."""

from __future__ import annotations

import numpy as np

from dataflow.kernels.ir import products, sizes
from dataflow.kernels.ir.emitter import Emitter
from dataflow.kernels.ir.instructions import (
    FLOAT32,
    INT8,
    INT32,
    UINT8,
    Array,
    Blocks,
    Buffer,
    Product,
    Tensor,
    Unsupported,
)

_QUAD = 4
_SIGN_BIT = 128
_FEW_COLUMNS = 4


def contract_integers(
    builder: Emitter,
    left: Tensor,
    left_zero: Tensor,
    right: Tensor,
    right_zero: Tensor,
    batch: int,
    depth: int,
) -> Tensor:
    """As `Builder.contract_integers`. For weights, bytes are multiplied as they are:

    sum (a - y)(w - z) = sum a w - y sum (w - z) - z sum a
    """
    outer, columns = left.ndim - depth, right.shape[batch + depth :]
    left_zero, right_zero = (builder.cast(zero, INT32) for zero in (left_zero, right_zero))
    weights, depth_axes = right.known, tuple(range(batch, batch + depth))
    is_narrow = sizes.at_most(sizes.product(columns), _FEW_COLUMNS)
    if weights is None or is_narrow or not (left.size and right.size):
        a = builder.map("subtract", builder.cast(left, INT32), left_zero[(..., *[None] * depth)])
        zero = builder.broadcast(right_zero, (*right.shape[:batch], *columns))
        zero = zero[(*[slice(None)] * batch, *[None] * depth)]
        w = builder.map("subtract", builder.cast(right, INT32), zero)
        return products.contract(builder, a, w, batch, depth)
    if weights.dtype == UINT8:
        weights = (weights ^ np.uint8(_SIGN_BIT)).view(INT8)
        right_zero = _plus(builder, right_zero, -_SIGN_BIT)
    if left.dtype == INT8:
        left = builder.cast(builder.map("add", builder.cast(left, INT32), _SIGN_BIT), UINT8)
        left_zero = _plus(builder, left_zero, _SIGN_BIT)
    total = _bytes_product(builder, left, weights, batch, depth)
    by_column = (*[slice(None)] * batch, *[None] * (outer - batch))
    by_row = (..., *[None] * len(columns))
    column_sums = builder.constant(weights.sum(depth_axes, INT32))
    if right_zero.known is None or right_zero.known.any():
        zero = builder.broadcast(right_zero, column_sums.shape)
        terms = int(sizes.product(left.shape[outer:]))
        column_sums = builder.map("multiply_add", zero, -terms, column_sums)
        row_sums = builder.reduce("sum", builder.cast(left, INT32), range(outer, left.ndim))
        total = builder.map(
            "subtract", total, builder.map("multiply", row_sums[by_row], zero[by_column])
        )
    if left_zero.known is None or left_zero.known.any():
        shift = builder.map(
            "multiply",
            *(
                builder.broadcast(x, total.shape)
                for x in (left_zero[by_row], column_sums[by_column])
            ),
        )
        total = builder.map("subtract", total, shift)
    return total


def _plus(builder: Emitter, zero: Tensor, number: int) -> Tensor:
    if zero.known is not None:
        return builder.constant(zero.known + number, INT32)
    return builder.map("add", zero, number)


def _bytes_product(
    builder: Emitter, left: Tensor, weights: Array, batch: int, depth: int
) -> Tensor:
    outer, columns = left.ndim - depth, weights.shape[batch + depth :]
    weights = weights.reshape(*weights.shape[: batch + depth], -1)
    if left.strides[-1] != 1 or left.shape[-1] % _QUAD:
        terms = int(sizes.product(left.shape[outer:]))
        weights, spare = weights.reshape(*weights.shape[:batch], terms, -1), -terms % _QUAD
        weights = np.pad(weights, [*[(0, 0)] * batch, (0, spare), (0, 0)])
        rows = Tensor.new((*left.shape[:outer], terms + spare), UINT8)
        builder.copy(builder.reshape(rows[..., :terms], left.shape), left)
        builder.copy(
            rows[..., terms:], builder.constant(0, UINT8).broadcast_to(rows[..., terms:].shape)
        )
        left, depth = rows, 1
    result = Tensor.new((*left.shape[:outer], weights.shape[-1]), INT32)
    builder.add(Product(builder.path, result, (left, builder.constant(weights)), batch, depth))
    return builder.reshape(result, (*left.shape[:outer], *columns))


def matmul_blocks(builder: Emitter, x: Tensor, codes: Array, blocks: Blocks) -> Tensor:
    """As `Builder.matmul_blocks`."""
    columns, count = blocks.scales.shape
    if x.dtype != FLOAT32 or blocks.bits not in (2, 4, 8) or blocks.size * blocks.bits % 32:
        raise Unsupported("blocks must fill whole words of 2, 4 or 8 bits, and multiply float32")
    depth = count * blocks.size
    has_zeros = blocks.zeros is None or (blocks.zeros.shape, blocks.zeros.dtype) == (
        (columns, count),
        UINT8,
    )
    if codes.dtype != UINT8 or codes.size * 8 != columns * depth * blocks.bits or not has_zeros:
        raise ValueError(f"codes of shape {codes.shape} do not fit {blocks}")
    if not (x.size and columns and depth):
        return builder.constant(0, FLOAT32).broadcast_to((*x.shape[:-1], columns))
    x = builder.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, depth - int(x.shape[-1]))])
    x = x if x.strides[-1] == 1 else builder.contiguous(x)
    buffer = Buffer(FLOAT32, columns * depth, np.ascontiguousarray(codes).reshape(-1), blocks)
    operands = x, Tensor.whole(buffer, (columns, depth)).transpose()
    result = Tensor.new((*x.shape[:-1], columns), FLOAT32)
    return builder.add(Product(builder.path, result, operands, batch=0, depth=1))
