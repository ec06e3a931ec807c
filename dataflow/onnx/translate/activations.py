"""Activation functions that are a few nodes each."""

from __future__ import annotations

from dataflow import ops
from dataflow.graph.node import Value
from dataflow.graph.symbols import dims_of
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.reductions import never_empty
from dataflow.onnx.translate.registry import (
    along_axis,
    as_floats,
    axis_of,
    cast,
    counted,
    regrouped,
    translates,
)
from dataflow.ops.shape import reshaped


@translates("LeakyRelu", "PRelu")
def _leaky_relu(node: OnnxNode, x: Value, alpha: Value | float) -> Value:
    return ops.where(x < 0, x * alpha, x)


@translates("ThresholdedRelu")
def _thresholded_relu(node: OnnxNode, x: Value, *, alpha: float) -> Value:
    return ops.where(x > alpha, x, 0)


@translates("Elu")
def _elu(node: OnnxNode, x: Value, *, alpha: float) -> Value:
    return ops.where(x < 0, alpha * (ops.exp(_negative_part(x)) - 1), x)


def _negative_part(x: Value) -> Value:
    """An exponential that overflows makes the gradient NaN, even where it is not chosen."""
    return ops.minimum(x, 0)


@translates("Selu")
def _selu(node: OnnxNode, x: Value, *, alpha: float, gamma: float) -> Value:
    return gamma * _elu(node, x, alpha=alpha)


@translates("Celu")
def _celu(node: OnnxNode, x: Value, *, alpha: float) -> Value:
    return ops.where(x < 0, alpha * (ops.exp(_negative_part(x) / alpha) - 1), x)


@translates("HardSigmoid")
def _hard_sigmoid(node: OnnxNode, x: Value, *, alpha: float, beta: float) -> Value:
    return ops.clip(alpha * x + beta, 0, 1)


@translates("HardSwish")
def _hard_swish(node: OnnxNode, x: Value) -> Value:
    return x * _hard_sigmoid(node, x, alpha=1 / 6, beta=0.5)


@translates("Softplus")
def _softplus(node: OnnxNode, x: Value) -> Value:
    """log(1 + exp(x)), without overflow. `relu` and `abs` would give it no gradient at 0."""
    is_negative = x < 0
    return ops.where(is_negative, 0, x) + ops.log1p(ops.exp(ops.where(is_negative, x, -x)))


@translates("Softsign")
def _softsign(node: OnnxNode, x: Value) -> Value:
    return x / (1 + abs(x))


@translates("Shrink")
def _shrink(node: OnnxNode, x: Value, *, bias: float, lambd: float) -> Value:
    """Its function body would round `lambd` and `bias` to an integer input's dtype."""
    real = as_floats(x)
    shrunk = ops.where(real < -lambd, real + bias, ops.where(real > lambd, real - bias, 0))
    return cast(shrunk, x.dtype)


@translates("Softmax")
def _softmax(node: OnnxNode, x: Value, *, axis: int) -> Value:
    return ops.softmax(x, _softmax_axes(node, x, axis))


@translates("LogSoftmax")
def _log_softmax(node: OnnxNode, x: Value, *, axis: int) -> Value:
    axes = _softmax_axes(node, x, axis)
    if 0 in x.shape:
        return x
    shifted = x - ops.max(never_empty(x, axes, lowest=True), axes, keepdims=True)
    # The sum of exponentials, less 1. Adding that 1 first would round small terms away.
    peaks = shifted == 0
    rest = ops.sum(ops.where(peaks, 0, ops.exp(shifted)), axes, keepdims=True)
    ties = ops.sum(ops.astype(peaks, x.dtype), axes, keepdims=True) - 1
    return shifted - ops.log1p(rest + ties)


@translates("Hardmax")
def _hardmax(node: OnnxNode, x: Value, *, axis: int) -> Value:
    first, *others = _softmax_axes(node, x, axis)
    if 0 in x.shape:
        return x
    rows = regrouped(x, first, x.ndim, -1) if others else x
    places = along_axis(counted(dims_of(rows)[first]), first, rows.ndim)
    best = ops.argmax(never_empty(rows, (first,), lowest=True), first, keepdims=True)
    peaks = ops.astype(best == places, x.dtype)
    return reshaped(peaks, dims_of(x)) if others else peaks


def _softmax_axes(node: OnnxNode, x: Value, axis: int) -> tuple[int, ...]:
    """Before opset 13, every axis from `axis` on counts as one."""
    first = axis_of(x, axis)
    return (first,) if node.schema.since_version >= 13 else tuple(range(first, x.ndim))
