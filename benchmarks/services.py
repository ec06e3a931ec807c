"""What a long-running service asks of the supervisor: python -m benchmarks.services"""

from __future__ import annotations

import contextlib
import functools
import gc
import tempfile
import time
import tracemalloc
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import trio

import dataflow as df
from benchmarks import peers
from benchmarks.measure import Stopwatch, compare, on_cores, race
from benchmarks.models import HOP, RATE, clip_program, silero, speech

CHAIN = 20


def _increment(token: int) -> int:
    return token + 1


def _stamp(message: dict[str, Any]) -> dict[str, Any]:
    message["id"] += 1
    return message


@functools.cache
def chain(work: Callable[[Any], Any] = _increment) -> df.Program:
    graph = df.Graph()
    value = graph.input("x", dtype=object)
    for _ in range(CHAIN):
        value = df.operator(work)(value)
    graph.output("y", value)
    return df.compile(graph)


async def trio_chain(
    tokens: Sequence[Any], work: Callable[[Any], Any], *, one_at_a_time: bool
) -> None:
    async def relay(inward: Any, outward: Any) -> None:
        async with outward:
            async for token in inward:
                await outward.send(work(token))

    async def feed() -> None:
        for token in tokens:
            await ends[0][0].send(token)

    ends = [trio.open_memory_channel[Any](64) for _ in range(CHAIN + 1)]
    async with trio.open_nursery() as nursery:
        for link in range(CHAIN):
            nursery.start_soon(relay, ends[link][1], ends[link + 1][0])
        if not one_at_a_time:
            nursery.start_soon(feed)
        for token in tokens:
            if one_at_a_time:
                await ends[0][0].send(token)
            await ends[-1][1].receive()
        await ends[0][0].aclose()


async def steps(
    program: df.Program, tokens: Any, watch: Any = None, idle: int = 0, **options: Any
) -> list[Any]:
    async with df.open_supervisor(program) as supervisor, contextlib.AsyncExitStack() as stack:
        for _ in range(idle):
            await stack.enter_async_context(supervisor.open_stream())
        with watch or Stopwatch():
            async with supervisor.open_stream(**options) as stream:
                return [(await stream.step({"x": token}))["y"] for token in tokens]


def hops() -> None:
    count = 2000
    for title, last in ("small dicts", "hello"), ("small dicts that hold a list", ["a", "b"]):
        messages = [{"id": number, "user": "ada", "text": last} for number in range(count)]
        passed = compare(
            functools.partial(trio.run, chain(_stamp).run, {"x": messages}),
            functools.partial(
                trio.run, functools.partial(trio_chain, messages, _stamp, one_at_a_time=False)
            ),
            rounds=7,
        )
        print(passed.line(f"a hop, of {title}", count * CHAIN))
    flowing = compare(
        lambda: trio.run(chain().run, {"x": range(count)}),
        lambda: trio.run(
            functools.partial(trio_chain, range(count), _increment, one_at_a_time=False)
        ),
        rounds=7,
    )
    print(flowing.line("a hop, with tokens flowing", count * CHAIN))
    lone = compare(
        lambda: trio.run(steps, chain(), range(300)),
        lambda: trio.run(functools.partial(trio_chain, range(300), _increment, one_at_a_time=True)),
        rounds=7,
    )
    print(lone.line("a hop, of one token at a time", 300 * CHAIN))


async def open_and_close(program: df.Program, count: int) -> None:
    async with df.open_supervisor(program) as supervisor:
        for _ in range(count):
            async with supervisor.open_stream():
                pass


def openings() -> None:
    program, tokens = silero().program, silero().tokens(1000)
    cost = compare(
        lambda: trio.run(open_and_close, program, 1000), lambda: trio.run(steps, program, tokens), 7
    )
    print(f"opening and closing a Silero stream: {1 / cost.ratio:.1f} of its steps")

    def among(idle: int) -> Callable[[Stopwatch], Any]:
        return lambda watch: trio.run(steps, program, tokens, watch, idle)

    (crowd,) = race(among(10_000), {"10 idle": among(10)}, rounds=5).values()
    print(crowd.line("a step among 10,000 idle streams, against 10", len(tokens)))


