"""The passes over a graph's nodes, which both back ends share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from dataflow.errors import GraphError
from dataflow.flow.memory import FED, MEMORIZE
from dataflow.graph.graph import PARAMETER, Graph
from dataflow.graph.node import Node
from dataflow.graph.operator import CONSTANT
from dataflow.graph.value import Value


def check_complete(graph: Graph) -> None:
    for node in graph.nodes:
        if node.operator is MEMORIZE and len(node.inputs) <= FED:
            raise GraphError(
                f"{node} is a Memorize that is never fed; call .feed(next_state) on it"
            )
    if not (graph.outputs or any(node.operator.runs_user_code for node in graph.nodes)):
        raise GraphError(
            f"graph {graph.name!r} has no output, so it would do nothing; "
            "add one with graph.output(name, value)"
        )


def sort_nodes(nodes: Sequence[Node]) -> list[Node]:
    """Each node after those that it reads, `previous` aside, and otherwise in the order given."""
    ordered: dict[Node, None] = {}
    for root in nodes:
        trail = {} if root in ordered else {root: iter(root.inputs)}
        while trail:
            node, operands = next(reversed(trail.items()))
            source = next(
                (v.node for v in operands if not (v.is_delayed or v.node in ordered)), None
            )
            if source is None:
                ordered[node] = None
                trail.popitem()
            elif source in trail:
                raise _illegal_cycle(list(trail)[list(trail).index(source) :])
            else:
                trail[source] = iter(source.inputs)
    return list(ordered)


def _illegal_cycle(cycle: list[Node]) -> GraphError:
    route = " -> ".join(repr(node.path) for node in [cycle[0], *reversed(cycle)])
    return GraphError(
        f"{cycle[0]} is on a cycle with no Memorize, so it could never fire: {route}; "
        "close the cycle with flow.memorize, and read its .previous"
    )


def drop_unused(nodes: Sequence[Node], graph: Graph) -> list[Node]:
    frontier = [value.node for value in graph.outputs.values()]
    frontier += (node for node in nodes if node.operator.runs_user_code)
    used: set[Node] = set()
    while frontier:
        if (node := frontier.pop()) not in used:
            used.add(node)
            frontier += (value.node for value in node.inputs)
    return [node for node in nodes if node in used]


@attrs.frozen
class Producers:
    """The values that are always available: constants, folded here, and what parameters decide."""

    constants: Mapping[Value, Any]
    derived: tuple[Node, ...]
    """The parameters, and the array maths on producers that reads one, in order."""

    def evaluate(self, parameters: Mapping[str, Any]) -> dict[Any, Any]:
        """The token of every producer that depends on a parameter."""
        tokens: dict[Any, Any] = {}
        for node in self.derived:
            if node.operator is PARAMETER:
                tokens[node.outputs[0]] = parameters[node.attributes["port"]]
            else:
                operands = [tokens[v] if v in tokens else self.constants[v] for v in node.inputs]
                tokens.update(zip(node.outputs, _evaluate(node, operands), strict=True))
        return tokens


def fold_producers(nodes: Sequence[Node]) -> Producers:
    constants: dict[Value, Any] = {}
    derived = []
    for node in (node for node in nodes if node.is_producer):
        if node.operator is CONSTANT:
            constants[node.outputs[0]] = node.attributes["token"]
        elif all(value.known is not None for value in node.outputs):
            constants.update((value, value.known) for value in node.outputs)
        elif node.operator is not PARAMETER and all(value in constants for value in node.inputs):
            operands = [constants[value] for value in node.inputs]
            constants.update(zip(node.outputs, _evaluate(node, operands), strict=True))
        else:
            derived.append(node)
    return Producers(constants, tuple(derived))


def _evaluate(node: Node, operands: Sequence[Any]) -> Sequence[Any]:
    try:
        return node.operator.evaluate(operands, node.attributes)
    except Exception as error:
        raise GraphError(
            f"{node} cannot be computed from its constants and parameters: {error}"
        ) from error
