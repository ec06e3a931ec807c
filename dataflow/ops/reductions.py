"""Operators that combine the elements along some axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.array_methods import plain
from dataflow.graph.node import Value
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.types import TokenType, sized_type
from dataflow.kernels.ir.builder import Builder, Tensor
from dataflow.kernels.ir.sizes import is_fixed
from dataflow.kernels.numpy import activations
from dataflow.ops.elementwise import ones_like
from dataflow.ops.joining import concatenate, split
from dataflow.ops.rules import Axes, Operand, axes_in, axis_in, computes_with, result_dtype
from dataflow.ops.shape import broadcast_to, transpose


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
    spread: Callable[[Value, Value, Value, tuple[int, ...]], Value] | None = None,
    *,
    picks: bool = False,
    one_axis: bool = False,
) -> Reduction:
    """`fold` lowers it: over the given axes of a tensor, which it may keep or drop.
    `spread` gives the gradient of `x` from `g`, `y`, `x` and the axes, which `g` and `y` keep.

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
        result = infer(sized_type(x.shape, x.dtype), axis=axis, keepdims=keepdims)
        folded = fold(builder, x if picks else builder.cast(x, result.dtype), axes_in(x.ndim, axis))
        return builder.reshape(folded, result.sizes)

    def gradient(g: Value, y: Value, x: Value, *, axis: Any, keepdims: bool) -> tuple[Value]:
        assert spread is not None
        kept = infer(x.type, axis=axis, keepdims=True).shape
        return (spread(g.reshape(kept), y.reshape(kept), x, axes_in(x.ndim, axis)),)

    rule = spread and gradient
    operator = register(
        Operator(kernel.__name__, ("x",), infer, kernel=kernel, lower=lower, gradient=rule)
    )
    return _adder(operator)


def _adder(operator: Operator) -> Reduction:
    """The public function that adds its nodes."""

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
    if not is_fixed(rows.shape[0]):  # in order, so that a term's place alone decides its rounding

        def step(held: list[Tensor], row: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            return [builder.map("multiply", *held, *row)], []

        return builder.scan(step, [product], [rows])[0][0]
    while count := rows.shape[0]:
        half = count // 2
        if count % 2:
            product = builder.map("multiply", product, rows[-1])
        rows = builder.map("multiply", rows[:half], rows[half : 2 * half])
    return product


def _truth(function: str, builder: Builder, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """`any` is the "max" of bools and `all` their "min", except that there may be none."""
    return builder.reduce(function, x, axes, may_be_empty=True)


def _position(function: str, builder: Builder, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The first place of the "max" or the "min". As in NumPy, NaN counts as both."""
    rows = _as_rows(builder, x, axes).moveaxis(0, -1)
    best = builder.reduce(function, rows, [-1], keepdims=True)
    found = builder.map("logical_or", builder.map("equal", rows, best), builder.map("isnan", rows))
    count = rows.shape[-1]
    places = builder.map("select", found, builder.arange(count), count)
    return builder.reduce("min", places, [-1])


def _spread_sum(g: Value, y: Value, x: Value, axes: tuple[int, ...]) -> Value:
    return broadcast_to(g, x.type.sizes)


def _spread_mean(g: Value, y: Value, x: Value, axes: tuple[int, ...]) -> Value:
    return broadcast_to(g / math.prod(x.type.sizes[axis] for axis in axes), x.type.sizes)


def _spread_extreme(g: Value, y: Value, x: Value, axes: tuple[int, ...]) -> Value:
    """Elements that tie share it evenly."""
    chosen = (x == y).astype(g.dtype)
    return g / chosen.sum(axes, keepdims=True) * chosen


def _spread_prod(g: Value, y: Value, x: Value, axes: tuple[int, ...]) -> Value:
    order = [*axes, *(axis for axis in range(x.ndim) if axis not in axes)]
    moved, count = transpose(x, order), math.prod(x.type.sizes[axis] for axis in axes)
    others = _other_rows(moved.reshape(count, *moved.shape[len(axes) :]))
    return g * transpose(others.reshape(moved.shape), np.argsort(order).tolist())


def _other_rows(rows: Value) -> Value:
    """For each row, the product of all the others. It never divides, so zeros do no harm."""
    count = rows.type.sizes[0]
    if count < 2:
        return ones_like(rows)
    even = concatenate([rows, ones_like(rows[:1])]) if count % 2 else rows
    first, second = split(even, 2)
    beyond = _other_rows(first * second)
    return concatenate([beyond * second, beyond * first])[:count]


sum = _reduction(np.sum, lambda builder, x, axes: builder.reduce("sum", x, axes), _spread_sum)
prod = _reduction(np.prod, _prod, _spread_prod)
mean = _reduction(np.mean, _mean, _spread_mean)
max = _reduction(
    np.max, lambda builder, x, axes: builder.reduce("max", x, axes), _spread_extreme, picks=True
)
min = _reduction(
    np.min, lambda builder, x, axes: builder.reduce("min", x, axes), _spread_extreme, picks=True
)
any = _reduction(np.any, partial(_truth, "max"))
all = _reduction(np.all, partial(_truth, "min"))
argmax = _reduction(np.argmax, partial(_position, "max"), picks=True, one_axis=True)
argmin = _reduction(np.argmin, partial(_position, "min"), picks=True, one_axis=True)


def _infer_softmax(x: TokenType, *, axis: Any) -> TokenType:
    axes_in(len(x.dims), axis)
    return TokenType(x.shape, result_dtype(np.exp, x.dtype))


def _lower_softmax(builder: Builder, x: Tensor, *, axis: Any) -> Tensor:
    x = builder.cast(x, result_dtype(np.exp, x.dtype))
    if x.size == 0:
        return x
    axes = axes_in(x.ndim, axis)
    peak = builder.reduce("max", x, axes, keepdims=True, may_be_empty=True)
    weights = builder.map("exp", builder.map("subtract", x, peak))
    scale = builder.map("divide", 1, builder.reduce("sum", weights, axes, keepdims=True))
    return builder.map("multiply", weights, scale)


SOFTMAX = register(
    Operator(
        "softmax",
        ("x",),
        _infer_softmax,
        kernel=activations.softmax,
        lower=_lower_softmax,
        lowerable=computes_with("exp"),
        gradient=lambda g, y, x, axis: (y * (g - (g * y).sum(axis, keepdims=True)),),
    )
)


def softmax(x: Operand, axis: Axes | None = -1, *, name: str | None = None) -> Value:
    """`exp(x)`, scaled to sum to 1 along `axis`. Large elements do not overflow."""
    return SOFTMAX(x, name=name, axis=plain(axis))
