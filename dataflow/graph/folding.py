"""Constant folding. `fold_node` is the one folder, and its callers differ only in when they ask.

A node with small results is folded as it is added, so that shape rules can read them. An importer
asks for a value of any size with `fold`. `compile` does the rest, and each stream the nodes that
follow from its parameters.
"""

from __future__ import annotations

from collections.abc import MutableMapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow import blobs
from dataflow.graph import attribute_json
from dataflow.graph.node import Node, Value
from dataflow.graph.order import sort_nodes
from dataflow.graph.registry import is_built_in
from dataflow.graph.types import Array
from dataflow.lazy import LazyModule
from dataflow.reach import reachable

if TYPE_CHECKING:
    from dataflow import cache
else:
    cache = LazyModule("dataflow.cache")  # it asks LLVM about the processor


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
