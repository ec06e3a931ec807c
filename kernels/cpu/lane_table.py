"""Many lanes of one kernel, as the rows of one block of memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dataflow.kernels.cpu.kernel import Kernel, Tokens
from dataflow.kernels.cpu.lane import Fault, Lane, split
from dataflow.kernels.cpu.layout import Port
from dataflow.kernels.cpu.memory import aligned_bytes, whole_lines
from dataflow.kernels.ir.instructions import Array

_LEAST_ROWS = 16
_NAN_MARK, _STEPS = 0, 1
"""The words that a lane starts with."""


class LaneTable:
    """Row 0 is `template`, which each new row is a copy of."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._stride = whole_lines(kernel.layout.lane.size)
        self._free: list[int] = []
        self._count = 1
        self._allocate(_LEAST_ROWS)

    @property
    def template(self) -> Lane:
        return self.lane(0)

    def lane(self, row: int) -> Lane:
        """A view, which lasts until the next `add`."""
        return Lane(self._kernel.layout, self._rows[row])

    def add(self) -> int:
        if self._free:
            row = self._free.pop()
        else:
            row, self._count = self._count, self._count + 1
            if row == len(self._rows):
                full = self._rows
                self._allocate(row + max(_LEAST_ROWS, row // 4))
                self._rows[:row] = full
        self._rows[row] = self._rows[0]
        return row

    def remove(self, row: int) -> None:
        self._free.append(row)

    def set_parameter(self, number: int, token: Array) -> None:
        """For every row."""
        self.template.set_parameter(number, token)
        start = self._kernel.layout.lane.parameters[number]
        place = slice(start, start + token.nbytes)
        self._rows[1 : self._count, place] = self._rows[0, place]

    def get_states(self, number: int, rows: Sequence[int]) -> Array:
        """For each row, the values that a state holds, oldest first."""
        values = np.empty(*self._type_of_states(number, len(rows)))
        for rings, places, frames in self._rings(number, rows, values):
            frames[...] = rings[places]
        values.setflags(write=False)
        return values

    def set_states(self, number: int, rows: Sequence[int], values: Array) -> None:
        shape, dtype = self._type_of_states(number, len(rows))
        if (values.shape, values.dtype) != (shape, dtype):
            raise TypeError(
                f"expected {dtype} of shape {shape}, got {values.dtype} of shape {values.shape}"
            )
        for rings, places, frames in self._rings(number, rows, np.ascontiguousarray(values)):
            rings[places] = frames
        marks = self._rows.view(np.int64)[:, _NAN_MARK]
        marks[np.array(rows, np.intp)[marks[rows] == number + 1]] = 0

    def run(self, rows: Sequence[int], tokens: Tokens) -> tuple[list[list[Array]], Fault | None]:
        """A step of `rows[n]` on the nth token of each port. The outputs stop at a fault."""
        kernel = self._kernel
        inputs = list(map(_stacked, tokens, kernel.inputs))
        addresses = np.array(rows, np.int64) * self._stride + self._address
        if len(set(rows)) == len(rows):
            outputs = [each.copy() for each in kernel.run_stacked(addresses, 1, inputs)]
        else:
            outputs = self._run_in_groups(addresses, inputs)
        if kernel.can_fault and outputs[-1][:, 0].any():
            return kernel.until_fault(list(map(split, outputs)))
        return list(map(split, outputs[: len(outputs) - kernel.can_fault])), None

    def _run_in_groups(self, addresses: Array, inputs: Sequence[Array]) -> list[Array]:
        outputs: list[Array] = []
        for steps, places in _by_steps(addresses):
            given = [each.take(places, 0) for each in inputs]
            made = self._kernel.run_stacked(addresses[places[::steps]], steps, given)
            outputs = outputs or [np.empty((len(addresses), *x.shape[1:]), x.dtype) for x in made]
            for whole, part in zip(outputs, made, strict=True):
                whole[places] = part
        return outputs

    def _type_of_states(self, number: int, count: int) -> tuple[tuple[Any, ...], Any]:
        state = self._kernel.layout.signature.states[number]
        return (count, state.delay, *state.previous.shape), state.previous.dtype

    def _rings(
        self, number: int, rows: Sequence[int], values: Array
    ) -> Iterator[tuple[Array, tuple[Array, Array], Array]]:
        """As in a `Lane`, with an axis for the rows: a ring, its frames' order, and its values."""
        chosen, size = np.array(rows, np.intp)[:, None], values.itemsize
        steps = self._rows.view(np.int64)[chosen, _STEPS]
        for ring in self._kernel.layout.lane.rings if values.size else ():
            if ring.state == number:
                memory = self._rows[:, ring.start : ring.start + size * math.prod(ring.shape)]
                rings = memory.view(values.dtype).reshape(-1, *ring.shape)
                strides = values[0].nbytes, *(stride * size for stride in ring.strides)
                shape = len(values), *ring.shape
                frames = np.ndarray(shape, values.dtype, values, ring.offset * size, strides)
                yield rings, (chosen, (steps + np.arange(shape[1])) % shape[1]), frames

    def _allocate(self, rows: int) -> None:
        self._rows = aligned_bytes(rows * self._stride).reshape(rows, self._stride)
        self._address: int = self._rows.ctypes.data


def _by_steps(lanes: Array) -> Iterator[tuple[int, Array]]:
    """The lanes of one call all take the same number of steps, and their tokens lie lane by lane.

    For the lanes a, b, a, c, that makes one step at the places [1, 3], and two at [0, 2].
    """
    order = lanes.argsort(kind="stable")
    ordered = lanes[order]
    steps = ordered.searchsorted(ordered, "right") - ordered.searchsorted(ordered, "left")
    for count in set(steps.tolist()):
        yield count, order[steps == count]


def _stacked(tokens: Sequence[Any], view: Port) -> Array:
    try:
        return np.frombuffer(b"".join(tokens), view.dtype).reshape(len(tokens), *view.shape)
    except TypeError:  # one is not contiguous
        return np.stack(tokens)
