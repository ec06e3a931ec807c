"""A routine as one LLVM module, whose entry is run(arena, constants, lanes, steps).

    for each block of lanes, and each block of their steps:
        copy tokens and parameters into rows; run the steps `before`
        for each step: copy the lanes' states in; run the `recurrent` steps; copy the states out
        run the steps `after`; copy the outputs out

It returns non-zero if some lane's state has turned NaN.

Several threads do one call by each entering at share(arena, constants, lanes, steps, rows, taken,
most) with rows of its own. Each takes `most` lanes at a time, counting them in `taken`. Or they
share each token's large steps, as `team.py` has it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from dataflow.kernels.cpu.calls import Caller, Calls, ProfileCounter
from dataflow.kernels.cpu.float_mode import default_mode, swap_mode
from dataflow.kernels.cpu.functions import Maths
from dataflow.kernels.cpu.jit import ENTRY, SHARED_ENTRY
from dataflow.kernels.cpu.layout import WORD
from dataflow.kernels.cpu.llvm_text import Axis, Function, Integer, splat
from dataflow.kernels.cpu.scheduling import Schedule
from dataflow.kernels.cpu.target import Target
from dataflow.kernels.cpu.team import team_functions
from dataflow.kernels.cpu.weights import Pool
from dataflow.kernels.ir.instructions import BOOL, FLOAT16, FLOAT32, Tensor
from dataflow.kernels.passes.rings import Ring
from dataflow.kernels.passes.steps import Step

_CALL = "ptr %arena, ptr %constants, i64 %lanes, i64 %steps"
_ENTRIES = f"""
define i64 @{ENTRY}({_CALL}) #0 {{
  %rows = getelementptr i8, ptr %arena, i64 ROWS
  %alarm = call i64 @lanes({_CALL}, ptr %rows, i64 0, ptr null)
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
  %new = call i64 @lanes(ptr %arena, ptr %constants, i64 %stop, i64 %steps,
                         ptr %rows, i64 %first, ptr null)
  %either = or i64 %alarm, %new
  br label %take
done:
  ret i64 %alarm
}}"""


def emit(
    schedule: Schedule, target: Target, pool: Pool, counters: list[ProfileCounter] | None = None
) -> str:
    """The module's text. Its constants go in `pool`. With `counters`, it times itself."""
    module = _Module(schedule, target, Calls(schedule, target, pool, counters))
    module.write_entry()
    return module.text()


@attrs.frozen
class _Block:
    """The registers that say which lanes and steps the rows now hold, step by step."""

    first_lane: str
    lanes: str
    first_step: str
    steps: str


class _Module:
    def __init__(self, schedule: Schedule, target: Target, calls: Calls) -> None:
        self._schedule, self._target, self._calls = schedule, target, calls
        self._layout, self._entry, self._rows = schedule.layout, Function(), "%rows"

    def text(self) -> str:
        bits = 8 * self._target.vector_bytes
        widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        parts = [
            f"define internal void {name}({parameters}) #0 {{\n{body}\nret void\n}}"
            for (parameters, body), name in self._calls.functions.items()
        ]
        parameters = f"{_CALL}, ptr %rows, i64 %first, ptr %team"
        for name, code in ("blocks", self._entry), ("lanes", self._with_mode_set(parameters)):
            parts.append(f"define internal i64 @{name}({parameters}) #0 {{\n{code.body}\n}}")
        parts.append(_ENTRIES.replace("ROWS", str(self._layout.call.rows)))
        if self._layout.splits or any("@offer" in body for _, body in self._calls.functions):
            parts.append(team_functions(self._target, _CALL, self._layout.call.rows))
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
        code, schedule, layout = self._entry, self._schedule, self._layout
        count = code.integer("mul", block.lanes, block.steps)
        for row, lane, token in self._each_token(block):
            for view, start in zip(schedule.inputs, layout.call.inputs, strict=True):
                staged = self._staged(start, token, view)
                code.copy(self._address(view, row), staged, _bytes(view))
            for view, start in zip(schedule.parameters, layout.lane.parameters, strict=True):
                code.copy(self._address(view, row), code.advance(lane, start), _bytes(view))
        self._run(self._schedule.before, self._rows, count)
        for _, rows in self._each_step(block) if schedule.rings else ():
            for row, lane, _ in self._each_lane(block, rows):
                with self._calls.timed(code, ""):
                    self._load_states(row, lane)
            self._run(self._schedule.recurrent, rows, block.lanes)
            for row, lane, _ in self._each_lane(block, rows):
                with self._calls.timed(code, ""):
                    self._store_states(row, lane, alarm)
        self._run(self._schedule.after, self._rows, count)
        for row, _, token in self._each_token(block):
            for view, start in zip(schedule.outputs, layout.call.outputs, strict=True):
                staged = self._staged(start, token, view)
                code.copy(staged, self._address(view, row), _bytes(view))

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
        return self._entry.advance(self._entry.advance("%arena", start), token, _bytes(view))

    def _load_states(self, row: str, lane: str) -> None:
        code = self._entry
        age = code.let(f"load i64, ptr {code.advance(lane, WORD)}")
        for ring, place in zip(self._schedule.rings, self._layout.lane.rings, strict=True):
            start, size = code.advance(lane, place.start), _bytes(ring.fed)
            for span in ring.spans:
                to = code.advance(self._address(ring.loaded, row), span.start * size)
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
            fed = self._address(ring.fed, row)
            start, position = code.advance(lane, place.start), self._position(ring, age, 0)
            oldest = code.advance(start, position, _bytes(ring.fed))
            if ring.fed.dtype.kind == "f" and ring.fed.size:
                pointers = ", ".join(f"ptr {name}" for name in (oldest, fed, lane, alarm))
                code.do(
                    f"call void {self._checked_copy(ring.fed)}({pointers}, i64 {ring.state + 1})"
                )
            else:
                code.copy(oldest, fed, _bytes(ring.fed))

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
        code, size, count = Function(), view.dtype.itemsize, int(view.size)
        maths = Maths(code, self._target)
        width = min(self._target.vector_bytes // size, 1 << (count.bit_length() - 1))
        found = [splat(0, BOOL, width)]
        for to, source in code.walk(["%to", "%from"], [Axis(count, [size] * 2, width)], found):
            vector = code.load(source, view.dtype, width)
            code.store(to, vector)
            wide = maths.cast(vector, FLOAT32) if view.dtype == FLOAT16 else vector
            found[0] = maths("logical_or", found[0], maths("isnan", wide))
        is_clean = code.let(f"icmp eq i64 {code.let('load i64, ptr %lane')}, 0")
        is_new = code.let(f"and i1 {is_clean}, {code.any(found[0])}")
        for _ in code.loop(0, code.let(f"zext i1 {is_new} to i64")):
            code.do("store i64 %mark, ptr %lane")
            code.do("store i64 1, ptr %alarm")
        return self._calls.define("ptr %to, ptr %from, ptr %lane, ptr %alarm, i64 %mark", code)

    def _run(self, steps: Sequence[Step], rows: str, count: str) -> None:
        self._calls.run(Caller(self._entry, rows, count, "%team"), steps)

    def _address(self, view: Tensor, row: str) -> str:
        return self._calls.address(self._entry, view, row)


def _bytes(view: Tensor) -> int:
    return int(view.nbytes)
