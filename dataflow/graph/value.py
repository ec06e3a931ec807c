"""A value: the tokens that one output port will carry. It stands in for an array.

Operators, indexing, methods and NumPy's own functions all add nodes. The functions come here by
NumPy's dispatch protocols, and `ops/dispatch/` has their implementations.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import attrs
import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.names import user_line
from dataflow.graph.registry import FUNCTIONS, OPERATORS
from dataflow.graph.types import Array, Shape, TokenType

if TYPE_CHECKING:
    from dataflow.graph.node import Node
    from dataflow.graph.symbols import Symbolic

ELLIPSIS, INDICES = "...", "indices"
"""In an index written as plain data: `...`, and the place of an array of integers."""
PYTHON_NODE = "call it in a Python node: a function of arrays, under @df.operator"
MOST_UNPACKED = 1024
"""Iterating over a value makes a node for each item."""
_MOST_NESTED = 8


def _unary(operator: str) -> Callable[[Value], Value]:
    return lambda value: OPERATORS[operator](value)


def _binary(operator: str) -> Callable[[Value, Any], Value]:
    return lambda value, other: OPERATORS[operator](value, other)


def _reflected(operator: str) -> Callable[[Value, Any], Value]:
    return lambda value, other: OPERATORS[operator](other, value)


def _method(function: str) -> Callable[..., Value]:
    def method(value: Value, *args: Any, **kwargs: Any) -> Value:
        result: Value = FUNCTIONS[f"numpy.{function}"](value, *args, **kwargs)
        return result

    method.__doc__ = f"As `numpy.{function}`."
    return method


def _reduction(function: str) -> Callable[..., Value]:
    def method(value: Value, axis: Any = None, *, keepdims: bool = False, **options: Any) -> Value:
        return reduce(value, axis, keepdims=keepdims, **options)

    reduce = _method(function)
    method.__doc__ = reduce.__doc__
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
    symbolic: Symbolic | None = attrs.field(default=None, init=False)  # see symbols.py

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
    __lshift__, __rlshift__ = _binary("left_shift"), _reflected("left_shift")
    __rshift__, __rrshift__ = _binary("right_shift"), _reflected("right_shift")
    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("absolute"), _unary("invert")
    __eq__ = _binary("equal")  # type: ignore[assignment]
    __ne__ = _binary("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    sum, prod, mean, var, std = map(_reduction, ("sum", "prod", "mean", "var", "std"))
    max, min, argmax, argmin = map(_reduction, ("max", "min", "argmax", "argmin"))
    any, all = map(_reduction, ("any", "all"))
    cumsum, cumprod = map(_method, ("cumsum", "cumprod"))
    dot, trace, diagonal, swapaxes = map(_method, ("dot", "trace", "diagonal", "swapaxes"))
    clip, round, take, repeat = map(_method, ("clip", "round", "take", "repeat"))
    argsort, searchsorted, copy = map(_method, ("argsort", "searchsorted", "copy"))
    ravel = flatten = _method("ravel")
    conj = conjugate = _method("conjugate")
    real, imag = property(_method("real")), property(_method("imag"))

    @property
    def at(self) -> Updates:
        """`x.at[index].set(new)` is `x` with those elements replaced. `x` itself never changes."""
        return Updates(self)

    @property
    def mT(self) -> Value:
        """Each token with its last two axes exchanged."""
        return self.swapaxes(-1, -2)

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
        if index.count(ELLIPSIS) > 1:
            _refuse_index("at most one `...`", key, "write `:` for the other axes")
        if index.count(INDICES) > 1 or any(map(_is_fixed_mask, entries)):
            picked: Value = FUNCTIONS["index"](self, key)
            return picked
        arrays = [as_indices(entries[index.index(INDICES)])] if INDICES in index else []
        extremes = extremes_of(arrays[0]) if arrays else ()
        return OPERATORS["getitem"](self, *arrays, index=index, extremes=extremes)

    def __setitem__(self, key: Any, item: Any) -> NoReturn:
        raise GraphError(
            f"{self.path!r} cannot be assigned to ({user_line()}), since tokens never change; "
            "write x = x.at[index].set(new)"
        )

    def __len__(self) -> int:
        if not self.type.shape or self.shape[0] is None:
            self._refuse("len(), iteration or unpacking", "index it, or use ops.shape or flow.pop")
        return self.shape[0]

    def __iter__(self) -> Iterator[Value]:
        if len(self) > MOST_UNPACKED:
            self._refuse(f"iteration over {len(self)} items", "use flow.scan or flow.pop")
        return (self[number] for number in range(len(self)))

    def __divmod__(self, other: Any) -> tuple[Value, Value]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Value, Value]:
        return other // self, other % self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = numpy_name(ufunc if method == "__call__" else getattr(ufunc, method))
        return _implementation(name)(*inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _implementation(numpy_name(function))(*args, **kwargs)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        """`numpy.array` is never dispatched. But it can put scalar floats in an array of objects,
        as in `np.array([[c, -s], [s, c]])`, and that is assembled where it meets a value."""
        kind = self.dtype.kind if self.type.is_array else ""
        if self.type.shape != () or kind != "f" or dtype not in (None, object):
            look_up = "index an array with ops.take(array, value), " if kind == "i" else ""
            self._refuse(
                "a conversion to an array",
                f"{look_up}join values with np.stack or np.array(..., like=value), "
                f"or {PYTHON_NODE}",
            )
        holder = np.empty((), object)
        holder[()] = self
        return holder

    def __bool__(self) -> NoReturn:
        self._refuse("`if`, `and`, `or` or `not`", "use ops.where, &, | or ~")

    def __float__(self) -> NoReturn:
        """Refused, since a value has no data while the graph is built."""
        self._refuse(
            "a conversion to a Python number",
            f"use .astype or NumPy's function in place of math's, or {PYTHON_NODE}",
        )

    __int__ = __complex__ = item = tolist = __float__

    def _refuse(self, use: str, remedy: str) -> NoReturn:
        raise GraphError(
            f"{use} needs data, but {self.path!r} is a value of a graph, "
            f"which has none until a stream runs; {remedy}"
        )

    def __repr__(self) -> str:
        return f"<Value {self.path}: {self.type}>"


def _update(combine: str | None) -> Callable[[Updates, Any], Value]:
    def method(updates: Updates, values: Any) -> Value:
        result: Value = FUNCTIONS["at"](updates.value, updates.key, values, combine)
        return result

    return method


@attrs.frozen(eq=False)
class Updates:
    """`x.at[index]`. Where an index repeats, `set` keeps the last, and the others combine all."""

    value: Value
    key: Any = ...

    def __getitem__(self, key: Any) -> Updates:
        return Updates(self.value, key)

    set, add, multiply, min, max = map(_update, (None, "add", "multiply", "minimum", "maximum"))


def numpy_name(function: Any) -> str:
    """As in `numpy.linalg.solve` or `numpy.add.reduce`."""
    if isinstance(owner := getattr(function, "__self__", None), np.ufunc):
        return f"{numpy_name(owner)}.{function.__name__}"
    module = "numpy" if isinstance(function, np.ufunc) else function.__module__
    return f"{module}.{function.__name__}"


def _implementation(name: str) -> Callable[..., Any]:
    if name not in FUNCTIONS:
        instead = "write x.at[index].add(values) or the like, or " if name.endswith(".at") else ""
        raise GraphError(
            f"{name} ({user_line()}) is not supported on a graph's values; {instead}{PYTHON_NODE}"
        )
    return FUNCTIONS[name]


def holds_values(data: Any, depth: int = _MOST_NESTED) -> bool:
    """Whether it is a value, or has one within lists, tuples and arrays of objects."""
    if isinstance(data, np.ndarray) and data.dtype == object:
        data = list(data.flat)
    if not isinstance(data, list | tuple):
        return isinstance(data, Value)
    is_flat = not depth or {float, int}.issuperset(map(type, data))
    return not is_flat and any(holds_values(item, depth - 1) for item in data)


def assembled(data: Any) -> Value:
    """One value from nested lists that hold some, as `numpy.array` would join them."""
    result: Value = FUNCTIONS["assemble"](data)
    return result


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
    if holds_values(indices):
        return assembled(indices)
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


def _is_fixed_mask(entry: Any) -> bool:
    if isinstance(entry, Value):
        return entry.known is not None and entry.dtype == bool
    is_list = isinstance(entry, list | tuple | np.ndarray) and not holds_values(entry)
    return is_list and as_indices(entry).dtype == bool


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
