"""A value: the tokens that one output port will carry. It takes NumPy's operators and indexing."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import attrs
import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.registry import OPERATORS
from dataflow.graph.types import Array, Shape, TokenType

if TYPE_CHECKING:
    from dataflow.graph.node import Node


def _unary(operator: str) -> Callable[[Value], Value]:
    return lambda value: OPERATORS[operator](value)


def _binary(operator: str) -> Callable[[Value, Any], Value]:
    return lambda value, other: OPERATORS[operator](value, other)


def _reflected(operator: str) -> Callable[[Value, Any], Value]:
    return lambda value, other: OPERATORS[operator](other, value)


@attrs.define(eq=False, repr=False)
class Value:
    """The tokens that one output port of a node will carry, with their `shape` and `dtype`."""

    node: Node
    index: int
    type: TokenType
    known: Array | None = None
    """The array that every token equals, if it is known already. It says nothing of their count."""

    @property
    def shape(self) -> Shape:
        return self.type.dims

    @property
    def dtype(self) -> Any:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def path(self) -> str:
        """The node's path, with the port's name if the node has several."""
        ports = self.node.operator.outputs
        return self.node.path if len(ports) == 1 else f"{self.node.path}.{ports[self.index]}"

    @property
    def is_delayed(self) -> bool:
        """Whether this is a Memorize's `previous`, the one kind of edge that may close a cycle."""
        return self.index == self.node.operator.delayed_output

    __add__, __radd__ = _binary("add"), _reflected("add")
    __sub__, __rsub__ = _binary("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _binary("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _binary("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _binary("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _binary("power"), _reflected("power")
    __matmul__, __rmatmul__ = _binary("matmul"), _reflected("matmul")
    __and__, __rand__ = _binary("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _binary("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _binary("bitwise_xor"), _reflected("bitwise_xor")
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __neg__, __abs__, __invert__ = _unary("negative"), _unary("absolute"), _unary("invert")
    __eq__ = _binary("equal")  # type: ignore[assignment]
    __ne__ = _binary("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Value:
        if method != "__call__" or options or ufunc.__name__ not in OPERATORS:
            self._refuse(f"numpy.{ufunc.__name__}", "use dataflow.ops, or a @df.operator function")
        return OPERATORS[ufunc.__name__](*inputs)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        self._refuse("a NumPy function", "use dataflow.ops, or a @df.operator function")

    def __bool__(self) -> NoReturn:
        self._refuse("`if`, `and`, `or` or `not`", "use ops.where, &, | or ~")

    def __iter__(self) -> NoReturn:
        self._refuse("iteration or unpacking", "index it, or use ops.split or flow.pop")

    def _refuse(self, use: str, remedy: str) -> NoReturn:
        raise GraphError(
            f"{use} needs data, but {self.path!r} is a value of a graph, "
            f"which has none until a stream runs; {remedy}"
        )

    def __repr__(self) -> str:
        return f"<Value {self.path}: {self.type}>"
