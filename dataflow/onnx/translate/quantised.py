"""ONNX's quantised operators. Products are exact in int32, and all else is done in float32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.node import Value
from dataflow.graph.operator import constant
from dataflow.graph.symbols import dims_of
from dataflow.kernels.ir.instructions import FLOAT32, UINT8
from dataflow.onnx.model import PACKED, OnnxNode, numpy_dtype
from dataflow.onnx.translate.convolution import conv_sweeps
from dataflow.onnx.translate.registry import along_axis, axis_of, cast, translates, widened
from dataflow.onnx.translate.stored import Stored, bits_of
from dataflow.onnx.translate.windows import swept
from dataflow.ops.joining import VARYING_PAD
from dataflow.ops.quantised import (
    CONV_INTEGER,
    MATMUL_INTEGER,
    PEAK,
    RANGE_SCALE,
    RANGE_ZERO,
    TO_CODES,
    by_element,
)
from dataflow.ops.rules import sizes_agree
from dataflow.ops.varying import check_size

REQUANTISE = "quantise the model again"


def fitted(what: str, parameter: Value, x: Value, axis: int | None = None) -> Value:
    """A scale or zero point for all of `x`, or for each slice along `axis`, in the rank of `x`."""
    if parameter.size == 1:
        return parameter.reshape((1,) * x.ndim)
    if axis is not None and x.ndim:
        size = dims_of(x)[axis_of(x, axis)]
        if parameter.ndim == 1 and sizes_agree(parameter.shape[0], size):
            parameter = check_size(parameter, 0, size, f"its {what}", "like its tensor's axis")
            return parameter[tuple(_only(axis % x.ndim, x.ndim))]
    each = "" if axis is None else f" or for each slice along axis {axis}"
    raise GraphError(
        f"expected one {what} for all of {x.type}{each}, got {parameter.type}; {REQUANTISE}"
    )


def _only(axis: int, rank: int) -> list[slice | None]:
    return [slice(None) if each == axis else None for each in range(rank)]


def in_blocks(what: str, parameter: Value, x: Value, blocks: Sequence[int]) -> Value:
    """A scale or zero point that has an entry for each block."""
    wanted = [
        (size + length - 1) // length for size, length in zip(dims_of(x), blocks, strict=True)
    ]
    if parameter.ndim != x.ndim or not all(map(sizes_agree, parameter.shape, wanted)):
        shown = tuple(size if isinstance(size, int) else None for size in wanted)
        raise GraphError(
            f"expected a {what} of shape {shown}, for {x.type} in blocks of {max(blocks)}, got "
            f"{parameter.type}; {REQUANTISE}"
        )
    for axis, size in enumerate(wanted):
        parameter = check_size(parameter, axis, size, f"its {what}", "one for each block")
    return parameter


def block_lengths(x: Value, axis: int, block_size: int) -> tuple[int, ...]:
    if block_size < 1:
        raise GraphError(f"expected a block_size from 1 up, got {block_size}; {REQUANTISE}")
    return tuple(block_size if each == axis_of(x, axis) else 1 for each in range(x.ndim))


def stored(
    x: Value, scale: Value, zero: Value | None, axis: int | None = None, block_size: int = 0
) -> Stored:
    """With its scale and zero point checked against it."""
    if block_size and axis is not None:
        blocks = block_lengths(x, axis, block_size)
        zero = None if zero is None else in_blocks("zero point", zero, x, blocks)
        return Stored(x, in_blocks("scale", scale, x, blocks), zero, blocks)
    zero = None if zero is None else fitted("zero point", zero, x, axis)
    return Stored(x, fitted("scale", scale, x, axis), zero)


def rounded(scaled: Value, zero: Value | None, dtype: np.dtype[Any], bits: int = 0) -> Value:
    zero = constant(0, dtype) if zero is None else zero
    return TO_CODES(widened(scaled), zero, bits=bits or 8 * dtype.itemsize)


def requantised(x: Value, scale: Value, zero: Value | None, dtype: np.dtype[Any]) -> Value:
    """The codes of an operator's result, which has one scale."""
    zero = None if zero is None else fitted("output zero point", zero, x)
    return rounded(
        x / fitted("output scale", scale, x), zero, dtype if zero is None else zero.dtype
    )


@translates("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize(
    node: OnnxNode,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,  # it concerns only narrow floats
) -> Value:
    """Codes of under 8 bits come out in a byte each."""
    how = stored(x, scale, zero, axis, block_size)
    assert how.scale is not None
    working = numpy_dtype(precision) if precision else scale.dtype
    x, scale = (widened(cast(each, working)) for each in (x, by_element(how.scale, x, how.blocks)))
    scaled = cast(x / scale, working) if working.kind == "f" else x / scale
    if zero is not None and how.zero is not None:
        return rounded(scaled, by_element(how.zero, x, how.blocks), zero.dtype, bits_of(zero))
    if output_dtype in PACKED:
        bits, signed = PACKED[output_dtype]
        return rounded(scaled, None, np.dtype(np.int8 if signed else np.uint8), bits)
    return rounded(scaled, None, numpy_dtype(output_dtype) if output_dtype else UINT8)


