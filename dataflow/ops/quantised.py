"""Operators on quantised tensors, whose *codes* stand for (code - zero) * scale.

The importer adds them. Each product takes its weights as they are stored, so the constant folder
never finds a wide copy to make.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.gradient import Expansion, flat
from dataflow.graph.node import Value
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.symbols import dims_of
from dataflow.graph.types import Array, TokenType
from dataflow.kernels.ir.builder import Blocks, Builder, Tensor, broadcast_shapes
from dataflow.kernels.ir.instructions import FLOAT16, FLOAT32, INT8, INT32, UINT8, Unsupported
from dataflow.kernels.ir.views import memory_order
from dataflow.kernels.numpy import quantized
from dataflow.ops.convolution import CONV, as_product
from dataflow.ops.decomposition import decomposed
from dataflow.ops.elementwise import where
from dataflow.ops.indexing import take
from dataflow.ops.joining import pad
from dataflow.ops.linear import MATMUL
from dataflow.ops.rules import broadcast, integers, is_integer, sizes_agree
from dataflow.ops.shape import reshaped
from dataflow.ops.varying import arange

BYTES = (INT8, UINT8)
WIDTHS = (2, 4, 8)
"""The bits that a packed code may have."""


def _check_bits(bits: Any) -> None:
    if not is_integer(bits) or bits not in WIDTHS:
        raise GraphError(f"expected codes of 2, 4 or 8 bits, got {bits!r}; quantise it again")


def _check_bytes(*types: TokenType) -> None:
    if any(each.dtype not in BYTES for each in types):
        got = ", ".join(map(str, types))
        raise GraphError(f"expected int8 or uint8 codes and zero points, got {got}")


def _infer_unpack(data: TokenType, *, bits: Any, signed: Any, shape: Any) -> TokenType:
    _check_bits(bits)
    needed = -(-math.prod(integers("shape", shape, least=0)) * bits // 8)
    if data.dtype != UINT8 or data.dims[-1:] != (needed,):
        raise GraphError(
            f"expected rows of {needed} bytes, for {shape} codes of {bits} bits, got {data}; "
            "quantise the model again"
        )
    return TokenType((*data.dims[:-1], *shape), INT8 if signed else UINT8)


def _unpack(data: Array, *, bits: int, signed: bool, shape: tuple[int, ...]) -> Array:
    codes = quantized.unpack(data, bits, signed)[..., : math.prod(shape)]
    return codes.reshape((*data.shape[:-1], *shape))


def _unpacked(data: Value, *, bits: int, signed: bool, shape: tuple[int, ...]) -> Value:
    codes = (data.astype(INT32)[..., None] >> np.arange(0, 8, bits, dtype=INT32)) & (1 << bits) - 1
    if signed:
        codes = (codes ^ 1 << bits - 1) - (1 << bits - 1)
    *rows, count = dims_of(data)
    whole = reshaped(codes, (*rows, count * 8 // bits))[..., : math.prod(shape)]
    return reshaped(whole, (*rows, *shape)).astype(INT8 if signed else UINT8)


UNPACK = decomposed(
    "unpack", ("data",), _infer_unpack, kernel=_unpack, decomposition=_unpacked, gradient=flat
)
"""The last axis of bytes as codes of `bits`, low bits first, in a `shape`."""


def _infer_dequantize(codes: TokenType, *parameters: TokenType, blocks: Any) -> TokenType:
    lengths = integers("blocks", blocks, least=1)
    for each in parameters:
        axes = zip(each.dims, codes.dims, lengths, strict=False)
        if not len(each.dims) == len(codes.dims) == len(lengths) or not all(
            have == 1 or not is_integer(size) or sizes_agree(have, -(-int(size or 0) // length))
            for have, size, length in axes
        ):
            raise GraphError(f"{each} does not fit {codes} in blocks of {blocks}")
    return TokenType(codes.shape, FLOAT32)


def _dequantize(codes: Array, scale: Array, zero: Array, *, blocks: tuple[int, ...]) -> Array:
    def spread(x: Array) -> Array:
        for axis, length in enumerate(blocks):
            if length > 1 and x.shape[axis] != 1:
                x = x.take(np.arange(codes.shape[axis]) // length, axis)
        return np.broadcast_to(x, codes.shape)

    steps = np.subtract(codes, spread(zero), dtype=_exact(codes.dtype)).astype(FLOAT32, copy=False)
    result: Array = steps * spread(scale.astype(FLOAT32))
    return result


def _exact(codes: np.dtype[Any]) -> np.dtype[Any]:
    """Where a code's difference from its zero point is exact."""
    return FLOAT32 if codes.itemsize <= 2 else INT32


