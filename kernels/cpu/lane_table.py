"""Many lanes of one kernel, as the rows of one block of memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dataflow.kernels.cpu.kernel import Kernel, Tokens
from dataflow.kernels.cpu.lane import Fault, Lane, split
from dataflow.kernels.cpu.layout import Port
from dataflow.kernels.cpu.memory import aligned_bytes, whole_lines
from dataflow.kernels.ir.instructions import Array

_LEAST_ROWS = 16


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
