"""Where firings that wait are run: on the scheduler's own event loop, or on a private one.

The actors' side and the tasks' side each touch only their own state, and pass callbacks to the
other. So it makes no difference to them whether they share a thread.
"""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import trio

from dataflow.actors.asyncio_loop import AsyncioLoop
from dataflow.actors.loop import Loop, Spawn, TrioLoop, Work
from dataflow.actors.threads import Threads

if TYPE_CHECKING:
    from dataflow.actors.actor import Actor

Callback: TypeAlias = Callable[[], None]
Post: TypeAlias = Callable[["Actor", Callback], None]


class Host:
    """Runs tasks on the scheduler's own loop."""

    is_static = False
    """The scheduler may block, so only nodes that are `async` need a task."""

    def __init__(self, post: Post) -> None:
        self.to_actors = post
        self._threads: dict[str, Threads] = {}

    def bind(self, loop: Loop, spawn: Spawn) -> None:
        self._loop, self._spawn = loop, spawn

    @property
    def loop(self) -> Loop:
        return self._loop

    def to_tasks(self, callback: Callback) -> None:
        callback()

    def spawn(self, work: Work, context: contextvars.Context) -> None:
        """The task sees its own stream's context variables, whichever task had the turn."""
        self.to_tasks(lambda: context.copy().run(self._spawn, work, self_ending=True))

    def threads(self, node: str, limit: int) -> Threads:
        return self._threads.setdefault(node, Threads(limit))

    def stop(self) -> None:
        """Called once no task is left."""


class PrivateHost(Host):
    """Runs tasks on a loop of its own, in a thread that starts when it is first needed."""

    def __init__(self, post: Post, kind: str, *, is_static: bool) -> None:
        super().__init__(post)
        self.is_static = is_static
        self._kind = kind
        self._thread: threading.Thread | None = None

    @property
    def loop(self) -> Loop:
        if self._thread is None:
            started = threading.Event()
            self._thread = threading.Thread(
                target=self._run, args=(started,), name=f"dataflow {self._kind}", daemon=True
            )
            self._thread.start()
            started.wait()
        return self._loop

    def to_tasks(self, callback: Callback) -> None:
        self.loop.from_thread(callback)

    def stop(self) -> None:
        if self._thread is not None:
            self.to_tasks(self._stopping.set)
            self._thread.join()

    def _run(self, started: threading.Event) -> None:
        if self._kind == "asyncio":
            asyncio.run(self._serve(AsyncioLoop, started))
        else:
            trio.run(self._serve, TrioLoop, started)

    async def _serve(self, new_loop: Callable[[], Loop], started: threading.Event) -> None:
        loop = new_loop()
        self._stopping = loop.event()
        async with loop.open_tasks() as spawn:
            self.bind(loop, spawn)
            started.set()
            await self._stopping.wait()
