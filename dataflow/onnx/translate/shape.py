"""Operators that make tensors or rearrange their axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.operator import constant
from dataflow.graph.types import Array
from dataflow.graph.value import Value
from dataflow.onnx import limits
from dataflow.onnx.model import OnnxNode, numpy_dtype
from dataflow.onnx.translate.registry import (
    Integers,
    axis_of,
    integers,
    known,
    regrouped,
    settled,
    shape_from,
    size_of,
    sizes_of,
    translates,
)
from dataflow.ops.rules import broadcast


@translates("Constant")
def _constant(
    node: OnnxNode,
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Value:
    forms: list[tuple[Any, Any]] = [
        (value, None),
        (value_float, np.float32),
        (value_floats, np.float32),
        (value_int, np.int64),
        (value_ints, np.int64),
    ]
    ((data, dtype),) = [form for form in forms if form[0] is not None]
    return constant(data, dtype)


@translates("ConstantOfShape")
def _constant_of_shape(node: OnnxNode, shape: Value, *, value: Array | None = None) -> Value:
    fill = constant(np.float32(0) if value is None else value.reshape(()))
    wanted = shape_from("shape", shape)
    return ops.broadcast_to(fill, settled(wanted, wanted))


@translates("Range")
def _range(
    node: OnnxNode, start: Value, limit: Value, delta: Value, *, stash_type: int = 1
) -> Value:
    first, end, step = (known("range", each).item() for each in (start, limit, delta))
    count = math.ceil((end - first) / step) if start.dtype.kind == "f" else -((first - end) // step)
    limits.check_tensor("its output", [max(count, 0)])
    return constant(first + step * np.arange(count), start.dtype)


@translates("Shape")
def _shape(node: OnnxNode, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    dims = x.shape[start:end]
    return ops.shape(x)[start:end] if None in dims else constant(dims, np.int64)


@translates("Size")
def _size(node: OnnxNode, x: Value) -> Value:
    return ops.size(x)


@translates("Reshape")
def _reshape(node: OnnxNode, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    wanted = shape_from("shape", shape)
    copied = [axis for axis, size in enumerate(wanted) if size == 0 and not allowzero]
    others = [size for axis, size in enumerate(x.shape) if axis not in copied]
    if -1 in wanted and None not in [*others, *wanted]:
        # Settling the -1 here leaves it free to stand for a copied axis that varies.
        stated = math.prod(size for size in wanted if size and size > 0)
        wanted[wanted.index(-1)] = math.prod(size or 0 for size in others) // stated
    for axis in copied:
        wanted[axis] = x.shape[axis]
    if wanted.count(None) == 1 and -1 not in wanted and 0 not in wanted:
        wanted[wanted.index(None)] = -1
    return ops.reshape(x, settled(wanted, (None if size == -1 else size for size in wanted)))


@translates("Flatten")
def _flatten(node: OnnxNode, x: Value, *, axis: int) -> Value:
    cut = axis if axis == x.ndim else axis_of(x, axis)
    outer, inner = range(cut), range(cut, x.ndim)
    if None in x.shape[cut:]:
        return ops.reshape(x, (math.prod(sizes_of(x, outer)), -1))
    rows = -1 if None in x.shape else math.prod(sizes_of(x, outer))
    return ops.reshape(x, (rows, math.prod(sizes_of(x, inner))))


@translates("Transpose")
def _transpose(node: OnnxNode, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return ops.transpose(x, perm)


@translates("Squeeze")
def _squeeze(node: OnnxNode, x: Value, axes: Integers | None = None) -> Value:
    chosen = [] if axes is None else integers("axes", axes)
    return ops.squeeze(x, tuple(chosen or (a for a in range(x.ndim) if size_of(x, a) == 1)))


@translates("Unsqueeze")
def _unsqueeze(node: OnnxNode, x: Value, axes: Integers) -> Value:
    return ops.expand_dims(x, tuple(integers("axes", axes)))


@translates("Expand")
def _expand(node: OnnxNode, x: Value, shape: Value) -> Value:
    given = shape_from("shape", shape)
    wanted = tuple(settled(given, broadcast(x.shape, tuple(given))))
    if x.type.is_fixed:
        return ops.broadcast_to(x, np.broadcast_shapes(x.type.sizes, wanted))
    # `broadcast_to` needs every size, but `where` broadcasts those that vary.
    return ops.where(ops.broadcast_to(constant(True), wanted), x, x)


@translates("Concat")
def _concat(node: OnnxNode, *parts: Value, axis: int) -> Value:
    return ops.concatenate(parts, axis)


@translates("Split")
def _split(
    node: OnnxNode,
    x: Value,
    split: Integers | None = None,
    *,
    axis: int,
    num_outputs: int | None = None,
) -> Sequence[Value]:
    axis, count = axis_of(x, axis), len(node.outputs)
    if split is not None:
        sizes = integers("split", split)
    elif num_outputs is None:
        return ops.split(x, count, axis)
    else:
        each = -(-size_of(x, axis) // num_outputs)
        sizes = [each] * (num_outputs - 1) + [size_of(x, axis) - each * (num_outputs - 1)]
    if len(sizes) != count or min(sizes) < 0 or x.shape[axis] not in (None, sum(sizes)):
        raise GraphError(
            f"it cannot cut axis {axis} of {x.type} into {count} parts of sizes {sizes}; "
            "check the shapes given to the model"
        )
    return ops.split(x, np.cumsum(sizes)[:-1].tolist(), axis)


@translates("Tile")
def _tile(node: OnnxNode, x: Value, repeats: Value) -> Value:
    pairs = list(zip(integers("repeats", repeats), sizes_of(x), strict=True))
    spaced = ops.expand_dims(x, tuple(range(0, 2 * x.ndim, 2)))
    spread = ops.broadcast_to(spaced, [size for pair in pairs for size in pair])
    return ops.reshape(spread, [count * size for count, size in pairs])


@translates("DepthToSpace")
def _depth_to_space(node: OnnxNode, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    block = (blocksize, blocksize)
    if mode == "DCR":
        spread = ops.transpose(regrouped(x, 1, 2, *block, -1), (0, 3, 4, 1, 5, 2))
    else:
        spread = ops.transpose(regrouped(x, 1, 2, -1, *block), (0, 1, 4, 2, 5, 3))
    return regrouped(regrouped(spread, 4, 6, -1), 2, 4, -1)


@translates("SpaceToDepth")
def _space_to_depth(node: OnnxNode, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    blocks = regrouped(regrouped(x, 3, 4, -1, blocksize), 2, 3, -1, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return regrouped(ops.transpose(blocks, order), 1, 4, -1)


@translates("EyeLike")
def _eye_like(node: OnnxNode, x: Value, *, k: int, dtype: int | None = None) -> Value:
    rows, columns = sizes_of(x)
    return constant(np.eye(rows, columns, k, x.dtype if dtype is None else numpy_dtype(dtype)))
