"""The supervisor's scheduler. It has no schedule: a token's arrival queues its consumer.

All streams share one first-in, first-out queue, so none can starve another. It is worked in slices,
with the event loop running in between. Any task that has just made work may take a slice itself,
which saves the two task switches of a hand-off. What it leaves goes to a background task.
"""

from __future__ import annotations

import functools
import threading
from collections import deque
from collections.abc import Callable
from time import perf_counter

from trio.lowlevel import enable_ki_protection

from dataflow.actors.actor import Actor, Ledger
from dataflow.actors.batching import Batcher
from dataflow.actors.behavior import BatchFunction, Behavior
from dataflow.actors.hosts import Callback, Host, PrivateHost
from dataflow.actors.loop import Loop, Signal, Spawn
from dataflow.actors.workers import Workers

SLICE_SECONDS = 0.001
_LONGEST_SLICE_SECONDS = 0.003


class Dispatcher:
    def __init__(
        self, loop: Loop, node_loop: str | None = None, workers: Workers | None = None
    ) -> None:
        """Async nodes that need another kind of loop, `node_loop`, get a private one."""
        self.loop, self.now = loop, loop.now
        self.thread = threading.get_ident()
        self.host = Host(self._post)
        if node_loop not in (None, loop.name):
            self.host = PrivateHost(self._post_from_thread, str(node_loop), is_static=False)
        self.ready: deque[Actor | Batcher] = deque()
        self._queue = self.ready.append  # bound once, for all the actors
        self._workers = workers or Workers()
        self._batchers: dict[BatchFunction, Batcher] = {}
        self._last_caller: int | None = None
        self._yield_by = 0.0
        self._work = Signal(loop)

    def start(self, spawn: Spawn) -> None:
        if not isinstance(self.host, PrivateHost):
            self.host.bind(self.loop, spawn)
        spawn(self._serve)

    def queue_for(self, behavior: Behavior) -> Callable[[Actor], None]:
        function = behavior.batch
        if function is None:
            return self._queue
        if function not in self._batchers:
            post = functools.partial(self._post_from_thread, None)
            self._batchers[function] = Batcher(function, self._workers, self._queue, post)
        return self._batchers[function].add

    def is_long(self, actor: Actor) -> bool:
        """Whether its next call belongs on a thread."""
        function = actor.behavior.batch
        return function is not None and self._batchers[function].is_long(actor)

    def kick(self) -> None:
        """Hand what is queued to the background task. Call this after touching a network."""
        if self.ready:
            self._work.notify()

    def work(
        self,
        until_rest_of: Ledger | None = None,
        seconds: float = SLICE_SECONDS,
        batches: bool = True,
    ) -> None:
        """Take turns for one slice of time. Without `batches`, stop at one, so that it can grow."""
        ready = self.ready
        now = perf_counter()
        deadline = now + seconds
        while ready:
            actor: Actor | Batcher | None = ready.popleft()
            if type(actor) is Batcher:
                if not batches:
                    ready.appendleft(actor)
                    return
                actor = actor.take_turn(deadline)
            if actor is None:
                now = perf_counter()
            else:
                actor.fire(deadline)  # type: ignore[union-attr]
                start = now
                now = perf_counter()
                actor.seconds += now - start  # type: ignore[union-attr]
            if now > deadline or not (until_rest_of is None or until_rest_of.pending):
                return

    def should_yield(self, caller: int) -> bool:
        """Whether a stream's owner should let the loop turn before it goes on.

        That lets other streams get their tokens into the same batch. One that has lately had no
        company saves the switch, and yields once in a slice.
        """
        now, alone = perf_counter(), self._last_caller == caller
        if alone and now < self._yield_by:
            return False
        self._last_caller, self._yield_by = caller, now + SLICE_SECONDS if alone else 0.0
        return True

    @enable_ki_protection
    async def _serve(self) -> None:
        """Work for about as long as the other tasks took, so that senders cannot swamp it."""
        seconds = SLICE_SECONDS
        while True:
            if self.ready:
                self.work(seconds=seconds)
                paused = perf_counter()
                await self.loop.checkpoint()
                seconds = min(max(perf_counter() - paused, SLICE_SECONDS), _LONGEST_SLICE_SECONDS)
            else:
                await self._work.wait()

    def _post(self, actor: Actor, callback: Callback) -> None:
        """The task that has news takes the turns that follow, and so may get its next firing."""
        callback()
        if self.ready:
            self.work(actor.network, SLICE_SECONDS, False)
            if self.ready:
                self._work.notify()

    def _post_from_thread(self, actor: Actor | None, callback: Callback) -> None:
        def arrive() -> None:
            callback()
            self.kick()

        self.loop.from_thread(arrive)
