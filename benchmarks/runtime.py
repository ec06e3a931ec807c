"""What the runtime itself costs: packets through a front end, async firings, and long calls."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
import soxr
import trio

import dataflow as df
from benchmarks import models, peers
from benchmarks.calls import LINE_RATE, MU_LAW
from benchmarks.measure import Comparison, Side, Stopwatch, race, report
from benchmarks.models import HOP, RATE, SIZE
from dataflow import aio, signal
from dataflow.graph.types import Array
from dataflow.signal.pcm import to_bytes

_PACKETS, _COMPARED = 400, 240
"""Two resamplers hold back different amounts, so the last few results are not compared."""
_STAGES = 3
_QUEUED = 64


def packets() -> None:
    pcm = (models.speech(_PACKETS * RATE // 50) * 32767).astype("<i2")
    found = _race_packets(
        [packet.tobytes() for packet in pcm.reshape(_PACKETS, -1)],
        lambda data: signal.decode_pcm(data, "s16le"),
        lambda: lambda packet: np.frombuffer(packet, "<i2").astype(np.float32) / 32768,
        tolerance=1e-3,
    )
    report("20 ms packets, decoded and framed, into Silero", found, _PACKETS)


def telephone_packets() -> None:
    narrow = soxr.resample(models.speech(_PACKETS * RATE // 50), RATE, LINE_RATE)

    def by_hand() -> Callable[[bytes], Array]:
        resample = soxr.ResampleStream(LINE_RATE, RATE, 1, "float32").resample_chunk
        return lambda packet: resample(MU_LAW[np.frombuffer(packet, np.uint8)])

    found = _race_packets(
        [to_bytes(packet, "mulaw") for packet in narrow.reshape(_PACKETS, -1)],
        lambda data: signal.resample(signal.decode_pcm(data, "mulaw"), LINE_RATE, RATE),
        by_hand,
        tolerance=0.1,
    )
    report("the same in mu-law at 8 kHz, resampled", found, _PACKETS)


def _race_packets(
    data: list[bytes],
    to_samples: Callable[[df.Value], df.Value],
    new_decoder: Callable[[], Callable[[bytes], Array]],
    tolerance: float,
) -> dict[str, Comparison]:
    model, graph = models.silero(), df.Graph()
    samples = to_samples(graph.input("x", dtype=bytes))
    graph.output("y", model(signal.frame(samples, SIZE, HOP)[None]))
    program = df.compile(graph)

    async def ours(stopwatch: Stopwatch) -> list[Array]:
        results = []
        async with df.open_supervisor(program) as service, service.open_stream() as stream:
            with stopwatch:
                for packet in data:
                    results += (await stream.step({"x": packet}))["y"]
        return results[:_COMPARED]

    def by_hand(peer: peers.Peer, stopwatch: Stopwatch) -> list[Array]:
        step, held, results = peer(model), np.zeros(SIZE - HOP, np.float32), []
        decode = new_decoder()
        with stopwatch:
            for packet in data:
                held = np.concatenate((held, decode(packet)))
                while len(held) >= SIZE:
                    results.append(step(held[None, :SIZE]))
                    held = held[HOP:]
        return results[:_COMPARED]

    sides = {name: functools.partial(by_hand, peer) for name, peer in peers.ONNXRUNTIME.items()}
    return race(lambda stopwatch: trio.run(ours, stopwatch), sides, 31, tolerance)


async def _stage(token: int) -> int:
    await asyncio.sleep(0)
    return token + 1


@functools.cache
def _stages() -> df.Program:
    graph = df.Graph()
    value = graph.input("x", dtype=object)
    for _ in range(_STAGES):
        value = df.operator(_stage)(value)
    graph.output("y", value)
    return df.compile(graph)


async def _through_queues(tokens: range) -> list[int]:
    """A task for each stage, joined by bounded queues, with None for the end."""

    async def relay(inward: asyncio.Queue[Any], outward: asyncio.Queue[Any]) -> None:
        while (token := await inward.get()) is not None:
            await outward.put(await _stage(token))
        await outward.put(None)

    async def feed() -> None:
        for token in (*tokens, None):
            await queues[0].put(token)

    queues: list[asyncio.Queue[Any]] = [asyncio.Queue(_QUEUED) for _ in range(_STAGES + 1)]
    results = []
    async with asyncio.TaskGroup() as tasks:
        for number in range(_STAGES):
            tasks.create_task(relay(queues[number], queues[number + 1]))
        await feed() if len(tokens) < _QUEUED else tasks.create_task(feed())
        while (token := await queues[-1].get()) is not None:
            results.append(token)
    return results


def _timed(work: Callable[[df.Supervisor], Awaitable[list[int]]]) -> Side:
    async def main(stopwatch: Stopwatch) -> list[int]:
        async with aio.open_supervisor(_stages()) as service:
            with stopwatch:
                return await work(service)

    return lambda stopwatch: asyncio.run(main(stopwatch))


def async_nodes() -> None:
    tokens = range(2000)

    async def whole(service: df.Supervisor) -> list[int]:
        return (await aio.run(_stages(), {"x": tokens}))["y"]

    async def duplex(service: df.Supervisor) -> list[int]:
        async def feed() -> None:
            for token in tokens:
                await stream.send({"x": token})
            await stream.end()

        async with service.open_stream() as stream, asyncio.TaskGroup() as tasks:
            tasks.create_task(feed())
            return [token async for _, token in stream]

    peer = {"asyncio": _timed(lambda service: _through_queues(tokens))}
    for title, ours in ("`run`", whole), ("`send` and `async for`", duplex):
        report(f"three async nodes, by {title}", race(_timed(ours), peer, 21), len(tokens))


def requests() -> None:
    count = 500

    async def ours(service: df.Supervisor) -> list[int]:
        results = []
        for token in range(count):
            async with service.open_stream() as stream:
                results += (await stream.step({"x": token}))["y"]
        return results

    async def theirs(service: df.Supervisor) -> list[int]:
        return [(await _through_queues(range(n, n + 1)))[0] for n in range(count)]

    found = race(_timed(ours), {"asyncio": _timed(theirs)}, 21)
    report("the same, with a new stream for each request", found, count)


def beside_a_long_call() -> None:
    encoder = models.whisper_encoder()
    mel = np.random.default_rng(0).standard_normal(encoder.inputs["x"].sizes).astype(np.float32)
    silero, waits, calls = models.silero(), [], []

    async def encode(done: trio.Event) -> None:
        async with df.open_supervisor(encoder) as service, service.open_stream() as stream:
            for _ in range(5):
                start = time.perf_counter()
                await stream.step({"x": mel})
                calls.append(time.perf_counter() - start)
        done.set()

    async def main() -> None:
        (frame,), done = silero.tokens(1), trio.Event()
        async with (
            df.open_supervisor(silero.program) as service,
            service.open_stream() as stream,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(encode, done)
            while not done.is_set():
                due = trio.current_time() + 0.002
                await trio.sleep_until(due)
                await stream.step({"x": frame})
                waits.append(trio.current_time() - due)

    trio.run(main)
    print(
        f"beside Whisper-tiny's encoder, whose step takes {1e3 * np.median(calls):.0f} ms, the "
        f"longest of {len(waits)} waits for a step of Silero: {1e3 * max(waits):.1f} ms"
    )
