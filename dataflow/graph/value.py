"""A value: the tokens that one output port will carry. It takes NumPy's operators and indexing."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import attrs
import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.names import user_line
from dataflow.graph.registry import OPERATORS
from dataflow.graph.types import Array, Shape, TokenType

if TYPE_CHECKING:
    from dataflow.graph.node import Node

ELLIPSIS, INDICES = "...", "indices"
"""In an index written as plain data: `...`, and the place of an array of integers."""


def _unary(operator: str) -> Callable[[Value], Value]:
    return lambda value: OPERATORS[operator](value)


def _binary(operator: str) -> Callable[[Value, Any], Value]:
    return lambda value, other: OPERATORS[operator](value, other)


def _reflected(operator: str) -> Callable[[Value, Any], Value]:
    return lambda value, other: OPERATORS[operator](other, value)


def _reduction(operator: str) -> Callable[..., Value]:
    def method(value: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
        return OPERATORS[operator](value, axis=plain(axis), keepdims=bool(keepdims))

    method.__doc__ = f"As `ops.{operator}`."
    return method


@attrs.define(eq=False, repr=False)
class Value:
    """The tokens that one output port of a node will carry, with their `shape` and `dtype`."""

    node: Node
    """The node that makes it."""
    index: int
    type: TokenType
    known: Array | None = None
    """The array that every token equals, if it is known already. It says nothing of their count."""
    widen: Callable[[Value], Value] | None = None  # only a weak float has it: see weak.py

    @property
    def shape(self) -> Shape:
        """The shape of one token, with None for a size that varies."""
        return self.type.dims

    @property
    def dtype(self) -> Any:
        """A NumPy dtype, `bytes` or `object`."""
        return self.type.dtype

    @property
    def ndim(self) -> int:
        """The number of axes in a token."""
        return len(self.shape)

    @property
    def size(self) -> int | None:
        """The number of elements in a token, or None if it varies."""
        return self.type.size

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
    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("absolute"), _unary("invert")
    __eq__ = _binary("equal")  # type: ignore[assignment]
    __ne__ = _binary("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    sum, mean = _reduction("sum"), _reduction("mean")
    max, min = _reduction("max"), _reduction("min")

    @property
    def T(self) -> Value:
        """Each token with its axes reversed."""
        return self.transpose()

    def transpose(self, *axes: Any) -> Value:
        """As `ops.transpose`."""
        return OPERATORS["transpose"](self, axes=_spread(axes) if axes else None)

    def reshape(self, *shape: Any) -> Value:
        """As `ops.reshape`."""
        return OPERATORS["reshape"](self, shape=_spread(shape))

    def squeeze(self, axis: Any = None) -> Value:
        """As `ops.squeeze`."""
        return OPERATORS["squeeze"](self, axis=plain(axis))

    def astype(self, dtype: Any) -> Value:
        """As `ops.astype`."""
        return OPERATORS["astype"](self, dtype=plain_dtype(dtype))

    def __getitem__(self, key: Any) -> Value:
        entries = key if isinstance(key, tuple) else (key,)
        index = tuple(map(_plain_entry, entries))
        if index.count(INDICES) > 1 or index.count(ELLIPSIS) > 1:
            _refuse_index("at most one array and one `...`", key, "index in several steps")
        arrays = [as_indices(entries[index.index(INDICES)])] if INDICES in index else []
        extremes = extremes_of(arrays[0]) if arrays else ()
        return OPERATORS["getitem"](self, *arrays, index=index, extremes=extremes)

    def __setitem__(self, key: Any, item: Any) -> NoReturn:
        raise GraphError(
            f"{self.path!r} cannot be assigned to ({user_line()}), since tokens never change; "
            "make a new value with ops.where or ops.concatenate"
        )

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


def plain(argument: Any) -> Any:
    """As a node's attribute: sequences become tuples, and NumPy's numbers become Python's."""
    if isinstance(argument, np.ndarray | np.generic):
        argument = argument.tolist()
    return tuple(map(plain, argument)) if isinstance(argument, list | tuple | range) else argument


def plain_dtype(dtype: Any) -> Any:
    """As a node's attribute. What names no dtype is left for the shape rule to report."""
    try:
        return dtype if dtype is None else np.dtype(dtype).newbyteorder("=")
    except (TypeError, ValueError):
        return dtype


def as_indices(indices: Any) -> Value | Array:
    """With a dtype of their own, since Python's numbers would take that of the array they index."""
    if isinstance(indices, Value):
        return indices
    try:
        array = np.asarray(indices)
    except ValueError:
        _refuse_index("an array of integers", indices, "make its rows equally long")
    return array if array.size else array.astype(np.int64)


def extremes_of(indices: Value | Array) -> tuple[int, ...]:
    """The least and the greatest index, if they are known."""
    array = indices.known if isinstance(indices, Value) else indices
    if array is None or array.size == 0 or array.dtype.kind not in "iu":
        return ()
    return int(array.min()), int(array.max())


def _spread(arguments: tuple[Any, ...]) -> Any:
    """NumPy's methods take both `f(2, 3)` and `f((2, 3))`."""
    return plain(arguments[0] if len(arguments) == 1 else arguments)


def _plain_entry(entry: Any) -> Any:
    if entry is Ellipsis:
        return ELLIPSIS
    if isinstance(entry, Value | np.ndarray | list | tuple | range):
        return INDICES
    if isinstance(entry, slice):
        bounds = plain((entry.start, entry.stop, entry.step))
        if not all(n is None or type(n) is int for n in bounds) or bounds[2] == 0:
            _refuse_index(
                "a slice of whole numbers whose step is not 0",
                entry,
                "for a place that varies, write x[start + np.arange(length)]",
            )
        return bounds
    if entry is not None and type(plain(entry)) is not int:
        _refuse_index(
            "integers, slices, None, `...` or an array of integers",
            entry,
            "look inside other objects in a @df.operator function",
        )
    return plain(entry)


def _refuse_index(expected: str, actual: object, remedy: str) -> NoReturn:
    raise GraphError(f"index ({user_line()}): expected {expected}, got {actual!r}; {remedy}")
