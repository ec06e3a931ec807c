"""How a use of an operator becomes a node: its operands, its types, and its owner."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import attrs
import numpy as np

from dataflow.actors.values import seal
from dataflow.blobs import blob_of
from dataflow.errors import GraphError
from dataflow.graph.array_methods import assembled, holds_values
from dataflow.graph.conversion import MASK_REMEDY, converted
from dataflow.graph.folding import fold_node
from dataflow.graph.gradient import Movement
from dataflow.graph.names import new_label, user_line
from dataflow.graph.node import Node, NodeSet, OperatorRecord, Value, sealed, unite
from dataflow.graph.registry import register
from dataflow.graph.symbols import infer_with_sizes
from dataflow.graph.tracing import TRACER, localize
from dataflow.graph.types import ANY, NUMERIC_KINDS, Array, TokenType, has_masked, type_of
from dataflow.graph.weak import Literal, inherit_weakness, refuse_widening, should_widen, widened

KNOWN_SIZE_LIMIT = 4096
"""Results up to this many elements are computed as their node is added; `compile` does the rest."""


@attrs.frozen(eq=False)
class Operator(OperatorRecord):
    """An operator's record, with the way that a use of it becomes a node."""

    def apply(
        self, operands: Sequence[Any], attributes: Mapping[str, Any], name: str | None = None
    ) -> Node:
        """Add a node. Operands that are not values become constants."""
        label = new_label(self.name, name)
        node = Node(self, (), MappingProxyType(dict(attributes)), label, NodeSet())
        try:
            node.inputs = self._as_inputs(operands)
            self.derive(node)
            if self.is_plain_maths and should_widen(node):
                node.inputs = tuple(as_value(widened(value)) for value in node.inputs)
                self.derive(node)
        except GraphError as error:
            if label.scope is not None:
                label.scope.names.taken.remove(label.name)
            raise GraphError(f"{node}: {error}") from None
        tracer = TRACER.get()
        for value in node.inputs if label.chosen and label.scope is None else ():
            value.node.owner.names.check(label)  # before its constants join the graph
        owner = tracer.members if tracer else unite((v.node.owner for v in node.inputs), node)
        owner.add(node)
        return node

    def derive(self, node: Node) -> None:
        """Give the node new outputs, with all that follows from its inputs and attributes."""
        node.outputs = tuple(Value(node, i, t) for i, t in enumerate(self._infer(node)))
        if not self.binds_late:
            self._infer_known(node)
        pops_a_table = self.gradient is Movement.COPIES and node.inputs[0].node.is_static
        if self.is_plain_maths or pops_a_table:
            inherit_weakness(node)
        elif self.delayed_output is not None:
            refuse_widening(node.inputs[0], node.outputs[self.delayed_output])
        node.is_static = self is CONSTANT or (
            self.kernel is not None
            and not self.runs_user_code
            and all(value.node.is_static for value in node.inputs)
        )

    def _as_inputs(self, operands: Sequence[Any]) -> tuple[Value, ...]:
        if self.kernel is None:
            return tuple(map(as_value, operands))
        try:
            return _as_arrays(operands)
        except GraphError:
            if not self.widens_integers:
                raise
            return _as_arrays([np.array(x) if type(x) in (int, float) else x for x in operands])

    def _infer(self, node: Node) -> tuple[TokenType, ...]:
        types = [value.type for value in node.inputs]
        if self.kernel is not None:
            if any(type_.dtype is bytes for type_ in types):
                raise GraphError("expected arrays, got bytes; decode them in a @df.operator first")
            if any(type_.shape is None for type_ in types):
                return (ANY,) * len(self.outputs)
            varies = any(None in type_.dims for type_ in types)
            if varies and self.has_plain_rule and (sized := infer_with_sizes(node)):
                return tuple(type_.without_sizes() for type_ in sized)
        inferred = self.infer(*types, **node.attributes)
        return inferred if isinstance(inferred, tuple) else (inferred,)

    def _infer_known(self, node: Node) -> None:
        sizes = [value.type.size for value in node.outputs]
        if self.know is not None and sizes[0] is not None:
            known = self.know(*(value.type for value in node.inputs), **node.attributes)
            node.outputs[0].known = None if known is None else sealed(known)
        elif (
            self.kernel is not None
            and all(value.known is not None for value in node.inputs)
            and all(size is not None and size <= KNOWN_SIZE_LIMIT for size in sizes)
        ):
            results: dict[Value, Array] = {}
            try:
                fold_node(node, results)
            except (ArithmeticError, IndexError, RuntimeError, ValueError) as error:
                raise GraphError(f"its constant inputs are not valid: {error}") from None
            for value, result in results.items():
                value.known = result