def beside_an_hour() -> None:
    hour, chunk, waits = np.resize(speech(RATE * 6), RATE * 3600), speech(HOP), []

    async def main() -> None:
        async def flood() -> None:
            async with supervisor.open_stream() as stream:
                await stream.step({"x": hour})
            nursery.cancel_scope.cancel()

        async with df.open_supervisor(clip_program()) as supervisor, trio.open_nursery() as nursery:
            nursery.start_soon(flood)
            async with supervisor.open_stream() as stream:
                while True:
                    start = time.perf_counter()
                    await stream.step({"x": chunk})
                    waits.append(time.perf_counter() - start)

    trio.run(main)
    print(
        f"the longest of {len(waits)} steps beside an hour in one chunk: {max(waits) * 1e3:.1f} ms"
    )


def held() -> int:
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


async def growth(title: str, work: Callable[[], Awaitable[object]], rounds: int = 10) -> None:
    await work()
    before = held()
    for _ in range(rounds - 1):
        await work()
    print(f"memory growth {title}: {(held() - before) / 1e3:.1f} KB")


async def memory() -> None:
    graph = df.Graph()
    graph.output("y", df.flow.pop(graph.input("x", (None,))) + 1)
    block, program, chunk = np.zeros(10_000, np.float32), df.compile(graph), speech(700)

    async def send_until_held_up() -> None:
        with trio.move_on_after(0.05):
            while True:
                await deaf.send({"x": chunk})

    async def churn() -> None:
        for _ in range(1000):
            async with supervisor.open_stream() as stream:
                await stream.step({"x": chunk})

    async with df.open_supervisor(program) as supervisor, supervisor.open_stream() as stream:
        await growth("over a million tokens", lambda: stream.step({"x": block}), rounds=100)
    async with (
        df.open_supervisor(clip_program()) as supervisor,
        contextlib.AsyncExitStack() as stack,
    ):
        await growth("over 10,000 streams", churn)
        deaf = await stack.enter_async_context(supervisor.open_stream())
        for _ in range(10):
            await send_until_held_up()
        await growth("with no reader", send_until_held_up)
        before = held()
        for _ in range(1000):
            await (await stack.enter_async_context(supervisor.open_stream())).step({"x": chunk})
        print(f"an idle Silero stream holds {(held() - before) / 1e6:.1f} KB")


def recording(title: str, program: df.Program, tokens: list[Any], file: Path) -> None:
    frames = silero().tokens(len(tokens))

    def recorded(watch: Stopwatch) -> Any:
        file.unlink(missing_ok=True)
        return trio.run(functools.partial(steps, program, tokens, watch, record=file))

    def peer(watch: Stopwatch) -> Any:
        step = peers.plain(silero())
        with watch:
            return [step(frame) for frame in frames]

    sides = {"plain": lambda watch: trio.run(steps, program, tokens, watch), "peer": peer}
    found = race(recorded, sides, rounds=11)
    added = np.subtract(found["plain"].ours, found["plain"].theirs)
    share = np.median(added / found["peer"].theirs)
    each = np.median(added) / len(tokens) * 1e6
    print(f"recording {title} adds {each:.1f} us, which is {share:.2f} of onnxruntime's step")


def replay_memory(folder: Path) -> None:
    second = speech(RATE)
    for minutes in (6, 60):
        file = folder / f"{minutes}.mcap"
        clip_program().run_static({"x": [second] * 60 * minutes}, record=file)
        tracemalloc.start()
        assert df.replay(file, clip_program(), keep_outputs=False).matches
        _, peak = tracemalloc.get_traced_memory()
        print(f"replaying {minutes} minutes peaks at {peak / 1e6:.1f} MB")
        tracemalloc.stop()


def main() -> None:
    hops()
    openings()
    beside_an_hour()
    with tempfile.TemporaryDirectory() as folder:
        file, chunks = Path(folder, "steps.mcap"), list(speech(2000 * HOP).reshape(-1, HOP))
        recording("Silero", silero().program, silero().tokens(2000), file)
        recording("a Frame and Silero", clip_program(), chunks, file)
        replay_memory(Path(folder))
    tracemalloc.start()
    trio.run(memory)


if __name__ == "__main__":
    with on_cores(1):
        main()
