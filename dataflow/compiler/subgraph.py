"""A body, compiled to regions and single nodes, as steps for the evaluator.

Tokens pass between steps by reference, and are copied only into and out of a region. The memory
plan spares even that for a loop: a value that no iteration changes is bound to its region once,
and a carried value whose aliases all live within one region stays there until the loop ends.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from dataflow.actors.wiring import Environment
from dataflow.compiler import workers
from dataflow.compiler.lower import RegionSpec
from dataflow.compiler.partition import Levels, partition
from dataflow.compiler.region import Region
from dataflow.flow.control.operators import varying_inputs
from dataflow.flow.memory import CURRENT, FED, INITIAL, MEMORIZE, PREVIOUS
from dataflow.graph.alias import carried_aliases
from dataflow.graph.bodies import fixed_tokens, working_nodes
from dataflow.graph.evaluator import Convention, Evaluator, EvaluatorStep
from dataflow.graph.graph import Graph
from dataflow.graph.lowering import can_lower
from dataflow.graph.node import Node, Value
from dataflow.graph.order import topological
from dataflow.kernels.backend import Backend
from dataflow.kernels.cpu.kernel import Kernel

Make = Callable[[Environment, dict[Node, workers.Memory]], workers.StepRunner]


@attrs.frozen(eq=False)
class SubgraphStep:
    nodes: Sequence[Node]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    make: Make
    kernel: Kernel | None = None
    resident: Sequence[int] = ()
    """The carried values, by position, that stay in this region's memory between iterations."""
    bodies: Sequence[CompiledSubgraph] = ()

    @property
    def node(self) -> Node:
        """The one that it is named after."""
        return self.nodes[-1]


@attrs.frozen(eq=False)
class CompiledSubgraph:
    body: Graph
    steps: Sequence[SubgraphStep]
    fixed: Mapping[Value, Any]
    steady: frozenset[Value]
    """Inputs that tend to get the same token again: regions copy one only when it changes."""


def compile_subgraphs(node: Node, backend: Backend) -> list[CompiledSubgraph]:
    """One subgraph for each body of a branch or a loop."""
    return [_Compiler(node, body, backend).subgraph() for body in node.bodies]


def start_control(
    node: Node, subgraphs: Sequence[CompiledSubgraph], environment: Environment
) -> workers.Control:
    return workers.Control(node, [SubgraphRunner(subgraph, environment) for subgraph in subgraphs])


