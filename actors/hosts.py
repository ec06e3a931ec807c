"""Where firings that wait are run: on the scheduler's own event loop, or on a private one.

The actors' side and the tasks' side each touch only their own state, and pass callbacks to the
other. So it makes no difference to them whether they share a thread.
"""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections.abc import Callable, Hashable
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

import trio

from dataflow.actors.asyncio_loop import AsyncioLoop
from dataflow.actors.loop import Loop, Spawn, TrioLoop, Work

T = TypeVar("T")
Callback: TypeAlias = Callable[[], None]
Post: TypeAlias = Callable[[Any, Callback], None]
"""Has a scheduler run a callback that concerns an actor."""


class Host:
    """Runs tasks on the scheduler's own loop."""

    is_static = False
    """The scheduler may block, so only nodes that are `async` need a task."""
    shares_thread = True

    def __init__(self, post: Post) -> None:
        self.to_actors = post
        self._shared: dict[Hashable, Any] = {}
        self.partial_batches: set[object] = set()
        """Under the static scheduler, the nodes whose batch waits until nothing else can fire."""

    def bind(self, loop: Loop, spawn: Spawn) -> None:
        self._loop, self._spawn = loop, spawn

    @property
    def loop(self) -> Loop:
        return self._loop

    def to_tasks(self, callback: Callback) -> None:
        callback()

    def spawn(self, work: Work, stop: Callback, context: contextvars.Context) -> None:
        """Start a task in a copy of `context`. `stop` would make it end, with its cleanup."""
        context.copy().run(self._spawn, work, self_ending=True)

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """What a node has one of for all the streams, such as its threads."""
        if key not in self._shared:
            self._shared[key] = make()
        found: T = self._shared[key]
        return found

    def stop(self, *, wait: bool = True) -> None:
        """End the tasks that are left, and the thread if there is one."""


class PrivateHost(Host):
    """Runs tasks on a loop of its own, in a thread that starts when it is first needed.

    It keeps its own account of the tasks, so it can end them all whatever state Ctrl-C has left
    the actors' side in.
    """

    shares_thread = False

    def __init__(self, post: Post, kind: str, *, is_static: bool) -> None:
        super().__init__(post)
        self.is_static = is_static
        self._kind = kind
        self._thread: threading.Thread | None = None
        self._stops: dict[Work, Callback] = {}
        self._is_up = self._is_stopping = False

    @property
    def loop(self) -> Loop:
        """Raises if there is no thread or file descriptor for it. The next use tries again."""
        if not self._is_up:
            started: SimpleQueue[Exception | None] = SimpleQueue()
            self._thread = threading.Thread(
                target=self._run, args=(started,), name=f"dataflow {self._kind}", daemon=True
            )
            self._thread.start()
            if (error := started.get()) is not None:
                error.add_note(f"no private {self._kind} loop could start for it")
                raise error
        return self._loop

    def to_tasks(self, callback: Callback) -> None:
        if self._is_up:
            self._loop.from_thread(callback)

    def spawn(self, work: Work, stop: Callback, context: contextvars.Context) -> None:
        async def listed() -> None:
            try:
                await work()
            finally:
                del self._stops[work]

        def start() -> None:
            self._stops[work] = stop
            own.run(self._spawn, listed, self_ending=True)

        own = context.copy()
        self.to_tasks(start)

    def stop(self, *, wait: bool = True) -> None:
        self._is_stopping = True
        if self._is_up:
            self.to_tasks(self._stopping.set)
            if wait and self._thread is not None:
                self._thread.join()

    def _run(self, started: SimpleQueue[Exception | None]) -> None:
        try:
            if self._kind == "asyncio":
                with asyncio.Runner() as runner:
                    runner.run(self._serve(AsyncioLoop, started))
            else:
                trio.run(self._serve, TrioLoop, started)
        except Exception as error:
            if self._is_up:
                raise
            started.put(error)

    async def _serve(
        self, new_loop: Callable[[], Loop], started: SimpleQueue[Exception | None]
    ) -> None:
        loop = new_loop()
        self._stopping = loop.event()
        async with loop.open_tasks() as spawn:
            self.bind(loop, spawn)
            self._is_up = True
            started.put(None)
            if not self._is_stopping:
                await self._stopping.wait()
            for stop in list(self._stops.values()):
                stop()
