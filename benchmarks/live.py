"""Many live streams, a task each: their cost, their latency, and how many a core holds."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np
import trio

import dataflow as df
from benchmarks import models, peers, steps
from benchmarks.measure import Side, Stopwatch, race, report, settle
from benchmarks.models import HOP, RATE, SIZE, Model
from dataflow import aio
from dataflow.graph.types import Array

_STREAMS, _STEPS = 256, 12
_PERIOD = HOP / RATE
_HOPELESS = 8 * _PERIOD
"""Streams that are this late are falling behind for good."""

Step: TypeAlias = Callable[[Any], Awaitable[Any]]
Opener: TypeAlias = Callable[[int], contextlib.AbstractAsyncContextManager[list[Step]]]
"""Opens so many streams. Each takes {"x": token} and gives {"y": [token]}."""


@attrs.frozen
class EventLoop:
    run: Callable[[Callable[[], Any]], Any]
    gather: Callable[[Sequence[Callable[[], Any]]], Awaitable[Any]]
    checkpoint: Callable[[], Awaitable[None]]
    open_supervisor: Callable[..., Any]


async def _trio_gather(works: Sequence[Callable[[], Any]]) -> None:
    async with trio.open_nursery() as nursery:
        for work in works:
            nursery.start_soon(work)


TRIO = EventLoop(trio.run, _trio_gather, trio.lowlevel.checkpoint, df.open_supervisor)
ASYNCIO = EventLoop(
    lambda main: asyncio.run(main()),
    lambda works: asyncio.gather(*(work() for work in works)),
    functools.partial(asyncio.sleep, 0),
    aio.open_supervisor,
)


def our_streams(loop: EventLoop, program: df.Program, **options: int) -> Opener:
    @contextlib.asynccontextmanager
    async def opener(count: int) -> AsyncIterator[list[Step]]:
        async with (
            loop.open_supervisor(program, **options) as supervisor,
            contextlib.AsyncExitStack() as stack,
        ):
            streams = [supervisor.open_stream() for _ in range(count)]
            yield [(await stack.enter_async_context(stream)).step for stream in streams]

    return opener


def peer_streams(wait: Callable[[], Awaitable[None]] | None, start: Callable[[], Any]) -> Opener:
    """A task must `wait` once for each step, as on a socket, or the others would never run."""

    def stream() -> Step:
        call = start()

        async def step(feeds: Any) -> Any:
            if wait is not None:
                await wait()
            return {"y": [call(feeds["x"])]}

        return step

    return lambda count: contextlib.nullcontext([stream() for _ in range(count)])


def tasks(loop: EventLoop, opener: Opener, inputs: Sequence[Sequence[Any]]) -> Side:
    """A task for each stream, which steps through its inputs as fast as it can."""

    async def serve(step: Step, tokens: Sequence[Any], results: list[Any]) -> None:
        for token in tokens:
            results += (await step({"x": token}))["y"]

    async def main(stopwatch: Stopwatch) -> list[list[Any]]:
        results: list[list[Any]] = [[] for _ in inputs]
        async with opener(len(inputs)) as streams:
            works = zip(streams, inputs, results, strict=True)
            with stopwatch:
                await loop.gather([functools.partial(serve, *work) for work in works])
        return results

    return lambda stopwatch: loop.run(functools.partial(main, stopwatch))


def _inputs(model: Model) -> list[list[Array]]:
    tokens = model.tokens(_STREAMS + _STEPS)
    return [tokens[first : first + _STEPS] for first in range(_STREAMS)]


def _against_tasks(loop: EventLoop, title: str) -> None:
    model = models.silero()
    ours, inputs = our_streams(loop, model.program), _inputs(model)
    sides = {
        name: tasks(loop, peer_streams(loop.checkpoint, functools.partial(peer, model)), inputs)
        for name, peer in peers.ONNXRUNTIME.items()
    }
    report(title, race(tasks(loop, ours, inputs), sides, 7, 1e-3), _STREAMS * _STEPS)


def under_trio() -> None:
    _against_tasks(TRIO, "256 live Silero streams")


def under_asyncio() -> None:
    _against_tasks(ASYNCIO, "256 live Silero streams through aio")


def against_one_batch() -> None:
    model = models.silero()
    inputs, wide = _inputs(model), attrs.evolve(model, shape=(_STREAMS, SIZE))
    batches = list(np.concatenate(inputs, axis=1))

    def by_hand(peer: peers.Peer, stopwatch: Stopwatch) -> Array:
        return np.swapaxes(steps.loop(peer, wide, batches, stopwatch), 0, 1)

    sides = {name: functools.partial(by_hand, peer) for name, peer in peers.ONNXRUNTIME.items()}
    found = race(tasks(TRIO, our_streams(TRIO, model.program), inputs), sides, 11, 1e-3)
    report("the same, against one call batched by hand", found, _STREAMS * _STEPS)


def two_threads() -> None:
    model = models.public()["gtcrn"]
    two, one = (
        tasks(TRIO, our_streams(TRIO, model.program, threads=threads), _inputs(model))
        for threads in (2, 1)
    )
    found = race(two, {"ourselves, one thread": one}, 25, tolerance=0)
    report("256 live GTCRN streams on two threads", found, _STREAMS * _STEPS)


def latency() -> None:
    model = models.silero()
    sides = {
        "ours": our_streams(TRIO, model.program),
        "onnxruntime, bound": peer_streams(None, functools.partial(peers.bound, model)),
    }
    settle()
    for name, opener in sides.items():
        delays = {count: trio.run(_late_by, opener, count, 2) for count in (64, _STREAMS)}
        told = (
            f"{1e3 * late:.1f} ms with {count}" if late < math.inf else f"ever more with {count}"
            for count, late in delays.items()
        )
        print(
            f"real-time Silero, {name}: 99th-percentile latency {' and '.join(told)} streams; "
            f"a core holds {_most_streams(opener)}",
            flush=True,
        )


async def _late_by(opener: Opener, count: int, seconds: float) -> float:
    """From when a frame is due to its result. The streams' frames are evenly out of step."""
    tokens, delays = models.silero().tokens(round(seconds / _PERIOD)), []

    async def serve(step: Step, due: float) -> None:
        for token in tokens:
            await trio.sleep_until(due)
            await step({"x": token})
            delays.append(trio.current_time() - due)
            due += _PERIOD
            if delays[-1] > _HOPELESS:
                nursery.cancel_scope.cancel()

    async with opener(count) as streams, trio.open_nursery() as nursery:
        start = trio.current_time() + 0.1
        for number, step in enumerate(streams):
            nursery.start_soon(serve, step, start + _PERIOD * number / count)
    return math.inf if nursery.cancel_scope.cancel_called else float(np.percentile(delays, 99))


def _most_streams(opener: Opener) -> int:
    """The most for which 99 in 100 results come before the stream's next frame, to within 5%."""
    held, failed = 32, 4096
    while failed > 1.05 * held:
        count = round((held * failed) ** 0.5)
        if trio.run(_late_by, opener, count, 1) < _PERIOD:
            held = count
        else:
            failed = count
    return held


class _Holds(trio.abc.Instrument):
    """The processor time of each turn of any task that is not the benchmark's own main one."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        self._start = time.thread_time()

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        if task.name != "main":
            self.seconds.append(time.thread_time() - self._start)


def longest_hold() -> None:
    for model in models.silero(), models.public()["gtcrn"]:
        holds = _Holds()

        def run(main: Callable[[], Any], holds: _Holds = holds) -> Any:
            async def named() -> Any:
                trio.lowlevel.current_task().name = "main"
                return await main()

            return trio.run(named, instruments=[holds])

        loop = attrs.evolve(TRIO, run=run)
        side = tasks(loop, our_streams(TRIO, model.program), _inputs(model))
        settle()
        side(Stopwatch())
        longest = 1e3 * max(holds.seconds)
        print(f"256 streams of {model.name} hold the event loop for at most {longest:.1f} ms")
