"""The supervisor's dispatcher. It has no schedule: a token's arrival queues its consumer.

All streams share one first-in, first-out queue, so none can starve another. Actors with the same
batcher share one place in it, and those that are waiting when it comes up execute together.

The queue is worked in slices, with the event loop running in between. A task that is waiting for
its own stream may work a slice itself, which saves the two task switches of a hand-off.
"""

from __future__ import annotations

import functools
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

from trio.lowlevel import enable_ki_protection

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Batcher, Claim, Crew
from dataflow.actors.hosts import Callback, Host, PrivateHost
from dataflow.actors.loop import Loop, Signal, Spawn
from dataflow.actors.network import Network

SLICE_SECONDS = 0.001
_LONGEST_SLICE_SECONDS = 0.003
_THREADED_SLICES = 2
"""Batches are this much longer when they are shared out, as a hand-off costs about 100 us."""


class Dispatcher:
    def __init__(self, loop: Loop, node_loop: str | None = None, threads: int = 1) -> None:
        """Async nodes that need another kind of loop, `node_loop`, get a private one."""
        self.loop, self.now = loop, loop.now
        self.thread = threading.get_ident()
        self.host = Host(self._post)
        if node_loop not in (None, loop.name):
            self.host = PrivateHost(self._post_from_thread, str(node_loop), is_static=False)
        self._threads = threads
        self._helpers = ThreadPoolExecutor(threads - 1, "dataflow lanes") if threads > 1 else None
        self.crew: Crew | None = self._on_all_threads if threads > 1 else None
        self.shortcuts: dict[Any, Any] = {}
        """Steps that wait for company outside the queue, and their tokens."""
        self._last_stepper = 0
        self._yield_by = 0.0
        self._ready: deque[Actor | Batcher] = deque()
        self._groups: dict[Batcher, deque[Actor]] = {}
        self._work = Signal(loop)

    @property
    def has_threads(self) -> bool:
        return self._helpers is not None or isinstance(self.host, PrivateHost)

    def bind(self, spawn: Spawn) -> None:
        if not isinstance(self.host, PrivateHost):
            self.host.bind(self.loop, spawn)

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

    @enable_ki_protection
    async def serve(self) -> None:
        """Work for about as long as the other tasks took, so that senders cannot swamp it."""
        seconds = SLICE_SECONDS
        while True:
            if self._ready:
                self.work(seconds=seconds)
                paused = perf_counter()
                await self.loop.checkpoint()
                seconds = min(max(perf_counter() - paused, SLICE_SECONDS), _LONGEST_SLICE_SECONDS)
            else:
                await self._work.wait()

    def work(self, until_rest_of: Network | None = None, seconds: float = SLICE_SECONDS) -> None:
        """Take turns for one slice of time."""
        ready, now = self._ready, perf_counter()
        deadline = now + seconds
        while ready:
            start, turn = now, ready.popleft()
            if not isinstance(turn, Actor) and len(self._groups[turn]) > 1:
                self._fire_together(turn)
                now = perf_counter()
            else:
                actor = turn if isinstance(turn, Actor) else self._groups.pop(turn)[0]
                actor.fire(deadline)
                now = perf_counter()
                actor.seconds += now - start
            if now > deadline or (until_rest_of and not until_rest_of.pending):
                return

    def should_yield(self, stepper: object) -> bool:
        """Whether a stream that has sent a token should let the loop turn before it works.

        That lets other streams get their tokens into the same batch. One that has lately had no
        company saves the switch, and yields once in a slice.
        """
        now, alone = perf_counter(), self._last_stepper == id(stepper)
        if alone and now < self._yield_by:
            return False
        self._last_stepper, self._yield_by = id(stepper), now + SLICE_SECONDS if alone else 0.0
        return True

    def stop(self) -> None:
        """End the threads. This blocks until the tasks on a private loop have ended."""
        self.host.stop()
        if self._helpers is not None:
            self._helpers.shutdown()

    def _post(self, actor: Actor, callback: Callback) -> None:
        callback()
        self.kick()

    def _post_from_thread(self, actor: Actor, callback: Callback) -> None:
        self.loop.from_thread(functools.partial(self._post, actor, callback))

    def _fire_together(self, batcher: Batcher) -> None:
        waiting = self._groups[batcher]
        actors: list[Actor] = []
        claims: list[Claim] = []
        firings, start = 0, perf_counter()
        limit = self.most_firings(batcher)
        while waiting and firings < limit:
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
            batcher.execute(claims, self.crew)
        each = (perf_counter() - start) / (firings or 1)
        for actor, claim in zip(actors, claims, strict=True):
            actor.seconds += each * claim.count
            actor.commit(claim)
            actor.network.turn_taken()

    def most_firings(self, batcher: Batcher) -> int:
        """In one turn."""
        return batcher.limit * (1 if self._helpers is None else _THREADED_SLICES * self._threads)

    def _on_all_threads(self, work: Callable[[], None]) -> None:
        assert self._helpers is not None
        futures = [self._helpers.submit(work) for _ in range(self._threads - 1)]
        try:
            work()
        finally:
            for future in futures:
                if not future.cancel():
                    future.result()
