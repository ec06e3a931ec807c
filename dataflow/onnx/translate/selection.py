"""Operators whose result is chosen by the data. Those that ask for it are deferred to NumPy."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.folding import fold
from dataflow.graph.node import Value
from dataflow.graph.operator import constant
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.registry import axis_of, integer, known, translates
from dataflow.ops.varying import NONZERO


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
    count, chosen = integer("K", k), axis_of(x, axis)
    rows = np.moveaxis(known("input", x), chosen, -1)
    if not 0 <= count <= rows.shape[-1]:
        raise GraphError(f"expected K from 0 to {rows.shape[-1]}, got {count}; check the input")
    if largest:
        order = rows.shape[-1] - 1 - np.argsort(rows[..., ::-1], kind="stable")[..., ::-1]
    else:
        order = np.argsort(rows, kind="stable")
    places = order[..., :count].astype(np.int64)
    found = np.take_along_axis(rows, places, -1), places
    return [constant(np.moveaxis(each, -1, chosen)) for each in found]


@translates("Unique")
def _unique(node: OnnxNode, x: Value, *, sorted: int, axis: int | None = None) -> Sequence[Value]:
    items, firsts, inverse, counts = np.unique(known("input", x), True, True, True, axis)
    order = np.arange(len(firsts)) if sorted else np.argsort(firsts)
    numbers = firsts[order], np.argsort(order)[inverse.ravel()], counts[order]
    return constant(items.take(order, axis or 0)), *(constant(each, np.int64) for each in numbers)
