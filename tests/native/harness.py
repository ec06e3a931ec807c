"""Run what a function writes with a builder, as a kernel."""

import attrs
import numpy as np

from dataflow.kernels.cpu.frames import load
from dataflow.kernels.cpu.generate import generate
from dataflow.kernels.cpu.target import host
from dataflow.kernels.ir.builder import Builder


def routine_of(write, *arrays):
    builder = Builder()
    inputs = [builder.placeholder(array.shape, array.dtype) for array in arrays]
    return builder.finish(inputs, write(builder, *inputs))


def kernel_of(routine, target=None):
    return load(generate(routine, target or host()))


def evaluate(write, *arrays, target=None):
    """The outputs for one token, which must be the same alone as among other lanes and steps."""
    kernel = kernel_of(routine_of(write, *arrays), target)
    alone = [token for (token,) in kernel.run_one(kernel.new_lane(), [[array] for array in arrays])]
    steps = min(3, kernel.most_steps)
    for lane in kernel.run(
        [kernel.new_lane() for _ in range(5)], [[[x] * steps for x in arrays]] * 5
    ):
        assert [[token.tobytes() for token in port] for port in lane] == [
            [token.tobytes()] * steps for token in alone
        ]
    return alone


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(0, 0.5, shape).astype("float32")


WIDTHS = [
    attrs.evolve(host(), vector_bytes=vector_bytes, registers=registers)
    for vector_bytes, registers in [(16, 32), (32, 16), (64, 32)]
]
"""The tiles and loops of Neon, AVX2 and AVX-512. LLVM splits vectors that this processor lacks."""


def at_every_width(write, *arrays):
    first, *others = (evaluate(write, *arrays, target=target) for target in WIDTHS)
    for outputs in others:
        assert [each.tobytes() for each in outputs] == [each.tobytes() for each in first]
    return first
