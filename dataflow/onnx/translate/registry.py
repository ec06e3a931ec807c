"""Translators by operator name, and what they share.

A translator takes the file's node, its inputs by position (None where one is left out) and its
attributes by keyword, and returns a value or a sequence of them. Many attributes became inputs in
later opsets under the same name, so one parameter serves both. An attribute that the signature
does not name is refused, unless it has its default.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import attrs
import numpy as np
from numpy.typing import DTypeLike

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.folding import fold
from dataflow.graph.node import Node, Value
from dataflow.graph.operator import Operator
from dataflow.graph.symbols import dims_of
from dataflow.graph.types import Array, TokenType
from dataflow.kernels.ir.sizes import Dim, product
from dataflow.onnx.limits import Unsupported
from dataflow.onnx.model import ModelBody
from dataflow.onnx.translate.elements import sizes_in
from dataflow.ops.indexing import cut
from dataflow.ops.shape import reshaped
from dataflow.ops.varying import arange, as_data, size_from


@attrs.frozen(eq=False)
class Tensors:
    """An ONNX sequence. It exists only during import, so its length is known."""

    items: tuple[Value, ...]


Operand: TypeAlias = Value | Tensors
Translator: TypeAlias = Callable[..., Operand | Sequence[Operand]]
Integers: TypeAlias = Value | Sequence[int]
"""An input in some opsets and an attribute in others."""

TRANSLATORS: dict[str, Translator] = {}

_Vector = TypeVar("_Vector", Value, Array)
_T = TypeVar("_T", bound=Translator)


@attrs.define
class Progress:
    """How far one translation has come."""

    nodes: int = 0
    loops: int = 0
    lessons: dict[object, Any] = attrs.Factory(dict)
    """What was learnt of each Loop, for when a loop around it is translated again."""


@attrs.frozen(eq=False)
class Subgraph:
    """What a translator gets in place of a body. Each call translates it for its operands."""

    body: ModelBody
    translate: Callable[..., list[Any]]
    progress: Progress

    def __call__(self, *operands: Operand) -> list[Any]:
        return self.translate(*operands)


@attrs.frozen(eq=False)
class Stated(Operator):
    """An operator whose output has the type in its attribute `type`, whatever its inputs' are."""

    def _infer(self, node: Node) -> tuple[TokenType, ...]:
        return (node.attributes["type"],)


class Undecided(Unsupported):
    """A translator needs data or a rank that only the tokens have, so the node is deferred."""


def translates(*operators: str) -> Callable[[_T], _T]:
    def register(translator: _T) -> _T:
        TRANSLATORS.update(dict.fromkeys(operators, translator))
        return translator

    return register


def known(what: str, operand: Any) -> Array:
    """The array behind an attribute, or behind an input that does not depend on any token."""
    array = fold(operand) if isinstance(operand, Value) else np.asarray(operand)
    if array is None:
        raise Undecided(
            f"its {what} must be known when the graph is built, but it depends on the tokens; "
            "bind the input that decides it with constants= or --set, or give the model "
            "inputs of fixed shape"
        )
    return array


def integers(what: str, operand: Integers) -> list[int]:
    return [int(each) for each in known(what, operand).flat]


def stated(what: str, operand: Integers) -> list[Dim | None]:
    """Integers that may be sizes, with None for each that the data decides."""
    if isinstance(operand, Value) and operand.known is None:
        found = sizes_in(operand)
        if found is not None and (None not in found or fold(operand) is None):
            return found
    return [*integers(what, operand)]


def shape_from(what: str, operand: Value) -> list[Dim]:
    """Sizes that are not negative. Each that the data decides is a new symbol."""
    return [
        size_from(element(operand, place)) if size is None else size
        for place, size in enumerate(stated(what, operand))
    ]


def element(operand: Integers, place: int) -> Value:
    """One integer, as int64."""
    if not isinstance(operand, Value):
        return as_data(operand[place])
    row = operand if operand.ndim < 2 else operand.reshape(-1)
    return cast(row[place] if row.ndim else row, np.int64)


def counted(count: Dim) -> Any:
    """`arange`, as an array if it can be, since tables that are worked out now cost no nodes."""
    return np.arange(count) if isinstance(count, int) else arange(count)


def number(size: Dim) -> Value | int:
    """A size as an operand."""
    return size if isinstance(size, int) else as_data(size)


def integer(what: str, operand: Value | int) -> int:
    return int(known(what, operand).item())


def axis_of(x: Value, axis: int) -> int:
    if not -x.ndim <= axis < x.ndim:
        raise GraphError(f"axis {axis} is out of range for {x.type}; check the input's shape")
    return axis % x.ndim


def size_of(x: Value, axis: int) -> int:
    """For what is done with a fixed size alone. `dims_of` gives any."""
    size = x.shape[axis]
    if size is None:
        raise Undecided(
            f"it needs the size of axis {axis} of {x.type}; give the model inputs of fixed shape"
        )
    return size


def sizes_of(x: Value, axes: Iterable[int] | None = None) -> list[int]:
    return [size_of(x, axis) for axis in (range(x.ndim) if axes is None else axes)]


def regrouped(x: Value, start: int, stop: int, *sizes: Dim) -> Value:
    """`x` with the axes from `start` to `stop` reshaped."""
    dims, given = dims_of(x), product(size for size in sizes if size != -1)
    middle = [product(dims[start:stop]) // (given or 1) if n == -1 else n for n in sizes]
    return reshaped(x, [*dims[:start], *middle, *dims[stop:]])


def moved(x: Value, source: int, destination: int) -> Value:
    """As `numpy.moveaxis`."""
    order = list(range(x.ndim))
    order.insert(axis_of(x, destination), order.pop(axis_of(x, source)))
    return x if order == sorted(order) else ops.transpose(x, order)


def sliced(x: Value, axis: int, index: int | slice) -> Value:
    before = [slice(None)] * axis_of(x, axis)
    return cut(x, [*before, index]) if isinstance(index, slice) else x[(*before, index)]


def along_axis(vector: _Vector, axis: int, rank: int) -> _Vector:
    """A vector, as a value or an array, shaped to broadcast along one axis of `rank`."""
    return vector.reshape((-1, *[1] * (rank - 1 - axis % rank)))


def unsupported(what: str) -> Unsupported:
    return Unsupported(f"{what} is not supported; export the model without it")


def cast(x: Value, dtype: DTypeLike) -> Value:
    return x if x.dtype == dtype else ops.astype(x, dtype)


def as_floats(x: Value) -> Value:
    """Floats as `widened` gives them, and integers as float64."""
    return widened(x) if x.dtype.kind == "f" else cast(x, np.float64)


def widened(x: Value) -> Value:
    """float16 as float32, in which sums neither overflow nor lose their small terms."""
    return cast(x, np.float32) if x.dtype == np.float16 else x
