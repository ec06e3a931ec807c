"""Constant folding. `fold_node` is the one folder, and its callers differ only in when they ask.

A node with small results is folded as it is added, so that shape rules can read them. An importer
asks for a value of any size with `fold`. `compile` does the rest, and each stream the nodes that
follow from its parameters.
"""

from __future__ import annotations

from collections.abc import Callable, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow import blobs
from dataflow.graph import attribute_json
from dataflow.graph.node import Node
from dataflow.graph.order import sort_nodes
from dataflow.graph.registry import is_built_in
from dataflow.graph.types import Array
from dataflow.graph.value import Value
from dataflow.lazy import LazyModule
from dataflow.reach import reachable

if TYPE_CHECKING:
    from dataflow import cache
else:
    cache = LazyModule("dataflow.cache")  # it asks LLVM about the processor

_REARRANGING = frozenset(
    ("getitem", "take", "concatenate", "stack", "split", "reshape", "squeeze", "expand_dims")
)
_LONGEST_SHAPE = 64
_FARTHEST = 16
"""Nodes back from a value. Shape arithmetic is short."""


def fold_node(node: Node, tokens: MutableMapping[Value, Any], *, keep: bool = False) -> bool:
    """Add its results to `tokens`, if each of its inputs is there or is `known`.

    With `keep`, rearranged weights are kept in the cache like the weights themselves.
    """
    if all(value.known is not None for value in node.outputs):
        tokens.update((value, value.known) for value in node.outputs)
        return True
    if node.operator.kernel is None or node.operator.runs_user_code:
        return False
    if not all(value in tokens or value.known is not None for value in node.inputs):
        return False
    operands = [tokens.get(value, value.known) for value in node.inputs]
    if keep and _rearranges_weights(node, operands):
        results: Sequence[Any] = [_kept(node, operands)]
    else:
        results = node.operator.evaluate(operands, node.attributes)
    tokens.update(zip(node.outputs, results, strict=True))
    return True


def fold(value: Value) -> Array | None:
    """The array that every token equals, if constants alone decide it, whatever its size."""
    if value.known is not None:
        return value.known
    needed = []
    for node in reachable([value.node], lambda n: (v.node for v in n.inputs if v.known is None)):
        if node.operator.kernel is None or node.operator.binds_late or not node.operator.pure:
            return None
        needed.append(node)
    tokens: dict[Value, Array] = {}
    for node in sort_nodes(needed):
        fold_node(node, tokens)
    return tokens[value]


def _rearranges_weights(node: Node, operands: Sequence[Any]) -> bool:
    """As a transposition does. What makes more than it reads is cheaper to make than to store."""
    if not (len(node.outputs) == 1 and node.outputs[0].type.is_fixed):
        return False
    size = (node.outputs[0].size or 0) * node.outputs[0].dtype.itemsize
    if size < blobs.LARGE_BYTES or node.bodies or not is_built_in(node.operator):
        return False
    if not all(type(each) is np.ndarray for each in operands):
        return False
    large = [each for each in operands if each.nbytes >= blobs.LARGE_BYTES]
    return size <= sum(each.nbytes for each in large) and all(map(blobs.blob_of, large))


def _kept(node: Node, operands: Sequence[Array]) -> Array:
    def compute() -> Array:
        (result,) = node.operator.evaluate(operands, node.attributes)
        return result

    given = [(blobs.digest_of(each), each.dtype.str, each.shape) for each in operands]
    stated = attribute_json.to_text(dict(node.attributes))
    result = cache.mapped(cache.key_of("fold", node.operator.name, stated, given), compute)
    for each in operands:
        blobs.page_out(each)
    return result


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
