"""The compiler: a list of passes from a graph to a plan.

The graph passes settle what the program computes. The unit passes decide how it runs, and leave the
graph alone, so they can be run again for another back end.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from dataflow import blobs
from dataflow.actors.wiring import Bounds
from dataflow.compiler import binding, control, fusion, inlining, keyed, named_sizes
from dataflow.compiler.fold import Statics, fold_statics
from dataflow.compiler.plan import Plan, Unit
from dataflow.compiler.units import node_unit
from dataflow.compiler.wire import Topology
from dataflow.errors import GraphError
from dataflow.flow.memory import FED, MEMORIZE
from dataflow.flow.random import bind_seed
from dataflow.gc_pause import gc_paused
from dataflow.graph.bodies import live_nodes
from dataflow.graph.graph import INPUT, Graph
from dataflow.graph.node import Node, Value, nested_nodes
from dataflow.graph.ports import declare_inferred_rates
from dataflow.kernels.backend import NUMPY, Backend
from dataflow.kernels.subnormals import keeps_subnormals


@attrs.define(eq=False)
class Compilation:
    """What the passes have made so far."""

    graph: Graph
    backend: Backend
    bounds: Bounds
    statics: Statics = attrs.Factory(Statics)
    nodes: Sequence[Node] = ()
    """The live ones, sorted."""
    units: Sequence[Unit] = ()

    @property
    def counted(self) -> list[Node]:
        """The live nodes that fire."""
        return [node for node in self.nodes if not (node.is_static or node.operator is INPUT)]

    def units_of(
        self, nodes: Sequence[Node], results: Sequence[Value], constants: Mapping[Value, Any]
    ) -> list[Unit]:
        if self.backend.makes_regions:
            return fusion.fuse(nodes, results, constants)
        return list(map(node_unit, nodes))


def check_complete(work: Compilation) -> None:
    graph = work.graph
    for node in nested_nodes(graph.nodes):
        if node.operator is MEMORIZE and len(node.inputs) <= FED:
            raise GraphError(
                f"{node} is a Memorize that is never fed; call .feed(next_state) on it"
            )
    if not (graph.outputs or any(node.operator.runs_user_code for node in graph.nodes)):
        raise GraphError(
            f"graph {graph.name!r} has no output, so it would do nothing; "
            "add one with graph.output(name, value), or give a sink graph.include(source())"
        )


def infer_sample_rates(work: Compilation) -> None:
    declare_inferred_rates(work.graph)


def check_named_sizes(work: Compilation) -> None:
    named_sizes.check_named_sizes(work.graph)


def eliminate_dead_nodes(work: Compilation) -> None:
    work.nodes = live_nodes(work.graph)


def seed_random_nodes(work: Compilation) -> None:
    work.nodes = [*bind_seed(work.graph, work.nodes), *work.nodes]


def bind_kernels(work: Compilation) -> None:
    binding.bind_kernels(work.nodes, work.backend)


def fold_constants(work: Compilation) -> None:
    work.statics = fold_statics(work.nodes, work.graph.outputs.values())


def check_defaults(work: Compilation) -> None:
    work.statics.evaluate(work.graph.defaults)


def check_token_rates(work: Compilation) -> None:
    """Before any fusion, so that an error names the same nodes on every back end."""
    if work.backend.makes_regions:  # otherwise, wiring makes this very check
        Topology(work.graph, list(map(node_unit, work.counted)))


def compile_regions(work: Compilation) -> None:
    """Partition the nodes, and lower each region to machine code or find that in the cache."""
    results = list(work.graph.outputs.values())
    work.units = work.units_of(work.counted, results, work.statics.constants)


def inline_waiting_bodies(work: Compilation) -> None:
    constants = work.statics.constants
    work.units, constants = inlining.inline_waiting_bodies(work.units, constants, work.units_of)
    work.statics = attrs.evolve(work.statics, constants=constants)


def compile_keyed_functions(work: Compilation) -> None:
    """Each gets a plan of its own. Its kernels were bound with the graph's."""

    def plan_of(function: Graph) -> Plan:
        passes = eliminate_dead_nodes, fold_constants, *UNIT_PASSES
        return _run(Compilation(function, work.backend, work.bounds), passes)

    work.units = [keyed.compile_keyed(unit, plan_of) for unit in work.units]


def compile_bodies(work: Compilation) -> None:
    work.units = [control.compile_bodies(unit, work.backend) for unit in work.units]


def page_out_weights(work: Compilation) -> None:
    """Machine code reads a packed copy, so the graph's own need not stay in memory."""
    values = (value for node in nested_nodes(work.nodes) for value in node.outputs)
    tokens = (work.statics.constants.get(value, value.known) for value in values)
    if weights := set(filter(None, map(blobs.blob_of, tokens))):
        for blob in weights:
            blob.page_out()
        gc.collect(0)  # the IR holds the packing buffers in cycles, all made during this pause
        blobs.trim_heap()


GRAPH_PASSES = (
    check_complete,
    infer_sample_rates,
    check_named_sizes,
    eliminate_dead_nodes,
    seed_random_nodes,
    bind_kernels,
    fold_constants,
    check_defaults,
)
UNIT_PASSES = (
    check_token_rates,
    compile_regions,
    inline_waiting_bodies,
    compile_keyed_functions,
    compile_bodies,
    page_out_weights,
)


def make_plan(graph: Graph, backend: Backend, bounds: Bounds) -> Plan:
    with gc_paused():
        return _run(Compilation(graph.copy(), backend, bounds), GRAPH_PASSES + UNIT_PASSES)


def unfused(plan: Plan) -> Plan:
    """The same program on NumPy, with the kernels and the constants that this one has."""
    return plan.derive(_on_numpy) if plan.backend.makes_regions else plan


def _on_numpy(plan: Plan) -> Plan:
    work = Compilation(plan.graph, NUMPY, plan.wiring.bounds, plan.statics, live_nodes(plan.graph))
    return _run(work, UNIT_PASSES)


@keeps_subnormals
def _run(work: Compilation, passes: Iterable[Callable[[Compilation], None]]) -> Plan:
    for each in passes:
        each(work)
    graph, topology = work.graph, Topology(work.graph, work.units)
    return Plan(
        graph=graph,
        backend=work.backend,
        units=tuple(work.units),
        schedule=topology.schedule,
        wiring=topology.wiring(work.bounds, for_a_period=False),
        static_wiring=topology.wiring(work.bounds, for_a_period=True),
        statics=work.statics,
        inputs={name: value.type for name, value in graph.inputs.items()},
        defaults=graph.defaults,
    )
