"""Branches and loops under a tape. Each node of a body leaves a record each time that it runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from dataflow.actors.wiring import Environment
from dataflow.autodiff.arrays import NO_RULE, ArrayRule
from dataflow.autodiff.declared import DeclaredRule
from dataflow.autodiff.formulas import GradientFormula
from dataflow.autodiff.moves import Mover
from dataflow.autodiff.records import Barrier, History, Watchers, layout_of, may_vary
from dataflow.compiler import workers
from dataflow.compiler.subgraph import (
    CompiledSubgraph,
    SubgraphRunner,
    SubgraphStep,
    compile_subgraphs,
)
from dataflow.flow.control.runs import finish
from dataflow.flow.memory import MEMORIZE
from dataflow.graph.evaluator import EvaluatorStep, Pausing
from dataflow.graph.gradient import Declared, Expansion
from dataflow.graph.node import Node, Value
from dataflow.graph.operator import constant
from dataflow.kernels.backend import NUMPY

Note = Callable[[History, Sequence[Any], Sequence[Any]], None]
_UNSETTLED = (
    "which has no gradient for an input that decides what it does, such as a scale or a count; "
    "leave that out of wrt= and trainable="
)


class TapeRules:
    """How each node of one plan records a firing. Streams share it, so rules are traced once."""

    def __init__(self) -> None:
        self._notes: dict[Node, Note] = {}

    def __getitem__(self, node: Node) -> Note:
        if node not in self._notes:
            self._notes[node] = _note_for(node)
        return self._notes[node]


def _note_for(node: Node) -> Note:
    if isinstance(node.operator.gradient, Declared):
        return DeclaredRule(node).note
    if isinstance(node.operator.gradient, Expansion):
        return functools.partial(_note_expansion, node)
    if node.operator.gradient is not None:
        return ArrayRule(node, node).note
    barrier = Barrier(node, NO_RULE)
    return lambda history, inputs, outputs: history.block(barrier, outputs, history.reach(inputs))


def _note_expansion(
    node: Node, history: History, inputs: Sequence[Any], outputs: Sequence[Any]
) -> None:
    layouts = [history.find(token) and layout_of(token) for token in inputs]
    if not (any(layouts) and may_vary(outputs[0])):
        return

    def build(values: list[Any]) -> list[Value]:
        operands = (constant(t) if v is None else v for v, t in zip(values, inputs, strict=True))
        return [node.operator.gradient.build(*operands, **node.attributes)]

    formula = GradientFormula(layouts, build)
    part = formula.part({n: v for n, v in enumerate(formula.results) if v is not None})
    if any(each.operator is node.operator for each in part.nodes):
        history.block(Barrier(node, _UNSETTLED), outputs, history.reach(inputs))
        return
    recorder = TapeRecorder(TapeRules(), [history])
    steps = (
        EvaluatorStep(each, functools.partial(recorder.run, each), each.inputs, each.outputs)
        for each in part.nodes
    )
    evaluate = part.evaluator(list(part.reads.values()), steps)
    (result,) = evaluate([inputs[number] for number in part.reads])
    Mover(node, [history]).same(outputs[0], result)


def is_foreign(node: Node) -> bool:
    """Whether it may give a token that is already known as another value's."""
    return node.operator.gradient is None or isinstance(node.operator.gradient, Declared)


def renewed(token: Any) -> Any:
    """An equal token with an identity of its own."""
    if isinstance(token, np.ndarray):
        return token.view()
    return token * 1.0 if isinstance(token, float | np.floating) else token


