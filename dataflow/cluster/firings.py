"""The firings of Python nodes that have begun and not ended, kept so that they can be run again.

No snapshot can hold a running coroutine. So for each such firing this keeps the tokens that it
took, the node's state before it, and how many tokens it has given. Another worker puts the tokens
back and loads the state. The firing then runs again, and that many of its tokens are dropped.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import attrs

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Claim
from dataflow.actors.calling import Calling
from dataflow.actors.channel import Supply
from dataflow.actors.observer import Observer


@attrs.define
class Unfinished:
    """One node's firings, oldest first. Each is a list of tokens for each input port."""

    begun: list[list[list[Any]]] = attrs.Factory(list)
    put_back: list[list[list[Any]]] = attrs.Factory(list)
    """They are to start again, with the parameter values that they had."""
    given: list[int] = attrs.Factory(list)
    """By output port, the tokens that this run of the oldest firing, or of the flush, has given."""
    given_before: list[int] = attrs.Factory(list)
    was_reset: bool = False
    """A reset came meanwhile, and takes effect when the oldest ends."""

    def __bool__(self) -> bool:
        return bool(self.begun or self.put_back or self.given or self.given_before)

    def only_new(self, outputs: Sequence[Sequence[Any]]) -> Sequence[Sequence[Any]]:
        self.given += [0] * (len(outputs) - len(self.given))
        kept = list(outputs)
        for port, tokens in enumerate(outputs):
            if port < len(self.given_before):
                kept[port] = tokens[max(0, self.given_before[port] - self.given[port]) :]
            self.given[port] += len(tokens)
        return kept

    def rewind(self, actor: Actor) -> None:
        for port, channel in enumerate(actor.inputs):
            if not isinstance(channel, Supply):
                tokens = [token for firing in self.begun for token in firing[port]]
                channel.tokens[:0] = tokens
                channel.produced += len(tokens)
        both = itertools.zip_longest(self.given, self.given_before, fillvalue=0)
        self.given, self.given_before = [], list(map(max, both))
        self.begun, self.put_back = [], self.begun + self.put_back


class Firings(Observer):
    """It must come after the journal, which has to see the tokens that this drops."""

    def __init__(self, unfinished: dict[Actor, Unfinished], stateful: Collection[Actor]) -> None:
        """`stateful` are those of the actors whose states it is to know."""
        self._unfinished, self._stateful = unfinished, stateful
        self._states: dict[Actor, dict[str, Any] | Exception] = {}
        for actor, firings in unfinished.items():
            if firings.put_back:
                _supply_as_before(actor, firings)

    def unfinished(self) -> dict[str, Unfinished]:
        return {a.name: each for a, each in self._unfinished.items() if each and not a.finished}

    def states(self) -> dict[str, dict[str, Any]]:
        """By actor, the state that its oldest unfinished firing started from, or else its own."""
        states = {}
        for actor in self._stateful:
            if not actor.finished:
                state = self._states.get(actor, {}) if _is_firing(actor) else _state_of(actor)
                if isinstance(state, Exception):
                    raise state
                states[actor.name] = state
        return states

    def on_claim(self, actor: Actor) -> None:
        behavior = actor.behavior
        if behavior.stepwise or behavior.asynchronous or not isinstance(behavior, Calling):
            self._remember(actor)

    def on_flush(self, actor: Actor) -> None:
        self._remember(actor)

    def on_commit(self, actor: Actor, claim: Claim) -> None:
        firings = self._unfinished.get(actor)
        if firings is None or (claim.taken == claim.fired > 0 and not firings):
            return
        ports = list(zip(claim.tokens, claim.needs, strict=True))
        for n in range(claim.taken):
            firings.begun.append([tokens[n * need : (n + 1) * need] for tokens, need in ports])
        if claim.taken and firings.put_back:
            del firings.put_back[: claim.taken]
            _supply_as_before(actor, firings)
        claim.outputs = firings.only_new(claim.outputs)
        if claim.fired:
            del firings.begun[: claim.fired]
            self._end_oldest(actor, firings)

    def on_control(self, kind: str, argument: Any, actors: Sequence[Actor]) -> None:
        for actor in actors:
            if not (firings := self._unfinished.get(actor)):
                continue
            if kind == "reset":
                firings.was_reset = True
            elif kind == "interrupt":
                self._unfinished[actor] = Unfinished()
                _supply_as_before(actor, self._unfinished[actor])

    def _remember(self, actor: Actor) -> None:
        if actor in self._stateful and not _is_firing(actor):
            self._states[actor] = _state_of(actor)

    def _end_oldest(self, actor: Actor, firings: Unfinished) -> None:
        if firings.was_reset and isinstance(actor.behavior, Calling):
            actor.behavior.reset(actor.spec.nodes, actor.fresh_behavior)
        firings.given, firings.given_before, firings.was_reset = [], [], False


def _is_firing(actor: Actor) -> bool:
    return bool(actor.behavior.busy or actor.behavior.in_flight)


def _state_of(actor: Actor) -> dict[str, Any] | Exception:
    """Copying it runs a user's code, whose error must not reach the scheduler."""
    try:
        return actor.behavior.export_state()
    except Exception as error:
        return TypeError(f"the state of node {actor.name!r} cannot be copied: {error}")


def _supply_as_before(actor: Actor, firings: Unfinished) -> None:
    for port, channel in enumerate(actor.inputs):
        if isinstance(channel, Supply):
            current = actor.network.environment.token(channel.spec.producer)
            channel.fill(firings.put_back[0][port][0] if firings.put_back else current)
