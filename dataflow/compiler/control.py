"""A branch or a loop as one actor, which runs its compiled bodies itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any

import attrs

from dataflow.actors.behavior import Behavior, Claim
from dataflow.actors.wiring import Environment
from dataflow.compiler.cost import off_the_loop
from dataflow.compiler.plan import Unit
from dataflow.compiler.subgraph import CompiledSubgraph, compile_subgraphs, start_control
from dataflow.compiler.workers import BodyFailure, Control
from dataflow.graph.evaluator import Pausing
from dataflow.graph.node import Node
from dataflow.kernels.backend import Backend
from dataflow.kernels.cpu.kernel import Kernel


def compile_bodies(unit: Unit, backend: Backend) -> Unit:
    """The unit itself, unless it is a branch or a loop that no region took in."""
    node = unit.node
    if node is None or not node.bodies or unit.plan is not None:
        return unit
    subgraphs = compile_subgraphs(node, backend)
    batch = off_the_loop(node, list(_kernels(subgraphs)))

    def make(environment: Environment) -> Behavior:
        behavior = ControlBehavior(node, start_control(node, subgraphs, environment))
        behavior.batch = batch
        return behavior

    return attrs.evolve(unit, bodies=subgraphs, make=make)


def _kernels(subgraphs: Sequence[CompiledSubgraph]) -> Iterator[Kernel]:
    for step in (step for subgraph in subgraphs for step in subgraph.steps):
        yield from _kernels(step.bodies) if step.kernel is None else [step.kernel]


class ControlBehavior(Behavior):
    """A loop that outlasts its claim's deadline stays `busy`, and goes on in the next claim."""

    _firing: Pausing

    def __init__(self, node: Node, control: Control) -> None:
        self.needs = (1,) * len(node.inputs)
        self._width = len(node.outputs)
        self._control = control
        self._due: dict[str, Any] = {}
        """States that were loaded during a firing, and that apply from the next one."""

    def execute(self, claim: Claim) -> None:
        outputs: list[list[Any]] = [[] for _ in range(self._width)]
        claim.outputs = outputs
        while self.busy or claim.taken < claim.count:
            if not self.busy:
                self._firing = self._control.fire([given[claim.taken] for given in claim.tokens])
                claim.taken += 1
            try:
                results = self._advance(claim)
            except BodyFailure as failure:
                claim.error, claim.culprit = failure.cause, failure.path
                return
            if results is None:
                return
            self._load_due()
            for tokens, token in zip(outputs, results, strict=True):
                tokens.append(token)
            claim.fired += 1
            if perf_counter() > claim.deadline:
                return

    def _advance(self, claim: Claim) -> list[Any] | None:
        """The firing's results, or None if the deadline comes first."""
        self.busy = False
        try:
            next(self._firing)
            while perf_counter() <= claim.deadline:
                next(self._firing)
        except StopIteration as stop:
            results: list[Any] = stop.value
            return results
        self.busy = True
        return None

    def export_state(self) -> dict[str, Any]:
        return self._control.export_state()

    def load_state(self, states: dict[str, Any]) -> None:
        self._due |= states
        if not self.busy:
            self._load_due()

    def abort(self) -> None:
        if self.busy:
            self._firing.close()
        self.busy = False
        self._load_due()

    def _load_due(self) -> None:
        if self._due:
            due, self._due = self._due, {}
            self._control.load_state(due)
