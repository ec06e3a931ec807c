"""How time and memory grow with a clip's length and with the number of streams."""

from __future__ import annotations

import gc
import time

import trio

import dataflow as df
from benchmarks import live, models
from benchmarks.measure import resident
from benchmarks.models import RATE


def clips() -> None:
    chunk, program = models.speech(10 * RATE), models.clip_program()

    async def run(minutes: int) -> str:
        before, start, most = resident(), time.perf_counter(), 0
        async with df.open_supervisor(program) as supervisor, supervisor.open_stream() as stream:
            for _ in range(6 * minutes):
                await stream.step({"x": chunk})
                most = max(most, resident() - before)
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
        before = resident()
        async with opener(count) as steps:
            for step in steps:
                await step({"x": token})
            return (resident() - before) / count

    print(f"{count:,} open Silero streams: {trio.run(hold) / 1e3:.1f} kB each", flush=True)
