"""When each step of a routine runs, and the memory of a lane and of a call.

Only the steps between a state's previous value and its next one must take tokens one at a time.
Those before and after take all the rows of a block at once, whichever lane and step they are of.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs

from dataflow.kernels.cpu.layout import WORD, CallLayout, LaneLayout, Layout, RingLayout
from dataflow.kernels.cpu.loops import loop_cost
from dataflow.kernels.cpu.memory import plan_row, size_of, whole_lines
from dataflow.kernels.ir.instructions import Buffer, Product, Repeat, Routine, Tensor
from dataflow.kernels.passes.loop_fusion import Loop, Step, fuse
from dataflow.kernels.passes.loop_jamming import pair_loops
from dataflow.kernels.passes.rings import Ring, as_rings

_BLOCK_BYTES = 384 << 10
"""The rows that are worked on together should stay in the second-level cache."""
_MOST_BLOCK_BYTES = 8 << 20
_MOST_BLOCK_ROWS = 48
_WHOLE_TILES = 12
"""Rows that tiles of any usual height divide."""
_STAGING_BYTES = 4 << 20
_MOST_CALL_ROWS = 512
_ELEMENT_COST = 3
"""An instruction on one element of a loop, in multiply-adds of a product."""
_ROUND_COST = 100
_SMALL_ROUND = 20_000


@attrs.frozen
class Schedule:
    routine: Routine
    rings: Sequence[Ring]
    before: Sequence[Step]
    recurrent: Sequence[Step]
    after: Sequence[Step]
    offsets: Mapping[Buffer, int]
    row_bytes: int
    layout: Layout


def schedule(routine: Routine) -> Schedule:
    rings, instructions = as_rings(routine.states, routine.instructions)
    leaving = [*routine.outputs, *(ring.fed for ring in rings)]
    steps = fuse(instructions, leaving)
    read = _views_read(steps, leaving)
    rings = [ring.loading_only(read.get(ring.loaded.buffer, ())) for ring in rings]
    taps, fed = [ring.loaded for ring in rings if ring.spans], [ring.fed for ring in rings]
    before, recurrent, after = (pair_loops(each, _is_small) for each in _phases(steps, taps, fed))
    offsets, row_bytes = plan_row(
        [
            (*routine.inputs, *routine.parameters),
            *_moments(before),
            taps,
            *_moments(recurrent),
            fed,
            *_moments(after),
            routine.outputs,
        ]
    )
    block_rows = _block_rows(routine, row_bytes)
    moved = [*routine.inputs, *routine.parameters, *routine.outputs, *fed]
    layout = Layout(
        _lane_layout(routine, rings),
        _call_layout(routine, block_rows, row_bytes),
        cost=sum(map(_cost, steps)) + _ELEMENT_COST * sum(view.size for view in moved),
    )
    return Schedule(routine, rings, before, recurrent, after, offsets, row_bytes, layout)


def _block_rows(routine: Routine, row_bytes: int) -> int:
    """As many as stay in the cache, or more if weights that they share are the greater load."""
    products = (each for each in routine.instructions if isinstance(each, Product))
    weights = sum(size_of(each.operands[1]) for each in products if each.operands[1].is_constant)
    rows = min(_MOST_BLOCK_ROWS, _BLOCK_BYTES // row_bytes)
    if weights > max(_BLOCK_BYTES, 2 * row_bytes):
        rows = max(rows, min(_WHOLE_TILES, _MOST_BLOCK_BYTES // row_bytes))
    return max(1, rows) if rows < _WHOLE_TILES else rows - rows % _WHOLE_TILES


def _views_read(steps: Sequence[Step], leaving: Sequence[Tensor]) -> dict[Buffer, list[Tensor]]:
    read: dict[Buffer, list[Tensor]] = {}
    for view in leaving:
        read.setdefault(view.buffer, []).append(view)
    for step in steps:
        gathers = isinstance(step, Loop) and step.gathers
        for view in step.operands:
            reach = Tensor.whole(view.buffer, [view.buffer.size]) if gathers else view
            read.setdefault(view.buffer, []).append(reach)
    return read


def _phases(
    steps: Sequence[Step], taps: Sequence[Tensor], fed: Sequence[Tensor]
) -> tuple[list[Step], list[Step], list[Step]]:
    stateful = {view.buffer for view in taps}
    before, rest = [], []
    for step in steps:
        if any(view.buffer in stateful for view in step.operands):
            stateful.update(view.buffer for view in step.results)
            rest.append(step)
        else:
            before.append(step)
    needed = {view.buffer for view in fed}
    recurrent, after = [], []
    for step in reversed(rest):
        if any(view.buffer in needed for view in step.results):
            needed.update(view.buffer for view in step.operands)
            recurrent.append(step)
        else:
            after.append(step)
    return before, recurrent[::-1], after[::-1]


def _moments(steps: Sequence[Step]) -> Iterator[Sequence[Tensor]]:
    """What each step touches. All that a loop touches outside itself lives until its end."""
    for step in steps:
        touched = (*step.results, *step.operands)
        yield touched
        if isinstance(step, Repeat):
            for views in _moments(step.body):
                yield [view for view in views if view.buffer not in step.cursors]
            yield touched


def _is_small(repeat: Repeat[Step]) -> bool:
    return _cost(repeat) <= _SMALL_ROUND * repeat.count


def _cost(step: Step) -> int:
    if isinstance(step, Repeat):
        return step.count * sum(_ROUND_COST + _cost(each) for each in step.body)
    if isinstance(step, Product):
        return step.operands[0].size * max(step.result.shape[-1], 8)
    return _ELEMENT_COST * step.source.size * (1 + loop_cost(step))


def _lane_layout(routine: Routine, rings: Sequence[Ring]) -> LaneLayout:
    held = [*routine.parameters, *(ring.frames for ring in rings)]
    *starts, size = _starts(2 * WORD, map(size_of, held))
    count = len(routine.parameters)
    places = [
        RingLayout(ring.state, start, ring.frames.offset, ring.frames.shape, ring.frames.strides)
        for ring, start in zip(rings, starts[count:], strict=True)
    ]
    return LaneLayout(starts[:count], places, size)


def _call_layout(routine: Routine, block_rows: int, row_bytes: int) -> CallLayout:
    sizes = [size_of(view) for view in (*routine.inputs, *routine.outputs)]
    capacity = max(1, min(_MOST_CALL_ROWS, _STAGING_BYTES // max(1, sum(sizes))))
    *starts, rows = _starts(WORD * capacity, [size * capacity for size in sizes])
    count = len(routine.inputs)
    inputs, outputs = tuple(starts[:count]), tuple(starts[count:])
    return CallLayout(capacity, inputs, outputs, rows, block_rows, rows + block_rows * row_bytes)


def _starts(header: int, sizes: Iterable[int]) -> list[int]:
    return list(itertools.accumulate(map(whole_lines, [header, *sizes])))
