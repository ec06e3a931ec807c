"""Loop: unrolled if it is short, a scan if its count is known, and otherwise a while loop.

Which of these will do shows only as the body is translated, so a way may be tried and dropped.
Loops nest, and each level would multiply that waste, so what a try shows is kept as a `_Lesson`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from dataflow import flow, ops
from dataflow.errors import GraphError
from dataflow.flow.control.building import MAX_ITERATIONS
from dataflow.graph.folding import fold
from dataflow.graph.node import Value
from dataflow.graph.operator import CONSTANT, constant
from dataflow.graph.types import TokenType
from dataflow.onnx import limits
from dataflow.onnx.model import OnnxNode, token_type
from dataflow.onnx.translate.control import failures, tensors_only
from dataflow.onnx.translate.registry import (
    Operand,
    Progress,
    Subgraph,
    Tensors,
    Undecided,
    translates,
    unsupported,
)

_MOST_UNROLLED = 64
"""An unrolled loop knows its iteration number, so slices by it keep their fixed shapes."""
_NESTED_BUDGET = 500
"""The nodes that a loop may unroll to, if there is a loop in it."""
_ENDLESS = np.iinfo(np.int32).max
"""Exporters give at least this count to a loop that only its condition ends."""


@attrs.define
class _Lesson:
    must_unroll: bool
    """Its body needs a sequence or its iteration number on import, so no budget applies."""
    unrolls: bool = True
    scans: bool = True
    rows: list[TokenType] = attrs.Factory(list)
    """The types of what it stacks."""


class _Retry(Exception):
    """The body is not as was assumed, and the lesson now says so."""


@attrs.frozen
class _LoopTranslator:
    """Three ways to build a Loop. The first two give None where they do not apply."""

    body: Subgraph
    count: Value | None
    condition: Value
    initial: tuple[Operand, ...]
    lesson: _Lesson

    def built(self, rounds: int | None) -> list[Operand]:
        if rounds is None:
            return self._repeated()
        try:
            made = self._scanned(rounds) if rounds > _MOST_UNROLLED else None
            return made or self._unrolled(rounds) or self._scanned(rounds) or self._repeated()
        except Undecided:
            if self.lesson.must_unroll:
                raise
            self.lesson.must_unroll = self.lesson.unrolls = True
            return self._unrolled(rounds) or self._repeated()

    def idle(self, enters: Value, misfit: GraphError) -> Sequence[Operand]:
        """For a body that cannot run. Only the file can tell what it would have stacked."""
        rows = _stated_rows(self.body, len(self.initial))
        if fold(enters) or not all(row.is_array for row in rows):
            raise misfit
        results = tensors_only([*self.initial, *map(_no_rows, rows)])
        made: Sequence[Operand] = flow.cond(
            enters, lambda: failures(enters, misfit, results), lambda: results
        )
        return made

    def _step(self, number: Value, state: Sequence[Operand]) -> tuple[Value, list[Any], list[Any]]:
        """Whether to go on, the next state, and the rows to stack."""
        body = self.body.body
        given = (
            x[None] if token_type(body.declared[name]).shape else x  # it may be declared as [1]
            for x, name in zip((number, constant(True)), body.inputs, strict=False)
        )
        goes_on, *results = self.body(*given, *state)
        return goes_on, results[: len(state)], results[len(state) :]

    def _unrolled(self, rounds: int) -> list[Operand] | None:
        if not self.lesson.unrolls:
            return None
        goes_on, state, rows = self.condition, list(self.initial), []
        before = attrs.evolve(self.body.progress)
        for number in range(rounds):
            if (decided := fold(goes_on)) is not None and not decided.item():
                break
            is_steady = goes_on.node.operator is CONSTANT and rounds < _ENDLESS
            planned = rounds if is_steady else number + 1
            if decided is None or (number and not self._affords(before, number, planned)):
                self.lesson.unrolls = False
                return None
            goes_on, state, row = self._step(constant(number, np.int64), state)
            rows.append(row)
        return [*state, *map(ops.stack, zip(*rows, strict=True))] if rows else None

    def _affords(self, before: Progress, done: int, planned: int) -> bool:
        """Whether the budget has room for `planned` iterations like the `done` so far."""
        now = self.body.progress
        cost = (now.nodes - before.nodes) * planned // done
        if self.lesson.must_unroll:
            limits.check_nodes(before.nodes + max(cost, planned))
            return True
        room = _NESTED_BUDGET if now.loops > before.loops else limits.NODES // 2 - before.nodes
        return planned <= _MOST_UNROLLED and cost <= room

    def _scanned(self, rounds: int) -> list[Operand] | None:
        def step(state: tuple[Value, ...], _: None) -> Any:
            goes_on, results, row = self._step(state[0], state[1:])
            if rounds and not fold(goes_on):
                self.lesson.scans = False
                raise _Retry
            if rounds > MAX_ITERATIONS:
                raise unsupported(f"a loop of more than {MAX_ITERATIONS:,} iterations")
            return (state[0] + 1, *tensors_only(results)), tensors_only(row)

        if self.lesson.must_unroll or not self.lesson.scans:
            return None
        if rounds and not fold(self.condition):
            return None
        try:
            start = (constant(0, np.int64), *self.initial)
            last, ys = flow.scan(step, start, length=rounds, varying_shapes=True)
        except _Retry:
            return None
        return [*last[1:], *ys]

    def _repeated(self) -> list[Operand]:
        def goes_on(number: Value, flag: Value, *_: Any) -> Value:
            return flag if self.count is None else flag & (number < self.count)

        def step(number: Value, _: Value, state: Any, stacks: Any) -> Any:
            flag, results, row = self._step(number, state)
            types = [y.type for y in tensors_only(row)]
            if not traces and types != self.lesson.rows:
                self.lesson.rows = types
                raise _Retry
            traces.append(types)  # later ones have wider types, to which the stacks widen too
            grown = (_with_row(*each, number) for each in zip(stacks, row, strict=True))
            return number + 1, flag.reshape(()), tensors_only(results), tuple(grown)

        traces: list[list[TokenType]] = []
        start = constant(0, np.int64), self.condition, tensors_only(self.initial)
        stated = _stated_rows(self.body, len(self.initial))
        while True:
            with contextlib.suppress(_Retry):
                empty = tuple(map(_growable, self.lesson.rows, stated))
                *_, state, stacks = flow.while_loop(
                    goes_on, step, *start, empty, varying_shapes=True
                )
                return [*state, *stacks]


def _stated_rows(subgraph: Subgraph, carried: int) -> list[TokenType]:
    body = subgraph.body
    return [token_type(body.declared[name]) for name in body.outputs[1 + carried :]]


def _no_rows(row: TokenType) -> Value:
    return constant(np.empty((0, *(row.sizes if row.shape else ())), row.dtype))


def _growable(row: TokenType, stated: TokenType) -> Value:
    """No rows, with the type of any number. The loop then need not be traced again to widen it."""
    sizes = (1,) if row.shape is None else [1 if size is None else size for size in row.shape]
    one_row = ops.broadcast_to(constant(0, row.dtype), (1, *sizes))
    none = _no_rows(stated if stated.is_fixed and row.admits(stated) else row)
    made: Value = flow.cond(True, lambda: none, lambda: one_row, varying_shapes=True)
    return made


def _with_row(stack: Value, row: Value, number: Value) -> Value:
    def grown() -> Value:
        return ops.concatenate([stack, row[None]])

    if row.type.is_fixed:
        return grown()
    made: Value = flow.cond(number == 0, lambda: row[None], grown, varying_shapes=True)
    return made


@translates("Loop")
def _loop(
    node: OnnxNode,
    count: Value | None = None,
    condition: Value | None = None,
    *initial: Operand,
    body: Subgraph,
) -> Sequence[Operand]:
    """As in onnxruntime, the body's condition counts even if the node is given none."""
    count = None if count is None else count.reshape(())
    first = constant(True) if condition is None else condition.reshape(())
    limit, decided = np.array(_ENDLESS) if count is None else fold(count), fold(first)
    rounds = None if limit is None else max(int(limit), 0)
    if decided is not None and not decided:
        rounds = 0
    if rounds == 0 and all(row.is_fixed for row in _stated_rows(body, len(initial))):
        return [*initial, *map(_no_rows, _stated_rows(body, len(initial)))]
    body.progress.loops += 1
    fresh = _Lesson(must_unroll=any(isinstance(x, Tensors) for x in initial))
    lesson = body.progress.lessons.setdefault((node.proto.SerializeToString(), rounds), fresh)
    loop = _LoopTranslator(body, count, first, initial, lesson)
    try:
        return loop.built(rounds)
    except GraphError as misfit:
        if isinstance(misfit, limits.Unsupported):
            raise
        return loop.idle(first if count is None else first & (count > 0), misfit)