@attrs.frozen
class TapeRecorder:
    """Records for all the tapes on one stream."""

    notes: TapeRules
    watchers: Watchers

    def note(self, node: Node, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        """The outputs to go on with."""
        outputs = list(map(renewed, outputs)) if is_foreign(node) else outputs
        for history in self.watchers:
            self.notes[node](history, inputs, outputs)
        return outputs

    def run(self, node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
        """Evaluate an array node, which may be a branch or a loop, outside any actor."""
        if not node.bodies:
            return self.note(node, inputs, node.operator.evaluate(inputs, node.attributes))
        control = TapedControl(node, compile_subgraphs(node, NUMPY), Environment({}, {}), self)
        return finish(control.fire(inputs))


class TapedControl(workers.Control):
    def __init__(
        self,
        node: Node,
        subgraphs: Sequence[CompiledSubgraph],
        environment: Environment,
        recorder: TapeRecorder,
    ) -> None:
        self._attributes, self._mover = node.attributes, Mover(node, recorder.watchers)
        self._results: list[tuple[list[Any], list[Any]]] = []
        """What the last body gave, and the list in which the loop may since have cast it."""
        self._sequences: Sequence[Any] = ()
        self._steps = iter(range(0))
        self._rows: list[list[Any]] = []
        runners = [
            _TapedRunner(_taped(subgraph, recorder), environment, self) for subgraph in subgraphs
        ]
        super().__init__(node, runners)
        self._fire, self.fire = self.fire, self._taped_fire

    def _taped_fire(self, tokens: Sequence[Any]) -> Pausing:
        first = self._attributes.get("carried", 0)
        self._sequences = tokens[first : first + self._attributes.get("scanned", 0)]
        direction = -1 if self._attributes.get("reverse") else 1
        self._steps = iter(range(len(self._sequences[0]) if self._sequences else 0)[::direction])
        self._rows = []
        results = yield from self._fire(tokens)
        self._follow_casts()
        rows, self._rows, self._sequences = self._rows[::direction], [], ()
        for place, column in enumerate(zip(*rows, strict=True), start=first):
            results[place] = self._mover.gathered(results[place], column)
        return results

    def before_body(self, tokens: Sequence[Any]) -> list[Any]:
        self._follow_casts()
        given = list(tokens)
        if self._sequences:
            first, step = self._attributes["carried"], next(self._steps)
            rows = [self._mover.pick(sequence, step) for sequence in self._sequences]
            given[first : first + len(rows)] = rows
        return given

    def after_body(self, results: list[Any]) -> None:
        self._results.append((list(results), results))
        if "scanned" in self._attributes:
            self._rows.append(results[self._attributes["carried"] :])

    def _follow_casts(self) -> None:
        while self._results:
            for original, checked in zip(*self._results.pop(), strict=True):
                self._mover.same(checked, original)


class _TapedRunner(SubgraphRunner):
    def __init__(
        self, subgraph: CompiledSubgraph, environment: Environment, control: TapedControl
    ) -> None:
        super().__init__(subgraph, environment)
        self._control = control

    def run(self, tokens: Sequence[Any]) -> Pausing:
        results = yield from super().run(self._control.before_body(tokens))
        self._control.after_body(results)
        return results


def _taped(subgraph: CompiledSubgraph, recorder: TapeRecorder) -> CompiledSubgraph:
    steps = [attrs.evolve(s, make=functools.partial(_start, s, recorder)) for s in subgraph.steps]
    return attrs.evolve(subgraph, steps=steps)


def _start(
    step: SubgraphStep,
    recorder: TapeRecorder,
    environment: Environment,
    memories: dict[Node, workers.Memory],
) -> workers.StepRunner:
    if step.bodies:
        return TapedControl(step.node, step.bodies, environment, recorder)
    return _TapedWorker(step.node, step.make(environment, memories), recorder)


class _TapedWorker(workers.StepRunner):
    def __init__(self, node: Node, worker: workers.StepRunner, recorder: TapeRecorder) -> None:
        self._node, self._worker, self._recorder = node, worker, recorder

    def __call__(self, tokens: list[Any]) -> Sequence[Any]:
        node, worker = self._node, self._worker
        only_recalls = isinstance(worker, workers.Memory) and bool(worker.held)
        results = worker(tokens)
        if node.operator is not MEMORIZE:
            return self._recorder.note(node, tokens, results)
        if not only_recalls:
            Mover(node, self._recorder.watchers).same(results[0], tokens[-1])
        return results

    def export_state(self) -> workers.States:
        return self._worker.export_state()

    def load_state(self, states: workers.States) -> None:
        self._worker.load_state(states)
