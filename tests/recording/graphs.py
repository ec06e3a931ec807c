"""Graphs for the recording tests, which other processes import too."""

import contextlib
import dataclasses
import random

import numpy as np
import trio

import dataflow as df
from dataflow import flow, signal
from tests.test_memorize_in_meta_operator import accumulate


@dataclasses.dataclass(frozen=True)
class Note:
    level: float
    tags: frozenset


@df.operator(shape=(), dtype="float32", timeout=3, retries=1, fallback=lambda error, x: -x)
async def unreliable(x, *, context):
    await trio.sleep(context.random() * 4)
    if context.random() < 0.2:
        raise ConnectionError
    return x * context.random()


@df.operator(shape=(), dtype="float32", concurrency=3)
async def echoes(x, *, context):
    for _ in range(context.randrange(3)):
        await trio.sleep(context.random())
        yield x + context.random()


@df.operator(shape=(), dtype="float32")
async def clock(*, context):
    while True:
        await trio.sleep(context.random() * 3)
        yield trio.current_time()


@df.operator(state=("count",))
class Notes:
    count = 0

    def __call__(self, x):
        for _ in range(2):
            self.count += 1
            yield Note(float(x) + self.count, frozenset({"a", "b", str(self.count)}))


def timing_graph():
    """Merge by arrival, dropping, a latest value, timeouts, retries and a parameter."""
    graph = df.Graph("timing")
    x = signal.frame(graph.input("audio", (None,)), 3, 2).sum() * graph.parameter("gain", 1.0)
    merged = flow.merge(x, unreliable(flow.drop_oldest(x, 2)), echoes(x, name="echoes"))
    total = accumulate(merged + flow.latest(clock(), at=merged, default=0.0), name="total")
    graph.output("total", total)
    graph.output("notes", Notes()(flow.pop(flow.window(total, 2)), name="notes"))
    return graph


def is_faithful(report, recipe):
    """A few random graphs get no token, and a recording of nothing is no match."""
    is_empty = not (any(recipe.feeds().values()) or any(report.outputs.values()))
    return "nothing to compare" in str(report) if is_empty else report.matches


def meddle_at_random(rng, recipe, paths, stream):
    """Now and then, a control event on a stream of a random graph, whose nodes have these paths."""
    with contextlib.suppress(df.GraphError):  # many nodes cannot be interrupted alone
        match rng.randrange(8):
            case 0:
                stream.set(**{n: v * rng.random() for n, v in recipe.parameters().items()})
            case 1:
                stream.reset(rng.choice([None, rng.choice(paths)]))
            case 2:
                stream.interrupt(rng.choice(paths))


async def converse(supervisor, seed, chunks=12, **options):
    """One live run, with random delays and control events. It returns what was read."""
    rng, got = random.Random(seed), []

    async def send():
        for _ in range(chunks):
            await stream.send({"audio": np.arange(rng.randrange(9)) + rng.random()})
            await trio.sleep(rng.random() * rng.choice([0, 0, 2]))
        await stream.end()

    async def meddle():
        for _ in range(5):
            await trio.sleep(rng.random() * 3)
            rng.choice(
                [
                    lambda: stream.set(gain=rng.random()),
                    lambda: stream.set(gain=rng.random()),
                    lambda: stream.reset(rng.choice([None, "total", "notes"])),
                    lambda: stream.interrupt(rng.choice(["notes", "window_tokens"])),
                ]
            )()

    async with supervisor.open_stream(context=rng, **options) as stream:
        with trio.move_on_after(rng.choice([8, 1000, 1000])):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(send)
                nursery.start_soon(meddle)
                async for pair in stream:
                    got.append(pair)
                    await trio.sleep(rng.random() * 0.1)
    return got
