"""Ufuncs and their methods, and the other functions that work on each element alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from dataflow.graph.array_methods import plain, plain_dtype
from dataflow.graph.node import Value
from dataflow.graph.registry import OPERATORS
from dataflow.ops import elementwise, linear, reductions, ufuncs  # noqa: F401  (it has `matmul`)
from dataflow.ops.cumulative import RUNNING
from dataflow.ops.dispatch.implementing import (
    NoImplementation,
    array,
    floats,
    implements,
    promotable,
    setting,
)
from dataflow.ops.shape import along, broadcast_to

_REDUCTIONS: dict[np.ufunc, reductions.Reduction] = {
    np.add: reductions.sum,
    np.multiply: reductions.prod,
    np.maximum: reductions.max,
    np.minimum: reductions.min,
    np.logical_and: reductions.all,
    np.logical_or: reductions.any,
}


def _implement_ufunc(ufunc: np.ufunc) -> None:
    operator = OPERATORS[ufunc.__name__]

    @implements(ufunc)
    def call(*operands: Any, dtype: Any = None) -> Value:
        if dtype is None:
            return operator(*operands)
        chosen = (*[None] * ufunc.nin, np.dtype(dtype))
        values = list(map(array, operands))
        given = (*(value.dtype for value in values), None)
        *loop, _ = ufunc.resolve_dtypes(given, signature=chosen, casting="unsafe")
        return operator(*map(array, values, loop))

    if ufunc.nin == 2 and ufunc.signature is None:

        @implements(ufunc.outer)
        def outer(a: Any, b: Any) -> Value:
            second = array(b)
            return operator(array(a)[(..., *[None] * second.ndim)], second)


def _implement_reduce(ufunc: np.ufunc) -> None:
    @implements(ufunc.reduce)
    def reduce(a: Any, axis: Any = 0, dtype: Any = None, *, keepdims: bool = False) -> Value:
        return array(_REDUCTIONS[ufunc](array(a, dtype), axis, keepdims=keepdims), dtype)


def _implement_accumulate(ufunc: np.ufunc) -> None:
    @implements(ufunc.accumulate)
    def accumulate(a: Any, axis: Any = 0, dtype: Any = None) -> Value:
        return array(RUNNING[ufunc](array(a, dtype), axis=plain(axis)), dtype)


for _name in OPERATORS:
    if isinstance(_ufunc := vars(np).get(_name), np.ufunc):
        _implement_ufunc(_ufunc)
for _ufunc in _REDUCTIONS:
    _implement_reduce(_ufunc)
for _ufunc in RUNNING:
    _implement_accumulate(_ufunc)


@implements(np.divmod)
def _divmod(x1: Any, x2: Any) -> tuple[Value, Value]:
    return elementwise.floor_divide(x1, x2), elementwise.remainder(x1, x2)


@implements(np.modf)
def _modf(x: Value) -> tuple[Value, Value]:
    whole = elementwise.trunc(floats(x))
    return array(np.copysign(elementwise.where(np.isinf(x), 0, x - whole), x)), whole


@implements(np.float_power)
def _float_power(x1: Any, x2: Any) -> Value:
    return array(x1) ** array(x2, np.result_type(array(x2).dtype, np.float64))


@implements(np.where)
def _where(condition: Any, *choices: Any) -> Value:
    if len(choices) != 2:
        raise NoImplementation("a result whose size depends on the data")
    operands = list(map(promotable, choices))
    if any(isinstance(x, Value) and not x.type.is_array for x in operands):
        return elementwise.where(array(condition), *operands)
    dtype = np.result_type(*(x.dtype if isinstance(x, Value) else x for x in operands))
    typed = (x if isinstance(x, Value) else np.array(x, dtype) for x in operands)
    return elementwise.where(array(condition), *typed)


@implements(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Value:
    *choices, result = operands = [promotable(each) for each in (*choicelist, default)]
    dtype = np.result_type(*(x.dtype if isinstance(x, Value) else x for x in operands))
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = _where(condition, choice, array(result, dtype))
    return array(result)


@implements(np.clip)
def _clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Value:
    x, bounds = array(a), [min if a_min is None else a_min, max if a_max is None else a_max]
    if x.dtype.kind in "iu":  # as in NumPy, a bound that no element can pass is dropped
        limits = np.iinfo(x.dtype)
        bounds = [
            None if type(bound) is int and sign * bound >= sign * limit else bound
            for bound, limit, sign in zip(bounds, (limits.min, limits.max), (-1, 1), strict=True)
        ]
    return elementwise.clip(x, *(None if bound is None else promotable(bound) for bound in bounds))


@implements(np.round, np.around)
def _round(a: Value, decimals: int = 0) -> Value:
    if a.dtype.kind in "iu" and decimals >= 0:
        return a
    if decimals == 0:
        return elementwise.rint(a)
    scale = 10.0 ** abs(decimals)
    rounded = np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale
    return array(rounded, a.dtype)


@implements(np.nan_to_num)
def _nan_to_num(
    x: Value, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None
) -> Value:
    if not copy or x.dtype.kind == "c":
        raise NoImplementation("copy=False, or a complex number,")
    if x.dtype.kind != "f":
        return x
    limits = np.finfo(x.dtype)
    high, low = limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
    for chosen, number in (np.isnan(x), nan), (x == np.inf, high), (x == -np.inf, low):
        x = elementwise.where(chosen, array(number, x.dtype), x)
    return x


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Value:
    b = b if type(b) in (int, float) else floats(b)
    a = promotable(a)
    close: Value = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@implements(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Value:
    return _isclose(a, b, rtol, atol, equal_nan).all()


@implements(np.isin)
def _isin(element: Any, test_elements: Any, *, invert: bool = False) -> Value:
    found: Value = (array(element)[..., None] == array(test_elements).ravel()).any(-1)
    return ~found if invert else found


@implements(np.sinc)
def _sinc(x: Value) -> Value:
    angle = floats(x) * np.pi
    away = elementwise.where(angle == 0, np.finfo(angle.dtype).eps, angle)
    return elementwise.sin(away) / away


@implements(np.angle)
def _angle(z: Value, deg: bool = False) -> Value:
    angle = ufuncs.arctan2(ufuncs.IMAG(z), ufuncs.REAL(z))
    return angle * (180 / np.pi) if deg else angle


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Value:
    x = array(x)
    total = elementwise.zeros_like(x)
    for coefficient in array(p):
        total = total * x + coefficient
    return total


@implements(np.astype)
def _astype(x: Value, dtype: Any, *, copy: bool = True) -> Value:
    return x.astype(dtype)


@implements(np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.copy)
def _array(a: Any, dtype: Any = None, *, copy: Any = None) -> Value:
    """The first four come here only with `like=`."""
    return array(a, dtype)


@implements(np.full_like)
def _full_like(a: Value, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Value:
    fill = array(fill_value, plain_dtype(a.dtype if dtype is None else dtype))
    if shape is None:
        return elementwise.where(elementwise.ones_like(a, bool), fill, fill)
    return along(broadcast_to(fill, setting("a shape", shape)), a)


def _filling(fill: int, like: Callable[..., Value]) -> Callable[..., Value]:
    def filled(a: Value, dtype: Any = None, *, shape: Any = None) -> Value:
        return like(a, dtype) if shape is None else _full_like(a, fill, dtype, shape=shape)

    return filled


implements(np.zeros_like, np.empty_like)(_filling(0, elementwise.zeros_like))
implements(np.ones_like)(_filling(1, elementwise.ones_like))
implements(np.fix)(lambda x: elementwise.trunc(x))
implements("numpy.erf")(lambda x: elementwise.erf(x))  # this and the next are SciPy's ufuncs
implements("numpy.expit")(lambda x: elementwise.sigmoid(x))
implements(np.real)(lambda val: ufuncs.REAL(val))
implements(np.imag)(lambda val: ufuncs.IMAG(val))
implements(np.isposinf)(lambda x: x == np.inf)
implements(np.isneginf)(lambda x: x == -np.inf)
