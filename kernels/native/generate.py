"""The code generator, from a routine to its image."""

from __future__ import annotations

import attrs

from dataflow.kernels.instructions import Routine
from dataflow.kernels.native import jit
from dataflow.kernels.native.emit import Lap, emit
from dataflow.kernels.native.image import Image
from dataflow.kernels.native.scheduling import schedule
from dataflow.kernels.native.target import Target


def generate(routine: Routine, target: Target, laps: list[Lap] | None = None) -> Image:
    """With `laps`, the code times itself."""
    planned = schedule(routine)
    text, constants = emit(planned, target, laps)
    ports = attrs.evolve(routine, instructions=())
    return Image(target, jit.assemble(text, target), constants, planned.layout, ports)
