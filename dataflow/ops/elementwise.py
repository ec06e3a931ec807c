"""Operators that work on each element alone, after broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from dataflow.graph.array_methods import plain_dtype
from dataflow.graph.gradient import flat, unchanged
from dataflow.graph.node import Node, Value
from dataflow.graph.operator import Operator, as_value
from dataflow.graph.registry import register
from dataflow.graph.types import TokenType
from dataflow.kernels.ir.builder import Builder, Tensor, broadcast_shapes
from dataflow.kernels.numpy import activations
from dataflow.ops import formulas, transcendental
from dataflow.ops.formulas import Formula
from dataflow.ops.rules import Operand, broadcast, checked_dtype, promoted, result_dtype


class Unary(Protocol):
    def __call__(self, x: Operand, *, name: str | None = None) -> Value: ...


class Binary(Protocol):
    def __call__(self, x1: Operand, x2: Operand, *, name: str | None = None) -> Value: ...


def _define(kernel: Callable[..., Any], ports: tuple[str, ...], **rules: Any) -> Operator:
    def infer(*types: TokenType) -> TokenType:
        shape = broadcast(*(type_.dims for type_ in types))
        return TokenType(shape, result_dtype(kernel, *(type_.dtype for type_ in types)))

    return register(Operator(kernel.__name__, ports, infer, kernel=kernel, **rules))


def working_dtype(kernel: Callable[..., Any], operands: Sequence[Value | Tensor]) -> np.dtype[Any]:
    """What NumPy converts the operands to. For a comparison, it is not the result's dtype."""
    dtypes = [operand.dtype for operand in operands]
    if isinstance(kernel, np.ufunc):
        return np.result_type(*kernel.resolve_dtypes((*dtypes, None))[:-1])
    return result_dtype(kernel, *dtypes)


def _lowering(kernel: Callable[..., Any], formula: Formula | None = None) -> dict[str, Any]:
    """An operator's rules for a formula, or for native code's own function of the same name."""
    chosen = formula or formulas.direct(kernel.__name__)

    def lower(builder: Builder, *operands: Tensor) -> Tensor:
        dtype = working_dtype(kernel, operands)
        return chosen.write(builder, *(builder.cast(operand, dtype) for operand in operands))

    def lowerable(node: Node) -> bool:
        return chosen.serves(working_dtype(kernel, node.inputs))

    return {"lower": lower, "lowerable": lowerable}


def _lower_power(builder: Builder, x: Tensor, exponent: Tensor) -> Tensor:
    result = formulas.power(exponent.known).write(builder, *promoted(builder, x, exponent))
    return builder.broadcast(result, broadcast_shapes(x.shape, exponent.shape))


def _power_is_lowerable(node: Node) -> bool:
    return formulas.power(node.inputs[1].known).serves(node.outputs[0].dtype)


