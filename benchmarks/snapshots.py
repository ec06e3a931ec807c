"""What a snapshot of a node's state costs, beside pickle: python -m benchmarks snapshot"""

from __future__ import annotations

import datetime
import functools
import pickle
from collections.abc import Callable
from typing import Any

import dataflow as df
from benchmarks.measure import compare, settle

COUNT = 10_000
_START = datetime.datetime(2026, 1, 1)
ENTRIES: dict[str, Callable[[int], dict[str, Any]]] = {
    "flat": lambda n: {"id": n, "name": f"user {n}", "score": n / 7},
    "nested": lambda n: {"id": n, "tags": ["new", str(n)], "usage": {"tokens": n}},
    "dated": lambda n: {"id": n, "at": _START + datetime.timedelta(seconds=n)},
}


@df.operator(state=("entries",))
class History:
    def __init__(self, entry: str) -> None:
        self.entries = [ENTRIES[entry](n) for n in range(COUNT)]

    def __call__(self, x: Any) -> Any:
        return len(self.entries)


def small_dicts() -> None:
    for name, entry in ENTRIES.items():
        graph = df.Graph()
        graph.output("count", History(name)(graph.input("x", dtype=object)))
        program, entries = df.compile(graph), [entry(n) for n in range(COUNT)]
        with program.open_static_stream() as stream:
            stream.step({"x": None})
            assert program.run_static({"x": [None]}, restore=stream.snapshot())["count"] == [COUNT]
            settle()
            found = compare(stream.snapshot, functools.partial(pickle.dumps, entries))
        print(found.line(f"Snapshot of {COUNT:,} {name} dicts; pickle", 1))
