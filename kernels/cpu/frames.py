"""Calls to a kernel whose sizes vary, or that takes large tokens by reference.

The machine code trusts its *frame*, so all that keeps it within its memory is done here, in
Python's integers, before anything is allocated: each symbol is read off an axis, the other axes
and the routine's bounds are checked, and the memory is added up. A token that fails stops its own
lane, and no other.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from dataflow.kernels.cpu.appending import Prefix, Storage, with_room
from dataflow.kernels.cpu.image import Image
from dataflow.kernels.cpu.kernel import TEAM_SIZE, Kernel, ParallelFor, Tokens, filled_in
from dataflow.kernels.cpu.lane import Fault, Lane, check
from dataflow.kernels.cpu.layout import Port
from dataflow.kernels.cpu.memory import LINE, ScratchPool, whole_lines
from dataflow.kernels.ir import sizes
from dataflow.kernels.ir.instructions import ERRORS, Array
from dataflow.kernels.ir.sizes import SizeError

MOST_TOKEN_BYTES = 4 << 30
"""For one token's scratch, results and states, in one region."""

_MOST_SIZE = 1 << 31
_MOST_CALL_BYTES = 256 << 20
_SCRATCH = ScratchPool()

_Shapes = tuple[tuple[int, ...], ...]


def load(image: Image) -> Kernel:
    return Kernel(image) if image.layout.frame is None else FramedKernel(image)


@attrs.frozen
class _Sizes:
    """All that follows from the shapes of a token and of its lane's parameters and states."""

    symbols: list[int]
    slots: list[int]
    """Where each starts in the token's scratch, and then where that ends."""
    results: _Shapes
    cost: int


@attrs.define
class _Token:
    lane: Lane
    outputs: list[list[Array]]
    given: Sequence[Any]
    sizes: _Sizes | Fault


