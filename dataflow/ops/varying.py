"""Operators whose attributes hold sizes that vary, and those that make or check such sizes.

Such a node is self-contained. Its attributes are expressions over the axes of its own inputs, where
`x1_2` is axis 2 of input 1. An input that is there only for its shape is a *witness*, and comes
last. So with x of shape (n * 4,) and ids of shape (1, n), a reshape to (n, 4) is

    varying_reshape(x, ids, shape=(x1_1, 4))

Each of its rules first puts in the sizes of the inputs at hand, and then does the ordinary thing.
For the kernel and the gradient those are numbers. For the type rule and the lowering they are the
graph's expressions and the region's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import DTypeLike

from dataflow.errors import GraphError
from dataflow.graph.array_limit import TENSOR_BYTES, check_bytes
from dataflow.graph.gradient import flat, unchanged
from dataflow.graph.node import Value
from dataflow.graph.operator import Operator, as_value, constant
from dataflow.graph.registry import register
from dataflow.graph.symbols import dims_of, origin_of
from dataflow.graph.types import Array, TokenType, type_of
from dataflow.kernels.ir.builder import Builder, Tensor
from dataflow.kernels.ir.sizes import Dim, Size, SizeError, substitute, symbol
from dataflow.ops.rules import Operand, axis_in, checked_dtype, resized, sizes_agree, sizes_in

_BOOL, _INT64 = np.dtype(bool), np.dtype(np.int64)


@functools.cache
def axis_symbol(operand: int, axis: int) -> Size:
    return symbol(f"x{operand}_{axis}")


def place_of(name: str) -> tuple[int, int]:
    """The input and the axis that a symbol in an attribute stands for."""
    operand, axis = name[1:].split("_")
    return int(operand), int(axis)


def _mapped(attribute: Any, change: Callable[[Size], Dim]) -> Any:
    if isinstance(attribute, tuple):
        return tuple(_mapped(each, change) for each in attribute)
    return change(attribute) if isinstance(attribute, Size) else attribute


def _holds_sizes(attribute: Any) -> bool:
    is_nested = isinstance(attribute, tuple)
    return any(map(_holds_sizes, attribute)) if is_nested else isinstance(attribute, Size)


def _bound(attributes: Mapping[str, Any], shapes: Sequence[Sequence[Any]]) -> dict[str, Any]:
    """With the sizes in `shapes` put in. For one that is None, its symbol stays."""

    def bind(size: Size) -> Dim:
        try:
            given = {name: shapes[o][a] for name in size.symbols for o, a in [place_of(name)]}
        except (IndexError, ValueError):
            raise GraphError(f"its size {size} names an axis that no input has") from None
        if (atom := size.atom) is not None and not atom.function:
            return size if given[atom.text] is None else given[atom.text]
        return substitute(size, {name: n for name, n in given.items() if n is not None})

    return {name: _mapped(each, bind) for name, each in attributes.items()}


class _Witnesses:
    """Rewrites a graph's sizes in terms of a node's inputs, and adds the inputs that this needs."""

    def __init__(self, operands: Sequence[Value]) -> None:
        self.inputs: list[Value] = []
        self._axes: dict[Dim, Size] = {}
        for value in operands:
            self._add(value)

    def _add(self, value: Value) -> None:
        for axis, size in enumerate(() if value.type.shape is None else dims_of(value)):
            self._axes.setdefault(size, axis_symbol(len(self.inputs), axis))
        self.inputs.append(value)

    def local(self, size: Size) -> Dim:
        """The origin of a symbol is an input, a state or a `size_from`, so it is there anyway."""
        if size in self._axes:
            return self._axes[size]
        for name in sorted(size.symbols):
            if symbol(name) not in self._axes:
                self._add(as_value(origin_of(name)[0]))
        return substitute(size, {name: self._axes[symbol(name)] for name in size.symbols})


@attrs.frozen(eq=False)
class VaryingOperator(Operator):
    """The rules of `fixed`, for attributes that hold sizes."""

    fixed: Operator = attrs.field(kw_only=True)

    def add(self, *operands: Operand, name: str | None = None, **attributes: Any) -> Value:
        """Add a node, from attributes in the graph's symbols. With none, it is the plain one."""
        if not _holds_sizes(tuple(attributes.values())):
            plain = self if self.name == self.fixed.name else self.fixed
            return plain(*operands, name=name, **attributes)
        witnesses = _Witnesses(list(map(as_value, operands)))
        local = {key: _mapped(each, witnesses.local) for key, each in attributes.items()}
        return self(*witnesses.inputs, name=name, **local)


def varying(fixed: Operator, name: str | None = None, **changes: Any) -> VaryingOperator:
    """Register the form of an operator that takes sizes, in which some rules may differ."""
    rules = attrs.evolve(fixed, **changes)
    ports = tuple(port for port in rules.inputs if not port.startswith("*"))
    count, compute, write = len(ports), rules.kernel, rules.lower
    assert compute is not None
    assert write is not None

    def infer(*types: TokenType, **stated: Any) -> TokenType:
        result = rules.infer(*types[:count], **_bound(stated, [each.dims for each in types]))
        assert isinstance(result, TokenType)
        is_plain = any(None in each.dims for each in types)
        return result.without_sizes() if is_plain else result

    def kernel(*tokens: Any, **stated: Any) -> Any:
        bound = _bound(stated, list(map(np.shape, tokens)))
        try:
            result = rules.infer(*map(type_of, map(np.asarray, tokens[:count])), **bound)
        except GraphError as error:
            raise SizeError(str(error)) from None
        assert isinstance(result, TokenType)
        check_bytes(result)
        return compute(*tokens[:count], **bound)

    def lower(builder: Builder, *tensors: Tensor, **stated: Any) -> Any:
        return write(builder, *tensors[:count], **_bound(stated, [x.shape for x in tensors]))

    def gradient(g: Value, y: Value, *inputs: Value, **stated: Any) -> tuple[Any, ...]:
        own = rules.gradient(g, y, *inputs[:count], **_bound(stated, [x.shape for x in inputs]))
        return (*own, *[None] * (len(inputs) - len(own)))

    operator = VaryingOperator(
        name or f"varying_{fixed.name}",
        (*ports, "*witness"),
        infer,
        kernel=kernel,
        lower=lower,
        lowerable=rules.lowerable,
        gradient=gradient,
        fixed=fixed,
    )
    register(operator)
    return operator