CONSTANT = register(Operator("constant", (), infer=lambda token: type_of(token)))


def constant(data: Any, dtype: Any = None, *, name: str | None = None) -> Value:
    """A static value: a private copy of `data`."""
    value = _constant_of(as_token(data, dtype), name)
    return _weakened(value, data) if dtype is None else value


def _constant_of(token: Any, name: str | None = None) -> Value:
    value = CONSTANT(name=name, token=token)
    value.known = token if value.type.is_array else None
    return value


def _weakened(value: Value, data: Any) -> Value:
    if (exact := unrounded(data, value)) is not None:
        value.widen = Literal(exact, _constant_of)
    return value


def unrounded(data: Any, value: Value) -> Array | None:
    """In float64, the Python numbers that a float32 value was made of, if it was."""
    if value.dtype != np.float32 or _has_dtype(data) or np.asarray(data).dtype == np.float32:
        return None
    return sealed(np.array(data, np.float64))


def as_token(data: Any, dtype: Any = None) -> Any:
    """A private copy. Numbers become a read-only array, and Python's floats float32 if they fit."""
    if dtype is not object and holds_values(data):
        raise GraphError("expected data, got a value of a graph, which has none until it runs")
    array = None if dtype is object or dtype is bytes else _as_numbers(data, dtype)
    if array is None or array.dtype.kind not in NUMERIC_KINDS:
        try:
            return seal(data)
        except ValueError as error:
            raise GraphError(f"this {type(data).__name__} cannot be a token: {error}") from None
    if dtype is None and array.dtype == np.float64 and not _has_dtype(data):
        with contextlib.suppress(ValueError):
            array = converted(array, np.dtype(np.float32))
    return sealed(array.astype(array.dtype.name, copy=False))


def _as_numbers(data: Any, dtype: Any) -> Array | None:
    if not isinstance(data, np.ndarray | np.generic | int | float | complex | list | tuple):
        return None
    if type(data) is np.ndarray and dtype is None and blob_of(data):
        return data.view()  # nothing can write to it, so it needs no copy
    if has_masked(data):
        raise GraphError(f"expected numbers, got masked elements; {MASK_REMEDY}")
    try:
        return np.array(data) if dtype is None else converted(data, np.dtype(dtype))
    except (TypeError, ValueError, OverflowError) as error:
        if dtype is None:
            return None
        raise GraphError(
            f"expected numbers that fit {np.dtype(dtype)}: {error}; "
            "use a dtype that holds them, or convert them first with .astype"
        ) from None


def as_value(operand: Any) -> Value:
    """A value that a new node can read: inside a body, an outer value is captured."""
    if not isinstance(operand, Value):
        return assembled(operand) if holds_values(operand) else constant(operand)
    local = localize(operand)
    if local is not None:
        return local
    if operand.node.operator is CONSTANT:  # it depends on nothing, so it can be made again
        again = _constant_of(operand.node.attributes["token"])
        again.widen = operand.widen
        return again
    if operand.node.owner.is_removed:
        raise GraphError(
            f"{operand.node} is used at {user_line()}, but an edit has removed it; "
            "use the value that took its place"
        )
    raise GraphError(
        f"the value of {operand.node} escapes the body that made it, at {user_line()}; "
        "return it from the body, and use the result of the branch or loop"
    )


def _has_dtype(operand: Any) -> bool:
    return isinstance(operand, np.ndarray | np.generic) or holds_values(operand)


def _as_arrays(operands: Sequence[Any]) -> tuple[Value, ...]:
    """As in NumPy, Python's numbers take their precision from the arrays beside them."""
    typed = [as_value(operand) if _has_dtype(operand) else None for operand in operands]
    dtypes = [value.dtype for value in typed if value is not None]
    return tuple(
        _adapted(operand, dtypes) if value is None else value
        for operand, value in zip(operands, typed, strict=True)
    )


def _adapted(numbers: Any, beside: list[Any]) -> Value:
    array = as_token(numbers)
    if not isinstance(array, np.ndarray):
        raise GraphError(f"expected a value, an array or numbers, got {type(numbers).__name__}")
    if any(dtype is object for dtype in beside) and array.ndim == 0:
        return _constant_of(numbers)  # NumPy will adapt it to each token
    numeric = [dtype for dtype in beside if isinstance(dtype, np.dtype) and dtype.kind != "b"]
    if not numeric:
        return _weakened(_constant_of(array), numbers)
    return _weakened(
        constant(numbers, np.result_type(*numeric, array.dtype.type(0).item())), numbers
    )
