"""The owner of streams that run on a cluster's workers."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import AsyncIterator
from typing import Any, Unpack

import attrs
import trio

from dataflow.actors.asyncio_loop import AsyncioLoop
from dataflow.actors.loop import Loop, TrioLoop
from dataflow.actors.statistics import SupervisorStatistics
from dataflow.actors.supervisor import Dispatcher
from dataflow.actors.threads import Threads
from dataflow.cluster.archive import Archive
from dataflow.cluster.connection import LOCAL, SILENCE_SECONDS, connected
from dataflow.cluster.fleet import Fleet
from dataflow.cluster.link import WorkerInfo
from dataflow.cluster.messages import Opening
from dataflow.cluster.parameters import Parameters
from dataflow.cluster.shipping import dumps, pack_all, pack_program
from dataflow.cluster.stream import Stream
from dataflow.cluster.tether import Tether
from dataflow.compiler.plan import Plan
from dataflow.errors import GraphError, UsageError
from dataflow.program import Program, interpret_options
from dataflow.streams import snapshot
from dataflow.streams.core import Options, StreamCore, check_parameters, derive
from dataflow.streams.misuse import check_count
from dataflow.streams.options import StreamOptions
from dataflow.streams.roster import Roster
from dataflow.streams.supervisor import Limits


class Supervisor:
    """Runs one program's streams on Ray workers. It comes from `cluster.open_supervisor`."""

    def __init__(self, model: StreamCore, loop: Loop, fleet: Fleet, limits: Limits) -> None:
        self._model, self._loop, self._fleet, self._limits = model, loop, fleet, limits
        self._numbers = itertools.count()
        self._defaults: dict[str, Any] = {}
        nodes = (actor.name for actor in model.network.actors)
        self._roster = Roster(loop, nodes, Stream._has_failed, limits.max_streams, limits.grace)
        self._closed = False

    @property
    def workers(self) -> list[WorkerInfo]:
        """Those that are running now."""
        return [link.info for link in self._fleet.links.values() if link.is_ready]

    @contextlib.asynccontextmanager
    async def open_stream(self, **options: Unpack[StreamOptions]) -> AsyncIterator[Stream]:
        """A stream on the worker that has fewest. Each worker gets a copy of its `context`."""
        self._check_open("open a stream")
        self._roster.admit()
        stream = self._new_stream(options)
        try:
            async with self._roster.holding(stream):
                self._fleet.place(stream._tether)
                await stream._start()
                self._roster.opened += 1
                yield stream
        finally:
            if stream._tether.needs_opening:
                self._fleet.withdraw(stream._tether)

    def set(self, /, **parameters: Any) -> None:
        """Change parameters for every stream, open or yet to open, that has not set its own."""
        plan = self._model.plan
        checked = check_parameters(plan, parameters)
        derive(plan, {**plan.defaults, **self._defaults, **checked})
        pack_all("parameter", checked)
        changes = [  # all are prepared first, so that a refusal changes no stream
            stream._parameters.prepare_defaults(checked)
            for stream in self._roster.streams
            if not stream._closed
        ]
        self._defaults |= checked
        for change in changes:
            change()

    def statistics(self) -> SupervisorStatistics:
        """The streams' counts, and each node's summed over all streams, as last reported."""
        return self._roster.statistics()

    async def add_worker(self) -> WorkerInfo:
        """Start one more worker, and wait until it can take streams."""
        self._check_open("add a worker")
        (link,) = await self._fleet.add(1)
        return link.info

    async def drain(self, worker: int) -> None:
        """Move the streams of the worker with this number to the others, and then stop it.

        A firing that takes more than `grace` seconds to end is cancelled, and runs again.
        """
        self._check_open("drain a worker")
        links = {link.number: link for link in self._fleet.usable}
        if not isinstance(worker, int) or worker not in links:
            raise UsageError(f"cannot drain worker {worker!r}: the numbers are {list(links)}")
        if len(links) == 1:
            raise UsageError(f"cannot drain worker {worker}: it is the last; add_worker() first")
        await self._fleet.drain(links[worker], self._limits.grace)

    def _new_stream(self, options: StreamOptions) -> Stream:
        if options.get("tapes"):
            raise UsageError(
                "tapes= needs a stream that stays in one process; use df.open_supervisor"
            )
        given = attrs.evolve(interpret_options(options), defaults=self._defaults)
        plan, context = self._model.plan, _packed_context(given.context)
        unstarted = _unstarted(plan, self._loop, given)  # it settles the parameters, or refuses
        restore = None if given.restore is None else bytes(given.restore)
        opening = Opening(
            context, pack_all("parameter", self._defaults | unstarted.chosen), restore
        )
        tether = Tether(next(self._numbers), self._loop, opening, plan.inputs, plan.graph.outputs)
        stream = Stream(self._model, self._loop, tether, Parameters(unstarted, tether), restore)
        record, trace = options.get("record"), options.get("trace")
        if record is not None or trace is not None:
            tether.archive = Archive(record, trace, self._loop.now, tether.warn)
        return stream

    def _check_open(self, action: str) -> None:
        if self._closed:
            raise UsageError(
                f"cannot {action}: the supervisor is closed; do so inside its `async with` block"
            )

    async def _halt(self) -> None:
        self._closed = True
        try:
            for stream in self._roster.streams:
                stream._halt()
            for stream in list(self._roster.streams):
                await stream._close(None)
        finally:
            self._fleet.stop()


