"""Functions that only move elements: reshaping, joining, splitting, repeating and rolling."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from dataflow.graph.node import Value
from dataflow.graph.symbols import dims_of
from dataflow.ops import elementwise, indexing, joining
from dataflow.ops.dispatch.implementing import (
    NoImplementation,
    array,
    count,
    cut,
    implements,
    length,
    setting,
    sizes,
)
from dataflow.ops.shape import broadcast_to, expand_dims, squeeze, swapaxes, transpose
from dataflow.ops.varying import arange

implements(np.ndim)(lambda a: a.ndim)
implements(np.shape)(lambda a: a.shape)
implements(np.size)(lambda a, axis=None: a.size if axis is None else a.shape[axis])
implements(np.isrealobj)(lambda x: x.dtype.kind != "c")
implements(np.iscomplexobj)(lambda x: x.dtype.kind == "c")
implements(np.reshape)(lambda a, shape: a.reshape(shape))
implements(np.ravel)(lambda a: a.reshape(-1))
implements(np.squeeze)(lambda a, axis=None: squeeze(a, axis))
implements(np.expand_dims)(lambda a, axis: expand_dims(a, axis))
implements(np.transpose)(lambda a, axes=None: transpose(a, axes))
implements(np.swapaxes)(lambda a, axis1, axis2: swapaxes(a, axis1, axis2))
implements(np.matrix_transpose, np.linalg.matrix_transpose)(lambda x: x.mT)
implements(np.flip)(lambda m, axis=None: indexing.flip(m, axis))
implements(np.flipud)(lambda m: indexing.flip(m, 0))
implements(np.fliplr)(lambda m: indexing.flip(m, 1))
implements(np.broadcast_to)(lambda array, shape: broadcast_to(array, shape))


@implements(np.result_type)
def _result_type(*operands: Any) -> np.dtype[Any]:
    return np.result_type(*(x.dtype if isinstance(x, Value) else x for x in operands))


@implements(np.moveaxis)
def moveaxis(a: Value, source: Any, destination: Any) -> Value:
    probe = np.moveaxis(np.empty(range(a.ndim)), source, destination)  # its axis n has size n
    return transpose(a, probe.shape)


@implements(np.broadcast_arrays)
def _broadcast_arrays(*args: Any) -> tuple[Value, ...]:
    values = list(map(array, args))
    common = np.broadcast_shapes(*map(sizes, values))
    return tuple(broadcast_to(x, common) for x in values)


@implements(np.meshgrid)
def _meshgrid(*xi: Any, indexing: str = "xy") -> tuple[Value, ...]:
    vectors = [array(x).ravel() for x in xi]
    places = np.meshgrid(*(np.arange(length(x)) for x in vectors), indexing=indexing)  # type: ignore[call-overload]
    return tuple(x[each] for x, each in zip(vectors, places, strict=True))


def _at_least(rank: int, operand: Any) -> Value:
    x = array(operand)
    return x[(None,) * (rank - x.ndim)] if x.ndim < rank else x


def _at_least_3d(operand: Any) -> Value:
    x = _at_least(2, operand)
    return x[..., None] if x.ndim == 2 else x


def _for_each(function: Callable[[Any], Value]) -> Callable[..., Any]:
    return lambda *arys: function(*arys) if len(arys) == 1 else tuple(map(function, arys))


implements(np.atleast_1d)(_for_each(functools.partial(_at_least, 1)))
implements(np.atleast_2d)(_for_each(functools.partial(_at_least, 2)))
implements(np.atleast_3d)(_for_each(_at_least_3d))


@implements(np.concatenate)
def _concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Value:
    return joining.concatenate([array(x, dtype) for x in arrays], axis)


@implements(np.stack)
def _stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Value:
    return joining.stack([array(x, dtype) for x in arrays], axis)


@implements("assemble")
def _assemble(nested: Any) -> Value:
    if isinstance(nested, np.ndarray):
        nested = nested.tolist()
    return nested if isinstance(nested, Value) else _stack(nested)


@implements(np.hstack)
def _hstack(tup: Any, *, dtype: Any = None) -> Value:
    parts = [_at_least(1, x) for x in tup]
    return _concatenate(parts, min(parts[0].ndim - 1, 1), dtype=dtype)


@implements(np.vstack)
def _vstack(tup: Any, *, dtype: Any = None) -> Value:
    return _concatenate([_at_least(2, x) for x in tup], 0, dtype=dtype)


@implements(np.dstack)
def _dstack(tup: Any) -> Value:
    return _concatenate(map(_at_least_3d, tup), 2)


@implements(np.column_stack)
def _column_stack(tup: Any) -> Value:
    return _concatenate([x if x.ndim > 1 else _at_least(2, x).T for x in map(array, tup)], 1)


@implements(np.append)
def _append(arr: Any, values: Any, axis: int | None = None) -> Value:
    return _concatenate([arr, values], axis)


@implements(np.block)
def _block(arrays: Any) -> Value:
    def depth(nested: Any) -> int:
        return 1 + depth(nested[0]) if isinstance(nested, list) else 0

    def rank(nested: Any) -> int:
        return max(map(rank, nested)) if isinstance(nested, list) else int(np.ndim(nested))

    def joined(nested: Any, levels: int) -> Value:
        if depth(nested) != levels:
            raise ValueError("expected lists that are nested to one depth")
        if not levels:
            return _at_least(max(rank(arrays), depth(arrays)), nested)
        return joining.concatenate([joined(each, levels - 1) for each in nested], -levels)

    return joined(arrays, depth(arrays))


@implements(np.split)
def _split(ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    return list(joining.split(ary, setting("a place to cut", indices_or_sections), axis))


@implements(np.array_split)
def _array_split(ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    cuts = setting("a place to cut", indices_or_sections)
    if np.ndim(cuts) == 0:
        parts = np.array_split(np.empty((length(ary, axis), 0)), cuts)
        cuts = np.cumsum([len(part) for part in parts])[:-1]
    return _split(ary, cuts, axis)


@implements(np.pad)
def _pad(array: Value, pad_width: Any, mode: Any = "constant", constant_values: Any = 0) -> Value:
    pad_width = setting("a width", pad_width)
    if mode == "symmetric":
        return _rearranging(np.pad)(array, pad_width, mode)
    if mode not in joining.PAD_MODES or np.ndim(setting("a filling", constant_values)):
        raise NoImplementation(f"mode={mode!r} with constant_values={constant_values!r}")
    return joining.pad(array, pad_width, mode, constant_values)


@implements(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Value:
    x = array(a)
    if axis is None:
        return _roll(x, shift, 0) if x.ndim == 1 else _roll(x.ravel(), shift, 0).reshape(sizes(x))
    axes = normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    shifts = list(shift) if isinstance(shift, list | tuple) or np.ndim(shift) else [shift]
    for number, each in np.broadcast(np.arange(len(shifts)), axes):
        x = _rolled(x, shifts[number], int(each))
    return x


def _rolled(x: Value, shift: Any, axis: int) -> Value:
    if isinstance(shift, Value) or x.shape[axis] is None:
        sources = (arange(dims_of(x)[axis]) - shift) % np.maximum(count(x, axis), 1)
        return indexing.take(x, sources, axis)
    start = -operator.index(shift) % max(length(x, axis), 1)
    return joining.concatenate([cut(x, axis, slice(start, None)), cut(x, axis, slice(start))], axis)


def _taken(parts: Sequence[Value], positions: Any) -> Value:
    """Elements by their place in all the parts, counted from 1. Place 0 holds a zero."""
    rows = [part.reshape(-1) for part in parts]
    if positions.all():
        positions = positions - 1
    else:
        rows.insert(0, array(np.zeros(1, parts[0].dtype)))
    return indexing.take(joining.concatenate(rows) if rows[1:] else rows[0], positions, 0)


def _numbered(x: Value, first: int = 1) -> Any:
    return np.arange(first, first + np.prod(sizes(x), dtype=int)).reshape(sizes(x))


def _rearranging(function: Callable[..., Any]) -> Callable[..., Value]:
    """NumPy's function itself shows where each element goes, when it is given their numbers."""

    def rearranged(a: Any, *args: Any, **kwargs: Any) -> Value:
        x = array(a)
        setting("a count or a position", [*args, *kwargs.values()])
        return _taken([x], function(_numbered(x), *args, **kwargs))

    return rearranged


for _function in (
    *(np.tile, np.repeat, np.resize, np.delete, np.rot90, np.rollaxis),
    *(np.diag, np.diagflat, np.diagonal, np.linalg.diagonal),
    np.lib.stride_tricks.sliding_window_view,
):
    implements(_function)(_rearranging(_function))


@implements(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Value:
    x = array(arr)
    new, old = array(values, x.dtype), _numbered(x)
    places = np.insert(old, setting("a position", obj), _numbered(new, old.size + 1), axis)
    return _taken([x, new], places)


def _triangle(function: Callable[..., Any]) -> Callable[..., Value]:
    def kept(m: Value, k: int = 0) -> Value:
        mask = function(np.ones(sizes(m)[-2:], bool), k)
        return elementwise.where(mask, m, np.zeros((), m.dtype))

    return kept


implements(np.tril)(_triangle(np.tril))
implements(np.triu)(_triangle(np.triu))


implements(np.unstack)(lambda x, *, axis=0: tuple(moveaxis(x, axis, 0)))
implements(np.hsplit)(lambda ary, sections: _split(ary, sections, min(ary.ndim - 1, 1)))
implements(np.vsplit)(lambda ary, sections: _split(ary, sections, 0))
