"""Ratios that survive a noisy machine: both sides alternate in one run, on one core."""

from __future__ import annotations

import gc
import os
import statistics
import time
from collections.abc import Callable

import attrs


def pin_to_one_core() -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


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