class FramedKernel(Kernel):
    def __init__(self, image: Image) -> None:
        super().__init__(image)
        frame, signature = image.layout.frame, image.layout.signature
        assert frame is not None
        self.can_fault = True
        self._frame, self._signature = frame, signature
        self._held = {n: s for n, s in enumerate(signature.states) if s.previous.place is not None}
        previous = [state.previous for state in self._held.values()]
        self._given = [*signature.inputs, *signature.parameters, *previous]
        self._outputs = signature.outputs[: -1 if signature.checks else None]
        self._results = [*self._outputs, *(state.fed for state in self._held.values())]
        self._returned = {port.place for port in self._results}
        self._names = frame.symbols[: len(frame.symbols) - len(self._growing)]
        axes = [(dim, n, a) for n, p in enumerate(self._given) for a, dim in enumerate(p.shape)]
        self._axes = [each for each in axes if not sizes.is_fixed(each[0])]
        sources = {str(dim): (port, axis) for dim, port, axis in reversed(self._axes)}
        self._sources = [sources[name] for name in self._names[:-1]]
        self._evaluate = sizes.evaluator_of_groups(
            self._names,
            [
                [dim for dim, _, _ in self._axes],
                [bound.slack for bound in signature.bounds],
                [image.layout.cost],
                *frame.slots,
                *(port.shape for port in self._results),
            ],
        )
        self._cost = sizes.evaluator(self._names, [image.layout.cost])
        self._sizes_of = functools.lru_cache(256)(self._work_out)
        self._last_symbols = [0] * len(self._names)

    def cost_of(self, tokens: Sequence[Any]) -> int:
        """Sizes that only a state tells are taken to be as they last were, in any lane."""
        symbols, count = list(self._last_symbols), len(self.inputs)
        for number, (port, axis) in enumerate(self._sources):
            if port < count and axis < np.ndim(tokens[port]):
                symbols[number] = tokens[port].shape[axis]
        return self._cost(symbols)[0]

    def run_one(self, lane: Lane, tokens: Tokens, steps: int = 1) -> list[list[Array]]:
        return self.run([lane], [tokens])[0]

    def run(
        self,
        lanes: Sequence[Lane],
        tokens: Sequence[Tokens],
        parallel_for: ParallelFor | None = None,
    ) -> list[list[list[Array]]]:
        results: list[list[list[Array]]] = [[[] for _ in self._outputs] for _ in lanes]
        steps = []
        for lane, outputs, ports in zip(lanes, results, tokens, strict=True):
            lane.fault = None
            rows = zip(*ports, strict=True) if ports else [()]
            steps.append([(lane, outputs, inputs) for inputs in rows])
        # A state's shape is only known after the step before. Without any, all tokens go at once.
        has_states = self._signature.states
        rounds = itertools.zip_longest(*steps) if has_states else [itertools.chain(*steps)]
        workers = TEAM_SIZE if parallel_for and self.layout.splits else 1
        for round_ in rounds:
            ready = (
                self._token(lane, outputs, inputs, workers)
                for lane, outputs, inputs in filter(None, round_)
                if lane.fault is None
            )
            for group in self._calls(ready):
                self._run_group(group, parallel_for)
        return results

    @functools.cached_property
    def _growing(self) -> list[int]:
        return [number for number, state in self._held.items() if state.growth]

    def _token(
        self, lane: Lane, outputs: list[list[Array]], inputs: Sequence[Array], workers: int
    ) -> _Token:
        given = [*inputs, *lane.parameters, *map(lane.held.__getitem__, self._held)]
        try:
            for token, port in zip(inputs, self.inputs, strict=True):
                check([token], port)
        except TypeError as error:
            return _Token(lane, outputs, given, Fault(None, error))
        found = self._sizes_of(tuple([each.shape for each in given]), workers)
        if isinstance(found, _Sizes):
            self._last_symbols = found.symbols
            return _Token(lane, outputs, given, found)
        path, error_type, message = found
        return _Token(lane, outputs, given, Fault(path, error_type(message)))

    def _work_out(
        self, shapes: _Shapes, workers: int
    ) -> _Sizes | tuple[str | None, type[Exception], str]:
        symbols = [*(shapes[port][axis] for port, axis in self._sources), workers]
        if (largest := max(symbols)) > _MOST_SIZE:
            return None, MemoryError, f"expected sizes up to {_MOST_SIZE:,}, got {largest:,}"
        axes, slacks, (cost,), *rest = self._evaluate(symbols)
        for expected, (dim, port, axis) in zip(axes, self._axes, strict=True):
            if shapes[port][axis] != expected:
                return None, SizeError, self._disagreement(shapes, dim, port, axis, expected)
        for slack, bound in zip(slacks, self._signature.bounds, strict=True):
            if slack < 0 or (slack and bound.is_exact):
                message = filled_in(bound.message, bound.shown, self._named(symbols))
                return bound.path, ERRORS[bound.error], message
        count = len(self._frame.slots)
        # A line between slots, so that those of round sizes fall in different cache sets.
        slots = [0, *itertools.accumulate(whole_lines(max(each)) + LINE for each in rest[:count])]
        results = zip(rest[count:], self._results, strict=True)
        needed = slots[-1] + sum(math.prod(shape) * port.dtype.itemsize for shape, port in results)
        if needed > MOST_TOKEN_BYTES:
            message = (
                f"expected a token that needs at most {MOST_TOKEN_BYTES:,} bytes, but inputs of "
                f"shapes {list(shapes[: len(self.inputs)])} need {needed:,}; "
                "send shorter pieces, or reset a state that has grown"
            )
            return None, MemoryError, message
        return _Sizes(symbols, slots, tuple(rest[count:]), cost)

    def _disagreement(
        self, shapes: _Shapes, dim: sizes.Dim, port: int, axis: int, expected: int
    ) -> str:
        count = len(shapes) - len(self._held)
        ports = [*range(count), *(count + number for number in self._held)]
        names = [self.port_names[n] if self.port_names else f"input {n}" for n in ports]
        others = [
            f"axis {other_axis} of {names[other]}, of shape {shapes[other]}"
            for name, (other, other_axis) in zip(self._names, self._sources, strict=False)
            if name in sizes.symbols_in([dim])
        ]
        return (
            f"expected size {expected} on axis {axis} of {names[port]}, to agree with "
            f"{' and '.join(others)}, got shape {shapes[port]}; give tokens whose sizes agree"
        )

    def _named(self, symbols: Sequence[int]) -> dict[str, int]:
        return dict(zip(self._names, symbols, strict=True))

    def _calls(self, tokens: Iterator[_Token]) -> Iterator[list[_Token]]:
        group: list[_Token] = []
        scratch = 0
        for token in tokens:
            more = token.sizes.slots[-1] if isinstance(token.sizes, _Sizes) else 0
            if group and (len(group) == self.most_steps or scratch + more > _MOST_CALL_BYTES):
                yield group
                group, scratch = [], 0
            group.append(token)
            scratch += more
        if group:
            yield group

    def _run_group(self, group: Sequence[_Token], parallel_for: ParallelFor | None) -> None:
        """A lane's tokens are in order, and those after its first fault are dropped."""
        sound = [(t, t.sizes) for t in group if isinstance(t.sizes, _Sizes) and not t.lane.fault]
        made: dict[int, tuple[dict[int, Any], list[list[Array]]]] = {}
        if sound:
            try:
                made = self._run_sound(sound, parallel_for)
            except MemoryError as error:  # which comes before the code runs
                for token, _ in sound:
                    token.sizes = Fault(None, error)
        for token in group:
            if isinstance(token.sizes, Fault):
                token.lane.fault = token.lane.fault or token.sizes
            elif token.lane.fault is None:
                self._deliver(token, token.sizes, *made[id(token)])

    def _run_sound(
        self, tokens: Sequence[tuple[_Token, _Sizes]], parallel_for: ParallelFor | None
    ) -> dict[int, tuple[dict[int, Any], list[list[Array]]]]:
        scratch = _SCRATCH.take(sum(found.slots[-1] for _, found in tokens))
        start, frames, memories = scratch.ctypes.data, [], []
        for token, found in tokens:
            memories.append(memory := self._memory_of(token, found))
            capacities = [memory[self._held[n].fed.place].capacity for n in self._growing]
            addresses = [_address(memory[place]) for place in range(self._frame.places)]
            slots = [start + offset for offset in found.slots[:-1]]
            frames.append(np.array([*found.symbols, *capacities, *addresses, *slots], np.int64))
            start += found.slots[-1]
        by_value = [n for n, port in enumerate(self.inputs) if port.place is None]
        columns = [*([token.given[n] for token, _ in tokens] for n in by_value), frames]
        lanes, cost = [token.lane for token, _ in tokens], sum(found.cost for _, found in tokens)
        copied = self._call(lanes, 1, columns, parallel_for, cost)
        _SCRATCH.give_back(scratch)
        return {
            id(t): pair
            for (t, _), pair in zip(tokens, zip(memories, copied, strict=True), strict=True)
        }

    def _memory_of(self, token: _Token, found: _Sizes) -> dict[Any, Any]:
        """The array or the storage for each address that the frame is to have."""
        memory: dict[Any, Any] = {}
        shapes = found.results[len(self._outputs) :]
        for (number, state), shape in zip(self._held.items(), shapes, strict=True):
            if state.growth:
                axis = state.growth.axis
                storage = with_room(token.lane.held[number], axis, shape[axis], number)
                memory[state.previous.place] = memory[state.fed.place] = storage
        for port, array in zip(self._given, token.given, strict=True):
            if port.place is not None and port.place not in memory:
                # A result may be the same memory, so its giver must not be able to change it.
                is_kept = port.place in self._returned and array.flags.writeable
                memory[port.place] = np.array(array, order="C", copy=is_kept or None)
        for port, shape in zip(self._results, found.results, strict=True):
            if port.place is not None and port.place not in memory:
                memory[port.place] = np.empty(shape, port.dtype)
        return memory

    def _deliver(
        self, token: _Token, found: _Sizes, memory: dict[Any, Any], copied: list[list[Array]]
    ) -> None:
        lane = token.lane
        if self._signature.checks and (verdict := copied.pop()[0])[0]:
            lane.fault = self._failed(verdict, self._named(found.symbols))
            return
        values, shapes = iter(copied), iter(found.results)
        for port, outputs, shape in zip(self._outputs, token.outputs, shapes, strict=False):
            outputs.append(next(values)[0] if port.place is None else _result(memory, port, shape))
        for (number, state), shape in zip(self._held.items(), shapes, strict=True):
            if state.growth:
                lane.held[number] = Prefix(memory[state.fed.place], shape)
            else:
                lane.held[number] = _result(memory, state.fed, shape)


def _address(memory: Array | Storage) -> int:
    return memory.address if isinstance(memory, Storage) else int(memory.ctypes.data)


def _result(memory: dict[Any, Array], port: Port, shape: tuple[int, ...]) -> Array:
    """It may be an input, or another result, in another shape."""
    array = memory[port.place]
    array.setflags(write=False)
    return array if array.shape == shape else array.reshape(shape)
