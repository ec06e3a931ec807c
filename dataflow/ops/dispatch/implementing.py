"""How an implementation of a NumPy function is registered, and what the implementations share.

An implementation has NumPy's names for the parameters that it supports, and builds nodes that give
NumPy's result in NumPy's dtype. An argument that it does not name is refused, and never ignored.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.array_methods import FUNCTIONS, PYTHON_NODE, holds_values, numpy_name
from dataflow.graph.names import user_line
from dataflow.graph.node import Value
from dataflow.graph.operator import as_value
from dataflow.ops.shape import shape

_F = TypeVar("_F", bound=Callable[..., Any])
_WITHOUT_EFFECT = {"out": (None,), "order": (None, "C"), "subok": (True, False)}
"""Tokens are in row-major order, and of no subclass."""


class NoImplementation(Exception):
    """An implementation cannot do this. The message is completed with the function and the line."""


def implements(*functions: Callable[..., Any] | str) -> Callable[[_F], _F]:
    def register(implementation: _F) -> _F:
        for function in functions:
            name = function if isinstance(function, str) else numpy_name(function)
            FUNCTIONS[name] = _checked(name, implementation)
        return implementation

    return register


def _checked(name: str, implementation: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        given = {key: each for key, each in kwargs.items() if not _has_no_effect(key, each)}
        try:
            return implementation(*args, **given)
        except NoImplementation as error:
            problem = f"{error} is not supported on a graph's values; {PYTHON_NODE}"
        except AttributeError:
            if not (untyped := [x for x in args if isinstance(x, Value) and not x.type.is_array]):
                raise
            problem = f"expected an array, got {untyped[0].type}; declare its shape= and dtype="
        except (TypeError, ValueError, IndexError) as error:
            problem = _misfit(implementation, args, given) or f"{error}; check its arguments"
        raise GraphError(f"{name} ({user_line()}): {problem}")

    return call


def _has_no_effect(key: str, argument: Any) -> bool:
    return isinstance(argument, str | bool | None) and argument in _WITHOUT_EFFECT.get(key, ())


def _misfit(implementation: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> str | None:
    signature = inspect.signature(implementation)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        remedy = "use its result, since tokens never change" if "out" in kwargs else PYTHON_NODE
        return (
            f"on a graph's values it takes ({', '.join(signature.parameters)}): {error}; {remedy}"
        )
    return None


def array(operand: Any, dtype: Any = None) -> Value:
    """As `numpy.asarray`, for which a Python float is a float64."""
    value = as_value(operand if holds_values(operand) else _numbers(operand))
    return value if dtype is None or value.dtype == dtype else value.astype(dtype)


def _numbers(operand: Any) -> Any:
    numbers = np.asanyarray(operand)
    if numbers.dtype.kind not in "biufc":
        raise TypeError(f"expected a value, an array or numbers, got {type(operand).__name__}")
    return numbers


def promotable(operand: Any) -> Any:
    """As a ufunc's operand: a Python number takes the dtype beside it, and a list does not."""
    return operand if type(operand) in (int, float, complex) else array(operand)


def floats(operand: Any) -> Value:
    x = array(operand)
    return x if x.dtype.kind in "fc" else x.astype(np.float64)


def length(x: Value, axis: int = 0) -> int:
    size = x.shape[axis]
    if size is None:
        raise NoImplementation(f"a size that varies, as in {x.type},")
    return size


def count(x: Value, axis: int = 0) -> Any:
    """The size of an axis: a number, or a value where it varies."""
    return shape(x)[axis] if x.shape[axis] is None else x.shape[axis]


def sizes(x: Value) -> tuple[int, ...]:
    return tuple(length(x, axis) for axis in range(x.ndim))


def setting(what: str, argument: Any) -> Any:
    """An argument that decides which nodes are built."""
    if isinstance(argument, Value) and argument.known is not None:
        return argument.known
    if holds_values(argument):
        raise NoImplementation(f"{what} that depends on the tokens")
    return argument


def cut(x: Value, axis: int, part: int | slice | None) -> Value:
    """Index one axis."""
    return x[(*[slice(None)] * np.lib.array_utils.normalize_axis_index(axis, x.ndim), part)]
