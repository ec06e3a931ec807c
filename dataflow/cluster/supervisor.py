"""The owner of streams that run on a cluster's workers."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Unpack

import trio

from dataflow.actors.asyncio_loop import AsyncioLoop
from dataflow.actors.dispatcher import Dispatcher
from dataflow.actors.loop import Loop, TrioLoop
from dataflow.actors.threads import Threads
from dataflow.cluster.connection import LOCAL, SILENCE_SECONDS, connected
from dataflow.cluster.fleet import Fleet
from dataflow.cluster.link import WorkerInfo
from dataflow.cluster.remote import RemoteEndpoint, Stream
from dataflow.cluster.shipping import pack_all, pack_program
from dataflow.compiler.plan import Plan
from dataflow.errors import GraphError, UsageError
from dataflow.program import Program, interpret_options, plan_of
from dataflow.streams import snapshot, supervisor
from dataflow.streams.endpoint import Options
from dataflow.streams.local import LocalEndpoint
from dataflow.streams.options import StreamOptions
from dataflow.streams.supervisor import Roster, StreamBlock, StreamLimits
from dataflow.streams.usage_errors import check_count


class Supervisor(supervisor.Supervisor):
    """Runs one program's streams on Ray workers. It comes from `cluster.open_supervisor`."""

    def __init__(self, roster: Roster[Stream], fleet: Fleet) -> None:
        super().__init__(roster)
        self._fleet = fleet

    @property
    def workers(self) -> list[WorkerInfo]:
        """Those that are running now."""
        return [link.info for link in self._fleet.links.values() if link.is_ready]

    def open_stream(self, **options: Unpack[StreamOptions]) -> AbstractAsyncContextManager[Stream]:
        """A stream on the worker that has fewest. Each worker gets a copy of its `context`."""
        return StreamBlock(self._roster, options)

    def set(self, /, **parameters: Any) -> None:
        """Change parameters for every stream, open or yet to open, that has not set its own."""
        pack_all("parameter", parameters)
        super().set(**parameters)

    async def add_worker(self) -> WorkerInfo:
        """Start one more worker, and wait until it can take streams."""
        self._roster.check_open("add a worker")
        (link,) = await self._fleet.add(1)
        return link.info

    async def drain(self, worker: int) -> None:
        """Move the streams of the worker with this number to the others, and then stop it.

        A firing that takes more than `grace` seconds to end is cancelled, and runs again.
        """
        self._roster.check_open("drain a worker")
        links = {link.number: link for link in self._fleet.usable}
        if not isinstance(worker, int) or worker not in links:
            raise UsageError(f"cannot drain worker {worker!r}: the numbers are {list(links)}")
        if len(links) == 1:
            raise UsageError(f"cannot drain worker {worker}: it is the last; add_worker() first")
        await self._fleet.drain(links[worker], self._roster.limits.grace)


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
    limits, plan = StreamLimits(max_streams, grace), plan_of(program)
    loop: Loop = TrioLoop() if trio.lowlevel.in_trio_task() else AsyncioLoop()
    model = model_stream(plan, loop)
    packed = await Threads(1).run(loop, functools.partial(pack_program, plan))
    async with connected(loop, address) as connection, loop.open_tasks() as spawn:
        fleet = Fleet(connection, packed, loop, spawn, worker_timeout)
        count = workers or connection.free_processors()
        async with supervise(model, fleet, loop, limits, count) as opened:
            yield opened


def model_stream(plan: Plan, loop: Loop) -> LocalEndpoint:
    """A stream that never starts, to check the graph against."""
    model = LocalEndpoint(plan, Dispatcher(loop), Options())
    try:
        snapshot.check_declared(model.network)
    except GraphError as error:
        raise GraphError(f"streams on a cluster resume from snapshots; {error}") from None
    return model


@contextlib.asynccontextmanager
async def supervise(
    model: LocalEndpoint, fleet: Fleet, loop: Loop, limits: StreamLimits, workers: int
) -> AsyncIterator[Supervisor]:
    numbers = itertools.count()

    def new_stream(options: StreamOptions, defaults: Mapping[str, Any]) -> Stream:
        if options.get("tapes"):
            raise UsageError(
                "tapes= needs a stream that stays in one process; use df.open_supervisor"
            )
        given = interpret_options(options, defaults)
        endpoint = RemoteEndpoint(model.plan, model.network, loop, fleet, next(numbers), given)
        endpoint.keep_in(options.get("record"), options.get("trace"))
        return Stream(endpoint)

    roster = Roster(model.plan, loop, fleet.spawn, limits, new_stream)
    try:
        await fleet.add(workers)
        yield Supervisor(roster, fleet)
        await roster.shut_down()
    finally:
        try:
            roster.halt()
            for endpoint in list(roster.endpoints):
                await endpoint.shut(None)
        finally:
            fleet.stop()
