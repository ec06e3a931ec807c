"""Operators that read or write elements at positions that a tensor lists."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.folding import fold
from dataflow.graph.node import Value
from dataflow.graph.operator import constant
from dataflow.graph.symbols import dims_of
from dataflow.graph.types import Array
from dataflow.kernels.ir.sizes import Dim, at_most, product
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.registry import (
    along_axis,
    axis_of,
    cast,
    counted,
    moved,
    number,
    regrouped,
    shape_from,
    size_of,
    translates,
    unsupported,
)
from dataflow.ops.dispatch.indexing import with_block
from dataflow.ops.scatter import scatter
from dataflow.ops.shape import reshaped, spread

_COMBINATIONS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def _flat_positions(sizes: Sequence[Dim], coordinates: Sequence[Value | Array]) -> Value:
    """Looking each coordinate up wraps a negative one, and refuses one that is out of range."""
    total = constant(0, np.int64)
    for axis, (size, coordinate) in enumerate(zip(sizes, coordinates, strict=True)):
        total = total + ops.take(counted(size) * number(product(sizes[axis + 1 :])), coordinate, 0)
    positions = fold(total)
    return total if positions is None else constant(positions)


def _counters(indices: Value, axes: range, rank: int) -> list[Value | Array]:
    return [along_axis(counted(dims_of(indices)[axis]), axis, rank) for axis in axes]


def _element_coordinates(x: Value, indices: Value, axis: int) -> list[Value | Array]:
    if indices.ndim != x.ndim:
        raise GraphError(f"expected indices of rank {x.ndim}, got {indices.type}; export it again")
    coordinates = _counters(indices, range(x.ndim), x.ndim)
    coordinates[axis_of(x, axis)] = indices
    return coordinates


@translates("GatherElements")
def gather_elements(node: OnnxNode, x: Value, indices: Value, *, axis: int) -> Value:
    return gathered(x, _element_coordinates(x, indices, axis))


@translates("GatherND")
def _gather_nd(node: OnnxNode, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    coordinates = _counters(indices, range(batch_dims), indices.ndim - 1)
    coordinates += [indices[..., each] for each in range(size_of(indices, -1))]
    return gathered(x, coordinates)


def gathered(x: Value, coordinates: Sequence[Value | Array]) -> Value:
    """`x[*coordinates]`, as NumPy reads it."""
    depth = len(coordinates)
    positions = _flat_positions(dims_of(x)[:depth], coordinates)
    return ops.take(regrouped(x, 0, depth, -1), positions, 0)


def _scattered(x: Value, depth: int, positions: Value, updates: Value, reduction: str) -> Value:
    """`positions` count through the first `depth` axes of `x` as if those were one."""
    if reduction == "mean":
        wide = np.float64 if x.dtype.kind == "f" else x.dtype.kind + "8"
        total = _scattered(cast(x, wide), depth, positions, cast(updates, wide), "add")
        ones = (spread(constant(1), dims_of(each)) for each in (x, updates))
        counts = cast(_scattered(next(ones), depth, positions, next(ones), "add"), total.dtype)
        return cast(total / counts if x.dtype.kind == "f" else total // counts, x.dtype)
    if reduction not in _COMBINATIONS:
        raise unsupported(f"reduction={reduction!r}")
    sizes = dims_of(x)
    if reduction == "none" and (box := _box(positions.known, x.shape[:depth])):
        extent = [each.stop - each.start for each in box]
        return with_block(x, box, reshaped(updates, [*extent, *sizes[depth:]]))
    rows = regrouped(updates, 0, positions.ndim, -1)
    flat = regrouped(x, 0, depth, -1)
    return reshaped(scatter(flat, positions.reshape(-1), rows, _COMBINATIONS[reduction]), sizes)


def _box(positions: Array | None, shape: Sequence[int | None]) -> list[slice]:
    """The slices that visit just these positions in order, if any do.

    That is how PyTorch exports `x[a:b] = y`, and copying blocks beats a table of positions.
    """
    sizes = [size for size in shape if size is not None]
    if positions is None or not positions.size or not sizes or None in shape:
        return []
    corners = np.unravel_index(positions.ravel()[[0, -1]], sizes)
    box = [slice(int(first), int(last) + 1) for first, last in corners]
    visited = np.arange(math.prod(sizes)).reshape(sizes)[tuple(box)]
    return box if np.array_equal(visited.ravel(), positions.ravel()) else []


def _stated_box(indices: Value, sizes: Sequence[Dim]) -> list[slice]:
    """As `_box`, where sizes vary: each coordinate is then a range along an axis of its own."""
    parts = indices.node.inputs if indices.node.operator.name == "concatenate" else ()
    if len(parts) != indices.shape[-1] or indices.node.attributes["axis"] not in (
        -1,
        indices.ndim - 1,
    ):
        return []
    box, axes = [], []
    for part, size in zip(parts, sizes, strict=False):
        if (found := _as_range(part, size)) is None:
            return []
        box.append(found[0])
        axes += found[1]
    counted_axes = [axis for axis, n in enumerate(dims_of(indices)[:-1], -indices.ndim) if n != 1]
    lengths = [each.stop - each.start for each in box if each.stop - each.start != 1]
    return box if (axes, lengths) == (counted_axes, [dims_of(indices)[a] for a in axes]) else []


def _as_range(part: Value, size: Dim) -> tuple[slice, list[int]] | None:
    """A coordinate's range within `size`, and the axis that it runs along, counted from the end."""
    if part.node.operator.name != "expand_dims" or part.shape[-1] != 1:
        return None
    source = part.node.inputs[0]
    if part.ndim != source.ndim + 1 or dims_of(part)[:-1] != dims_of(source):
        return None
    while source.node.operator.name in ("broadcast_to", "varying_broadcast_to"):
        source = source.node.inputs[0]
    axes = [axis for axis, n in enumerate(dims_of(source), -source.ndim - 1) if n != 1]
    if source.known is None:
        while source.node.operator.name in ("reshape", "expand_dims"):
            source = source.node.inputs[0]
        is_whole = source.node.operator.name == "arange" and dims_of(source) == (size,)
        return (slice(0, size), axes) if is_whole and len(axes) == 1 else None
    places = source.known.ravel().tolist()
    if len(axes) > 1 or not places or places != list(range(places[0], places[0] + len(places))):
        return None
    is_inside = places[0] >= 0 and at_most(places[-1] + 1, size)
    return (slice(places[0], places[-1] + 1), axes) if is_inside else None


