"""Curved functions as series in native code's own operations.

Like those, they give the same bits on every processor. `erf` and the powers are for float32 alone.
"""

from __future__ import annotations

import math

import numpy as np

from dataflow.ops.expressions import Expression

_HALF_PI_ERROR = 6.123233995736766e-17
"""What the float64 nearest to pi / 2 lacks."""
_HALF_PI_REST = -1.4973849048591698e-33
_DOUBLE_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(9)]
_DOUBLE_COSINE = [(-1) ** k / math.factorial(2 * k) for k in range(9)]
_SINE = _DOUBLE_SINE[:7]
_ARCTAN = [(-1) ** k / (2 * k + 1) for k in range(21)]
_ARCTAN_TERMS_OF_FLOAT32 = 9
_ERF = [(-1) ** k * 2 / math.sqrt(math.pi) / math.factorial(k) / (2 * k + 1) for k in range(11)]
# Abramowitz and Stegun, formula 7.1.26.
_ERFC = [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]
_ERFC_SCALE = 0.3275911


def sin(x: Expression) -> Expression:
    return _sine(x, quarter_turns=0)


def cos(x: Expression) -> Expression:
    return _sine(x, quarter_turns=1)


def _sine(x: Expression, quarter_turns: int) -> Expression:
    """Whole half turns are taken off in float64, which is accurate once the angle is wrapped."""
    if x.tensor.dtype == np.float64:
        return _double_sine(x, quarter_turns)
    wide = x.astype(np.float64).map("wrap_angle")
    half_turns = (wide * (1 / math.pi) + quarter_turns / 2).map("rint")
    quarters = half_turns * 2 - quarter_turns
    rest = quarters.map("multiply_add", -math.pi / 2, wide) - quarters * _HALF_PI_ERROR
    angle = rest.astype(np.float32).map("minimum", 2).map("maximum", -2)
    sine = (angle * (angle * angle).polynomial(_SINE)).map("minimum", 1).map("maximum", -1)
    return _is_odd(half_turns).choose(-sine, sine)


def _double_sine(x: Expression, quarter_turns: int) -> Expression:
    """The sine or the cosine of what is left after whole quarter turns."""
    rest = x.map("wrap_double_angle")
    quarters = (rest * (2 / math.pi)).map("rint")
    for part in (math.pi / 2, _HALF_PI_ERROR, _HALF_PI_REST):
        rest = quarters.equals(0).choose(rest, quarters.map("multiply_add", -part, rest))
    square, turned = rest * rest, quarters + quarter_turns
    size = _is_odd(turned).choose(
        square.polynomial(_DOUBLE_COSINE), rest * square.polynomial(_DOUBLE_SINE)
    )
    return _is_odd((turned * 0.5).map("floor")).choose(-size, size)


def _is_odd(whole: Expression) -> Expression:
    return ((whole * 0.5).map("floor") * 2 + 1).equals(whole) & (whole - 1 < whole)


def arctan(x: Expression) -> Expression:
    """The angle from the nearest multiple of pi / 4, whose tangent is at most 0.42."""
    size = abs(x)
    steep, flat = size > math.sqrt(2) + 1, size < math.sqrt(2) - 1
    tangent = flat.choose(size, steep.choose(-1 / size, (size - 1) / (size + 1)))
    nearest = flat.choose(0, steep.choose(x.filled(math.pi / 2), math.pi / 4))
    series = _ARCTAN[:_ARCTAN_TERMS_OF_FLOAT32] if x.tensor.dtype == np.float32 else _ARCTAN
    angle = nearest + tangent * (tangent * tangent).polynomial(series)
    return (x < 0).choose(-angle, x.equals(0).choose(x, angle))


def erf(x: Expression) -> Expression:
    size, square = abs(x), x * x
    far = 1 - (1 / (1 + size * _ERFC_SCALE)).polynomial(_ERFC) * (-square).map("exp")
    return (size < 1).choose(x * square.polynomial(_ERF), (x < 0).choose(-far, far))


def expm1(x: Expression) -> Expression:
    """Near 0 it is 2t / (1 - t) for t = tanh(x / 2), in which nothing cancels."""
    t = (x * 0.5).map("tanh")
    return (abs(x) < 1).choose((t + t) / (1 - t), x.map("exp") - 1)


def fractional_power(x: Expression, exponent: Expression) -> Expression:
    """For a finite exponent that is not whole, so that only -inf among negatives has a power."""
    return (exponent * x.equals(-math.inf).choose(math.inf, x).map("log")).map("exp")


def power(x: Expression, exponent: Expression) -> Expression:
    whole = exponent.map("floor").equals(exponent)
    size = fractional_power(whole.choose(abs(x), x), exponent)
    negated = ((x < 0) | (1 / x < 0)) & _is_odd(exponent)
    unit = exponent.equals(0) | x.equals(1) | (x.equals(-1) & whole)
    magnitude = unit.choose(1, size)
    return negated.choose(-magnitude, magnitude)
