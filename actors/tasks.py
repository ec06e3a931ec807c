"""The tasks' side of a node that waits: its firings, and the life of a class's instance.

A task runs firings one after another. As it reports the end of one, its stream's actors take turns
on the spot, and one may hand it the next. So a busy node, a chain or a loop needs no new task. Each
firing of a function starts from its stream's context variables, so a task whose firing has changed
them takes no more.
"""

from __future__ import annotations

import contextvars
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from time import perf_counter
from typing import Any, Self

from trio.lowlevel import enable_ki_protection

from dataflow.actors.actor import Ledger
from dataflow.actors.behavior import Row
from dataflow.actors.failures import as_error
from dataflow.actors.loop import Event, Loop, RenewableScope, Scope, Signal, is_cancellation
from dataflow.actors.policy import CLOSE_SECONDS, Attempt, Firing, OutputError, Runner, timed_out

_LONGEST_RUN_SECONDS = 0.001
"""Firings that never really wait must still let the loop turn. Those that do are spared it: a turn
lost in a pipeline would leave the next node with no token, and so end its task."""
_MOST_ROWS_AHEAD = 65_536
_OTHER_LOOP = {
    "trio": ("asyncio", ("no running event loop", "unrecognized yield")),
    "asyncio": ("trio", ("must be called from async context", "bad yield")),
}
"""What each library says when it is awaited under the other."""


class Job(Firing):
    """One firing, or with no tokens the flush.

    The task fills in `row`, `error` and `is_over`, and then calls `report`. They belong to the
    actors' side from then until `resume`, as `is_reported` and `is_paused` always do.
    """

    is_dropped = False
    """The actors' side has given it up."""
    weight: int | None = None
    """The bytes of its result, once it is over and waits behind an earlier job."""

    def __init__(
        self,
        runner: Runner,
        tokens: Sequence[Any] | None,
        state: dict[str, Any] | None,
        restarts: int,
        loop: Loop,
        report: Callable[[Job], None],
        keeps_attempts: bool,
    ) -> None:
        super().__init__(restarts, loop.now)
        self.runner, self.tokens, self.state = runner, tokens, state
        self.loop, self.report, self.keeps_attempts = loop, report, keeps_attempts
        self.row: Row | None = None
        self.error: Exception | None = None
        self.is_over = self.is_reported = self.is_paused = False
        self.seconds = self.running_since = 0.0
        self.scope: Scope | None = None
        self.go_on: Callable[[Job], bool] | None = None
        """Commits `row` on the spot and gives this job the next firing's tokens, if it can."""

    @property
    def waits_for_place(self) -> bool:
        place = self.place
        return place is not None and not place.is_granted

    @enable_ki_protection
    async def emit(self, row: Row) -> None:
        self._resumed: Event = self.loop.event()
        self.row, self.seconds = row, self.now() - self.running_since
        self.report(self)
        await (self.loop.checkpoint() if self._resumed.is_set() else self._resumed.wait())
        self.running_since = self.now()

    def resume(self) -> None:
        self._resumed.set()

    def cancel(self) -> None:
        self.cancelled = True
        if self.scope is not None:
            self.scope.cancel()


class LimitedJob(Job):
    """A generator's firing, which holds a place at a limit. `limits.py` says when it reads ahead.

    The actors' side sees no difference: it still gets one yield at a time, with its attempts.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ahead: deque[tuple[Row, list[Attempt]]] = deque()
        self._reported: list[Attempt] | None = None
        """The attempts of the yield that the actors' side has, until it resumes the job."""
        self._changed = Signal(self.loop)

    @enable_ki_protection
    async def emit(self, row: Row) -> None:
        if len(self._ahead) >= _MOST_ROWS_AHEAD:
            raise OutputError(
                f"{_MOST_ROWS_AHEAD} of its yields are waiting, while it holds the last place at a "
                "limit that its stream needs; raise the limit's concurrency=, or give it its own"
            )
        self._ahead.append((row, super().take_attempts()))
        await self.catch_up()

    @enable_ki_protection
    async def catch_up(self) -> None:
        start = self.now()
        while self._ahead or self._reported is not None:
            if self._reported is None:
                self.row, self._reported = self._ahead.popleft()
                self.seconds = self.now() - self.running_since
                self.report(self)
                await self.loop.checkpoint()
            elif self.place is None:
                await self._changed.wait()
            elif not await self.place.gate.pause(self.place):
                await self.loop.checkpoint()
                break
        self.since += self.now() - start

    def take_attempts(self) -> list[Attempt]:
        return super().take_attempts() if self._reported is None else self._reported

    def resume(self) -> None:
        self._reported, self.running_since = None, self.now()
        self._changed.notify()
        if self.place is not None:
            self.place.wake()


