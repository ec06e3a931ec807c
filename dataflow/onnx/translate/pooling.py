"""Pooling, one axis at a time, and Col2Im, which adds windows back together."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.node import Value
from dataflow.graph.operator import constant
from dataflow.graph.types import Array
from dataflow.onnx import limits
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.reductions import extreme
from dataflow.onnx.translate.registry import (
    along_axis,
    cast,
    integers,
    moved,
    regrouped,
    size_of,
    sizes_of,
    sliced,
    translates,
    unsupported,
    widened,
)
from dataflow.onnx.translate.windows import Sweep, stated_sweeps, sweeps_over
from dataflow.ops.scatter import scatter

_MOST_SLICES = 8
"""A short window is its taps' slices, combined. A longer one is gathered, and reduced."""


def _count(size: int, sweep: Sweep, ceil_mode: int) -> int:
    """With `ceil_mode` a last window may overhang, unless it would start in the padding."""
    count = sweep.positions(size + (sweep.stride - 1) * bool(ceil_mode))
    if ceil_mode and (count - 1) * sweep.stride >= size + sweep.before:
        count -= 1
    if count < 1:
        raise GraphError(
            f"its window spans {sweep.span} elements, but the input has {size}; give a longer one"
        )
    return count


def pooled(x: Value, axis: int, sweep: Sweep, how: str, ceil_mode: int = 0) -> Value:
    """The "sum" or the "max" of each window along one axis."""
    size = size_of(x, axis)
    count = _count(size, sweep, ceil_mode)
    reach = (count - 1) * sweep.stride + 1
    widths = [(0, 0)] * x.ndim
    widths[axis] = sweep.before, max(reach + sweep.span - 1 - sweep.before - size, 0)
    if any(widths[axis]):
        x = ops.pad(x, widths, constant_values=0 if how == "sum" else extreme(x.dtype, lowest=True))
    if sweep.taps > _MOST_SLICES:
        windows = ops.take(x, sweep.places(count) + sweep.before, axis)
        return (ops.sum if how == "sum" else ops.max)(windows, axis + 1)
    starts = range(0, sweep.span, sweep.dilation)
    taps = (sliced(x, axis, slice(start, start + reach, sweep.stride)) for start in starts)
    return functools.reduce(ops.add if how == "sum" else ops.maximum, taps)


def _pooled_over(x: Value, sweeps: Sequence[Sweep], how: str, ceil_mode: int) -> Value:
    for axis, sweep in enumerate(sweeps, start=2):
        x = pooled(x, axis, sweep, how, ceil_mode)
    return x


@translates("AveragePool")
def _average_pool(
    node: OnnxNode,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    count_include_pad: int,
    ceil_mode: int = 0,
    **window: Any,
) -> Value:
    sweeps = sweeps_over(x, kernel_shape, **window)
    total = _pooled_over(widened(x), sweeps, "sum", ceil_mode)
    divisor = np.ones((), total.dtype)
    for axis, sweep in enumerate(sweeps, start=2):
        before, after = (sweep.before, sweep.after) if count_include_pad else (0, 0)
        places = sweep.places(size_of(total, axis))
        if count_include_pad and sweep.dilation > 1 and places.max() >= size_of(x, axis) + after:
            # ONNX's own evaluator and onnxruntime give different answers.
            raise unsupported("count_include_pad with a dilated window that overhangs")
        counted = (places >= -before) & (places < size_of(x, axis) + after)
        divisor = divisor * along_axis(counted.sum(1, dtype=total.dtype), axis, x.ndim)
    return cast(total / divisor, x.dtype)


@translates("LpPool")
def _lp_pool(
    node: OnnxNode,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    p: int,
    ceil_mode: int = 0,
    **window: Any,
) -> Value:
    sweeps = sweeps_over(x, kernel_shape, **window)
    return cast(_pooled_over(abs(widened(x)) ** p, sweeps, "sum", ceil_mode) ** (1 / p), x.dtype)


@translates("MaxPool")
def _max_pool(
    node: OnnxNode,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    storage_order: int,
    ceil_mode: int = 0,
    **window: Any,
) -> Sequence[Value]:
    sweeps = sweeps_over(x, kernel_shape, **window)
    y = _pooled_over(x, sweeps, "max", ceil_mode)
    if not any(node.outputs[1:]):
        return (y,)
    batch, channels, *space = sizes_of(x)
    coordinates, inside = _window_coordinates(sweeps, space, sizes_of(y)[2:])
    windows = ops.take(regrouped(x, 2, x.ndim, -1), np.ravel_multi_index(coordinates, space), 2)
    first = ops.argmax((windows == regrouped(y, 2, y.ndim, -1, 1)) & inside, -1)
    stored = np.ravel_multi_index(coordinates, space, order="F" if storage_order else "C")
    within = ops.take(stored, first + np.arange(0, stored.size, stored.shape[1]))
    planes = np.arange(batch * channels).reshape(batch, channels, 1) * math.prod(space)
    return y, ops.reshape(within + planes, sizes_of(y))


def _window_coordinates(
    sweeps: Sequence[Sweep], space: Sequence[int], counts: Sequence[int]
) -> tuple[tuple[Array, ...], Array]:
    """For each [window, tap]: the nearest element's coordinates, and whether it is that one."""
    taps = [sweep.taps for sweep in sweeps]
    limits.check_tensor("its windows", (len(sweeps), *counts, *taps))
    grid = np.indices((*counts, *taps)).reshape(2, len(sweeps), math.prod(counts), -1)
    places = [
        s.places(n)[grid[0, a], grid[1, a]]
        for a, (s, n) in enumerate(zip(sweeps, counts, strict=True))
    ]
    nearest = tuple(place.clip(0, size - 1) for place, size in zip(places, space, strict=True))
    return nearest, np.asarray(np.equal(places, nearest).all(0))


@translates("Col2Im")
def _col2im(node: OnnxNode, x: Value, image: Value, block: Value, **window: Any) -> Value:
    space = integers("image_shape", image)
    sweeps = stated_sweeps(integers("block_shape", block), **window)
    counts = [_count(size, sweep, 0) for size, sweep in zip(space, sweeps, strict=True)]
    coordinates, inside = _window_coordinates(sweeps, space, counts)
    columns = regrouped(x, 1, 2, -1, inside.shape[1])  # [batch, channel, tap, window]
    updates = regrouped(ops.transpose(columns, (3, 2, 0, 1)), 0, 2, inside.size)
    zeros = ops.broadcast_to(constant(0, x.dtype), (math.prod(space), *sizes_of(columns, (0, 1))))
    rows = np.ravel_multi_index(coordinates, space)[inside]
    total = scatter(zeros, rows, ops.take(updates, np.flatnonzero(inside), 0), "add")
    return regrouped(moved(total, 0, 2), 2, 3, *space)
