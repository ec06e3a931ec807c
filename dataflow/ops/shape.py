"""Operators that read a token's shape, or rearrange its axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.array_methods import plain
from dataflow.graph.gradient import unchanged
from dataflow.graph.node import Value
from dataflow.graph.operator import Operator, as_value
from dataflow.graph.registry import register
from dataflow.graph.symbols import dims_of
from dataflow.graph.types import TokenType, sized_type
from dataflow.kernels.ir.builder import Builder, Tensor
from dataflow.kernels.ir.sizes import Dim, is_fixed, product
from dataflow.ops.rules import (
    Axes,
    Operand,
    axes_in,
    axis_in,
    integers,
    is_integer,
    sizes_agree,
    sizes_in,
)
from dataflow.ops.varying import check_size, varying

_INT64 = np.dtype(np.int64)

SHAPE = register(
    Operator(
        "shape",
        ("x",),
        lambda x: TokenType((len(x.dims),), _INT64),
        kernel=lambda x: np.array(np.shape(x), _INT64),
        know=lambda x: np.array(x.shape, _INT64) if x.is_fixed else None,
        lower=lambda builder, x: builder.sizes(x.shape),
    )
)
SIZE = register(
    Operator(
        "size",
        ("x",),
        lambda x: TokenType((), _INT64),
        kernel=lambda x: np.array(np.size(x), _INT64),
        know=lambda x: np.array(x.size, _INT64) if x.is_fixed else None,
        lower=lambda builder, x: builder.sizes(x.size),
    )
)
ALONG = register(
    Operator(
        "along",
        ("value", "*others"),
        lambda x, *_: x,
        kernel=lambda x, *_: x,
        lower=lambda builder, x, *_: x,
        gradient=unchanged,
    )
)


def shape(x: Operand, *, name: str | None = None) -> Value:
    """The shape of each token, as int64."""
    return SHAPE(x, name=name)


def size(x: Operand, *, name: str | None = None) -> Value:
    """The number of elements in each token, as int64."""
    return SIZE(x, name=name)


def along(value: Operand, *others: Value, name: str | None = None) -> Value:
    """The token of `value`, once for each token of the others."""
    return ALONG(as_value(value), *others, name=name)


def _reshaping(name: str, infer: Callable[..., TokenType], kernel: Callable[..., Any]) -> Operator:
    """An operator that leaves the elements in their order."""

    def lower(builder: Builder, x: Tensor, **attributes: Any) -> Tensor:
        result = infer(sized_type(x.shape, x.dtype), **attributes)
        if kernel is np.squeeze and attributes["axis"] is not None:  # even if there are no elements
            dropped = axes_in(x.ndim, attributes["axis"])
            x = builder.conform(x, [1 if a in dropped else n for a, n in enumerate(x.shape)])
        return builder.reshape(x, result.sizes)

    def gradient(g: Value, y: Value, x: Value, **_: Any) -> tuple[Value]:
        return (g.reshape(x.shape),)

    return register(Operator(name, ("x",), infer, kernel=kernel, lower=lower, gradient=gradient))


def _infer_reshape(x: TokenType, *, shape: Any) -> TokenType:
    wanted = sizes_in("the shape", shape, least=-1)
    if wanted.count(-1) > 1:
        raise GraphError(f"expected at most one -1, got shape {wanted}; state the other sizes")
    stated = product(n for n in wanted if n != -1)
    if is_fixed(stated):
        _check_count(x, wanted, int(stated))
    if -1 not in wanted:
        return TokenType(wanted, x.dtype)
    rest = None if None in x.dims and 0 not in x.dims else product(x.sizes) // stated
    return sized_type([rest if n == -1 else n for n in wanted], x.dtype)


def _check_count(x: TokenType, wanted: tuple[Any, ...], stated: int) -> None:
    have = math.prod(n for n in x.dims if isinstance(n, int))
    varies = not all(map(is_integer, x.dims)) and have > 0
    if -1 in wanted:
        fits = stated > 0 and (varies or have % stated == 0)
    else:
        fits = stated % have == 0 if varies else stated == have
    if not fits:
        count = f"a multiple of {have}" if varies else have
        raise GraphError(
            f"expected a shape with {count} elements for {x}, got {wanted}; "
            "correct the sizes, or write -1 for one of them"
        )


def _infer_whole_shape(x: TokenType, *, shape: Any) -> TokenType:
    """A size that turns out to be -1 does not stand for the rest."""
    return _infer_reshape(x, shape=sizes_in("the shape", shape, least=0))


RESHAPE = _reshaping("reshape", _infer_reshape, lambda x, shape: np.reshape(x, shape))
VARYING_RESHAPE = varying(RESHAPE, infer=_infer_whole_shape)


def reshape(x: Operand, shape: int | Sequence[int], *, name: str | None = None) -> Value:
    """The same elements in another shape. One size may be -1, for whatever is left."""
    return RESHAPE(x, name=name, shape=plain(shape))


def reshaped(x: Value, shape: Sequence[Dim]) -> Value:
    """As `reshape`, for sizes that may vary."""
    whole, wanted = product(dims_of(x)), tuple(shape)
    if is_fixed(*wanted):
        return RESHAPE(x, shape=wanted)
    if -1 in wanted:
        rest = whole // product(n for n in wanted if n != -1)
        wanted = tuple(rest if n == -1 else n for n in wanted)
    if wanted == dims_of(x):
        return x
    fixed = [n for n in wanted if is_fixed(n)]
    if len(fixed) == len(wanted) - 1 and all(fixed):
        y = RESHAPE(x, shape=tuple(n if is_fixed(n) else -1 for n in wanted))
        (axis,) = (axis for axis, n in enumerate(wanted) if not is_fixed(n))
        return check_size(y, axis, wanted[axis], f"axis {axis} of its result", "as it is stated")
    return VARYING_RESHAPE.add(x, shape=wanted)


def _infer_squeeze(x: TokenType, *, axis: Any) -> TokenType:
    if axis is None and not all(map(is_integer, x.dims)):
        raise GraphError(
            f"expected fixed sizes to tell which axes have size 1, got {x}; name them with axis="
        )
    ones = [i for i, n in enumerate(x.dims) if n == 1 or not is_integer(n)]
    dropped = ones if axis is None else axes_in(len(x.dims), axis)
    if not set(dropped) <= set(ones):
        raise GraphError(f"expected size 1 on axis {axis}, got {x}; pick an element with an index")
    return TokenType(tuple(n for i, n in enumerate(x.dims) if i not in dropped), x.dtype)


def _infer_expand_dims(x: TokenType, *, axis: Any) -> TokenType:
    rank = len(x.dims) + len(integers("axis", axis))
    added, kept = axes_in(rank, axis), iter(x.dims)
    return TokenType(tuple(1 if i in added else next(kept) for i in range(rank)), x.dtype)


SQUEEZE = _reshaping("squeeze", _infer_squeeze, np.squeeze)
EXPAND_DIMS = _reshaping("expand_dims", _infer_expand_dims, np.expand_dims)


def squeeze(x: Operand, axis: Axes | None = None, *, name: str | None = None) -> Value:
    """Remove the given axes of size 1, or all of them."""
    return SQUEEZE(x, name=name, axis=plain(axis))


def expand_dims(x: Operand, axis: Axes, *, name: str | None = None) -> Value:
    """Insert axes of size 1, at these places in the result."""
    return EXPAND_DIMS(x, name=name, axis=plain(axis))


def _order(rank: int, axes: Any) -> tuple[int, ...]:
    order = axes_in(rank, axes)
    if len(order) != rank:
        raise GraphError(f"expected an order for all {rank} axes, got {axes}; name each one once")
    return order[::-1] if axes is None else order


def _swapped(rank: int, axis1: Any, axis2: Any) -> tuple[int, ...]:
    first, second = axis_in(rank, axis1), axis_in(rank, axis2)
    return tuple({first: second, second: first}.get(axis, axis) for axis in range(rank))


def _permuted(x: TokenType, order: tuple[int, ...]) -> TokenType:
    return TokenType(tuple(x.dims[axis] for axis in order), x.dtype)


TRANSPOSE = register(
    Operator(
        "transpose",
        ("x",),
        lambda x, axes: _permuted(x, _order(len(x.dims), axes)),
        kernel=np.transpose,
        lower=lambda builder, x, axes: x.transpose(_order(x.ndim, axes)),
        gradient=lambda g, y, x, axes: (transpose(g, np.argsort(_order(x.ndim, axes)).tolist()),),
    )
)
SWAPAXES = register(
    Operator(
        "swapaxes",
        ("x",),
        lambda x, axis1, axis2: _permuted(x, _swapped(len(x.dims), axis1, axis2)),
        kernel=np.swapaxes,
        lower=lambda builder, x, axis1, axis2: x.transpose(_swapped(x.ndim, axis1, axis2)),
        gradient=lambda g, y, x, axis1, axis2: (swapaxes(g, axis1, axis2),),
    )
)


def transpose(x: Operand, axes: Sequence[int] | None = None, *, name: str | None = None) -> Value:
    """Put the axes in the given order, or reverse them."""
    return TRANSPOSE(x, name=name, axes=plain(axes))


def swapaxes(x: Operand, axis1: int, axis2: int, *, name: str | None = None) -> Value:
    """Exchange two axes."""
    return SWAPAXES(x, name=name, axis1=plain(axis1), axis2=plain(axis2))


def _infer_broadcast_to(x: TokenType, *, shape: Any) -> TokenType:
    wanted = sizes_in("the shape", shape, least=0)
    pairs = zip(reversed(x.dims), reversed(wanted), strict=False)
    if len(x.dims) > len(wanted) or any(a != 1 and not sizes_agree(a, b) for a, b in pairs):
        raise GraphError(
            f"expected an array that broadcasts to {wanted}, got {x}; "
            "from the last axis back, make its sizes the same or 1"
        )
    return TokenType(wanted, x.dtype)


def _lower_broadcast_to(builder: Builder, x: Tensor, *, shape: Any) -> Tensor:
    wanted = sizes_in("the shape", shape)
    for size in wanted:
        builder.expect(0, size, "expected sizes from 0 up, got shape {}", wanted)
    return builder.broadcast(x, wanted)


BROADCAST_TO = register(
    Operator(
        "broadcast_to",
        ("x",),
        _infer_broadcast_to,
        kernel=np.broadcast_to,
        lower=_lower_broadcast_to,
        gradient=unchanged,
    )
)
VARYING_BROADCAST_TO = varying(BROADCAST_TO)


def broadcast_to(x: Operand, shape: int | Sequence[int], *, name: str | None = None) -> Value:
    """Repeat each token along new leading axes, and along its axes of size 1."""
    return BROADCAST_TO(x, name=name, shape=plain(shape))


def spread(x: Operand, shape: Sequence[Dim]) -> Value:
    """As `broadcast_to`, for sizes that may vary."""
    return VARYING_BROADCAST_TO.add(x, shape=tuple(shape))
