"""When a stream's checkpoints are taken, and the waiting that they need.

Each takes three steps, in this order: `cut` the stream, write that to disk, and `confirm` it to the
sinks. One is taken when its time comes, when a sink can get no further without one, when the owner
asks, and as the owner leaves cleanly. None is taken once the stream has failed.

Leaving only suspends such a stream. Its sources pause, what they gave runs through, and the last
checkpoint has whatever is still open. Nothing is flushed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Protocol

from dataflow.actors.static import StaticScheduler
from dataflow.actors.threads import Threads
from dataflow.errors import LOG, CheckpointError, DataflowError, StreamFailure
from dataflow.streams.barrier import Barrier, Cut
from dataflow.streams.checkpoint_file import CheckpointFile
from dataflow.streams.core import StreamCore
from dataflow.streams.waiting import LiveEndpoint

_POLL_SECONDS = 0.01
"""A network that never comes to rest tells of no change, so a short wait also looks this often."""


class BarrierCalls(Protocol):
    """A `Barrier`, or the way to one on a worker."""

    def is_wanted(self) -> bool: ...

    def hold(self, holding: bool) -> None: ...

    def cut(self, *, may_postpone: bool = False) -> Cut | None: ...

    def confirm(self, counts: Mapping[str, int]) -> None: ...

    def pause_sources(self) -> None: ...

    def is_quiet(self) -> bool: ...

    def halt(self, failure: StreamFailure) -> None: ...


class _Stopped(Exception):
    """The stream has failed, or has been closed."""


class Checkpointer:
    """A live stream's. Its supervisor gives `run` a task."""

    def __init__(self, endpoint: LiveEndpoint, barrier: BarrierCalls, file: CheckpointFile) -> None:
        self._endpoint, self._loop = endpoint, endpoint.loop
        self._barrier, self._file = barrier, file
        self._begun = self._written = self._asked = 0
        self._held_seconds = 0.0
        self._grace: float | None = None
        """Set once the owner is leaving."""
        self._progress, self._progress_at = -1, 0.0
        self._is_stopped = False
        self._ended = self._loop.event()

    async def run(self) -> None:
        try:
            await self._wait_until_due()
            while self._grace is None:
                await self._save()
                await self._wait_until_due()
            await self._suspend()
        except _Stopped:
            pass
        except (DataflowError, OSError) as error:
            self._barrier.halt(_failure(self._file, error))
        finally:
            if self._grace is not None:
                self._endpoint.close()
            self._ended.set()
            self._endpoint.kick()
            self._endpoint.changed.notify()

    async def save_now(self) -> None:
        endpoint, number = self._endpoint, self._begun + 1
        self._asked = number
        endpoint.changed.notify()
        await endpoint.until(lambda: self._written >= number or endpoint.failure is not None)
        if self._written < number:
            endpoint.raise_failure()

    def depart(self, grace: float) -> None:
        self._grace = grace

    def stop(self) -> None:
        """Take no further step. A write that has begun still ends."""
        self._is_stopped = True
        self._endpoint.changed.notify()

    async def until_ended(self) -> None:
        await self._ended.wait()

    def release(self) -> None:
        self._file.close()

    async def _wait_until_due(self) -> None:
        def is_due() -> bool:
            is_asked = self._asked > self._begun or self._grace is not None
            return is_asked or self._barrier.is_wanted() or self._is_over()

        seconds = self._file.interval(self._held_seconds)
        with self._loop.scope() as scope:
            scope.set_timeout(None if seconds == math.inf else seconds)
            while not is_due():
                await self._endpoint.changed.wait_for(is_due)
        self._check_going()

    async def _save(self) -> None:
        barrier, start = self._barrier, perf_counter()
        self._begun += 1
        try:
            data, counts = await self._cut(may_postpone=True)
        finally:
            barrier.hold(False)
            self._endpoint.kick()
        self._held_seconds = perf_counter() - start
        await Threads(1).run(self._loop, functools.partial(self._file.write, data))
        self._written, self._progress = self._begun, -1
        if not self._is_stopped:
            barrier.confirm(counts)
        self._endpoint.kick()
        self._endpoint.changed.notify()
        self._check_going()

    async def _cut(self, *, may_postpone: bool) -> tuple[bytes, Mapping[str, int]]:
        while (cut := self._barrier.cut(may_postpone=may_postpone)) is None:
            self._barrier.hold(True)
            await self._wait_briefly()
        if isinstance(cut.data, bytes):
            return cut.data, cut.counts
        data = await Threads(1).run(self._loop, cut.data)
        self._check_going()
        if data is not None:
            return data, cut.counts
        self._barrier.hold(False)
        self._progress = -1
        return await self._cut(may_postpone=False)  # so that no run of resets can put it off

    async def _suspend(self) -> None:
        barrier = self._barrier
        barrier.pause_sources()
        while barrier.is_wanted() or not barrier.is_quiet():
            await (self._save() if barrier.is_wanted() else self._wait_briefly())
        await self._save()
        while not barrier.is_quiet():
            await self._wait_briefly()

    async def _wait_briefly(self) -> None:
        self._endpoint.kick()
        with self._loop.scope() as scope:
            scope.set_timeout(_POLL_SECONDS)
            await self._endpoint.changed.wait()
        self._check_going()
        if self._grace is not None:
            self._check_progress(self._grace)

    def _check_progress(self, grace: float) -> None:
        progress, now = sum(counts[0] for _, counts in self._endpoint.counts()), self._loop.now()
        if progress != self._progress:
            self._progress, self._progress_at = progress, now
        elif now - self._progress_at > grace:
            raise DataflowError(
                f"the stream was left, and its nodes made no progress for {grace:g} s; "
                "give them a timeout=, or raise grace="
            )

    def _is_over(self) -> bool:
        return self._is_stopped or self._endpoint.failure is not None

    def _check_going(self) -> None:
        if self._is_over():
            raise _Stopped


