"""The tasks' side of a node that waits: one firing, and the life of a class's instance."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Self

import attrs
from trio.lowlevel import enable_ki_protection

from dataflow.actors.behavior import Row
from dataflow.actors.calling import Body
from dataflow.actors.failures import as_error
from dataflow.actors.loop import Event, Loop, RenewableScope, Scope, Signal, is_cancellation
from dataflow.actors.policy import CLOSE_SECONDS, Attempt, Firing, Runner, timed_out

_OTHER_LOOP = {
    "trio": ("asyncio", ("no running event loop", "unrecognized yield")),
    "asyncio": ("trio", ("must be called from async context", "bad yield")),
}
"""What each library says when it is awaited under the other."""


@attrs.frozen
class Report:
    """A yield, or the end of a firing."""

    row: Row | None = None
    last: bool = True
    error: Exception | None = None
    seconds: float = 0.0
    attempts: Sequence[Attempt] = ()


class Job(Firing):
    """One firing. `report` and `paused` belong to the actors' side, and the rest to the tasks'."""

    def __init__(
        self,
        body: Body,
        loop: Loop,
        send: Callable[[Job, Report], None],
        restarts: int,
        *,
        flush: bool,
    ) -> None:
        super().__init__(restarts, loop.now)
        self._body, self._loop, self._send, self.flush = body, loop, send, flush
        self.report: Report | None = None
        self.paused = False
        self._scope: Scope | None = None
        self._resumed: Event | None = None

    async def run(self) -> None:
        if self.cancelled:
            return
        self._running_since = self.now()
        try:
            with self._loop.scope() as self._scope:
                self._report(await self._body(self))
        except BaseException as raised:
            if is_cancellation(raised, self._loop):
                raise
            self._report(None, error=_with_loop_hint(as_error(raised), self._loop))

    async def emit(self, row: Row) -> None:
        self._resumed = self._loop.event()
        self._report(row, last=False)
        await self._resumed.wait()
        self._running_since = self.now()

    def resume(self) -> None:
        assert self._resumed is not None
        self._resumed.set()

    def cancel(self) -> None:
        self.cancelled = True
        if self._scope is not None:
            self._scope.cancel()

    def _report(
        self, row: Row | None, *, last: bool = True, error: Exception | None = None
    ) -> None:
        seconds = self.now() - self._running_since
        self._send(self, Report(row, last, error, seconds, self.take_attempts()))


class Life:
    """Opens an instance, runs its firings and closes it, all in one task.

    `open` may enter a scope or a nursery that `close` leaves, so one scope of ours encloses both,
    however `open` ends. If a task in that nursery fails, `close` runs at once and finds its error.
    """

    def __init__(
        self,
        runner: Runner,
        loop: Loop,
        timeout: float | None,
        tell: Callable[[Exception | None, str], None],
        predecessor: Life | None,
    ) -> None:
        self._runner, self._loop, self._timeout, self._tell = runner, loop, timeout, tell
        self._predecessor = predecessor
        self._changed = Signal(loop)
        self._jobs: deque[Job] = deque()
        self._opening: Scope | None = None
        self._opened = self._stopped = self._ended = False
        self._is_disrupted = False
        """Something that `open` entered has cancelled this task."""
        self._beside = 0

    def submit(self, job: Job) -> None:
        self._jobs.append(job)
        self._changed.notify()

    async def run_beside(self, job: Job) -> None:
        """Run a firing in a task of its own, between `open` and `close`."""
        self._beside += 1
        try:
            await self._until(lambda: self._opened or self._stopped)
            if self._opened:
                await job.run()
        finally:
            self._beside -= 1
            self._changed.notify()

    def stop(self) -> None:
        self._stopped = True
        self._changed.notify()
        for job in self._jobs:
            job.cancel()
        if self._opening is not None:
            self._opening.cancel()

    async def run(self) -> None:
        earlier, self._predecessor = self._predecessor, None
        if earlier is not None:
            await earlier._until(lambda: earlier._ended)
        try:
            await self._loop.run_apart(self._live)
        except Exception as error:
            self._tell(_lone(error), "background task" if self._is_disrupted else "close")
        finally:
            self._ended = True
            self._changed.notify()

    @enable_ki_protection
    async def _live(self) -> None:
        with self._loop.renewable_scope() as scope:
            try:
                if await self._open(scope):
                    self._is_disrupted = not await self._completes(self._serve())
            finally:
                scope.set_timeout(CLOSE_SECONDS)
                await self._runner.close()
            if self._is_disrupted:
                raise RuntimeError("a task group or scope that `open` entered was cancelled")
            return
        raise timed_out(CLOSE_SECONDS)

    async def _open(self, scope: RenewableScope) -> bool:
        self._opening = scope
        scope.set_timeout(0 if self._stopped else self._timeout)
        try:
            self._opened = await self._completes(self._call_open())
        except Exception as error:
            self._tell(_with_loop_hint(error, self._loop), "open")
            return False
        finally:
            self._opening, was_cancelled = None, scope.renew()
        if self._opened:
            self._changed.notify()
            self._tell(None, "open")
        elif not was_cancelled:
            self._is_disrupted = True
        elif not self._stopped:
            self._tell(timed_out(self._timeout), "open")
        return self._opened

    async def _call_open(self) -> None:
        await self._runner.open()
        await self._loop.sleep(0)  # a late timeout has also cancelled the tasks that it started

    async def _completes(self, work: Awaitable[None]) -> bool:
        """A cancellation must stop here: the scope that it is meant for may be left in `close`."""
        is_complete = False
        try:
            await work
            is_complete = True
        except* self._loop.cancellation:
            pass
        return is_complete

    async def _serve(self) -> None:
        while self._jobs or self._beside or not self._stopped:
            if self._jobs:
                await self._jobs[0].run()
                self._jobs.popleft()
            else:
                await self._changed.wait()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()


def _lone(error: Exception) -> Exception:
    while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
        (error,) = error.exceptions
    return error


def _with_loop_hint(error: Exception, loop: Loop) -> Exception:
    other, signs = _OTHER_LOOP[loop.name]
    if isinstance(error, RuntimeError | TypeError) and any(sign in str(error) for sign in signs):
        error.add_note(
            f"it ran under {loop.name}; if it needs {other}, use df.Graph(loop={other!r})"
        )
    return error


class Reader:
    """One input of a streaming node, as an async iterator. A cancelled read loses no token."""

    def __init__(self, loop: Loop, ask: Callable[[], None]) -> None:
        self._loop, self._ask = loop, ask
        self._changed = Signal(loop)
        self._tokens: list[Any] = []
        self._asked = self._ended = False

    def give(self, tokens: list[Any]) -> None:
        """Answer a request with one token, or with none at the end."""
        self._tokens += tokens
        self._asked, self._ended = False, not tokens
        self._changed.notify()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        await self._loop.check_cancelled()
        while not (self._tokens or self._ended):
            if not self._asked:
                self._asked = True
                self._ask()
            await self._changed.wait()
        if not self._tokens:
            raise StopAsyncIteration
        return self._tokens.pop(0)
