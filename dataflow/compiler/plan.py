"""The compiler: a list of passes from a graph to a frozen plan."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from dataflow.actors.rates import Schedule
from dataflow.actors.wiring import Bounds, Wiring
from dataflow.compiler import passes
from dataflow.compiler.binding import bind_kernels
from dataflow.compiler.control import compile_bodies
from dataflow.compiler.fusion import fuse
from dataflow.compiler.inlining import inline_waiting_bodies
from dataflow.compiler.keyed import compile_keyed
from dataflow.compiler.units import Unit, node_unit
from dataflow.compiler.wire import Topology, most_bytes
from dataflow.errors import GraphError, choices
from dataflow.graph.bodies import live_nodes
from dataflow.graph.generic import BACKENDS
from dataflow.graph.graph import INPUT, Graph
from dataflow.graph.node import Node
from dataflow.graph.ports import declare_inferred_rates
from dataflow.graph.types import TokenType, declare_count
from dataflow.kernels.subnormals import keeps_subnormals


@attrs.frozen(eq=False, slots=False)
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

    @functools.cached_property
    def input_places(self) -> dict[str, tuple[str, TokenType]]:
        """What an error calls each input, and its type."""
        return {name: (f"input {name!r}", type_) for name, type_ in self.inputs.items()}

    @functools.cached_property
    def largest_input(self) -> float:
        """The most bytes that an array sent to it may have."""
        types = [type_ for type_ in self.inputs.values() if type_.dtype is not bytes]
        return max(map(most_bytes, types), default=0)

    @functools.cached_property
    def unfused(self) -> Plan:
        """The same program on NumPy, with the kernels that this one has bound."""
        if self.backend == "numpy":
            return self
        return _lay_out(
            self.graph, live_nodes(self.graph), "numpy", self.producers, self.wiring.bounds
        )


@keeps_subnormals
def make_plan(graph: Graph, backend: str, bounds: Bounds) -> Plan:
    _check_arguments(graph, backend, bounds)
    graph = graph.copy()
    passes.check_complete(graph)
    declare_inferred_rates(graph)
    nodes = live_nodes(graph)
    bind_kernels(nodes, backend)
    producers = passes.fold_producers(nodes)
    passes.fold_bodies(nodes, producers.constants)
    producers.evaluate(graph.defaults)
    return _lay_out(graph, nodes, backend, producers, bounds)


def _lay_out(
    graph: Graph, nodes: Sequence[Node], backend: str, producers: passes.Producers, bounds: Bounds
) -> Plan:
    counted = [node for node in nodes if not (node.is_static or node.operator is INPUT)]
    # The unfused layout is always checked, so that errors name the same nodes on both back ends.
    if backend == "native":
        Topology(graph, [node_unit(node) for node in counted])
    partition = fuse if backend == "native" else lambda nodes, *_: list(map(node_unit, nodes))
    units = partition(counted, list(graph.outputs.values()), producers.constants)
    units, constants = inline_waiting_bodies(units, producers.constants, partition)
    producers = attrs.evolve(producers, constants=constants)
    plan_of = functools.partial(_plan_function, backend, bounds)
    units = [compile_bodies(compile_keyed(unit, plan_of), backend) for unit in units]
    layout = Topology(graph, units)
    return Plan(
        graph=graph,
        backend=backend,
        units=tuple(units),
        schedule=layout.schedule,
        wiring=layout.wiring(bounds, for_a_period=False),
        static_wiring=layout.wiring(bounds, for_a_period=True),
        producers=producers,
        inputs={name: value.type for name, value in graph.inputs.items()},
        defaults=graph.defaults,
    )


def _plan_function(backend: str, bounds: Bounds, graph: Graph) -> Plan:
    nodes = live_nodes(graph)
    return _lay_out(graph, nodes, backend, passes.fold_producers(nodes), bounds)


def _check_arguments(graph: Graph, backend: str, bounds: Bounds) -> None:
    if not isinstance(graph, Graph):
        raise GraphError(f"compile takes a df.Graph, got {type(graph).__name__}")
    if backend not in BACKENDS:
        raise GraphError(f"compile: there is no back end {backend!r}; {choices(backend, BACKENDS)}")
    for name, count in attrs.asdict(bounds).items():
        declare_count(f"compile: {name}=", count)
