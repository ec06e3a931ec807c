"""Operators whose result is chosen by the data. Those that ask for it are deferred to NumPy."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.folding import fold
from dataflow.graph.node import Value
from dataflow.graph.operator import constant
from dataflow.graph.symbols import dims_of
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.registry import (
    axis_of,
    cast,
    known,
    number,
    shape_from,
    sliced,
    translates,
)
from dataflow.onnx.translate.scatter import gather_elements
from dataflow.ops.sorting import ARGSORT
from dataflow.ops.varying import NONZERO, check_size


@translates("NonZero")
def _non_zero(node: OnnxNode, x: Value) -> Value:
    array = fold(x)
    return NONZERO(x) if array is None else constant(np.argwhere(array).T, np.int64)


@translates("Compress")
def _compress(node: OnnxNode, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    return ops.take(x, _non_zero(node, condition.reshape(-1))[0], axis)


@translates("TopK")
def _top_k(
    node: OnnxNode, x: Value, k: Value | int, *, axis: int, largest: int = 1, sorted: int = 1
) -> Sequence[Value]:
    """Always sorted. Of equal elements, the earlier comes first."""
    (count,), axis = shape_from("K", k) if isinstance(k, Value) else [k], axis_of(x, axis)
    size = dims_of(x)[axis]
    if isinstance(count, int) and (count < 0 or (isinstance(size, int) and count > size)):
        raise GraphError(f"expected K from 0 to {x.shape[axis]}, got {count}; check the input")
    if largest:
        order = number(size - 1) - ops.flip(ARGSORT(ops.flip(x, axis), axis=axis), axis)
    else:
        order = ARGSORT(x, axis=axis)
    first = sliced(cast(order, np.int64), axis, slice(count))
    places = check_size(first, axis, count, f"axis {axis} of its result", "which is K")
    return gather_elements(node, x, places, axis=axis), places


@translates("Unique")
def _unique(node: OnnxNode, x: Value, *, sorted: int, axis: int | None = None) -> Sequence[Value]:
    items, firsts, inverse, counts = np.unique(known("input", x), True, True, True, axis)
    order = np.arange(len(firsts)) if sorted else np.argsort(firsts)
    numbers = firsts[order], np.argsort(order)[inverse.ravel()], counts[order]
    return constant(items.take(order, axis or 0)), *(constant(each, np.int64) for each in numbers)