@translates("ScatterND")
def _scatter_nd(
    node: OnnxNode, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    depth, table = size_of(indices, -1), fold(indices)
    if table is None and reduction == "none" and (box := _stated_box(indices, dims_of(x))):
        extent = [each.stop - each.start for each in box]
        return with_block(x, box, reshaped(updates, [*extent, *dims_of(x)[depth:]]))
    coordinates = [(indices if table is None else table)[..., each] for each in range(depth)]
    positions = _flat_positions(dims_of(x)[:depth], coordinates)
    return _scattered(x, depth, positions, updates, reduction)


@translates("Scatter", "ScatterElements")
def _scatter_elements(
    node: OnnxNode, x: Value, indices: Value, updates: Value, *, axis: int, reduction: str = "none"
) -> Value:
    positions = _flat_positions(dims_of(x), _element_coordinates(x, indices, axis))
    return _scattered(x, x.ndim, positions, updates, reduction)


@translates("TensorScatter")
def _tensor_scatter(
    node: OnnxNode,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int,
    mode: str,
) -> Value:
    if mode not in ("linear", "circular"):
        raise unsupported(f"mode={mode!r}")
    batch, length = dims_of(cache)[0], dims_of(cache)[axis_of(cache, axis)]
    first = spread(constant(0, np.int64), [batch]) if starts is None else starts
    places = first[:, None] + counted(dims_of(update)[axis])
    wrapped = places % number(length) if mode == "circular" else places
    positions = _flat_positions((batch, length), [counted(batch)[:, None], wrapped])
    written = _scattered(moved(cache, axis, 1), 2, positions, moved(update, axis, 1), "none")
    return moved(written, 1, axis)


@translates("MaxUnpool")
def _max_unpool(
    node: OnnxNode,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    rank, shape = len(kernel_shape), list(dims_of(x))
    for axis, (taps, stride) in enumerate(zip(kernel_shape, strides or [1] * rank, strict=True)):
        shape[axis + 2] = (shape[axis + 2] - 1) * stride + taps - sum(pads[axis::rank])
    wanted = shape if output_shape is None else shape_from("output_shape", output_shape)
    zeros = spread(constant(0, x.dtype), [product(wanted)])
    return reshaped(scatter(zeros, indices.reshape(-1), x.reshape(-1)), wanted)
