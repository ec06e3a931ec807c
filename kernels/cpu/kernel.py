"""A compiled routine, and the only door to its machine code.

Here tokens are passed by value: they are checked and copied into the arena, and results are copied
out of it, each lane's into memory of its own. No token's `base` leads to another lane's.
`frames.py` adds those that are passed by reference.
"""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from dataflow.kernels.cpu import jit
from dataflow.kernels.cpu.image import Image
from dataflow.kernels.cpu.lane import Fault, Lane, check, split
from dataflow.kernels.cpu.layout import WORD, CallLayout, Port
from dataflow.kernels.cpu.memory import Arena, aligned_bytes
from dataflow.kernels.cpu.weights import linked
from dataflow.kernels.ir import sizes
from dataflow.kernels.ir.instructions import ERRORS, INT64, Array, Shape
from dataflow.kernels.ir.sizes import Dim

Tokens: TypeAlias = Sequence[Sequence[Array]]
"""One lane's tokens: for each port, one for each step."""
ParallelFor: TypeAlias = Callable[[Callable[[], None]], None]
"""Runs some work on this thread and on any others that are free, and waits for those that began."""

TEAM_SIZE = min(os.cpu_count() or 1, 16)
"""The most threads that work on one token."""
FEW_STEPS = 4
"""Up to so many tokens of a lane are quicker to copy one by one."""

_TEAM_BYTES = 192
_LEAST_SHARED_WORK = 24_000_000
"""Multiply-adds, or about half a millisecond, as a hand-off costs about 100 us."""
_LEAST_PARTS = 4
_REUSE = 2
"""Multiply-adds for each byte of weights, past which reading them is no longer the bound."""
_MOST_JOINED_BYTES = 4096
_NAN_EVENTS = threading.Lock()
_ARENA = Arena()


class _Results:
    """Where a call leaves the tokens of one output, lane by lane."""

    def __init__(self, staged: Array) -> None:
        self.staged = staged
        self._readers: list[Callable[[], bytes]] = []
        """One for each token so far used. Making one takes about as long as calling it."""

    def readers(self, count: int) -> list[Callable[[], bytes]]:
        """Each gives a token's bytes. An array over those is read-only from the start."""
        for number in range(len(self._readers), count):
            self._readers.append(self.staged[number, ...].tobytes)
        return self._readers[:count]

    def take(self, lanes: int, steps: int) -> list[list[Array]]:
        """A read-only copy of each lane's tokens."""
        staged, count = self.staged, lanes * steps
        starts, shape, dtype = range(0, count, steps), staged.shape[1:], staged.dtype
        if steps > FEW_STEPS:
            return [split(staged[start : start + steps].copy()) for start in starts]
        if steps == 1:
            return [[np.ndarray(shape, dtype, read())] for read in self.readers(count)]
        tokens = [np.ndarray(shape, dtype, read()) for read in self.readers(count)]
        return [tokens[start : start + steps] for start in starts]


class _ThreadBuffers(threading.local):
    """One thread's views of its arena, as one kernel lays it out."""

    def __init__(
        self, call: CallLayout, constants: int, inputs: Sequence[Port], outputs: Sequence[Port]
    ) -> None:
        block = _ARENA.take(call.size)

        def staging(views: Sequence[Port], starts: Sequence[int]) -> list[Array]:
            pairs = zip(views, starts, strict=True)
            return [np.ndarray((call.capacity, *p.shape), p.dtype, block, at) for p, at in pairs]

        address, lanes = block.ctypes.data, block[: WORD * call.capacity].view(np.int64).data
        entering = staging(inputs, call.inputs)
        leaving = list(map(_Results, staging(outputs, call.outputs)))
        self.places = address, lanes, entering, leaving

        def lone_call(steps: int) -> Any:
            return (
                (*map(ctypes.c_void_p, (address, constants)), *map(ctypes.c_int64, (1, steps))),
                lanes,
                [
                    (port, step, _place(staged[step, ...]), staged.shape[1:], staged.dtype)
                    for port, staged in enumerate(entering)
                    for step in range(steps)
                ],
                [
                    (each.readers(steps), each.staged.shape[1:], each.staged.dtype)
                    for each in leaving
                ],
            )

        self.lone_call = functools.cache(lone_call)
        """All that is the same in each call on one lane with so many steps."""


def _place(staged: Array) -> Array | memoryview:
    """A small token is staged as bytes. The weights have just emptied the processor's caches, and
    NumPy's own assignment has far more code to fetch."""
    return staged.reshape(-1).view(np.uint8).data if staged.nbytes <= _MOST_JOINED_BYTES else staged


