"""Arithmetic, logic and casts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from dataflow import ops
from dataflow.graph.folding import fold
from dataflow.graph.node import Value
from dataflow.graph.operator import constant
from dataflow.graph.symbols import dims_of
from dataflow.kernels.ir.sizes import Size, uncapped
from dataflow.onnx.model import OnnxNode, numpy_dtype
from dataflow.onnx.translate.registry import cast, known, translates, unsupported, widened
from dataflow.ops.ufuncs import FMOD
from dataflow.ops.varying import check_size

_DIRECT: dict[str, Callable[..., Value]] = {
    "Abs": ops.absolute,
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Add": ops.add,
    "And": ops.logical_and,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseNot": ops.invert,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": ops.arctan,
    "Atanh": np.arctanh,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Cosh": np.cosh,
    "Equal": ops.equal,
    "Erf": ops.erf,
    "Exp": ops.exp,
    "Expm1": ops.expm1,
    "Floor": ops.floor,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "IsNaN": ops.isnan,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Log": ops.log,
    "Log1p": ops.log1p,
    "Mul": ops.multiply,
    "Neg": ops.negative,
    "Not": ops.logical_not,
    "Or": ops.logical_or,
    "Reciprocal": ops.reciprocal,
    "Relu": ops.relu,
    "Round": ops.rint,
    "Sigmoid": ops.sigmoid,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sinh": np.sinh,
    "Sqrt": ops.sqrt,
    "Sub": ops.subtract,
    "Tan": np.tan,
    "Tanh": ops.tanh,
    "Where": ops.where,
    "Xor": ops.logical_xor,
}
_FOLDS = {"Max": ops.maximum, "Min": ops.minimum, "Sum": ops.add}


@translates(*_DIRECT)
def _direct(node: OnnxNode, *operands: Value) -> Value:
    return _DIRECT[node.schema.name](*_aligned(operands))


def _aligned(operands: Sequence[Value]) -> Sequence[Value]:
    """A table that was cut to the length of another operand must have been long enough.

    That is how positions and causal masks are exported. Past the table's end, the last row would
    be broadcast over all positions, or none would be left, and neither is what the model means.
    """
    if not any(None in x.shape for x in operands):
        return operands
    lengths = {(axis, n) for x in operands for axis, n in enumerate(dims_of(x), -x.ndim)}

    def checked(x: Value) -> Value:
        for axis, size in enumerate(dims_of(x), -x.ndim):
            if isinstance(size, Size) and (axis, whole := uncapped(size)) in lengths:
                subject = f"axis {axis + x.ndim} of a slice of a table"
                x = check_size(x, axis, whole, subject, "so the input is too long for the model")
        return x

    return list(map(checked, operands))


@translates("BitShift")
def _bit_shift(node: OnnxNode, x: Value, places: Value, *, direction: str) -> Value:
    if direction not in ("LEFT", "RIGHT"):
        raise unsupported(f"direction={direction!r}")
    return (ops.left_shift if direction == "LEFT" else ops.right_shift)(x, places)


@translates(*_FOLDS)
def _fold(node: OnnxNode, *operands: Value) -> Value:
    return functools.reduce(_FOLDS[node.schema.name], operands)


@translates("Mean")
def _mean(node: OnnxNode, *operands: Value) -> Value:
    return functools.reduce(ops.add, operands) / len(operands)


@translates("Div")
def _divide(node: OnnxNode, a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return a / b
    return (a - FMOD(a, b)) // b  # towards zero


@translates("Mod")
def _mod(node: OnnxNode, a: Value, b: Value, *, fmod: int) -> Value:
    return FMOD(a, b) if fmod else a % b


@translates("Pow")
def _power(node: OnnxNode, x: Value, exponent: Value) -> Value:
    if x.dtype.kind == "f":
        return x ** cast(exponent, x.dtype)
    if exponent.dtype.kind == "f":
        return cast(x**exponent, x.dtype)
    # Rounded towards zero, a negative power is 0, unless the base is 1 or -1.
    is_inverse = exponent < 0
    power = cast(x, np.int64) ** cast(ops.where(is_inverse, exponent & 1, exponent), np.int64)
    return cast(ops.where(is_inverse & (abs(x) != 1), 0, power), x.dtype)


@translates("IsInf")
def _is_infinite(node: OnnxNode, x: Value, *, detect_negative: int, detect_positive: int) -> Value:
    nothing = np.nan  # equals no element
    lowest = -np.inf if detect_negative else nothing
    highest = np.inf if detect_positive else nothing
    return (x == lowest) | (x == highest)


@translates("Clip")
def _clip(
    node: OnnxNode, x: Value, min: Value | float | None = None, max: Value | float | None = None
) -> Value:
    if x.dtype.kind != "f":
        return ops.clip(x, min, max)
    wide = widened(x)
    most = float(np.finfo(wide.dtype).max)  # a bound that is left out is finite
    return cast(
        ops.clip(wide, -most if min is None else min, most if max is None else max), x.dtype
    )


@translates("Identity")
def _identity(node: OnnxNode, x: Value) -> Value:
    return x


def _is_false(flag: Value) -> bool:
    decided = fold(flag)
    return decided is not None and not decided.any()


@translates("Dropout")
def _dropout(
    node: OnnxNode,
    x: Value,
    ratio: Value | float | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
) -> Sequence[Value]:
    if training_mode is not None and not _is_false(training_mode):
        raise unsupported("training mode")
    if not any(node.outputs[1:]):
        return (x,)
    return x, ops.ones_like(x, np.bool_ if node.schema.since_version >= 10 else None)


@translates("Cast")
def _cast(node: OnnxNode, x: Value, *, to: int) -> Value:
    return cast(x, numpy_dtype(to))


@translates("BitCast")
def _bit_cast(node: OnnxNode, x: Value, *, to: int) -> Value:
    if (dtype := numpy_dtype(to)).itemsize != x.dtype.itemsize:
        raise unsupported(f"reading {x.dtype} as {dtype}, which has another width,")
    return constant(known("input", x).view(dtype))


@translates("CastLike")
def _cast_like(node: OnnxNode, x: Value, like: Value) -> Value:
    return cast(x, like.dtype)
