"""The firings of Python nodes that have begun and not ended, kept so that they can be run again.

No snapshot can hold a running coroutine. So for each such firing this keeps the tokens that it
took, the node's state before it, and how far it has got. Another worker loads the state, and then:

- A pure, synchronous firing is *redone* on the spot, as far as it had got. Nothing can tell.
- Any other is *rewound*: its tokens are put back, it runs again in its turn, and as many of its
  tokens as it had given are dropped. A reset that comes meanwhile waits for its end. If the dropped
  tokens differ from those given, the node fails, since the rest would belong to another answer.

A `keyed` node works ahead of its commits, and leaves the tokens on its inputs meanwhile. Here it
commits a whole round of them at once, so the state before that round is all that has to be kept.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import zlib
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import attrs

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Claim
from dataflow.actors.calling import Calling, Inline
from dataflow.actors.channel import Supply
from dataflow.actors.observer import Observer
from dataflow.cluster.errors import ClusterError
from dataflow.flow.keys.queueing import KeyedQueues
from dataflow.streams import codec


class Given(NamedTuple):
    """The tokens that a firing has given on one port."""

    tokens: int = 0
    checksum: int = 0

    def then(self, tokens: Sequence[Any]) -> Given:
        checksum = self.checksum
        for token in tokens:
            with contextlib.suppress(Exception):  # a user's codec must not reach the scheduler
                checksum = zlib.crc32(codec.digest(token).to_bytes(4), checksum)
        return Given(self.tokens + len(tokens), checksum)


@attrs.define
class Unfinished:
    """One node's firings, oldest first. Each is a list of tokens for each input port."""

    begun: list[list[list[Any]]] = attrs.Factory(list)
    put_back: list[list[list[Any]]] = attrs.Factory(list)
    """They are to start again, with the parameter values that they had."""
    is_flushing: bool = False
    given: list[Given] = attrs.Factory(list)
    """By output port, the tokens that this run of the oldest firing, or of the flush, has given."""
    given_before: list[Given] = attrs.Factory(list)
    advances: int = 0
    advances_before: int = 0
    was_reset: bool = False
    """A reset came meanwhile, and takes effect when the oldest ends."""

    def __bool__(self) -> bool:
        return bool(self.begun or self.put_back or self.is_flushing)

    @property
    def is_repeating(self) -> bool:
        return bool(self.put_back or self.given_before or self.advances_before)

    def advance(self, claim: Claim, *, is_last: bool) -> Claim:
        """Take in a commit, and return the part of it that no earlier run has made."""
        ports = list(zip(claim.tokens, claim.needs, strict=True))
        for n in range(claim.taken):
            self.begun.append([tokens[n * need : (n + 1) * need] for tokens, need in ports])
        retaken = min(claim.taken, len(self.put_back))
        del self.put_back[:retaken]
        repeated = max(0, min(claim.advances, self.advances_before - self.advances))
        self.advances += claim.advances
        outputs = self._only_new(claim.outputs, is_last=is_last)
        return attrs.evolve(
            claim,
            tokens=[tokens[retaken * need :] for tokens, need in ports],
            taken=claim.taken - retaken,
            advances=claim.advances - repeated,
            outputs=outputs or (),
            error=claim.error or (_another_answer() if outputs is None else None),
        )

    def end(self, count: int) -> None:
        del self.begun[:count]
        self.given, self.given_before, self.was_reset = [], [], False
        self.advances = self.advances_before = 0

    def rewind(self, actor: Actor) -> None:
        for port, channel in enumerate(actor.inputs):
            if not isinstance(channel, Supply):
                tokens = [token for firing in self.begun for token in firing[port]]
                channel.tokens[:0] = tokens
                channel.produced += len(tokens)
        both = itertools.zip_longest(self.given, self.given_before, fillvalue=Given())
        self.given, self.given_before = [], list(map(max, both))
        self.advances, self.advances_before = 0, max(self.advances, self.advances_before)
        self.begun, self.put_back = [], self.begun + self.put_back
        actor.wake()

    def redo(self, actor: Actor) -> None:
        behavior = actor.behavior
        assert isinstance(behavior, Inline)
        actor.flushed |= self.is_flushing
        tokens = None if self.is_flushing else [port[0] for port in self.begun[0]]
        if not behavior.fast_forward(tokens, self.advances):
            raise ValueError(
                f"node {actor.name!r} gives fewer tokens when its firing runs again; "
                "declare it with pure=False"
            )
        if self.was_reset:
            _reset(actor)
        actor.wake()

    def _only_new(
        self, outputs: Sequence[Sequence[Any]], *, is_last: bool
    ) -> Sequence[Sequence[Any]] | None:
        """None if this run has turned out to differ from an earlier one."""
        if is_last and not self.given_before:
            return outputs
        self.given += [Given()] * (max(len(outputs), len(self.given_before)) - len(self.given))
        kept = list(outputs)
        for port, given in enumerate(self.given):
            tokens = outputs[port] if port < len(outputs) else ()
            before = self.given_before[port] if port < len(self.given_before) else Given()
            if (due := before.tokens - given.tokens) > 0:
                given, tokens = given.then(tokens[:due]), tokens[due:]
                if (is_last or given.tokens == before.tokens) and given != before:
                    return None
            self.given[port] = given.then(tokens)
            if port < len(kept):
                kept[port] = tokens
        return kept