class Kernel:
    """Any number of threads may run it at once, on different lanes."""

    def __init__(self, image: Image) -> None:
        self.layout = layout = image.layout
        self._code, self._weights = jit.Code(image.code, image.target), image.weights
        self._constants = linked(image.constants, image.weights)
        self._constants_address: int = self._constants.ctypes.data
        self._unchecked_entry = self._code.unchecked_entry
        signature = layout.signature
        self.inputs, self.parameters = signature.inputs, signature.parameters
        self.port_names: Sequence[str] = ()
        """What errors call its inputs, its parameters and its states."""
        self.most_steps = layout.call.capacity
        self.can_fault = bool(signature.checks)
        self.nan_events = 0
        """How many calls have turned some lane's state to NaN."""
        self._typical_cost = sizes.typical(layout.cost)
        inputs, outputs = (
            [port for port in ports if port.place is None]
            for ports in (signature.inputs, signature.outputs)
        )
        inputs += [Port(INT64, (layout.frame.words,))] if layout.frame else []
        self._buffers = _ThreadBuffers(layout.call, self._constants_address, inputs, outputs)

    def new_lane(self) -> Lane:
        return Lane(self.layout)

    def cost_of(self, tokens: Sequence[Any]) -> int:
        """Of a step on these tokens, one for each input, in multiply-adds."""
        return self._typical_cost

    def run_one(self, lane: Lane, tokens: Tokens, steps: int = 1) -> list[list[Array]]:
        """`run` for one lane with a few steps, which is how a live stream mostly comes."""
        arguments, lanes, inputs, outputs = self._buffers.lone_call(steps)
        for port, step, staged, shape, dtype in inputs:
            token = tokens[port][step]
            if token.shape != shape or token.dtype is not dtype:
                check([token], self.inputs[port])
            if type(staged) is memoryview:
                staged[:] = token.tobytes()
            else:
                staged[...] = token
        lanes[0] = lane.address
        if self._unchecked_entry(*arguments):
            self._count_nan_event()
        results: list[list[Array]] = []
        for readers, shape, dtype in outputs:
            results.append(made := [])
            for read in readers:
                made.append(np.ndarray(shape, dtype, read()))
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
        for step, verdict in enumerate(verdicts):
            if verdict[0]:
                return [tokens[:step] for tokens in outputs], self._failed(verdict, {})
        return outputs, None

    def _failed(self, verdict: Array, symbols: Mapping[str, int]) -> Fault:
        number, actual = verdict.tolist()
        failed = self.layout.signature.checks[number - 1]
        message = filled_in(failed.message, [actual, *failed.shown], symbols)
        return Fault(failed.path, ERRORS[failed.error](message))

    def _gather(self, tokens: Sequence[Tokens], steps: int) -> list[list[Array]]:
        columns = []
        for port, view in enumerate(self.inputs):
            column = [token for ports in tokens for token in ports[port]]
            if len(column) != len(tokens) * steps:
                raise ValueError(f"expected {steps} tokens for each lane on input {port}")
            check(column, view)
            columns.append(column)
        return columns

    def _call(
        self,
        lanes: Sequence[Lane],
        steps: int,
        columns: Tokens,
        parallel_for: ParallelFor | None,
        cost: int | None = None,
    ) -> list[list[list[Array]]]:
        address, addresses, inputs, outputs = self._buffers.places
        for staged, column in zip(inputs, columns, strict=True):
            _stage(staged, column)
        struct.pack_into(f"{len(lanes)}q", addresses, 0, *[lane.address for lane in lanes])
        if parallel_for is not None and (
            work := self._work_for_threads(address, len(lanes), steps, cost)
        ):
            parallel_for(work)
        elif self._code.entry(address, self._constants_address, len(lanes), steps):
            self._count_nan_event()
        made = [output.take(len(lanes), steps) for output in outputs]
        if len(made) == 1:
            return [[tokens] for tokens in made[0]]
        return list(map(list, zip(*made, strict=True))) or [[] for _ in lanes]

    def _work_for_threads(
        self, address: int, lanes: int, steps: int, cost: int | None
    ) -> Callable[[], None] | None:
        """Threads share out the lanes if each then reads few weights, and else each large step."""
        layout = self.layout
        cost = lanes * steps * self._typical_cost if cost is None else cost
        if cost + 2 * layout.weight_bytes * layout.splits < _LEAST_SHARED_WORK:
            return None
        has_many = lanes >= _LEAST_PARTS and cost >= _LEAST_PARTS * layout.weight_bytes * _REUSE
        if layout.splits and not has_many:
            return self._team_work(address, lanes, steps)
        return self._shared_work(address, lanes, steps) if lanes > 1 else None

    def _team_work(self, address: int, lanes: int, steps: int) -> Callable[[], None]:
        team = aligned_bytes(_TEAM_BYTES)
        whole_call = address, self._constants_address, lanes, steps

        def work() -> None:
            if self._code.team_entry(*whole_call, team.ctypes.data, TEAM_SIZE):
                self._count_nan_event()

        return work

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


def filled_in(message: str, shown: Sequence[Dim | Shape], symbols: Mapping[str, int]) -> str:
    def value(each: Dim | Shape) -> object:
        if isinstance(each, tuple):
            return tuple(map(value, each))
        return sizes.substitute(each, symbols)

    return message.format(*map(value, shown))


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
