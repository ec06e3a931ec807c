"""Sliding windows of event time, beside Bytewax: python -m benchmarks windows

Both sides get the same list of dicts, and take the key, time and value from each with Python
functions. Bytewax keeps a watermark for each key and moves it with the system's clock, so that
clock is stopped, and no event is late on either side.
"""

from __future__ import annotations

import functools
import operator
import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from typing import Any

import bytewax.operators as op
from bytewax.dataflow import Dataflow
from bytewax.operators.windowing import EventClock, SlidingWindower, fold_window
from bytewax.testing import TestingSink, TestingSource, run_main

import dataflow as df
from benchmarks.measure import compare, seconds, settle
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
    """A checkpoint holds the event loop for as long as a snapshot takes."""
    for kind, extent in {"windows": {"size": SIZE}, "sessions": {"gap": SIZE}}.items():
        with _program(**extent).open_static_stream() as stream:
            for number in range(OPEN):
                stream.step({"events": {"device": f"device {number}", "at": _START, "value": 1}})
            settle()
            hold, size = min(seconds(stream.snapshot) for _ in range(5)), len(stream.snapshot())
        print(f"Encoding {OPEN:,} open {kind}: {1e3 * hold:.0f} ms, {size / OPEN:.0f} bytes each")
