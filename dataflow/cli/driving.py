"""Run a job's streams under either scheduler, and hand on their output as it appears."""

from __future__ import annotations

import contextlib
import functools
import sys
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
        """Each token's output is delivered before the next token is drawn.

        Streams end in any order, so no one `with` block can hold them.
        """
        if self.scheduler != "static":
            trio.run(self._run_steps_live, steps)
            return
        streams: dict[str, tuple[df.StaticStream, contextlib.ExitStack]] = {}
        try:
            for name, tokens in steps:
                if name not in streams:
                    stack, opened = (
                        contextlib.ExitStack(),
                        self.program.open_static_stream(**self.settings),
                    )
                    streams[name] = stack.enter_context(opened), stack
                stream, stack = streams[name]
                self.deliver(name, stream.finish() if tokens is None else stream.step(tokens))
                if tokens is None:
                    del streams[name]
                    stack.close()
        except BaseException:
            for _, stack in streams.values():
                stack.__exit__(*sys.exc_info())
            raise

    async def _run_whole_live(
        self, feeds: Mapping[str, Iterator[Any]], deliver: Callable[[Outputs], None]
    ) -> None:
        async with (
            df.open_supervisor(self.program) as supervisor,
            supervisor.open_stream(**self.settings) as stream,
        ):
            deliver(await stream._run(feeds, deliver))

    async def _run_steps_live(self, steps: Iterable[Step]) -> None:
        streams: dict[str, tuple[df.Stream, contextlib.AsyncExitStack]] = {}
        async with df.open_supervisor(self.program) as supervisor:
            try:
                for name, tokens in steps:
                    if name not in streams:
                        stack, opened = (
                            contextlib.AsyncExitStack(),
                            supervisor.open_stream(**self.settings),
                        )
                        streams[name] = await stack.enter_async_context(opened), stack
                    stream, stack = streams[name]
                    self.deliver(
                        name, await (stream.finish() if tokens is None else stream.step(tokens))
                    )
                    if tokens is None:
                        del streams[name]
                        await stack.aclose()
            except BaseException:
                for _, stack in streams.values():
                    await stack.__aexit__(*sys.exc_info())
                raise
