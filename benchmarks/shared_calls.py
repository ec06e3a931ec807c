"""Calls that streams share: `batch=` beside a hand-written batcher, and `df.Limit`."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import random
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

import dataflow as df
from benchmarks.measure import Side, Stopwatch, race, report
from dataflow import aio

_STREAMS, _STEPS = 200, 25
_SIZE, _WAIT, _CALL = 32, 0.005, 0.002

Call = Callable[[list[int]], Awaitable[list[int]]]


def _program(*nodes: Callable[[Any], Any]) -> df.Program:
    graph = df.Graph()
    value = graph.input("x", dtype=object)
    for node in nodes:
        value = node(value)
    graph.output("y", value)
    return df.compile(graph)


async def _awaits(tokens: list[int]) -> list[int]:
    await asyncio.sleep(_CALL)
    return [token + 1 for token in tokens]


async def _computes(tokens: list[int]) -> list[int]:
    end = time.perf_counter() + _CALL
    while time.perf_counter() < end:
        pass
    return [token + 1 for token in tokens]


class _ByHand:
    """Futures and a timer. It has no isolation of errors or cancellations, and copies nothing."""

    def __init__(self, call: Call, *, overlaps: bool) -> None:
        self._call, self._loop = call, asyncio.get_running_loop()
        self._turn = contextlib.nullcontext() if overlaps else asyncio.Lock()
        self._waiting: list[tuple[int, asyncio.Future[int]]] = []
        self._tasks: set[asyncio.Task[None]] = set()

    def submit(self, token: int) -> asyncio.Future[int]:
        self._waiting.append((token, future := self._loop.create_future()))
        if len(self._waiting) == 1:
            self._timer = self._loop.call_later(_WAIT, self._flush)
        elif len(self._waiting) == _SIZE:
            self._flush()
        return future

    def _flush(self) -> None:
        self._timer.cancel()
        batch, self._waiting = self._waiting, []
        self._tasks.add(task := asyncio.create_task(self._run(batch)))
        task.add_done_callback(self._tasks.discard)

    async def _run(self, batch: list[tuple[int, asyncio.Future[int]]]) -> None:
        async with self._turn:
            results = await self._call([token for token, _ in batch])
        for (_, future), result in zip(batch, results, strict=True):
            future.set_result(result)


async def _by_hand(call: Call, overlaps: bool, stopwatch: Stopwatch) -> list[list[int]]:
    async def client(first: int) -> list[int]:
        return [await batcher.submit(first + step) for step in range(_STEPS)]

    batcher = _ByHand(call, overlaps=overlaps)
    with stopwatch:
        return await asyncio.gather(*map(client, range(_STREAMS)))


async def _by_node(program: df.Program, stopwatch: Stopwatch) -> list[list[int]]:
    async def client(first: int) -> list[int]:
        step = streams[first].step
        return [(await step({"x": first + number}))["y"][0] for number in range(_STEPS)]

    async with aio.open_supervisor(program) as supervisor, contextlib.AsyncExitStack() as stack:
        streams = [
            await stack.enter_async_context(supervisor.open_stream()) for _ in range(_STREAMS)
        ]
        with stopwatch:
            return await asyncio.gather(*map(client, range(_STREAMS)))


def _side(main: Callable[..., Any], *arguments: Any) -> Side:
    return lambda stopwatch: asyncio.run(main(*arguments, stopwatch))


def batches() -> None:
    for title, call, overlaps in (
        ("awaits 2 ms, one call at a time", _awaits, False),
        ("awaits 2 ms, calls overlap", _awaits, True),
        ("computes for 2 ms", _computes, True),
    ):
        limit = None if overlaps else df.Limit(concurrency=1)
        program = _program(df.operator(call, batch=_SIZE, batch_wait=_WAIT, limit=limit))
        peers = {"by hand": _side(_by_hand, call, overlaps)}
        report(f"batch= that {title}", race(_side(_by_node, program), peers, 7), _STREAMS * _STEPS)


def limit() -> None:
    rate, starts = 100, list[float]()

    @df.operator(limit=df.Limit(per_second=rate), concurrency=4)
    async def call(token: int) -> int:
        starts.append(time.monotonic())
        await asyncio.sleep(0.02)
        return token

    async def main() -> None:
        async def client() -> None:
            async with supervisor.open_stream() as stream:
                for token in range(20):
                    await stream.send({"x": token})
                await stream.finish()

        async with aio.open_supervisor(_program(call)) as supervisor:
            await asyncio.gather(*(client() for _ in range(50)))

    asyncio.run(main())
    times = np.array(starts)
    most = max(np.searchsorted(times, times + 1, "right") - np.arange(len(times)))
    # From each call to its like in the last second, so that the first burst is no credit.
    ratio = (len(times) - rate) / np.mean(times[-rate:] - times[:rate]) / rate
    print(f"50 streams under {rate} a second: {ratio:.3f}x of it, and at most {most} in any second")


def churn() -> None:
    """100,000 requests through a limit, retries and a batch. A tenth are cancelled on their way."""
    rng, api = random.Random(0), df.Limit(concurrency=20, per_second=10**6)
    cancelled = begun = 0

    @df.operator(limit=api, timeout=5, retries=3, retry_if=ConnectionError, backoff=0.001)
    async def fetch(request: dict[str, int]) -> dict[str, int]:
        await asyncio.sleep(0)
        return request

    @df.operator(batch=_SIZE, batch_wait=0.001, limit=api)
    async def embed(requests: list[dict[str, int]]) -> list[dict[str, int]]:
        await asyncio.sleep(0)
        return requests

    async def main() -> None:
        async def request(number: int) -> None:
            async with supervisor.open_stream() as stream:
                assert await stream.step({"x": {"id": number}}) == {"y": [{"id": number}]}

        async def client(count: int) -> None:
            nonlocal cancelled, begun
            for number in range(count):
                task = asyncio.create_task(request(number))
                if cancelled * 10 < (begun := begun + 1):  # some end before they are cancelled
                    for _ in range(rng.randrange(1, 16)):
                        await asyncio.sleep(0)
                    task.cancel()
                await asyncio.wait([task])
                cancelled += task.cancelled() or bool(task.result())

        async def held_after(requests: int) -> int:
            await asyncio.gather(*(client(requests // 100) for _ in range(100)))
            await asyncio.sleep(0.01)
            gc.collect()
            return sys.getallocatedblocks()

        async with aio.open_supervisor(_program(fetch, embed)) as supervisor:
            tasks = len(asyncio.all_tasks())
            early, late = await held_after(10_000), await held_after(90_000)
            left = len(asyncio.all_tasks()) - tasks, api.in_flight + api.waiting
        print(
            f"from 10,000 requests to 100,000, of which {cancelled} were cancelled, memory grows "
            f"by {late - early} blocks of {early}; {left[0]} tasks and {left[1]} places are left"
        )

    asyncio.run(main())
