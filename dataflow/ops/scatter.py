"""Scatter: a copy of an array in which some rows are replaced, or combined with others."""

from __future__ import annotations

from typing import Any

import numpy as np

from dataflow.errors import GraphError, choices
from dataflow.graph.array_methods import as_indices
from dataflow.graph.node import Node, Value
from dataflow.graph.operator import Operator, as_value
from dataflow.graph.registry import register
from dataflow.graph.types import Array, TokenType
from dataflow.kernels.ir.builder import Builder, Tensor, supports
from dataflow.ops.elementwise import where, zeros_like
from dataflow.ops.rules import Operand

_COMBINATIONS = (None, "add", "multiply", "maximum", "minimum")
_MOST_ROUNDS = 64
"""With constant rows, native code passes over the array once for each update of the busiest."""


def _infer(x: TokenType, rows: TokenType, updates: TokenType, *, combine: Any) -> TokenType:
    if combine not in _COMBINATIONS:
        raise GraphError(f"cannot combine by {combine!r}; {choices(combine, _COMBINATIONS[1:])}")
    if len(rows.dims) != 1 or rows.dtype.kind not in "iu" or not x.dims:
        raise GraphError(f"expected an array and a vector of integers, got {x} and {rows}")
    expected = TokenType(rows.dims + x.dims[1:], x.dtype).without_sizes()
    if not updates.without_sizes().overlaps(expected):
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
    count, table = x.shape[0], rows.known
    if x.is_fixed and updates.is_fixed and table is not None and _is_table(table, count, combine):
        return _by_table(builder, x, table % count, updates, combine)
    return builder.scatter(x, rows, updates, combine)


def _is_table(rows: Array, count: Any, combine: str | None) -> bool:
    """Whether the rows are constant and in range, and none is hit too often."""
    if not rows.size or not ((-count <= rows) & (rows < count)).all():
        return False
    return combine is None or np.bincount(rows % count).max(initial=0) <= _MOST_ROUNDS


def _where_rows(builder: Builder, chosen: Tensor, new: Tensor, x: Tensor) -> Tensor:
    return builder.map("select", chosen[(..., *[None] * (x.ndim - 1))], new, x)


def _by_table(
    builder: Builder, x: Tensor, targets: Array, updates: Tensor, combine: str | None
) -> Tensor:
    count, pending = int(x.shape[0]), np.arange(targets.size)
    if combine is None:
        sources = np.arange(count)
        sources[targets] = count + pending
        return builder.take(builder.concatenate([x, updates]), sources)
    while pending.size:
        hit, firsts = np.unique(targets[pending], return_index=True)
        sources, is_hit = np.zeros(count, np.int64), np.zeros(count, bool)
        sources[hit], is_hit[hit] = pending[firsts], True
        combined = builder.map(combine, x, builder.take(updates, sources))
        x = _where_rows(builder, builder.constant(is_hit), combined, x)
        pending = np.delete(pending, firsts)
    return x


def _lowerable(node: Node) -> bool:
    return supports(node.attributes["combine"] or "cast", node.inputs[0].dtype)


def _gradient(
    g: Value, y: Value, x: Value, rows: Value, updates: Value, *, combine: str | None
) -> tuple[Value, None, Value]:
    if combine == "add":
        return g, None, g[rows]
    if combine is None:
        numbers = np.arange(rows.type.sizes[0])
        is_last = scatter(np.zeros(x.type.sizes[0], numbers.dtype), rows, numbers)[rows] == numbers
        kept = where(is_last[(..., *[None] * (x.ndim - 1))], g[rows], 0)
        return scatter(g, rows, zeros_like(updates)), None, kept
    if combine == "multiply":
        for_x, for_updates = _other_factors(x, rows, updates)
        return g * for_x, None, g[rows] * for_updates
    stays, enters = (x == y).astype(y.dtype), (updates == y[rows]).astype(y.dtype)
    share = g / scatter(stays, rows, enters, "add")
    return share * stays, None, share[rows] * enters


def _other_factors(x: Value, rows: Value, updates: Value) -> list[Value]:
    """For each factor, the product of the rest. Zeros are set apart, as they cannot divide."""

    def parts(factor: Value) -> list[Value]:
        is_zero = factor == 0
        return [where(is_zero, 1, factor), is_zero.astype(x.dtype), where(is_zero, factor, 0)]

    def rest(totals: list[Value], own: list[Value]) -> Value:
        count, zeros = totals[1] - own[1], totals[2] - own[2]
        return totals[0] / own[0] * where(count == 0, 1, where(count == 1, zeros, 0))

    mine, theirs = parts(x), parts(updates)
    ways = zip(mine, theirs, ("multiply", "add", "add"), strict=True)
    totals = [scatter(held, rows, given, combine) for held, given, combine in ways]
    return [rest(totals, mine), rest([total[rows] for total in totals], theirs)]


SCATTER = register(
    Operator(
        "scatter",
        ("x", "rows", "updates"),
        _infer,
        kernel=_scatter,
        lower=_lower,
        lowerable=_lowerable,
        gradient=_gradient,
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
