"""From a region's nodes to a routine of native instructions, through each operator's own rule."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from dataflow.flow.memory import CURRENT, FED, MEMORIZE
from dataflow.graph.lowering import Lowering, shapes_of
from dataflow.graph.node import Node, Value
from dataflow.kernels.ir.builder import Builder
from dataflow.kernels.ir.instructions import Growth, Routine, Shape, State
from dataflow.kernels.ir.sizes import symbol
from dataflow.ops.joining import CONCATENATE

_PASS_THROUGH = ("along", "check_size", "identity")
"""Operators that give their first input as it is."""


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

    @functools.cached_property
    def shapes(self) -> list[Shape]:
        """Of what is given."""
        return shapes_of(self.given)


def lower(spec: RegionSpec) -> Routine:
    builder, appends = Builder(), _appends(spec)
    growths = dict(appends.values())
    given = {
        value: builder.growing(shape, value.dtype, growths[value])
        if value in growths
        else builder.placeholder(shape, value.dtype)
        for value, shape in zip(spec.given, spec.shapes, strict=True)
    }
    lowering = Lowering(builder, dict(given), spec.constants)
    read = lowering.read
    for node in spec.nodes:
        if node.operator is MEMORIZE:
            lowering.tensors[node.outputs[CURRENT]] = read(node.inputs[FED])
        elif node in appends:
            builder.path, (previous, *parts) = node.path, map(read, node.inputs)
            lowering.tensors[node.outputs[0]] = builder.append(previous, parts, appends[node][1])
        else:
            lowering.add(node)
    return builder.finish(
        inputs=[given[value] for value in spec.inputs],
        outputs=[read(value) for value in spec.outputs],
        parameters=[given[value] for value in spec.parameters],
        states=[State(given[old], read(new), n, growths.get(old)) for old, new, n in spec.states],
    )


def _appends(spec: RegionSpec) -> dict[Node, tuple[Value, Growth]]:
    """The concatenations that feed a state its own previous value and then more."""
    appends, inside = {}, set(spec.nodes)
    for number, (previous, fed, _) in enumerate(spec.states):
        node = _source(fed, inside).node
        if node.operator is not CONCATENATE or node not in inside:
            continue
        axis = node.attributes["axis"] % fed.ndim
        is_own = _source(node.inputs[0], inside) is previous and previous.shape[axis] is None
        if is_own and all(value.dtype == previous.dtype for value in node.inputs):
            appends[node] = previous, Growth(axis, symbol(f"room{number}"))
    return appends


def _source(value: Value, inside: set[Node]) -> Value:
    while value.node in inside and value.node.operator.name in _PASS_THROUGH:
        value = value.node.inputs[0]
    return value
