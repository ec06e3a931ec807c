"""The operators that onnxruntime's graph optimiser fuses, taken apart again."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.node import Value
from dataflow.graph.symbols import dims_of
from dataflow.onnx.model import DAMAGED, OnnxNode
from dataflow.onnx.translate.contrib import standard, wants
from dataflow.onnx.translate.registry import axis_of, moved, translates, unsupported
from dataflow.onnx.translate.stored import product, taken
from dataflow.ops.checks import REQUIRE
from dataflow.ops.shape import spread
from dataflow.ops.varying import arange

_EPSILON = 1e-12
_NUMBERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh", "HardSwish", "Silu"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ScaledTanh", "ParametricSoftplus"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
"""The activations that are fused into products, and the attributes of each."""


def _activated(node: OnnxNode, x: Value, activation: str, numbers: dict[str, float]) -> Value:
    match activation:
        case "":
            return x
        case "Silu":
            return x * ops.sigmoid(x)
        case "Clip":
            return ops.clip(x, numbers["min"], numbers["max"])
        case "ScaledTanh":
            return ops.tanh(x * numbers["beta"]) * numbers["alpha"]
        case "ParametricSoftplus":
            return standard(node, "Softplus", x * numbers["beta"]) * numbers["alpha"]
    if activation not in _NUMBERS:
        raise unsupported(f"the activation {activation!r}")
    stated: dict[str, Any] = numbers
    return standard(node, activation, x, **stated)


def plus(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + bias


@translates("com.microsoft.FusedConv")
def _fused_conv(
    node: OnnxNode,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    addend: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Value:
    y = plus(standard(node, "Conv", x, weight, bias, **window), addend)
    numbers = dict(zip(_NUMBERS.get(activation, ()), activation_params, strict=False))
    return _activated(node, y, activation, numbers)


@translates("com.microsoft.FusedGemm")
def _fused_gemm(
    node: OnnxNode,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    **stated: Any,
) -> Value:
    prefixed = [name for name in stated if name.startswith("activation_")]
    numbers = {name.removeprefix("activation_"): stated.pop(name) for name in prefixed}
    return _activated(node, standard(node, "Gemm", a, b, c, **stated), activation, numbers)


@translates("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def _fused_matmul(
    node: OnnxNode,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def oriented(x: Value, has_rows_first: int, is_transposed: int) -> Value:
        x = moved(x, 0, -2) if has_rows_first else x
        return moved(x, -1, -2) if is_transposed and x.ndim > 1 else x

    y = product(node, oriented(a, transBatchA, transA), oriented(b, transBatchB, transB))
    return y if alpha == 1 else y * alpha


@translates("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def _gelu(node: OnnxNode, x: Value, bias: Value | None = None) -> Value:
    x = plus(x, bias)
    return 0.5 * x * (1 + ops.erf(x * math.sqrt(0.5)))


@translates("com.microsoft.FastGelu")
def _fast_gelu(node: OnnxNode, x: Value, bias: Value | None = None) -> Value:
    x, slope = plus(x, bias), math.sqrt(2 / math.pi)
    return 0.5 * x * (1 + ops.tanh(x * (slope + 0.044715 * slope * x * x)))


@translates("com.microsoft.QuickGelu")
def _quick_gelu(node: OnnxNode, x: Value, *, alpha: float = 1.702) -> Value:
    return x * ops.sigmoid(x if alpha == 1 else x * alpha)


@translates("SimplifiedLayerNormalization")
def _root_mean_square(
    node: OnnxNode,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, Value]:
    axes = tuple(range(axis_of(x, axis), x.ndim))
    inverse = 1 / ops.sqrt(ops.mean(x * x, axes, keepdims=True) + epsilon)
    return x * inverse * scale, inverse


def _layer_norm(
    node: OnnxNode, x: Value, gamma: Value, beta: Value | None, epsilon: float
) -> Value:
    return standard(node, "LayerNormalization", x, gamma, beta, epsilon=epsilon)


def _with_sum(node: OnnxNode, y: Value, total: Value) -> Sequence[Any]:
    if wants(node, 1) or wants(node, 2):
        raise unsupported("an output of its statistics, which are for training,")
    return y, None, None, total


@translates("com.microsoft.SkipLayerNormalization")
def _skip_layer_norm(
    node: OnnxNode,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = _EPSILON,
) -> Sequence[Value]:
    total = plus(x, bias) + skip
    return _with_sum(node, _layer_norm(node, total, gamma, beta, epsilon), total)


@translates("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_root_mean_square(
    node: OnnxNode,
    x: Value,
    skip: Value,
    gamma: Value,
    bias: Value | None = None,
    *,
    epsilon: float = _EPSILON,
) -> Sequence[Value]:
    total = plus(x, bias) + skip
    return _with_sum(node, _root_mean_square(node, total, gamma, epsilon=epsilon)[0], total)


@translates("com.microsoft.EmbedLayerNormalization")
def embed(
    node: OnnxNode,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> Sequence[Value]:
    """Also the number of ones in each row of the mask, and the sum before it is normalised."""
    if ids.ndim != 2 or (segment_ids is None) != (segments is None):
        raise GraphError(f"expected ids [batch, length], and segments with their ids; {DAMAGED}")

    def rows(table: Value, chosen: Value) -> Value:
        return taken(node, table, REQUIRE(chosen, chosen >= 0, message="an id is negative"), 0)

    batch, length = dims_of(ids)
    total = rows(words, ids) + rows(
        positions, arange(length) if position_ids is None else position_ids
    )
    if segments is not None and segment_ids is not None:
        total = total + rows(segments, segment_ids)
    counts = spread(np.int32(0), [batch]) if mask is None else (mask == 1).sum(1).astype(np.int32)
    return _layer_norm(node, total, gamma, beta, epsilon), counts, total
