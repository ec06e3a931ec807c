"""Running sums, products and extremes. Each takes its terms in order, as NumPy does."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from dataflow.graph.array_methods import plain
from dataflow.graph.node import Value
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.types import TokenType
from dataflow.kernels.ir.builder import Builder, Tensor
from dataflow.ops.elementwise import ones_like, where, zeros_like
from dataflow.ops.indexing import flip
from dataflow.ops.joining import concatenate
from dataflow.ops.rules import Operand, axis_in, computes_with, result_dtype
from dataflow.ops.shape import reshape, swapaxes


def _running(name: str, ufunc: np.ufunc, gradient: Callable[..., Value] | None) -> Operator:
    """`gradient` takes `g`, `y` and `x` with the axis first."""

    def infer(x: TokenType, *, axis: Any) -> TokenType:
        axis_in(len(x.dims), axis)
        return TokenType(x.dims, result_dtype(ufunc.accumulate, x.dtype))

    def lower(builder: Builder, x: Tensor, *, axis: int) -> Tensor:
        def step(held: list[Tensor], given: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            total = [builder.map(ufunc.__name__, *held, *given)]
            return total, total

        rows = builder.cast(x, result_dtype(ufunc.accumulate, x.dtype)).moveaxis(axis, 0)
        start = builder.constant(_neutral(ufunc, rows.dtype), rows.dtype)
        _, (totals,) = builder.scan(step, [start.broadcast_to(rows.shape[1:])], [rows])
        return totals.moveaxis(0, axis)

    def rule(g: Value, y: Value, x: Value, *, axis: int) -> tuple[Value]:
        assert gradient is not None
        return (swapaxes(gradient(*(swapaxes(each, 0, axis) for each in (g, y, x))), 0, axis),)

    operator = Operator(
        name,
        ("x",),
        infer,
        kernel=lambda x, axis: ufunc.accumulate(x, axis),
        lower=lower,
        lowerable=computes_with(ufunc.__name__),
        gradient=gradient and rule,
    )
    RUNNING[ufunc] = register(operator)
    return operator


def _neutral(ufunc: np.ufunc, dtype: np.dtype[Any]) -> float:
    """What leaves every number as it is. Adding 0.0 would not leave -0.0."""
    if ufunc in (np.add, np.multiply):
        return -0.0 if ufunc is np.add else 1
    if dtype.kind == "i":
        return int(np.iinfo(dtype).min if ufunc is np.maximum else np.iinfo(dtype).max)
    lowest, highest = (-np.inf, np.inf) if dtype.kind == "f" else (False, True)
    return lowest if ufunc is np.maximum else highest


def _carried_back(g: Value, factors: Value) -> Value:
    """s[i] = g[i] + factors[i + 1] * s[i + 1], by passes that each double how far it reaches."""
    count, reach = g.type.sizes[0], 1
    links = concatenate([factors[1:], zeros_like(factors[:1])])
    while reach < count:
        g = concatenate([g[:-reach] + links[:-reach] * g[reach:], g[-reach:]])
        links = concatenate([links[:-reach] * links[reach:], links[-reach:]])
        reach *= 2
    return g


def _product_gradient(g: Value, y: Value, x: Value) -> Value:
    """It never divides, so zeros do no harm."""
    return concatenate([ones_like(y[:1]), y[:-1]]) * _carried_back(g, x)


def _extreme_gradient(g: Value, y: Value, x: Value) -> Value:
    """The element that set a record gets it, for as long as the record stands."""
    stands = concatenate([zeros_like(y[:1], bool), y[1:] == y[:-1]])
    return where(stands, 0, _carried_back(g, stands.astype(g.dtype)))


RUNNING: dict[np.ufunc, Operator] = {}
"""By the function that each accumulates."""

CUMSUM = _running("cumsum", np.add, lambda g, y, x: flip(cumsum(flip(g, 0), 0), 0))
CUMPROD = _running("cumprod", np.multiply, _product_gradient)
_running("cummax", np.maximum, _extreme_gradient)
_running("cummin", np.minimum, _extreme_gradient)


def _along(operator: Operator, x: Operand, axis: int | None, name: str | None) -> Value:
    add = functools.partial(operator, name=name)
    return add(reshape(x, -1), axis=0) if axis is None else add(x, axis=plain(axis))


def cumsum(x: Operand, axis: int | None = None, *, name: str | None = None) -> Value:
    """The running sum along an axis of each token, or along the flattened token."""
    return _along(CUMSUM, x, axis, name)


def cumprod(x: Operand, axis: int | None = None, *, name: str | None = None) -> Value:
    """The running product along an axis of each token, or along the flattened token."""
    return _along(CUMPROD, x, axis, name)
