"""Arithmetic, logic and casts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from dataflow import ops
from dataflow.graph.value import Value
from dataflow.onnx.model import OnnxNode, numpy_dtype
from dataflow.onnx.translate.registry import cast, known, translates, unsupported

_DIRECT: dict[str, Callable[..., Value]] = {
    "Abs": ops.absolute,
    "Add": ops.add,
    "And": ops.logical_and,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseNot": ops.invert,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Equal": ops.equal,
    "Exp": ops.exp,
    "Floor": ops.floor,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "IsNaN": ops.isnan,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Log": ops.log,
    "Mul": ops.multiply,
    "Neg": ops.negative,
    "Not": ops.logical_not,
    "Or": ops.logical_or,
    "Reciprocal": ops.reciprocal,
    "Relu": ops.relu,
    "Sigmoid": ops.sigmoid,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sqrt": ops.sqrt,
    "Sub": ops.subtract,
    "Tanh": ops.tanh,
    "Where": ops.where,
    "Xor": ops.logical_xor,
}
_FOLDS = {"Max": ops.maximum, "Min": ops.minimum, "Sum": ops.add}


@translates(*_DIRECT)
def _direct(node: OnnxNode, *operands: Value) -> Value:
    return _DIRECT[node.schema.name](*operands)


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
    return (a - _truncated_remainder(a, b)) // b  # towards zero


@translates("Mod")
def _mod(node: OnnxNode, a: Value, b: Value, *, fmod: int) -> Value:
    return _truncated_remainder(a, b) if fmod else a % b


def _truncated_remainder(a: Value, b: Value) -> Value:
    """C's remainder, which has the sign of `a`."""
    if a.dtype.kind == "f":
        return ops.sign(a) * (abs(a) % abs(b))
    floored = a % b
    return ops.where((floored != 0) & ((a < 0) != (b < 0)), floored - b, floored)


@translates("Pow")
def _power(node: OnnxNode, x: Value, exponent: Value) -> Value:
    if x.dtype.kind == "f":
        return x ** cast(exponent, x.dtype)
    return cast(x**exponent, x.dtype)


@translates("IsInf")
def _is_infinite(node: OnnxNode, x: Value, *, detect_negative: int, detect_positive: int) -> Value:
    nothing = np.nan  # equals no element
    lowest, highest = (
        -np.inf if detect_negative else nothing,
        np.inf if detect_positive else nothing,
    )
    return (x == lowest) | (x == highest)


@translates("Clip")
def _clip(
    node: OnnxNode, x: Value, min: Value | float | None = None, max: Value | float | None = None
) -> Value:
    return ops.clip(x, min, max)


@translates("Identity")
def _identity(node: OnnxNode, x: Value) -> Value:
    return x


@translates("Dropout")
def _dropout(
    node: OnnxNode,
    x: Value,
    ratio: Value | float | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
) -> Sequence[Value]:
    if training_mode is not None and known("training_mode", training_mode).any():
        raise unsupported("training mode")
    if not any(node.outputs[1:]):
        return (x,)
    return x, ops.ones_like(x, np.bool_ if node.schema.since_version >= 10 else None)


@translates("Cast")
def _cast(node: OnnxNode, x: Value, *, to: int) -> Value:
    return cast(x, numpy_dtype(to))


@translates("CastLike")
def _cast_like(node: OnnxNode, x: Value, like: Value) -> Value:
    return cast(x, like.dtype)
