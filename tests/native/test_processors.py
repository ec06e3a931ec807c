"""Real models give the same bits at every vector width, and compile for aarch64."""

import numpy as np
import pytest

import dataflow as df
from dataflow.kernels.cpu import jit
from dataflow.kernels.cpu.emit import emit
from dataflow.kernels.cpu.generate import generate
from dataflow.kernels.cpu.image import INSTRUMENTED
from dataflow.kernels.cpu.scheduling import schedule
from dataflow.kernels.cpu.target import Target
from dataflow.kernels.cpu.weights import Pool, in_memory
from tests.native.harness import WIDTHS, kernel_of, normal
from tests.shared import SHARED, needs_shared, packaged_silero

AARCH64 = Target("aarch64-unknown-linux-gnu", "neoverse-n1", "", 16, 32)
_ELF_AARCH64 = 183


def silero():
    state, constants = {"stateN": "state"}, {"sr": 16000}
    return df.load_onnx(packaged_silero(), state=state, constants=constants), (1, 576)


def gtcrn():
    return df.load_onnx(SHARED / "models/gtcrn/gtcrn.onnx", state="auto"), (1, 257, 1, 2)


@pytest.fixture(scope="module", params=[silero, pytest.param(gtcrn, marks=needs_shared)])
def routine(request):
    model, shape = request.param()
    graph, seen = df.Graph(), []
    graph.output("y", model(graph.input("x", shape)))
    entered = INSTRUMENTED.set(lambda routine, to: seen.append(routine) or generate(routine, to))
    try:
        df.compile(graph)
    finally:
        INSTRUMENTED.reset(entered)
    (only,) = seen
    return only


def test_every_vector_width_gives_the_same_bits(routine):
    tokens, results = list(normal(0, 14, *routine.inputs[0].shape)), []
    for target in WIDTHS:
        compiled = kernel_of(routine, target)
        results.append(np.array(compiled.run([compiled.new_lane()], [[tokens]])))
    assert np.isfinite(results[0]).all()
    assert len({result.tobytes() for result in results}) == 1


def test_it_compiles_for_aarch64(routine):
    elf = jit.assemble(emit(schedule(routine), AARCH64, Pool(in_memory)), AARCH64)
    assert (elf[:4], elf[18]) == (b"\x7fELF", _ELF_AARCH64)
