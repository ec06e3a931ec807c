"""Reductions, moments, and the statistics that need sorting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from dataflow.graph.array_methods import plain
from dataflow.graph.node import Value
from dataflow.ops import reductions, shape
from dataflow.ops.dispatch.implementing import (
    NoImplementation,
    array,
    count,
    floats,
    implements,
    length,
    setting,
    sizes,
)
from dataflow.ops.dispatch.indexing import take_along_axis
from dataflow.ops.elementwise import isnan, maximum, sqrt, where
from dataflow.ops.indexing import take
from dataflow.ops.rules import axes_in
from dataflow.ops.sorting import ARGSORT


def _accumulating(reduction: reductions.Reduction) -> Callable[..., Value]:
    def reduce(a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
        return array(reduction(array(a, dtype), axis, keepdims=keepdims), dtype)

    return reduce


def _picking(reduction: reductions.Reduction) -> Callable[..., Value]:
    return lambda a, axis=None, *, keepdims=False: reduction(a, axis, keepdims=keepdims)


implements(np.sum)(_accumulating(reductions.sum))
implements(np.prod)(_accumulating(reductions.prod))
implements(np.mean)(_accumulating(reductions.mean))
implements(np.max, np.amax)(_picking(reductions.max))
implements(np.min, np.amin)(_picking(reductions.min))
implements(np.any)(_picking(reductions.any))
implements(np.all)(_picking(reductions.all))
implements(np.argmax)(_picking(reductions.argmax))
implements(np.argmin)(_picking(reductions.argmin))


@implements(np.ptp)
def _ptp(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@implements(np.count_nonzero)
def _count_nonzero(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return (a != 0).sum(axis, keepdims=keepdims)


@implements(np.array_equal)
def _array_equal(a1: Any, a2: Any) -> Value:
    first, second = array(a1), array(a2)
    if sizes(first) != sizes(second):
        return shape.along(False, first, second)
    return (first == second).all()


@implements(np.var)
def _var(
    a: Value, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Value:
    x = floats(array(a, dtype))
    deviations = abs(x - x.mean(axis, keepdims=True))
    squares = deviations * deviations
    if not ddof:
        return squares.mean(axis, keepdims=keepdims)
    terms = take(shape.shape(x), axes_in(x.ndim, plain(axis)), 0).prod()
    return squares.sum(axis, keepdims=keepdims) / maximum(terms - ddof, 0).astype(squares.dtype)


@implements(np.std)
def _std(
    a: Value, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Value:
    return sqrt(_var(a, axis, dtype, ddof=ddof, keepdims=keepdims))


@implements(np.average)
def _average(
    a: Any, axis: int | None = None, weights: Any = None, *, keepdims: bool = False
) -> Value:
    x = array(a)
    if weights is None:
        return x.mean(axis, keepdims=keepdims)
    x, shares = floats(x), array(weights)
    if shares.shape != x.shape:
        if axis is None or shares.shape != (x.shape[axis],):
            raise ValueError(f"expected weights of shape {x.shape}, or a vector along axis=")
        shares = shares[(..., *[None] * (x.ndim - 1 - axis % x.ndim))]
    shares = array(shares, np.result_type(x, shares))
    return (x * shares).sum(axis, keepdims=keepdims) / shares.sum(axis, keepdims=keepdims)


@implements(np.cov)
def _cov(
    m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None
) -> Value:
    parts = [array(each) for each in ([m] if y is None else [m, y])]
    rows = np.vstack([x if rowvar else x.T for x in parts], dtype=np.float64)
    deviations = array(rows - rows.mean(1, keepdims=True))
    freedom = max(length(deviations, 1) - (int(not bias) if ddof is None else ddof), 0)
    return (deviations @ deviations.T / freedom).squeeze()


@implements(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Value:
    covariances = _cov(x, y, rowvar)
    if not covariances.ndim:
        return covariances / covariances
    spreads = sqrt(covariances.diagonal())
    return (covariances / spreads[:, None] / spreads).clip(-1, 1)


@implements(np.nansum)
def _nansum(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return where(isnan(a), 0, a).sum(axis, keepdims=keepdims)


@implements(np.nanmean)
def _nanmean(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    total = _nansum(floats(a), axis, keepdims=keepdims)
    return total / (~isnan(a)).sum(axis, keepdims=keepdims).astype(total.dtype)


@implements(np.nanvar)
def _nanvar(a: Value, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Value:
    deviations = abs(where(isnan(a), 0, a - _nanmean(a, axis, keepdims=True)))
    total = (deviations * deviations).sum(axis, keepdims=keepdims)
    freedom = (~isnan(a)).sum(axis, keepdims=keepdims) - ddof
    return where(freedom > 0, total / maximum(freedom, 1e-30).astype(total.dtype), np.nan)


@implements(np.nanstd)
def _nanstd(a: Value, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Value:
    return sqrt(_nanvar(a, axis, ddof=ddof, keepdims=keepdims))


def _skipping_nan(reduction: reductions.Reduction, never_picked: float) -> Callable[..., Value]:
    def reduce(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
        if a.dtype.kind != "f":
            return reduction(a, axis, keepdims=keepdims)
        picked = reduction(where(isnan(a), never_picked, a), axis, keepdims=keepdims)
        return where(isnan(a).all(axis, keepdims=keepdims), np.nan, picked)

    return reduce


implements(np.nanmax)(_skipping_nan(reductions.max, -np.inf))
implements(np.nanmin)(_skipping_nan(reductions.min, np.inf))


@implements(np.argsort)
def _argsort(a: Value, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Value:
    return ARGSORT(a.reshape(-1), axis=0) if axis is None else ARGSORT(a, axis=plain(axis))


@implements(np.sort)
def _sort(a: Value, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Value:
    return take_along_axis(a, _argsort(a, axis), axis)


def _order_statistic(a: Value, axis: Any, keepdims: bool, pick: Callable[[Value], Value]) -> Value:
    """`pick` gets the elements sorted along a first axis. As in NumPy, one NaN gives NaN."""
    axes = axes_in(a.ndim, plain(axis))
    kept = [each for each in range(a.ndim) if each not in axes]
    rows = _sort(floats(a).transpose(*axes, *kept).reshape(-1, *(length(a, n) for n in kept)), 0)
    picked = pick(rows)
    result = where(isnan(rows[-1]), np.nan, picked)
    lead = picked.ndim - len(kept)
    return shape.expand_dims(result, [lead + each for each in axes]) if keepdims else result


def _halfway(low: Value, high: Value) -> Value:
    return where(low == high, low, (low + high) / 2)


@implements(np.median)
def _median(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    def middle(rows: Value) -> Value:
        return _halfway(rows[(count(rows) - 1) // 2], rows[count(rows) // 2])

    return _order_statistic(a, axis, keepdims, middle)


@implements(np.nanmedian)
def _nanmedian(a: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
    """NaN sorts last. Where there is nothing else, both places hold one."""
    rows, along = _sort(floats(a), axis), 0 if axis is None else axis
    present = (~isnan(rows)).sum(along, keepdims=True)
    low, high = (take_along_axis(rows, n // 2, along) for n in (present - 1, present))
    result = _halfway(low, high).squeeze(along)
    return shape.expand_dims(result, axes_in(a.ndim, axis)) if keepdims else result


@implements(np.quantile)
def _quantile(
    a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Value:
    x, fractions = array(a), np.asarray(setting("a quantile", q), np.float64)
    if method != "linear":
        raise NoImplementation(f"method={method!r}")
    if not ((fractions >= 0) & (fractions <= 1)).all():
        raise ValueError(f"expected quantiles from 0 to 1, got {q}")
    dtype = np.quantile(np.ones(1, x.dtype), setting("a quantile", q)).dtype

    def interpolated(rows: Value) -> Value:
        places = fractions * (count(rows) - 1)
        low, high = (take(rows, f(places).astype(int), 0) for f in (np.floor, np.ceil))
        weights = array(places % 1, dtype)[(..., *[None] * (rows.ndim - 1))]
        span = high - low
        return array(where(weights < 0.5, low + span * weights, high - span * (1 - weights)), dtype)

    return _order_statistic(x, axis, keepdims, interpolated)


@implements(np.percentile)
def _percentile(
    a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Value:
    percent = setting("a percentile", q)
    fraction = percent / 100 if type(percent) in (int, float) else np.divide(percent, 100)
    return _quantile(a, fraction, axis, method=method, keepdims=keepdims)
