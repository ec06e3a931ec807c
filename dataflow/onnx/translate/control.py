"""Operators that own bodies. What constants decide is resolved here, and the rest when it runs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from dataflow import flow, ops
from dataflow.flow.control.building import MAX_ITERATIONS
from dataflow.graph.folding import fold
from dataflow.graph.operator import constant
from dataflow.graph.value import Value
from dataflow.onnx import limits
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.registry import (
    Operand,
    Tensors,
    moved,
    translates,
    unsupported,
)

Call: TypeAlias = Callable[..., list[Any]]

_MOST_UNROLLED = 64
"""An unrolled loop knows its iteration number, so slices by it keep their fixed shapes."""


def _tensors_only(operands: Sequence[Operand]) -> tuple[Value, ...]:
    if any(isinstance(each, Tensors) for each in operands):
        raise unsupported("a sequence whose length depends on the tokens")
    return tuple(each for each in operands if isinstance(each, Value))


@translates("If")
def _if(node: OnnxNode, condition: Value, *, then_branch: Call, else_branch: Call) -> Any:
    if (decided := fold(condition)) is not None:
        return then_branch() if decided.item() else else_branch()
    return flow.cond(
        condition,
        lambda: _tensors_only(then_branch()),
        lambda: _tensors_only(else_branch()),
        varying_shapes=True,
    )


@translates("Scan")
def _scan(
    node: OnnxNode,
    *operands: Value,
    body: Call,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Sequence[Value]:
    def step(state: tuple[Value, ...], rows: tuple[Value, ...]) -> Any:
        results = _tensors_only(body(*state, *rows))
        return results[: len(state)], results[len(state) :]

    layouts: Any = functools.partial(itertools.zip_longest, fillvalue=0)
    carried = len(operands) - num_scan_inputs
    inputs = layouts(operands[carried:], scan_input_axes, scan_input_directions)
    xs = tuple(_directed(moved(x, axis, 0), backwards) for x, axis, backwards in inputs)
    last, ys = flow.scan(step, operands[:carried], xs, varying_shapes=True)
    outputs = layouts(ys, scan_output_axes, scan_output_directions)
    return [*last, *(moved(_directed(y, backwards), 0, axis) for y, axis, backwards in outputs)]


def _directed(x: Value, backwards: int) -> Value:
    return x[::-1] if backwards else x


class _MayStop(Exception):
    """A loop's condition is not always true."""


@attrs.frozen
class _Loop:
    """Three ways to build a Loop. The first two give None where they do not apply."""

    body: Call
    count: Value | None
    condition: Value | None
    initial: tuple[Operand, ...]

    def step(self, number: Value, state: Sequence[Operand]) -> tuple[Value, list[Any], list[Any]]:
        """Whether to go on, the next state, and the rows to stack."""
        goes_on, *results = self.body(number, constant(True), *state)
        heeded = constant(True) if self.condition is None else goes_on
        return heeded, results[: len(state)], results[len(state) :]

    @property
    def first_condition(self) -> Value:
        return constant(True) if self.condition is None else self.condition

    def unrolled(self, rounds: int) -> list[Operand] | None:
        most = limits.NODES if any(isinstance(x, Tensors) for x in self.initial) else _MOST_UNROLLED
        goes_on, state, rows = self.first_condition, list(self.initial), []
        for number in range(rounds):
            if (decided := fold(goes_on)) is None or number == most:
                return None
            if not decided.item():
                break
            goes_on, state, row = self.step(constant(number, np.int64), state)
            rows.append(row)
        return [*state, *map(ops.stack, zip(*rows, strict=True))] if rows else None

    def scanned(self, rounds: int) -> list[Operand] | None:
        def step(state: tuple[Value, ...], _: None) -> Any:
            goes_on, results, row = self.step(state[0], state[1:])
            if not fold(goes_on):
                raise _MayStop
            return (state[0] + 1, *_tensors_only(results)), _tensors_only(row)

        if not fold(self.first_condition) or any(isinstance(x, Tensors) for x in self.initial):
            return None
        try:
            start = (constant(0, np.int64), *self.initial)
            last, ys = flow.scan(step, start, length=rounds, varying_shapes=True)
        except _MayStop:
            return None
        return [*last[1:], *ys]

    def repeated(self, stacked: int) -> list[Operand]:
        def goes_on(number: Value, flag: Value, *_: Any) -> Value:
            return flag if self.count is None else flag & (number < self.count.reshape(()))

        def step(number: Value, _: Value, state: Any, stacks: Any) -> Any:
            flag, results, row = self.step(number, state)
            grown = (ops.concatenate([s, y[None]]) for s, y in zip(stacks, row, strict=True))
            return number + 1, flag.reshape(()), _tensors_only(results), tuple(grown)

        zero, initial = constant(0, np.int64), _tensors_only(self.initial)
        # The first iteration's rows, of which none is kept, give the stacks their types.
        samples = self.step(zero, initial)[2] if stacked else []
        start = zero, self.first_condition.reshape(()), initial, tuple(map(_no_rows, samples))
        *_, state, stacks = flow.while_loop(goes_on, step, *start, varying_shapes=True)
        return [*state, *stacks]


def _no_rows(sample: Value) -> Value:
    if sample.type.is_fixed:
        return constant(np.empty((0, *sample.type.sizes), sample.dtype))
    return sample[None][:0]


@translates("Loop")
def _loop(
    node: OnnxNode,
    count: Value | None = None,
    condition: Value | None = None,
    *initial: Operand,
    body: Call,
) -> Sequence[Operand]:
    loop = _Loop(body, count, condition, initial)
    limit = np.array(np.iinfo(np.int64).max) if count is None else fold(count)
    made = None
    if limit is not None:
        rounds = max(int(limit.item()), 0)
        if rounds == 0 or _MOST_UNROLLED < rounds <= MAX_ITERATIONS:
            made = loop.scanned(rounds)
        made = made or loop.unrolled(rounds)
    return made or loop.repeated(len(node.outputs) - len(initial))
