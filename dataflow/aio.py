"""The same supervisor and streams, under asyncio. Async nodes run on the caller's loop."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Unpack

from dataflow.actors.asyncio_loop import AsyncioLoop
from dataflow.errors import UsageError
from dataflow.program import Program, supervise_on, workers_for
from dataflow.streams.endpoint import Outputs
from dataflow.streams.feeding import run_whole
from dataflow.streams.options import StreamOptions
from dataflow.streams.supervisor import StreamLimits, Supervisor

__all__ = ["open_supervisor", "run"]


def open_supervisor(
    program: Program, *, max_streams: int | None = None, grace: float = 5.0, threads: int = 1
) -> AbstractAsyncContextManager[Supervisor]:
    """As `df.open_supervisor`. Any task on this loop may open streams on it."""
    try:
        loop = AsyncioLoop()
    except RuntimeError:
        raise UsageError(
            "this is the asyncio API, and no asyncio loop is running; under trio, use "
            "df.open_supervisor(program) or await program.run(feeds)"
        ) from None
    return supervise_on(loop, program, StreamLimits(max_streams, grace), workers_for(threads))


async def run(
    program: Program, feeds: Mapping[str, Any] | None = None, **options: Unpack[StreamOptions]
) -> Outputs:
    """As `Program.run`."""
    async with open_supervisor(program) as supervisor, supervisor.open_stream(**options) as stream:
        return await run_whole(stream, feeds)
