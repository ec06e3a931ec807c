"""Functions of the samples along an axis: differences, convolution, lookup and transforms."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dataflow.graph.node import Value
from dataflow.ops import cumulative, fourier, ufuncs
from dataflow.ops.convolution import conv
from dataflow.ops.dispatch.implementing import (
    NoImplementation,
    array,
    cut,
    floats,
    implements,
    length,
    promotable,
    setting,
)
from dataflow.ops.elementwise import clip, isnan, ones_like, where
from dataflow.ops.indexing import take
from dataflow.ops.joining import concatenate, stack
from dataflow.ops.shape import swapaxes
from dataflow.ops.sorting import precedes

_LATER, _EARLIER = slice(1, None), slice(-1)


def _running(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda a, axis=None, dtype=None: array(function(array(a, dtype), axis), dtype)


implements(np.cumsum)(_running(cumulative.cumsum))
implements(np.cumprod)(_running(cumulative.cumprod))


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Value:
    x = array(a)
    if n < 0:
        raise ValueError(f"expected an order from 0 up, got {n}")

    def edge(given: Any) -> list[Value]:
        if given is None:
            return []
        part = array(given)
        if part.ndim:
            return [part]
        return [where(ones_like(x.sum(axis, keepdims=True), bool), part, part)]

    if n and not (prepend is None and append is None):
        x = concatenate([*edge(prepend), x, *edge(append)], axis)
    for _ in range(n):
        later, earlier = cut(x, axis, _LATER), cut(x, axis, _EARLIER)
        x = later != earlier if x.dtype == bool else later - earlier
    return x


@implements(np.linspace)
def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True) -> Value:
    first, last = promotable(start), promotable(stop)
    span, steps = floats(last - first), max(setting("a count", num) - bool(endpoint), 1)
    places = np.arange(num, dtype=span.dtype)[(..., *[None] * span.ndim)]
    return where(places == steps, last, span / steps * places + first)


@implements(np.gradient)
def _gradient(f: Any, spacing: Any = 1.0, *, axis: int | None = None) -> Value | tuple[Value, ...]:
    x, step = floats(f), promotable(spacing)
    if np.ndim(step):
        raise NoImplementation("uneven spacing")
    if axis is None and x.ndim != 1:
        return tuple(array(_gradient(x, step, axis=each)) for each in range(x.ndim))
    rows = swapaxes(x, 0, axis or 0)
    slopes = [(rows[1] - rows[0])[None], (rows[2:] - rows[:-2]) / 2, (rows[-1] - rows[-2])[None]]
    return swapaxes(array(concatenate(slopes) / step, x.dtype), 0, axis or 0)


@implements(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Value:
    heights = array(y)
    if x is None:
        widths = promotable(dx)
    elif np.ndim(x) == 1:
        widths = _diff(x)[(..., *[None] * (heights.ndim - 1 - axis % heights.ndim))]
    else:
        widths = _diff(x, axis=axis)
    doubled = cut(heights, axis, _LATER) + cut(heights, axis, _EARLIER)
    return array(doubled * widths / 2.0).sum(axis)


@implements(np.unwrap)
def _unwrap(
    p: Value, discont: float | None = None, axis: int = -1, *, period: float = math.tau
) -> Value:
    if p.dtype.kind != "f" and isinstance(period, int):
        raise NoImplementation("a whole period for integers")
    x, half = floats(p), period / 2
    steps = _diff(x, axis=axis)
    wrapped = (steps + half) % period - half
    wrapped = where((wrapped == -half) & (steps > 0), half, wrapped)
    turns = where(abs(steps) < (half if discont is None else discont), 0, wrapped - steps)
    return concatenate([cut(x, axis, slice(1)), cut(x, axis, _LATER) + turns.cumsum(axis)], axis)


def _slid(samples: Value, taps: Value, mode: str, *, is_reversed: bool = False) -> Value:
    """The sum of products at each shift of the shorter vector."""
    count = length(taps)
    edges = {"valid": (0, 0), "same": (count // 2, (count - 1) // 2), "full": (count - 1,) * 2}
    if mode not in edges or samples.ndim != 1 or taps.ndim != 1 or not count:
        raise ValueError(f"expected two vectors and a mode of {list(edges)}, got {mode!r}")
    if mode != "full":
        length(samples)  # a shorter chunk would change places with the taps
    dtype = np.result_type(samples, taps)
    operands = (array(x, dtype)[None, None] for x in (samples, taps))
    result = conv(*operands, pads=[edges[mode]])[0, 0]
    return result[::-1] if is_reversed else result


def _is_shorter(a: Value, v: Value) -> bool:
    return v.shape[0] is None or (a.shape[0] is not None and length(a) < length(v))


@implements(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Value:
    first, second = (array(np.atleast_1d(array(x))) for x in (a, v))
    samples, taps = (second, first) if _is_shorter(first, second) else (first, second)
    return _slid(samples, taps[::-1], mode)


@implements(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Value:
    first, second = array(a), array(v).conj()
    if _is_shorter(first, second):
        return _slid(second, first, mode, is_reversed=True)
    return _slid(first, second, mode)


@implements(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: str = "left") -> Value:
    table, keys = array(a), array(v)[..., None]
    if side not in ("left", "right") or table.ndim != 1:
        raise ValueError(f"expected a vector, and 'left' or 'right' as side=, got {side!r}")
    return (precedes(table, keys) if side == "left" else ~precedes(keys, table)).sum(-1)


@implements(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Value:
    edges, side = np.asarray(setting("a list of bins", bins)), "left" if right else "right"
    np.digitize(0, edges)  # it refuses bins that are not in order
    if edges.size and edges[0] > edges[-1]:
        return len(edges) - _searchsorted(edges[::-1], x, side)
    return _searchsorted(edges, x, side)


@implements(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Value:
    if array(fp).dtype.kind == "c":
        raise NoImplementation("a complex number")
    at, knots, heights = (array(each, np.float64) for each in (x, xp, fp))
    if knots.ndim != 1 or knots.shape != heights.shape or not length(knots):
        raise ValueError(f"expected two vectors of one length, got {knots.type} and {heights.type}")
    last = length(knots) - 1
    low = clip(_searchsorted(knots, at, "right") - 1, 0, last)
    high = clip(low + 1, max=last)
    (x0, x1), (y0, y1) = ((take(t, low, 0), take(t, high, 0)) for t in (knots, heights))
    line = (y1 - y0) / where(x1 == x0, 1, x1 - x0) * (at - x0) + y0
    inside = where(isnan(at), at, where((at == x0) | (y0 == y1), y0, line))
    before, after = heights[0] if left is None else left, heights[-1] if right is None else right
    return where(at < knots[0], before, where(at > knots[-1], after, inside))


def _transform(function: Callable[..., Value], takes_real: bool, gives_real: bool) -> Any:
    """The operators hold a complex number as a pair, along a last axis."""

    def transformed(a: Value, n: int | None = None, axis: int = -1) -> Value:
        x = swapaxes(floats(a), axis, -1)
        y = function(x if takes_real else stack([ufuncs.REAL(x), ufuncs.IMAG(x)], -1), n)
        return swapaxes(y if gives_real else y[..., 0] + y[..., 1] * 1j, axis, -1)

    return transformed


implements(np.fft.fft)(_transform(fourier.fft, takes_real=False, gives_real=False))
implements(np.fft.ifft)(_transform(fourier.ifft, takes_real=False, gives_real=False))
implements(np.fft.rfft)(_transform(fourier.rfft, takes_real=True, gives_real=False))
implements(np.fft.irfft)(_transform(fourier.irfft, takes_real=False, gives_real=True))
