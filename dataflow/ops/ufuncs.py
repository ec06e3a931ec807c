"""The rest of NumPy's elementwise functions, as decompositions into those of `elementwise`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dataflow.graph.gradient import flat
from dataflow.graph.node import Value
from dataflow.graph.operator import Operator
from dataflow.graph.types import TokenType
from dataflow.ops.decomposition import decomposed
from dataflow.ops.elementwise import (
    arctan,
    clip,
    cos,
    exp,
    expm1,
    isnan,
    log,
    log1p,
    maximum,
    minimum,
    rint,
    sin,
    sqrt,
    where,
    working_dtype,
    zeros_like,
)
from dataflow.ops.indexing import take
from dataflow.ops.rules import Operand, broadcast, result_dtype

_HUGE = 1e9
"""From here on, x * x + 1 and x * x - 1 round to x * x."""
_LN2 = math.log(2)


def _define(
    kernel: Callable[..., Any], formula: Callable[..., Value], gradient: Any = None
) -> Operator:
    """`formula` gets its operands in the dtype that NumPy works in, but never in float16."""

    def infer(*types: TokenType) -> TokenType:
        shape = broadcast(*(type_.dims for type_ in types))
        return TokenType(shape, result_dtype(kernel, *(type_.dtype for type_ in types)))

    def decomposition(*operands: Value) -> Value:
        dtype = working_dtype(kernel, operands)
        wide = np.float32 if dtype == np.float16 else dtype
        result = formula(*(x.astype(wide) for x in operands))
        return result.astype(result_dtype(kernel, *(x.dtype for x in operands)))

    ports = ("x1", "x2") if getattr(kernel, "nin", 1) == 2 else ("x",)
    return decomposed(
        kernel.__name__, ports, infer, kernel=kernel, decomposition=decomposition, gradient=gradient
    )


def _unary(
    kernel: Callable[..., Any], formula: Callable[..., Value], slope: Callable[[Value, Value], Any]
) -> Operator:
    """`slope` is the derivative, from the operand and the result."""
    return _define(kernel, formula, lambda g, y, x: (g * slope(x, y),))


def _scaling(factor: float, *kernels: np.ufunc) -> None:
    for kernel in kernels:
        _unary(kernel, lambda x: x * factor, lambda x, y: factor)


def _signbit(x: Value) -> Value:
    return (x < 0) | (1 / x < 0)


def _copysign(size: Value, sign: Value) -> Value:
    return where(_signbit(sign), -abs(size), abs(size))


def _arctan2(y: Value, x: Value) -> Value:
    """The angle within an eighth of a turn, mirrored into its place."""
    rise, run = abs(y), abs(x)
    tangent = where(
        rise == run, (rise != 0).astype(y.dtype), minimum(rise, run) / maximum(rise, run)
    )
    angle = arctan(tangent)
    angle = where(rise > run, math.pi / 2 - angle, angle)
    return _copysign(where(_signbit(x), math.pi - angle, angle), y)


def _arctan2_gradient(g: Value, angle: Value, y: Value, x: Value) -> tuple[Value, Value]:
    """It is 0 at the origin, as for `abs`."""
    radius = _nonzero(HYPOT(y, x))
    return g * (x / radius / radius), -g * (y / radius / radius)


def _nonzero(x: Value) -> Value:
    return where(x == 0, 1, x)


def _hypot(a: Value, b: Value) -> Value:
    """Scaled, so that no square overflows."""
    long, short = maximum(abs(a), abs(b)), minimum(abs(a), abs(b))
    ratio = short / _nonzero(long)
    return where(_isinf(a) | _isinf(b), math.inf, long * sqrt(1 + ratio * ratio))


def _isinf(x: Value) -> Value:
    return abs(x) == math.inf if x.dtype.kind in "fc" else zeros_like(x, bool)


def _arcsinh(x: Value) -> Value:
    size = abs(x)
    near = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    return _copysign(where(size < _HUGE, near, log(size) + _LN2), x)


def _arccosh(x: Value) -> Value:
    return where(x < _HUGE, log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)), log(x) + _LN2)


def _half_exp(size: Value) -> Value:
    root = exp(size / 2)
    return root / 2 * root  # finite for as long as exp(size) / 2 is


def _logaddexp(a: Value, b: Value) -> Value:
    return where(a == b, a + _LN2, maximum(a, b) + log1p(exp(-abs(a - b))))


def _cbrt(x: Value) -> Value:
    """One of Newton's steps restores the digits that the power loses."""
    root = abs(x) ** (1 / 3)
    better = root + (abs(x) / (root * root) - root) / 3
    return _copysign(where(isnan(better), root, better), x)


