"""Weak floats: values that are float32 only because Python's floats name no precision.

`graph.constant(0.1)` is one, as is such a parameter, and whatever is computed from these and no
other floats. Where one meets float64, the node reads its twin in float64, made afresh from the
Python floats. So `time - graph.parameter("start", 1700000001.5)` loses nothing, and a graph with no
float64 in it stays as it is. A weak value's `widen` makes its twin.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import attrs
import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.conversion import converted
from dataflow.graph.node import Node, Value
from dataflow.graph.types import Array, TokenType

_DOUBLES = np.dtype(np.float64), np.dtype(np.complex128)


@attrs.frozen(eq=False)
class Literal:
    """The `widen` of a constant."""

    exact: Array
    make_constant: Callable[[Array], Value]

    def __call__(self, _: Value) -> Value:
        return self.make_constant(self.exact)


def inherit_weakness(node: Node) -> None:
    """Mark the results of a stateless node that reads no floats but weak ones."""
    floats = [v for v in node.inputs if not v.type.is_array or v.dtype.kind in "fc"]
    if floats and all(v.widen for v in floats) and node.attributes.get("dtype") is None:
        for value in node.outputs:
            value.widen = _computed_again if value.dtype == np.float32 else None


def should_widen(node: Node) -> bool:
    """Whether an array node would convert a weak input to float64, as an index never makes it."""
    if not any(value.widen for value in node.inputs):
        return False
    if any(value.type.shape is None for value in (*node.inputs, *node.outputs)):
        return any(value.type.is_array and value.dtype in _DOUBLES for value in node.inputs)
    dtypes = np.result_type(*(v.dtype for v in node.inputs)), *(v.dtype for v in node.outputs)
    if not any(dtype in _DOUBLES for dtype in dtypes):
        return False
    types = (TokenType(v.type.shape, _DOUBLES[0]) if v.widen else v.type for v in node.inputs)
    inferred = node.operator.infer(*types, **node.attributes)
    return tuple(v.type for v in node.outputs) in (inferred, (inferred,))


def widened(value: Value) -> Value:
    """A weak value's twin, and any other value itself."""
    return value if value.widen is None else value.widen(value)


def stand_for(inner: Value, outer: Value) -> None:
    """Make a body's input as weak as the value outside that it always equals."""
    if outer.widen is not None:
        inner.widen = functools.partial(_outside, outer)


def refuse_widening(start: Value, held: Value) -> None:
    """A state has no twin, so it may not meet float64 if its start was rounded to float32."""
    if isinstance(start.widen, Literal) and _is_rounded(start.widen.exact):
        held.widen = _refuse


def _is_rounded(exact: Array) -> bool:
    return not np.array_equal(exact, converted(exact, np.dtype(np.float32)), equal_nan=True)


def _refuse(held: Value) -> Value:
    raise GraphError(
        f"{held.node} starts from a Python float that float32 does not hold exactly, and meets "
        "float64; give the start as np.float64(...), or as np.float32(...) to accept the rounding"
    )


def _outside(outer: Value, _: Value) -> Value:
    return widened(outer)


def _computed_again(value: Value) -> Value:
    twins: dict[Value, Value] = {}
    pending = [value]
    while pending:
        top, node = pending[-1], pending[-1].node
        if top in twins:
            pending.pop()
        elif top.widen is not _computed_again:
            twins[top] = widened(top)
        elif missing := [each for each in node.inputs if each not in twins]:
            pending += missing
        else:
            again = node.operator.apply([twins[each] for each in node.inputs], node.attributes)
            twins.update(zip(node.outputs, again.outputs, strict=True))
    return twins[value]
