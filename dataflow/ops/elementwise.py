"""Operators that work on each element alone, after broadcasting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from dataflow.graph.operator import Operator, as_value
from dataflow.graph.registry import register
from dataflow.graph.types import TokenType
from dataflow.graph.value import Value, plain_dtype
from dataflow.kernels.numpy import activations
from dataflow.ops.rules import Operand, broadcast, checked_dtype, result_dtype


class Unary(Protocol):
    def __call__(self, x: Operand, *, name: str | None = None) -> Value: ...


class Binary(Protocol):
    def __call__(self, x1: Operand, x2: Operand, *, name: str | None = None) -> Value: ...


def _define(kernel: Callable[..., Any], ports: tuple[str, ...], **rules: Any) -> Operator:
    def infer(*types: TokenType) -> TokenType:
        return TokenType(broadcast(*(t.dims for t in types)), result_dtype(kernel, *types))

    return register(Operator(kernel.__name__, ports, infer, kernel=kernel, **rules))


def _publish(function: Callable[..., Value], operator: Operator, doc: str | None = None) -> None:
    function.__name__ = function.__qualname__ = operator.name
    function.__doc__ = doc or f"`numpy.{operator.name}` of each token."


def _unary(kernel: Callable[..., Any], doc: str | None = None, **rules: Any) -> Unary:
    operator = _define(kernel, ("x",), **rules)

    def function(x: Operand, *, name: str | None = None) -> Value:
        return operator(x, name=name)

    _publish(function, operator, doc)
    return function


def _binary(kernel: Callable[..., Any], **rules: Any) -> Binary:
    operator = _define(kernel, ("x1", "x2"), **rules)

    def function(x1: Operand, x2: Operand, *, name: str | None = None) -> Value:
        return operator(x1, x2, name=name)

    _publish(function, operator)
    return function


add = _binary(np.add)
subtract = _binary(np.subtract)
multiply = _binary(np.multiply)
divide = _binary(np.divide, widens_integers=True)
floor_divide = _binary(np.floor_divide)
remainder = _binary(np.remainder)
power = _binary(np.power)
maximum = _binary(np.maximum)
minimum = _binary(np.minimum)

negative = _unary(np.negative)
positive = _unary(np.positive)
absolute = _unary(np.absolute)
square = _unary(np.square)
sqrt = _unary(np.sqrt)
reciprocal = _unary(np.reciprocal)
exp = _unary(np.exp)
log = _unary(np.log)
log10 = _unary(np.log10)
log1p = _unary(np.log1p)
tanh = _unary(np.tanh)
sin = _unary(np.sin)
cos = _unary(np.cos)
floor = _unary(np.floor)
ceil = _unary(np.ceil)
sign = _unary(np.sign)
isnan = _unary(np.isnan)
isfinite = _unary(np.isfinite)
relu = _unary(activations.relu, "`maximum(x, 0)`.")
sigmoid = _unary(activations.sigmoid, "`1 / (1 + exp(-x))`.")

equal = _binary(np.equal, widens_integers=True)
not_equal = _binary(np.not_equal, widens_integers=True)
less = _binary(np.less, widens_integers=True)
less_equal = _binary(np.less_equal, widens_integers=True)
greater = _binary(np.greater, widens_integers=True)
greater_equal = _binary(np.greater_equal, widens_integers=True)

logical_and = _binary(np.logical_and)
logical_or = _binary(np.logical_or)
logical_xor = _binary(np.logical_xor)
logical_not = _unary(np.logical_not)
bitwise_and = _binary(np.bitwise_and)
bitwise_or = _binary(np.bitwise_or)
bitwise_xor = _binary(np.bitwise_xor)
invert = _unary(np.invert)

WHERE = _define(np.where, ("condition", "x", "y"))
CLIP = _define(np.clip, ("x", "min", "max"))


def where(condition: Operand, x: Operand, y: Operand, *, name: str | None = None) -> Value:
    """Elements of `x` where `condition` holds, and of `y` elsewhere."""
    mask = as_value(condition)
    # As a bool, the condition has no say in the dtype of Python numbers beside it.
    return WHERE(mask if mask.dtype == np.bool_ else astype(mask, np.bool_), x, y, name=name)


def clip(x: Operand, min: Operand = None, max: Operand = None, *, name: str | None = None) -> Value:
    """`x`, held between two bounds. None is no bound."""
    if min is None:
        return identity(x, name=name) if max is None else minimum(x, max, name=name)
    return maximum(x, min, name=name) if max is None else CLIP(x, min, max, name=name)


def _retyped(x: TokenType, *, dtype: Any) -> TokenType:
    return TokenType(x.shape, checked_dtype(dtype))


def _like(x: TokenType, *, dtype: Any) -> TokenType:
    return x if dtype is None else _retyped(x, dtype=dtype)


IDENTITY = register(Operator("identity", ("x",), lambda x: x, kernel=np.asarray))
ASTYPE = register(
    Operator(
        "astype", ("x",), _retyped, kernel=lambda x, dtype: np.asarray(x).astype(dtype, copy=False)
    )
)
ZEROS_LIKE = register(Operator("zeros_like", ("x",), _like, kernel=np.zeros_like))
ONES_LIKE = register(Operator("ones_like", ("x",), _like, kernel=np.ones_like))


def identity(x: Operand, *, name: str | None = None) -> Value:
    """Each token, unchanged."""
    return IDENTITY(x, name=name)


def astype(x: Operand, dtype: DTypeLike, *, name: str | None = None) -> Value:
    """Each token, converted as `numpy.astype` does."""
    return ASTYPE(x, name=name, dtype=plain_dtype(dtype))


def zeros_like(x: Operand, dtype: DTypeLike | None = None, *, name: str | None = None) -> Value:
    """Zeros in the shape of each token."""
    return ZEROS_LIKE(x, name=name, dtype=plain_dtype(dtype))


def ones_like(x: Operand, dtype: DTypeLike | None = None, *, name: str | None = None) -> Value:
    """Ones in the shape of each token."""
    return ONES_LIKE(x, name=name, dtype=plain_dtype(dtype))
