"""Bodies: subgraphs that take one token on each input, and give one on each output.

All bodies of a node have the same inputs: their operands, and then every outer value that any of
them captures. The captures are the node's last inputs, so no edge crosses a body's boundary.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import attrs

from dataflow.graph.graph import INPUT, PARAMETER, Graph
from dataflow.graph.node import Node, Value
from dataflow.graph.operator import CONSTANT, as_value
from dataflow.graph.order import needed_nodes, sort_nodes
from dataflow.graph.symbols import symbolic_of
from dataflow.graph.tracing import TRACER, Tracer, traced_by
from dataflow.graph.types import TokenType
from dataflow.graph.weak import stand_for


@attrs.define(eq=False)
class BodySet:
    """The bodies of one node, as they are traced."""

    operands: Sequence[Value | TokenType]
    """For a value, the body is told what is known of it. A type says that it varies."""
    _traced: list[tuple[Graph, Tracer]] = attrs.Factory(list)

    def trace(self, name: str, build: Callable[[list[Value]], Iterable[Any]]) -> Graph:
        """Add the body that `build` makes, from its operands to its results."""
        body = Graph(name)
        body.contents.members.is_body = True
        given = [operand for operand in self.operands if isinstance(operand, Value)]
        tracer = Tracer(
            body.contents.members, TRACER.get(), lambda outer: _add_input(body, outer), given
        )
        with traced_by(tracer):
            results = build([_add_input(body, operand) for operand in self.operands])
            body.contents.outputs = {f"result{n}": as_value(each) for n, each in enumerate(results)}
        self._traced.append((body, tracer))
        return body

    def close(self) -> tuple[tuple[Graph, ...], list[Value]]:
        """The finished bodies, and the outer values that they capture."""
        captures = list(dict.fromkeys(v for _, tracer in self._traced for v in tracer.captures))
        for body, tracer in self._traced:
            operands = list(body.inputs.values())[: len(self.operands)]
            _order_inputs(body, [*operands, *map(tracer.capture, captures)])
            _forget_outer_knowledge(body)
        return tuple(body for body, _ in self._traced), captures


def _add_input(body: Graph, outer: Value | TokenType) -> Value:
    name = f"operand{len(body.inputs)}"
    inner = body.contents.add_port(INPUT, name, outer.type if isinstance(outer, Value) else outer)
    if isinstance(outer, Value):
        inner.known, inner.node.is_static = outer.known, outer.node.is_static
        stand_for(inner, outer)
        if outer.symbolic is not None or None in (outer.type.shape or ()):
            inner.symbolic = symbolic_of(outer)
    body.contents.inputs[name] = inner
    return inner


def _order_inputs(body: Graph, ordered: Sequence[Value]) -> None:
    body.contents.inputs = dict(zip(body.inputs, ordered, strict=True))
    for name, value in body.inputs.items():
        value.node.label.name = f"{INPUT.name}:{name}"
        value.node.attributes = {"port": name, "type": value.type}


def _forget_outer_knowledge(body: Graph) -> None:
    """It served the tracing only. An edit outside may change it, so `compile` finds it afresh."""
    stale = {value for value in body.inputs.values() if value.known is not None}
    for node in sort_nodes(body.nodes) if stale else ():
        if node.operator.know is None and not stale.isdisjoint(node.inputs):
            stale.update(node.outputs)
    for value in stale:
        value.known = None


def as_graph(body: Graph, parameters: Collection[str]) -> Graph:
    """A copy that can be compiled by itself, with the same paths. Some inputs become parameters."""
    graph = body.copy()
    graph.contents.members.holder = body.contents.members.holder
    for name in parameters:
        node = (value := graph.contents.inputs.pop(name)).node
        graph.contents.parameters[name], node.operator = value, PARAMETER
        node.attributes = {**node.attributes, "default": None}
    return graph


def live_nodes(graph: Graph) -> list[Node]:
    """The nodes that an output or a user's code depends on, sorted."""
    used = needed_nodes(graph.nodes, graph.outputs.values())
    return [node for node in sort_nodes(graph.nodes) if node in used]


def working_nodes(body: Graph) -> list[Node]:
    """The live nodes of a body that have something to compute each time that it runs."""
    return [
        node
        for node in live_nodes(body)
        if not (node.operator is INPUT or node.operator is CONSTANT or is_known(node))
    ]


def fixed_tokens(body: Graph) -> dict[Value, Any]:
    """The tokens that are the same each time that a body runs."""
    tokens = {v: v.known for node in body.nodes for v in node.outputs if v.known is not None}
    constants = (node for node in body.nodes if node.operator is CONSTANT)
    return tokens | {node.outputs[0]: node.attributes["token"] for node in constants}


def is_known(node: Node) -> bool:
    return bool(node.outputs) and all(value.known is not None for value in node.outputs)
