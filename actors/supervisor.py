"""The supervisor's dispatcher. It has no schedule: a token's arrival queues its consumer.

All streams share one first-in, first-out queue, so none can starve another. Actors with the same
batcher share one place in it, and those that are waiting when it comes up execute together.

The queue is worked in slices, with the event loop running in between. A task that is waiting for
its own stream may work a slice itself, which saves the two task switches of a hand-off.
"""

from __future__ import annotations

from collections import deque
from time import perf_counter

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Batcher, Claim
from dataflow.actors.loop import Loop, Signal
from dataflow.actors.network import Network

SLICE_SECONDS = 0.001


class Dispatcher:
    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self._ready: deque[Actor | Batcher] = deque()
        self._groups: dict[Batcher, deque[Actor]] = {}
        self._work = Signal(loop)

    def enqueue(self, actor: Actor) -> None:
        batcher = actor.batcher
        if batcher is None:
            self._ready.append(actor)
        elif batcher in self._groups:
            self._groups[batcher].append(actor)
        else:
            self._groups[batcher] = deque((actor,))
            self._ready.append(batcher)

    def kick(self) -> None:
        """Hand what is queued to the background task. Call this after touching a network."""
        if self._ready:
            self._work.notify()

    async def serve(self) -> None:
        while True:
            if self._ready:
                self.work()
                await self.loop.checkpoint()
            else:
                await self._work.wait()

    def work(self, until_rest_of: Network | None = None) -> None:
        """Take turns for one slice of time."""
        ready, deadline = self._ready, perf_counter() + SLICE_SECONDS
        while ready:
            turn = ready.popleft()
            if isinstance(turn, Actor):
                turn.fire(deadline)
            else:
                self._fire_together(turn)
            if perf_counter() > deadline or (until_rest_of and not until_rest_of.pending):
                return

    def _fire_together(self, batcher: Batcher) -> None:
        waiting = self._groups[batcher]
        actors: list[Actor] = []
        claims: list[Claim] = []
        firings = 0
        while waiting and firings < batcher.limit:
            actor = waiting.popleft()
            claim = actor.claim()
            if claim is None:
                actor.network.turn_taken()
            else:
                actors.append(actor)
                claims.append(claim)
                firings += claim.count
        if waiting:
            self._ready.append(batcher)
        else:
            del self._groups[batcher]
        if claims:
            batcher.execute(claims)
        for actor, claim in zip(actors, claims, strict=True):
            actor.commit(claim)
            actor.network.turn_taken()
