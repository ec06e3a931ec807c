"""onnxruntime's attention operators. Between projections, tensors are [batch, head, row, width]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.node import Value
from dataflow.graph.symbols import dims_of
from dataflow.kernels.ir.sizes import Dim
from dataflow.onnx.model import DAMAGED, OnnxNode
from dataflow.onnx.translate.contrib import wants
from dataflow.onnx.translate.contrib_fused import plus
from dataflow.onnx.translate.quantised import scaled_product
from dataflow.onnx.translate.registry import (
    moved,
    number,
    regrouped,
    size_of,
    translates,
    unsupported,
)
from dataflow.onnx.translate.stored import product
from dataflow.ops.checks import REQUIRE
from dataflow.ops.shape import reshaped
from dataflow.ops.varying import arange, as_data, check_size

_MASKED = -10000.0
_LOWEST = float(np.finfo(np.float32).min)


def _refuse(**given: Any) -> None:
    for name, each in given.items():
        if isinstance(each, Value) or each:
            raise unsupported(f"its {name}")


def _heads(x: Value, count: int) -> Value:
    if x.ndim != 3 or count < 1 or size_of(x, 2) % count:
        raise GraphError(
            f"expected [batch, length, hidden] for {count} heads, got {x.type}; check its shape"
        )
    return moved(regrouped(x, 2, 3, count, -1), 1, 2)


def _joined(x: Value) -> Value:
    return regrouped(moved(x, 1, 2), 2, 4, size_of(x, 1) * size_of(x, 3))


def _scores(q: Value, k: Value, scale: float) -> Value:
    """Neighbouring heads of `q` may share one of `k`."""
    return _by_group(q, moved(k, -1, -2)) * (scale or 1 / math.sqrt(size_of(q, 3)))


def _by_group(left: Value, right: Value) -> Value:
    heads, groups = size_of(left, 1), size_of(right, 1)
    if heads == groups:
        return left @ right
    return regrouped(
        regrouped(left, 1, 2, groups, heads // groups) @ right[:, :, None], 1, 3, heads
    )


def _distances(rows: Dim, keys: Dim, past: Dim) -> Value:
    """How far each key lies before each query."""
    return arange(rows)[:, None] + number(past) - arange(keys)


def _visible(mask: Value, batch: Dim, keys: Dim) -> Value:
    """A mask holds flags, or each sequence's end, or all the ends and then all the starts."""
    if mask.ndim in (2, 3):
        if mask.shape[-1] != 1:
            mask = check_size(mask, -1, keys, "the length of its mask", "like that of its keys")
        return (mask > 0)[:, None, None] if mask.ndim == 2 else (mask > 0)[:, None]
    if mask.ndim != 1:
        raise unsupported(f"a mask of shape {mask.shape}")
    places = arange(keys, mask.dtype)
    if dims_of(mask) == (2 * batch,):
        pair = reshaped(mask, (2, batch))
        ends, starts = (each[:, None, None, None] for each in (pair[0], pair[1]))
        return (starts <= places) & (places < ends)
    ends = check_size(mask, 0, batch, "its mask", "which is an end for each sequence")
    return places < ends[:, None, None, None]


def _attend(
    q: Value,
    k: Value,
    v: Value,
    past: Dim,
    mask: Value | None,
    bias: Value | None,
    *,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _MASKED,
) -> Value:
    """A masked key is only made unlikely, but a later one is never seen."""
    scores = plus(_scores(q, k, scale), bias)
    batch, _, rows, keys = dims_of(scores)
    if mask is not None:
        penalty = np.float32(mask_filter_value)
        scores = scores + ops.where(_visible(mask, batch, keys), 0, penalty)
    if unidirectional:
        scores = ops.where(_distances(rows, keys, past) >= 0, scores, _LOWEST)
    return _joined(ops.softmax(scores, -1) @ v)


