"""Where a kernel's time goes, from a build that reads the processor's clock around each step."""

from __future__ import annotations

import contextlib
import contextvars
from collections import Counter
from collections.abc import Iterator

import attrs
import numpy as np

from dataflow.kernels.instructions import Array, Routine
from dataflow.kernels.native import jit
from dataflow.kernels.native.emit import Stopwatch, emit
from dataflow.kernels.native.image import Image
from dataflow.kernels.native.layout import schedule
from dataflow.kernels.native.target import Target


@attrs.frozen
class Profile:
    """The clock ticks of the kernels that were compiled under `profiling`."""

    readings: list[tuple[Stopwatch, Array]] = attrs.Factory(list)

    def image_of(self, routine: Routine, target: Target) -> Image:
        planned, stopwatch = schedule(routine), Stopwatch()
        text, constants = emit(planned, target, stopwatch)
        self.readings.append((stopwatch, constants))
        return Image(jit.assemble(text, target), constants, planned.layout)

    def ticks(self) -> Counter[str]:
        """By node path. Fused work counts for the last node in it, and plain copying for ""."""
        total: Counter[str] = Counter()
        for stopwatch, constants in self.readings:
            for path, offset in stopwatch.laps:
                total[path] += int(np.frombuffer(constants, np.int64, 1, offset)[0])
        return total


ACTIVE: contextvars.ContextVar[Profile | None] = contextvars.ContextVar("profile", default=None)


@contextlib.contextmanager
def profiling() -> Iterator[Profile]:
    """Kernels that are compiled in this block time themselves, for one thread at a time."""
    profile = Profile()
    token = ACTIVE.set(profile)
    try:
        yield profile
    finally:
        ACTIVE.reset(token)