class FiringsInFlight(Observer):
    """It must come after the log, which has to see the tokens that this drops."""

    def __init__(
        self,
        unfinished: dict[Actor, Unfinished],
        recorded: Collection[Actor],
        stateful: Collection[Actor],
    ) -> None:
        """It redoes the firings of all but the `recorded`, and keeps the `stateful` ones' state."""
        self._unfinished, self._stateful = unfinished, stateful
        self._states: dict[Actor, dict[str, Any] | Exception] = {}
        self._redone: set[Actor] = set()
        self._news: tuple[Claim, Claim] | None = None
        for actor, firings in unfinished.items():
            if isinstance(actor.behavior, KeyedQueues):
                actor.behavior.commit_whole_rounds()
            if firings:
                self._states[actor] = _state_of(actor)
            if firings.put_back:
                _supply_as_before(actor, firings)
            elif firings and actor not in recorded:
                self._redone.add(actor)
                firings.redo(actor)

    @property
    def is_repeating(self) -> bool:
        return any(each.is_repeating for each in self.unfinished().values())

    def unfinished(self) -> dict[str, Unfinished]:
        return {a.name: each for a, each in self._unfinished.items() if each and not a.finished}

    def states(self) -> dict[str, dict[str, Any]]:
        """By actor, the state that its oldest unfinished firing started from, or else its own."""
        states = {}
        for actor in {*self._stateful, *self._redone}:
            if not actor.finished:
                is_at_work = self._unfinished[actor] or actor.behavior.in_flight
                state = self._states.get(actor, {}) if is_at_work else _state_of(actor)
                if isinstance(state, Exception):
                    raise state
                states[actor.name] = state
        return states

    def new_part(self, claim: Claim) -> Claim:
        """For the observers after this one: the commit, less what an earlier run has made."""
        return self._news[1] if self._news and self._news[0] is claim else claim

    def on_claim(self, actor: Actor) -> None:
        behavior = actor.behavior
        if (
            behavior.traits.stepwise
            or behavior.traits.asynchronous
            or not isinstance(behavior, Calling)
        ):
            self._prepare(actor)

    def on_flush(self, actor: Actor) -> None:
        self._prepare(actor)
        if actor in self._unfinished:
            self._unfinished[actor].is_flushing = True

    def on_commit(self, actor: Actor, claim: Claim) -> None:
        firings = self._unfinished.get(actor)
        if firings is None or (claim.taken == claim.fired > 0 and not firings):
            return
        was_put_back = bool(firings.put_back)
        has_flushed = firings.is_flushing and not (actor.behavior.busy or actor.behavior.in_flight)
        new = firings.advance(claim, is_last=claim.fired > 0 or has_flushed)
        claim.outputs, claim.error, self._news = new.outputs, new.error, (claim, new)
        if was_put_back and claim.taken:
            _supply_as_before(actor, firings)
        if claim.fired:
            self._end(actor, claim.fired)

    def on_control(self, kind: str, argument: Any, actors: Sequence[Actor]) -> None:
        for actor in actors:
            if isinstance(actor.behavior, KeyedQueues) and actor in self._stateful:
                self._states[actor] = _after_reset(actor, argument[0] if kind == "reset" else None)
            if not (firings := self._unfinished.get(actor)):
                continue
            if kind == "reset":
                firings.was_reset = True
            elif kind == "interrupt":
                actor.flushed |= firings.is_flushing  # one that was rewound must not start again
                self._end(actor, 0)
                self._unfinished[actor] = Unfinished()
                _supply_as_before(actor, self._unfinished[actor])

    def on_supplied(self) -> None:
        for actor, firings in self._unfinished.items():
            if firings.put_back:
                _supply_as_before(actor, firings)

    def _prepare(self, actor: Actor) -> None:
        """A firing may be about to start."""
        if actor not in self._stateful or actor.behavior.busy or actor.behavior.in_flight:
            return
        if not self._unfinished[actor].was_reset:
            self._states[actor] = _state_of(actor)
        elif (state := self._states.get(actor)) and not isinstance(state, Exception):
            actor.behavior.load_state(state)

    def _end(self, actor: Actor, count: int) -> None:
        firings = self._unfinished[actor]
        if firings.was_reset:
            _reset(actor)
        firings.end(count)
        self._redone.discard(actor)


def _another_answer() -> ClusterError:
    return ClusterError(
        "its firing was cut off as the stream left a worker, and gave other tokens when it ran "
        "again; send the input to a new stream, or have the node return its whole answer at once"
    )


def _reset(actor: Actor) -> None:
    if isinstance(actor.behavior, Calling):  # and not the log's stand-in for one
        actor.behavior.reset(actor.spec.nodes, actor.fresh_behavior)


def _after_reset(actor: Actor, node: str | None) -> dict[str, Any] | Exception:
    """What a `keyed` node may start its round from, on another worker. Its keys are at work."""
    if node is None or not node.startswith(f"{actor.name}/"):
        return actor.fresh_behavior().export_state()
    return TypeError(f"the keys of node {actor.name!r} are in the middle of a reset")


def _state_of(actor: Actor) -> dict[str, Any] | Exception:
    """A copy, as the firing goes on to change it. A user's error must not reach the scheduler."""
    try:
        return copy.deepcopy(actor.behavior.export_state())
    except Exception as error:
        return TypeError(f"the state of node {actor.name!r} cannot be copied: {error}")


def _supply_as_before(actor: Actor, firings: Unfinished) -> None:
    for port, channel in enumerate(actor.inputs):
        if isinstance(channel, Supply):
            current = actor.network.environment.token(channel.spec.producer)
            channel.fill(firings.put_back[0][port][0] if firings.put_back else current)
