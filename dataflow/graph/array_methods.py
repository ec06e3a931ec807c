"""What makes a value stand in for an array.

Operators, indexing, methods and NumPy's own functions all add nodes. The functions come here by
NumPy's dispatch protocols, and `ops/dispatch/` has their implementations.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Generic, NoReturn, Protocol, Self, TypeVar, cast

import attrs
import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.names import user_line
from dataflow.graph.types import Array, Shape, TokenType

ELLIPSIS, INDICES = "...", "indices"
"""In an index written as plain data: `...`, and the place of an array of integers."""
PYTHON_NODE = "call it in a Python node: a function of arrays, under @df.operator"
MOST_UNPACKED = 1024
"""Iterating over a value makes a node for each item."""
_MOST_NESTED = 8
_IN_PLACE = ("at", "put", "put_along_axis", "putmask", "place", "copyto", "fill_diagonal")

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""What builds the nodes for a NumPy function, such as "numpy.linalg.solve", or for an index."""
OPERATOR_CALLS: dict[str, Callable[..., Any]] = {}
"""The same for each built-in operator. The layers above fill both tables."""

_V = TypeVar("_V", bound="ArrayMethods")


def _apply(operator: str, value: _V, /, *others: Any, **attributes: Any) -> _V:
    return cast(_V, OPERATOR_CALLS[operator](value, *others, **attributes))


def _unary(operator: str) -> Callable[[_V], _V]:
    return lambda value: _apply(operator, value)


def _binary(operator: str) -> Callable[[_V, Any], _V]:
    return lambda value, other: _apply(operator, value, other)


def _reflected(operator: str) -> Callable[[_V, Any], _V]:
    return lambda value, other: OPERATOR_CALLS[operator](other, value)


class _Method(Protocol):
    """A method that gives a value of its owner's class."""

    def __get__(self, value: _V, owner: object) -> Callable[..., _V]: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


def _method(function: str) -> _Method:
    def method(value: Any, *args: Any, **kwargs: Any) -> Any:
        return FUNCTIONS[f"numpy.{function}"](value, *args, **kwargs)

    method.__doc__ = f"As `numpy.{function}`."
    return cast(_Method, method)


def _reduction(function: str) -> _Method:
    def method(
        value: Any, axis: Any = None, *more: Any, keepdims: bool = False, **options: Any
    ) -> Any:
        return reduce(value, axis, *more, keepdims=keepdims, **options)

    reduce = _method(function)
    method.__doc__ = reduce.__doc__
    return cast(_Method, method)


class ArrayMethods:
    """The base of `Value`, and of nothing else."""

    __slots__ = ()
    type: TokenType
    known: Array | None

    @property
    def path(self) -> str:
        raise NotImplementedError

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
    __round__ = _method("round")
    ravel = flatten = _method("ravel")
    conj = conjugate = _method("conjugate")
    real, imag = property(_method("real")), property(_method("imag"))

    @property
    def at(self) -> Updates[Self]:
        """`x.at[index].set(new)` is `x` with those elements replaced. `x` itself never changes."""
        return Updates(self)

    @property
    def mT(self) -> Self:
        """Each token with its last two axes exchanged."""
        return self.swapaxes(-1, -2)

    @property
    def T(self) -> Self:
        """Each token with its axes reversed."""
        return self.transpose()

    def transpose(self, *axes: Any) -> Self:
        """As `ops.transpose`."""
        return _apply("transpose", self, axes=_spread(axes) if axes else None)

    def reshape(self, *shape: Any) -> Self:
        """As `ops.reshape`."""
        return _apply("reshape", self, shape=_spread(shape))

    def squeeze(self, axis: Any = None) -> Self:
        """As `ops.squeeze`."""
        return _apply("squeeze", self, axis=plain(axis))

    def astype(self, dtype: Any) -> Self:
        """As `ops.astype`."""
        return _apply("astype", self, dtype=plain_dtype(dtype))

    def __getitem__(self, key: Any) -> Self:
        entries = key if isinstance(key, tuple) else (key,)
        index = tuple(map(_plain_entry, entries))
        if index.count(ELLIPSIS) > 1:
            _refuse_index("at most one `...`", key, "write `:` for the other axes")
        if index.count(INDICES) > 1 or any(map(_is_fixed_mask, entries)):
            picked: Self = FUNCTIONS["index"](self, key)
            return picked
        arrays = [as_indices(entries[index.index(INDICES)])] if INDICES in index else []
        extremes = extremes_of(arrays[0]) if arrays else ()
        return _apply("getitem", self, *arrays, index=index, extremes=extremes)

    def __setitem__(self, key: Any, item: Any) -> NoReturn:
        raise GraphError(
            f"{self.path!r} cannot be assigned to ({user_line()}), since tokens never change; "
            "write x = x.at[index].set(new)"
        )

    def __len__(self) -> int:
        if not self.type.shape or self.shape[0] is None:
            self._refuse("len(), iteration or unpacking", "index it, or use ops.shape or flow.pop")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        if len(self) > MOST_UNPACKED:
            self._refuse(f"iteration over {len(self)} items", "use flow.scan or flow.pop")
        return (self[number] for number in range(len(self)))

    def __divmod__(self, other: Any) -> tuple[Self, Self]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Self, Self]:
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


