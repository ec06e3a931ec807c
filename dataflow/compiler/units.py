"""The unit of a node that is in no region."""

from __future__ import annotations

import functools
from typing import Any

from dataflow.actors.behavior import BatchFunction, Behavior, Mapping
from dataflow.actors.wiring import Environment
from dataflow.compiler.cost import off_the_loop
from dataflow.compiler.plan import Unit
from dataflow.graph.array_limit import limited
from dataflow.graph.node import Node


def node_unit(node: Node) -> Unit:
    if node.operator.behavior is None:
        make = functools.partial(_kernel_behavior, node, off_the_loop(node))
    else:
        make = functools.partial(node.operator.behavior, node)
    rates = node.operator.rates(node)
    return Unit(node.path, (node,), node.inputs, node.outputs, rates, make, node=node)


def _kernel_behavior(node: Node, batch: BatchFunction | None, environment: Environment) -> Behavior:
    evaluate, attributes, width = limited(node), node.attributes, len(node.outputs)

    def fire(*tokens: Any) -> Any:
        results = evaluate(tokens, attributes)
        return results[0] if width == 1 else results

    behavior = Mapping(fire, len(node.inputs), width)
    behavior.batch = batch
    return behavior
