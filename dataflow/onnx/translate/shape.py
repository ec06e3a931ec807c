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
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.registry import (
    Integers,
    axis_of,
    integers,
    known,
    size_of,
    translates,
)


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
    return ops.broadcast_to(fill, integers("shape", shape))


@translates("Range")
def _range(node: OnnxNode, start: Value, limit: Value, delta: Value) -> Value:
    first, end, step = (known("range", each).item() for each in (start, limit, delta))
    count = math.ceil((end - first) / step) if start.dtype.kind == "f" else -((first - end) // step)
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
    wanted = integers("shape", shape)
    copied = [axis for axis, size in enumerate(wanted) if size == 0 and not allowzero]
    others = [size for axis, size in enumerate(x.shape) if axis not in copied]
    if -1 in wanted and None not in others:
        # Settling the -1 here leaves it free to stand for a copied axis that varies.
        stated = math.prod(size for size in wanted if size > 0)
        wanted[wanted.index(-1)] = math.prod(size or 0 for size in others) // stated
    for axis in copied:
        wanted[axis] = -1 if x.shape[axis] is None and -1 not in wanted else size_of(x, axis)
    return ops.reshape(x, wanted)


@translates("Flatten")
def _flatten(node: OnnxNode, x: Value, *, axis: int) -> Value:
    cut = axis if axis == x.ndim else axis_of(x, axis)
    outer, inner = range(cut), range(cut, x.ndim)
    if None in x.shape[cut:]:
        return ops.reshape(x, (math.prod(size_of(x, each) for each in outer), -1))
    columns = math.prod(size_of(x, each) for each in inner)
    rows = -1 if None in x.shape else math.prod(size_of(x, each) for each in outer)
    return ops.reshape(x, (rows, columns))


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
    wanted = tuple(integers("shape", shape))
    if x.type.is_fixed:
        own = tuple(size_of(x, axis) for axis in range(x.ndim))
        return ops.broadcast_to(x, np.broadcast_shapes(own, wanted))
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
