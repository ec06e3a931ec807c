"""Translators by operator name, and what they share.

A translator takes the file's node, its inputs by position (None where one is left out) and its
attributes by keyword, and returns a value or a sequence of them. Many attributes became inputs in
later opsets under the same name, so one parameter serves both. An attribute that the signature
does not name is refused, unless it has its default.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import attrs
import numpy as np
from numpy.typing import DTypeLike

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.folding import fold, known_elements
from dataflow.graph.node import Node
from dataflow.graph.operator import Operator
from dataflow.graph.types import Array, Shape, TokenType
from dataflow.graph.value import Value
from dataflow.onnx.limits import Unsupported
from dataflow.onnx.model import ModelBody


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
    """A translator needs data or a size that only the tokens have, so the node is deferred.

    `shape` is what it can tell of its first output.
    """

    def __init__(self, message: str, shape: Shape | None = None) -> None:
        super().__init__(message)
        self.shape = shape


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


def shape_from(what: str, operand: Value) -> list[int | None]:
    """A shape, with None for each size that only the tokens have."""
    if fold(operand) is None and (elements := known_elements(operand)) is not None:
        return list(elements.flat)
    return [*integers(what, operand)]


def settled(shape: Sequence[int | None], result: Iterable[int | None]) -> list[int]:
    """The shape if it is all known. If not, the node's output will have the shape `result`."""
    if None in shape:
        raise Undecided("its shape depends on the tokens; give it fixed inputs", tuple(result))
    return [size or 0 for size in shape]


def integer(what: str, operand: Value | int) -> int:
    return int(known(what, operand).item())


def axis_of(x: Value, axis: int) -> int:
    if not -x.ndim <= axis < x.ndim:
        raise GraphError(f"axis {axis} is out of range for {x.type}; check the input's shape")
    return axis % x.ndim


def size_of(x: Value, axis: int) -> int:
    size = x.shape[axis]
    if size is None:
        raise Undecided(
            f"it needs the size of axis {axis} of {x.type}; give the model inputs of fixed shape"
        )
    return size


def sizes_of(x: Value, axes: Iterable[int] | None = None) -> list[int]:
    return [size_of(x, axis) for axis in (range(x.ndim) if axes is None else axes)]


def regrouped(x: Value, start: int, stop: int, *sizes: int) -> Value:
    """`x` with the axes from `start` to `stop` reshaped. One axis among the others may vary."""
    whole = math.prod(sizes_of(x, range(start, stop)))
    stated = math.prod(size for size in sizes if size != -1)
    middle = [whole // max(stated, 1) if size == -1 else size for size in sizes]
    if x.shape.count(None) > 1:
        sizes_of(x)
    shape = [*x.shape[:start], *middle, *x.shape[stop:]]
    return ops.reshape(x, [-1 if size is None else size for size in shape])


def moved(x: Value, source: int, destination: int) -> Value:
    """As `numpy.moveaxis`."""
    order = list(range(x.ndim))
    order.insert(axis_of(x, destination), order.pop(axis_of(x, source)))
    return x if order == sorted(order) else ops.transpose(x, order)


def sliced(x: Value, axis: int, index: int | slice) -> Value:
    return x[(*[slice(None)] * axis_of(x, axis), index)]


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
