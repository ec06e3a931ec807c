"""The operators that onnxruntime's quantisers write, and those that its optimiser makes of them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.folding import fold
from dataflow.graph.node import Value
from dataflow.graph.operator import constant
from dataflow.kernels.ir.instructions import UINT8
from dataflow.kernels.numpy.quantized import pack, unpack
from dataflow.onnx.model import DAMAGED, OnnxNode
from dataflow.onnx.translate.contrib import standard, standard_node
from dataflow.onnx.translate.contrib_fused import embed, plus
from dataflow.onnx.translate.quantised import (
    REQUANTISE,
    block_lengths,
    dynamic_quantize,
    in_blocks,
    linear_conv,
    requantised,
    scaled_product,
    stored,
)
from dataflow.onnx.translate.recurrent import Products, layer
from dataflow.onnx.translate.registry import (
    axis_of,
    known,
    moved,
    regrouped,
    sizes_of,
    translates,
    unsupported,
)
from dataflow.onnx.translate.stored import Stored, bits_of, rows_of, unwidened
from dataflow.ops.quantised import BYTES, MATMUL_BLOCKS, UNPACK, WIDTHS


def _real(x: Value, scale: Value, zero: Value | None) -> Value:
    if x.dtype not in BYTES or (zero is not None and zero.dtype != x.dtype):
        raise GraphError(f"expected int8 or uint8 with a zero point alike, got {x.type}; {DAMAGED}")
    return stored(x, scale, zero).widened()


@translates("com.microsoft.MatMulIntegerToFloat")
def _integers_to_float(
    node: OnnxNode,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    if a_scale.size != 1 and b_scale.size == 1 and a_scale.shape[-1:] == b.shape[-1:]:
        a_scale, b_scale = b_scale, a_scale  # the optimiser cannot tell the factors of a Mul apart
    return plus(scaled_product(a, b, a_zero, b_zero, (a_scale, b_scale)), bias)


@translates("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_product(
    node: OnnxNode,
    a: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    codes, scale, zero = dynamic_quantize(node, a)
    return plus(scaled_product(codes, b, zero, b_zero, (scale, b_scale)), bias)


@translates("com.microsoft.DynamicQuantizeLSTM")
def _dynamic_lstm(
    node: OnnxNode,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    h: Value | None,
    c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    **stated: Any,
) -> Sequence[Value]:
    """The input has one scale for all its steps, and the state a new one at each."""
    for codes, *parameters in (w, w_scale, w_zero), (r, r_scale, r_zero):
        shapes = codes.shape[:1], codes.shape[::2]
        if codes.ndim != 3 or any(each.shape not in shapes for each in parameters):
            raise GraphError(
                f"expected a scale and a zero point of shape {shapes[0]} or {shapes[1]}, for "
                f"{codes.type}, got {parameters[0].type} and {parameters[1].type}; {REQUANTISE}"
            )

    def products(i: int) -> Products:
        ahead, back = (w[i], w_scale[i], w_zero[i]), (r[i], r_scale[i], r_zero[i])
        return (
            lambda x: _dynamic_product(node, x, *ahead),
            lambda h, _: _dynamic_product(node, h, *back),
        )

    plain = standard_node(node, "LSTM", **stated)
    others = bias, lengths, h, c, peepholes
    return layer(plain, products, x, moved(r, 1, 2), *others, **plain.attributes)


@translates("com.microsoft.QGemm")
def _gemm(
    node: OnnxNode,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if (a.ndim, b.ndim) != (2, 2):
        raise GraphError(f"expected matrices, got {a.type} and {b.type}; check the input's shape")
    left, right = a.T if transA else a, b.T if transB else b
    y = scaled_product(left, right, a_zero, b_zero, (a_scale * alpha, b_scale), c)
    return y if scale is None else requantised(y, scale, zero, a.dtype)


@translates("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def _binary(
    node: OnnxNode,
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    combine = ops.add if node.operator.endswith("Add") else ops.multiply
    y = combine(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return requantised(y, scale, zero, a.dtype)


_UNARY = "AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax"


@translates(*(f"com.microsoft.QLinear{name}" for name in _UNARY))
def _unary(
    node: OnnxNode,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    channels_last: int = 0,
    **stated: Any,
) -> Value:
    operator, real = node.operator.partition("QLinear")[2], _real(x, x_scale, x_zero)
    if operator == "Softmax":
        stated.setdefault("axis", -1)
    y = standard(node, operator, moved(real, -1, 1) if channels_last else real, **stated)
    return requantised(moved(y, 1, -1) if channels_last else y, scale, zero, x.dtype)


@translates("com.microsoft.QLinearConv")
def _conv(node: OnnxNode, x: Value, *others: Any, channels_last: int = 0, **window: Any) -> Value:
    y = linear_conv(node, moved(x, -1, 1) if channels_last else x, *others, **window)
    return moved(y, 1, -1) if channels_last else y


@translates("com.microsoft.QLinearConcat")
def _concat(node: OnnxNode, scale: Value, zero: Value, *triples: Value, axis: int) -> Value:
    parts = [_real(*triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return requantised(ops.concatenate(parts, axis), scale, zero, zero.dtype)


@translates("com.microsoft.QLinearWhere")
def _where(node: OnnxNode, condition: Value, *operands: Value) -> Value:
    scale, zero = operands[6:]
    y = ops.where(condition, _real(*operands[:3]), _real(*operands[3:6]))
    return requantised(y, scale, zero, zero.dtype)


@translates("com.microsoft.QEmbedLayerNormalization")
def _embed(
    node: OnnxNode, ids: Value, segment_ids: Value | None, *operands: Any, **stated: Any
) -> Sequence[Value]:
    tables = zip(operands[:5], operands[6:11], operands[11:], strict=True)
    real: list[Any] = [None if each[0] is None else _real(*each) for each in tables]
    return embed(node, ids, segment_ids, *real, operands[5], **stated)[:2]  # type: ignore[call-arg]


def _shaped(what: str, x: Value, shape: tuple[int, ...], reason: str) -> Value:
    """Older files have these flat. A constant stays one, which machine code needs."""
    if x.shape not in (shape, (np.prod(shape),), (shape[0] * shape[1], *shape[2:])):
        raise GraphError(f"expected {what} of shape {shape}, {reason}, got {x.type}; {REQUANTISE}")
    array = fold(x)
    return x.reshape(shape) if array is None else constant(array.reshape(shape))


def _check_width(bits: int, block_size: int) -> None:
    if bits not in WIDTHS:
        raise unsupported(f"bits={bits}")
    if block_size < 16 or block_size.bit_count() != 1:
        raise GraphError(
            f"expected a block_size that is a power of 2 from 16 up, got {block_size}; {REQUANTISE}"
        )


@translates("com.microsoft.MatMulNBits")
def _blocked_product(
    node: OnnxNode,
    x: Value,
    data: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # it allows less than float32, which is what we use
    weight_prepacked: int = 0,  # any other is refused as the file is read
) -> Value:
    _check_width(bits, block_size)
    if x.shape[-1:] != (K,):
        raise GraphError(f"expected rows of K={K}, got {x.type}; check the input's shape")
    count, reason = -(-K // block_size), f"for K={K} and N={N} in blocks of {block_size}"
    if bias is not None and bias.shape != (N,):
        raise GraphError(f"expected a bias of shape ({N},), got {bias.type}; {REQUANTISE}")
    if data.size == 0 and data.ndim == 3:  # it stands for a projection that is left out
        return plus(ops.zeros_like(x[..., :1]) + np.zeros(N, x.dtype), bias)
    data = _shaped("packed weights", data, (N, count, block_size * bits // 8), reason)
    scales = _shaped("scales", unwidened(scales), (N, count), reason)
    if groups is not None:
        x, data = _in_group_order(x, data, groups, bits)
    if zeros is None:
        return plus(MATMUL_BLOCKS(x, data, scales, bits=bits), bias)
    if zeros.dtype == UINT8:
        packed = _shaped("zero points", zeros, (N, -(-count * bits // 8)), reason)
        whole = UNPACK(packed, bits=bits, signed=False, shape=(count,))
        zeros = _shaped("zero points", whole, (N, count), reason)
        return plus(MATMUL_BLOCKS(x, data, scales, zeros, bits=bits), bias)
    # A zero point that is a fraction moves a whole block, so it meets only the block's sum.
    shifts = ((1 << bits - 1) - _shaped("zero points", zeros, (N, count), reason)) * scales
    padded = ops.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, count * block_size - K)])
    sums = regrouped(padded, x.ndim - 1, x.ndim, count, block_size).sum(-1)
    return plus(MATMUL_BLOCKS(x, data, scales, bits=bits) + sums @ shifts.T, bias)


def _in_group_order(x: Value, data: Value, groups: Value, bits: int) -> tuple[Value, Value]:
    """GPTQ may give each row any block. Sorted, the rows of a block are together again."""
    (columns, count, width), depth = sizes_of(data), x.type.shape[-1]  # type: ignore[index]
    blocks = known("g_idx", groups).reshape(-1)[:depth]
    order = np.argsort(blocks, kind="stable")
    if not np.array_equal(blocks[order], np.arange(depth or 0) // (width * 8 // bits)):
        raise GraphError(f"its g_idx does not fill {count} blocks evenly; {REQUANTISE}")
    codes = unpack(known("packed weights", data).reshape(columns, -1), bits)
    codes[:, :depth] = codes[:, order]
    return ops.take(x, order, -1), constant(pack(codes, bits).reshape(columns, count, width))


@translates("com.microsoft.GatherBlockQuantized")
def _blocked_gather(
    node: OnnxNode,
    data: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """An index that is out of range gives zeros."""
    _check_width(bits, block_size)
    if data.dtype not in BYTES:
        raise GraphError(f"expected codes of up to 8 bits, got {data.type}; {REQUANTISE}")
    if bits_of(data) == 8:  # plain bytes hold the codes along their last axis
        opened = functools.partial(UNPACK, bits=bits, signed=False)
        data = opened(data, shape=(sizes_of(data)[-1] * 8 // bits,))
        middle = constant(np.full((1,) * data.ndim, 1 << bits - 1, UINT8))
        zeros, default = None if zeros is None else opened(zeros, shape=scales.shape[-1:]), middle
    else:
        default = None
    axis, blocks = axis_of(data, gather_axis), block_lengths(data, quantize_axis, block_size)
    zeros = default if zeros is None else in_blocks("zero point", zeros, data, blocks)
    table = Stored(data, in_blocks("scale", unwidened(scales), data, blocks), zeros, blocks)
    (size,) = sizes_of(data, [axis])
    is_inside = (indices >= -size) & (indices < size)
    rows = rows_of(table, ops.where(is_inside, indices, 0), axis)
    return ops.where(is_inside[(..., *[None] * (data.ndim - axis - 1))], rows, 0)
