"""The code generator, from a routine to its image."""

from __future__ import annotations

from dataflow.kernels.cpu import jit
from dataflow.kernels.cpu.calls import ProfileCounter
from dataflow.kernels.cpu.emit import emit
from dataflow.kernels.cpu.image import Image
from dataflow.kernels.cpu.scheduling import schedule
from dataflow.kernels.cpu.target import Target
from dataflow.kernels.cpu.weights import Pool, Store, in_memory
from dataflow.kernels.ir.instructions import Routine


def generate(
    routine: Routine,
    target: Target,
    store: Store = in_memory,
    counters: list[ProfileCounter] | None = None,
) -> Image:
    """With `counters`, the code times itself."""
    planned, pool = schedule(routine), Pool(store)
    code = jit.assemble(emit(planned, target, pool, counters), target)
    return Image(target, code, pool.fill(), pool.weights, planned.layout)
