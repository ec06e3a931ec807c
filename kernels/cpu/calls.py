"""Each step as a function, and the calls that run a list of them on the rows of a block."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import attrs

from dataflow.kernels.cpu.addressing import FOLLOWING, TEAM, Argument, Rows, type_of
from dataflow.kernels.cpu.layout import WORD
from dataflow.kernels.cpu.llvm_text import Function, Integer
from dataflow.kernels.cpu.loops import row_writer, write_loop, write_scatter
from dataflow.kernels.cpu.matmul import write_product
from dataflow.kernels.cpu.scheduling import Schedule
from dataflow.kernels.cpu.target import Target
from dataflow.kernels.cpu.team import JOB
from dataflow.kernels.cpu.weights import Pool
from dataflow.kernels.ir import sizes
from dataflow.kernels.ir.instructions import Buffer, Product, Repeat, Scatter, Tensor
from dataflow.kernels.passes.steps import FusedProduct, Loop, Step, Tiled
from dataflow.kernels.passes.tiling import WORKER

CLOCK = "call i64 @llvm.readcyclecounter()"

_CALLS_PER_FUNCTION = 64
"""LLVM's time grows faster than the length of a function."""
_TINY = 4


@attrs.frozen
class ProfileCounter:
    """One timed step. At `offset` among the constants it adds up its clock ticks, then its runs."""

    path: str
    is_product: bool
    offset: int


@attrs.frozen
class Caller:
    """A function that calls steps, on `rows` rows from `row`. It has `%constants`."""

    code: Function
    row: str
    rows: Integer
    team: str = "null"
    cursors: dict[Buffer, str] = attrs.Factory(dict)
    indices: dict[str, str] = attrs.Factory(dict)


