"""Operators that combine the elements along some axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.types import TokenType
from dataflow.graph.value import Value, plain
from dataflow.kernels.numpy import activations
from dataflow.ops.rules import Axes, Operand, axes_in, axis_in, result_dtype


class Reduction(Protocol):
    def __call__(
        self,
        x: Operand,
        axis: Axes | None = None,
        *,
        keepdims: bool = False,
        name: str | None = None,
    ) -> Value: ...


def _reduction(
    kernel: Callable[..., Any], *, picks: bool = False, one_axis: bool = False, **rules: Any
) -> Reduction:
    """A reduction that `picks` one of the elements needs there to be some."""

    def infer(x: TokenType, *, axis: Any, keepdims: bool) -> TokenType:
        rank = len(x.dims)
        axes = (axis_in(rank, axis),) if one_axis and axis is not None else axes_in(rank, axis)
        if picks and 0 in [x.dims[each] for each in axes]:
            raise GraphError(f"expected elements to choose from, got {x}; reduce another axis")
        dims = [1 if i in axes else n for i, n in enumerate(x.dims) if keepdims or i not in axes]
        return TokenType(tuple(dims), result_dtype(kernel, x))

    operator = register(Operator(kernel.__name__, ("x",), infer, kernel=kernel, **rules))

    def function(
        x: Operand, axis: Axes | None = None, *, keepdims: bool = False, name: str | None = None
    ) -> Value:
        return operator(x, name=name, axis=plain(axis), keepdims=bool(keepdims))

    function.__name__ = function.__qualname__ = operator.name
    function.__doc__ = f"`numpy.{operator.name}` of each token, along `axis` or over all of it."
    return function


sum = _reduction(np.sum)
prod = _reduction(np.prod)
mean = _reduction(np.mean)
max = _reduction(np.max, picks=True)
min = _reduction(np.min, picks=True)
any = _reduction(np.any)
all = _reduction(np.all)
argmax = _reduction(np.argmax, picks=True, one_axis=True)
argmin = _reduction(np.argmin, picks=True, one_axis=True)


def _infer_softmax(x: TokenType, *, axis: Any) -> TokenType:
    axes_in(len(x.dims), axis)
    return TokenType(x.shape, result_dtype(np.exp, x))


SOFTMAX = register(Operator("softmax", ("x",), _infer_softmax, kernel=activations.softmax))


def softmax(x: Operand, axis: Axes | None = -1, *, name: str | None = None) -> Value:
    """`exp(x)`, scaled to sum to 1 along `axis`. Large elements do not overflow."""
    return SOFTMAX(x, name=name, axis=plain(axis))
