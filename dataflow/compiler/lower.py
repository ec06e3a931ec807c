"""From a region's nodes to a routine of native instructions, through each operator's own rule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dataflow.flow.memory import CURRENT, FED, MEMORIZE, PREVIOUS
from dataflow.graph.node import Node
from dataflow.graph.types import TokenType, type_of
from dataflow.graph.value import Value
from dataflow.kernels.builder import Builder, Tensor
from dataflow.kernels.instructions import DTYPES, Routine, State


def can_hold(type_: TokenType) -> bool:
    return type_.is_array and type_.is_fixed and type_.dtype in DTYPES


def can_lower(node: Node) -> bool:
    return (
        node.operator.lower is not None
        and all(can_hold(value.type) for value in (*node.inputs, *node.outputs))
        and node.operator.lowerable(node)
    )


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

    def read(value: Value) -> Tensor:
        known = constants.get(value, value.known)
        if known is not None and (value not in tensors or not tensors[value].is_constant):
            assert type_of(known) == value.type
            tensors[value] = builder.constant(known)
        return tensors[value]

    for node in nodes:
        builder.path = node.path
        if node.operator is MEMORIZE:
            tensors[node.outputs[CURRENT]] = read(node.inputs[FED])
        elif any(value.known is None for value in node.outputs):
            tensors.update(_lower_node(builder, node, [read(value) for value in node.inputs]))
    return builder.finish(
        inputs=[placeholders[value] for value in inputs],
        outputs=[read(value) for value in outputs],
        parameters=[placeholders[value] for value in parameters],
        states=[
            State(tensors[m.outputs[PREVIOUS]], read(m.inputs[FED]), m.attributes["delay"])
            for m in memories
        ],
    )


def _lower_node(builder: Builder, node: Node, operands: list[Tensor]) -> dict[Value, Tensor]:
    assert node.operator.lower is not None
    lowered = node.operator.lower(builder, *operands, **node.attributes)
    results = dict(
        zip(node.outputs, (lowered,) if len(node.outputs) == 1 else lowered, strict=True)
    )
    for value, tensor in results.items():
        if TokenType(tensor.shape, tensor.dtype) != value.type:
            raise ValueError(f"the lowering of {node} gives {tensor}, not {value.type}")
    return results