class Calls:
    def __init__(
        self, schedule: Schedule, target: Target, pool: Pool, counters: list[ProfileCounter] | None
    ) -> None:
        self._schedule, self._target, self._pool, self._counters = schedule, target, pool, counters
        self.functions: dict[tuple[str, str], str] = {}
        """The name of each, by its parameters and body."""

    def define(self, parameters: str, code: Function) -> str:
        """A function's name. Steps that differ only in their arguments share one."""
        return self.functions.setdefault((parameters, code.body), f"@f{len(self.functions)}")

    def run(self, outer: Caller, steps: Sequence[Step]) -> None:
        for start in range(0, len(steps), _CALLS_PER_FUNCTION):
            caller = Caller(Function(), "%row", "%rows", "%team")
            for step in steps[start : start + _CALLS_PER_FUNCTION]:
                is_product = isinstance(step, Product | FusedProduct | Tiled)
                with self.timed(caller.code, step.path, is_product=is_product):
                    self._call(caller, step)
            name = self.define("i64 %rows, ptr %row, ptr %constants, ptr %team", caller.code)
            arguments = f"i64 {outer.rows}, ptr {outer.row}, ptr %constants, ptr {outer.team}"
            outer.code.do(f"call void {name}({arguments})")

    def address(self, code: Function, view: Tensor, row: str) -> str:
        return self._rows(Caller(code, row, 1)).first.pointer(view)

    @contextlib.contextmanager
    def timed(self, code: Function, path: str, *, is_product: bool = False) -> Iterator[None]:
        if self._counters is None:
            yield
            return
        offset = self._pool.reserve(2 * WORD)
        self._counters.append(ProfileCounter(path, is_product, offset))
        start = code.let(CLOCK)
        yield
        for word, more in enumerate([code.integer("sub", code.let(CLOCK), start), "1"]):
            place = code.advance("%constants", offset + word * WORD)
            code.write("i64", code.integer("add", code.read("i64", place), more), place)

    def _call(self, caller: Caller, step: Step) -> None:
        if isinstance(step, Repeat):
            for each in [caller] if self._is_uniform(step) else self._row_by_row(caller):
                self._repeat(each, step)
            return
        if isinstance(step, Tiled):
            for each in self._row_by_row(caller):
                self._tiled(each, step)
            return
        names: dict[Argument, str] = {}
        schedule, code = self._schedule, Function()
        rows = Rows(
            code,
            schedule.row_bytes,
            schedule.words,
            lambda argument: names.setdefault(argument, f"%p{len(names)}"),
        )
        if isinstance(step, Loop):
            write_loop(rows, step, self._target)
        elif isinstance(step, Scatter):
            write_scatter(rows, step, self._target)
        else:
            most = 1 if caller.rows == 1 else schedule.layout.call.block_rows
            write_product(rows, step, self.define, self._target, most, schedule.layout.weight_bytes)
        parameters = [f"{type_of(argument)} {name}" for argument, name in names.items()]
        if (
            isinstance(step, Loop)
            and step.result.is_fixed
            and step.result.buffer not in schedule.words
        ):
            parameters[0] = "ptr noalias %p0"
        function = self.define(", ".join(["i64 %rows", *parameters]), code)
        given = [f"{type_of(each)} {self._argument(caller, each)}" for each in names]
        caller.code.do(f"call void {function}({', '.join([f'i64 {caller.rows}', *given])})")

    def _is_uniform(self, repeat: Repeat[Step]) -> bool:
        """Whether all rows can take each round together."""
        return sizes.is_fixed(repeat.count) and all(
            sizes.is_fixed(cursor.step) and cursor.home not in self._schedule.words
            for cursor in repeat.cursors.values()
        )

    def _row_by_row(self, caller: Caller) -> Iterator[Caller]:
        code, row_bytes = caller.code, self._schedule.row_bytes
        for number in [0] if caller.rows == 1 else code.loop(0, caller.rows):
            cursors = {b: code.advance(at, number, row_bytes) for b, at in caller.cursors.items()}
            row = code.advance(caller.row, number, row_bytes)
            yield attrs.evolve(caller, row=row, rows=1, cursors=cursors)

    def _repeat(self, outer: Caller, repeat: Repeat[Step]) -> None:
        code, row = outer.code, self._rows(outer).first
        used = {view.buffer for step in repeat.body for view in (*step.operands, *step.results)}
        caller = attrs.evolve(outer, team="null", cursors=dict(outer.cursors))
        for round_ in code.loop(0, row.size(repeat.count)):
            for buffer, cursor in repeat.cursors.items():
                if buffer in used:
                    place = code.integer("add", round_, cursor.ahead)
                    if not sizes.at_most(repeat.count + cursor.ahead, cursor.period):
                        place = code.integer("urem", place, row.size(cursor.period))
                    home = row.pointer(Tensor.whole(cursor.home, ()))
                    stride = row.size(cursor.step * buffer.dtype.itemsize)
                    caller.cursors[buffer] = code.advance(home, place, stride)
            for is_tiny, steps in itertools.groupby(repeat.body, _is_tiny):
                if is_tiny:
                    self._inline(caller, [step for step in steps if isinstance(step, Loop)])
                else:
                    for step in steps:
                        self._call(caller, step)

    def _inline(self, caller: Caller, loops: Sequence[Loop]) -> None:
        """Steps that take less time than a call, written one after another for each row."""
        for each in self._row_by_row(caller):
            for loop in loops:
                row_writer(caller.code, loop, self._target)(self._rows(each).first)

    def _tiled(self, outer: Caller, tiled: Tiled) -> None:
        """The outermost loop is a job, for which the context is the row and the constants."""
        count = self._rows(outer).first.size(tiled.count)
        if WORKER in outer.indices:
            self._tiles(outer, tiled, 0, count)
            return
        job = Function()
        job.do(f"%constants = load ptr, ptr {job.advance('%context', WORD)}")
        inner = Caller(job, job.read("ptr", "%context"), 1, indices={WORKER: "%worker"})
        self._tiles(inner, tiled, "%first", "%stop")
        code, context = outer.code, outer.code.alloca(2 * WORD)
        code.write("ptr", outer.row, context)
        code.write("ptr", "%constants", context, 1)
        name = self.define(JOB, job)
        code.do(f"call void @offer(ptr {outer.team}, ptr {name}, ptr {context}, i64 {count})")

    def _tiles(self, outer: Caller, tiled: Tiled, first: Integer, stop: Integer) -> None:
        for index in outer.code.loop(first, stop):
            caller = attrs.evolve(outer, indices={**outer.indices, tiled.index: index})
            for step in tiled.body:
                self._call(caller, step)

    def _rows(self, caller: Caller) -> Rows:
        """For code that is written in the caller itself."""
        schedule = self._schedule
        return Rows(
            caller.code,
            schedule.row_bytes,
            schedule.words,
            lambda argument: self._argument(caller, argument),
        )

    def _argument(self, caller: Caller, argument: Argument) -> str:
        code, schedule = caller.code, self._schedule
        if isinstance(argument, str):
            if argument in schedule.words:
                return code.advance(caller.row, schedule.words[argument], WORD)
            if argument == FOLLOWING:
                return code.read("ptr", code.advance("%constants", self._pool.following()))
            return caller.team if argument == TEAM else caller.indices[argument]
        buffer, offset = argument
        within = offset * buffer.dtype.itemsize
        if buffer.data is not None:
            place, is_apart = self._pool.place(buffer)
            start = code.advance("%constants", place)
            return code.advance(code.read("ptr", start) if is_apart else start, within)
        if buffer in caller.cursors:
            return code.advance(caller.cursors[buffer], within)
        if buffer in schedule.words:
            return code.advance(caller.row, schedule.words[buffer], WORD)
        return code.advance(caller.row, schedule.offsets[buffer] + within)


def _is_tiny(step: Step) -> bool:
    return isinstance(step, Loop) and sizes.at_most(step.source.size, _TINY)
