"""Operators that NumPy has, and that machine code and ONNX get as a decomposition into others.

Such a node stays whole in the graph, where its kernel is NumPy's own function and its gradient has
a closed form. The decomposition is traced for the node's types only to lower it or to export it.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from dataflow.graph.bodies import BodySet
from dataflow.graph.graph import Graph
from dataflow.graph.lowering import can_lower_body, lower_body
from dataflow.graph.node import Node, Value
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.types import TokenType
from dataflow.kernels.ir.builder import Builder, Tensor

DECOMPOSITIONS: dict[str, Callable[..., Value]] = {}
"""By operator: from values for a node's inputs, and its attributes, to its result."""


def decomposed(
    name: str,
    inputs: tuple[str, ...],
    infer: Callable[..., TokenType],
    *,
    kernel: Callable[..., Any],
    decomposition: Callable[..., Value],
    gradient: Any = None,
    is_small: Callable[[Node], bool] = lambda node: True,
) -> Operator:
    """Register one. A node that is not small enough for its decomposition stays on NumPy."""

    def lower(builder: Builder, *operands: Tensor, **attributes: Any) -> Tensor:
        shapes = (tuple(n if isinstance(n, int) else None for n in x.shape) for x in operands)
        body = _body(name, map(TokenType, shapes, (x.dtype for x in operands)), attributes)
        return lower_body(builder, body, operands, builder.path)[0]

    def lowerable(node: Node) -> bool:
        return is_small(node) and can_lower_body(decomposition_of(node), [node.outputs[0].type])

    DECOMPOSITIONS[name] = decomposition
    rules = {"kernel": kernel, "lower": lower, "lowerable": lowerable, "gradient": gradient}
    return register(Operator(name, inputs, infer, **rules))


def decomposition_of(node: Node) -> Graph:
    """A body that does the node's work."""
    return _body(node.operator.name, (value.type for value in node.inputs), node.attributes)


def _body(name: str, types: Iterable[TokenType], attributes: Mapping[str, Any]) -> Graph:
    return _traced(name, tuple(types), tuple(attributes.items()))


@functools.lru_cache(256)
def _traced(
    name: str, types: tuple[TokenType, ...], attributes: tuple[tuple[str, Any], ...]
) -> Graph:
    def build(operands: list[Value]) -> list[Value]:
        return [DECOMPOSITIONS[name](*operands, **dict(attributes))]

    # An empty context, since the caller may be in the middle of building a graph.
    return contextvars.Context().run(BodySet(types).trace, name, build)
