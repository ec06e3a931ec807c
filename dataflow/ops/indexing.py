"""Operators that pick elements: `x[...]`, `take` and `flip`.

`Value.__getitem__` spells an index as plain data. Each entry is an int, None, `ELLIPSIS`, a slice's
`(start, stop, step)`, or `INDICES` where the node's second input goes. A shape rule sees only
types, so the least and greatest of constant indices come to it as the attribute `extremes`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.array_methods import ELLIPSIS, INDICES, as_indices, extremes_of, plain
from dataflow.graph.node import Value
from dataflow.graph.operator import Operator, as_value
from dataflow.graph.registry import register
from dataflow.graph.types import Shape, TokenType
from dataflow.kernels.ir.builder import Builder, Tensor
from dataflow.kernels.ir.sizes import is_fixed
from dataflow.ops.rules import Axes, Operand, axes_in, axis_in, cut_length, is_integer, resized
from dataflow.ops.shape import reshape
from dataflow.ops.varying import varying

_WHOLE = (None, None, None)


def _check_range(positions: tuple[int, ...], axis: int, size: int | None) -> None:
    for position in positions:
        if isinstance(size, int) and not -size <= position < size:
            expected = f"an index from {-size} to {size - 1}" if size else "no index"
            raise GraphError(
                f"expected {expected} on axis {axis}, which has size {size}, got {position}; "
                "check the index and the axis"
            )


def _check_indices(indices: TokenType) -> None:
    if indices.dtype.kind not in "iu":
        remedy = "ops.where applies a mask" if indices.dtype.kind == "b" else "use ops.astype"
        raise GraphError(f"expected integer indices, got {indices}; {remedy}")


def one_entry_per_axis(index: tuple[Any, ...], rank: int) -> tuple[Any, ...]:
    """Write out the axes that an ellipsis, or the end of the index, leaves whole."""
    used = sum(entry not in (None, ELLIPSIS) for entry in index)
    if used > rank:
        raise GraphError(f"expected at most {rank} indices, got {used}; give one for each axis")
    at = index.index(ELLIPSIS) if ELLIPSIS in index else len(index)
    return (*index[:at], *[_WHOLE] * (rank - used), *index[at + 1 :])


def indices_lead(index: tuple[Any, ...]) -> bool:
    """NumPy puts an index array's axes first when anything parts it from an integer."""
    places = [i for i, entry in enumerate(index) if entry == INDICES or is_integer(entry)]
    return places[-1] - places[0] >= len(places)


def _infer_getitem(
    x: TokenType, *indices: TokenType, index: tuple[Any, ...], extremes: tuple[int, ...]
) -> TokenType:
    if len(indices) != index.count(INDICES):
        raise GraphError(f"the index {index} does not take {len(indices)} arrays; build it again")
    shape: Shape = ()
    axes = enumerate(x.dims)
    for entry in one_entry_per_axis(index, len(x.dims)):
        if entry is None:
            shape += (1,)
            continue
        axis, size = next(axes)
        if isinstance(entry, tuple):
            shape += (cut_length(size, slice(*entry)),)
        elif entry == INDICES:
            _check_indices(indices[0])
            _check_range(extremes, axis, size)
            shape = indices[0].dims + shape if indices_lead(index) else shape + indices[0].dims
        else:
            _check_range((entry,), axis, size)
    return TokenType(shape, x.dtype)


def numpy_key(index: tuple[Any, ...], indices: Any) -> tuple[Any, ...]:
    meanings = {ELLIPSIS: ..., INDICES: indices}
    return tuple(slice(*e) if isinstance(e, tuple) else meanings.get(e, e) for e in index)


def _getitem(x: Any, indices: Any = None, *, index: tuple[Any, ...], **_: Any) -> Any:
    return np.asarray(x)[numpy_key(index, indices)]


def _lower_getitem(
    builder: Builder, x: Tensor, indices: Tensor | None = None, *, index: tuple[Any, ...], **_: Any
) -> Tensor:
    view = builder.index(x, numpy_key(index, slice(None)))
    if indices is None:
        return view
    entries = one_entry_per_axis(index, x.ndim)
    axis = [entry for entry in entries if not is_integer(entry)].index(INDICES)
    if indices_lead(index):
        view, axis = view.moveaxis(axis, 0), 0
    return _lower_take(builder, view, indices, axis=axis)


