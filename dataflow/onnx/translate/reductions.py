"""Operators that combine the elements along some axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from dataflow import ops
from dataflow.graph.node import Value
from dataflow.graph.symbols import dims_of
from dataflow.kernels.ir.sizes import at_most, maximum, product
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.registry import (
    Integers,
    as_floats,
    axis_of,
    cast,
    integer,
    integers,
    moved,
    number,
    translates,
    widened,
)
from dataflow.ops.varying import as_data


def _log_sum_exp(x: Value, axes: tuple[int, ...], keepdims: bool) -> Value:
    x = never_empty(as_floats(x), axes, lowest=True)
    largest = ops.max(x, axes, keepdims=True)
    shift = ops.where(ops.isfinite(largest), largest, 0)
    total = ops.log(ops.sum(ops.exp(x - shift), axes, keepdims=True)) + shift
    return total if keepdims else ops.squeeze(total, axes)


def _mean(x: Value, axes: tuple[int, ...], keepdims: bool) -> Value:
    """ONNX leaves the mean of no elements open. onnxruntime gives 0."""
    count = product(dims_of(x)[axis_of(x, axis)] for axis in axes)
    if at_most(1, count):
        return ops.mean(x, axes, keepdims=keepdims)
    total = ops.sum(as_floats(x), axes, keepdims=keepdims)
    return total / cast(as_data(maximum(count, 1)), total.dtype)


_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "ReduceL1": lambda x, axes, keepdims: ops.sum(abs(x), axes, keepdims=keepdims),
    "ReduceL2": lambda x, axes, keepdims: ops.sqrt(ops.sum(x * x, axes, keepdims=keepdims)),
    "ReduceLogSum": lambda x, axes, keepdims: ops.log(ops.sum(x, axes, keepdims=keepdims)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": ops.max,
    "ReduceMean": _mean,
    "ReduceMin": ops.min,
    "ReduceProd": ops.prod,
    "ReduceSum": ops.sum,
    "ReduceSumSquare": lambda x, axes, keepdims: ops.sum(x * x, axes, keepdims=keepdims),
}


def extreme(dtype: np.dtype[Any], *, lowest: bool) -> float:
    """What the greatest of no elements is, or with `lowest=False` the least."""
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min if lowest else np.iinfo(dtype).max)
    return (not lowest) if dtype.kind == "b" else -np.inf if lowest else np.inf


def never_empty(x: Value, axes: tuple[int, ...], *, lowest: bool) -> Value:
    """With an element that is never picked over another, on each of `axes` that may have none."""
    lacking = {axis_of(x, axis) for axis in axes if not at_most(1, dims_of(x)[axis_of(x, axis)])}
    if not lacking:
        return x
    widths = [(0, int(axis in lacking)) for axis in range(x.ndim)]
    return ops.pad(x, widths, constant_values=extreme(x.dtype, lowest=lowest))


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
    if node.operator in ("ReduceMax", "ReduceMin"):
        x = never_empty(x, chosen, lowest=node.operator == "ReduceMax")
    return cast(_REDUCTIONS[node.schema.name](widened(x), chosen, keepdims=bool(keepdims)), x.dtype)


@translates("ArgMax", "ArgMin")
def _index_of_extreme(
    node: OnnxNode, x: Value, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Value:
    find = ops.argmax if node.schema.name == "ArgMax" else ops.argmin
    index = find(ops.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
    if select_last_index:
        index = number(dims_of(x)[axis] - 1) - index
    return cast(index, np.dtype(np.int64))


@translates("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: OnnxNode, x: Value) -> Value:
    pool = ops.max if node.schema.name == "GlobalMaxPool" else ops.mean
    return pool(x, tuple(range(2, x.ndim)), keepdims=True)


@translates("GlobalLpPool")
def _global_lp_pool(node: OnnxNode, x: Value, *, p: int) -> Value:
    powers = ops.sum(abs(widened(x)) ** p, tuple(range(2, x.ndim)), keepdims=True)
    return cast(powers ** (1 / p), x.dtype)


@translates("CumSum", "CumProd")
def _cumulative(node: OnnxNode, x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    chosen, order = integer("axis", axis), slice(None, None, -1 if reverse else 1)
    accumulate, neutral = (ops.cumsum, 0) if node.operator == "CumSum" else (ops.cumprod, 1)
    rows = moved(widened(x), chosen, 0)[order]
    if exclusive:
        rows = ops.pad(rows, [(1, 0)] + [(0, 0)] * (x.ndim - 1), constant_values=neutral)[:-1]
    return cast(moved(accumulate(rows, 0)[order], 0, chosen), x.dtype)
