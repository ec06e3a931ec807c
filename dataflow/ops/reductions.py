"""Operators that combine the elements along some axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.types import TokenType
from dataflow.graph.value import Value, plain
from dataflow.kernels.builder import Builder, Tensor
from dataflow.kernels.numpy import activations
from dataflow.ops.rules import Axes, Operand, axes_in, axis_in, computes_with, result_dtype


class Reduction(Protocol):
    def __call__(
        self,
        x: Operand,
        axis: Axes | None = None,
        *,
        keepdims: bool = False,
        name: str | None = None,
    ) -> Value: ...


def _reduction(
    kernel: Callable[..., Any],
    fold: Callable[[Builder, Tensor, tuple[int, ...]], Tensor],
    *,
    picks: bool = False,
    one_axis: bool = False,
) -> Reduction:
    """`fold` lowers it: over the given axes of a tensor, which it may keep or drop.

    One that `picks` an element needs there to be some; any other works in its result's dtype.
    """

    def infer(x: TokenType, *, axis: Any, keepdims: bool) -> TokenType:
        rank = len(x.dims)
        axes = (axis_in(rank, axis),) if one_axis and axis is not None else axes_in(rank, axis)
        if picks and 0 in [x.dims[each] for each in axes]:
            raise GraphError(f"expected elements to choose from, got {x}; reduce another axis")
        dims = [1 if i in axes else n for i, n in enumerate(x.dims) if keepdims or i not in axes]
        return TokenType(tuple(dims), result_dtype(kernel, x.dtype))

    def lower(builder: Builder, x: Tensor, *, axis: Any, keepdims: bool) -> Tensor:
        result = infer(TokenType(x.shape, x.dtype), axis=axis, keepdims=keepdims)
        folded = fold(builder, x if picks else builder.cast(x, result.dtype), axes_in(x.ndim, axis))
        return builder.reshape(folded, [size or 0 for size in result.dims])

    operator = register(Operator(kernel.__name__, ("x",), infer, kernel=kernel, lower=lower))

    def function(
        x: Operand, axis: Axes | None = None, *, keepdims: bool = False, name: str | None = None
    ) -> Value:
        return operator(x, name=name, axis=plain(axis), keepdims=bool(keepdims))

    function.__name__ = function.__qualname__ = operator.name
    function.__doc__ = f"`numpy.{operator.name}` of each token, along `axis` or over all of it."
    return function


def _mean(builder: Builder, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    count = math.prod(x.shape[axis] for axis in axes)
    return builder.map("divide", builder.reduce("sum", x, axes), count)


def _as_rows(builder: Builder, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """`x` with `axes` merged into its first."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    count = math.prod(x.shape[axis] for axis in axes)
    return builder.reshape(x.transpose([*axes, *kept]), [count, *(x.shape[axis] for axis in kept)])


def _prod(builder: Builder, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Native code folds no products, so multiply one half by the other until one row is left."""
    rows = _as_rows(builder, x, axes)
    product = builder.constant(1, x.dtype).broadcast_to(rows.shape[1:])
    while count := rows.shape[0]:
        half = count // 2
        if count % 2:
            product = builder.map("multiply", product, rows[-1])
        rows = builder.map("multiply", rows[:half], rows[half : 2 * half])
    return product


def _truth(function: str, builder: Builder, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """`any` is the "max" of bools and `all` their "min", except that there may be none."""
    if x.size:
        return builder.reduce(function, x, axes)
    return builder.constant(function == "min").broadcast_to(_as_rows(builder, x, axes).shape[1:])


def _position(function: str, builder: Builder, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The first place of the "max" or the "min". As in NumPy, NaN counts as both."""
    rows = _as_rows(builder, x, axes).moveaxis(0, -1)
    best = builder.reduce(function, rows, [-1], keepdims=True)
    found = builder.map("logical_or", builder.map("equal", rows, best), builder.map("isnan", rows))
    count = rows.shape[-1]
    places = builder.map("select", found, builder.constant(np.arange(count), np.intp), count)
    return builder.reduce("min", places, [-1])


sum = _reduction(np.sum, lambda builder, x, axes: builder.reduce("sum", x, axes))
prod = _reduction(np.prod, _prod)
mean = _reduction(np.mean, _mean)
max = _reduction(np.max, lambda builder, x, axes: builder.reduce("max", x, axes), picks=True)
min = _reduction(np.min, lambda builder, x, axes: builder.reduce("min", x, axes), picks=True)
any = _reduction(np.any, partial(_truth, "max"))
all = _reduction(np.all, partial(_truth, "min"))
argmax = _reduction(np.argmax, partial(_position, "max"), picks=True, one_axis=True)
argmin = _reduction(np.argmin, partial(_position, "min"), picks=True, one_axis=True)


def _infer_softmax(x: TokenType, *, axis: Any) -> TokenType:
    axes_in(len(x.dims), axis)
    return TokenType(x.shape, result_dtype(np.exp, x.dtype))


def _lower_softmax(builder: Builder, x: Tensor, *, axis: Any) -> Tensor:
    if x.size == 0:
        return x
    axes = axes_in(x.ndim, axis)
    peak = builder.reduce("max", x, axes, keepdims=True)
    weights = builder.map("exp", builder.map("subtract", x, peak))
    return builder.map("divide", weights, builder.reduce("sum", weights, axes, keepdims=True))


SOFTMAX = register(
    Operator(
        "softmax",
        ("x",),
        _infer_softmax,
        kernel=activations.softmax,
        lower=_lower_softmax,
        lowerable=computes_with("exp"),
    )
)


def softmax(x: Operand, axis: Axes | None = -1, *, name: str | None = None) -> Value:
    """`exp(x)`, scaled to sum to 1 along `axis`. Large elements do not overflow."""
    return SOFTMAX(x, name=name, axis=plain(axis))
