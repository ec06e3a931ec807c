"""Pooling, and Col2Im, which adds windows back together."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.node import Value
from dataflow.graph.operator import constant
from dataflow.graph.symbols import dims_of
from dataflow.graph.types import Array
from dataflow.kernels.ir.sizes import is_fixed
from dataflow.onnx import limits
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.registry import (
    along_axis,
    cast,
    integers,
    moved,
    number,
    regrouped,
    size_of,
    sizes_of,
    translates,
    unsupported,
    widened,
)
from dataflow.onnx.translate.windows import Sweep, stated_sweeps, sweeps_over, swept
from dataflow.ops.pooling import POOL, neutral
from dataflow.ops.scatter import scatter
from dataflow.ops.shape import spread


def pooled(x: Value, sweeps: Sequence[Sweep], combine: str, ceil_mode: int = 0) -> Value:
    """The "sum" or the "max" of each window."""
    add = functools.partial(POOL, combine=combine, window=tuple(each.taps for each in sweeps))
    moves = list(map(_overhanging, sweeps)) if ceil_mode else sweeps
    return swept(x, moves, neutral(combine, x.dtype), add)


def _overhanging(sweep: Sweep) -> Sweep:
    """With `ceil_mode` a last window may overhang, unless it would start in the padding."""
    if not is_fixed(sweep.after):  # automatic padding leaves no room for another
        return sweep
    most = max(sweep.span - 1, sweep.after - sweep.stride)
    return attrs.evolve(sweep, after=min(sweep.after + sweep.stride - 1, most))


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
    total = pooled(widened(x), sweeps, "sum", ceil_mode)
    divisor: Any = np.ones((), total.dtype)
    for axis, sweep in enumerate(sweeps, start=2):
        before, after = (sweep.before, sweep.after) if count_include_pad else (0, 0)
        if not ceil_mode and (before, after) == (sweep.before, sweep.after):
            divisor = divisor * sweep.taps
            continue
        places = sweep.places(dims_of(total)[axis])
        if count_include_pad and sweep.dilation > 1 and size_of(x, axis) + after <= places.max():
            # ONNX's own evaluator and onnxruntime give different answers.
            raise unsupported("count_include_pad with a dilated window that overhangs")
        inside = (places >= number(-before)) & (places < number(dims_of(x)[axis] + after))
        divisor = divisor * along_axis(inside.astype(total.dtype).sum(1), axis, x.ndim)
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
    return cast(pooled(abs(widened(x)) ** p, sweeps, "sum", ceil_mode) ** (1 / p), x.dtype)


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
    y = pooled(x, sweeps, "max", ceil_mode)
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
    counts = [sweep.positions(size) for size, sweep in zip(space, sweeps, strict=True)]
    if min(counts) < 1:
        raise GraphError(f"its blocks do not fit an image of {space}; export the model again")
    coordinates, inside = _window_coordinates(sweeps, space, counts)
    columns = regrouped(x, 1, 2, -1, inside.shape[1])  # [batch, channel, tap, window]
    updates = regrouped(ops.transpose(columns, (3, 2, 0, 1)), 0, 2, inside.size)
    zeros = spread(constant(0, x.dtype), (math.prod(space), *dims_of(columns)[:2]))
    rows = np.ravel_multi_index(coordinates, space)[inside]
    total = scatter(zeros, rows, ops.take(updates, np.flatnonzero(inside), 0), "add")
    return regrouped(moved(total, 0, 2), 2, 3, *space)
