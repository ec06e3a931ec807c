"""Quantised operators, computed in int32 and floats.

Native code holds no narrow integers. So an operator that reads a freshly quantised tensor takes
the wide one from before the cast, and the narrow one is dropped unless something else needs it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow import ops
from dataflow.graph.node import Value
from dataflow.graph.symbols import dims_of
from dataflow.onnx.model import OnnxNode, numpy_dtype
from dataflow.onnx.translate.convolution import convolve
from dataflow.onnx.translate.registry import along_axis, axis_of, cast, counted, translates


def _narrowed(whole: Value, dtype: np.dtype[Any]) -> Value:
    return ops.astype(ops.clip(whole, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


def _wide(x: Value) -> Value:
    """As int32, from before `_narrowed` if that made it."""
    if x.node.operator.name == "astype" and x.dtype.kind in "iu":
        clip = x.node.inputs[0].node
        bounds: list[Any] = (
            [each.known for each in clip.inputs[1:]] if clip.operator.name == "clip" else []
        )
        extremes = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
        if bounds and all(map(np.array_equal, bounds, extremes)):
            x = x.node.inputs[0]
    return cast(x, np.int32)


def _centred(x: Value, zero: Value | None, axis: int, block_size: int = 0) -> Value:
    return _wide(x) if zero is None else _wide(x) - _spread(_wide(zero), x, axis, block_size)


def _spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point for the tensor, for each slice along `axis`, or for each block."""
    if block_size:
        return ops.take(parameter, counted(dims_of(x)[axis]) // block_size, axis)
    if parameter.size == 1:
        return parameter.reshape(())
    spread: Value = along_axis(parameter, axis_of(x, axis), x.ndim)
    return spread if parameter.ndim == 1 else parameter


def _quantised(scaled: Value, zero: Value | None, dtype: np.dtype[Any]) -> Value:
    whole = ops.rint(scaled if scaled.dtype == np.float64 else cast(scaled, np.float32))
    return _narrowed(whole if zero is None else whole + cast(zero, whole.dtype), dtype)


@translates("QuantizeLinear")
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
    stated = numpy_dtype(output_dtype) if output_dtype else np.dtype(np.uint8)
    working = numpy_dtype(precision) if precision else scale.dtype
    scaled = cast(x, working) / cast(_spread(scale, x, axis, block_size), working)
    if zero is None:
        return _quantised(scaled, None, stated)
    return _quantised(scaled, _spread(_wide(zero), x, axis, block_size), zero.dtype)


@translates("DequantizeLinear")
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
    steps = cast(_centred(x, zero, axis, block_size), np.float32)
    dtype = numpy_dtype(output_dtype) if output_dtype else scale.dtype
    return cast(steps * _spread(scale, x, axis, block_size), dtype)


@translates("DynamicQuantizeLinear")
def _dynamic_quantize(node: OnnxNode, x: Value) -> Sequence[Value]:
    some = x if x.size else ops.pad(x, (0, 1))  # the range holds zero in any case
    lowest, highest = ops.minimum(some.min(), 0), ops.maximum(some.max(), 0)
    byte = np.dtype(np.uint8)
    scale = ops.where(highest == lowest, 1, (highest - lowest) / 255)
    zero = _quantised(-lowest / scale, None, byte)
    return _quantised(x / scale, _wide(zero), byte), scale, zero


@translates("MatMulInteger")
def _integer_product(
    node: OnnxNode, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)


@translates("ConvInteger")
def _integer_conv(
    node: OnnxNode,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    **window: Any,
) -> Value:
    return convolve(node, _centred(x, x_zero, 1), _centred(w, w_zero, 0), **window)


def _requantised(total: Value, gain: Value, scale: Value, zero: Value) -> Value:
    scaled = cast(total, np.float64) * cast(gain / scale.reshape(()), np.float64)
    return _quantised(scaled, _wide(zero).reshape(()), zero.dtype)


@translates("QLinearMatMul")
def _linear_product(node: OnnxNode, *operands: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
    gain = _spread(a_scale, a, -2) * _spread(b_scale, b, -1)
    return _requantised(_integer_product(node, a, b, a_zero, b_zero), gain, scale, zero)


@translates("QLinearConv")
def _linear_conv(node: OnnxNode, *operands: Any, **window: Any) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = operands
    total = convolve(node, _centred(x, x_zero, 1), _centred(w, w_zero, 0), *bias, **window)
    return _requantised(total, x_scale.reshape(()) * _spread(w_scale, total, 1), scale, zero)
