"""The firing rules, which both schedulers share. Nothing here waits.

An actor fires when each input holds what its behavior needs and each output has room. When an
input it needs is closed, it flushes, closes its outputs and abandons its inputs.

A failure closes channels as *broken*, and an actor that runs into a broken end does not flush. To
keep that independent of the schedule, an actor that meets a clean end first waits until every other
input it lacks has either the token or an end of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from dataflow.actors.behavior import NOTHING, Behavior, Claim
from dataflow.actors.channel import ALL, Channel
from dataflow.actors.failures import as_error
from dataflow.actors.wiring import ActorSpec

if TYPE_CHECKING:
    from dataflow.actors.network import Network

MOST_PER_CLAIM = 256
"""Keeps one claim short where the room is unbounded."""


@attrs.define
class Allowance:
    """How far an actor may go. Replay raises it as it reads."""

    moves: int = 0
    may_flush: bool = False


class Actor:
    __slots__ = (
        "allowance", "awaits_room", "batcher", "behavior", "context", "doubted", "finished",
        "firings", "flushed", "inputs", "name", "network", "outgoing", "outputs", "plain", "queued",
        "rank", "restless", "seconds", "spec",
    )  # fmt: skip

    def __init__(self, network: Network, rank: int, spec: ActorSpec, behavior: Behavior) -> None:
        self.network = network
        self.rank = rank
        self.spec = spec
        self.name = spec.name
        self.behavior = behavior
        self.batcher = behavior.batcher
        self.context = network.context.copy()
        """The stream's context variables. What one node sets, no other sees."""
        self.inputs = [network.channels[number] for number in spec.inputs]
        self.outputs = [[network.channels[number] for number in port] for port in spec.outputs]
        self.outgoing = [channel for port in self.outputs for channel in port]
        self.plain = spec.driven and not spec.lazy
        """It fires whenever it can, and is sure to end when the graph's inputs have."""
        self.awaits_room = spec.lazy
        self.queued = self.flushed = self.finished = False
        self.doubted = False
        """It has lost a consumer, and must check that something still needs it."""
        self.restless = not self.plain
        """It must look again after each commit, though no token is waiting."""
        self.firings = 0
        self.seconds = 0.0
        self.allowance: Allowance | None = None
        for channel in self.inputs:
            channel.consumer = self
        for channel in self.outgoing:
            channel.producer, channel.lazy = self, spec.lazy or behavior.on_demand
        for port in self.outputs if behavior.gives_own_tokens else ():
            for channel in port:
                channel.is_private = len(port) == 1

    def shared_among(self, ports: Sequence[int]) -> tuple[int, ...]:
        """Which of these inputs bring tokens that somebody else holds too."""
        is_watched = bool(self.network.observers)
        return tuple(port for port in ports if is_watched or not self.inputs[port].is_private)

    def in_context(self, function: Callable[..., object], *arguments: Any) -> None:
        """Call what may run the node's code, whichever task has the turn."""
        if self.network.executing is self:
            function(*arguments)
            return
        outer, self.network.executing = self.network.executing, self
        try:
            self.context.run(function, *arguments)
        finally:
            self.network.executing = outer

    def wake(self) -> None:
        """Something has changed: have the scheduler look at this actor."""
        if not (self.queued or self.finished):
            self.queued = True
            self.network.pending += 1
            self.network.enqueue(self)

    def lose_consumer(self) -> None:
        self.doubted = not self.plain
        self.wake()

    def fire(self, deadline: float) -> None:
        """Take one turn on the spot."""
        network, relay = self.network, self.behavior.relay
        if relay is not None and self._relay_one(relay):
            network.turn_taken()
            return
        claim = self.claim()
        if claim is not None:
            claim.deadline = deadline
            network.executing = self
            try:
                self.context.run(self.behavior.execute, claim)
            except BaseException as raised:
                claim.error = as_error(raised)
            finally:
                network.executing = None
            self.commit(claim)
        network.turn_taken()

    def claim(self) -> Claim | None:
        """Reserve as many firings as the channels allow, or end the actor if there can be none."""
        if not self.queued:
            return None  # it took this turn early, as the network settled
        self.queued = False
        behavior, room = self.behavior, MOST_PER_CLAIM
        if self.finished or (self.doubted and not self.has_moves_due() and not self._is_needed()):
            self.finish(broken=self.spec.is_source and self.network.failure is not None)
            return None
        if self.awaits_room:
            self.network.blocked.pop(self, None)
            self.awaits_room = self.spec.lazy
        count = 0 if behavior.busy else behavior.ready(self.inputs)
        if not (count or behavior.busy):
            self._starve()
            return None
        if self.awaits_room and count and not behavior.in_flight:
            if not (self.is_wanted() or self.has_moves_due()):
                return None
            count = 1
        for channel in self.outgoing:
            if channel.capacity - len(channel.tokens) < room:
                room = channel.capacity - len(channel.tokens)
        if room <= 0:
            if not behavior.ignores_room:
                self.network.blocked[self] = None
                self.awaits_room = True
                return None
            room = 1
        if count > room:
            count = room
        if self.network.observers:
            return self._watched_claim(count, room)
        return self._claim_of(count, room)

    def commit(self, claim: Claim) -> None:
        """Remove the tokens that execution took, and deliver those that it made."""
        network = self.network
        for observer in network.observers:
            observer.on_commit(self, claim)
        self.firings += claim.fired
        again = self.restless
        for channel, need in zip(self.inputs, claim.needs, strict=True):
            channel.consume(claim.taken * need)
            if channel.tokens or channel.closed:
                again = True
        for port in claim.released:
            self.inputs[port].abandon()
        for port, tokens in enumerate(claim.outputs):
            if tokens:
                for channel in self.outputs[port]:
                    channel.put(tokens)
        behavior = self.behavior
        if claim.error is not None:
            network.fail(self, claim.error, node=claim.culprit)
        elif behavior.busy or behavior.in_flight:
            self.wake()
        elif behavior.done or self.flushed:
            self.finish()
        elif again:
            self.wake()
        if network.observers or network.deferred:
            network.after_commit(self, claim)

    def fresh_behavior(self) -> Behavior:
        return self.spec.make(self.network.environment)

    def is_wanted(self) -> bool:
        return any(
            c.wanted or (len(c.tokens) < c.spec.reserve and not c.abandoned) or c.capacity == ALL
            for c in self.outgoing
        )

    def consumers_are_moving(self) -> bool:
        """Whether a consumer, or whatever holds one up, is about to take a turn."""
        seen, frontier = {self}, list(self.outgoing)
        while frontier:
            consumer = frontier.pop().consumer
            if isinstance(consumer, Actor) and consumer not in seen:
                if consumer.queued:
                    return True
                seen.add(consumer)
                if consumer in self.network.blocked:
                    frontier += (channel for channel in consumer.outgoing if channel.is_full)
        return False

    def end(self) -> None:
        """The input has ended cleanly."""
        self.network.ending.pop(self, None)
        if self.allowance is not None and not self.allowance.may_flush:
            return
        for observer in self.network.observers:
            observer.on_flush(self)
        self.flushed = True
        self.in_context(self.behavior.flush)
        if self.behavior.busy or self.behavior.in_flight:
            self.wake()
        else:
            self.finish()

    def finish(self, *, broken: bool = False) -> None:
        if self.finished:
            return
        for observer in self.network.observers:
            observer.on_finish(self, broken)
        self.finished = True
        for channel in self.inputs:
            channel.abandon()
        for channel in self.outgoing:
            channel.close(broken=broken)
        self.network.retire(self)

    def has_moves_due(self) -> bool:
        return self.allowance is not None and self.allowance.moves > 0

    def _relay_one(self, relay: Callable[[Any], Any]) -> bool:
        """Pass a lone token through a function, if nothing is unusual, at half a turn's cost."""
        network, inward = self.network, self.inputs[0]
        if len(inward.tokens) != 1 or inward.closed or not self.queued:
            return False
        if self.restless or self.awaits_room or self.finished or network.observers:
            return False
        for channel in self.outgoing:
            if len(channel.tokens) >= channel.capacity:
                return False
        self.queued, network.executing = False, self
        try:
            result = self.context.run(relay, inward.tokens[0])
        except BaseException as raised:
            network.executing = None
            network.fail(self, as_error(raised))
        else:
            network.executing = None
            self.firings += 1
            inward.consume(1)
            for channel in () if result is NOTHING else self.outgoing:
                channel.put((result,))
        if network.deferred:
            network.run_deferred()
        return True

    def _claim_of(self, count: int, room: int) -> Claim:
        needs = self.behavior.needs
        if len(needs) == 1:
            tokens = [self.inputs[0].tokens[: count * needs[0]]]
        else:
            tokens = [c.tokens[: count * n] for c, n in zip(self.inputs, needs, strict=True)]
        return Claim(self.behavior, count, needs, tokens, room)

    def _watched_claim(self, count: int, room: int) -> Claim | None:
        """Observers must be able to tell which firing gave each token."""
        behavior, budget = self.behavior, ALL
        if self.allowance is not None and not behavior.starting:
            budget = self.allowance.moves
            if budget <= 0 and (behavior.stepwise or (count and not behavior.in_flight)):
                return None
        most = budget if behavior.regular else min(budget, 1)
        claim = self._claim_of(max(0, min(count, most)), room)
        claim.budget = budget
        for observer in self.network.observers:
            observer.on_claim(self)
        return claim

    def _starve(self) -> None:
        behavior = self.behavior
        if (behavior.done or self.flushed) and not behavior.in_flight:
            self.finish()
            return
        lacking = behavior.lacking(self.inputs)
        pulling = not self.spec.lazy or self.is_wanted()
        for channel in lacking:
            if channel.closed:
                if not behavior.in_flight:
                    self._meet_end(lacking)
                return
            pulling = pulling and channel.lazy
        if pulling or behavior.merging:
            for channel in lacking:
                if channel.lazy:
                    channel.want()
        if behavior.merging and not behavior.in_flight and 0 < len(lacking) < len(self.inputs):
            # If the inputs that are left come round from its own output, it has met its end.
            self.network.ending[self] = None

    def _meet_end(self, lacking: list[Channel]) -> None:
        if any(channel.broken for channel in lacking):
            self.finish(broken=True)
        elif any(channel.spec.driven and not channel.closed for channel in lacking):
            self.network.ending[self] = None
            for channel in lacking:
                if isinstance(channel.producer, Actor) and channel.producer.behavior.on_demand:
                    channel.want()  # unasked, it would give neither a token nor its end
        else:
            self.end()

    def _is_needed(self) -> bool:
        """Whether an output, a sink or an actor that will end by itself still depends on this."""
        self.doubted = False
        outputs_count = self not in self.network.stopping  # nothing else ends an endless source
        seen, frontier = {self}, [self]
        while frontier:
            actor = frontier.pop()
            if actor.plain or (outputs_count and not actor.outgoing):
                return True
            for channel in actor.outgoing:
                if channel.abandoned:
                    continue
                if not isinstance(channel.consumer, Actor):
                    if outputs_count:
                        return True
                elif channel.consumer not in seen:
                    seen.add(channel.consumer)
                    frontier.append(channel.consumer)
        return False
