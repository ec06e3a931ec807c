"""A compiled routine, and the only door to its machine code.

The code never sees a caller's array. Tokens are checked and copied into the arena, and results are
copied out of it, each lane's into memory of its own: no token's `base` leads to another lane's.
"""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from dataflow.kernels.cpu import jit
from dataflow.kernels.cpu.image import Image
from dataflow.kernels.cpu.layout import WORD, CallLayout, RingLayout
from dataflow.kernels.cpu.memory import aligned_bytes, arena, typed_view
from dataflow.kernels.ir.instructions import Array, Tensor

Tokens: TypeAlias = Sequence[Sequence[Array]]
"""One lane's tokens: for each port, one for each step."""
ParallelFor: TypeAlias = Callable[[Callable[[], None]], None]
"""Runs some work on this thread and on any others that are free, and waits for those that began."""

_LEAST_SHARED_WORK = 24_000_000
"""Multiply-adds, or about half a millisecond, as a hand-off costs about 100 us."""
_LEAST_PARTS = 4
_MOST_JOINED_BYTES = 4096
_MOST_STEPS_COPIED_SINGLY = 4
_NAN_EVENTS = threading.Lock()


@attrs.frozen
class Fault:
    """A run-time check that a token failed, at the node `path`."""

    path: str
    message: str


class Lane:
    """One stream's parameters and states."""

    __slots__ = ("_kernel", "_memory", "address", "fault")

    def __init__(self, kernel: Kernel, memory: Array | None = None) -> None:
        self._kernel = kernel
        self._memory = aligned_bytes(kernel.layout.lane.size) if memory is None else memory
        self.address: int = self._memory.ctypes.data
        self.fault: Fault | None = None
        """Why the last call gave this lane fewer outputs than it had tokens, if it did."""

    @property
    def first_nan(self) -> int | None:
        """The number of the first state that was fed a NaN, if one was."""
        mark = int(self._header[0])
        return mark - 1 if mark else None

    def set_parameter(self, number: int, token: Array) -> None:
        view, start = self._kernel.parameters[number], self._kernel.layout.lane.parameters[number]
        _check([token], view)
        typed_view(self._memory, start, view.shape, view)[...] = token

    def get_state(self, number: int) -> list[Array]:
        """The values that the state holds, oldest first."""
        view, delay = self._kernel.states[number]
        values = np.empty((delay, *view.shape), view.dtype)
        for ring, frames in self._rings(number, values):
            frames[...] = ring[self._oldest_first(ring)]
        return split(values)

    def set_state(self, number: int, tokens: Sequence[Array]) -> None:
        view, delay = self._kernel.states[number]
        _check(tokens, view)
        values = np.empty((delay, *view.shape), view.dtype)
        values[...] = tokens
        for ring, frames in self._rings(number, values):
            ring[self._oldest_first(ring)] = frames
        if self.first_nan == number:
            self._header[0] = 0

    @property
    def _header(self) -> Array:
        return self._memory.view(np.int64)

    def _rings(self, number: int, values: Array) -> Iterator[tuple[Array, Array]]:
        """Each of a state's rings, and the part of its `values` that the ring holds."""
        view, _ = self._kernel.states[number]
        for ring in self._kernel.rings[number]:
            frames = Tensor(view.buffer, ring.offset, tuple(ring.shape), tuple(ring.strides))
            yield typed_view(self._memory, ring.start, ring.shape, view), frames.view_of(values)

    def _oldest_first(self, ring: Array) -> Array | slice:
        turns = int(self._header[1]) % len(ring)
        return np.roll(np.arange(len(ring)), -turns) if turns else slice(None)


class _Results:
    """Where a call leaves the tokens of one output, lane by lane."""

    def __init__(self, staged: Array) -> None:
        self.staged = staged
        self._slots: list[Array] = []
        """A view of each token so far used. Making one takes about as long as copying it."""

    def take(self, lanes: int, steps: int) -> list[list[Array]]:
        """A read-only copy of each lane's tokens."""
        staged, slots, count = self.staged, self._slots, lanes * steps
        starts = range(0, count, steps)
        if steps > _MOST_STEPS_COPIED_SINGLY:
            return [split(staged[start : start + steps].copy()) for start in starts]
        if len(slots) < count:
            slots += (staged[number, ...] for number in range(len(slots), count))
        tokens = [slot.copy() for slot in slots[:count]]
        for token in tokens:  # by position is twice as quick as `write=`
            token.setflags(False)  # type: ignore[call-arg]
        if steps == 1:
            return [[token] for token in tokens]
        return [tokens[start : start + steps] for start in starts]


