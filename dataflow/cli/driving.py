"""Run a job's streams under either scheduler, and hand on their output as it appears."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import attrs
import trio

import dataflow as df
from dataflow.cli.splitting import Step
from dataflow.streams.core import Outputs

Deliver: TypeAlias = Callable[[str, Outputs], None]
"""Takes a stream's name, and its newest tokens."""


@attrs.frozen
class Driver:
    program: df.Program
    scheduler: str
    settings: Mapping[str, Any]
    """The keywords that each stream is opened with."""
    deliver: Deliver

    def run_whole(self, feeds: Mapping[str, Iterator[Any]]) -> None:
        """One stream, which draws tokens as it has room, so that many run as one batch."""
        deliver = functools.partial(self.deliver, "")
        if self.scheduler == "static":
            with self.program.open_static_stream(**self.settings) as stream:
                deliver(stream._run(feeds, deliver))
        else:
            trio.run(self._run_whole_live, feeds, deliver)

    def run_steps(self, steps: Iterable[Step]) -> None:
        """Any number of streams. Each token's output is delivered before the next is drawn."""
        if self.scheduler != "static":
            trio.run(self._run_steps_live, steps)
            return
        streams: dict[str, df.StaticStream] = {}
        with contextlib.ExitStack() as stack:
            for name, tokens in steps:
                if name not in streams:
                    opened = self.program.open_static_stream(**self.settings)
                    streams[name] = stack.enter_context(opened)
                stream = streams[name]
                self.deliver(name, stream.finish() if tokens is None else stream.step(tokens))

    async def _run_whole_live(
        self, feeds: Mapping[str, Iterator[Any]], deliver: Callable[[Outputs], None]
    ) -> None:
        async with (
            df.open_supervisor(self.program) as supervisor,
            supervisor.open_stream(**self.settings) as stream,
        ):
            deliver(await stream._run(feeds, deliver))

    async def _run_steps_live(self, steps: Iterable[Step]) -> None:
        streams: dict[str, df.Stream] = {}
        async with (
            df.open_supervisor(self.program) as supervisor,
            contextlib.AsyncExitStack() as stack,
        ):
            for name, tokens in steps:
                if name not in streams:
                    opened = supervisor.open_stream(**self.settings)
                    streams[name] = await stack.enter_async_context(opened)
                stream = streams[name]
                self.deliver(
                    name, await (stream.finish() if tokens is None else stream.step(tokens))
                )
