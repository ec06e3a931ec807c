"""A unit is what becomes one actor: a node, or a region of nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from dataflow.actors.behavior import BatchFunction, Behavior, Mapping
from dataflow.actors.lanes import Lanes
from dataflow.actors.wiring import Environment
from dataflow.compiler.cost import off_the_loop
from dataflow.graph.node import Node
from dataflow.graph.operator import Rates
from dataflow.graph.value import Value

if TYPE_CHECKING:
    from dataflow.compiler.plan import Plan
    from dataflow.compiler.subgraph import CompiledSubgraph
    from dataflow.kernels.cpu.kernel import Kernel


@attrs.frozen(eq=False)
class Unit:
    name: str
    nodes: Sequence[Node]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    rates: Rates
    make: Callable[[Environment], Behavior]
    node: Node | None = attrs.field(default=None, kw_only=True)
    """Its one node, unless it is a region."""
    kernel: Kernel | None = attrs.field(default=None, kw_only=True)
    """A region's machine code."""
    lanes: Callable[[Environment], Lanes] | None = attrs.field(default=None, kw_only=True)
    """Makes a table of a region's states, if its calls are always short."""
    plan: Plan | None = attrs.field(default=None, kw_only=True)
    """That of a `keyed` node's function."""
    bodies: Sequence[CompiledSubgraph] = attrs.field(default=(), kw_only=True)
    """The compiled bodies of a branch or a loop."""
    holder: Node | None = attrs.field(default=None, kw_only=True)
    """The branch or loop whose results it gives, if the nodes of the bodies are units too."""

    @property
    def results(self) -> Sequence[Value]:
        """Its outputs, but for those that go to its own bodies."""
        return self.outputs if self.holder is None else self.holder.outputs

    @property
    def pacing(self) -> list[Value]:
        """The inputs whose tokens decide when it fires and when it ends."""
        return [
            value
            for port, value in enumerate(self.inputs)
            if not (value.node.is_static or port in self.rates.sampled)
        ]


def node_unit(node: Node) -> Unit:
    if node.operator.behavior is None:
        make = functools.partial(_kernel_behavior, node, off_the_loop(node))
    else:
        make = functools.partial(node.operator.behavior, node)
    rates = node.operator.rates(node)
    return Unit(node.path, (node,), node.inputs, node.outputs, rates, make, node=node)


def _kernel_behavior(node: Node, batch: BatchFunction | None, environment: Environment) -> Behavior:
    evaluate, attributes, width = node.operator.evaluate, node.attributes, len(node.outputs)

    def fire(*tokens: Any) -> Any:
        results = evaluate(tokens, attributes)
        return results[0] if width == 1 else results

    behavior = Mapping(fire, len(node.inputs), width)
    behavior.batch = batch
    return behavior
