"""asyncio's form of the event loop interface."""

from __future__ import annotations

import asyncio
import contextlib
import sys
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from typing import Any, Self

from dataflow.actors.clocks import SYSTEM_CLOCK, Clock
from dataflow.actors.loop import Event, RenewableScope, Scope, Spawn, Work

RECANCEL_SECONDS = 1.0
"""asyncio cancels one `await`. Cleanup gets this long before its own is cancelled in turn."""


class _AsyncioScope:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._timer: asyncio.Handle | None = None
        self._inside = self._cancelled = False
        self._sent = 0

    def __enter__(self) -> Self:
        self._task = _current_task()
        self._level, self._inside = self._task.cancelling(), True
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        self._inside = False
        if error is None and self._timer is None:
            return False
        was_cancelled = self.renew()
        if not isinstance(error, asyncio.CancelledError) or self._task.cancelling() > self._level:
            return False
        if was_cancelled:
            return True
        raise RuntimeError("it awaited a task or future that something else cancelled") from error

    def renew(self) -> bool:
        self._replace_timer(None)
        sent, self._sent, self._cancelled = self._sent, 0, False
        for _ in range(sent):
            self._task.uncancel()
        return sent > 0

    def cancel(self) -> None:
        if self._inside and not self._cancelled:
            self._cancelled = True
            # From a callback, so that the task is sure to be suspended within the scope.
            self._replace_timer(self._loop.call_soon(self._deliver))

    def set_timeout(self, seconds: float | None) -> None:
        if not self._cancelled:
            timer = None if seconds is None else self._loop.call_later(seconds, self._deliver)
            self._replace_timer(timer)

    def _deliver(self) -> None:
        self._cancelled = True
        self._sent += 1
        self._task.cancel()
        self._timer = self._loop.call_later(RECANCEL_SECONDS, self._deliver)

    def _replace_timer(self, timer: asyncio.Handle | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = timer


class _ShieldedScope(_AsyncioScope):
    """anyio cancels every `await` in its scopes, as trio does, and has a shield against that."""

    def __enter__(self) -> Self:
        anyio = sys.modules.get("anyio")
        self._shield = contextlib.nullcontext() if anyio is None else anyio.CancelScope(shield=True)
        self._shield.__enter__()
        return super().__enter__()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        try:
            return super().__exit__(kind, error, traceback)
        finally:
            self._shield.__exit__(None, None, None)


class _Tasks:
    """Unlike `asyncio.TaskGroup`, it can leave a task to end by itself."""

    def __init__(self) -> None:
        self._parent: asyncio.Task[Any] | None = _current_task()
        self._loop = asyncio.get_running_loop()
        self._running: dict[asyncio.Task[None], bool] = {}
        self._error: BaseException | None = None

    def spawn(self, work: Work, *, self_ending: bool = False) -> None:
        self._running[self._loop.create_task(self._run(work))] = self_ending

    async def close(self) -> None:
        parent, self._parent = self._parent, None
        if parent is not None and self._error is not None:
            parent.uncancel()
        cancellation = None
        while self._running:
            for task, self_ending in list(self._running.items()):
                if task.done():  # it was cancelled before it began
                    del self._running[task]
                elif not self_ending:
                    task.cancel()
            if not self._running:
                break
            try:
                with _ShieldedScope(asyncio.get_running_loop()):
                    await asyncio.wait(list(self._running), timeout=RECANCEL_SECONDS)
            except asyncio.CancelledError as error:
                cancellation = error
        if (raised := self._error or cancellation) is not None:
            raise raised

    async def _run(self, work: Work) -> None:
        """A task's own last lines cost far less than a callback on its end."""
        try:
            await work()
        except Exception as error:
            if self._error is None:
                self._error = error
                if self._parent is not None:
                    self._parent.cancel()
        finally:
            self._running.pop(asyncio.current_task(self._loop), None)  # type: ignore[arg-type]


class AsyncioLoop:
    name = "asyncio"
    cancellation: type[BaseException] = asyncio.CancelledError

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.now = self._loop.time
        self.last_to_fire: object = None
        is_real = getattr(self.now, "__module__", None) in ("asyncio.base_events", "uvloop.loop")
        self.clock = SYSTEM_CLOCK if is_real else Clock(self._loop, self.now)

    def event(self) -> Event:
        return asyncio.Event()

    def sleep(self, seconds: float) -> Awaitable[None]:
        return asyncio.sleep(seconds)

    @types.coroutine
    def checkpoint(self) -> Generator[None, None, None]:
        yield  # which is all that `asyncio.sleep(0)` does, two calls further down

    async def check_cancelled(self) -> None:
        """asyncio has nothing to check: it cancels a task only where that is suspended."""

    def scope(self, *, shield: bool = False) -> Scope:
        return (_ShieldedScope if shield else _AsyncioScope)(self._loop)

    def renewable_scope(self) -> RenewableScope:
        return _AsyncioScope(self._loop)

    def run_apart(self, work: Work) -> Awaitable[None]:
        return work()

    def from_thread(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback)

    @contextlib.asynccontextmanager
    async def open_tasks(self) -> AsyncIterator[Spawn]:
        tasks = _Tasks()
        try:
            yield tasks.spawn
        finally:
            await tasks.close()


def _current_task() -> asyncio.Task[Any]:
    task = asyncio.current_task()
    assert task is not None
    return task
