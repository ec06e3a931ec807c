"""What runs each step of a body, in one stream: from its input tokens to its output tokens."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from dataflow.actors.behavior import NOTHING, Behavior, Filtering, Mapping
from dataflow.actors.calling import Inline
from dataflow.actors.wiring import Environment
from dataflow.compiler.region import Region
from dataflow.flow.control.operators import ControlOperator
from dataflow.flow.control.runs import BodyRunner
from dataflow.flow.memory import NanWatch
from dataflow.graph.array_limit import limited
from dataflow.graph.node import Node
from dataflow.graph.tokens import conform
from dataflow.graph.types import TokenType

States = dict[str, Any]


class BodyFailure(Exception):
    """Carries the error of the node at `path` out to the actor."""

    def __init__(self, path: str, cause: Exception) -> None:
        self.path, self.cause = path, cause


class StepRunner:
    def __call__(self, tokens: list[Any]) -> Sequence[Any]:
        raise NotImplementedError

    def export_state(self) -> States:
        return {}

    def load_state(self, states: States) -> None:
        pass


def start(node: Node, environment: Environment, memories: dict[Node, Memory]) -> StepRunner:
    if node.operator.behavior is None:
        return _Array(node)
    return _Behaving(node, node.operator.behavior(node, environment))


class _Array(StepRunner):
    def __init__(self, node: Node) -> None:
        self._evaluate, self._attributes = limited(node), node.attributes

    def __call__(self, tokens: list[Any]) -> Sequence[Any]:
        return self._evaluate(tokens, self._attributes)


class _Behaving(StepRunner):
    """A Python function, or another behavior that can fire with no actor."""

    def __init__(self, node: Node, behavior: Behavior) -> None:
        assert isinstance(behavior, Mapping | Filtering | Inline)
        self._width, self._behavior = len(node.outputs), behavior

    def __call__(self, tokens: list[Any]) -> Sequence[Any]:
        row = self._behavior.call(tokens)
        counts = [int(token is not NOTHING) for token in row] or [0] * self._width
        if not all(counts):
            raise ValueError(f"expected one token for each output inside a body, got {counts}")
        return row

    def export_state(self) -> States:
        return self._behavior.export_state()

    def load_state(self, states: States) -> None:
        if not states.keys().isdisjoint(self.export_state()):
            self._behavior.load_state(states)


class Memory(StepRunner):
    """Gives a Memorize's `previous`. It holds nothing until its body first runs."""

    def __init__(self, node: Node, environment: Environment) -> None:
        self._watch = NanWatch(node, environment)
        self._path, self._delay = node.path, node.attributes["delay"]
        self._type: TokenType = node.attributes["type"]
        self._vouched = all(self._type.admits(value.type) for value in node.inputs)
        self.held: deque[Any] = deque(maxlen=self._delay)

    def __call__(self, tokens: list[Any]) -> Sequence[Any]:
        if not self.held:
            self.held.extend([self._checked(tokens[0])] * self._delay)
        return (self.held[0],)

    def store(self, fed: Any) -> Any:
        self.held.append(token := self._checked(fed))
        self._watch.look_at((token,))
        return token

    def _checked(self, token: Any) -> Any:
        return token if self._vouched else conform(f"Memorize {self._path!r}", self._type, token)

    def export_state(self) -> States:
        return {self._path: {"held": list(self.held)}}

    def load_state(self, states: States) -> None:
        if self._path in states:
            where = f"Memorize {self._path!r}"
            tokens = [conform(where, self._type, each) for each in states[self._path]["held"]]
            if len(tokens) not in (0, self._delay):
                raise ValueError(f"{where}: expected {self._delay} tokens, got {len(tokens)}")
            self.held = deque(tokens, maxlen=self._delay)
            self._watch.start()


class _Store(StepRunner):
    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def __call__(self, tokens: list[Any]) -> Sequence[Any]:
        return (self._memory.store(tokens[1]),)


def recall(node: Node, environment: Environment, memories: dict[Node, Memory]) -> StepRunner:
    return memories.setdefault(node, Memory(node, environment))


def store(node: Node, environment: Environment, memories: dict[Node, Memory]) -> StepRunner:
    return _Store(memories[node])


class RegionRunner(StepRunner):
    """Machine code. Its first tokens are the kernel's inputs, and the rest its parameters."""

    def __init__(self, region: Region, resident: Sequence[int]) -> None:
        self._region, self._lane, self._resident = region, region.kernel.new_lane(), resident

    def __call__(self, tokens: list[Any]) -> Sequence[Any]:
        region, lane = self._region, self._lane
        results = region.kernel.run_one(lane, region.take_parameters(lane, [[x] for x in tokens]))
        if (fault := lane.fault) is not None:
            raise fault.error if fault.path is None else BodyFailure(fault.path, fault.error)
        return [given[0] for given in results]

    def enter(self, carried: Sequence[Any]) -> None:
        for number, place in enumerate(self._resident):
            self._lane.set_state(number, [carried[place]])

    def leave(self, carried: list[Any]) -> None:
        for number, place in enumerate(self._resident):
            (carried[place],) = self._lane.get_state(number)


class SteppedBody(BodyRunner, Protocol):
    workers: list[StepRunner]


class Control(StepRunner):
    """A branch or a loop. It can pause, so it is fired and not called."""

    def __init__(self, node: Node, runners: Sequence[SteppedBody]) -> None:
        assert isinstance(node.operator, ControlOperator)
        self._runners = runners
        self.fire = node.operator.run(node.attributes, runners).fire

    def _workers(self) -> Iterator[StepRunner]:
        return (worker for runner in self._runners for worker in runner.workers)

    def export_state(self) -> States:
        return {path: s for each in self._workers() for path, s in each.export_state().items()}

    def load_state(self, states: States) -> None:
        for worker in self._workers():
            worker.load_state(states)