def by_element(parameter: Value, like: Value, blocks: Sequence[int]) -> Value:
    """A scale or zero point, repeated along each of its blocks so that it broadcasts."""
    for axis, length in enumerate(blocks):
        if length > 1 and parameter.shape[axis] != 1:
            parameter = take(parameter, arange(dims_of(like)[axis]) // length, axis)
    return parameter


def _dequantized(codes: Value, scale: Value, zero: Value, *, blocks: tuple[int, ...]) -> Value:
    exact = _exact(codes.dtype)
    steps = codes.astype(exact) - by_element(zero, codes, blocks).astype(exact)
    return steps.astype(FLOAT32) * by_element(scale, codes, blocks).astype(FLOAT32)


DEQUANTIZE = decomposed(
    "dequantize",
    ("codes", "scale", "zero"),
    _infer_dequantize,
    kernel=_dequantize,
    decomposition=_dequantized,
    gradient=Expansion(_dequantized),
)
"""To float32. Along each axis, a scale or zero point has one entry, or one for each block."""


def _infer_codes(scaled: TokenType, zero: TokenType, *, bits: Any) -> TokenType:
    fits = zero.dtype.kind in "iu" and is_integer(bits) and 0 < bits <= 8 * zero.dtype.itemsize
    if scaled.dtype.kind != "f" or not fits:
        raise GraphError(
            f"expected floats and a zero point of {bits} bits, got {scaled} and {zero}"
        )
    return TokenType(broadcast(scaled.dims, zero.dims), zero.dtype)


def _to_codes(scaled: Any, zero: Any, *, bits: int) -> Any:
    """Of arrays, and of values."""
    lowest = -(1 << bits - 1) if zero.dtype.kind == "i" else 0
    highest = lowest + (1 << bits) - 1
    whole = np.rint(scaled) + zero.astype(scaled.dtype)
    raised = np.where(whole > lowest, whole, lowest)
    return np.where(raised < highest, raised, highest).astype(zero.dtype)


TO_CODES = decomposed(
    "to_codes",
    ("scaled", "zero"),
    _infer_codes,
    kernel=_to_codes,
    decomposition=_to_codes,
    gradient=flat,
)
"""The nearest code of `bits`, in the zero point's dtype. As in onnxruntime, NaN's is the lowest."""


def _infer_range(dtype: np.dtype[Any]) -> Callable[..., TokenType]:
    def infer(*scalars: TokenType) -> TokenType:
        if set(scalars) != {TokenType((), FLOAT32)}:
            raise GraphError(f"expected float32 scalars, got {', '.join(map(str, scalars))}")
        return TokenType((), dtype)

    return infer


def _range_scale(below: Any, above: Any) -> Any:
    span = above + below
    return np.where(span == 0, 1, span / 255)


def _range_zero(below: Any, scale: Any) -> Any:
    steps = below / scale
    return np.rint(np.where(steps < 255, steps, 255)).astype(UINT8)


RANGE_SCALE = decomposed(
    "range_scale",
    ("below", "above"),
    _infer_range(FLOAT32),
    kernel=_range_scale,
    decomposition=_range_scale,
    gradient=Expansion(_range_scale),
)
"""The scale of uint8 codes for a range that reaches so far below and above zero."""
RANGE_ZERO = decomposed(
    "range_zero",
    ("below", "scale"),
    _infer_range(UINT8),
    kernel=_range_zero,
    decomposition=_range_zero,
    gradient=flat,
)
"""Their zero point."""


def _infer_peak(x: TokenType) -> TokenType:
    if x.dtype.kind != "f":
        raise GraphError(f"expected floats, got {x}; convert with ops.astype")
    return TokenType((), x.dtype)


def _lower_peak(builder: Builder, x: Tensor) -> Tensor:
    x = x.transpose(memory_order(x))  # a maximum is the same in any order
    positive = builder.map("select", builder.map("greater", x, 0), x, 0)
    peak = builder.reduce("max", positive, range(x.ndim), may_be_empty=True)
    return builder.map("maximum", peak, 0)


PEAK = register(
    Operator(
        "peak",
        ("x",),
        _infer_peak,
        kernel=lambda x: np.fmax.reduce(x, None, initial=0) + 0,  # which turns -0 into 0
        lower=_lower_peak,
        gradient=Expansion(lambda x: where(x > 0, x, 0).max()),
    )
)
"""The greatest of 0 and the elements that are not NaN: one end of a range to quantise."""


def _infer_matmul_integer(
    a: TokenType, a_zero: TokenType, b: TokenType, b_zero: TokenType
) -> TokenType:
    _check_bytes(a, a_zero, b, b_zero)
    for codes, zero, depth in (a, a_zero, -1), (b, b_zero, -2):
        if not 2 <= len(codes.dims) == len(zero.dims) or zero.dims[depth] != 1:
            raise GraphError(f"expected a matrix and its zero points, got {codes} and {zero}")
        broadcast(codes.dims, zero.dims)
    product = MATMUL.infer(a, b)
    assert isinstance(product, TokenType)
    return TokenType(product.shape, INT32)


def _lower_matmul_integer(
    builder: Builder, a: Tensor, a_zero: Tensor, b: Tensor, b_zero: Tensor
) -> Tensor:
    batch = () if b.ndim == 2 else broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if batch:
        a, b = (builder.broadcast(x, (*batch, *x.shape[-2:])) for x in (a, b))
    return builder.contract_integers(a, a_zero[..., 0], b, b_zero[..., 0, :], batch=len(batch))


MATMUL_INTEGER = register(
    Operator(
        "matmul_integer",
        ("a", "a_zero", "b", "b_zero"),
        _infer_matmul_integer,
        kernel=quantized.matmul_integer,
        lower=_lower_matmul_integer,
        gradient=flat,
    )
)
"""`(a - a_zero) @ (b - b_zero)`, exactly in int32. A zero point may vary by row or by column."""


def _infer_conv_integer(
    x: TokenType, x_zero: TokenType, weight: TokenType, weight_zero: TokenType, **how: Any
) -> TokenType:
    _check_bytes(x, x_zero, weight, weight_zero)
    result = CONV.infer(x, weight, **how)
    assert isinstance(result, TokenType)
    if x_zero.dims or weight_zero.dims not in ((1,), weight.dims[:1]):
        raise GraphError(
            f"expected one zero point for the input, and one for each filter of {weight} or for "
            f"all, got {x_zero} and {weight_zero}; quantise the model again"
        )
    return TokenType(result.shape, INT32)


def _lower_conv_integer(
    builder: Builder,
    x: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_zero: Tensor,
    *,
    groups: int,
    **how: Any,
) -> Tensor:
    """The processor multiplies four neighbouring bytes at once, so channels are put last."""
    filters = weight.shape[0]
    zeros = builder.reshape(builder.broadcast(weight_zero, [filters]), (groups, filters // groups))

    def contract(rows: Tensor, columns: Tensor, *, batch: int, depth: int) -> Tensor:
        return builder.contract_integers(rows, x_zero, columns, zeros, batch=batch, depth=depth)

    x = builder.contiguous(x.moveaxis(1, -1)).moveaxis(-1, 1)
    return as_product(builder, x, weight, contract, builder.cast(x_zero, x.dtype), groups, how)


CONV_INTEGER = register(
    Operator(
        "conv_integer",
        ("x", "x_zero", "weight", "weight_zero"),
        _infer_conv_integer,
        kernel=quantized.conv_integer,
        lower=_lower_conv_integer,
        gradient=flat,
    )
)
"""`conv(x - x_zero, weight - weight_zero)`, exactly in int32."""


def _infer_matmul_blocks(
    x: TokenType, data: TokenType, scales: TokenType, *zeros: TokenType, bits: Any
) -> TokenType:
    _check_bits(bits)
    if not (
        (data.dtype, len(data.dims), data.is_fixed) == (UINT8, 3, True)
        and data.sizes[2] > 0
        and scales.dtype in (FLOAT16, FLOAT32)
        and scales.dims == data.dims[:2]
        and zeros in ((), (TokenType(scales.shape, UINT8),))
    ):
        raise GraphError(
            f"expected bytes [columns, blocks, bytes] with a scale for each block, got {data} and "
            f"{scales}; quantise the model again"
        )
    (columns, count, width), depth = data.sizes, x.dims[-1] if x.dims else None
    if (
        x.dtype != FLOAT32
        or not isinstance(depth, int)
        or -(-depth // (width * 8 // bits)) != count
    ):
        raise GraphError(
            f"expected float32 rows that fill {count} blocks of {width * 8 // bits}, got {x}; "
            "check the shapes given to the model"
        )
    return TokenType((*x.dims[:-1], columns), FLOAT32)


def _lower_matmul_blocks(
    builder: Builder, x: Tensor, data: Tensor, scales: Tensor, *zeros: Tensor, bits: int
) -> Tensor:
    arrays = [each.known for each in (data, scales, *zeros) if each.known is not None]
    if len(arrays) < 2 + len(zeros):
        raise Unsupported("native code multiplies by blocks only if they are constants")
    blocks = Blocks(bits, int(data.shape[2]) * 8 // bits, arrays[1], arrays[2] if zeros else None)
    return builder.matmul_blocks(x, arrays[0], blocks)


def _blocks_gradient(
    g: Value, y: Value, x: Value, data: Value, scales: Value, *zeros: Value, bits: int
) -> tuple[Value | None, ...]:
    (columns, count, width), depth = data.type.sizes, x.type.sizes[-1]
    codes = UNPACK(data, bits=bits, signed=False, shape=(width * 8 // bits,)).astype(FLOAT32)
    steps = codes - (zeros[0][..., None] if zeros else 1 << bits - 1)
    weights = (steps * scales[..., None]).reshape(columns, -1)[:, :depth]
    met = g.reshape(-1, columns).T @ x.reshape(-1, depth)
    spare = steps.type.sizes[2] * count - depth
    by_block = pad(met, [(0, 0), (0, spare)]).reshape(steps.shape)
    return g @ weights, None, (by_block * steps).sum(-1), *[None] * len(zeros)


MATMUL_BLOCKS = register(
    Operator(
        "matmul_blocks",
        ("x", "data", "scales", "*zeros"),
        _infer_matmul_blocks,
        kernel=quantized.matmul_blocks,
        lower=_lower_matmul_blocks,
        gradient=_blocks_gradient,
    )
)
"""`x @ weights.T`, for packed data[columns, blocks, bytes]. No zeros means the middle code."""
