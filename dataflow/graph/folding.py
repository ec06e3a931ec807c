"""What can be known of a value while its graph is being built."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from dataflow.graph.types import Array
from dataflow.graph.value import Value

_REARRANGING = frozenset(
    ("getitem", "take", "concatenate", "stack", "split", "reshape", "squeeze", "expand_dims")
)
_LONGEST_SHAPE = 64
_FARTHEST = 16
"""Nodes back from a value. Shape arithmetic is short."""


def fold(value: Value) -> Array | None:
    """The array that every token equals, if constants alone decide it, whatever its size."""
    arrays: dict[Value, Array] = {}
    pending = [value]
    while pending:
        top = pending[-1]
        node = top.node
        if top.known is not None:
            arrays[top] = top.known
        if top in arrays:
            pending.pop()
        elif node.operator.kernel is None or node.operator.binds_late or not node.operator.pure:
            return None
        elif missing := [each for each in node.inputs if each not in arrays]:
            pending += missing
        else:
            results = node.operator.evaluate([arrays[v] for v in node.inputs], node.attributes)
            arrays.update(zip(node.outputs, results, strict=True))
    return arrays[value]


def known_elements(value: Value) -> Array | None:
    """A small integer token as objects, with None for each element that varies.

    So the fixed sizes in a shape stay known, though they travel beside one that varies.
    """
    found: dict[Value, Array | None] = {}

    def look(each: Value, depth: int) -> Array | None:
        if each not in found:
            found[each] = _elements(each, lambda inner: look(inner, depth - 1) if depth else None)
        return found[each]

    return look(value, _FARTHEST)


def _elements(value: Value, look: Callable[[Value], Array | None]) -> Array | None:
    if not value.type.is_fixed or value.dtype.kind != "i" or (value.size or 0) > _LONGEST_SHAPE:
        return None
    if value.known is not None:
        return value.known.astype(object)
    node, name = value.node, value.node.operator.name
    if name == "shape":
        return np.array(node.inputs[0].shape, object)
    if (
        name == "astype"
        and value.dtype.itemsize >= 4
        and (same := look(node.inputs[0])) is not None
    ):
        return same
    if name in _REARRANGING:
        operands: list[Any] = list(map(look, node.inputs))
        if name in ("getitem", "take"):
            operands[1:] = [each.known for each in node.inputs[1:]]
        if all(operand is not None for operand in operands):
            return node.operator.evaluate(operands, node.attributes)[0].astype(object)
    return np.full(value.type.sizes, None)
