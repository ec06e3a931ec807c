"""Scatter: a copy of an array in which some rows are replaced, or combined with others."""

from __future__ import annotations

from typing import Any

import numpy as np

from dataflow.errors import GraphError, choices
from dataflow.graph.node import Node
from dataflow.graph.operator import Operator, as_value
from dataflow.graph.registry import register
from dataflow.graph.types import TokenType
from dataflow.graph.value import Value, as_indices
from dataflow.kernels.builder import Builder, Tensor, supports
from dataflow.ops.rules import Operand

_COMBINATIONS = (None, "add", "multiply", "maximum", "minimum")
_MOST_ROUNDS = 64
"""Native code passes over the array once for each update that its busiest row gets."""


def _infer(x: TokenType, rows: TokenType, updates: TokenType, *, combine: Any) -> TokenType:
    if combine not in _COMBINATIONS:
        raise GraphError(f"cannot combine by {combine!r}; {choices(combine, _COMBINATIONS[1:])}")
    if len(rows.dims) != 1 or rows.dtype.kind not in "iu" or not x.dims:
        raise GraphError(f"expected an array and a vector of integers, got {x} and {rows}")
    if not updates.overlaps(expected := TokenType(rows.dims + x.dims[1:], x.dtype)):
        raise GraphError(f"expected {expected} as updates, got {updates}; give one for each index")
    return x


def _scatter(x: Any, rows: Any, updates: Any, *, combine: str | None) -> Any:
    result = np.array(x)
    if combine is None:
        result[rows] = updates
    else:
        getattr(np, combine).at(result, rows, updates)
    return result


def _lower(
    builder: Builder, x: Tensor, rows: Tensor, updates: Tensor, *, combine: str | None
) -> Tensor:
    assert rows.known is not None
    count = x.shape[0]
    targets, pending = rows.known % count, np.arange(rows.size)
    if combine is None:
        sources = np.arange(count)
        sources[targets] = count + pending
        return builder.take(builder.concatenate([x, updates]), sources)
    while pending.size:
        hit, firsts = np.unique(targets[pending], return_index=True)
        sources, is_hit = np.zeros(count, np.int64), np.zeros(count, bool)
        sources[hit], is_hit[hit] = pending[firsts], True
        combined = builder.map(combine, x, builder.take(updates, sources))
        x = builder.map(
            "select", builder.constant(is_hit)[(..., *[None] * (x.ndim - 1))], combined, x
        )
        pending = np.delete(pending, firsts)
    return x


def _lowerable(node: Node) -> bool:
    """Native code cannot raise, so it takes only constant rows that are in range."""
    x, rows, combine = node.inputs[0], node.inputs[1].known, node.attributes["combine"]
    count = x.type.sizes[0]
    if rows is None or not count or not ((-count <= rows) & (rows < count)).all():
        return False
    rounds = np.bincount(rows % count).max(initial=0)
    return combine is None or (supports(combine, x.dtype) and rounds <= _MOST_ROUNDS)


SCATTER = register(
    Operator(
        "scatter",
        ("x", "rows", "updates"),
        _infer,
        kernel=_scatter,
        lower=_lower,
        lowerable=_lowerable,
    )
)


def scatter(
    x: Operand,
    rows: Operand,
    updates: Operand,
    combine: str | None = None,
    *,
    name: str | None = None,
) -> Value:
    """`x` after `x[rows] = updates`, or after `numpy.add.at` and its kin, named by `combine`."""
    return SCATTER(as_value(x), as_indices(rows), updates, name=name, combine=combine)
