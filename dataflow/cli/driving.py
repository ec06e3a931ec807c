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
from dataflow.streams import feeding, static
from dataflow.streams.endpoint import Outputs

Deliver: TypeAlias = Callable[[str, Outputs], None]
"""Takes a stream's name, and its newest tokens."""


@attrs.define
class Driver:
    program: df.Program
    scheduler: str
    settings: Mapping[str, Any]
    """The keywords that each stream is opened with."""
    deliver: Deliver
    leftovers: int = 0
    """The tokens of input that its streams ended without using."""

    def run_whole(self, feeds: Mapping[str, Iterator[Any]]) -> None:
        """One stream, which draws tokens as it has room, so that many run as one batch."""
        deliver = functools.partial(self.deliver, "")
        if self.scheduler == "static":
            with self.program.open_static_stream(**self.settings) as stream:
                deliver(static.run_whole(stream, feeds, deliver))
                self._count_leftovers(stream)
        else:
            trio.run(self._run_whole_live, feeds, deliver)

    def run_steps(self, steps: Iterable[Step]) -> None:
        """Each token's output is delivered before the next token is drawn.

        Streams end in any order, so each has an exit stack of its own.
        """
        if self.scheduler == "static":
            self._run_steps_static(steps)
        else:
            trio.run(self._run_steps_live, steps)

    def _run_steps_static(self, steps: Iterable[Step]) -> None:
        streams: dict[str, tuple[df.StaticStream, contextlib.ExitStack]] = {}
        with contextlib.ExitStack() as stacks:
            for name, tokens in steps:
                if name not in streams:
                    stack = stacks.enter_context(contextlib.ExitStack())
                    opening = self.program.open_static_stream(**self.settings)
                    streams[name] = stack.enter_context(opening), stack
                stream, stack = streams[name]
                self.deliver(name, stream.finish() if tokens is None else stream.step(tokens))
                if tokens is None:
                    del streams[name]
                    self._count_leftovers(stream)
                    stack.close()

    async def _run_whole_live(
        self, feeds: Mapping[str, Iterator[Any]], deliver: Callable[[Outputs], None]
    ) -> None:
        async with (
            df.open_supervisor(self.program) as supervisor,
            supervisor.open_stream(**self.settings) as stream,
        ):
            deliver(await feeding.run_whole(stream, feeds, deliver))
            self._count_leftovers(stream)

    async def _run_steps_live(self, steps: Iterable[Step]) -> None:
        streams: dict[str, tuple[df.Stream, contextlib.AsyncExitStack]] = {}
        async with (
            df.open_supervisor(self.program) as supervisor,
            contextlib.AsyncExitStack() as stacks,
        ):
            for name, tokens in steps:
                if name not in streams:
                    stack = await stacks.enter_async_context(contextlib.AsyncExitStack())
                    opening = supervisor.open_stream(**self.settings)
                    streams[name] = await stack.enter_async_context(opening), stack
                stream, stack = streams[name]
                outputs = await (stream.finish() if tokens is None else stream.step(tokens))
                self.deliver(name, outputs)
                if tokens is None:
                    del streams[name]
                    self._count_leftovers(stream)
                    await stack.aclose()

    def _count_leftovers(self, stream: df.Stream | df.StaticStream) -> None:
        self.leftovers += sum(stream.leftovers.values())
