"""The code generator, from a routine to its image."""

from __future__ import annotations

import attrs

from dataflow.kernels.cpu import jit
from dataflow.kernels.cpu.emit import Lap, emit
from dataflow.kernels.cpu.image import Image
from dataflow.kernels.cpu.scheduling import schedule
from dataflow.kernels.cpu.target import Target
from dataflow.kernels.ir.instructions import Routine


def generate(routine: Routine, target: Target, laps: list[Lap] | None = None) -> Image:
    """With `laps`, the code times itself."""
    planned = schedule(routine)
    text, constants = emit(planned, target, laps)
    ports = attrs.evolve(routine, instructions=())
    return Image(target, jit.assemble(text, target), constants, planned.layout, ports)
