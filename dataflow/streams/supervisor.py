"""The owner of a service's streams: it admits them, counts them and shuts them down."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from threading import get_ident
from typing import Any, Generic, TypeAlias, TypeVar, Unpack

import attrs
from trio.lowlevel import enable_ki_protection

from dataflow.actors.dispatcher import Dispatcher
from dataflow.actors.hosts import Host
from dataflow.actors.loop import Event, Loop, Signal, Spawn
from dataflow.actors.statistics import NodeStatistics, SupervisorStatistics, add_counts
from dataflow.actors.threads import Threads
from dataflow.actors.workers import Workers
from dataflow.compiler.plan import Plan
from dataflow.errors import OverloadError, UndeliveredError, UsageError
from dataflow.graph.ports import check_parameters
from dataflow.streams import checkpoint_file
from dataflow.streams.checkpoints import Checkpointer
from dataflow.streams.endpoint import Options, derive
from dataflow.streams.live import Stream, endpoint_of
from dataflow.streams.local import LocalEndpoint
from dataflow.streams.options import StreamOptions
from dataflow.streams.usage_errors import check_count, other_thread
from dataflow.streams.waiting import LiveEndpoint

S = TypeVar("S", bound=Stream)
Interpret: TypeAlias = Callable[[StreamOptions, Mapping[str, Any]], Options]
"""From a stream's keywords, and the supervisor's values for its parameters."""


@attrs.frozen
class StreamLimits:
    max_streams: int | None
    grace: float

    def __attrs_post_init__(self) -> None:
        if self.max_streams is not None:
            check_count("max_streams", self.max_streams)
        if not isinstance(self.grace, int | float) or not self.grace >= 0:
            raise UsageError(f"grace= must be a number of seconds, got {self.grace!r}")


class Roster(Generic[S]):
    """What a supervisor keeps of its streams, wherever they run."""

    def __init__(
        self,
        plan: Plan,
        loop: Loop,
        spawn: Spawn,
        limits: StreamLimits,
        new_stream: Callable[[StreamOptions, Mapping[str, Any]], S],
    ) -> None:
        self._plan, self.limits, self._new_stream = plan, limits, new_stream
        self._loop, self._spawn, self._thread = loop, spawn, get_ident()
        self.endpoints: dict[LiveEndpoint, None] = {}
        self._defaults: Mapping[str, Any] = {}
        self._stream_closed = Signal(loop)
        self._totals: dict[str, Any] = {a.name: (0, 0.0, 0, 0, 0, 0) for a in plan.wiring.actors}
        self._opened = self._failed = self._refused = 0
        self._is_draining = self._is_closed = False

    def check_open(self, action: str) -> None:
        if get_ident() != self._thread:
            raise other_thread(action)
        if self._is_closed:
            raise UsageError(
                f"cannot {action}: the supervisor is closed; do so inside its `async with` block"
            )

    async def open_with_checkpoint(self, options: StreamOptions) -> S:
        self.check_open("open a stream")
        with checkpoint_file.opened(self._plan, options) as (file, resuming):
            stream = await self.open(resuming)
        if file is not None:
            endpoint = endpoint_of(stream)
            endpoint.checkpoints = checkpointer = Checkpointer(endpoint, endpoint.barrier, file)
            self._spawn(checkpointer.run, self_ending=True)
        return stream

    async def open(self, options: StreamOptions) -> S:
        self._admit()
        stream = self._new_stream(options, self._defaults)
        endpoint = endpoint_of(stream)
        self.endpoints[endpoint] = None
        try:
            if not endpoint.open_nowait():
                await endpoint.until(endpoint.is_open)
                endpoint.check_started()
        except BaseException:
            await self.close(endpoint, cleanly=False, was_open=False)
            raise
        self._opened += 1
        return stream

    async def close(self, endpoint: LiveEndpoint, *, cleanly: bool, was_open: bool = True) -> None:
        try:
            await endpoint.shut(self.limits.grace if cleanly else None)
        finally:
            del self.endpoints[endpoint]
            self._failed += was_open and endpoint.failure is not None
            add_counts(self._totals, endpoint.counts())
            self._stream_closed.notify()

    def set(self, parameters: Mapping[str, Any]) -> None:
        if get_ident() != self._thread:
            raise other_thread("set a parameter")
        checked = check_parameters(self._plan.graph, parameters)
        derive(self._plan, {**self._plan.defaults, **self._defaults, **checked})
        changes = {}  # all are prepared first, so that a refusal changes no stream
        for endpoint in self.endpoints:
            inherited = {n: token for n, token in checked.items() if n not in endpoint.chosen}
            if inherited and not endpoint.closed:
                changes[endpoint] = endpoint.prepare_change(inherited)
        self._defaults = {**self._defaults, **checked}
        for endpoint, change in changes.items():
            change()
            endpoint.kick()

    def statistics(self) -> SupervisorStatistics:
        totals = dict(self._totals)
        for endpoint in self.endpoints:
            add_counts(totals, endpoint.counts())
        nodes = {name: NodeStatistics(*counts) for name, counts in totals.items()}
        failed = self._failed + sum(endpoint.failure is not None for endpoint in self.endpoints)
        return SupervisorStatistics(nodes, len(self.endpoints), self._opened, failed, self._refused)

    async def shut_down(self) -> None:
        """Give the streams their grace, and then deliver what those that are left have accepted."""
        self._is_draining = True
        if not self.endpoints:
            return
        with self._loop.scope() as scope:
            scope.set_timeout(self.limits.grace)
            while self.endpoints:
                await self._stream_closed.wait()
        endpoints = list(self.endpoints)
        for endpoint in endpoints:
            endpoint.depart(self.limits.grace)
        for endpoint in endpoints:
            await endpoint.until_delivered()
        failures = [endpoint.failure for endpoint in endpoints]
        if lost := [failure for failure in failures if isinstance(failure, UndeliveredError)]:
            count = sum(failure.count for failure in lost)
            message = f"{len(lost)} stream(s) lost {count} token(s) in all. The first: {lost[0]}"
            raise UndeliveredError(message, count)

    def halt(self) -> None:
        self._is_closed = True
        for endpoint in self.endpoints:
            endpoint.abandon()

    def _admit(self) -> None:
        self.check_open("open a stream")
        most = self.limits.max_streams
        if self._is_draining or (most is not None and len(self.endpoints) >= most):
            self._refused += 1
            raise OverloadError(
                "cannot open a stream: the supervisor is shutting down; try another"
                if self._is_draining
                else f"cannot open a stream: {most} are open; try later, or raise max_streams="
            )


class StreamBlock(AbstractAsyncContextManager[S]):
    def __init__(self, roster: Roster[S], options: StreamOptions) -> None:
        self._roster, self._options = roster, options

    @enable_ki_protection
    async def __aenter__(self) -> S:
        roster, options = self._roster, self._options
        keeps_one = "checkpoint" in options or "checkpoint_every" in options
        self._stream = await (roster.open_with_checkpoint if keeps_one else roster.open)(options)
        return self._stream

    @enable_ki_protection
    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        await self._roster.close(endpoint_of(self._stream), cleanly=kind is None)


class Supervisor:
    """Runs any number of one program's streams. It comes from `open_supervisor`."""

    def __init__(self, roster: Roster[Any]) -> None:
        self._roster = roster

    def open_stream(self, **options: Unpack[StreamOptions]) -> AbstractAsyncContextManager[Stream]:
        """A stream with state of its own. Leaving the block cleanly waits for its sinks."""
        return StreamBlock(self._roster, options)

    @enable_ki_protection
    def set(self, /, **parameters: Any) -> None:
        """Change parameters for every stream, open or yet to open, that has not set its own."""
        self._roster.set(parameters)

    def statistics(self) -> SupervisorStatistics:
        """The streams' counts, and each node's summed over all streams."""
        return self._roster.statistics()


@contextlib.asynccontextmanager
@enable_ki_protection
async def supervise(
    plan: Plan, loop: Loop, limits: StreamLimits, workers: Workers, interpret: Interpret
) -> AsyncIterator[Supervisor]:
    dispatcher = Dispatcher(loop, plan.graph.loop, workers)

    def new_stream(options: StreamOptions, defaults: Mapping[str, Any]) -> Stream:
        given = interpret(options, defaults)
        given.fronts = not (given.watchers or given.checkpointed) and given.restore is None
        return Stream(LocalEndpoint(plan, dispatcher, given))

    async with loop.open_tasks() as spawn:
        roster = Roster(plan, loop, spawn, limits, new_stream)
        stopping = loop.event()
        if not dispatcher.host.shares_thread:
            spawn(functools.partial(_stop_host, dispatcher.host, loop, stopping), self_ending=True)
        dispatcher.start(spawn)
        try:
            yield Supervisor(roster)
            await roster.shut_down()
        finally:
            roster.halt()
            stopping.set()


async def _stop_host(host: Host, loop: Loop, stopping: Event) -> None:
    await stopping.wait()
    try:
        await Threads(1).run(loop, host.stop)
    except RuntimeError:  # no thread was to be had
        host.stop()
