"""The observer through which all the tapes on one stream see it."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import NOTHING, Claim
from dataflow.actors.observer import Observer
from dataflow.autodiff.arrays import NO_RULE
from dataflow.autodiff.bodies import TapedControl, TapeRecorder, TapeRules, is_foreign, renewed
from dataflow.autodiff.ends import Ends
from dataflow.autodiff.moves import Mover, TupleBarrier, follow, plain
from dataflow.autodiff.records import Barrier, History, is_real
from dataflow.compiler.control import ControlBehavior
from dataflow.compiler.plan import Plan
from dataflow.graph.gradient import Declared, Movement
from dataflow.graph.graph import PARAMETER
from dataflow.graph.node import Node
from dataflow.streams.core import StreamCore

_NOT_AN_ARRAY = "which got a token that is no array of floats; declare shape= and dtype= for it"


def _tape_rules(plan: Plan) -> TapeRules:
    return TapeRules()


class Watch(Observer):
    def __init__(self, core: StreamCore) -> None:
        self._core = core
        self._tapes: list[Ends] = []
        self._histories: list[History] = []
        self._recorder = TapeRecorder(core.plan.derive(_tape_rules), self._histories)
        self._stale: set[History] = set()
        """The histories that lack the parameters as they are now."""
        self._opaque: list[_NoRule] = []
        self._waiting: dict[Actor, deque[list[Any]]] = {}
        units = {unit.name: unit for unit in core.plan.units}
        self._followers: dict[Actor, Callable[[Claim], None]] = {}
        for actor in core.network.actors:
            node, lines = units[actor.name].nodes[0], units[actor.name].bodies
            if lines:
                control = TapedControl(node, lines, core.network.environment, self._recorder)
                actor.adopt(ControlBehavior(node, control))
            elif follower := self._follower(actor, node):
                self._followers[actor] = follower

    def join(self, tape: Ends) -> None:
        self._tapes.append(tape)
        self._histories.append(tape.history)
        self._stale.add(tape.history)

    def forget(self, tape: Ends) -> None:
        tape.forget()
        self._stale.add(tape.history)
        for node in self._opaque:
            node.reach.pop(tape.history, None)

    def on_input(self, name: str, tokens: Sequence[Any]) -> None:
        for tape in self._tapes:
            tape.note_input(name, tokens)

    def on_claim(self, actor: Actor) -> None:
        if self._stale:
            self._link_parameters()

    def on_commit(self, actor: Actor, claim: Claim) -> None:
        if self._stale:  # a tape was unchained during a long call
            self._link_parameters()
        follower = self._followers.get(actor)
        if follower is not None:
            follower(claim)

    def on_output(self, name: str, tokens: Sequence[Any]) -> None:
        for tape in self._tapes:
            tape.note_output(name, tokens)

    def on_control(self, kind: str, argument: Any, actors: Sequence[Actor]) -> None:
        if kind == "set":
            self._stale.update(self._histories)
        for actor in actors if kind == "interrupt" else ():
            self._waiting.get(actor, deque()).clear()

    def _link_parameters(self) -> None:
        stale, self._stale = self._stale, set()
        tapes = [tape for tape in self._tapes if tape.history in stale]
        recorder = TapeRecorder(self._recorder.notes, [tape.history for tape in tapes])
        token = self._core.network.environment.token
        for node in self._core.plan.statics.derived:
            inputs, outputs = list(map(token, node.inputs)), list(map(token, node.outputs))
            if node.operator is PARAMETER:
                for tape in tapes:
                    tape.note_parameter(node.attributes["port"], outputs[0])
            elif node.bodies:  # it was computed before any tape could see inside it
                for output, again in zip(outputs, recorder.run(node, inputs), strict=True):
                    Mover(node, recorder.watchers).same(output, again)
            else:
                for history in recorder.watchers:
                    recorder.notes[node](history, inputs, outputs)

    def _follower(self, actor: Actor, node: Node) -> Callable[[Claim], None] | None:
        gradient, mover = node.operator.gradient, Mover(node, self._histories)
        if gradient is Movement.PASSES or not node.outputs:
            return None
        if gradient is Movement.CONFORMS:
            return functools.partial(_follow_casts, mover)
        if gradient is Movement.COPIES:
            self._opaque.append(copying := _Copying(mover, actor.behavior.execute))
            actor.behavior.execute = copying.execute  # type: ignore[method-assign]
            actor.adopt(actor.behavior)
            return None
        if node.operator.kernel is not None:
            return functools.partial(self._follow_arrays, node)
        if isinstance(gradient, Declared):
            waiting = self._waiting[actor] = deque()
            return functools.partial(self._follow_calls, node, waiting)
        self._opaque.append(_NoRule(node, self._histories))
        return self._opaque[-1].follow

    def _follow_arrays(self, node: Node, claim: Claim) -> None:
        if is_foreign(node):
            claim.outputs = [list(map(renewed, tokens)) for tokens in claim.outputs]
        note = self._recorder.notes[node]
        firings = zip(*claim.tokens, strict=True), zip(*claim.outputs, strict=True)
        for inputs, outputs in zip(*firings, strict=False):
            for history in self._histories:
                note(history, inputs, outputs)

    def _follow_calls(self, node: Node, waiting: deque[list[Any]], claim: Claim) -> None:
        """A call that waits takes its tokens in one claim, and gives its results in a later one."""
        if claim.taken:
            waiting.append([tokens[0] for tokens in claim.tokens])
        if claim.fired and waiting:
            row = [tokens[0] if tokens else NOTHING for tokens in claim.outputs]
            outputs = self._recorder.note(node, waiting.popleft(), row)
            claim.outputs = [() if token is NOTHING else (token,) for token in outputs]


def _follow_casts(mover: Mover, claim: Claim) -> None:
    given = [token for tokens in claim.tokens for token in tokens]
    for copy, original in zip(next(filter(None, claim.outputs), ()), given, strict=False):
        if copy is not original:
            mover.same(copy, original)


class _NoRule:
    """A node with no rule. It may have state, so each output may depend on any input so far."""

    def __init__(self, node: Node, histories: Sequence[History]) -> None:
        self._barrier, self._histories = Barrier(node, NO_RULE), histories
        self.reach: dict[History, int] = {}

    def follow(self, claim: Claim) -> None:
        claim.outputs = [list(map(renewed, tokens)) for tokens in claim.outputs]
        self._block([token for tokens in claim.tokens for token in tokens], claim)

    def _block(self, inputs: Sequence[Any], claim: Claim) -> None:
        for history in self._histories:
            if reach := history.reach(inputs) | self.reach.get(history, 0):
                self.reach[history] = reach
                made = [t for tokens in claim.outputs for t in tokens if not history.find(t)]
                history.block(self._barrier, made, reach)


class _Copying(_NoRule):
    """Runs a behavior on tokens that record what is made of them. Any other token is opaque."""

    def __init__(self, mover: Mover, execute: Callable[[Claim], None]) -> None:
        super().__init__(mover.node, mover.watchers)
        self._barrier = Barrier(mover.node, _NOT_AN_ARRAY)
        self._mover, self._execute = mover, execute

    def execute(self, claim: Claim) -> None:
        given = claim.tokens
        claim.tokens = [[follow(token, self._mover) for token in tokens] for tokens in given]
        try:
            self._execute(claim)
        finally:
            claim.tokens = given
            claim.outputs = [list(map(self._plain, tokens)) for tokens in claim.outputs]
            self._block([t for tokens in given for t in self._unfollowed(tokens)], claim)

    def _plain(self, token: Any) -> Any:
        if type(token) is not tuple:
            return plain(token)
        items = tuple(map(self._plain, token))
        return self._mover.gathered(items, items)

    def _unfollowed(self, tokens: Iterable[Any]) -> Iterator[Any]:
        for token in tokens:
            links = (history.find(token) for history in self._histories)
            if type(token) is tuple and any(
                k and type(k[0].entries) is TupleBarrier for k in links
            ):
                yield from self._unfollowed(token)
            elif not is_real(token):
                yield token
