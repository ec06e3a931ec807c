"""Inputs' axes of one name: the compiler relies on their being equal, so it checks each token."""

from __future__ import annotations

import functools

from dataflow.graph.graph import Graph
from dataflow.graph.node import Value
from dataflow.graph.symbols import dims_of, first_named, forget_sizes, names_of, set_names
from dataflow.graph.tracing import traced_by
from dataflow.ops.varying import check_size


def check_named_sizes(graph: Graph) -> None:
    """A name is left on its first axis alone. Each other axis passes a node that compares them."""
    firsts = {
        (port, axis): first_named(value, name)
        for port, value in graph.inputs.items()
        for axis, name in enumerate(names_of(value))
        if name
    }
    for (port, axis), (first, its_axis) in firsts.items():
        if (value := graph.inputs[port]) is first and axis == its_axis:
            continue
        set_names(value, [None if a == axis else name for a, name in enumerate(names_of(value))])
        forget_sizes(graph.nodes)
        with traced_by(None):
            graph.insert(value, functools.partial(_checked, port, axis, first, its_axis))


def _checked(port: str, axis: int, first: Value, its_axis: int, value: Value) -> Value:
    reason = (
        f"like axis {its_axis} of input {first.node.attributes['port']!r}, "
        f"since both are named {names_of(first)[its_axis]!r}"
    )
    return check_size(
        value, axis, dims_of(first)[its_axis], f"axis {axis} of input {port!r}", reason
    )
