"""The elementwise functions, on vectors.

They use only operations that IEEE 754 defines to the bit, and no fast-math flag, so every processor
gives the same result. exp, log, tanh and sigmoid are series in such operations, good to 4 ulp.
A processor with no fused multiply-add gets the same bits from plain sums and products.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from dataflow.kernels.cpu.llvm_text import Function, Vector, splat, vector_type
from dataflow.kernels.cpu.target import Target
from dataflow.kernels.ir.instructions import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType

_ARITHMETIC = {
    "add": ("fadd", "add"),
    "subtract": ("fsub", "sub"),
    "multiply": ("fmul", "mul"),
    "divide": ("fdiv", ""),
    "fmod": ("frem", ""),
    "bitwise_and": ("", "and"),
    "bitwise_or": ("", "or"),
    "bitwise_xor": ("", "xor"),
    "left_shift": ("", "shl"),
    "right_shift": ("", "ashr"),
}
_RELATIONS = {
    "equal": ("oeq", "eq", "eq"),
    "not_equal": ("une", "ne", "ne"),
    "less": ("olt", "slt", "ult"),
    "less_equal": ("ole", "sle", "ule"),
    "greater": ("ogt", "sgt", "ugt"),
    "greater_equal": ("oge", "sge", "uge"),
}
_INTRINSICS = ("sqrt", "floor", "ceil", "rint", "trunc", "copysign")

_LN2_HIGH = float(np.float32(math.log(2)))
_LN2_LOW = math.log(2) - _LN2_HIGH
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_ROUNDER = 1.5 * 2**_MANTISSA_BITS + _EXPONENT_BIAS
"""Adding this to a small float32 rounds it, and the low bits then hold it as an exponent."""
_EXP_SERIES = (0.499999981, 0.166665432, 0.0416672018, 0.00836658034, 0.00138825101)
"""(e^r - 1 - r) / r^2 for |r| <= ln 2 / 2, fitted for the least worst error relative to e^r - 1."""
_WIDEST_ANGLE = 2.0**44
_TURNS_IN_A_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410
"""1 / 2 pi, to 192 binary places."""
_PIECE_BITS = 29
"""So many bits times a float32's 24 fit a float64 exactly."""
_KEPT_OF_LOW_WORD = 3
"""Of a float64's last 32 bits, those that a float32 has too."""
_SPLITTER = 2.0**27 + 1


