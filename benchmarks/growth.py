"""How time and memory grow with a clip's length and with the number of streams."""

from __future__ import annotations

import gc
import mmap
import time
from pathlib import Path

import trio

import dataflow as df
from benchmarks import live, models
from benchmarks.models import RATE


def clips() -> None:
    chunk, program = models.speech(10 * RATE), models.clip_program()

    async def run(minutes: int) -> str:
        before, start, most = _resident(), time.perf_counter(), 0
        async with df.open_supervisor(program) as supervisor, supervisor.open_stream() as stream:
            for _ in range(6 * minutes):
                await stream.step({"x": chunk})
                most = max(most, _resident() - before)
        each = 1e3 * (time.perf_counter() - start) / minutes
        return (
            f"a {minutes}-minute clip: {each:.1f} ms a minute, and {most / 1e6:.1f} MB more memory"
        )

    trio.run(run, 1)
    for minutes in 1, 10, 100:
        print(trio.run(run, minutes), flush=True)


def streams() -> None:
    model, count = models.silero(), 10_000
    opener, (token,) = live.our_streams(live.TRIO, model.program), model.tokens(1)

    async def hold() -> float:
        gc.collect()
        before = _resident()
        async with opener(count) as steps:
            for step in steps:
                await step({"x": token})
            return (_resident() - before) / count

    print(f"{count:,} open Silero streams: {trio.run(hold) / 1e3:.1f} kB each", flush=True)


def _resident() -> int:
    counters = Path("/proc/self/statm")
    if not counters.exists():
        raise models.Unavailable(f"memory is read from {counters}")
    return int(counters.read_text().split()[1]) * mmap.PAGESIZE