class _Compiler:
    def __init__(self, holder: Node, body: Graph, backend: Backend) -> None:
        self._holder, self._body, self._backend = holder, body, backend
        self._fixed = fixed_tokens(body)
        self._inputs, self._results = list(body.inputs.values()), list(body.outputs.values())
        self._steps = [step for node in working_nodes(body) for step in self._node_steps(node)]
        self._readers: dict[Value, set[SubgraphStep]] = {}
        for step in self._steps:
            for value in step.inputs:
                self._readers.setdefault(value, set()).add(step)
        self._steady = self._find_steady()
        self._private = self._find_private()

    def subgraph(self) -> CompiledSubgraph:
        parts = partition(self._sorted_steps(), self._results, Levels(self._is_fusable))
        steps = [
            self._region(part.members) if part.is_fused else self._alone(*part.members)
            for part in sorted(parts, key=lambda part: part.mark)
        ]
        return CompiledSubgraph(self._body, steps, self._fixed, self._steady)

    def _node_steps(self, node: Node) -> Iterator[SubgraphStep]:
        if node.operator is not MEMORIZE:
            yield SubgraphStep(
                [node], node.inputs, node.outputs, functools.partial(workers.start, node)
            )
            return
        previous, current = node.outputs[PREVIOUS], node.outputs[CURRENT]
        recall, store = (functools.partial(make, node) for make in (workers.recall, workers.store))
        yield SubgraphStep([node], [node.inputs[INITIAL]], [previous], recall)
        yield SubgraphStep([node], [previous, node.inputs[FED]], [current], store)

    def _sorted_steps(self) -> list[SubgraphStep]:
        makers = {value: step for step in self._steps for value in step.outputs}
        return topological(self._steps, lambda s: [makers[v] for v in s.inputs if v in makers])

    def _is_fusable(self, step: SubgraphStep) -> bool:
        return self._backend.makes_regions and any(map(can_lower, step.nodes))

    def _alone(self, step: SubgraphStep) -> SubgraphStep:
        if not any(node.bodies for node in step.nodes):
            return step
        (node,) = step.nodes
        subgraphs = compile_subgraphs(node, self._backend)
        return attrs.evolve(
            step, bodies=subgraphs, make=lambda env, _: start_control(node, subgraphs, env)
        )

    def _find_steady(self) -> frozenset[Value]:
        if "carried" not in self._holder.attributes:
            pairs = zip(self._inputs[::-1], self._holder.inputs[::-1], strict=False)
            return frozenset(inner for inner, outer in pairs if outer.node.is_static)
        body = self._holder.bodies[-1]
        rounds = zip(self._inputs, body.inputs.values(), body.outputs.values(), strict=False)
        carried = itertools.islice(rounds, self._holder.attributes["carried"])
        kept = [mine for mine, entering, leaving in carried if entering is leaving]
        return frozenset([*kept, *self._inputs[varying_inputs(self._holder) :]])

    def _find_private(self) -> list[int]:
        """The carried values that can have one buffer for the whole loop.

        In a swap, aliases hold different values at once, and the condition reads its inputs
        between iterations. Such values keep their tokens.
        """
        *others, body = self._holder.bodies
        if "carried" not in self._holder.attributes or self._body is not body:
            return []
        tested = set()
        for other in others:
            read = {value for node in working_nodes(other) for value in node.inputs}
            read.update(other.outputs.values())
            tested |= {place for place, value in enumerate(other.inputs.values()) if value in read}
        returned = Counter(self._results)
        return [
            place
            for place, aliases in enumerate(carried_aliases(self._holder))
            for entering, leaving in [(self._inputs[place], self._results[place])]
            if len(aliases) == 2 and place not in tested and entering.type == leaving.type
            if returned[leaving] == 1 and not returned[entering]
        ]

    def _region(self, members: list[SubgraphStep]) -> SubgraphStep:
        inside, nodes = set(members), [node for step in members for node in step.nodes]
        made = dict.fromkeys(v for step in members for v in step.outputs if v not in self._fixed)

        def stays_inside(value: Value) -> bool:
            return self._readers.get(value, set()) <= inside

        resident = [
            place
            for place in self._private
            if self._results[place] in made
            and stays_inside(self._inputs[place])
            and stays_inside(self._results[place])
        ]
        states = {self._inputs[place]: self._results[place] for place in resident}
        read = dict.fromkeys(value for step in members for value in step.inputs)
        given = [v for v in read if not (v in made or v in self._fixed or v in states)]
        inputs = [value for value in given if value not in self._steady]
        bound = [value for value in given if value in self._steady]
        returned = set(self._results) - set(states.values())
        outputs = [value for value in made if value in returned or not stays_inside(value)]
        held = [(entering, leaving, 1) for entering, leaving in states.items()]
        region = Region(RegionSpec(nodes, inputs, bound, outputs, held))
        return SubgraphStep(
            nodes,
            inputs + bound,
            outputs,
            lambda *_: workers.RegionRunner(region, resident),
            region.kernel,
            resident,
        )


class SubgraphRunner(Evaluator):
    """One stream's state of a subgraph."""

    def __init__(self, subgraph: CompiledSubgraph, environment: Environment) -> None:
        memories: dict[Node, workers.Memory] = {}
        self.workers = [step.make(environment, memories) for step in subgraph.steps]
        self._regions = [each for each in self.workers if isinstance(each, workers.RegionRunner)]
        inputs, results = list(subgraph.body.inputs.values()), list(subgraph.body.outputs.values())
        # A resident value has no token between iterations, so its stale one is passed along.
        for place in (place for step in subgraph.steps for place in step.resident):
            results[place] = inputs[place]
        steps = map(_calling, subgraph.steps, self.workers)
        super().__init__(inputs, steps, subgraph.fixed, results)

    def enter(self, carried: Sequence[Any]) -> None:
        for region in self._regions:
            region.enter(carried)

    def leave(self, carried: list[Any]) -> list[Any]:
        for region in self._regions:
            region.leave(carried)
        return carried

    def _blame(self, node: Node, error: Exception) -> None:
        if not isinstance(error, workers.BodyFailure):
            error.add_note(f"in {node}")
            raise workers.BodyFailure(node.path, error) from error


def _calling(step: SubgraphStep, worker: workers.StepRunner) -> EvaluatorStep:
    if isinstance(worker, workers.Control):
        return EvaluatorStep(step.node, worker.fire, step.inputs, step.outputs, Convention.PAUSING)
    return EvaluatorStep(step.node, worker.__call__, step.inputs, step.outputs)