class StaticCheckpointer:
    """A static stream's. It runs the scheduler for the stream, and writes between sweeps."""

    def __init__(self, core: StreamCore, scheduler: StaticScheduler, file: CheckpointFile) -> None:
        assert core.barrier is not None
        self._core, self._scheduler, self._file = core, scheduler, file
        self._barrier: Barrier = core.barrier
        self._due_at = perf_counter() + file.interval(0)

    def work(self, is_done: Callable[[], bool] = lambda: False) -> None:
        """Until nothing can fire, or `is_done`."""
        while True:
            is_cut_short = self._run(lambda: self._is_due() or is_done())
            if not (self._barrier.is_wanted() or (is_cut_short and not is_done())):
                return
            self.save()

    def save(self) -> None:
        barrier, start = self._barrier, perf_counter()
        try:
            try:
                while self._core.failure is None and (cut := barrier.cut()) is None:
                    barrier.hold(True)
                    self._run(lambda: True)
            finally:
                barrier.hold(False)
            if self._core.failure is None and cut is not None:
                held_seconds = perf_counter() - start
                assert isinstance(cut.data, bytes)
                self._file.write(cut.data)
                barrier.confirm(cut.counts)
                self._due_at = perf_counter() + self._file.interval(held_seconds)
        except (DataflowError, OSError) as error:
            barrier.halt(_failure(self._file, error))

    def save_now(self) -> None:
        self.save()
        self.work(self._barrier.is_quiet)
        if self._core.failure is not None:
            self._core.raise_failure()

    def suspend(self) -> None:
        self._barrier.pause_sources()
        self.work(self._barrier.is_quiet)
        self.save()
        self.work(self._barrier.is_quiet)

    def release(self) -> None:
        self._file.close()

    def _is_due(self) -> bool:
        is_time = perf_counter() > self._due_at and self._core.failure is None
        return is_time or self._barrier.is_wanted()

    def _run(self, until: Callable[[], bool]) -> bool:
        return self._scheduler.run(self._core.network, until=until)


def _failure(file: CheckpointFile, error: Exception) -> CheckpointError:
    reason = f"{error.strerror or error}; mend that" if isinstance(error, OSError) else error
    failure = CheckpointError(
        f"cannot complete a checkpoint at {file.path}: {reason}. Opened again, the stream goes on "
        "from the last one"
    )
    failure.__cause__ = error
    LOG.error("%s", failure)
    return failure
