"""A routine as one LLVM module, whose entry is run(arena, constants, lanes, steps).

    for each block of lanes, and each block of their steps:
        copy tokens and parameters into rows; run the steps `before`
        for each step: copy the lanes' states in; run the `recurrent` steps; copy the states out
        run the steps `after`; copy the outputs out

It returns non-zero if some lane's state has turned NaN.

Several threads do one call by each entering at share(arena, constants, lanes, steps, rows, taken,
most) with rows of its own. Each takes `most` lanes at a time, counting them in `taken`.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import attrs

from dataflow.kernels.cpu.float_mode import default_mode, swap_mode
from dataflow.kernels.cpu.functions import Maths
from dataflow.kernels.cpu.jit import ENTRY, SHARED_ENTRY
from dataflow.kernels.cpu.layout import WORD
from dataflow.kernels.cpu.llvm_text import Axis, Function, Integer, splat
from dataflow.kernels.cpu.loops import row_writer, write_loop
from dataflow.kernels.cpu.matmul import write_product
from dataflow.kernels.cpu.memory import Pool, size_of
from dataflow.kernels.cpu.scheduling import Schedule
from dataflow.kernels.cpu.target import Target
from dataflow.kernels.ir.instructions import (
    BOOL,
    Array,
    Buffer,
    Product,
    Repeat,
    Tensor,
)
from dataflow.kernels.passes.loop_fusion import Loop, Step
from dataflow.kernels.passes.rings import Ring

_CALLS_PER_FUNCTION = 64
"""LLVM's time grows faster than the length of a function."""
_TINY = 4
_CALL = "ptr %arena, ptr %constants, i64 %lanes, i64 %steps"
_ENTRIES = f"""
define i64 @{ENTRY}({_CALL}) #0 {{
  %rows = getelementptr i8, ptr %arena, i64 ROWS
  %alarm = call i64 @lanes({_CALL}, ptr %rows, i64 0)
  ret i64 %alarm
}}
define i64 @{SHARED_ENTRY}({_CALL}, ptr %rows, ptr %taken, i64 %most) #0 {{
start:
  br label %take
take:
  %alarm = phi i64 [0, %start], [%either, %work]
  %first = atomicrmw add ptr %taken, i64 %most monotonic
  %is_left = icmp slt i64 %first, %lanes
  br i1 %is_left, label %work, label %done
work:
  %end = add i64 %first, %most
  %stop = call i64 @llvm.smin.i64(i64 %end, i64 %lanes)
  %new = call i64 @lanes(ptr %arena, ptr %constants, i64 %stop, i64 %steps, ptr %rows, i64 %first)
  %either = or i64 %alarm, %new
  br label %take
done:
  ret i64 %alarm
}}"""
CLOCK = "call i64 @llvm.readcyclecounter()"


@attrs.frozen
class Lap:
    """One timed step. At `offset` among the constants it adds up its clock ticks, then its runs."""

    path: str
    is_product: bool
    offset: int


def emit(schedule: Schedule, target: Target, laps: list[Lap] | None = None) -> tuple[str, Array]:
    """The module's text, and the constants that it is to be given. With `laps`, it times itself."""
    module = _Module(schedule, target, laps)
    module.write_entry()
    return module.text(), module.pool.fill()


def _is_tiny(step: Step) -> bool:
    return isinstance(step, Loop) and step.source.size <= _TINY


@attrs.frozen
class _Block:
    """The registers that say which lanes and steps the rows now hold, step by step."""

    first_lane: str
    lanes: str
    first_step: str
    steps: str


