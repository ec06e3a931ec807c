"""A stream under the static scheduler: synchronous, with no event loop."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Mapping
from time import perf_counter
from types import TracebackType
from typing import Any, Self, TypeVar

from dataflow.actors.calling import Calling
from dataflow.actors.static import StaticScheduler
from dataflow.compiler.plan import Plan
from dataflow.errors import InputError
from dataflow.streams import usage_errors
from dataflow.streams.checkpoint_file import CheckpointFile
from dataflow.streams.checkpoints import StaticCheckpointer
from dataflow.streams.controls import Controls
from dataflow.streams.core import StreamCore
from dataflow.streams.endpoint import Options, Outputs
from dataflow.streams.feeding import Deliver, Feeder

T = TypeVar("T")


class StaticStream(Controls):
    """One stream, from `Program.open_static_stream`. Use it in a `with` block."""

    _endpoint: StreamCore
    _is_released = True

    def __init__(
        self,
        plan: Plan,
        options: Options,
        scheduler: StaticScheduler | None = None,
        checkpoint: CheckpointFile | None = None,
    ) -> None:
        self._scheduler = scheduler or StaticScheduler(plan.graph.loop)
        self._endpoint = StreamCore(plan, self._scheduler, lambda: None, options, perf_counter)
        self._checkpoints = None
        if checkpoint is not None:
            self._checkpoints = StaticCheckpointer(self._endpoint, self._scheduler, checkpoint)
        self._lock = threading.RLock()
        self._is_working = self._is_released = False
        try:
            self._endpoint.start()
        except BaseException:
            self._close(cleanly=False)
            raise
        self._endpoint.network.set_collecting(True)

    def step(self, feeds: Mapping[str, Any]) -> Outputs:
        """Send one token to each input named, and return all the output that follows."""
        return self._alone("step", self._step, feeds)

    def finish(self) -> Outputs:
        """End the inputs, and return what is flushed."""
        return self._alone("finish", self._finish)

    def snapshot(self) -> bytes:
        """The stream's state, for `restore=`."""
        return self._alone("take a snapshot", self._snapshot)

    def checkpoint(self) -> None:
        """Write a checkpoint now. Once this returns, all that was accepted is on disk."""
        if self._checkpoints is None:
            raise usage_errors.no_checkpoint()
        self._alone("write a checkpoint", self._checkpoints.save_now)

    def _alone(self, action: str, work: Callable[..., T], *arguments: Any) -> T:
        """Refuse a second caller. Ctrl-C may strike anywhere, so nothing goes on after it."""
        if not self._lock.acquire(blocking=False):
            raise usage_errors.in_use(action)
        try:
            if self._is_working:
                raise usage_errors.in_use(action)
            self._endpoint.check_open(action)
            try:
                self._is_working = True
                return work(*arguments)
            except BaseException as raised:
                if not isinstance(raised, Exception):
                    self._close(cleanly=False)
                raise
            finally:
                self._is_working = False
        finally:
            self._lock.release()

    def _control(self, action: str, apply: Callable[[Any], None], argument: Any) -> None:
        """A node that runs in the working thread may call this too."""
        if not self._lock.acquire(blocking=False):
            raise usage_errors.in_use(action)
        try:
            apply(argument)
        finally:
            self._lock.release()

    def _step(self, feeds: Mapping[str, Any]) -> Outputs:
        core = self._endpoint
        offer = core.check(feeds)
        while core.network.failure is None and not core.send_nowait(offer):
            self._work()
            core.withdraw(offer)
        self._work()
        return core.collect()

    def _finish(self) -> Outputs:
        self._endpoint.end()
        self._work()
        return self._endpoint.collect()

    def _snapshot(self) -> bytes:
        self._endpoint.check_snapshot()
        self._work()
        return self._endpoint.snapshot()

    def _deliver_to_sinks(self) -> None:
        if self._checkpoints is not None:
            self._checkpoints.suspend()
            return
        self._endpoint.begin_drain()
        if self._endpoint.drain is not None:
            self._work()
            if self._endpoint.network.is_over:
                self._endpoint.warn_of_leftovers()

    def _work(self, can_feed: Callable[[], bool] | None = None) -> None:
        if self._checkpoints is None:
            self._scheduler.run(self._endpoint.network, can_feed)
        else:
            self._checkpoints.work()

    def _close(self, *, cleanly: bool) -> None:
        self._is_released = True
        try:
            self._endpoint.close()
        finally:
            try:
                self._scheduler.close(self._endpoint.network)
            finally:
                if self._checkpoints is not None:
                    self._checkpoints.release()
                self._endpoint.release()
        self._endpoint.leave(cleanly=cleanly)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if self._is_released:
            return
        is_clean = False
        with self._lock:
            try:
                if kind is None:
                    self._alone("leave", self._deliver_to_sinks)
                    is_clean = True
            finally:
                self._close(cleanly=is_clean)

    def __del__(self) -> None:
        """It may be any thread that collects the stream, so this waits for none."""
        if self._is_released:
            return
        network = self._endpoint.network
        holds_more = network.observers or any(
            isinstance(a.behavior, Calling) for a in network.actors
        )
        self._endpoint.close()
        self._scheduler.host.stop(wait=False)
        self._endpoint.release()
        if holds_more:
            message = f"a stream of graph {self._endpoint.plan.graph.name!r} was never closed"
            warnings.warn(f"{message}; open it in a `with` block", ResourceWarning, stacklevel=2)


def run_whole(
    stream: StaticStream, feeds: Mapping[str, Any] | None, deliver: Deliver | None = None
) -> Outputs:
    feeder = Feeder(stream._endpoint, feeds, deliver)
    if feeder.awaited:
        raise InputError(
            f"input {next(iter(feeder.awaited))!r}: run_static takes plain iterables, got an async "
            "one; use `await program.run(...)`"
        )
    while stream._endpoint.network.open_inlets:
        feeder.feed()
        stream._work(lambda: feeder.can_feed)
    return feeder.conclude(stream.finish)