class _ThreadBuffers(threading.local):
    """One thread's views of its arena, as one kernel lays it out."""

    def __init__(
        self, call: CallLayout, constants: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        block = arena(call.size)

        def staging(views: Sequence[Tensor], starts: Sequence[int]) -> list[Array]:
            pairs = zip(views, starts, strict=True)
            return [typed_view(block, at, (call.capacity, *view.shape), view) for view, at in pairs]

        entering, leaving = staging(inputs, call.inputs), staging(outputs, call.outputs)
        start = block.ctypes.data, block[: WORD * call.capacity].view(np.int64).data
        self.places = *start, entering, list(map(_Results, leaving))
        self.for_one_step = (
            (*map(ctypes.c_void_p, (start[0], constants)), ctypes.c_int64(1), ctypes.c_int64(1)),
            start[1],
            [(_first_place(each), each.shape[1:], each.dtype) for each in entering],
            [(each[0, ...].tobytes, each.shape[1:], each.dtype) for each in leaving],
        )


def _first_place(staged: Array) -> Array | memoryview:
    """A small token is staged as bytes. The weights have just emptied the processor's caches, and
    NumPy's own assignment has far more code to fetch."""
    first: Array = staged[0, ...]
    return first.reshape(-1).view(np.uint8).data if first.nbytes <= _MOST_JOINED_BYTES else first


class Kernel:
    """Any number of threads may run it at once, on different lanes."""

    def __init__(self, image: Image) -> None:
        routine = image.ports
        self._code, self._constants = jit.Code(image.code, image.target), image.constants
        self._constants_address: int = self._constants.ctypes.data
        self._unchecked_entry = self._code.unchecked_entry
        self.layout = layout = image.layout
        self.inputs, self.parameters = routine.inputs, routine.parameters
        self.states = [(state.previous, state.delay) for state in routine.states]
        self.rings: list[list[RingLayout]] = [[] for _ in self.states]
        for ring in layout.lane.rings:
            self.rings[ring.state].append(ring)
        self.most_steps = layout.call.capacity
        self._checks = routine.checks
        self.can_fault = bool(routine.checks)
        self.nan_events = 0
        """How many calls have turned some lane's state to NaN."""
        self._buffers = _ThreadBuffers(
            layout.call, self._constants_address, routine.inputs, routine.outputs
        )

    def run_one(self, lane: Lane, tokens: Tokens) -> list[list[Array]]:
        """`run` for one lane with one step, which is how a live stream mostly comes."""
        arguments, lanes, inputs, outputs = self._buffers.for_one_step
        port = 0
        for staged, shape, dtype in inputs:
            token = tokens[port][0]
            if token.shape != shape or token.dtype is not dtype:
                _check([token], self.inputs[port])
            if type(staged) is memoryview:
                staged[:] = token.tobytes()
            else:
                staged[...] = token
            port += 1  # noqa: SIM113 - a third of what `enumerate` costs
        lanes[0] = lane.address
        if self._unchecked_entry(*arguments):
            self._count_nan_event()
        results = []
        for read, shape, dtype in outputs:
            results.append([np.ndarray(shape, dtype, read())])  # over bytes, and so read-only
        return self._until_fault(lane, results) if self.can_fault else results

    def run(
        self,
        lanes: Sequence[Lane],
        tokens: Sequence[Tokens],
        parallel_for: ParallelFor | None = None,
    ) -> list[list[list[Array]]]:
        """Each lane's outputs. If any token is refused, no lane has changed."""
        counts = [len(ports[0]) for ports in tokens]
        if len(set(counts)) == 1 and 0 < sum(counts) <= self.most_steps:
            results = self._call(lanes, counts[0], self._gather(tokens, counts[0]), parallel_for)
        else:
            results = self._run_in_groups(lanes, tokens, counts, parallel_for)
        return list(map(self._until_fault, lanes, results)) if self.can_fault else results

    def run_stacked(self, lanes: Array, steps: int, inputs: Sequence[Array]) -> list[Array]:
        """One call on the lanes at these addresses. The next call overwrites its results."""
        address, addresses, entering, leaving = self._buffers.places
        count = len(lanes) * steps
        for staged, tokens in zip(entering, inputs, strict=True):
            staged[:count] = tokens
        addresses[: len(lanes)] = lanes.data
        if self._code.entry(address, self._constants_address, len(lanes), steps):
            self._count_nan_event()
        return [output.staged[:count] for output in leaving]

    def _run_in_groups(
        self,
        lanes: Sequence[Lane],
        tokens: Sequence[Tokens],
        counts: Sequence[int],
        parallel_for: ParallelFor | None,
    ) -> list[list[list[Array]]]:
        """The lanes of one call all take the same number of steps."""
        by_steps: dict[int, list[int]] = {}
        for number, steps in enumerate(counts):
            by_steps.setdefault(steps, []).append(number)
        calls = []
        for steps, numbers in by_steps.items():
            if not 0 < steps <= self.most_steps:
                raise ValueError(f"expected 1 to {self.most_steps} steps in a lane, got {steps}")
            most = self.most_steps // steps
            for start in range(0, len(numbers), most):
                group = numbers[start : start + most]
                calls.append((group, steps, self._gather([tokens[n] for n in group], steps)))
        results: list[Any] = [None] * len(lanes)
        for group, steps, columns in calls:
            outputs = self._call([lanes[number] for number in group], steps, columns, parallel_for)
            for number, ports in zip(group, outputs, strict=True):
                results[number] = ports
        return results

    def _until_fault(self, lane: Lane, results: list[list[Array]]) -> list[list[Array]]:
        outputs, lane.fault = self.until_fault(results)
        return outputs

    def until_fault(self, results: list[list[Array]]) -> tuple[list[list[Array]], Fault | None]:
        *outputs, verdicts = results
        for step, (number, actual) in enumerate(verdicts):
            if number:
                check = self._checks[number - 1]
                fault = Fault(check.path, check.message.replace("{}", str(actual)))
                return [tokens[:step] for tokens in outputs], fault
        return outputs, None

    def _gather(self, tokens: Sequence[Tokens], steps: int) -> list[list[Array]]:
        columns = []
        for port, view in enumerate(self.inputs):
            column = [token for ports in tokens for token in ports[port]]
            if len(column) != len(tokens) * steps:
                raise ValueError(f"expected {steps} tokens for each lane on input {port}")
            _check(column, view)
            columns.append(column)
        return columns

    def _call(
        self, lanes: Sequence[Lane], steps: int, columns: Tokens, parallel_for: ParallelFor | None
    ) -> list[list[list[Array]]]:
        address, addresses, inputs, outputs = self._buffers.places
        count = len(lanes) * steps
        for staged, column in zip(inputs, columns, strict=True):
            _stage(staged, column)
        struct.pack_into(f"{len(lanes)}q", addresses, 0, *[lane.address for lane in lanes])
        if (
            parallel_for is not None
            and len(lanes) > 1
            and count * self.layout.cost >= _LEAST_SHARED_WORK
        ):
            parallel_for(self._shared_work(address, len(lanes), steps))
        elif self._code.entry(address, self._constants_address, len(lanes), steps):
            self._count_nan_event()
        made = [output.take(len(lanes), steps) for output in outputs]
        if len(made) == 1:
            return [[tokens] for tokens in made[0]]
        return list(map(list, zip(*made, strict=True))) or [[] for _ in lanes]

    def _shared_work(self, address: int, lanes: int, steps: int) -> Callable[[], None]:
        """Threads take lanes as they come free, so one that has no core holds little up."""
        call, taken = self.layout.call, ctypes.c_int64()
        most = min(call.block_rows, -(-lanes // _LEAST_PARTS))
        whole_call = address, self._constants_address, lanes, steps

        def work() -> None:
            own_rows = self._buffers.places[0] + call.rows
            if self._code.shared_entry(*whole_call, own_rows, taken, most):
                self._count_nan_event()

        return work

    def _count_nan_event(self) -> None:
        with _NAN_EVENTS:
            self.nan_events += 1


def _check(tokens: Sequence[Array], view: Tensor) -> None:
    shape, dtype = view.shape, view.dtype
    for token in tokens:
        if token.shape != shape or (token.dtype is not dtype and token.dtype != dtype):
            raise TypeError(
                f"expected {dtype} of shape {shape}, got {token.dtype} of shape {token.shape}"
            )


def _stage(staged: Array, tokens: Sequence[Any]) -> None:
    """Joining checked tokens as bytes copies them twice, but takes far less time for each."""
    if 0 < tokens[0].nbytes <= _MOST_JOINED_BYTES:
        try:
            joined = b"".join(tokens)
        except TypeError:  # one is not contiguous
            pass
        else:
            staged.data.cast("B")[: len(joined)] = joined
            return
    staged[: len(tokens)] = tokens


def split(stacked: Array) -> list[Array]:
    stacked.setflags(write=False)
    return list(stacked) if stacked.ndim > 1 else [stacked[i, ...] for i in range(len(stacked))]
