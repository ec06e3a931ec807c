"""The elementwise functions, on vectors.

They use only operations that IEEE 754 defines to the bit, and no fast-math flag, so every processor
gives the same result. exp, log, tanh and sigmoid are series in such operations, good to 4 ulp.
A processor with no fused multiply-add gets the same bits from plain sums and products.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction

import attrs
import numpy as np

from dataflow.kernels.cpu import halves
from dataflow.kernels.cpu.llvm_text import Function, Vector, splat, vector_type
from dataflow.kernels.cpu.target import Target
from dataflow.kernels.ir.instructions import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    NARROW,
    UINT8,
    DType,
)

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

_MANTISSA_BITS = 23
_WIDEST_ANGLE = 2.0**44
_TURN_PLACES = 192
"""Of 1 / 2 pi: enough to wrap any float32. A float64 needs `_DOUBLE_TURN_PLACES`."""
_DOUBLE_TURN_PLACES = 1152
_PIECE_BITS = 29
"""So many bits times a float32's 24 fit a float64 exactly."""
_KEPT_OF_LOW_WORD = 3
"""Of a float64's last 32 bits, those that a float32 has too."""
_SPLITTER = 2.0**27 + 1


@attrs.frozen
class _Precision:
    """What exp, log and their kin need to know of a float dtype."""

    integer: DType
    mantissa_bits: int
    bias: int
    ln2: tuple[float, float]
    """The nearest float, and what it lacks."""
    exp_series: tuple[float, ...]
    """(e^r - 1 - r) / r^2, for |r| <= ln 2 / 2."""
    log_terms: int
    exp_range: tuple[float, float]
    """Below it e^x is 0, and above it infinite."""
    saturation: float
    """From here on, tanh is 1."""

    @property
    def rounder(self) -> float:
        """Adding this to a small float rounds it, and the low bits then hold it as an exponent."""
        return 1.5 * 2.0**self.mantissa_bits + self.bias


