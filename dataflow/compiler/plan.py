"""The compiler: a list of passes from a graph to a frozen plan."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from dataflow.actors.rates import Schedule
from dataflow.actors.wiring import Wiring
from dataflow.compiler import passes
from dataflow.compiler.binding import bind_kernels
from dataflow.compiler.control import compile_bodies
from dataflow.compiler.fusion import fuse
from dataflow.compiler.units import Unit, node_unit
from dataflow.compiler.wire import Layout
from dataflow.errors import GraphError, choices
from dataflow.graph.bodies import live_nodes
from dataflow.graph.generic import BACKENDS
from dataflow.graph.graph import INPUT, Graph
from dataflow.graph.ports import declare_inferred_rates
from dataflow.graph.types import TokenType, declare_count
from dataflow.kernels.subnormals import keeps_subnormals


@attrs.frozen(eq=False)
class Plan:
    graph: Graph
    """A private copy, which later edits cannot reach."""
    backend: str
    units: tuple[Unit, ...]
    schedule: Schedule
    """It numbers the units first, and then the inputs."""
    wiring: Wiring
    static_wiring: Wiring
    producers: passes.Producers
    inputs: Mapping[str, TokenType]
    defaults: Mapping[str, Any]


@keeps_subnormals
def make_plan(graph: Graph, backend: str, capacity: int, max_capacity: int) -> Plan:
    _check_arguments(graph, backend, capacity, max_capacity)
    graph = graph.copy()
    passes.check_complete(graph)
    declare_inferred_rates(graph)
    nodes = live_nodes(graph)
    bind_kernels(nodes, backend)
    producers = passes.fold_producers(nodes)
    passes.fold_bodies(nodes, producers.constants)
    defaults = {name: value.node.attributes["default"] for name, value in graph.parameters.items()}
    producers.evaluate(defaults)
    counted = [node for node in nodes if not (node.is_producer or node.operator is INPUT)]
    # The unfused layout is always checked, so that errors name the same nodes on both back ends.
    units = [node_unit(node) for node in counted]
    if backend == "native":
        Layout(graph, units)
        units = fuse(counted, list(graph.outputs.values()), producers.constants)
    units = [compile_bodies(unit, backend) for unit in units]
    layout = Layout(graph, units)
    return Plan(
        graph=graph,
        backend=backend,
        units=tuple(units),
        schedule=layout.schedule,
        wiring=layout.wiring(capacity, max_capacity, use_bounds=False),
        static_wiring=layout.wiring(capacity, max_capacity, use_bounds=True),
        producers=producers,
        inputs={name: value.type for name, value in graph.inputs.items()},
        defaults=defaults,
    )


def _check_arguments(graph: Graph, backend: str, capacity: int, max_capacity: int) -> None:
    if not isinstance(graph, Graph):
        raise GraphError(f"compile takes a df.Graph, got {type(graph).__name__}")
    if backend not in BACKENDS:
        raise GraphError(f"compile: there is no back end {backend!r}; {choices(backend, BACKENDS)}")
    declare_count("compile: capacity=", capacity)
    declare_count("compile: max_capacity=", max_capacity)
