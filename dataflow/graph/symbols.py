"""The sizes of values as expressions over symbols, where their types only say None.

A symbol stands for the size of one axis in the k-th token of the value that it starts at, its
*origin*. An array node makes its k-th token of the k-th tokens of its inputs, so its rule can state
its sizes in their symbols. Any other node may drop, repeat or delay tokens, and starts new ones:

    ids = graph.input("ids", (1, None), "int64")      # (1, a)
    past = flow.memorize(empty, shape=(1, None))      # (1, b)
    ops.concatenate([past.previous, ids], 1)          # (1, a + b)

An expression is true of every token that is made. It promises nothing of one whose node fails.

Sizes are worked out when first asked for, and no graph stores them: a copy, a pickle and a saved
graph get symbols of their own, and an edit forgets those downstream of it. That is why a node's
attributes never hold a symbol, and speak of its operands' axes instead (see `ops/varying.py`).
"""

from __future__ import annotations

import contextlib
import itertools
import re
import weakref
from collections.abc import Iterable, Sequence
from types import MappingProxyType
from typing import Any

from dataflow.errors import GraphError
from dataflow.graph.node import Node, Symbolic, Value
from dataflow.graph.types import Dims, Shape, TokenType, sized_type
from dataflow.kernels.ir.sizes import Dim, Size, Varies, substitute, symbol

_NUMBERS = itertools.count()


class Symbol(str):
    """A symbol's name, which is unique in the process. Names sort in the order they were made."""

    origin: weakref.ref[Value]
    """Weak, since the caches of `sizes` outlive graphs."""
    axis: int

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def dims_of(value: Value) -> Dims:
    """The size of each axis of an array value, whose rank must be known."""
    if value.symbolic is None:
        if None not in (shape := value.shape):
            return shape  # type: ignore[return-value]
        _work_out(value.node)
    assert value.symbolic is not None
    return value.symbolic.dims


def symbolic_of(value: Value) -> Symbolic:
    dims = dims_of(value)
    value.symbolic = value.symbolic or Symbolic(dims)
    return value.symbolic


def forget_sizes(nodes: Iterable[Node]) -> None:
    """Their inputs have changed. Whatever is downstream must be among them."""
    for node in nodes:
        for value in node.outputs:
            value.symbolic = None
        for body in node.bodies:
            forget_sizes(body.nodes)


def origin_of(name: str) -> tuple[Value, int]:
    """The value and the axis that a symbol starts at."""
    assert isinstance(name, Symbol)
    value = name.origin()
    assert value is not None
    return value, name.axis


def infer_with_sizes(node: Node) -> tuple[TokenType, ...] | None:
    """An array node's output types, with expressions for the sizes that vary.

    None if its rule cannot tell. Asked again with plain types, the rule then says what it can, or
    raises an error that speaks of shapes as the user sees them.
    """
    types = [sized_type(dims_of(value), value.dtype) for value in node.inputs]
    with contextlib.suppress(GraphError, Varies):
        inferred = node.operator.infer(*types, **node.attributes)
        return inferred if isinstance(inferred, tuple) else (inferred,)
    return None


def numbered(values: Iterable[Value]) -> list[Dims]:
    """Their sizes, with the symbols renamed by their order, as a key that another process meets."""
    shapes = [dims_of(value) for value in values]
    names = sorted({name for dims in shapes for n in dims for name in _symbols(n)})
    renamed = {name: symbol(f"s{number:04}") for number, name in enumerate(names)}
    return [tuple(substitute(n, renamed) for n in dims) for dims in shapes]


def describe(dim: Dim) -> str:
    """With each symbol as its user named it, or else as its origin's axis, like `ids[1]`."""
    titles = {name: _title(*origin_of(name)) for name in _symbols(dim)}
    return re.sub(r"s\d+", lambda found: titles[found[0]], str(dim))


def names_of(value: Value) -> tuple[str | None, ...]:
    """The name that each axis of a graph's input was declared with, if any has one."""
    return () if value.node.inputs else value.node.attributes.get("names", ())


def set_names(value: Value, names: Sequence[str | None]) -> None:
    others = {key: each for key, each in value.node.attributes.items() if key != "names"}
    value.node.attributes = MappingProxyType(others | ({"names": (*names,)} if any(names) else {}))


def first_named(value: Value, name: str) -> tuple[Value, int]:
    """The first input of the value's graph that has an axis of this name, and that axis."""
    graph = value.node.owner.graph
    inputs = (*(() if graph is None else graph.inputs.values()), value)
    first = next(each for each in inputs if name in names_of(each))
    return first, names_of(first).index(name)


def input_dims(node: Node) -> list[Sequence[Dim | None] | None]:
    """Axes of one name share a symbol, and a body sees the symbols of the node that holds it."""
    (value,), holder, graph = node.outputs, node.owner.holder, node.owner.graph
    if holder is None or graph is None:
        named = {name: _named(value, name) for name in names_of(value) if name}
        return [[named.get(name or "") for name in names_of(value)]]
    ports = list(graph.inputs.values())
    place = next(number for number, port in enumerate(ports) if port is value)
    outer = holder.inputs[place - len(ports)]
    counts = holder.attributes if holder.bodies else {}
    if place < counts.get("carried", 0) or outer.type.shape is None:
        return [None]
    is_row = place < counts.get("carried", 0) + counts.get("scanned", 0)
    return [dims_of(outer)[is_row:]]


def _named(value: Value, name: str) -> Dim:
    first, axis = first_named(value, name)
    return new_symbol(value, axis) if first is value else dims_of(first)[axis]


def _title(value: Value, axis: int) -> str:
    if name := dict(enumerate(names_of(value))).get(axis):
        return name
    port = None if value.node.inputs else value.node.attributes.get("port")
    return f"{port if port and not value.node.owner.is_body else value.path}[{axis}]"


def _symbols(dim: Dim) -> frozenset[str]:
    return dim.symbols if isinstance(dim, Size) else frozenset()


def new_symbol(origin: Value, axis: int) -> Size:
    name = Symbol(f"s{next(_NUMBERS):09}")
    name.origin, name.axis = weakref.ref(origin), axis
    return symbol(name)


def _is_open(value: Value) -> bool:
    return value.symbolic is None and None in (value.type.shape or ())


def _work_out(last: Node) -> None:
    """Producers first, and without recursion, since a graph may be thousands of nodes deep."""
    pending = [last]
    while pending:
        node = pending[-1]
        passes_on = node.operator.has_plain_rule or node.operator.dims is not None
        if not any(map(_is_open, node.outputs)):
            pending.pop()
        elif passes_on and (missing := [v.node for v in node.inputs if _is_open(v)]):
            pending += missing
        else:
            stated = _stated(node)
            for value in filter(_is_open, node.outputs):
                value.symbolic = Symbolic(_completed(value, stated[value.index]))


def _stated(node: Node) -> Sequence[Dims | Shape | None]:
    if node.operator.dims is not None:
        return node.operator.dims(node)
    if node.operator.has_plain_rule and all(v.type.shape is not None for v in node.inputs):
        return [type_.shape for type_ in infer_with_sizes(node) or ()] or [None] * len(node.outputs)
    return [None] * len(node.outputs)


def _completed(value: Value, stated: Dims | Shape | None) -> Dims:
    """The type's own sizes, then those that are stated, and a new symbol for each that is left."""
    sizes = zip(value.shape, stated or value.shape, strict=True)
    return tuple(
        fixed if fixed is not None else new_symbol(value, axis) if size is None else size
        for axis, (fixed, size) in enumerate(sizes)
    )
