"""Sorting. Machine code ranks each element by comparing it with all others, with no branch."""

from __future__ import annotations

from typing import Any

import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.node import Node, Value
from dataflow.graph.types import TokenType
from dataflow.ops.decomposition import decomposed
from dataflow.ops.elementwise import isnan, where
from dataflow.ops.rules import axis_in
from dataflow.ops.shape import swapaxes

LONGEST_SORT = 128
"""The comparisons grow with the square of the length, so a longer axis is left to NumPy."""


def precedes(a: Value, b: Value) -> Value:
    """In NumPy's order, in which NaN comes last."""
    return (a < b) | (isnan(b) & ~isnan(a)) if "f" in (a.dtype.kind, b.dtype.kind) else a < b


def _infer(x: TokenType, *, axis: Any) -> TokenType:
    axis_in(len(x.dims), axis)
    return TokenType(x.dims, np.dtype(np.intp))


def _argsort(x: Value, *, axis: int) -> Value:
    rows = swapaxes(x, axis, -1)
    if rows.shape[-1] is None:
        raise GraphError(f"expected a fixed length to sort, got {x.type}; declare the shape")
    places = np.arange(rows.shape[-1])
    other, own = rows[..., :, None], rows[..., None, :]
    is_ahead = where(places[:, None] < places, ~precedes(own, other), precedes(other, own))
    ranks = is_ahead.sum(-2)
    return swapaxes(where(ranks[..., None] == places, places[:, None], 0).sum(-2), axis, -1)


def _is_small(node: Node) -> bool:
    length = node.inputs[0].shape[node.attributes["axis"]]
    return length is not None and length <= LONGEST_SORT


ARGSORT = decomposed(
    "argsort",
    ("x",),
    _infer,
    kernel=lambda x, axis: np.argsort(x, axis, stable=True),
    decomposition=_argsort,
    is_small=_is_small,
)
"""Equal elements keep their order."""
