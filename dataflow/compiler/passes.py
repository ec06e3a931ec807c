"""The passes over a graph's nodes, which both back ends share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from dataflow.errors import GraphError
from dataflow.flow.control.operators import varying_inputs
from dataflow.flow.memory import FED, MEMORIZE
from dataflow.graph.bodies import is_known, live_nodes
from dataflow.graph.generic import expansion_of
from dataflow.graph.graph import PARAMETER, Graph
from dataflow.graph.node import Node, nested_nodes
from dataflow.graph.operator import CONSTANT
from dataflow.graph.value import Value


def check_complete(graph: Graph) -> None:
    for node in nested_nodes(graph.nodes):
        if node.operator is MEMORIZE and len(node.inputs) <= FED:
            raise GraphError(
                f"{node} is a Memorize that is never fed; call .feed(next_state) on it"
            )
    if not (graph.outputs or any(node.operator.runs_user_code for node in graph.nodes)):
        raise GraphError(
            f"graph {graph.name!r} has no output, so it would do nothing; "
            "add one with graph.output(name, value), or give a sink graph.include(source())"
        )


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
    for node in (node for node in nodes if node.is_static):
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


def fold_bodies(nodes: Sequence[Node], constants: Mapping[Value, Any]) -> None:
    """Inside the bodies of `nodes`, make all that follows from constants alone `known`."""
    for node in nodes:
        for body, fixed in _fixed_inputs(node):
            for inner, outer in fixed:
                token = constants.get(outer, outer.known)
                inner.known = token if inner.type.is_array else None
            members = live_nodes(body)
            for member in members:
                _fold(member)
            fold_bodies(members, {})


def _fixed_inputs(node: Node) -> Iterator[tuple[Graph, list[tuple[Value, Value]]]]:
    """Each body, with those of its inputs that always equal an input of the node."""
    expansion = expansion_of(node)
    varying = varying_inputs(node) if node.bodies else 0
    for body in node.bodies if expansion is None else (expansion,):
        inner = list(body.inputs.values())[varying:]
        yield body, list(zip(inner[::-1], node.inputs[::-1], strict=False))


def _fold(node: Node) -> None:
    operands = [value.known for value in node.inputs]
    if node.operator.kernel is None or is_known(node) or node.operator.runs_user_code:
        return
    if all(operand is not None for operand in operands):
        # The branch may never be taken. If it is, the node fails then.
        with contextlib.suppress(Exception):
            results = node.operator.evaluate(operands, node.attributes)
            for value, result in zip(node.outputs, results, strict=True):
                value.known = result if value.type.is_array else None


def _evaluate(node: Node, operands: Sequence[Any]) -> Sequence[Any]:
    try:
        return node.operator.evaluate(operands, node.attributes)
    except Exception as error:
        raise GraphError(
            f"{node} cannot be computed from its constants and parameters: {error}"
        ) from error