class _Module:
    def __init__(self, schedule: Schedule, target: Target, laps: list[Lap] | None) -> None:
        self._schedule, self._target, self._laps = schedule, target, laps
        self._routine, self._layout = schedule.routine, schedule.layout
        self.pool = Pool()
        self._names: dict[tuple[str, str], str] = {}
        self._cursors: dict[Buffer, str] = {}
        self._entry = Function()
        self._rows = "%rows"

    def text(self) -> str:
        bits = 8 * self._target.vector_bytes
        widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        parts = [
            f"define internal void {name}({parameters}) #0 {{\n{body}\nret void\n}}"
            for (parameters, body), name in self._names.items()
        ]
        parameters = f"{_CALL}, ptr %rows, i64 %first"
        for name, code in ("blocks", self._entry), ("lanes", self._with_mode_set(parameters)):
            parts.append(f"define internal i64 @{name}({parameters}) #0 {{\n{code.body}\n}}")
        parts.append(_ENTRIES.replace("ROWS", str(self._layout.call.rows)))
        return "\n".join([*parts, f"attributes #0 = {{ nounwind {widths} }}"])

    def _with_mode_set(self, arguments: str) -> Function:
        """The work is behind a call, since LLVM may move arithmetic across a change of mode."""
        code, target = Function(), self._target
        former = swap_mode(code, target, default_mode(target))
        alarm = code.let(f"call i64 @blocks({arguments})")
        swap_mode(code, target, former)
        code.do(f"ret i64 {alarm}")
        return code

    def write_entry(self) -> None:
        code, most = self._entry, self._layout.call.block_rows
        alarm = code.let("alloca i64")
        code.do(f"store i64 0, ptr {alarm}")
        for first_lane in code.loop("%first", "%lanes", most):
            lanes = code.integer("smin", code.integer("sub", "%lanes", first_lane), most)
            span = code.integer("udiv", most, lanes)
            for first_step in code.loop(0, "%steps", span):
                steps = code.integer("smin", code.integer("sub", "%steps", first_step), span)
                self._write_block(_Block(first_lane, lanes, first_step, steps), alarm)
        code.do(f"ret i64 {code.let(f'load i64, ptr {alarm}')}")

    def _write_block(self, block: _Block, alarm: str) -> None:
        code, routine, layout = self._entry, self._routine, self._layout
        count = code.integer("mul", block.lanes, block.steps)
        for row, lane, token in self._each_token(block):
            for view, start in zip(routine.inputs, layout.call.inputs, strict=True):
                staged = self._staged(start, token, view)
                code.copy(self._address(code, view, row), staged, size_of(view))
            for view, start in zip(routine.parameters, layout.lane.parameters, strict=True):
                code.copy(self._address(code, view, row), code.advance(lane, start), size_of(view))
        self._run(self._schedule.before, self._rows, count)
        for _, rows in self._each_step(block) if routine.states else ():
            for row, lane, _ in self._each_lane(block, rows):
                with self._timed(code, ""):
                    self._load_states(row, lane)
            self._run(self._schedule.recurrent, rows, block.lanes)
            for row, lane, _ in self._each_lane(block, rows):
                with self._timed(code, ""):
                    self._store_states(row, lane, alarm)
        self._run(self._schedule.after, self._rows, count)
        for row, _, token in self._each_token(block):
            for view, start in zip(routine.outputs, layout.call.outputs, strict=True):
                staged = self._staged(start, token, view)
                code.copy(staged, self._address(code, view, row), size_of(view))

    def _each_step(self, block: _Block) -> Iterator[tuple[str, str]]:
        """A step's number in the call, and its first row."""
        code = self._entry
        for step in code.loop(0, block.steps):
            first = code.integer("mul", step, block.lanes)
            rows = code.advance(self._rows, first, self._schedule.row_bytes)
            yield code.integer("add", block.first_step, step), rows

    def _each_lane(self, block: _Block, rows: str) -> Iterator[tuple[str, str, str]]:
        """A lane's row, its own memory, and its number in the call."""
        code = self._entry
        for lane in code.loop(0, block.lanes):
            number = code.integer("add", block.first_lane, lane)
            memory = code.let(f"load ptr, ptr {code.advance('%arena', number, WORD)}")
            yield code.advance(rows, lane, self._schedule.row_bytes), memory, number

    def _each_token(self, block: _Block) -> Iterator[tuple[str, str, str]]:
        """A token's row, its lane's memory, and its number in the call, which goes lane by lane."""
        code = self._entry
        for step, rows in self._each_step(block):
            for row, memory, lane in self._each_lane(block, rows):
                yield row, memory, code.integer("add", code.integer("mul", lane, "%steps"), step)

    def _staged(self, start: int, token: str, view: Tensor) -> str:
        return self._entry.advance(self._entry.advance("%arena", start), token, size_of(view))

    def _load_states(self, row: str, lane: str) -> None:
        code = self._entry
        age = code.let(f"load i64, ptr {code.advance(lane, WORD)}")
        for ring, place in zip(self._schedule.rings, self._layout.lane.rings, strict=True):
            start, size = code.advance(lane, place.start), size_of(ring.fed)
            for span in ring.spans:
                to = code.advance(self._address(code, ring.loaded, row), span.start * size)
                position = self._position(ring, age, span.start)
                if len(span) == 1:
                    code.copy(to, code.advance(start, position, size), size)
                    continue
                # The span may go past the ring's end, and on from its start.
                count = code.integer("smin", code.integer("sub", ring.length, position), len(span))
                first = code.integer("mul", count, size)
                code.copy(to, code.advance(start, position, size), first)
                code.copy(
                    code.advance(to, first), start, code.integer("sub", len(span) * size, first)
                )

    def _store_states(self, row: str, lane: str, alarm: str) -> None:
        code = self._entry
        counter = code.advance(lane, WORD)
        age = code.let(f"load i64, ptr {counter}")
        code.do(f"store i64 {code.integer('add', age, 1)}, ptr {counter}")
        for ring, place in zip(self._schedule.rings, self._layout.lane.rings, strict=True):
            fed = self._address(code, ring.fed, row)
            start, position = code.advance(lane, place.start), self._position(ring, age, 0)
            oldest = code.advance(start, position, size_of(ring.fed))
            if ring.fed.dtype.kind == "f" and ring.fed.size:
                pointers = ", ".join(f"ptr {name}" for name in (oldest, fed, lane, alarm))
                code.do(
                    f"call void {self._checked_copy(ring.fed)}({pointers}, i64 {ring.state + 1})"
                )
            else:
                code.copy(oldest, fed, size_of(ring.fed))

    def _position(self, ring: Ring, age: str, ahead: int) -> Integer:
        """Of the frame that is so far ahead of the oldest, in a lane that has taken `age` steps."""
        code = self._entry
        return (
            code.integer("urem", code.integer("add", age, ahead), ring.length)
            if ring.length > 1
            else 0
        )

    def _checked_copy(self, view: Tensor) -> str:
        """A copy that writes its mark in the lane, and raises the alarm, at a lane's first NaN."""
        code, size = Function(), view.dtype.itemsize
        maths = Maths(code, self._target)
        width = min(self._target.vector_bytes // size, 1 << (view.size.bit_length() - 1))
        found = [splat(0, BOOL, width)]
        for to, source in code.walk(["%to", "%from"], [Axis(view.size, [size] * 2, width)], found):
            vector = code.load(source, view.dtype, width)
            code.store(to, vector)
            found[0] = maths("logical_or", found[0], maths("isnan", vector))
        is_clean = code.let(f"icmp eq i64 {code.let('load i64, ptr %lane')}, 0")
        is_new = code.let(f"and i1 {is_clean}, {code.any(found[0])}")
        for _ in code.loop(0, code.let(f"zext i1 {is_new} to i64")):
            code.do("store i64 %mark, ptr %lane")
            code.do("store i64 1, ptr %alarm")
        return self._define("ptr %to, ptr %from, ptr %lane, ptr %alarm, i64 %mark", code)

    def _run(self, steps: Sequence[Step], rows: str, count: str) -> None:
        for start in range(0, len(steps), _CALLS_PER_FUNCTION):
            code = Function()
            for step in steps[start : start + _CALLS_PER_FUNCTION]:
                with self._timed(code, step.path, is_product=isinstance(step, Product)):
                    self._call(code, step)
            name = self._define("i64 %rows, ptr %row, ptr %constants", code)
            self._entry.do(f"call void {name}(i64 {count}, ptr {rows}, ptr %constants)")

    def _call(self, caller: Function, step: Step) -> None:
        if isinstance(step, Repeat):
            self._repeat(caller, step)
            return
        code = Function()
        if isinstance(step, Product):
            views = write_product(
                code, step, self._schedule.row_bytes, self._layout.call.block_rows, self._target
            )
        else:
            views = write_loop(code, step, self._schedule.row_bytes, self._target)
        parameters = [f"ptr {'noalias ' * (n == 0)}%p{n}" for n in range(len(views))]
        name = self._define(", ".join(["i64 %rows", *parameters]), code)
        pointers = ", ".join(f"ptr {self._address(caller, view, '%row')}" for view in views)
        caller.do(f"call void {name}(i64 %rows, {pointers})")

    def _repeat(self, code: Function, repeat: Repeat[Step]) -> None:
        used = {view.buffer for step in repeat.body for view in (*step.operands, *step.results)}
        for round_ in code.loop(0, repeat.count):
            for buffer, cursor in repeat.cursors.items():
                if buffer in used:
                    home = self._address(code, Tensor.whole(cursor.home, ()), "%row")
                    place = code.integer("add", round_, cursor.ahead)
                    if cursor.period < repeat.count + cursor.ahead:
                        place = code.integer("urem", place, cursor.period)
                    stride = cursor.step * buffer.dtype.itemsize
                    self._cursors[buffer] = code.advance(home, place, stride)
            for is_tiny, steps in itertools.groupby(repeat.body, _is_tiny):
                if is_tiny:
                    self._inline(code, [step for step in steps if isinstance(step, Loop)])
                else:
                    for step in steps:
                        self._call(code, step)

    def _inline(self, code: Function, loops: Sequence[Loop]) -> None:
        """Steps that take less time than a call, written one after another for each row."""
        for row in code.loop(0, "%rows"):
            for loop in loops:
                views, write_row = row_writer(code, loop, self._target)
                steps = (0 if view.is_constant else self._schedule.row_bytes for view in views)
                starts = (self._address(code, view, "%row") for view in views)
                write_row([code.advance(at, row, n) for at, n in zip(starts, steps, strict=True)])

    @contextlib.contextmanager
    def _timed(self, code: Function, path: str, *, is_product: bool = False) -> Iterator[None]:
        if self._laps is None:
            yield
            return
        offset = self.pool.reserve(2 * WORD)
        self._laps.append(Lap(path, is_product, offset))
        start = code.let(CLOCK)
        yield
        for word, more in enumerate([code.integer("sub", code.let(CLOCK), start), "1"]):
            place = code.advance("%constants", offset + word * WORD)
            total = code.integer("add", code.let(f"load i64, ptr {place}"), more)
            code.do(f"store i64 {total}, ptr {place}")

    def _define(self, parameters: str, code: Function) -> str:
        """A function's name. Steps that differ only in their addresses share one."""
        return self._names.setdefault((parameters, code.body), f"@f{len(self._names)}")

    def _address(self, code: Function, view: Tensor, row: str) -> str:
        within = view.offset * view.dtype.itemsize
        if view.is_constant:
            return code.advance("%constants", self.pool.offset(view.buffer) + within)
        if view.buffer in self._cursors:
            return code.advance(self._cursors[view.buffer], within)
        return code.advance(row, self._schedule.offsets[view.buffer] + within)
