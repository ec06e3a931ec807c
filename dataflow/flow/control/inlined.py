"""The actors that steer tokens through bodies whose nodes are actors too.

A body that waits cannot run inside one actor's turn, so its nodes join the stream as they are,
and are supervised, recorded and stored like any others. What is left of the branch or loop is this:

                 +--> true  --+                            +--> condition --+
    --> Route ---+--> false --+--> Select -->      --> Loop --> body -------+
                 +-- chosen --+                        | ^------------------+
                                                       +--> results

A branch is two actors with no state, so its tokens may overlap, and keep their order. A loop is one
actor, which starts a body, waits for all of its nodes, and decides what comes next. Each of these
moves follows from the tokens alone, so the stream is still a Kahn network. Between moves a loop is
plain data, and a snapshot may fall anywhere.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import attrs
import numpy as np

from dataflow.actors.behavior import Behavior, Claim, Traits
from dataflow.actors.channel import Channel
from dataflow.flow.control.runs import past_limit, scan_length, stacked_ys, truth
from dataflow.graph.node import Node
from dataflow.graph.tokens import conform
from dataflow.graph.types import TokenType

_IDLE = -1
_CONDITION, _BODY = 0, 1


@attrs.frozen
class BodyPorts:
    """Where one body is joined to the actors that steer it."""

    operands: Sequence[tuple[int, int | None]]
    """Each output port that starts it, and the operand that goes there. None is a bare tick."""
    results: range
    """The input ports that bring its results."""
    needs: tuple[int, ...]
    """A token from each of those, and from each of its nodes that no result depends on."""

    def start(self, operands: Sequence[Any], width: int) -> list[Sequence[Any]]:
        outputs: list[Sequence[Any]] = [()] * width
        for port, place in self.operands:
            outputs[port] = (None if place is None else operands[place],)
        return outputs

    def finish(self, claim: Claim) -> list[Any]:
        tokens = claim.tokens
        return [tokens[port][0] for port in self.results]


class Route(Behavior):
    """Starts the chosen branch, and gives its number on port 0."""

    traits = Traits(forwards=True)
    most_firings = 1

    def __init__(
        self, node: Node, bodies: Sequence[BodyPorts], choose: Callable[[Any, int], int]
    ) -> None:
        self.needs = (1,) * len(node.inputs)
        self._bodies, self._choose, self._width = bodies, choose, len(node.outputs)

    def execute(self, claim: Claim) -> None:
        selector, *operands = [tokens[0] for tokens in claim.tokens]
        chosen = self._choose(selector, len(self._bodies))
        claim.outputs = outputs = self._bodies[chosen].start(operands, self._width)
        outputs[0] = (chosen,)
        claim.taken = claim.fired = 1


class Select(Behavior):
    """For each number on port 0, gives the results of that branch."""

    traits = Traits(forwards=True)
    most_firings = 1

    def __init__(self, node: Node, bodies: Sequence[BodyPorts]) -> None:
        self._bodies, self._width = dict(enumerate(bodies)), len(node.outputs)
        self._number_alone = (1,) + (0,) * (len(node.inputs) - 1)
        self.needs = self._number_alone

    def ready(self, inputs: Sequence[Channel]) -> int:
        numbers = inputs[0].tokens
        body = self._bodies.get(numbers[0]) if numbers and type(numbers[0]) is int else None
        self.needs = self._number_alone if body is None else (1, *body.needs[1:])
        return min(1, super().ready(inputs))

    def execute(self, claim: Claim) -> None:
        results = self._bodies[claim.tokens[0][0]].finish(claim)
        claim.outputs = [(token,) for token in results] or [(None,)] * self._width
        claim.taken = claim.fired = 1


class _SteeredLoop(Behavior):
    """One firing at a time. It takes the first inputs, and ends by giving the last outputs."""

    most_firings = 1
    _operands: list[Any]
    _stacked: list[Any]
    """The ys of a scan's steps so far, end to end."""

    def __init__(self, node: Node, bodies: Sequence[BodyPorts], whole: Node) -> None:
        self._path, self._bodies, self._whole = node.path, bodies, whole
        self._width, self._carried = len(node.outputs), whole.attributes["carried"]
        self._outer = len(whole.inputs)
        self._needs_when_idle = (1,) * self._outer + (0,) * (len(node.inputs) - self._outer)
        read = {place for body in bodies for _, place in body.operands}
        varying = self._carried + whole.attributes.get("scanned", 0)
        self._kept = [place < varying or place in read for place in range(self._outer)]
        self.abort()

    def execute(self, claim: Claim) -> None:
        if self._running == _IDLE:
            taken = zip(claim.tokens, self._kept, strict=False)
            self._operands = [tokens[0] if is_kept else None for tokens, is_kept in taken]
            results = self._begin(claim)
        else:
            results = self._advance(claim, self._bodies[self._running].finish(claim))
        claim.taken = 1
        if results is not None:
            given = [(token,) for token in results] or [(None,)] * len(self._whole.outputs)
            claim.outputs, claim.fired = [*[()] * (self._width - len(given)), *given], 1
            self.abort()

    def _begin(self, claim: Claim) -> list[Any] | None:
        """The loop's results, or None if it has started a body."""
        raise NotImplementedError

    def _advance(self, claim: Claim, given: list[Any]) -> list[Any] | None:
        """Likewise, once the running body has given these."""
        raise NotImplementedError

    def _start(self, claim: Claim, number: int, operands: Sequence[Any]) -> None:
        body = self._bodies[number]
        claim.outputs = body.start(operands, self._width)
        self._running, self.needs = number, body.needs

    def abort(self) -> None:
        self._running, self._iterations, self.needs = _IDLE, 0, self._needs_when_idle
        self._operands, self._stacked = [], []

    refill = abort

    def reset(self, paths: Collection[str], fresh: Callable[[], Behavior]) -> None:
        """A firing that has begun goes on, and nothing outlasts it."""

    def export_state(self) -> dict[str, Any]:
        counts = {"running": self._running, "iterations": self._iterations}
        return {self._path: {**counts, "operands": self._operands, "stacked": self._stacked}}

    def load_state(self, states: dict[str, Any]) -> None:
        state, body = states[self._path], self._whole.bodies[-1]
        self.abort()
        if (running := state["running"]) == _IDLE:
            return
        iterations = state["iterations"]
        if running not in range(len(self._bodies)) or type(iterations) is not int or iterations < 0:
            raise ValueError(f"loop {self._path!r} has no body {running} in step {iterations}")
        types = [value.type for value in body.inputs.values()][: self._carried]
        types += (value.type for value in self._whole.inputs[self._carried :])
        stored = zip(types, state["operands"], self._kept, strict=True)
        self._operands = [self._checked(*each) if is_kept else None for *each, is_kept in stored]
        ys = [value.type for value in body.outputs.values()][self._carried :]
        if len(stacked := state["stacked"]) != len(ys) * iterations:
            raise ValueError(f"loop {self._path!r} has {len(stacked)} ys after {iterations} steps")
        self._stacked = [self._checked(ys[n % len(ys)], y) for n, y in enumerate(stacked)]
        self._running, self._iterations = running, iterations
        self.needs = self._bodies[running].needs

    def _checked(self, type_: TokenType, token: Any) -> Any:
        if type_.is_array and not isinstance(token, np.ndarray | np.generic):
            raise ValueError(f"loop {self._path!r} carries {type_}, got {type(token).__name__}")
        return conform(f"loop {self._path!r}", type_, token)


