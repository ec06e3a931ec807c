"""The owner of a service's streams: it admits them, counts them and shuts them down."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, Unpack

import attrs

from dataflow.actors import statistics
from dataflow.actors.loop import Loop, Signal
from dataflow.actors.supervisor import Dispatcher
from dataflow.actors.threads import Threads
from dataflow.compiler.plan import Plan
from dataflow.errors import OverloadError, UsageError
from dataflow.streams.core import Options, check_parameters, derive
from dataflow.streams.live import Stream
from dataflow.streams.options import StreamOptions


@attrs.frozen
class Limits:
    max_streams: int | None
    grace: float
    threads: int

    def __attrs_post_init__(self) -> None:
        counts = {
            "threads": self.threads,
            "max_streams": self.max_streams or self.max_streams is None,
        }
        for name, count in counts.items():
            if not isinstance(count, int) or count < 1:
                raise UsageError(
                    f"{name}= must be a whole number from 1 up, got {getattr(self, name)!r}"
                )
        if not isinstance(self.grace, int | float) or not self.grace >= 0:
            raise UsageError(f"grace= must be a number of seconds, got {self.grace!r}")


class Supervisor:
    """Runs any number of one program's streams. It comes from `open_supervisor`."""

    def __init__(
        self,
        plan: Plan,
        dispatcher: Dispatcher,
        limits: Limits,
        interpret: Callable[[StreamOptions], Options],
    ) -> None:
        self._plan, self._dispatcher, self._limits = plan, dispatcher, limits
        self._interpret = interpret
        self._streams: dict[Stream, None] = {}
        self._stream_closed = Signal(dispatcher.loop)
        self._defaults: Mapping[str, Any] = {}
        self._totals = {spec.name: statistics.NodeStatistics() for spec in plan.wiring.actors}
        self._opened = self._failed = self._refused = 0
        self._draining = self._closed = False

    @contextlib.asynccontextmanager
    async def open_stream(self, **options: Unpack[StreamOptions]) -> AsyncIterator[Stream]:
        """A stream with state of its own. Leaving the block drops whatever it has not finished."""
        self._admit()
        chosen = attrs.evolve(self._interpret(options), defaults=self._defaults)
        stream = Stream(self._plan, self._dispatcher, chosen)
        self._streams[stream] = None
        grace = None
        try:
            stream._start()
            self._opened += 1
            yield stream
            grace = self._limits.grace
        finally:
            try:
                await stream._close(grace)
            finally:
                self._forget(stream)

    def set(self, /, **parameters: Any) -> None:
        """Change parameters for every stream, open or yet to open, that has not set its own."""
        checked = check_parameters(self._plan, parameters)
        derive(self._plan, {**self._plan.defaults, **self._defaults, **checked})
        self._defaults = {**self._defaults, **checked}
        for stream in list(self._streams):
            core = stream._core
            inherited = {name: token for name, token in checked.items() if name not in core.chosen}
            if inherited and not core.closed:
                core.set(inherited, own=False)
        self._dispatcher.kick()

    def statistics(self) -> statistics.SupervisorStatistics:
        """The streams' counts, and each node's summed over all streams."""
        live, nodes = self._streams, dict(self._totals)
        for stream in live:
            _add_counts(nodes, stream)
        failed = self._failed + sum(s._network.failure is not None for s in self._streams)
        return statistics.SupervisorStatistics(
            nodes, len(live), self._opened, failed, self._refused
        )

    def _admit(self) -> None:
        if self._closed:
            raise UsageError(
                "cannot open a stream: the supervisor is closed; "
                "open streams inside its `async with` block"
            )
        most = self._limits.max_streams
        if self._draining or (most is not None and len(self._streams) >= most):
            self._refused += 1
            raise OverloadError(
                "cannot open a stream: the supervisor is shutting down; try another"
                if self._draining
                else f"cannot open a stream: {most} are open; try later, or raise max_streams="
            )

    def _forget(self, stream: Stream) -> None:
        del self._streams[stream]
        self._failed += stream._network.failure is not None
        _add_counts(self._totals, stream)
        self._stream_closed.notify()

    async def _drain(self) -> None:
        self._draining = True
        with self._dispatcher.loop.scope() as scope:
            scope.set_timeout(self._limits.grace)
            while self._streams:
                await self._stream_closed.wait()

    def _halt(self) -> None:
        self._closed = True
        for stream in self._streams:
            stream._core.close()


def _add_counts(totals: dict[str, statistics.NodeStatistics], stream: Stream) -> None:
    for name, counts in stream.statistics().nodes.items():
        totals[name] = totals[name] + counts if name in totals else counts


@contextlib.asynccontextmanager
async def supervise(
    plan: Plan, loop: Loop, limits: Limits, interpret: Callable[[StreamOptions], Options]
) -> AsyncIterator[Supervisor]:
    dispatcher = Dispatcher(loop, plan.graph.loop, limits.threads)
    supervisor = Supervisor(plan, dispatcher, limits, interpret)
    async with loop.open_tasks() as spawn:
        if dispatcher.has_threads:
            stopping = loop.event()
            spawn(functools.partial(_stop_threads, dispatcher, stopping.wait), self_ending=True)
        dispatcher.bind(spawn)
        spawn(dispatcher.serve)
        try:
            yield supervisor
            await supervisor._drain()
        finally:
            supervisor._halt()
            if dispatcher.has_threads:
                stopping.set()


async def _stop_threads(dispatcher: Dispatcher, wait: Callable[[], Any]) -> None:
    await wait()
    await Threads(1).run(dispatcher.loop, dispatcher.stop)
