"""One stream's parameters and states in a kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from dataflow.kernels.cpu.appending import Prefix
from dataflow.kernels.cpu.layout import Layout, Port
from dataflow.kernels.cpu.memory import aligned_bytes
from dataflow.kernels.ir.instructions import Array


@attrs.frozen
class Fault:
    """Why a token was refused, and at which node if that is known."""

    path: str | None
    error: Exception


class Lane:
    """What is passed by value lies in its memory. Of the rest it holds arrays that never change."""

    __slots__ = ("_layout", "_memory", "address", "fault", "held", "parameters")

    def __init__(self, layout: Layout, memory: Array | None = None) -> None:
        self._layout = layout
        self._memory = aligned_bytes(layout.lane.size) if memory is None else memory
        self.address: int = self._memory.ctypes.data
        self.parameters: list[Any] = [None] * len(layout.signature.parameters)
        self.held: dict[int, Array | Prefix] = {}
        """The states that are passed by reference, by number."""
        self.fault: Fault | None = None
        """Why the last call gave this lane fewer outputs than it had tokens, if it did."""

    @property
    def first_nan(self) -> int | None:
        """The number of the first state that was fed a NaN, if one was."""
        mark = int(self._header[0])
        return mark - 1 if mark else None

    def take_over(self, other: Lane) -> None:
        """Become a copy of it. A step on either changes nothing of the other."""
        self._memory[:] = other._memory
        self.parameters, self.held = list(other.parameters), dict(other.held)

    def set_parameter(self, number: int, token: Array) -> None:
        """The same token again costs nothing."""
        if token is self.parameters[number]:
            return
        ports = self._layout.signature.parameters
        check([token], port := ports[number])
        if port.place is None:
            start = self._layout.lane.parameters[sum(p.place is None for p in ports[:number])]
            np.ndarray(token.shape, port.dtype, self._memory, start)[...] = token
        self.parameters[number] = token

    def get_state(self, number: int) -> list[Array]:
        """The values that the state holds, oldest first."""
        if (held := self.held.get(number)) is not None:
            return [held.view() if isinstance(held, Prefix) else held]
        values = self._values(number)
        for ring, frames in self._rings(number, values):
            frames[...] = ring[self._oldest_first(ring)]
        return split(values)

    def set_state(self, number: int, tokens: Sequence[Array]) -> None:
        check(tokens, port := self._layout.signature.states[number].previous)
        if port.place is not None:
            (token,) = tokens
            self.held[number] = split(np.array([token]))[0] if token.flags.writeable else token
        else:
            values = self._values(number)
            values[...] = tokens
            for ring, frames in self._rings(number, values):
                ring[self._oldest_first(ring)] = frames
        if self.first_nan == number:
            self._header[0] = 0

    @property
    def _header(self) -> Array:
        return self._memory[:8].view(np.int64)

    def _values(self, number: int) -> Array:
        state = self._layout.signature.states[number]
        return np.empty((state.delay, *state.previous.shape), state.previous.dtype)

    def _rings(self, number: int, values: Array) -> Iterator[tuple[Array, Array]]:
        """Each of a state's rings, and the part of its `values` that the ring holds."""
        size = values.itemsize
        for ring in self._layout.lane.rings if values.size else ():
            if ring.state == number:
                strides = [stride * size for stride in ring.strides]
                part = np.ndarray(ring.shape, values.dtype, values, ring.offset * size, strides)
                yield np.ndarray(ring.shape, values.dtype, self._memory, ring.start), part

    def _oldest_first(self, ring: Array) -> Array | slice:
        turns = int(self._memory[8:16].view(np.int64)[0]) % len(ring)
        return np.roll(np.arange(len(ring)), -turns) if turns else slice(None)


def check(tokens: Sequence[Array], port: Port) -> None:
    shape, dtype = port.shape, port.dtype
    for token in tokens:
        is_other = token.shape != shape and not _may_fit(token.shape, port)
        if is_other or (token.dtype is not dtype and token.dtype != dtype):
            shown = tuple(size if isinstance(size, int) else None for size in shape)
            raise TypeError(
                f"expected {dtype} of shape {shown}, got {token.dtype} of shape {token.shape}"
            )


def _may_fit(shape: Sequence[int], port: Port) -> bool:
    pairs = zip(shape, port.shape, strict=False)
    return len(shape) == len(port.shape) and all(type(b) is not int or a == b for a, b in pairs)


def split(stacked: Array) -> list[Array]:
    stacked.setflags(write=False)
    return list(stacked) if stacked.ndim > 1 else [stacked[i, ...] for i in range(len(stacked))]