_LN2 = float(np.float32(math.log(2)))
_PRECISIONS = {
    FLOAT32: _Precision(
        INT32,
        _MANTISSA_BITS,
        bias=127,
        ln2=(_LN2, math.log(2) - _LN2),
        # Fitted for the least worst error relative to e^r - 1.
        exp_series=(0.499999981, 0.166665432, 0.0416672018, 0.00836658034, 0.00138825101),
        log_terms=5,
        exp_range=(-105, 89),
        saturation=10,
    ),
    FLOAT64: _Precision(
        INT64,
        52,
        bias=1023,
        ln2=(math.log(2), 2.3190468138462996e-17),
        exp_series=tuple(1 / math.factorial(k) for k in range(2, 14)),
        log_terms=11,
        exp_range=(-746, 710),
        saturation=20,
    ),
}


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
        if x.dtype == FLOAT16:
            return self.cast(halves.widened(self._code, self, self._target, x), dtype)
        if dtype == FLOAT16:
            return halves.narrowed(self._code, self, self._target, self.cast(x, FLOAT32))
        if x.dtype in NARROW:
            return self.cast(self._convert("zext" if x.dtype == UINT8 else "sext", x, INT32), dtype)
        if dtype in NARROW:
            return self._convert("trunc", self.cast(x, INT32), dtype)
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
        p = _PRECISIONS[x.dtype]
        # A product that underflows takes the processor a hundred cycles, and masked scores all do.
        vanishes = self("less", x, p.exp_range[0])
        n, r = self._reduce(self("minimum", self("select", vanishes, 0, x), p.exp_range[1]))
        # Two factors, since 2^n alone may be out of range where the result is not.
        twice_biased = self("subtract", n, _bits(p.rounder, x.dtype) - 2 * p.bias)
        half = self("right_shift", twice_biased, 1)
        scaled = self("multiply", self._polynomial(r, [1, 1, *p.exp_series]), self._two_to(half))
        result = self("multiply", scaled, self._two_to(self("subtract", twice_biased, half)))
        return self("select", vanishes, 0, result)

    def _sigmoid(self, x: Vector) -> Vector:
        """Where the result would be subnormal, 2^n may overflow, and then it is 0."""
        p = _PRECISIONS[x.dtype]
        exponent = self("minimum", self("negative", x), p.exp_range[1])
        n, r = self._reduce(self("maximum", exponent, -80))
        power = self._polynomial(r, [1, 1, *p.exp_series])
        return self("divide", 1, self("multiply_add", power, self._two_to(n), 1))

    def _tanh(self, x: Vector) -> Vector:
        """t / (t + 2) for t = e^2|x| - 1, which is formed without cancellation near 0."""
        p = _PRECISIONS[x.dtype]
        size = self("minimum", self("absolute", x), p.saturation)
        n, r = self._reduce(self("add", size, size))
        rest = self("multiply_add", self("multiply", r, r), self._polynomial(r, p.exp_series), r)
        scale = self._two_to(n)
        t = self("multiply_add", scale, rest, self("subtract", scale, 1))
        return self("copysign", self("divide", t, self("add", t, 2)), x)

    def _reduce(self, x: Vector) -> tuple[Vector, Vector]:
        """For x = n ln 2 + r with r small: the bits of n + the rounder, and r."""
        p = _PRECISIONS[x.dtype]
        shifted = self("multiply_add", x, 1 / math.log(2), p.rounder)
        whole = self("subtract", shifted, p.rounder)
        r = self("multiply_add", whole, -p.ln2[1], self("multiply_add", whole, -p.ln2[0], x))
        return self._convert("bitcast", shifted, p.integer), r

    def _log(self, x: Vector) -> Vector:
        """n ln 2 + 2 artanh((m - 1) / (m + 1)), for x = 2^n m with m within a factor √2 of 1."""
        p = _PRECISIONS[x.dtype]
        is_tiny = self("less", x, float(np.finfo(x.dtype).tiny))
        normal = self("select", is_tiny, self("multiply", x, 2.0**p.mantissa_bits), x)
        bits = self._convert("bitcast", normal, p.integer)
        above_least = self("subtract", bits, _bits(math.sqrt(0.5), x.dtype))
        n = self("right_shift", above_least, p.mantissa_bits)
        reduced = self("subtract", bits, self("left_shift", n, p.mantissa_bits))
        m = self._convert("bitcast", reduced, x.dtype)
        s = self("divide", self("subtract", m, 1), self("add", m, 1))
        terms = [2 / (2 * k + 1) for k in range(p.log_terms)]
        series = self._polynomial(self("multiply", s, s), terms)
        exponent = self("select", is_tiny, self("subtract", n, p.mantissa_bits), n)
        whole = self.cast(self.cast(exponent, INT32), x.dtype)
        small = self("multiply_add", s, series, self("multiply", whole, p.ln2[1]))
        result = self("multiply_add", whole, p.ln2[0], small)
        result = self("select", self("less", x, math.inf), result, x)
        result = self("select", self("less", x, 0), math.nan, result)
        return self("select", self("equal", x, 0), -math.inf, result)

    def _wrap_angle(self, x: Vector) -> Vector:
        """Payne and Hanek's reduction: x times a piece of 1 / 2 pi is exact, as is its fraction."""

        def products() -> Iterator[Vector]:
            return (self("multiply", x, float(piece)) for piece in _pieces(_TURN_PLACES))

        return self._wrapped(x, products)

    def _wrap_double_angle(self, x: Vector) -> Vector:
        """The same for any float64, whose products need a second word to be exact.

        The last pieces are too small for a float64, so x is scaled down and they up.
        """

        def products() -> Iterator[Vector]:
            scaled = self("multiply", x, 2.0**-256)
            for piece in _pieces(_DOUBLE_TURN_PLACES):
                factor = float(piece * 2**256)
                high = self("multiply", scaled, factor)
                yield from (high, self("multiply_add", scaled, factor, self("negative", high)))

        return self._wrapped(x, products)

    def _wrapped(self, x: Vector, products: Callable[[], Iterator[Vector]]) -> Vector:
        def fraction(turns: Vector) -> Vector:
            return self("subtract", turns, self("rint", turns))

        def wrapped() -> Vector:
            turns = splat(0, FLOAT64, x.width)
            for product in products():
                turns = fraction(self("add", turns, fraction(product)))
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
        """2^n, from an integer whose low bits hold n plus the exponent's bias, and a 0 above."""
        dtype = FLOAT32 if biased.dtype == INT32 else FLOAT64
        shifted = self("left_shift", biased, _PRECISIONS[dtype].mantissa_bits)
        return self._convert("bitcast", shifted, dtype)

    def _convert(self, conversion: str, x: Vector, dtype: DType) -> Vector:
        name = self._code.let(f"{conversion} {x} to {vector_type(dtype, x.width)}")
        return Vector(name, dtype, x.width)

    def _intrinsic(self, name: str, *operands: Vector) -> Vector:
        x = operands[0]
        function = f"@llvm.{name}.v{x.width}f{8 * x.dtype.itemsize}"
        return self._like(x, f"call {x.type} {function}({', '.join(map(str, operands))})")

    def _like(self, x: Vector, instruction: str) -> Vector:
        return attrs.evolve(x, name=self._code.let(instruction))


def _bits(number: float, dtype: DType) -> int:
    return int(np.array(number, dtype).view(_PRECISIONS[dtype].integer))


@functools.cache
def _pieces(places: int) -> list[Fraction]:
    """1 / 2 pi to so many binary places, in pieces of `_PIECE_BITS`. Pi is by Machin's formula."""
    one = 1 << (places + 64)

    def arctan_of_inverse(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(places // 2))

    turns = (one << places) // (32 * arctan_of_inverse(5) - 8 * arctan_of_inverse(239))
    ends = range(_PIECE_BITS, places + _PIECE_BITS, _PIECE_BITS)
    return [Fraction((turns << end >> places) % (1 << _PIECE_BITS), 2**end) for end in ends]
