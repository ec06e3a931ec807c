"""Operators that make tensors or rearrange their axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.folding import fold
from dataflow.graph.node import Value
from dataflow.graph.operator import constant
from dataflow.graph.symbols import dims_of
from dataflow.graph.types import Array
from dataflow.kernels.ir.sizes import Dim, is_fixed, maximum, product, total
from dataflow.onnx import limits
from dataflow.onnx.model import OnnxNode, numpy_dtype
from dataflow.onnx.translate.elements import sizes_in
from dataflow.onnx.translate.registry import (
    Integers,
    axis_of,
    cast,
    integers,
    known,
    regrouped,
    shape_from,
    size_of,
    sliced,
    stated,
    translates,
)
from dataflow.ops.rules import broadcast
from dataflow.ops.shape import reshaped, spread
from dataflow.ops.varying import arange, as_data, check_size, size_from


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
    return spread(fill, shape_from("shape", shape))


@translates("Range")
def _range(
    node: OnnxNode, start: Value, limit: Value, delta: Value, *, stash_type: int = 1
) -> Value:
    if any(fold(each) is None for each in (start, limit, delta)):
        steps = arange(_count(start, limit, delta), np.int64 if start.dtype.kind == "i" else float)
        if sizes_in(delta) != [1]:
            steps = steps * delta.reshape(())
        return cast(steps if sizes_in(start) == [0] else steps + start.reshape(()), start.dtype)
    first, end, step = (known("range", each).item() for each in (start, limit, delta))
    count = math.ceil((end - first) / step) if start.dtype.kind == "f" else -((first - end) // step)
    limits.check_tensor("its output", [max(count, 0)])
    return constant(first + step * np.arange(count), start.dtype)


def _count(*bounds: Value) -> Dim:
    first, end, step = ((sizes_in(each) or [None])[0] for each in bounds)
    if first is not None and end is not None and isinstance(step, int):
        span = end - first if step > 0 else first - end
        return maximum(span + abs(step) - 1, 0) // abs(step)
    wide = np.int64 if bounds[0].dtype.kind == "i" else np.float64
    start, limit, delta = (cast(each.reshape(()), wide) for each in bounds)
    count = -((start - limit) // delta) if wide is np.int64 else ops.ceil((limit - start) / delta)
    # With a step of 0, or a count that is NaN or too large, `size_from` fails the token.
    natural = ops.where(delta == 0, -1, ops.clip(count, 0, 2**53))
    return size_from(cast(ops.where(natural == natural, natural, -1), np.int64))


@translates("Shape")
def _shape(node: OnnxNode, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    dims = x.shape[start:end]
    return ops.shape(x)[start:end] if None in dims else constant(dims, np.int64)


@translates("Size")
def _size(node: OnnxNode, x: Value) -> Value:
    return ops.size(x)


@translates("Reshape")
def _reshape(node: OnnxNode, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    dims, given = dims_of(x), stated("shape", shape)
    wanted = [dims[axis] if n == 0 and not allowzero else n for axis, n in enumerate(given)]
    others = [size for size in wanted if size is not None]
    if len(others) == len(wanted) - 1 and all(isinstance(n, int) and n > 0 for n in others):
        return reshaped(x, [-1 if size is None else size for size in wanted])  # all that it can be
    actual = _actual_shape(x, shape, allowzero) if None in wanted else shape
    sizes = [size_from(actual[axis]) if n is None else n for axis, n in enumerate(wanted)]
    if -1 in sizes and 0 in sizes:  # beside an empty axis, it is what the other axes leave
        uncopied = product(n for axis, n in enumerate(dims) if given[axis : axis + 1] != [0])
        sizes[sizes.index(-1)] = uncopied // product(n for n in given if n and n != -1)
    return reshaped(x, sizes)


def _actual_shape(x: Value, shape: Value, allowzero: int) -> Value:
    """What each 0 and -1 stands for, in a shape that the data gives."""
    if not allowzero:
        rank = size_of(shape, 0)
        shape = ops.where(shape == 0, as_data((*dims_of(x), *[0] * rank)[:rank]), shape)
    return ops.where(shape == -1, ops.size(x) // ops.maximum(-ops.prod(shape), 1), shape)


@translates("Flatten")
def _flatten(node: OnnxNode, x: Value, *, axis: int) -> Value:
    dims, cut = dims_of(x), axis if axis == x.ndim else axis_of(x, axis)
    return reshaped(x, (product(dims[:cut]), product(dims[cut:])))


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
    wanted = broadcast(dims_of(x), shape_from("shape", shape))
    return x if wanted == dims_of(x) else spread(x, wanted)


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
    whole = dims_of(x)[axis]
    sizes: Sequence[Dim]
    if split is not None:
        sizes = shape_from("split", split) if isinstance(split, Value) else split
    elif num_outputs is None:
        return ops.split(x, count, axis)
    else:
        each = (whole + num_outputs - 1) // num_outputs
        sizes = [each] * (num_outputs - 1) + [whole - each * (num_outputs - 1)]
    fixed = [size for size in sizes if isinstance(size, int)]
    is_misfit = is_fixed(whole, *sizes) and whole != sum(fixed)
    if len(sizes) != count or min(fixed, default=0) < 0 or is_misfit:
        raise GraphError(
            f"it cannot cut axis {axis} of {x.type} into {count} parts of sizes {sizes}; "
            "check the shapes given to the model"
        )
    x = check_size(x, axis, total(sizes), f"axis {axis} of its input", "the sum of its parts")
    if is_fixed(*sizes):
        return ops.split(x, np.cumsum(fixed)[:-1].tolist(), axis)
    parts = (slice(total(sizes[:n]), total(sizes[: n + 1])) for n in range(count))
    return [
        check_size(sliced(x, axis, part), axis, size, f"axis {axis} of a part", "as it is stated")
        for part, size in zip(parts, sizes, strict=True)
    ]


@translates("Tile")
def _tile(node: OnnxNode, x: Value, repeats: Value) -> Value:
    pairs = list(zip(shape_from("repeats", repeats), dims_of(x), strict=True))
    spaced = ops.expand_dims(x, tuple(range(0, 2 * x.ndim, 2)))
    repeated = spread(spaced, [size for pair in pairs for size in pair])
    return reshaped(repeated, [count * size for count, size in pairs])


@translates("DepthToSpace")
def _depth_to_space(node: OnnxNode, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    block = (blocksize, blocksize)
    if mode == "DCR":
        parts = ops.transpose(regrouped(x, 1, 2, *block, -1), (0, 3, 4, 1, 5, 2))
    else:
        parts = ops.transpose(regrouped(x, 1, 2, -1, *block), (0, 1, 4, 2, 5, 3))
    return regrouped(regrouped(parts, 4, 6, -1), 2, 4, -1)


@translates("SpaceToDepth")
def _space_to_depth(node: OnnxNode, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    blocks = regrouped(regrouped(x, 3, 4, -1, blocksize), 2, 3, -1, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return regrouped(ops.transpose(blocks, order), 1, 4, -1)


@translates("EyeLike")
def _eye_like(node: OnnxNode, x: Value, *, k: int, dtype: int | None = None) -> Value:
    rows, columns = dims_of(x)
    ones = arange(columns) == arange(rows)[:, None] + k
    return cast(ones, x.dtype if dtype is None else numpy_dtype(dtype))
