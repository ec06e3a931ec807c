"""Elementwise operators in terms of the few functions that native code has.

Each formula is given tensors of one dtype: the one in which NumPy would compute the operator.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from dataflow.graph.types import Array
from dataflow.kernels.ir.builder import Builder, Tensor, supports
from dataflow.ops import transcendental
from dataflow.ops.expressions import Expression

_LARGEST_EXPONENT = 8
"""Each product rounds once, so higher powers would drift from NumPy's."""


@attrs.frozen
class Formula:
    """A lowering, which serves the dtypes that the function it `needs` most does."""

    needs: str
    write: Callable[..., Tensor]
    is_rough: bool = False
    """It is as accurate as float32 needs, and no more."""

    def serves(self, dtype: np.dtype[Any]) -> bool:
        return supports(self.needs, dtype) and not (self.is_rough and dtype == np.float64)


def direct(function: str) -> Formula:
    return Formula(function, lambda builder, *operands: builder.map(function, *operands))


def rounding(function: str) -> Formula:
    return Formula(
        "cast", lambda builder, x: builder.map(function, x) if x.dtype.kind == "f" else x
    )


def curve(series: Callable[..., Expression], *, is_rough: bool = False) -> Formula:
    def write(builder: Builder, *operands: Tensor) -> Tensor:
        return series(*(Expression(builder, x) for x in operands)).tensor

    return Formula("exp", write, is_rough)


def _log1p(builder: Builder, x: Tensor) -> Tensor:
    """log(1 + x) * x / ((1 + x) - 1), in which the quotient undoes the rounding of 1 + x."""
    rounded = builder.map("add", x, 1)
    kept = builder.map("subtract", rounded, 1)
    correction = builder.map(
        "select", builder.map("equal", kept, x), 1, builder.map("divide", x, kept)
    )
    corrected = builder.map("multiply", builder.map("log", rounded), correction)
    return builder.map("select", builder.map("equal", kept, 0), x, corrected)


def _log10(builder: Builder, x: Tensor) -> Tensor:
    return builder.map("divide", builder.map("log", x), math.log(10))


def _sign(builder: Builder, x: Tensor) -> Tensor:
    zero_or_nan = builder.map("absolute", x)
    unless_positive = builder.map("select", builder.map("less", x, 0), -1, zero_or_nan)
    return builder.map("select", builder.map("greater", x, 0), 1, unless_positive)


def _isfinite(builder: Builder, x: Tensor) -> Tensor:
    return builder.map("equal", builder.map("subtract", x, x), 0)


def _clip(builder: Builder, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return builder.map("minimum", builder.map("maximum", x, low), high)


def _divided(a: Expression, b: Expression) -> tuple[Expression, Expression]:
    """The floored quotient and the remainder of integers, both 0 where b is.

    float64 gives a quotient's leading bits, and a second division of what is left gives the rest.
    """
    is_zero = b.equals(0)
    divisor, quotient, rest = is_zero.choose(1, b), a.filled(0), a
    largest = float(np.nextafter(2.0 ** (8 * a.tensor.dtype.itemsize - 1), 0))
    for _ in range(2):
        estimate = rest.astype(np.float64) / divisor.astype(np.float64)
        part = estimate.map("minimum", largest).map("maximum", -largest).astype(a.tensor.dtype)
        quotient, rest = quotient + part, rest - part * divisor
    overshot = ((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0))
    floored = overshot.choose(quotient - 1, quotient)
    return is_zero.choose(0, floored), overshot.choose(rest + divisor, rest)


def _divided_floats(a: Expression, b: Expression) -> tuple[Expression, Expression]:
    """The same for floats, from C's remainder, which is exact. A zero has NumPy's sign."""
    rest, plain = a.map("fmod", b), a / b
    overshot = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    quotient = (a - rest) / b - overshot.astype(a.tensor.dtype)
    whole = quotient.map("floor")
    nearest = (quotient - whole > 0.5).choose(whole + 1, whole)
    floored = b.equals(0).choose(plain, quotient.equals(0).choose(plain * 0, nearest))
    zero = (b < 0).choose(a.filled(-0.0), 0)
    return floored, rest.equals(0).choose(zero, overshot.choose(rest + b, rest))


def _division(part: int) -> Formula:
    def write(builder: Builder, x: Tensor, y: Tensor) -> Tensor:
        divide = _divided_floats if x.dtype.kind == "f" else _divided
        return divide(Expression(builder, x), Expression(builder, y))[part].tensor

    return Formula("multiply", write)


def shift(function: str) -> Formula:
    """As in NumPy, a negative count, or one from the width up, shifts every bit out."""

    def write(builder: Builder, x: Tensor, places: Tensor) -> Tensor:
        bits, width = Expression(builder, x), 8 * x.dtype.itemsize
        if places.known is not None and ((places.known >= 0) & (places.known < width)).all():
            return builder.map(function, x, places)
        count = Expression(builder, places)
        fits = (count > -1) & (count < width)
        shifted = bits.map(function, fits.choose(count, width - 1))
        return (fits.choose(shifted, 0) if function == "left_shift" else shifted).tensor

    return Formula(function, write)


FLOOR_DIVIDE, REMAINDER = _division(0), _division(1)
POSITIVE = Formula("cast", lambda builder, x: x)
SQUARE = Formula("multiply", lambda builder, x: builder.map("multiply", x, x))
RECIPROCAL = Formula("divide", lambda builder, x: builder.map("divide", 1, x))
RELU = Formula("maximum", lambda builder, x: builder.map("maximum", x, 0))
LOG1P = Formula("log", _log1p)
LOG10 = Formula("log", _log10, is_rough=True)
SIGN = Formula("absolute", _sign)
ISFINITE = Formula("subtract", _isfinite)
CLIP = Formula("maximum", _clip)


def power(exponents: Array | None) -> Formula:
    """The cheapest formula of x and its exponent, given the exponents if they are constant."""
    if exponents is None or not exponents.size or not np.isfinite(exponents).all():
        return curve(transcendental.power, is_rough=True)
    if (exponents != exponents.flat[0]).any():
        return curve(transcendental.power, is_rough=True)
    exponent = float(exponents.flat[0])
    count = abs(int(exponent))
    if exponent == 0.5:
        return Formula("sqrt", lambda builder, x, _: builder.map("sqrt", x))
    if not exponent.is_integer():
        return curve(transcendental.fractional_power, is_rough=True)
    if count > _LARGEST_EXPONENT:
        return curve(transcendental.power, is_rough=True)
    if exponent < 0:
        return Formula("divide", lambda b, x, _: _whole_power(b, b.map("divide", 1, x), count))
    return Formula("multiply", lambda builder, x, _: _whole_power(builder, x, count))


def _whole_power(builder: Builder, x: Tensor, count: int) -> Tensor:
    if count <= 1:
        return x if count else builder.constant(1, x.dtype).broadcast_to(x.shape)
    root = _whole_power(builder, x, count // 2)
    even = builder.map("multiply", root, root)
    return builder.map("multiply", even, x) if count % 2 else even
