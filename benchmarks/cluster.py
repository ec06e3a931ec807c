"""On a local Ray: how many files scale from one worker to two, and what a live stream costs.

python -m benchmarks.cluster [MINUTES OF AUDIO]
"""

from __future__ import annotations

import contextlib
import os
import signal
import statistics
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import attrs
import soundfile
import trio

import dataflow as df
from benchmarks import models
from benchmarks.hub import Unavailable
from benchmarks.measure import seconds
from dataflow import cluster
from dataflow.cli.jobs import FileJob, JobOutcome
from dataflow.cli.on_ray import open_pool
from dataflow.cli.options import ModelOptions
from dataflow.cli.recipe import Recipe
from dataflow.cluster.connection import Connection
from dataflow.cluster.pool import WorkerPool
from dataflow.graph.types import Array

FILE_SECONDS = 30
ROUNDS = 3


def many_files(connection: Connection, folder: Path, minutes: float) -> None:
    """Each side does all the files. They take turns, a part of the files at a time."""
    (folder / "gtcrn.onnx").symlink_to(models.public()["gtcrn"].path)
    count = max(2 * ROUNDS, round(minutes * 60 / FILE_SECONDS))
    samples = FILE_SECONDS * models.RATE
    speech = models.speech(samples + 1000 * count)
    for n in range(count):
        soundfile.write(folder / f"{n}.wav", speech[1000 * n :][:samples], models.RATE)
    model = f"{models.ROOT / 'examples' / 'denoise.py'}:gtcrn"
    recipe = Recipe(model, ModelOptions({}, {}, {}), format="wav")
    times: dict[int, list[float]] = {1: [], 2: []}
    with contextlib.chdir(folder), contextlib.ExitStack() as stack:
        pools = {n: open_pool(connection, recipe, n) for n in times}
        for workers, pool in pools.items():
            stack.callback(pool.close)
            _warm_up(pool, workers)
        for part in range(ROUNDS):
            for workers, pool in pools.items():
                jobs = [_job(n, f"by{workers}") for n in range(part, count, ROUNDS)]
                times[workers].append(_run(pool, jobs))
    for n in range(count):
        one, two = ((folder / f"by{workers}" / f"{n}.wav").read_bytes() for workers in times)
        assert one == two, f"the results for {n}.wav differ"
    alone, together = map(sum, times.values())
    ratio = alone / together
    rounds = ", ".join(f"{one / two:.2f}" for one, two in zip(*times.values(), strict=True))
    print(
        f"GTCRN, {count} files, {count * FILE_SECONDS / 60:g} minutes: one worker {alone:.1f} s, "
        f"two {together:.1f} s, {ratio:.2f}x ({rounds})",
        flush=True,
    )


def _job(number: int, folder: str) -> FileJob:
    return FileJob({"noisy": f"{number}.wav"}, Path(folder, f"{number}.wav"))


def _run(pool: WorkerPool[FileJob, JobOutcome], jobs: list[FileJob]) -> float:
    def work() -> None:
        for job, outcome in pool.run(jobs, lambda job: None):
            assert outcome == JobOutcome(None), (job, outcome)

    return seconds(work)


def _warm_up(pool: WorkerPool[FileJob, JobOutcome], workers: int) -> None:
    """A worker compiles as it gets its first file."""
    pool.wait_until_ready()
    _run(pool, [_job(n, "warm") for n in range(workers)])


@attrs.frozen
class Costs:
    """In seconds for a round, in which every stream makes one step."""

    wall: float
    driver: float
    worker: float
    calls: float


def _processor_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


async def _converse(streams: list[cluster.Stream], tokens: list[Array]) -> None:
    async def converse(stream: cluster.Stream) -> None:
        for token in tokens:
            await stream.step({"x": token})

    async with trio.open_nursery() as nursery:
        for stream in streams:
            nursery.start_soon(converse, stream)


async def _costs(supervisor: cluster.Supervisor, streams: list[cluster.Stream], n: int) -> Costs:
    def read() -> tuple[float, ...]:
        (worker,) = supervisor.workers
        return (
            time.perf_counter(),
            time.process_time(),
            _processor_seconds(worker.pid),
            worker.calls,
        )

    tokens, before = models.silero().tokens(n), read()
    await _converse(streams, tokens)
    return Costs(*((end - start) / n for start, end in zip(before, read(), strict=True)))


async def _bytes_per_stream(streams: list[cluster.Stream]) -> float:
    """What the driver holds, averaged over the cycle from one checkpoint to the next."""
    sizes = []
    tracemalloc.start()
    for token in models.silero().tokens(90):
        await _converse(streams, [token])
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    return statistics.mean(sizes[30:]) / len(streams)


async def live_streams(program: df.Program, many: int = 256) -> None:
    async with (
        cluster.open_supervisor(program, workers=1) as supervisor,
        contextlib.AsyncExitStack() as stack,
    ):
        streams = [await stack.enter_async_context(supervisor.open_stream()) for _ in range(many)]
        lone, crowd = (
            await _costs(supervisor, streams[:1], 600),
            await _costs(supervisor, streams, 90),
        )
        size = await _bytes_per_stream(streams[:32])
        await supervisor.add_worker()
        start = time.perf_counter()
        os.kill(supervisor.workers[0].pid, signal.SIGKILL)
        await _converse(streams, models.silero().tokens(1))
        resuming = time.perf_counter() - start
    print(f"Silero, one stream: {1e6 * lone.wall:.0f} us for a step and its Ray call")
    for side in ("driver", "worker"):
        alone, together = getattr(lone, side), getattr(crowd, side)
        per_step = (together - crowd.calls * alone / lone.calls) / (many - crowd.calls)
        print(
            f"  {side}'s CPU time: {1e6 * (alone - per_step) / lone.calls:.0f} us for a call, "
            f"{1e6 * per_step:.0f} us for each step in it"
        )
    print(
        f"Silero, {many} streams: {many / crowd.wall:,.0f} steps/s, {many / crowd.calls:.0f} in a "
        f"call, {size / 1000:.0f} kB of log for each, all resumed {resuming:.2f} s after a SIGKILL"
    )


def main(minutes: float = 60) -> None:
    with contextlib.closing(Connection("local")) as connection:
        try:
            with tempfile.TemporaryDirectory() as folder:
                many_files(connection, Path(folder), minutes)
        except Unavailable as error:
            print(f"GTCRN is left out: {error}")
        trio.run(live_streams, models.silero().program)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
