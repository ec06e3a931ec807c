"""Where a kernel's time goes, from a build that reads the processor's clock around each step."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator

import attrs
import numpy as np

from dataflow.kernels.cpu import jit
from dataflow.kernels.cpu.calls import CLOCK, ProfileCounter
from dataflow.kernels.cpu.generate import generate
from dataflow.kernels.cpu.image import INSTRUMENTED, Image
from dataflow.kernels.cpu.llvm_text import Function
from dataflow.kernels.cpu.target import Target
from dataflow.kernels.ir.instructions import Array, Routine

_READINGS = 1000


@attrs.frozen
class Profile:
    """The time taken by the kernels that were compiled under `profiling`."""

    readings: list[tuple[list[ProfileCounter], Array]] = attrs.Factory(list)

    def image_of(self, routine: Routine, target: Target) -> Image:
        counters: list[ProfileCounter] = []
        image = generate(routine, target, counters=counters)
        self.readings.append((counters, image.constants))
        return image

    def take(self) -> list[tuple[ProfileCounter, float]]:
        """Each step's seconds since the last call. Fused work has the path of its last node."""
        tick, overhead = _clock()
        found = []
        for counters, constants in self.readings:
            for counter in counters:
                words = np.frombuffer(constants, np.int64, 2, counter.offset)
                found.append((counter, tick * max(0.0, float(words[0] - overhead * words[1]))))
                words[:] = 0
        return found


@functools.cache
def _clock() -> tuple[float, float]:
    """The seconds in a tick, and the ticks that it takes to read the clock."""
    code = Function()
    for _ in code.loop(0, "%argument"):
        code.let(CLOCK)
    code.do(f"ret i64 {code.let(CLOCK)}")
    loaded = jit.small_function(code.body)

    def read(more: int = 0) -> int:
        return loaded.entry(0, 0, more, 0)

    start, first = time.perf_counter(), read()
    time.sleep(0.02)
    tick = (time.perf_counter() - start) / max(1, read() - first)
    return tick, min(-read() + read(_READINGS) for _ in range(10)) / _READINGS


@contextlib.contextmanager
def profiling() -> Iterator[Profile]:
    """Kernels that are compiled in this block time themselves, for one thread at a time."""
    profile = Profile()
    token = INSTRUMENTED.set(profile.image_of)
    try:
        yield profile
    finally:
        INSTRUMENTED.reset(token)