@translates("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize(
    node: OnnxNode,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = numpy_dtype(output_dtype) if output_dtype else scale.dtype
    return cast(stored(x, scale, zero, axis, block_size).widened(), dtype)


@translates("DynamicQuantizeLinear")
def dynamic_quantize(node: OnnxNode, x: Value) -> tuple[Value, Value, Value]:
    """As in onnxruntime, the range holds zero and leaves out NaN."""
    below = PEAK(-x)
    scale = RANGE_SCALE(below, PEAK(x))
    zero = RANGE_ZERO(below, scale)
    return rounded(x / scale, zero, UINT8), scale, zero


def by_line(what: str, parameter: Value | None, x: Value, depth: int) -> Value:
    """A scale or zero point of matrices, which may vary along any axis but their depth."""
    if parameter is None:
        return constant(np.zeros((1,) * x.ndim, x.dtype))
    if parameter.ndim < 2 or parameter.size == 1:
        return fitted(what, parameter, x, -3 - depth)
    wanted = list(x.shape)
    wanted[depth] = 1
    pairs = zip(parameter.shape[::-1], wanted[::-1], strict=False)
    if parameter.ndim > x.ndim or not all(n == 1 or sizes_agree(n, size) for n, size in pairs):
        raise GraphError(
            f"expected a {what} that broadcasts to {tuple(wanted)}, for {x.type}, got "
            f"{parameter.type}; {REQUANTISE}"
        )
    return parameter[(None,) * (x.ndim - parameter.ndim)]


def scaled_product(
    a: Value,
    b: Value,
    a_zero: Value | None,
    b_zero: Value | None,
    scales: tuple[Value, Value] | None = None,
    bias: Value | None = None,
) -> Value:
    """The integer `a @ b`, plus an integer bias, and then in float32 if it has `scales`."""
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    if min(a.ndim, b.ndim) == 0:
        raise GraphError(f"expected vectors or matrices, got {a.type} and {b.type}; {REQUANTISE}")
    zeros = by_line("zero point", a_zero, left, -1), by_line("zero point", b_zero, right, -2)
    y = MATMUL_INTEGER(left, zeros[0], right, zeros[1])
    if bias is not None:
        y = y + bias
    if scales:
        rows, columns = (
            by_line("scale", scales[0], left, -1),
            by_line("scale", scales[1], right, -2),
        )
        y = cast(y, FLOAT32) * (widened(rows) * columns)
    y = y[..., 0, :] if a.ndim == 1 else y
    return y[..., 0] if b.ndim == 1 else y


@translates("MatMulInteger")
def _integer_product(
    node: OnnxNode, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return scaled_product(a, b, a_zero, b_zero)


@translates("QLinearMatMul")
def _linear_product(node: OnnxNode, *operands: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
    scales = widened(a_scale) / fitted("output scale", scale, scale).reshape(()), b_scale
    y = scaled_product(a, b, a_zero, b_zero, scales)
    return rounded(y, fitted("output zero point", zero, y), zero.dtype)


@translates("ConvInteger")
def _integer_conv(
    node: OnnxNode,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    group: int = 1,
    **window: Any,
) -> Value:
    x_zero = fitted("zero point", _or_0(x_zero, x), x).reshape(())
    w_zero = fitted("zero point", _or_0(w_zero, w), w, 0).reshape(-1)

    def add(padded: Value, **how: Any) -> Value:
        if padded is not x:  # with zeros, where it needs the zero point
            widths = (0, 0), (0, 0), *((sweep.before, sweep.after) for sweep in sweeps)
            inside = VARYING_PAD.add(
                ops.ones_like(x, bool), pad_width=widths, mode="constant", fill=0
            )
            padded = ops.where(inside, padded, x_zero)
        return CONV_INTEGER(padded, x_zero, w, w_zero, groups=group, **how)

    sweeps = conv_sweeps(x, w, **window)
    return swept(x, sweeps, 0, add)


def _or_0(zero: Value | None, x: Value) -> Value:
    return constant(0, x.dtype) if zero is None else zero


@translates("QLinearConv")
def linear_conv(node: OnnxNode, *operands: Any, **window: Any) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = operands
    y = _integer_conv(node, x, w, x_zero, w_zero, **window)
    if bias and bias[0] is not None:
        y = y + along_axis(fitted("bias", bias[0], w, 0), 1, y.ndim)
    gain = fitted("scale", x_scale, x) * along_axis(fitted("scale", w_scale, w, 0), 1, y.ndim)
    scaled = cast(y, FLOAT32) * (gain / fitted("output scale", scale, y))
    return rounded(scaled, fitted("output zero point", zero, y), zero.dtype)
