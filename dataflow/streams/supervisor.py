"""The owner of a service's streams: it admits them, counts them and shuts them down."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, Unpack

import attrs
from trio.lowlevel import enable_ki_protection

from dataflow.actors import statistics
from dataflow.actors.loop import Event, Loop
from dataflow.actors.supervisor import Dispatcher
from dataflow.actors.threads import Threads
from dataflow.compiler.plan import Plan
from dataflow.errors import UndeliveredError, UsageError
from dataflow.streams.core import Options, check_parameters, derive
from dataflow.streams.live import Stream, core_of
from dataflow.streams.misuse import check_count, other_thread
from dataflow.streams.options import StreamOptions
from dataflow.streams.roster import Roster


@attrs.frozen
class Limits:
    max_streams: int | None
    grace: float
    threads: int

    def __attrs_post_init__(self) -> None:
        check_count("threads", self.threads)
        if self.max_streams is not None:
            check_count("max_streams", self.max_streams)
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
        self._plan, self._dispatcher = plan, dispatcher
        self._interpret, self._grace = interpret, limits.grace
        self._defaults: Mapping[str, Any] = {}
        nodes = (spec.name for spec in plan.wiring.actors)
        self._roster = Roster(dispatcher.loop, nodes, _has_failed, limits.max_streams, limits.grace)
        self._closed = False

    @contextlib.asynccontextmanager
    @enable_ki_protection
    async def open_stream(self, **options: Unpack[StreamOptions]) -> AsyncIterator[Stream]:
        """A stream with state of its own. Leaving the block cleanly waits for its sinks."""
        self._check_thread("open a stream")
        self._admit()
        chosen = attrs.evolve(self._interpret(options), defaults=self._defaults)
        stream = Stream(self._plan, self._dispatcher, chosen)
        async with self._roster.holding(stream):
            stream._start()
            self._roster.opened += 1
            yield stream

    @enable_ki_protection
    def set(self, /, **parameters: Any) -> None:
        """Change parameters for every stream, open or yet to open, that has not set its own."""
        self._check_thread("set a parameter")
        checked = check_parameters(self._plan, parameters)
        derive(self._plan, {**self._plan.defaults, **self._defaults, **checked})
        changes = []  # all are prepared first, so that a refusal changes no stream
        for core in map(core_of, self._roster.streams):
            inherited = {name: token for name, token in checked.items() if name not in core.chosen}
            if inherited and not core.closed:
                changes.append(core.prepare_change(inherited))
        self._defaults = {**self._defaults, **checked}
        for change in changes:
            change()
        self._dispatcher.kick()

    def statistics(self) -> statistics.SupervisorStatistics:
        """The streams' counts, and each node's summed over all streams."""
        return self._roster.statistics()

    def _check_thread(self, action: str) -> None:
        if threading.get_ident() != self._dispatcher.thread:
            raise other_thread(action)

    def _admit(self) -> None:
        if self._closed:
            raise UsageError(
                "cannot open a stream: the supervisor is closed; "
                "open streams inside its `async with` block"
            )
        self._roster.admit()

    def _halt(self) -> None:
        self._closed = True
        for stream in self._roster.streams:
            core_of(stream).abandon()

    async def _shut_down(self) -> None:
        """Give the streams their grace, and then deliver what those that are left have accepted."""
        await self._roster.drain()
        cores = [core_of(stream) for stream in self._roster.streams]
        for core in cores:
            core.depart(self._grace)
        for core in cores:
            await core.until_delivered()
        failures = [core.network.failure for core in cores]
        if lost := [failure for failure in failures if isinstance(failure, UndeliveredError)]:
            count = sum(failure.count for failure in lost)
            message = f"{len(lost)} stream(s) lost {count} token(s) in all. The first: {lost[0]}"
            raise UndeliveredError(message, count)


def _has_failed(stream: Stream) -> bool:
    return core_of(stream).network.failure is not None


@contextlib.asynccontextmanager
@enable_ki_protection
async def supervise(
    plan: Plan, loop: Loop, limits: Limits, interpret: Callable[[StreamOptions], Options]
) -> AsyncIterator[Supervisor]:
    dispatcher = Dispatcher(loop, plan.graph.loop, limits.threads)
    supervisor = Supervisor(plan, dispatcher, limits, interpret)
    async with loop.open_tasks() as spawn:
        stopping = loop.event()
        if dispatcher.has_threads:
            spawn(functools.partial(_stop_threads, dispatcher, stopping), self_ending=True)
        dispatcher.bind(spawn)
        spawn(dispatcher.serve)
        try:
            yield supervisor
            await supervisor._shut_down()
        finally:
            supervisor._halt()
            stopping.set()


async def _stop_threads(dispatcher: Dispatcher, stopping: Event) -> None:
    await stopping.wait()
    try:
        await Threads(1).run(dispatcher.loop, dispatcher.stop)
    except RuntimeError:  # no thread was to be had
        dispatcher.stop()
