"""A routine's machine code with all that is needed to call it, and the same as bytes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import attrs
import numpy as np

from dataflow import envelope
from dataflow.kernels.cpu.layout import CallLayout, LaneLayout, Layout, RingLayout
from dataflow.kernels.cpu.memory import LINE, whole_lines
from dataflow.kernels.cpu.target import Target
from dataflow.kernels.ir.instructions import Array, Buffer, Check, Routine, State, Tensor


@attrs.frozen(eq=False)
class Image:
    target: Target
    code: bytes
    """An object file."""
    constants: Array
    layout: Layout
    ports: Routine
    """The routine without its instructions."""


INSTRUMENTED: ContextVar[Callable[[Routine, Target], Image] | None] = ContextVar(
    "instrumented", default=None
)
"""While it is set, it takes the place of the code generator and of the cache."""


def to_bytes(image: Image, paths: Sequence[str]) -> list[envelope.Bytes]:
    """In pieces, so that the constants are not copied. They come last, and start on a cache line.

    A check's node is kept as its place in `paths`, so the bytes serve renamed nodes too.
    """
    ports, places = image.ports, {path: place for place, path in enumerate(paths)}
    header = {
        "code": len(image.code),
        "constants": len(image.constants),
        "layout": attrs.asdict(image.layout),
        "inputs": _types(ports.inputs),
        "parameters": _types(ports.parameters),
        "outputs": _types(ports.outputs),
        "states": _types(state.previous for state in ports.states),
        "delays": [state.delay for state in ports.states],
        "checks": [(places[check.path], check.message) for check in ports.checks],
    }
    front = envelope.pack(header, [image.code])
    return [front.ljust(whole_lines(len(front)), b"\0"), image.constants.data]


def from_bytes(stored: memoryview, target: Target, paths: Sequence[str]) -> Image:
    """The constants stay in `stored`, which must start on a cache line."""
    header, payload = envelope.unpack(stored)
    code = bytes(payload[: header["code"]])
    constants = np.frombuffer(stored, np.uint8, offset=len(stored) - header["constants"])
    assert not (constants.size and constants.ctypes.data % LINE)
    held = zip(_tensors(header["states"]), header["delays"], strict=True)
    ports = Routine(
        inputs=_tensors(header["inputs"]),
        parameters=_tensors(header["parameters"]),
        states=tuple(State(view, view, delay) for view, delay in held),
        outputs=_tensors(header["outputs"]),
        instructions=(),
        checks=tuple(Check(paths[place], message) for place, message in header["checks"]),
    )
    return Image(target, code, constants, _layout(**header["layout"]), ports)


def _types(views: Iterable[Tensor]) -> list[tuple[str, tuple[int, ...]]]:
    return [(view.dtype.name, view.shape) for view in views]


def _tensors(types: Iterable[tuple[str, Sequence[int]]]) -> tuple[Tensor, ...]:
    return tuple(Tensor.whole(Buffer(np.dtype(n), math.prod(shape)), shape) for n, shape in types)


def _layout(lane: dict[str, Any], call: dict[str, Any], cost: int) -> Layout:
    rings = [RingLayout(**ring) for ring in lane["rings"]]
    return Layout(LaneLayout(lane["parameters"], rings, lane["size"]), CallLayout(**call), cost)
