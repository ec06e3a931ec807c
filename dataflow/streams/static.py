"""A stream under the static scheduler: synchronous, with no event loop."""

from __future__ import annotations

from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

from dataflow.actors.static import StaticScheduler
from dataflow.compiler.plan import Plan
from dataflow.errors import InputError
from dataflow.streams.base import BaseStream
from dataflow.streams.core import Options, Outputs, StreamCore
from dataflow.streams.feeding import Deliver, Feeder


class StaticStream(BaseStream):
    """One stream, from `Program.open_static_stream`. Use it in a `with` block."""

    def __init__(
        self, plan: Plan, options: Options, scheduler: StaticScheduler | None = None
    ) -> None:
        self._scheduler = scheduler or StaticScheduler(plan.graph.loop)
        self._core = StreamCore(plan, self._scheduler, lambda: None, options)
        try:
            self._core.start()
        except BaseException:
            self._close(cleanly=False)
            raise
        self._core.network.set_collecting(True)

    def step(self, feeds: Mapping[str, Any]) -> Outputs:
        """Send one token to each input named, and return all the output that follows."""
        core = self._core
        core.check_open("step")
        offer = core.check(feeds)
        while core.network.failure is None and not core.try_accept(offer):
            self._work()
            core.withdraw(offer)
        self._work()
        return core.collect()

    def finish(self) -> Outputs:
        """End the inputs, and return what is flushed."""
        self._core.check_open("finish")
        self._core.end()
        self._work()
        return self._core.collect()

    def snapshot(self) -> bytes:
        """The stream's state, for `restore=`."""
        self._core.check_snapshot()
        self._work()
        return self._core.snapshot()

    def _work(self) -> None:
        self._scheduler.run(self._core.network)

    def _run(self, feeds: Mapping[str, Any] | None, deliver: Deliver | None = None) -> Outputs:
        feeder = Feeder(self._core, feeds, deliver)
        if feeder.awaited:
            name = next(iter(feeder.awaited))
            raise InputError(
                f"input {name!r}: run_static takes plain iterables, got an async one; "
                "use `await program.run(...)`"
            )
        while self._core.network.open_inlets:
            feeder.feed()
            self._work()
        return feeder.conclude(self.finish)

    def _close(self, *, cleanly: bool) -> None:
        try:
            self._core.close()
            self._scheduler.close(self._core.network)
        finally:
            self._core.release()
        self._core.leave(cleanly=cleanly)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if not self._core.closed:
            self._close(cleanly=kind is None)