def _own(name: str, ports: tuple[str, ...], infer: Any, **rules: Any) -> VaryingOperator:
    """One that has no plain form."""
    return varying(Operator(name, ports, infer, **rules), name)


def _lower_arange(builder: Builder, *, count: Dim, dtype: DTypeLike) -> Tensor:
    builder.expect(0, count, "expected a count from 0 up, got {}", count)
    return builder.arange(count, dtype)


ARANGE = _own(
    "arange",
    (),
    lambda *, count, dtype: TokenType(sizes_in("the count", (count,), 0), checked_dtype(dtype)),
    kernel=lambda *, count, dtype: np.arange(count).astype(dtype),
    lower=_lower_arange,
    gradient=flat,
)


def arange(count: Dim, dtype: DTypeLike = np.int64) -> Value:
    """0, 1 and so on, up to a count that is not negative."""
    if isinstance(count, int):
        return constant(np.arange(count).astype(dtype))
    return ARANGE.add(count=count, dtype=np.dtype(dtype))


def _infer_sizes(*, sizes: Any) -> TokenType:
    count = len(sizes_in("the sizes", sizes))
    return TokenType((count,) if isinstance(sizes, tuple) else (), _INT64)


SIZES = _own(
    "sizes",
    (),
    _infer_sizes,
    kernel=lambda *, sizes: np.array(sizes, _INT64),
    lower=lambda builder, *, sizes: builder.sizes(sizes),
    gradient=flat,
)


def as_data(sizes: Dim | tuple[Dim, ...]) -> Value:
    """A size as an int64 scalar, or some sizes as a vector."""
    if not _holds_sizes(sizes):
        return constant(sizes, _INT64)
    return SIZES.add(sizes=sizes)


def stated_sizes(value: Value) -> Dim | tuple[Dim, ...]:
    """What `as_data` made this value of."""
    shapes = list(map(dims_of, value.node.inputs))
    sizes: Dim | tuple[Dim, ...] = _bound(value.node.attributes, shapes)["sizes"]
    return sizes


def _misfit(subject: str, reason: str, actual: object, expected: object) -> str:
    return f"{subject} has size {actual}, but must have size {expected}, {reason}"


def _infer_check(x: TokenType, *, axis: Any, size: Any, subject: str, reason: str) -> TokenType:
    axis, (size,) = axis_in(len(x.dims), axis), sizes_in("the size", (size,))
    if not sizes_agree(actual := x.dims[axis], size):
        raise GraphError(_misfit(subject, reason, actual, size))
    return TokenType(resized(x.dims, axis, actual if type(actual) is int else size), x.dtype)


def _lower_check(
    builder: Builder, x: Tensor, *, axis: int, size: Dim, subject: str, reason: str
) -> Tensor:
    subject, reason = (text.replace("{", "{{").replace("}", "}}") for text in (subject, reason))
    actual = x.shape[axis]
    builder.expect_equal(actual, size, _misfit(subject, reason, "{}", "{}"), actual, size)
    return builder.conform(x, resized(x.shape, axis, size))


CHECK_SIZE = _own(
    "check_size",
    ("x",),
    _infer_check,
    kernel=lambda x, **_: x,  # its type rule has just been asked
    lower=_lower_check,
    gradient=unchanged,
)


def check_size(
    x: Value, axis: int, size: Dim, subject: str, reason: str, name: str | None = None
) -> Value:
    """`x`, which from here on is known to have this size on an axis. Any other token fails.

    The error reads "{subject} has size 7, but must have size 5, {reason}".
    """
    if dims_of(x)[axis] == size:
        return x
    return CHECK_SIZE.add(
        x, name=name, axis=axis % x.ndim, size=size, subject=subject, reason=reason
    )


def _infer_size_from(count: TokenType) -> TokenType:
    if count.shape != () or count.dtype.kind not in "iu":
        raise GraphError(f"expected one integer as a size, got {count}; convert or index it")
    return TokenType((None, 0), _BOOL)


def _size_from(count: Any) -> Array:
    if not 0 <= (size := int(count)) < TENSOR_BYTES:
        raise SizeError(
            f"expected a size from 0 to {TENSOR_BYTES - 1:,}, but the data gives {size:,}; "
            "check the inputs that it is computed from"
        )
    return np.empty((size, 0), _BOOL)


SIZE_FROM = register(
    Operator("size_from", ("count",), _infer_size_from, kernel=_size_from, gradient=flat)
)
"""An array of shape (count, 0). With no lowering, it ends a region, and the next one's sizes are
again all known from its inputs before it runs."""


def size_from(count: Value) -> Dim:
    """A new symbol, for the number that each token holds."""
    return dims_of(SIZE_FROM(count))[0] if count.known is None else len(_size_from(count.known))


NONZERO = register(
    Operator(
        "nonzero",
        ("x",),
        lambda x: TokenType((len(x.dims), None), _INT64),
        kernel=lambda x: np.argwhere(x).T.astype(_INT64),
        gradient=flat,
    )
)
"""The coordinates of the elements that are not zero, a row for each axis. It ends a region too."""
