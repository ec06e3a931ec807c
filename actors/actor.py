"""The firing rules, which both schedulers share. Nothing here waits.

An actor fires when each input holds what its behavior needs and each output has room. When an
input it needs is closed, it flushes, closes its outputs and abandons its inputs.

A failure closes channels as *broken*, and an actor that runs into a broken end does not flush. To
keep that independent of the schedule, an actor that meets a clean end first waits until every other
input it lacks has either the token or an end of its own.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from dataflow.actors.behavior import Behavior, Claim
from dataflow.actors.channel import Channel
from dataflow.actors.wiring import ActorSpec

if TYPE_CHECKING:
    from dataflow.actors.network import Network

MOST_PER_CLAIM = 256
"""Keeps one claim short where the room is unbounded."""


class Actor:
    __slots__ = (
        "awaits_room", "batcher", "behavior", "doubted", "finished", "firings", "flushed", "inputs",
        "name", "network", "outgoing", "outputs", "plain", "queued", "rank", "spec",
    )  # fmt: skip

    def __init__(self, network: Network, rank: int, spec: ActorSpec, behavior: Behavior) -> None:
        self.network = network
        self.rank = rank
        self.spec = spec
        self.name = spec.name
        self.behavior = behavior
        self.batcher = behavior.batcher
        self.inputs = [network.channels[number] for number in spec.inputs]
        self.outputs = [[network.channels[number] for number in port] for port in spec.outputs]
        self.outgoing = [channel for port in self.outputs for channel in port]
        self.plain = spec.driven and not spec.lazy
        self.awaits_room = spec.lazy
        self.queued = self.flushed = self.finished = self.doubted = False
        self.firings = 0
        for channel in self.inputs:
            channel.consumer = self
        for channel in self.outgoing:
            channel.producer, channel.lazy = self, spec.lazy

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
        claim = self.claim()
        if claim is not None:
            claim.deadline = deadline
            try:
                self.behavior.execute(claim)
            except Exception as error:
                claim.error = error
            self.commit(claim)
        self.network.turn_taken()

    def claim(self) -> Claim | None:
        """Reserve as many firings as the channels allow, or end the actor if there can be none."""
        self.queued = False
        behavior, room = self.behavior, MOST_PER_CLAIM
        if self.finished or (self.doubted and not self._is_needed()):
            self.finish()
            return None
        count = 0 if behavior.busy else behavior.ready(self.inputs)
        if not (count or behavior.busy):
            self._starve()
            return None
        if self.awaits_room:
            self.network.blocked.pop(self, None)
            self.awaits_room = self.spec.lazy
            if self.spec.lazy and count:
                if not self.is_wanted():
                    return None
                count = 1
        for channel in self.outgoing:
            if channel.capacity - len(channel.tokens) < room:
                room = channel.capacity - len(channel.tokens)
        if room <= 0:
            self.network.blocked[self] = None
            self.awaits_room = True
            return None
        if count > room:
            count = room
        needs = behavior.needs
        if len(needs) == 1:
            tokens = [self.inputs[0].tokens[: count * needs[0]]]
        else:
            tokens = [c.tokens[: count * n] for c, n in zip(self.inputs, needs, strict=True)]
        return Claim(behavior, count, needs, tokens, room)

    def commit(self, claim: Claim) -> None:
        """Remove the tokens that execution took, and deliver those that it made."""
        for observer in self.network.observers:
            observer.on_commit(self, claim)
        self.firings += claim.fired
        again = not self.inputs
        for port, channel in enumerate(self.inputs):
            channel.consume(claim.taken * claim.needs[port])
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
            self.network.fail(self, claim.error)
        elif behavior.busy:
            self.wake()
        elif behavior.done or self.flushed:
            self.finish()
        elif again or not self.plain:
            self.wake()

    def is_wanted(self) -> bool:
        return any(
            c.wanted or (len(c.tokens) < c.spec.reserve and not c.abandoned) for c in self.outgoing
        )

    def end(self) -> None:
        """The input has ended cleanly."""
        self.network.ending.pop(self, None)
        self.flushed = True
        self.behavior.flush()
        if self.behavior.busy:
            self.wake()
        else:
            self.finish()

    def finish(self, *, broken: bool = False) -> None:
        if self.finished:
            return
        self.finished = True
        self.network.retire(self)
        for channel in self.inputs:
            channel.abandon()
        for channel in self.outgoing:
            channel.close(broken=broken)

    def _starve(self) -> None:
        lacking = self.behavior.lacking(self.inputs)
        pulling = not self.spec.lazy or self.is_wanted()
        for channel in lacking:
            if channel.closed:
                self._meet_end(lacking)
                return
            pulling = pulling and channel.lazy
        if pulling:
            for channel in lacking:
                channel.want()

    def _meet_end(self, lacking: list[Channel]) -> None:
        if any(channel.broken for channel in lacking):
            self.finish(broken=True)
        elif any(channel.spec.driven and not channel.closed for channel in lacking):
            self.network.ending[self] = None
        else:
            self.end()

    def _is_needed(self) -> bool:
        """Whether an output, a sink or an actor that will end by itself still depends on this."""
        self.doubted = False
        seen, frontier = {self}, [self]
        while frontier:
            actor = frontier.pop()
            if actor.plain or not actor.outgoing:
                return True
            for channel in actor.outgoing:
                if channel.abandoned:
                    continue
                if not isinstance(channel.consumer, Actor):
                    return True
                if channel.consumer not in seen:
                    seen.add(channel.consumer)
                    frontier.append(channel.consumer)
        return False
