"""Merge points, at which separately built graphs are joined."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from dataflow.errors import GraphError, choices
from dataflow.graph.edit import adopt, editing, is_port, settle
from dataflow.graph.names import NameScope, Namespace, new_label
from dataflow.graph.node import NodeSet, Value
from dataflow.graph.ports import Ports, check_unused
from dataflow.graph.query import unknown
from dataflow.graph.sample_rates import expect_rate
from dataflow.graph.symbols import names_of, set_names


def merge_point(graph: Ports, name: str, value: Value) -> None:
    with editing(graph, "merge_point"):
        check_unused(graph, "merge point", name, graph.contents.merge_points)
        graph.contents.merge_points[name] = adopt(graph, value)


def move_merge_point(graph: Ports, name: str, value: Value) -> None:
    with editing(graph, "move_merge_point"):
        if name not in graph.contents.merge_points:
            raise unknown(graph, "merge point", name, graph.contents.merge_points)
        graph.contents.merge_points[name] = adopt(graph, value)


def join(
    graph: Ports,
    other: Ports,
    *,
    new_inputs: Iterable[str] = (),
    outputs: bool = True,
    name: str | None = None,
) -> dict[str, Value]:
    with editing(graph, "join"):
        if not isinstance(other, Ports):
            raise GraphError(f"expected a df.Graph, got {type(other).__name__}")
        guest = other.copy()
        _take_loop(graph, guest)
        fresh = {new_inputs} if isinstance(new_inputs, str) else set(new_inputs)
        moves = _meet(graph, guest, fresh) | _shared_parameters(graph, guest)
        _take_ports(graph, guest, fresh, moves, outputs)
        _take_nodes(graph, guest, moves, name)
        for port, rate in guest.input_rates.items():
            if port not in fresh:
                expect_rate(
                    graph.contents.merge_points[port], rate, needed_by=f"its input {port!r}"
                )
    return {port: moves.get(value, value) for port, value in guest.outputs.items()}


def _take_loop(graph: Ports, guest: Ports) -> None:
    if graph.loop and guest.loop and graph.loop != guest.loop:
        raise GraphError(f"it needs {graph.loop}, but graph {guest.name!r} needs {guest.loop}")
    graph.loop = graph.loop or guest.loop


def _meet(graph: Ports, guest: Ports, fresh: set[str]) -> dict[Value, Value]:
    if port := min(fresh - guest.inputs.keys(), default=None):
        raise GraphError(f"new_inputs: there is no input {port!r}; {choices(port, guest.inputs)}")
    moves = {}
    for port, value in guest.inputs.items():
        if port in fresh:
            continue
        if port not in graph.contents.merge_points:
            raise GraphError(
                f"there is no merge point {port!r} for {value.node} of graph {guest.name!r}; "
                f"{choices(port, graph.contents.merge_points)}. If it is to be an input of the "
                "joined graph, list it in new_inputs="
            )
        moves[value] = met = graph.contents.merge_points[port]
        if not value.type.admits(met.type):
            raise GraphError(
                f"{value.node} of graph {guest.name!r} takes {value.type}, but merge point "
                f"{port!r} is {met.type}, from {met.node}; convert it, and move the merge point"
            )
    return moves


def _shared_parameters(graph: Ports, guest: Ports) -> dict[Value, Value]:
    return {
        theirs: ours
        for port, theirs in guest.parameters.items()
        if (ours := graph.contents.parameters.get(port)) is not None
        and ours.type == theirs.type
        and np.array_equal(ours.node.attributes["default"], theirs.node.attributes["default"])
    }


def _take_ports(
    graph: Ports, guest: Ports, fresh: set[str], moves: Mapping[Value, Value], outputs: bool
) -> None:
    taken = {name for value in graph.inputs.values() for name in names_of(value)}
    for port, value in guest.inputs.items():
        if port in fresh:  # that both graphs call a size "n" does not make the two equal
            set_names(
                value, [f"{n}_{len(taken)}" if n and n in taken else n for n in names_of(value)]
            )
            check_unused(graph, "input", port, graph.contents.inputs, graph.contents.parameters)
            graph.contents.inputs[port] = value
    graph.contents.input_rates |= {
        port: n for port, n in guest.input_rates.items() if port in fresh
    }
    for port, value in guest.parameters.items():
        if value not in moves:
            check_unused(graph, "parameter", port, graph.contents.inputs, graph.contents.parameters)
            graph.contents.parameters[port] = value
    for port, value in guest.contents.merge_points.items():
        graph.contents.merge_points.setdefault(port, moves.get(value, value))
    if outputs:
        for port, value in guest.outputs.items():
            check_unused(graph, "output", port, graph.contents.outputs)
            graph.contents.outputs[port] = moves.get(value, value)
        graph.contents.output_rates |= guest.output_rates


def _take_nodes(graph: Ports, guest: Ports, moves: Mapping[Value, Value], name: str | None) -> None:
    merged = {value.node for value in moves}
    nodes = [node for node in guest.nodes if node not in merged]
    outermost = dict.fromkeys(node.label.outermost for node in nodes if not is_port(node))
    if name is None:
        # Numbering comes first, so that no numbered name takes the place of a chosen one.
        Namespace(set(graph.contents.members.names.taken)).admit_all(outermost)
    else:
        scope = NameScope(new_label("join", name))
        for label in outermost:
            label.scope = scope
    rewired = [node for node in nodes if any(value in moves for value in node.inputs)]
    for node in nodes:
        node.owner = NodeSet()
        node.inputs = tuple(moves.get(value, value) for value in node.inputs)
    for node in nodes:
        graph.contents.members.add(node)
    settle(graph, rewired)