def _update(combine: str | None) -> Callable[[Updates[_V], Any], _V]:
    def method(updates: Updates[_V], values: Any) -> _V:
        result: _V = FUNCTIONS["at"](updates.value, updates.key, values, combine)
        return result

    return method


@attrs.frozen(eq=False)
class Updates(Generic[_V]):
    """`x.at[index]`. Where an index repeats, `set` keeps the last, and the others combine all."""

    value: _V
    key: Any = ...

    def __getitem__(self, key: Any) -> Updates[_V]:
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
        is_update = name.rpartition(".")[2] in _IN_PLACE
        instead = "write x = x.at[index].add(values) or the like, or " if is_update else ""
        raise GraphError(
            f"{name} ({user_line()}) is not supported on a graph's values; {instead}{PYTHON_NODE}"
        )
    return FUNCTIONS[name]


def holds_values(data: Any, depth: int = _MOST_NESTED) -> bool:
    """Whether it is a value, or has one within lists, tuples and arrays of objects."""
    if isinstance(data, np.ndarray) and data.dtype == object:
        data = list(data.flat)
    if not isinstance(data, list | tuple):
        return isinstance(data, ArrayMethods)
    is_flat = not depth or {float, int}.issuperset(map(type, data))
    return not is_flat and any(holds_values(item, depth - 1) for item in data)


def assembled(data: Any) -> Any:
    """One value from nested lists that hold some, as `numpy.array` would join them."""
    return FUNCTIONS["assemble"](data)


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


def as_indices(indices: Any) -> Any:
    """With a dtype of their own, since Python's numbers would take that of the array they index."""
    if holds_values(indices):
        return assembled(indices)
    try:
        array = np.asarray(indices)
    except ValueError:
        _refuse_index("an array of integers", indices, "make its rows equally long")
    return array if array.size else array.astype(np.int64)


def extremes_of(indices: ArrayMethods | Array) -> tuple[int, ...]:
    """The least and the greatest index, if they are known."""
    array = indices.known if isinstance(indices, ArrayMethods) else indices
    if array is None or array.size == 0 or array.dtype.kind not in "iu":
        return ()
    return int(array.min()), int(array.max())


def _spread(arguments: tuple[Any, ...]) -> Any:
    """NumPy's methods take both `f(2, 3)` and `f((2, 3))`."""
    return plain(arguments[0] if len(arguments) == 1 else arguments)


def _is_fixed_mask(entry: Any) -> bool:
    if isinstance(entry, ArrayMethods):
        return entry.known is not None and entry.dtype == bool
    is_list = isinstance(entry, list | tuple | np.ndarray) and not holds_values(entry)
    return is_list and as_indices(entry).dtype == bool


def _plain_entry(entry: Any) -> Any:
    if entry is Ellipsis:
        return ELLIPSIS
    if isinstance(entry, ArrayMethods | np.ndarray | list | tuple | range):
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
