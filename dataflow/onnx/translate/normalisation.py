"""Normalisation. Variances are taken about the mean, since E[x^2] - E[x]^2 cancels badly."""

from __future__ import annotations

from collections.abc import Sequence

from dataflow import ops
from dataflow.graph.node import Value
from dataflow.onnx.model import OnnxNode, numpy_dtype
from dataflow.onnx.translate.pooling import pooled
from dataflow.onnx.translate.registry import (
    along_axis,
    axis_of,
    cast,
    regrouped,
    size_of,
    translates,
    unsupported,
    widened,
)
from dataflow.onnx.translate.windows import stated_sweeps


def _standardised(x: Value, first: int, epsilon: float) -> tuple[Value, Value, Value]:
    """Over the axes from `first` on. Also the mean, and 1 over the deviation."""
    axes, wide = tuple(range(first, x.ndim)), widened(x)
    mean = ops.mean(wide, axes, keepdims=True)
    centred = wide - mean
    inverse = 1 / ops.sqrt(ops.mean(centred * centred, axes, keepdims=True) + epsilon)
    return cast(centred * inverse, x.dtype), mean, inverse


def _by_channel(x: Value, scale: Value, bias: Value) -> Value:
    gain, offset = (along_axis(cast(each, x.dtype), 1, max(x.ndim, 2)) for each in (scale, bias))
    return x * gain + offset


@translates("LayerNormalization")
def _layer(
    node: OnnxNode,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
) -> Sequence[Value]:
    y, *statistics = _standardised(x, axis_of(x, axis), epsilon)
    wanted = [cast(each, numpy_dtype(stash_type)) for each in statistics[: len(node.outputs) - 1]]
    return y * scale if bias is None else y * scale + bias, *wanted


@translates("InstanceNormalization")
def _instance(node: OnnxNode, x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value:
    return _by_channel(_standardised(x, 2, epsilon)[0], scale, bias)


@translates("GroupNormalization")
def _group(
    node: OnnxNode,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    epsilon: float,
    num_groups: int,
    stash_type: int = 1,
) -> Value:
    y = _standardised(regrouped(x, 1, 2, num_groups, -1), 2, epsilon)[0]
    if size_of(scale, 0) == num_groups:  # as they were given before opset 21
        return regrouped(_by_channel(y, scale, bias), 1, 3, -1)
    return _by_channel(regrouped(y, 1, 3, -1), scale, bias)


@translates("MeanVarianceNormalization")
def _mean_variance(
    node: OnnxNode, x: Value, *, axes: Sequence[int], epsilon: float = 1e-9
) -> Value:
    centred = widened(x) - ops.mean(widened(x), axes or None, keepdims=True)
    deviation = ops.sqrt(ops.mean(centred * centred, axes or None, keepdims=True))
    return cast(centred / (deviation + epsilon), x.dtype)


@translates("BatchNormalization")
def _batch(
    node: OnnxNode,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    momentum: float,  # it only matters in training, which is refused
) -> Value:
    if any(node.outputs[1:]):
        raise unsupported("training mode")
    centred = x - along_axis(cast(mean, x.dtype), 1, max(x.ndim, 2))
    return _by_channel(centred, scale / ops.sqrt(variance + epsilon), bias)


@translates("LpNormalization")
def _lp(node: OnnxNode, x: Value, *, axis: int, p: int) -> Value:
    norm = ops.sum(abs(widened(x)) ** p, axis, keepdims=True) ** (1 / p)
    return cast(x / ops.where(norm == 0, 1, norm), x.dtype)


@translates("LRN")
def _local_response(
    node: OnnxNode, x: Value, *, alpha: float, beta: float, bias: float, size: int
) -> Value:
    others = [0] * (x.ndim - 2)
    pads = [(size - 1) // 2, *others, size // 2, *others]
    sweeps = stated_sweeps([size, *[1] * len(others)], pads=pads)
    energy = pooled(widened(x)[:, None] ** 2, sweeps, "sum")[:, 0]
    return cast(x / (bias + alpha / size * energy) ** beta, x.dtype)
