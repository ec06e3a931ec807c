"""Constant folding over a whole graph: the tokens of its static values, and of those in bodies."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import attrs

from dataflow.errors import GraphError
from dataflow.flow.control.operators import varying_inputs
from dataflow.graph.bodies import live_nodes
from dataflow.graph.folding import fold_node
from dataflow.graph.generic import expansion_of
from dataflow.graph.graph import PARAMETER, Graph
from dataflow.graph.node import Node, Value
from dataflow.graph.operator import CONSTANT


@attrs.frozen
class Statics:
    """The values that are always available: folded constants, and what parameters decide."""

    constants: Mapping[Value, Any] = {}
    """Only those that something reads as a stream runs."""
    derived: tuple[Node, ...] = ()
    """The parameters, and the static nodes that depend on one, in order."""

    def evaluate(self, parameters: Mapping[str, Any]) -> dict[Any, Any]:
        """The token of every static value that depends on a parameter."""
        variables: dict[Any, Any] = {}
        tokens = ChainMap(variables, self.constants)  # type: ignore[arg-type]  # only read
        for node in self.derived:
            if node.operator is PARAMETER:
                variables[node.outputs[0]] = parameters[node.attributes["port"]]
            else:
                _fold_or_refuse(node, tokens, keep=False)
        return variables


def fold_statics(nodes: Sequence[Node], results: Iterable[Value]) -> Statics:
    """Of sorted nodes. In their bodies, all that follows from constants alone becomes `known`."""
    constants: dict[Value, Any] = {}
    unfolded = []
    for node in nodes:
        if node.operator is CONSTANT:
            constants[node.outputs[0]] = node.attributes["token"]
        elif not (node.is_static and _fold_or_refuse(node, constants, keep=True)):
            unfolded.append(node)
    _fold_bodies(nodes, constants)
    read = {*results, *(value for node in unfolded for value in node.inputs)}
    return Statics(
        {value: token for value, token in constants.items() if value in read},
        tuple(node for node in unfolded if node.is_static),
    )


def _fold_or_refuse(node: Node, tokens: MutableMapping[Value, Any], *, keep: bool) -> bool:
    try:
        return fold_node(node, tokens, keep=keep)
    except Exception as error:
        raise GraphError(
            f"{node} cannot be computed from its constants and parameters: {error}"
        ) from error


def _fold_bodies(nodes: Sequence[Node], constants: Mapping[Value, Any]) -> None:
    for node in nodes:
        for body, fixed in _fixed_inputs(node):
            for inner, outer in fixed:
                token = constants.get(outer, outer.known)
                inner.known = token if inner.type.is_array else None
            members = live_nodes(body)
            for member in members:
                results: dict[Value, Any] = {}
                # The branch may never be taken. If it is, the node fails then.
                with contextlib.suppress(Exception):
                    fold_node(member, results, keep=True)
                for value, result in results.items():
                    value.known = result if value.type.is_array else None
            _fold_bodies(members, {})


def _fixed_inputs(node: Node) -> Iterator[tuple[Graph, list[tuple[Value, Value]]]]:
    """Each body, with those of its inputs that always equal an input of the node."""
    expansion = expansion_of(node)
    varying = varying_inputs(node) if node.bodies else 0
    for body in node.bodies if expansion is None else (expansion,):
        inner = list(body.inputs.values())[varying:]
        yield body, list(zip(inner[::-1], node.inputs[::-1], strict=False))
