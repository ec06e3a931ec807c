"""One test body for both event loops, in virtual time."""

import asyncio
import contextlib
import types

import trio
import trio.testing

import dataflow as df
from dataflow import aio
from dataflow.actors.asyncio_loop import AsyncioLoop
from dataflow.actors.loop import TrioLoop
from dataflow.testing.virtual import VirtualAsyncioLoop

FOREVER = 1e6


class On:
    """`on(main)` runs `main()`. Within it, `on` stands for the loop and its supervisor's API."""

    def __init__(self, name):
        self.name = name
        self.open_supervisor = (df if name == "trio" else aio).open_supervisor

    def __getattr__(self, name):
        return getattr(self._loop, name)

    def __call__(self, main, *, virtual=True):
        if self.name == "trio":
            clock = trio.testing.MockClock(autojump_threshold=0) if virtual else None
            return trio.run(self._guard, TrioLoop, main, clock=clock)
        with asyncio.Runner(loop_factory=VirtualAsyncioLoop if virtual else None) as runner:
            return runner.run(self._guard(AsyncioLoop, main))

    async def _guard(self, new_loop, main):
        self._loop = new_loop()
        with self.within(FOREVER):
            return await main()
        raise AssertionError("it hangs")

    @contextlib.contextmanager
    def within(self, seconds):
        with self.scope() as scope:
            scope.set_timeout(seconds)
            yield scope

    @contextlib.asynccontextmanager
    async def stream(self, program, **options):
        async with self.open_supervisor(program) as supervisor:
            async with supervisor.open_stream(**options) as stream:
                yield stream

    def run(self, program, feeds=None, **options):
        if self.name == "trio":
            return program.run(feeds, **options)
        return aio.run(program, feeds, **options)

    async def gather(self, *functions):
        if self.name == "asyncio":
            async with asyncio.TaskGroup() as group:
                for function in functions:
                    group.create_task(function())
        else:
            async with trio.open_nursery() as nursery:
                for function in functions:
                    nursery.start_soon(function)

    def tasks(self):
        if self.name == "asyncio":
            return len(asyncio.all_tasks())
        return trio.lowlevel.current_statistics().tasks_living

    async def cancelled_at(self, checkpoint, coroutine):
        """Await it, and cancel it as it suspends for the nth time. Says whether it returned."""
        with self.scope() as scope:
            return True, await _counting(coroutine, checkpoint, scope.cancel)
        return False, None


@types.coroutine
def _counting(coroutine, checkpoint, cancel):
    resume, value = coroutine.send, None
    for count in range(10**9):
        if count == checkpoint:
            cancel()
        try:
            request = resume(value)
        except StopIteration as stop:
            return stop.value
        try:
            resume, value = coroutine.send, (yield request)
        except BaseException as error:
            resume, value = coroutine.throw, error