class JobQueue:
    """The jobs that one task runs in turn."""

    network: Ledger | None = None
    """As a job ends, the task is offered to this stream, which may add one without waking it."""
    instance: InstanceTask | None = None
    """The one whose jobs it runs. With none, it may run those of any function of the stream."""

    def __init__(self, loop: Loop, *, isolates: bool) -> None:
        """With `isolates`, it takes no more jobs once one has changed the task's context."""
        self._loop, self._isolates = loop, isolates
        self.jobs: deque[Job] = deque()
        self._running: Job | None = None

    def cancel(self) -> None:
        for job in (*self.jobs, self._running):
            if job is not None:
                job.cancel()

    async def run(self) -> None:
        loop, jobs, mark = self._loop, self.jobs, object()
        yield_by: float | None = None
        context = contextvars.copy_context() if self._isolates else None
        while jobs:
            job = self._running = jobs.popleft()
            job.running_since, runner = job.now(), job.runner
            try:
                with loop.scope() as job.scope:
                    while not job.cancelled:
                        if loop.last_to_fire is not mark:  # so this task has let another run
                            loop.last_to_fire, yield_by = mark, None
                        elif yield_by is None:
                            yield_by = perf_counter() + _LONGEST_RUN_SECONDS
                        elif perf_counter() > yield_by:
                            await loop.checkpoint()
                            yield_by = None
                        job.row = await runner.run(job.tokens, job.state, job)
                        job.is_over = job.go_on is None or not (
                            (context is None or _is_unchanged(context)) and job.go_on(job)
                        )
                        if job.is_over:
                            break
            except BaseException as raised:
                if is_cancellation(raised, loop):
                    raise
                job.row, job.is_over = None, True
                job.error = with_loop_hint(as_error(raised), loop)
            if job.is_over:
                job.seconds = job.now() - job.running_since
                if (
                    (network := self.network) is not None
                    and context is not None
                    and _is_unchanged(context)
                ):
                    network.free_task = self
                    try:
                        job.report(job)
                    finally:
                        network.free_task = None
                else:
                    job.report(job)
        self._running = None


def _is_unchanged(context: contextvars.Context) -> bool:
    try:
        return contextvars.copy_context() == context
    except Exception:  # a new value that cannot be compared, such as an array
        return False


class InstanceTask:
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
        predecessor: InstanceTask | None,
    ) -> None:
        self._runner, self._loop, self._timeout, self._tell = runner, loop, timeout, tell
        self._predecessor = predecessor
        self._changed = Signal(loop)
        self._queue = JobQueue(loop, isolates=False)
        self._opening: Scope | None = None
        self._opened = self._stopped = self.has_ended = False
        self._is_disrupted = False
        """Something that `open` entered has cancelled this task."""
        self._beside = 0

    def submit(self, job: Job) -> None:
        self._queue.jobs.append(job)
        self._changed.notify()

    async def run_beside(self, queue: JobQueue) -> None:
        """Run firings in a task of their own, between `open` and `close`."""
        self._beside += 1
        try:
            await self.until(lambda: self._opened or self._stopped)
            if self._opened:
                await queue.run()
        finally:
            self._beside -= 1
            self._changed.notify()

    def stop(self) -> None:
        self._stopped = True
        self._changed.notify()
        self._queue.cancel()
        if self._opening is not None:
            self._opening.cancel()

    async def run(self) -> None:
        earlier, self._predecessor = self._predecessor, None
        if earlier is not None:
            await earlier.until(lambda: earlier.has_ended)
        try:
            await self._loop.run_apart(self._live)
        except Exception as error:
            self._tell(_lone(error), "background task" if self._is_disrupted else "close")
        finally:
            self.has_ended = True
            self._changed.notify()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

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
            self._tell(with_loop_hint(error, self._loop), "open")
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
        while self._queue.jobs or self._beside or not self._stopped:
            await (self._queue.run() if self._queue.jobs else self._changed.wait())


def _lone(error: Exception) -> Exception:
    while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
        (error,) = error.exceptions
    return error


def with_loop_hint(error: Exception, loop: Loop) -> Exception:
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
                await self._loop.checkpoint()  # it may have been answered on the spot
            else:
                await self._changed.wait()
        if not self._tokens:
            raise StopAsyncIteration
        return self._tokens.pop(0)