class While(_SteeredLoop):
    traits = Traits(forwards=True)

    def _begin(self, claim: Claim) -> None:
        self._start(claim, _CONDITION, self._operands)

    def _advance(self, claim: Claim, given: list[Any]) -> list[Any] | None:
        if self._running == _BODY:
            self._operands[: self._carried] = given
            self._iterations += 1
            self._start(claim, _CONDITION, self._operands)
        elif not truth(given[0]):
            return self._operands[: self._carried]
        elif self._iterations >= (limit := self._whole.attributes["max_iterations"]):
            raise past_limit(limit)
        else:
            self._start(claim, _BODY, self._operands)
        return None


class Scan(_SteeredLoop):
    def _begin(self, claim: Claim) -> list[Any] | None:
        stated, operands, first = self._whole.attributes, self._operands, self._carried
        sequences = operands[first : first + stated["scanned"]]
        direction = -1 if stated["reverse"] else 1
        steps = range(scan_length(sequences, stated["length"]))[::direction]
        if self._iterations < len(steps):
            rows = [sequence[steps[self._iterations], ...] for sequence in sequences]
            self._start(claim, 0, [*operands[:first], *rows, *operands[first + len(rows) :]])
            return None
        (body,) = self._whole.bodies
        count = len(body.outputs) - first
        ys = [self._stacked[step * count : (step + 1) * count] for step in steps]
        return operands[:first] + stacked_ys(body, first, ys)

    def _advance(self, claim: Claim, given: list[Any]) -> list[Any] | None:
        self._operands[: self._carried] = given[: self._carried]
        self._stacked += given[self._carried :]
        self._iterations += 1
        return self._begin(claim)
