"""From a region's nodes to a routine of native instructions, through each operator's own rule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from dataflow.flow.memory import CURRENT, FED, MEMORIZE
from dataflow.graph.lowering import Lowering
from dataflow.graph.node import Node
from dataflow.graph.value import Value
from dataflow.kernels.ir.builder import Builder
from dataflow.kernels.ir.instructions import Routine, State


@attrs.frozen(eq=False)
class RegionSpec:
    """A region's nodes, sorted, and the values at its edge. It is all that lowering may read."""

    nodes: Sequence[Node]
    inputs: Sequence[Value]
    parameters: Sequence[Value]
    outputs: Sequence[Value]
    states: Sequence[tuple[Value, Value, int]]
    """The first value holds what the second did, that many steps before."""
    constants: Mapping[Value, Any] = {}

    @property
    def given(self) -> list[Value]:
        return [*self.inputs, *self.parameters, *(previous for previous, _, _ in self.states)]


def lower(cut: RegionSpec) -> Routine:
    builder = Builder()
    given = {value: builder.placeholder(value.type.sizes, value.dtype) for value in cut.given}
    lowering = Lowering(builder, dict(given), cut.constants)
    read = lowering.read
    for node in cut.nodes:
        if node.operator is MEMORIZE:
            lowering.tensors[node.outputs[CURRENT]] = read(node.inputs[FED])
        else:
            lowering.add(node)
    return builder.finish(
        inputs=[given[value] for value in cut.inputs],
        outputs=[read(value) for value in cut.outputs],
        parameters=[given[value] for value in cut.parameters],
        states=[State(given[previous], read(fed), delay) for previous, fed, delay in cut.states],
    )
