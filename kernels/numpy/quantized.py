"""Products of quantised operands. Weights are widened a few columns at a time, and never kept."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dataflow.kernels.numpy.convolution import conv

Array: TypeAlias = NDArray[Any]

_WIDENED_AT_ONCE = 1 << 20


def unpack(data: Array, bits: int, signed: bool = False) -> Array:
    """The codes in each byte of the last axis, low bits first."""
    tops = data[..., None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    codes: Array = tops.view(np.int8 if signed else np.uint8) >> (8 - bits)
    return codes.reshape(*data.shape[:-1], data.shape[-1] * 8 // bits)


def pack(codes: Array, bits: int) -> Array:
    """The inverse of `unpack`. A last byte is filled up with zeros."""
    each, low = 8 // bits, codes.astype(np.uint8) & np.uint8((1 << bits) - 1)
    data = np.zeros((*codes.shape[:-1], -(-codes.shape[-1] // each)), np.uint8)
    for place in range(each):
        part = low[..., place::each]
        data[..., : part.shape[-1]] |= part << np.uint8(place * bits)
    return data


def matmul_integer(a: Array, a_zero: Array, b: Array, b_zero: Array) -> Array:
    rows, zeros = _centred(a, a_zero), np.broadcast_to(b_zero, b.shape)
    pieces = _pieces(b.shape[-1], b.size)
    return np.concatenate([_whole(rows @ _centred(b[..., p], zeros[..., p])) for p in pieces], -1)


def conv_integer(x: Array, x_zero: Array, weight: Array, weight_zero: Array, **how: Any) -> Array:
    by_filter = weight_zero.reshape(-1, *[1] * (weight.ndim - 1))
    return _whole(conv(_centred(x, x_zero), _centred(weight, by_filter), **how))


def matmul_blocks(
    x: Array, data: Array, scales: Array, zeros: Array | None = None, *, bits: int
) -> Array:
    def weights(columns: slice) -> Array:
        zero = 1 << bits - 1 if zeros is None else zeros[columns, :, None]
        blocks = (unpack(data[columns], bits).astype(np.float32) - zero) * scales[columns, :, None]
        rows: Array = blocks.reshape(len(blocks), blocks.shape[1] * blocks.shape[2])
        return rows[:, : x.shape[-1]].T

    return np.concatenate([x @ weights(p) for p in _pieces(len(data), data.size * 8 // bits)], -1)


def _pieces(columns: int, elements: int) -> Iterator[slice]:
    step = max(1, columns * _WIDENED_AT_ONCE // max(elements, 1))
    return (slice(start, start + step) for start in range(0, max(columns, 1), step))


def _centred(codes: Array, zero: Array) -> Array:
    """In float64, whose sums of such products are exact in any order, and which BLAS has."""
    centred: Array = np.subtract(codes, zero, dtype=np.float64)
    return centred


def _whole(sums: Array) -> Array:
    return sums.astype(np.int64).astype(np.int32)
