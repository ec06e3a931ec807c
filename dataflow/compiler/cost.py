"""Pessimistic estimates of how long a firing takes, which say whether it may leave the event loop.

They are about ten times the usual: weights may come from main memory, and an operator's work may be
many passes over its operands. The dispatcher corrects them by what it then measures.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dataflow.actors.batching import LONG_SECONDS, OneByOne
from dataflow.actors.channel import Channel
from dataflow.graph.generic import GenericRecord
from dataflow.graph.node import Node, nested_nodes
from dataflow.kernels.cpu.kernel import Kernel
from dataflow.kernels.ir.sizes import typical

_SECONDS_PER_MULTIPLY_ADD = 0.2e-9
_SECONDS_PER_WEIGHT_BYTE = 0.2e-9
_SECONDS_PER_ELEMENT = 30e-9
_SECONDS_PER_WEIGHT = 2e-9


def step_seconds(multiply_adds: int) -> float:
    return multiply_adds * _SECONDS_PER_MULTIPLY_ADD


def weight_seconds(kernel: Kernel) -> float:
    """What a call takes to read its weights, which all its lanes share."""
    return kernel.layout.weight_bytes * _SECONDS_PER_WEIGHT_BYTE


def kernel_seconds(kernel: Kernel) -> float:
    return step_seconds(typical(kernel.layout.cost)) + weight_seconds(kernel)


def off_the_loop(node: Node, kernels: Sequence[Kernel] = ()) -> OneByOne | None:
    """For a NumPy node, or a branch or loop with these kernels. None if it is always short.

    It is also None if it calls a user's code, which stays in its stream's thread and context.
    """
    nodes = list(nested_nodes([node]))
    if any(n.operator.runs_user_code or isinstance(n.operator, GenericRecord) for n in nodes):
        return None
    made = sum(v.type.size or 0 for n in nodes if not n.is_static for v in n.outputs)
    fixed = sum(map(kernel_seconds, kernels)) or made * _SECONDS_PER_WEIGHT
    varying = []
    for port, value in enumerate(node.inputs):
        rate = _SECONDS_PER_WEIGHT if value.node.is_static else _SECONDS_PER_ELEMENT
        if value.type.size is None:
            varying.append((port, rate))
        else:
            fixed += rate * value.type.size

    def estimate(inputs: Sequence[Channel], number: int) -> float:
        seconds = fixed
        for port, rate in varying:
            tokens = inputs[port].tokens
            if number < len(tokens) and type(tokens[number]) is np.ndarray:
                seconds += rate * tokens[number].size
        return seconds

    return OneByOne(estimate) if varying or fixed >= LONG_SECONDS else None
