"""A stream under the static scheduler: synchronous, with no event loop."""

from __future__ import annotations

from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

from dataflow.actors.static import StaticScheduler
from dataflow.compiler.plan import Plan
from dataflow.errors import InputError
from dataflow.streams.core import Outputs, StreamCore
from dataflow.streams.feeding import Feeder


class StaticStream:
    """One stream, from `Program.open_static_stream`. Use it in a `with` block."""

    def __init__(self, plan: Plan, parameters: Mapping[str, Any] | None) -> None:
        self._scheduler = StaticScheduler()
        self._core = StreamCore(
            plan, plan.static_wiring, parameters, self._scheduler.enqueue, lambda: None
        )
        self._core.network.set_collecting(True)

    @property
    def accepted(self) -> dict[str, int]:
        """How many tokens each input has taken."""
        return self._core.accepted

    @property
    def leftovers(self) -> dict[str, int]:
        """How many tokens that derive from input were discarded, by channel."""
        return self._core.network.leftovers()

    def step(self, feeds: Mapping[str, Any]) -> Outputs:
        """Send one token to each input named, and return all the output that follows."""
        core = self._core
        core.check_open("step")
        offer = core.check(feeds)
        while core.network.failure is None and not core.try_accept(offer):
            self._scheduler.run()
            core.withdraw(offer)
        self._scheduler.run()
        return core.collect()

    def finish(self) -> Outputs:
        """End the inputs, and return what is flushed."""
        self._core.check_open("finish")
        self._core.end()
        self._scheduler.run()
        return self._core.collect()

    def _run(self, feeds: Mapping[str, Any] | None) -> Outputs:
        feeder = Feeder(self._core, feeds)
        for name in feeder.awaited:
            raise InputError(
                f"input {name!r}: run_static takes plain iterables, got an async one; "
                "use `await program.run(...)`"
            )
        while self._core.network.open_inlets:
            feeder.feed()
            self._scheduler.run()
        return self.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self._core.close()