def _lower_take(builder: Builder, x: Tensor, indices: Tensor, *, axis: int, **_: Any) -> Tensor:
    table, size = indices.known, x.shape[axis]
    is_safe = table is not None and not (
        is_fixed(size) and ((table < -size) | (table >= size)).any()
    )
    return builder.take(x, table if table is not None and is_safe else indices, axis)


def _place(part: Any, indices: Any = None, *, index: tuple[Any, ...], shape: Any) -> Any:
    whole = np.zeros(shape, part.dtype)
    if indices is None:
        whole[numpy_key(index, None)] = part
    else:
        np.add.at(whole, numpy_key(index, indices), part)
    return whole


def _place_gradient(
    g: Value, y: Value, part: Value, *indices: Value, index: Any, shape: Any
) -> Any:
    return GETITEM(g, *indices, index=index, extremes=()), *[None] * len(indices)


PLACE = Operator(
    "place",
    ("part", "*indices"),
    lambda part, *indices, index, shape: TokenType(shape, part.dtype),
    kernel=_place,
    gradient=_place_gradient,
)
"""Zeros, with `part` added where the index picks. Only gradient rules use it."""


def placed_along(part: Value, axis: int, where: Any, shape: Shape) -> Value:
    """The gradient of a slice, or of `take` with some indices, along one axis of `shape`."""
    before = (_WHOLE,) * (axis % len(shape))
    if isinstance(where, slice):
        return PLACE(part, index=(*before, (where.start, where.stop, where.step)), shape=shape)
    return PLACE(part, where, index=(*before, INDICES), shape=shape)


def _getitem_gradient(g: Value, y: Value, x: Value, *indices: Value, index: Any, **_: Any) -> Any:
    return PLACE(g, *indices, index=index, shape=x.shape), *[None] * len(indices)


GETITEM = register(
    Operator(
        "getitem",
        ("x", "*indices"),
        _infer_getitem,
        kernel=_getitem,
        lower=_lower_getitem,
        gradient=_getitem_gradient,
    )
)
VARYING_GETITEM = varying(GETITEM)


def cut(x: Value, index: Sequence[slice]) -> Value:
    """A slice of each of the first axes, whose ends may be sizes that vary."""
    entries = tuple((each.start, each.stop, each.step) for each in index)
    return VARYING_GETITEM.add(x, index=entries, extremes=())


def _infer_take(
    x: TokenType, indices: TokenType, *, axis: Any, extremes: tuple[int, ...]
) -> TokenType:
    axis = axis_in(len(x.dims), axis)
    _check_indices(indices)
    _check_range(extremes, axis, x.dims[axis])
    return TokenType(resized(x.dims, axis, *indices.dims), x.dtype)


def _take(x: Any, indices: Any, *, axis: int, **_: Any) -> Any:
    return np.take(x, indices, axis)


TAKE = register(
    Operator(
        "take",
        ("x", "indices"),
        _infer_take,
        kernel=_take,
        lower=_lower_take,
        gradient=lambda g, y, x, indices, axis, **_: (
            placed_along(g, axis, indices, x.shape),
            None,
        ),
    )
)


def take(
    x: Operand, indices: Operand, axis: int | None = None, *, name: str | None = None
) -> Value:
    """The elements at `indices` along an axis, or of the flattened token."""
    if axis is None:
        x, axis = reshape(x, -1), 0
    indices = as_indices(indices)
    return TAKE(as_value(x), indices, name=name, axis=plain(axis), extremes=extremes_of(indices))


def _infer_flip(x: TokenType, *, axis: Any) -> TokenType:
    axes_in(len(x.dims), axis)
    return x


def _lower_flip(builder: Builder, x: Tensor, *, axis: Any) -> Tensor:
    flipped = axes_in(x.ndim, axis)
    return x[tuple(slice(None, None, -1 if each in flipped else 1) for each in range(x.ndim))]


FLIP = register(
    Operator(
        "flip",
        ("x",),
        _infer_flip,
        kernel=np.flip,
        lower=_lower_flip,
        gradient=lambda g, y, x, axis: (flip(g, axis),),
    )
)


def flip(x: Operand, axis: Axes | None = None, *, name: str | None = None) -> Value:
    """Reverse the elements along the given axes, or along all."""
    return FLIP(x, name=name, axis=plain(axis))