class Maths:
    """Called with a map's function and its operands. Python's numbers take the vectors' type."""

    def __init__(self, code: Function, target: Target) -> None:
        self._code, self._target = code, target

    def __call__(self, function: str, *operands: Vector | float) -> Vector:
        like = next(x for x in reversed(operands) if isinstance(x, Vector))
        xs = [x if isinstance(x, Vector) else splat(x, like.dtype, like.width) for x in operands]
        kind = like.dtype.kind
        if function in _ARITHMETIC:
            return self._like(like, f"{_ARITHMETIC[function][kind != 'f']} {xs[0]}, {xs[1].name}")
        if function in _RELATIONS:
            test = f"{'f' if kind == 'f' else 'i'}cmp {_RELATIONS[function]['fib'.index(kind)]}"
            return Vector(self._code.let(f"{test} {xs[0]}, {xs[1].name}"), BOOL, like.width)
        if function in _INTRINSICS:
            return self._intrinsic(function, *xs)
        if function in ("logical_and", "logical_or", "logical_xor"):
            return self(function.replace("logical", "bitwise"), *(self.cast(x, BOOL) for x in xs))
        method: Callable[..., Vector] = getattr(self, f"_{function}")
        return method(*xs)

    def cast(self, x: Vector, dtype: DType) -> Vector:
        if x.dtype == dtype:
            return x
        if dtype == BOOL:
            return self("not_equal", x, 0)
        wider = dtype.itemsize > x.dtype.itemsize
        conversion = {
            "bi": "zext",
            "bf": "uitofp",
            "ii": "sext" if wider else "trunc",
            "if": "sitofp",
            "ff": "fpext" if wider else "fptrunc",
            "fi": "fptosi",
        }[x.dtype.kind + dtype.kind]
        result = self._convert(conversion, x, dtype)
        if conversion != "fptosi":
            return result
        least = np.iinfo(dtype).min
        return self("select", self("less", self("absolute", x), -least), result, least)

    def _select(self, condition: Vector, x: Vector, y: Vector) -> Vector:
        return self._like(x, f"select {condition}, {x}, {y}")

    def _multiply_add(self, x: Vector, y: Vector, z: Vector) -> Vector:
        if x.dtype.kind != "f":
            return self("add", self("multiply", x, y), z)
        if self._target.has_fma:
            return self._intrinsic("fma", x, y, z)
        # LLVM would call the C library for each element, which is hundreds of times slower.
        return (self._fma32 if x.dtype == FLOAT32 else self._fma64)(x, y, z)

    def _fma32(self, x: Vector, y: Vector, z: Vector) -> Vector:
        """In float64 the product is exact. Rounding the sum twice errs only at a seeming tie."""
        x, y, z = (self.cast(each, FLOAT64) for each in (x, y, z))
        product = self("multiply", x, y)
        total = self("add", product, z)
        result = self.cast(total, FLOAT32)
        low_word = self.cast(self._convert("bitcast", total, INT64), INT32)
        is_tie = self("equal", self("left_shift", low_word, _KEPT_OF_LOW_WORD), -(2**31))
        # A subnormal has its ties elsewhere. Zero, less one, wraps to the greatest size.
        below = self("subtract", self._convert("bitcast", result, INT32), 1)
        size = self("bitwise_and", below, 2**31 - 1)
        rare = self("logical_or", is_tie, self("less", size, 1 << _MANTISSA_BITS))
        return self._code.except_where(
            rare, result, lambda: self.cast(self._sum_rounded_to_odd(product, z), FLOAT32)
        )

    def _fma64(self, x: Vector, y: Vector, z: Vector) -> Vector:
        """Boldo and Melquiond's emulation, which is exact unless a part leaves the normal range."""
        product, product_error = self._exact_product(x, y)
        total, total_error = self._exact_sum(z, product)
        errors = self._sum_rounded_to_odd(total_error, product_error)
        # Adding a zero could change the sign of one.
        result = self("select", self("equal", errors, 0), total, self("add", total, errors))
        has_no_zero = self("logical_and", self("not_equal", x, 0), self("not_equal", y, 0))
        is_tiny = self("less", self("absolute", product), 2.0**-900)
        overflowed = self("not_equal", self("subtract", result, result), 0)
        rare = self("logical_or", self("logical_and", is_tiny, has_no_zero), overflowed)
        return self._code.except_where(rare, result, lambda: self._intrinsic("fma", x, y, z))

    def _exact_product(self, x: Vector, y: Vector) -> tuple[Vector, Vector]:
        """The rounded product and what it lacks, by Dekker's halves, whose products are exact."""

        def halves(whole: Vector) -> tuple[Vector, Vector]:
            scaled = self("multiply", whole, _SPLITTER)
            high = self("subtract", scaled, self("subtract", scaled, whole))
            return high, self("subtract", whole, high)

        product = self("multiply", x, y)
        error = self("negative", product)
        for pair in itertools.product(halves(x), halves(y)):
            error = self("add", error, self("multiply", *pair))
        return product, error

    def _exact_sum(self, x: Vector, y: Vector) -> tuple[Vector, Vector]:
        """The rounded sum and what it lacks: Knuth's TwoSum."""
        total = self("add", x, y)
        of_y = self("subtract", total, x)
        of_x = self("subtract", total, of_y)
        return total, self("add", self("subtract", x, of_x), self("subtract", y, of_y))

    def _sum_rounded_to_odd(self, x: Vector, y: Vector) -> Vector:
        """A float64 sum cut towards zero, with its last bit set if it is inexact.

        It is never a false tie, so rounding it again to fewer bits is as good as rounding once.
        """
        total, error = self._exact_sum(x, y)
        bits = self._convert("bitcast", total, INT64)
        inexact = self.cast(self("greater", self("absolute", error), 0), INT64)
        signs = self("bitwise_xor", bits, self._convert("bitcast", error, INT64))
        overshot = self("bitwise_and", self("right_shift", signs, 63), inexact)
        odd = self("bitwise_or", self("subtract", bits, overshot), inexact)
        return self._convert("bitcast", odd, FLOAT64)

    def _negative(self, x: Vector) -> Vector:
        return self._like(x, f"fneg {x}") if x.dtype.kind == "f" else self("subtract", 0, x)

    def _absolute(self, x: Vector) -> Vector:
        if x.dtype.kind == "f":
            return self._intrinsic("fabs", x)
        return self("maximum", x, self("negative", x))

    def _invert(self, x: Vector) -> Vector:
        return self("bitwise_xor", x, 1 if x.dtype == BOOL else -1)

    def _logical_not(self, x: Vector) -> Vector:
        return self("equal", x, 0)

    def _isnan(self, x: Vector) -> Vector:
        return self("not_equal", x, x)

    def _maximum(self, x: Vector, y: Vector) -> Vector:
        return self._extreme("greater", x, y)

    def _minimum(self, x: Vector, y: Vector) -> Vector:
        return self._extreme("less", x, y)

    def _extreme(self, relation: str, x: Vector, y: Vector) -> Vector:
        """As in NumPy, a NaN on either side wins."""
        best = self("select", self(relation, y, x), y, x)
        return self("select", self("isnan", y), y, best) if x.dtype.kind == "f" else best

    def _exp(self, x: Vector) -> Vector:
        n, r = self._reduce(self("minimum", self("maximum", x, -105), 89))
        # Two factors, since 2^n alone may be out of range where the result is not.
        twice_biased = self("subtract", n, _bits(_ROUNDER) - 2 * _EXPONENT_BIAS)
        half = self("right_shift", twice_biased, 1)
        scaled = self("multiply", self._polynomial(r, [1, 1, *_EXP_SERIES]), self._two_to(half))
        return self("multiply", scaled, self._two_to(self("subtract", twice_biased, half)))

    def _sigmoid(self, x: Vector) -> Vector:
        """Below about -88.4, 2^n overflows and the result is 0."""
        n, r = self._reduce(self("maximum", self("minimum", self("negative", x), 89), -80))
        power = self._polynomial(r, [1, 1, *_EXP_SERIES])
        return self("divide", 1, self("multiply_add", power, self._two_to(n), 1))

    def _tanh(self, x: Vector) -> Vector:
        """t / (t + 2) for t = e^2|x| - 1, which is formed without cancellation near 0."""
        size = self("minimum", self("absolute", x), 10)
        n, r = self._reduce(self("add", size, size))
        rest = self("multiply_add", self("multiply", r, r), self._polynomial(r, _EXP_SERIES), r)
        scale = self._two_to(n)
        t = self("multiply_add", scale, rest, self("subtract", scale, 1))
        return self("copysign", self("divide", t, self("add", t, 2)), x)

    def _reduce(self, x: Vector) -> tuple[Vector, Vector]:
        """For x = n ln 2 + r with r small: the bits of n + `_ROUNDER`, and r."""
        shifted = self("multiply_add", x, 1 / math.log(2), _ROUNDER)
        whole = self("subtract", shifted, _ROUNDER)
        r = self("multiply_add", whole, -_LN2_LOW, self("multiply_add", whole, -_LN2_HIGH, x))
        return self._convert("bitcast", shifted, INT32), r

    def _log(self, x: Vector) -> Vector:
        """n ln 2 + 2 artanh((m - 1) / (m + 1)), for x = 2^n m with m within a factor √2 of 1."""
        is_tiny = self("less", x, float(np.finfo(np.float32).tiny))
        normal = self("select", is_tiny, self("multiply", x, 2.0**_MANTISSA_BITS), x)
        bits = self._convert("bitcast", normal, INT32)
        n = self("right_shift", self("subtract", bits, _bits(math.sqrt(0.5))), _MANTISSA_BITS)
        reduced = self("subtract", bits, self("left_shift", n, _MANTISSA_BITS))
        m = self._convert("bitcast", reduced, FLOAT32)
        s = self("divide", self("subtract", m, 1), self("add", m, 1))
        series = self._polynomial(self("multiply", s, s), [2 / k for k in range(1, 11, 2)])
        whole = self.cast(self("select", is_tiny, self("subtract", n, _MANTISSA_BITS), n), FLOAT32)
        small = self("multiply_add", s, series, self("multiply", whole, _LN2_LOW))
        result = self("multiply_add", whole, _LN2_HIGH, small)
        result = self("select", self("less", x, math.inf), result, x)
        result = self("select", self("less", x, 0), math.nan, result)
        return self("select", self("equal", x, 0), -math.inf, result)

    def _wrap_angle(self, x: Vector) -> Vector:
        """Payne and Hanek's reduction: x times a piece of 1 / 2 pi is exact, as is its fraction."""

        def fraction(turns: Vector) -> Vector:
            return self("subtract", turns, self("rint", turns))

        def wrapped() -> Vector:
            turns = splat(0, FLOAT64, x.width)
            for end in range(_PIECE_BITS, 192 + _PIECE_BITS, _PIECE_BITS):
                piece = (_TURNS_IN_A_RADIAN << end >> 192) % (1 << _PIECE_BITS) / 2**end
                turns = fraction(self("add", turns, fraction(self("multiply", x, piece))))
            return self("multiply", turns, math.tau)

        is_wide = self("greater", self("absolute", x), _WIDEST_ANGLE)
        return self._code.except_where(is_wide, x, wrapped)

    def _polynomial(self, x: Vector, coefficients: Sequence[float]) -> Vector:
        *lower, highest = coefficients
        return functools.reduce(
            lambda total, coefficient: self("multiply_add", total, x, coefficient),
            reversed(lower),
            splat(highest, x.dtype, x.width),
        )

    def _two_to(self, biased: Vector) -> Vector:
        """2^n, from an integer whose low nine bits hold n plus the exponent's bias."""
        return self._convert("bitcast", self("left_shift", biased, _MANTISSA_BITS), FLOAT32)

    def _convert(self, conversion: str, x: Vector, dtype: DType) -> Vector:
        name = self._code.let(f"{conversion} {x} to {vector_type(dtype, x.width)}")
        return Vector(name, dtype, x.width)

    def _intrinsic(self, name: str, *operands: Vector) -> Vector:
        x = operands[0]
        function = f"@llvm.{name}.v{x.width}f{8 * x.dtype.itemsize}"
        return self._like(x, f"call {x.type} {function}({', '.join(map(str, operands))})")

    def _like(self, x: Vector, instruction: str) -> Vector:
        return attrs.evolve(x, name=self._code.let(instruction))


def _bits(number: float) -> int:
    return int(np.float32(number).view(np.int32))