def _fmod(a: Value, b: Value) -> Value:
    """C's remainder, which has the sign of `a`."""
    if a.dtype.kind == "f":
        return _copysign(abs(a) % abs(b), a)
    floored = a % b
    return where((floored != 0) & ((a < 0) != (b < 0)), floored - b, floored)


def _skipping_nan(choose: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: where(isnan(a), b, where(isnan(b), a, choose(a, b)))


def _chosen_gradient(g: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
    return where(a == y, g, 0), where(a == y, 0, g)


def _heaviside(x: Value, at_zero: Value) -> Value:
    return where(x == 0, at_zero, where(isnan(x), x, (x > 0).astype(x.dtype)))


def _sine_slope(x: Value, _: Value) -> Value:
    return 1 / sqrt((1 - x) * (1 + x))


ARCTAN2 = _define(np.arctan2, _arctan2, _arctan2_gradient)
HYPOT = _define(np.hypot, _hypot, lambda g, y, a, b: (g * a / _nonzero(y), g * b / _nonzero(y)))
FMOD = _define(np.fmod, _fmod, lambda g, y, a, b: (g, -g * np.rint((a - y) / b)))
_define(np.logaddexp, _logaddexp, lambda g, y, a, b: (g * exp(a - y), g * exp(b - y)))
_define(np.copysign, _copysign, lambda g, y, a, b: (g * np.sign(a) * np.sign(y), None))
_define(np.fmax, _skipping_nan(maximum), _chosen_gradient)
_define(np.fmin, _skipping_nan(minimum), _chosen_gradient)
_define(np.heaviside, _heaviside, lambda g, y, x, _: (None, where(x == 0, g, 0)))
_define(np.signbit, _signbit, flat)
_define(np.isinf, _isinf, flat)

_unary(np.tan, lambda x: sin(x) / cos(x), lambda x, y: 1 + y * y)
_unary(np.arcsin, lambda x: arctan(x / sqrt((1 - x) * (1 + x))), _sine_slope)
_unary(np.arccos, lambda x: 2 * arctan(sqrt((1 - x) / (1 + x))), lambda x, y: -_sine_slope(x, y))
_unary(
    np.sinh, lambda x: _copysign(expm1(-2 * abs(x)) * _half_exp(abs(x)), x), lambda x, y: np.cosh(x)
)
_unary(np.cosh, lambda x: (1 + exp(-2 * abs(x))) * _half_exp(abs(x)), lambda x, y: np.sinh(x))
_unary(np.arcsinh, _arcsinh, lambda x, y: 1 / HYPOT(x, 1))
_unary(np.arccosh, _arccosh, lambda x, y: 1 / (sqrt(x - 1) * sqrt(x + 1)))
_unary(np.arctanh, lambda x: (log1p(x) - log1p(-x)) / 2, lambda x, y: 1 / ((1 - x) * (1 + x)))
_unary(np.cbrt, _cbrt, lambda x, y: 1 / (3 * y * y))
_unary(np.fabs, abs, lambda x, y: np.sign(x))
_scaling(math.pi / 180, np.deg2rad, np.radians)
_scaling(180 / math.pi, np.rad2deg, np.degrees)


def _log2(x: Value) -> Value:
    """Exact at powers of two, since its floor is how one counts bits."""
    whole, power = _nearest_power(log(x) / _LN2)
    return whole + log(x / power) / _LN2


def _exp2(x: Value) -> Value:
    whole, power = _nearest_power(x)
    return exp((x - whole) * _LN2) * power


def _nearest_power(exponent: Value) -> tuple[Value, Value]:
    """The nearest whole exponent of a normal number, and two to that power."""
    least, most = np.finfo(exponent.dtype).minexp, np.finfo(exponent.dtype).maxexp - 1
    whole = clip(rint(where(isnan(exponent), 0, exponent)), least, most)
    powers = np.ldexp(np.ones((), exponent.dtype), np.arange(least, most + 1))
    return whole, take(powers, whole.astype(np.int32) - least, 0)


_unary(np.log2, _log2, lambda x, y: 1 / (x * _LN2))
_unary(np.exp2, _exp2, lambda x, y: y * _LN2)

# Machine code holds no complex number, so their decompositions only ever see real ones.
_unary(np.conjugate, lambda x: x, lambda x, y: 1)
REAL = _unary(np.real, lambda x: x, lambda x, y: 1)
IMAG = _define(np.imag, zeros_like, flat)


def arctan2(x1: Operand, x2: Operand, *, name: str | None = None) -> Value:
    """`numpy.arctan2` of each token: the angle of the point (x2, x1), from -pi to pi."""
    return ARCTAN2(x1, x2, name=name)