def _lower_where(builder: Builder, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return builder.map("select", condition, *promoted(builder, x, y))


def _publish(function: Callable[..., Value], operator: Operator, doc: str | None = None) -> None:
    function.__name__ = function.__qualname__ = operator.name
    function.__doc__ = doc or f"`numpy.{operator.name}` of each token."


def _unary(
    kernel: Callable[..., Any],
    formula: Formula | None = None,
    doc: str | None = None,
    gradient: Callable[[Value, Value, Value], Value | None] | None = None,
) -> Unary:
    rule = None if gradient is None else lambda g, y, x: (gradient(g, y, x),)
    operator = _define(kernel, ("x",), gradient=rule, **_lowering(kernel, formula))

    def function(x: Operand, *, name: str | None = None) -> Value:
        return operator(x, name=name)

    _publish(function, operator, doc)
    return function


def _binary(kernel: Callable[..., Any], **rules: Any) -> Binary:
    operator = _define(kernel, ("x1", "x2"), **(_lowering(kernel) | rules))

    def function(x1: Operand, x2: Operand, *, name: str | None = None) -> Value:
        return operator(x1, x2, name=name)

    _publish(function, operator)
    return function


def _power_gradient(g: Value, y: Value, x: Value, exponent: Value) -> tuple[Value, Value]:
    """At 0 a root has no gradient, as for `sqrt`. Only a positive base gives the exponent one."""
    x, exponent = x.astype(y.dtype), exponent.astype(y.dtype)
    is_flat = (x == 0) & ((exponent >= 0) & (exponent < 1))
    slope = where(is_flat, 0, exponent * where(is_flat, 1, x) ** (exponent - 1))
    return g * slope, g * where(x <= 0, 0, y) * log(where(x <= 0, 1, x))


def _choice_gradient(g: Value, y: Value, x1: Value, x2: Value) -> tuple[Value, Value]:
    """At a tie, each gets half."""
    share = where(x1 == x2, g / 2, g)
    return where(x1 == y, share, 0), where(x2 == y, share, 0)


def _root_gradient(g: Value, y: Value, x: Value) -> Value:
    """It is 0 at 0, as for `abs`, so that the magnitude of silence does not give NaN."""
    return where(y == 0, 0, g / (2 * where(y == 0, 1, y)))


def _clip_gradient(g: Value, y: Value, x: Value, low: Value, high: Value) -> tuple[Value, ...]:
    raised, lowered = x < low, maximum(x, low) > high
    return where(raised | lowered, 0, g), where(raised & ~lowered, g, 0), where(lowered, g, 0)


def _steps(g: Value, y: Value, x: Value) -> None:
    """Flat between its jumps."""


add = _binary(np.add, gradient=lambda g, y, a, b: (g, g))
subtract = _binary(np.subtract, gradient=lambda g, y, a, b: (g, -g))
multiply = _binary(np.multiply, gradient=lambda g, y, a, b: (g * b, g * a))
divide = _binary(np.divide, widens_integers=True, gradient=lambda g, y, a, b: (g / b, -g * y / b))
floor_divide = _binary(
    np.floor_divide, **_lowering(np.floor_divide, formulas.FLOOR_DIVIDE), gradient=flat
)
remainder = _binary(
    np.remainder,
    **_lowering(np.remainder, formulas.REMAINDER),
    gradient=lambda g, y, a, b: (g, -g * (a // b)),
)
power = _binary(
    np.power, lower=_lower_power, lowerable=_power_is_lowerable, gradient=_power_gradient
)
maximum = _binary(np.maximum, gradient=_choice_gradient)
minimum = _binary(np.minimum, gradient=_choice_gradient)

negative = _unary(np.negative, gradient=lambda g, y, x: -g)
positive = _unary(np.positive, formulas.POSITIVE, gradient=lambda g, y, x: g)
absolute = _unary(np.absolute, gradient=lambda g, y, x: g * sign(x))
square = _unary(np.square, formulas.SQUARE, gradient=lambda g, y, x: g * (x + x))
sqrt = _unary(np.sqrt, gradient=_root_gradient)
reciprocal = _unary(np.reciprocal, formulas.RECIPROCAL, gradient=lambda g, y, x: -g * y * y)
exp = _unary(np.exp, gradient=lambda g, y, x: g * y)
log = _unary(np.log, gradient=lambda g, y, x: g / x)
log10 = _unary(np.log10, formulas.LOG10, gradient=lambda g, y, x: g / (x * math.log(10)))
log1p = _unary(np.log1p, formulas.LOG1P, gradient=lambda g, y, x: g / (1 + x))
tanh = _unary(np.tanh, gradient=lambda g, y, x: g * (1 - y * y))
expm1 = _unary(np.expm1, formulas.curve(transcendental.expm1), gradient=lambda g, y, x: g * exp(x))
sin = _unary(np.sin, formulas.curve(transcendental.sin), gradient=lambda g, y, x: g * cos(x))
cos: Unary = _unary(
    np.cos, formulas.curve(transcendental.cos), gradient=lambda g, y, x: -g * sin(x)
)
arctan = _unary(
    np.arctan,
    formulas.curve(transcendental.arctan),
    gradient=lambda g, y, x: g / (1 + x * x),
)
erf = _unary(
    activations.erf,
    formulas.curve(transcendental.erf, is_rough=True),
    doc="The error function.",
    gradient=lambda g, y, x: g * exp(-x * x) * (2 / math.sqrt(math.pi)),
)
rint = _unary(np.rint, gradient=_steps)
trunc = _unary(np.trunc, formulas.rounding("trunc"), gradient=_steps)
floor = _unary(np.floor, formulas.rounding("floor"), gradient=_steps)
ceil = _unary(np.ceil, formulas.rounding("ceil"), gradient=_steps)
sign: Unary = _unary(np.sign, formulas.SIGN, gradient=_steps)
isnan = _unary(np.isnan)
isfinite = _unary(np.isfinite, formulas.ISFINITE)
relu = _unary(
    activations.relu,
    formulas.RELU,
    doc="`maximum(x, 0)`.",
    gradient=lambda g, y, x: where(y > 0, g, 0),
)
sigmoid = _unary(
    activations.sigmoid, doc="`1 / (1 + exp(-x))`.", gradient=lambda g, y, x: g * y * (1 - y)
)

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
left_shift = _binary(np.left_shift, **_lowering(np.left_shift, formulas.shift("left_shift")))
right_shift = _binary(np.right_shift, **_lowering(np.right_shift, formulas.shift("right_shift")))
invert = _unary(np.invert)

WHERE = _define(
    np.where,
    ("condition", "x", "y"),
    lower=_lower_where,
    gradient=lambda g, y, mask, *_: (None, where(mask, g, 0), where(mask, 0, g)),
)
CLIP = _define(
    np.clip, ("x", "min", "max"), gradient=_clip_gradient, **_lowering(np.clip, formulas.CLIP)
)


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


def _filler(kernel: Callable[..., Any], fill: int) -> Operator:
    def infer(x: TokenType, *, dtype: Any) -> TokenType:
        return x if dtype is None else _retyped(x, dtype=dtype)

    def lower(builder: Builder, x: Tensor, *, dtype: Any) -> Tensor:
        return builder.constant(fill, x.dtype if dtype is None else dtype).broadcast_to(x.shape)

    return register(
        Operator(kernel.__name__, ("x",), infer, kernel=kernel, lower=lower, gradient=flat)
    )


IDENTITY = register(
    Operator(
        "identity",
        ("x",),
        lambda x: x,
        kernel=np.asarray,
        lower=lambda builder, x: x,
        gradient=unchanged,
    )
)
ASTYPE = register(
    Operator(
        "astype",
        ("x",),
        _retyped,
        kernel=lambda x, dtype: np.asarray(x).astype(dtype, copy=False),
        lower=Builder.cast,
        gradient=unchanged,
    )
)
STOP_GRADIENT = register(
    Operator(
        "stop_gradient",
        ("x",),
        lambda x: x,
        kernel=lambda x: np.asarray(x).view(),  # a tape would know the array itself
        lower=lambda builder, x: x,
        gradient=flat,
    )
)
ZEROS_LIKE = _filler(np.zeros_like, 0)
ONES_LIKE = _filler(np.ones_like, 1)


def identity(x: Operand, *, name: str | None = None) -> Value:
    """Each token, unchanged."""
    return IDENTITY(x, name=name)


def stop_gradient(x: Operand, *, name: str | None = None) -> Value:
    """Each token, unchanged. No gradient passes back through it."""
    return STOP_GRADIENT(x, name=name)


def astype(x: Operand, dtype: DTypeLike, *, name: str | None = None) -> Value:
    """Each token, converted as `numpy.astype` does."""
    return ASTYPE(x, name=name, dtype=plain_dtype(dtype))


def zeros_like(x: Operand, dtype: DTypeLike | None = None, *, name: str | None = None) -> Value:
    """Zeros in the shape of each token."""
    return ZEROS_LIKE(x, name=name, dtype=plain_dtype(dtype))


def ones_like(x: Operand, dtype: DTypeLike | None = None, *, name: str | None = None) -> Value:
    """Ones in the shape of each token."""
    return ONES_LIKE(x, name=name, dtype=plain_dtype(dtype))
