"""Translators by operator name.

A translator takes the file's node, its inputs by position (None where one is left out) and its
attributes by keyword, and returns a value or a sequence of them. Many attributes became inputs in
later opsets under the same name, so one parameter serves both. An attribute that the signature
does not name is refused, unless it has its default.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.types import Array
from dataflow.graph.value import Value

Translator: TypeAlias = Callable[..., Value | Sequence[Value]]
Integers: TypeAlias = Value | Sequence[int]
"""An input in some opsets and an attribute in others."""

TRANSLATORS: dict[str, Translator] = {}

_T = TypeVar("_T", bound=Translator)


def translates(*operators: str) -> Callable[[_T], _T]:
    def register(translator: _T) -> _T:
        TRANSLATORS.update(dict.fromkeys(operators, translator))
        return translator

    return register


def known(what: str, operand: Any) -> Array:
    """The array behind an attribute, or behind an input that must not depend on any token."""
    if not isinstance(operand, Value):
        return np.asarray(operand)
    if operand.known is None:
        raise GraphError(
            f"its {what} must be known when the graph is built, but it depends on the tokens; "
            "bind the input that decides it with constants= or --set, or give the model "
            "inputs of fixed shape"
        )
    return operand.known


def integers(what: str, operand: Integers) -> list[int]:
    return [int(each) for each in known(what, operand).flat]


def axis_of(x: Value, axis: int) -> int:
    if not -x.ndim <= axis < x.ndim:
        raise GraphError(f"axis {axis} is out of range for {x.type}; check the input's shape")
    return axis % x.ndim


def size_of(x: Value, axis: int) -> int:
    size = x.shape[axis]
    if size is None:
        raise GraphError(
            f"it needs the size of axis {axis} of {x.type}; give the model inputs of fixed shape"
        )
    return size


def unsupported(what: str) -> GraphError:
    return GraphError(f"{what} is not supported; export the model without it")


def cast(x: Value, dtype: np.dtype[Any]) -> Value:
    return x if x.dtype == dtype else ops.astype(x, dtype)