@contextlib.asynccontextmanager
async def open_supervisor(
    program: Program,
    address: str = LOCAL,
    *,
    workers: int | None = None,
    max_streams: int | None = None,
    grace: float = 5.0,
    worker_timeout: float | None = SILENCE_SECONDS,
) -> AsyncIterator[Supervisor]:
    """Start workers that each compile the program's graph, under trio or asyncio.

    `address` is `"local"` for a new Ray on loopback, `"HOST:PORT"` for the head of a cluster, or
    `"auto"` for the one that Ray finds. By default there is a worker for each free CPU. One that
    does not answer for `worker_timeout` seconds is killed and replaced.
    """
    if not isinstance(program, Program):
        raise UsageError(
            f"open_supervisor takes a program, got {type(program).__name__}; pass df.compile(graph)"
        )
    if workers is not None:
        check_count("workers", workers)
    if worker_timeout is not None and not (
        isinstance(worker_timeout, int | float) and worker_timeout > 0
    ):
        raise UsageError(f"worker_timeout= must be a positive number, got {worker_timeout!r}")
    limits = Limits(max_streams, grace, 1)
    loop: Loop = TrioLoop() if trio.lowlevel.in_trio_task() else AsyncioLoop()
    model = model_stream(program, loop)
    packed = await Threads(1).run(loop, functools.partial(pack_program, program._plan))
    async with connected(loop, address) as connection, loop.open_tasks() as spawn:
        fleet = Fleet(connection, packed, loop, spawn, worker_timeout)
        count = workers or connection.free_processors()
        async with supervise(model, fleet, loop, limits, count) as supervisor:
            yield supervisor


def model_stream(program: Program, loop: Loop) -> StreamCore:
    """A stream that never starts, to check the graph and then tokens against."""
    model = _unstarted(program._plan, loop, Options())
    try:
        snapshot.check_declared(model.network)
    except GraphError as error:
        raise GraphError(f"streams on a cluster resume from snapshots; {error}") from None
    return model


@contextlib.asynccontextmanager
async def supervise(
    model: StreamCore, fleet: Fleet, loop: Loop, limits: Limits, workers: int
) -> AsyncIterator[Supervisor]:
    supervisor = Supervisor(model, loop, fleet, limits)
    try:
        await fleet.add(workers)
        yield supervisor
        await supervisor._roster.drain()
    finally:
        await supervisor._halt()


def _unstarted(plan: Plan, loop: Loop, options: Options) -> StreamCore:
    return StreamCore(plan, Dispatcher(loop), lambda: None, options)


def _packed_context(context: Any) -> bytes:
    try:
        return dumps(context)
    except Exception as error:
        raise UsageError(
            f"context= cannot be sent to a worker: {error}; pass plain data such as an address, "
            "and connect in a class node's `open`"
        ) from None