def _self_attention(
    node: OnnxNode,
    projected: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    **stated: Any,
) -> Sequence[Value]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    sizes = list(qkv_hidden_sizes) or [size_of(projected, -1) // 3] * 3
    if len(sizes) != 3 or sum(sizes) != projected.shape[-1]:
        raise GraphError(f"its weights give {projected.type}, and not {sizes}; {DAMAGED}")
    edges = np.cumsum([0, *sizes]).tolist()
    q, k, v = (_heads(projected[..., edges[n] : edges[n + 1]], num_heads) for n in range(3))
    if past is None:
        y = _attend(q, k, v, 0, mask, bias, **stated)
        return (y, ops.stack([k, v])) if wants(node, 1) else (y,)
    present = ops.concatenate([past, ops.stack([k, v])], 3)
    return _attend(q, present[0], present[1], dims_of(past)[3], mask, bias, **stated), present


@translates("com.microsoft.Attention")
def _attention(
    node: OnnxNode,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,  # it is for a shared buffer
    **stated: Any,
) -> Sequence[Value]:
    projected = plus(product(node, x, weights), bias)
    return _self_attention(node, projected, mask, past, attention_bias, **stated)


@translates("com.microsoft.QAttention")
def _quantised_attention(
    node: OnnxNode,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    **stated: Any,
) -> Sequence[Value]:
    projected = scaled_product(x, weights, x_zero, weight_zero, (x_scale, weight_scale)) + bias
    return _self_attention(node, projected, mask, past, None, **stated)


def _appended(past: Value | None, new: Value) -> Value:
    return new if past is None else ops.concatenate([past, new], 2)


@translates("com.microsoft.MultiHeadAttention")
def _multi_head(
    node: OnnxNode,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    **stated: Any,
) -> Sequence[Value]:
    _refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if key is None or value is None:
        raise unsupported("a packed query, key and value")
    hidden = size_of(query, -1)

    def split(x: Value, start: int) -> Value:
        if x.ndim == 4:  # a cross-attention cache, which has had its bias
            return x
        return _heads(x if bias is None else x + bias[start : start + size_of(x, -1)], num_heads)

    k, v = _appended(past_key, split(key, hidden)), _appended(past_value, split(value, 2 * hidden))
    past = 0 if past_key is None else dims_of(past_key)[2]
    return _attend(split(query, 0), k, v, past, mask, attention_bias, **stated), k, v


def _rotated(x: Value, cos: Value, sin: Value, positions: Value, interleaved: int) -> Value:
    """`positions` is [batch, row]. What lies past the tables' width is left as it is."""
    half = size_of(cos, 1)
    positions = REQUIRE(positions, positions >= 0, message="a position is negative")
    cos, sin = (ops.take(table, positions, 0)[:, None] for table in (cos, sin))
    if interleaved:
        a, b = x[..., : 2 * half : 2], x[..., 1 : 2 * half : 2]
        parts = [regrouped(ops.stack([a * cos - b * sin, b * cos + a * sin], -1), 3, 5, 2 * half)]
    else:
        a, b = x[..., :half], x[..., half : 2 * half]
        parts = [a * cos - b * sin, b * cos + a * sin]
    return ops.concatenate([*parts, x[..., 2 * half :]], -1)


@translates("com.microsoft.RotaryEmbedding")
def _rotary(
    node: OnnxNode,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,  # onnxruntime has no use for it either
) -> Value:
    _refuse(is_packed_batching=is_packed_batching)
    if rotary_embedding_dim:
        cos, sin = (table[:, : rotary_embedding_dim // 2] for table in (cos, sin))
    heads = x if x.ndim == 4 else _heads(x, num_heads or size_of(x, 2) // (2 * size_of(cos, 1)))
    if positions.ndim < 2:  # it is only the first
        positions = positions.reshape(1, 1) + arange(dims_of(heads)[2])
    y = _rotated(heads, cos, sin, positions, interleaved)
    return y if x.ndim == 4 else _joined(y)


@translates("com.microsoft.GroupQueryAttention")
def _grouped(
    node: OnnxNode,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    attention_bias: Value | None = None,
    *others: Value | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    causal: int = 1,
    smooth_softmax: int = -1,
    qk_norm_epsilon: float = 1e-6,  # it goes with inputs that are refused
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> Sequence[Value]:
    """The cache grows by the new rows. One with room to spare, which is written into, fails."""
    _refuse(smooth_softmax=smooth_softmax == 1, qk_output=qk_output, causal_of_0=not causal)
    _refuse(sliding_window_cache=sliding_window_cache, input_after_attention_bias=bool(others))
    _refuse(quantised_cache={k_quant_type, v_quant_type} != {"NONE"})
    if key is None or value is None:
        heads, edge = _heads(query, num_heads + 2 * kv_num_heads), num_heads + kv_num_heads
        q, k, v = heads[:, :num_heads], heads[:, num_heads:edge], heads[:, edge:]
    else:
        q, k, v = _heads(query, num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    rows, past = dims_of(q)[2], 0 if past_key is None else dims_of(past_key)[2]
    lengths, total = last_positions.reshape(-1, 1, 1, 1) + 1, as_data(past + rows)
    fits = ops.all((lengths == total) | ((as_data(past) == 0) & (lengths <= total)))
    message = (
        "its cache must hold just the past of each sequence; give it no padding and no spare rows"
    )
    q = REQUIRE(q, fits & (total_length.reshape(()) == total), message=message)
    if do_rotary:
        if cos is None or sin is None:
            raise GraphError(f"it has do_rotary, but no tables; {DAMAGED}")
        places = (arange(rows) + number(past))[None] if positions is None else positions
        q, k = (_rotated(x, cos, sin, places, rotary_interleaved) for x in (q, k))
    k, v = _appended(past_key, k), _appended(past_value, v)
    scores, distances = _scores(q, k, scale), _distances(rows, dims_of(k)[2], past)
    if softcap:
        scores = softcap * ops.tanh(scores / softcap)
    seen = (distances >= 0) & (arange(dims_of(k)[2]) < lengths)
    if local_window_size >= 0:
        seen = seen & (distances < local_window_size)
    weights = ops.softmax(ops.where(seen, plus(scores, attention_bias), _LOWEST), -1)
    return _joined(_by_group(weights, v)), k, v
