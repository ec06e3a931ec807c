"""Operators that combine the elements along some axes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from dataflow import ops
from dataflow.graph.value import Value
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.registry import (
    Integers,
    axis_of,
    cast,
    integers,
    size_of,
    translates,
)


def _log_sum_exp(x: Value, axes: tuple[int, ...], keepdims: bool) -> Value:
    largest = ops.max(x, axes, keepdims=True)
    shift = ops.where(ops.isfinite(largest), largest, 0)
    total = ops.log(ops.sum(ops.exp(x - shift), axes, keepdims=True)) + shift
    return total if keepdims else ops.squeeze(total, axes)


_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "ReduceL1": lambda x, axes, keepdims: ops.sum(abs(x), axes, keepdims=keepdims),
    "ReduceL2": lambda x, axes, keepdims: ops.sqrt(ops.sum(x * x, axes, keepdims=keepdims)),
    "ReduceLogSum": lambda x, axes, keepdims: ops.log(ops.sum(x, axes, keepdims=keepdims)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": ops.max,
    "ReduceMean": ops.mean,
    "ReduceMin": ops.min,
    "ReduceProd": ops.prod,
    "ReduceSum": ops.sum,
    "ReduceSumSquare": lambda x, axes, keepdims: ops.sum(x * x, axes, keepdims=keepdims),
}


@translates(*_REDUCTIONS)
def _reduce(
    node: OnnxNode,
    x: Value,
    axes: Integers | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int = 0,
) -> Value:
    chosen = () if axes is None else tuple(integers("axes", axes))
    if not chosen and not noop_with_empty_axes:
        chosen = tuple(range(x.ndim))
    wide = cast(x, np.dtype(np.float32)) if x.dtype == np.float16 else x  # or sums would overflow
    return cast(_REDUCTIONS[node.schema.name](wide, chosen, keepdims=bool(keepdims)), x.dtype)


@translates("ArgMax", "ArgMin")
def _index_of_extreme(
    node: OnnxNode, x: Value, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Value:
    find = ops.argmax if node.schema.name == "ArgMax" else ops.argmin
    index = find(ops.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
    if select_last_index:
        index = size_of(x, axis_of(x, axis)) - 1 - index
    return cast(index, np.dtype(np.int64))


@translates("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: OnnxNode, x: Value) -> Value:
    pool = ops.max if node.schema.name == "GlobalMaxPool" else ops.mean
    return pool(x, tuple(range(2, x.ndim)), keepdims=True)
