"""Sliding windows of event time, beside Bytewax: python -m benchmarks windows

Both sides get the same list of dicts, and take the key, time and value from each with Python
functions. Bytewax keeps a watermark for each key and moves it with the system's clock, so that
clock is stopped, and no event is late on either side.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import random
import tempfile
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path
from time import perf_counter
from typing import Any

import bytewax.operators as op
import trio
from bytewax.dataflow import Dataflow
from bytewax.operators.windowing import EventClock, SlidingWindower, fold_window
from bytewax.testing import TestingSink, TestingSource, run_main

import dataflow as df
from benchmarks.measure import compare, settle
from dataflow import flow

KEYS, EVENTS, PER_SECOND, OPEN = 2_000, 60_000, 250, 100_000
SIZE, HOP, LATENESS = timedelta(seconds=60), timedelta(seconds=30), timedelta(seconds=10)
BATCHES = 1_000, 20_000
"""What Bytewax reads at once: its connectors' default, and a size that suits it better."""
_START = datetime(2026, 1, 1, tzinfo=UTC)

Event = dict[str, Any]
Sums = dict[tuple[str, datetime], int]


def _events() -> list[Event]:
    rng = random.Random(0)
    return [
        {
            "device": f"device {rng.randrange(KEYS)}",
            "at": _START + timedelta(seconds=number / PER_SECOND) - LATENESS * rng.random(),
            "value": rng.randrange(100),
        }
        for number in range(EVENTS)
    ]


def _brute_force(events: list[Event]) -> Sums:
    sums: Counter[tuple[str, datetime]] = Counter()
    for event in events:
        last = (event["at"] - _START) // HOP
        for number in range(last - SIZE // HOP + 1, last + 1):
            sums[event["device"], _START + number * HOP] += event["value"]
    return dict(sums)


@df.operator(outputs=("device", "at", "value"))
def fields(event: Event) -> tuple[str, datetime, int]:
    return event["device"], event["at"], event["value"]


def _program(**extent: Any) -> df.Program:
    graph = df.Graph()
    device, at, value = fields(graph.input("events", dtype=object))
    windows, _ = flow.time_window(
        value, time=at, key=device, lateness=LATENESS, reduce=operator.add, **extent
    )
    graph.output("windows", windows)
    return df.compile(graph)


def _bytewax(events: list[Event], batch_size: int) -> list[Any]:
    """`fold_window` with no ordering is its quickest way to a sum."""
    found: list[Any] = []
    dataflow = Dataflow("windows")
    source = op.input("events", dataflow, TestingSource(events, batch_size=batch_size))
    clock = EventClock(
        operator.itemgetter("at"), LATENESS, now_getter=lambda: _START, to_system_utc=lambda _: None
    )
    windows = fold_window(
        "sum",
        op.key_on("device", source, operator.itemgetter("device")),
        clock,
        SlidingWindower(SIZE, HOP, _START),
        int,
        lambda total, event: total + event["value"],
        operator.add,
        ordered=False,
    )
    op.output("windows", windows.down, TestingSink(found))
    run_main(dataflow)
    return found


def sliding_sums() -> None:
    events, program = _events(), _program(size=SIZE, hop=HOP)

    def ours() -> list[flow.Window]:
        return program.run_static({"events": events})["windows"]

    expected = _brute_force(events)
    assert {(each.key, each.start): each.value for each in ours()} == expected
    for size in BATCHES:
        theirs = functools.partial(_bytewax, events, size)
        assert {(key, _START + n * HOP): total for key, (n, total) in theirs()} == expected
        settle()
        found = compare(ours, theirs, rounds=5)
        print(found.line(f"Sliding sums; Bytewax in batches of {size:,}", EVENTS))


def checkpoint_hold() -> None:
    """How long a checkpoint takes, and the longest that another task waits for the loop in it."""
    for kind, extent in {"windows": {"size": SIZE}, "sessions": {"gap": SIZE}}.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "job.checkpoint")
            whole, stall = trio.run(_checkpoints, _program(**extent), path)
            size = path.stat().st_size
        print(
            f"A checkpoint of {OPEN:,} open {kind}: {1e3 * whole:.0f} ms, which holds the loop for "
            f"at most {1e3 * stall:.0f} ms at a time; {size / OPEN:.0f} bytes each"
        )


async def _checkpoints(program: df.Program, path: Path) -> tuple[float, float]:
    async def tick() -> None:
        while True:
            await trio.sleep(0.001)
            ticks.append(perf_counter())

    runs = []
    async with (
        df.open_supervisor(program) as supervisor,
        supervisor.open_stream(checkpoint=path, checkpoint_every=math.inf) as stream,
    ):
        for number in range(OPEN):
            await stream.step({"events": {"device": f"device {number}", "at": _START, "value": 1}})
        settle()
        for _ in range(5):
            ticks = [perf_counter()]
            async with trio.open_nursery() as nursery:
                nursery.start_soon(tick)
                await stream.checkpoint()
                ticks.append(perf_counter())
                nursery.cancel_scope.cancel()
            runs.append((ticks[-1] - ticks[0], max(b - a for a, b in itertools.pairwise(ticks))))
    return min(runs)
