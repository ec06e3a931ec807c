"""Ratios that survive a noisy machine: both sides alternate in one run, on one core."""

from __future__ import annotations

import contextlib
import gc
import math
import mmap
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import attrs
import numpy as np

from benchmarks.hub import Unavailable


def seconds(work: Callable[[], object]) -> float:
    gc.collect()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@attrs.frozen
class Comparison:
    ours: list[float]
    theirs: list[float]

    @property
    def ratios(self) -> list[float]:
        return [theirs / ours for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    @property
    def ratio(self) -> float:
        """How many times as fast we are."""
        return statistics.median(self.ratios)

    def line(self, title: str, units: int) -> str:
        """The median time for each of so many units of work, and the ratio with its quartiles."""
        low, _, high = statistics.quantiles(self.ratios, n=4)
        ours, theirs = (1e6 * statistics.median(side) / units for side in (self.ours, self.theirs))
        return (
            f"{title:<48} {ours:9.2f} us  against {theirs:9.2f} us  "
            f"{self.ratio:6.2f}x ({low:.2f} to {high:.2f})"
        )


def compare(
    ours: Callable[[], object], theirs: Callable[[], object], rounds: int = 21
) -> Comparison:
    ours()
    theirs()
    pairs = [(seconds(ours), seconds(theirs)) for _ in range(rounds)]
    return Comparison([pair[0] for pair in pairs], [pair[1] for pair in pairs])


class Stopwatch:
    """Times a `with` block, so that each side can leave out its setting up."""

    seconds = math.nan

    def __enter__(self) -> None:
        self._start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self._start


Side: TypeAlias = Callable[[Stopwatch], Any]
"""Does one round of work under the stopwatch, and returns the outputs."""


def race(
    ours: Side, peers: Mapping[str, Side], rounds: int, tolerance: float = 1e-4
) -> dict[str, Comparison]:
    """Each peer beside us, fastest first. Outputs must agree, relative to the largest of them."""
    expected = np.ravel(ours(Stopwatch()))
    for name, peer in peers.items():
        allowed = tolerance * abs(expected).max()
        np.testing.assert_allclose(np.ravel(peer(Stopwatch())), expected, 0, allowed, err_msg=name)
    settle()
    times = [[_timed(side) for side in (ours, *peers.values())] for _ in range(rounds)]
    mine, *others = map(list, zip(*times, strict=True))
    found = {name: Comparison(mine, theirs) for name, theirs in zip(peers, others, strict=True)}
    return dict(sorted(found.items(), key=lambda entry: entry[1].ratio))


def settle() -> None:
    """Keep what earlier rows left out of the collector's passes, which would take 0.1 s each."""
    gc.collect()
    gc.freeze()


def _timed(side: Side) -> float:
    gc.collect()
    side(stopwatch := Stopwatch())
    return stopwatch.seconds


def report(title: str, found: Mapping[str, Comparison], units: int) -> float:
    """Print the line for the fastest peer and the times of the others, and return the ratio."""
    (name, closest), *others = found.items()
    rest = "".join(f"; {n} {1e6 * statistics.median(c.theirs) / units:.1f} us" for n, c in others)
    print(f"{closest.line(title, units)}  {name}{rest}", flush=True)
    return closest.ratio


@contextlib.contextmanager
def on_cores(count: int) -> Iterator[bool]:
    """Keep this thread, and those that it starts, to so many cores. False if there are fewer."""
    if not hasattr(os, "sched_setaffinity"):
        yield (os.cpu_count() or 1) >= count
        return
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[-count:])
    try:
        yield len(allowed) >= count
    finally:
        os.sched_setaffinity(0, allowed)


def resident() -> int:
    """This process's memory, in bytes."""
    counters = Path("/proc/self/statm")
    if not counters.exists():
        raise Unavailable(f"memory is read from {counters}")
    return int(counters.read_text().split()[1]) * mmap.PAGESIZE
