"""The time to start, and how time and memory grow with a clip, the streams and the nodes."""

from __future__ import annotations

import gc
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import trio

import dataflow as df
from benchmarks import live, models
from benchmarks.measure import seconds
from benchmarks.models import RATE, Model
from dataflow import ops

_START = """
import dataflow as df
graph = df.Graph()
model = df.load_onnx({path!r}, state={model.state}, constants={model.constants})
graph.output("y", model(graph.input("x", {model.shape})))
df.compile(graph)
"""


def start_up() -> None:
    _start(models.silero())
    _start(models.public()["gtcrn"])


def _start(model: Model) -> None:
    command = [sys.executable, "-c", _START.format(path=str(model.path), model=model)]
    with tempfile.TemporaryDirectory() as folder:
        # An installed package has its bytecode, which a checkout may have been told not to keep.
        bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        subprocess.run(
            command, env={**os.environ, **bytecode, "DATAFLOW_CACHE_DIR": ""}, check=True
        )
        variables = {**os.environ, **bytecode, "DATAFLOW_CACHE_DIR": folder}
        first, *later = (
            seconds(lambda: subprocess.run(command, env=variables, check=True)) for _ in range(4)
        )
    print(
        f"a new process that imports, loads and compiles {model.name}: {first:.2f} s, "
        f"then {statistics.median(later):.2f} s from the cache",
        flush=True,
    )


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


def nodes() -> None:
    for count in 1_000, 10_000:
        graph = df.Graph()
        x = graph.input("x", (64,))
        for number in range(count // 2):
            x = ops.tanh(x) if number % 8 == 0 else x * (1 + number / count)
            x = x + number / count
        graph.output("y", x)
        start = time.perf_counter()
        df.compile(graph)
        print(
            f"compiling a chain of {count:,} nodes: {time.perf_counter() - start:.2f} s", flush=True
        )


def _resident() -> int:
    counters = Path("/proc/self/statm")
    if not counters.exists():
        raise models.Unavailable(f"memory is read from {counters}")
    return int(counters.read_text().split()[1]) * mmap.PAGESIZE
