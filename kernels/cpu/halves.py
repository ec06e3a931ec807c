"""Conversions between float32 and float16, which is held as its 16 bits."""

from __future__ import annotations

from collections.abc import Callable

from dataflow.kernels.cpu.llvm_text import Function, Vector
from dataflow.kernels.cpu.target import Target
from dataflow.kernels.ir.instructions import FLOAT16, FLOAT32, INT32

_EXTRA_BITS = 13
_REBIAS = 112
"""float32's exponent bias, less float16's."""
_INFINITY32, _INFINITY16, _NAN16 = 0x7F800000, 0x7C00, 0x7E00
_LEAST_NORMAL, _OVERFLOW = (_REBIAS + 1) << 23, (_REBIAS + 31) << 23
_HALF = 0x3F000000
"""The bits of 0.5, whose last place is that of float16's subnormals."""


def widened(code: Function, maths: Callable[..., Vector], target: Target, x: Vector) -> Vector:
    halves = f"<{x.width} x half>"
    if target.converts_halves:
        wide = f"fpext {halves} {code.let(f'bitcast {x} to {halves}')} to <{x.width} x float>"
        return Vector(code.let(wide), FLOAT32, x.width)
    bits = Vector(code.let(f"sext {x} to <{x.width} x i32>"), INT32, x.width)
    size = maths("left_shift", maths("bitwise_and", bits, 0x7FFF), _EXTRA_BITS)
    finite = code.bitcast(maths("multiply", code.bitcast(size, FLOAT32), 2.0**_REBIAS), INT32)
    is_finite = maths("less", size, _INFINITY16 << _EXTRA_BITS)
    size = maths("select", is_finite, finite, maths("bitwise_or", size, _INFINITY32))
    return code.bitcast(maths("bitwise_or", size, maths("bitwise_and", bits, -(2**31))), FLOAT32)


def narrowed(code: Function, maths: Callable[..., Vector], target: Target, x: Vector) -> Vector:
    """To the nearest, and to the even one of two."""
    halves, shorts = f"<{x.width} x half>", f"<{x.width} x i16>"
    if target.converts_halves:
        half = code.let(f"fptrunc {x} to {halves}")
        return Vector(code.let(f"bitcast {halves} {half} to {shorts}"), FLOAT16, x.width)
    bits, positive = code.bitcast(x, INT32), maths("absolute", x)
    size = code.bitcast(positive, INT32)
    subnormal = maths("subtract", code.bitcast(maths("add", positive, 0.5), INT32), _HALF)
    is_odd = maths("bitwise_and", maths("right_shift", size, _EXTRA_BITS), 1)
    nudged = maths("add", maths("add", size, (1 << _EXTRA_BITS - 1) - 1 - (_REBIAS << 23)), is_odd)
    normal = maths("right_shift", nudged, _EXTRA_BITS)
    result = maths("select", maths("less", size, _LEAST_NORMAL), subnormal, normal)
    result = maths("select", maths("less", size, _OVERFLOW), result, _INFINITY16)
    result = maths("select", maths("greater", size, _INFINITY32), _NAN16, result)
    result = maths(
        "bitwise_or", result, maths("bitwise_and", maths("right_shift", bits, 16), 0x8000)
    )
    return Vector(code.let(f"trunc {result} to {shorts}"), FLOAT16, x.width)
