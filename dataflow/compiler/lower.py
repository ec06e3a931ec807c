"""From a region's nodes to a routine of native instructions, through each operator's own rule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dataflow.flow.memory import CURRENT, FED, MEMORIZE, PREVIOUS
from dataflow.graph.lowering import Lowering, can_hold, can_lower
from dataflow.graph.node import Node
from dataflow.graph.value import Value
from dataflow.kernels.builder import Builder
from dataflow.kernels.instructions import Routine, State

__all__ = ["can_hold", "can_lower", "lower_region"]


def lower_region(
    nodes: Sequence[Node],
    inputs: Sequence[Value],
    parameters: Sequence[Value],
    outputs: Sequence[Value],
    constants: Mapping[Value, Any],
) -> Routine:
    """`nodes` are sorted. The routine has a state for each Memorize among them, in that order."""
    builder = Builder()
    memories = [node for node in nodes if node.operator is MEMORIZE]
    given = [*inputs, *parameters, *(memory.outputs[PREVIOUS] for memory in memories)]
    tensors = {value: builder.placeholder(value.type.sizes, value.dtype) for value in given}
    placeholders = dict(tensors)
    lowering = Lowering(builder, tensors, constants)
    read = lowering.read
    for node in nodes:
        if node.operator is MEMORIZE:
            tensors[node.outputs[CURRENT]] = read(node.inputs[FED])
        else:
            lowering.add(node)
    return builder.finish(
        inputs=[placeholders[value] for value in inputs],
        outputs=[read(value) for value in outputs],
        parameters=[placeholders[value] for value in parameters],
        states=[
            State(tensors[m.outputs[PREVIOUS]], read(m.inputs[FED]), m.attributes["delay"])
            for m in memories
        ],
    )
