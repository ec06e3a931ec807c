"""A unit is what becomes one actor: a node, or a region of nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from dataflow.actors.behavior import Behavior, Mapping
from dataflow.actors.wiring import Environment
from dataflow.graph.node import Node
from dataflow.graph.operator import Rates
from dataflow.graph.value import Value


@attrs.frozen(eq=False)
class Unit:
    name: str
    nodes: Sequence[Node]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    rates: Rates
    make: Callable[[Environment], Behavior]

    @property
    def pacing(self) -> list[Value]:
        """The inputs whose tokens decide when it fires and when it ends."""
        return [
            value
            for port, value in enumerate(self.inputs)
            if not (value.node.is_producer or port in self.rates.sampled)
        ]


def node_unit(node: Node) -> Unit:
    make = functools.partial(node.operator.behavior or _kernel_behavior, node)
    return Unit(node.path, (node,), node.inputs, node.outputs, node.operator.rates(node), make)


def _kernel_behavior(node: Node, environment: Environment) -> Behavior:
    evaluate, attributes, width = node.operator.evaluate, node.attributes, len(node.outputs)

    def fire(*tokens: Any) -> Any:
        results = evaluate(tokens, attributes)
        return results[0] if width == 1 else results

    return Mapping(fire, len(node.inputs), width)
