"""The passes from a routine to the steps that are emitted, and the layout of their memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs

from dataflow.kernels.cpu.layout import (
    WORD,
    CallLayout,
    FrameLayout,
    LaneLayout,
    Layout,
    Port,
    RingLayout,
    Signature,
    StatePort,
)
from dataflow.kernels.cpu.memory import LINE, whole_lines
from dataflow.kernels.ir import sizes
from dataflow.kernels.ir.instructions import INT64, Buffer, Product, Repeat, Routine, Tensor
from dataflow.kernels.passes.costs import ELEMENT_COST, cost_of, weight_bytes_of
from dataflow.kernels.passes.epilogues import fuse_epilogues
from dataflow.kernels.passes.liveness import moments, plan_memory
from dataflow.kernels.passes.loop_fusion import fuse
from dataflow.kernels.passes.loop_jamming import pair_loops
from dataflow.kernels.passes.narrowing import narrow
from dataflow.kernels.passes.phases import phases
from dataflow.kernels.passes.references import is_passed_by_reference, nan_probe, with_references
from dataflow.kernels.passes.rings import Ring, as_rings
from dataflow.kernels.passes.steps import FusedProduct, Loop, Step, Tiled
from dataflow.kernels.passes.tiling import WORKERS, tile

_BLOCK_BYTES = 384 << 10
"""The rows that are worked on together should stay in the second-level cache."""
_CACHED_WEIGHT_BYTES = 4 << 20
"""More weights than these come from far away, each time that they are read."""
_MOST_BLOCK_ROWS = 48
_WHOLE_TILES = 12
"""Rows that tiles of any usual height divide."""
_STAGING_BYTES = 4 << 20
_MOST_CALL_ROWS = 512
_SMALL_ROUND = 20_000
_LARGE_PRODUCT = 8_000_000


@attrs.frozen
class Schedule:
    rings: Sequence[Ring]
    before: Sequence[Step]
    recurrent: Sequence[Step]
    after: Sequence[Step]
    inputs: Sequence[Tensor]
    """Those that are passed by value, and then the frame."""
    parameters: Sequence[Tensor]
    outputs: Sequence[Tensor]
    offsets: Mapping[Buffer, int]
    words: Mapping[Buffer | str, int]
    """Where the frame has each symbol, and the address of each buffer that is not in the row."""
    row_bytes: int
    layout: Layout


def schedule(routine: Routine) -> Schedule:
    routine = narrow(routine)
    rings, instructions = as_rings(routine.states, routine.instructions)
    held = sorted(set(range(len(routine.states))) - {ring.state for ring in rings})
    for number in held:
        if probe := nan_probe(routine.states[number]):
            instructions += probe
            mark = probe[-1].result
            rings.append(Ring(number, mark[None], mark, mark, spans=()))
    routine, supplied = with_references(
        attrs.evolve(routine, instructions=tuple(instructions)), held
    )
    stored = [ring.fed for ring in rings]
    leaving = [*routine.outputs, *stored, *(routine.states[number].fed for number in held)]
    steps = fuse(routine.instructions, leaving)
    read = _views_read(steps, leaving)
    rings = [r.loading_only(read.get(r.loaded.buffer, ())) if r.spans else r for r in rings]
    inputs, parameters, outputs = (
        [view for view in views if not is_passed_by_reference(view)]
        for views in (routine.inputs, routine.parameters, routine.outputs)
    )
    moved = sizes.total(view.size for view in (*inputs, *parameters, *outputs, *stored))
    cost = sizes.total(map(cost_of, steps)) + ELEMENT_COST * moved
    weight_bytes = sum(weight_bytes_of(steps))
    steps = fuse_epilogues(steps, leaving, lambda each: streams(each, weight_bytes))
    taps = [ring.loaded for ring in rings if ring.spans]
    before, recurrent, after = (
        tile(pair_loops(each, _is_small), [*leaving, *_read_by_others(each, steps)])
        for each in phases(steps, taps, stored)
    )

    timeline = [(*inputs, *parameters), *moments(before), taps, *moments(recurrent), stored]
    memory = plan_memory([*timeline, *moments(after), outputs], set(supplied))
    frame = None
    if supplied or memory.slots:
        frame = FrameLayout(_symbols(routine), len(supplied), memory.slot_bytes)
    header = whole_lines(WORD * frame.words) if frame else 0
    offsets = {buffer: header + offset for buffer, offset in memory.offsets.items()}
    words: dict[Buffer | str, int] = {}
    if frame:
        listed: list[Buffer | str] = [*frame.symbols, *supplied]
        words.update((each, word) for word, each in enumerate(listed))
        first_slot = len(words)
        words.update((buffer, first_slot + slot) for buffer, slot in memory.slots.items())
        inputs.append(Tensor.new([frame.words], INT64))
        offsets[inputs[-1].buffer] = 0
    # An odd number of lines, so that one buffer's rows fall in different cache sets.
    row_bytes = (header + memory.fixed_bytes) | LINE
    layout = Layout(
        _signature(routine, supplied, held),
        _lane_layout(parameters, rings),
        _call_layout(inputs, outputs, _block_rows(weight_bytes, row_bytes), row_bytes),
        frame,
        cost,
        weight_bytes,
        splits=any(_splits(step, weight_bytes) for step in (*before, *recurrent, *after)),
    )
    return Schedule(
        rings,
        before,
        recurrent,
        after,
        inputs,
        parameters,
        outputs,
        offsets,
        words,
        row_bytes,
        layout,
    )


def streams(product: Product, weight_bytes: int) -> bool:
    """Whether its weights or its rows are too many for the caches, or may be."""
    if not product.operands[1].is_weights:
        return False
    is_large = not sizes.at_most(cost_of(product), _LARGE_PRODUCT)
    return is_large or weight_bytes > _CACHED_WEIGHT_BYTES


def _splits(step: Step, weight_bytes: int) -> bool:
    if isinstance(step, Product):
        return streams(step, weight_bytes)
    return isinstance(step, FusedProduct | Tiled)


def _read_by_others(phase: Sequence[Step], steps: Sequence[Step]) -> Iterator[Tensor]:
    own = set(phase)
    return (view for step in steps if step not in own for view in step.operands)


def _symbols(routine: Routine) -> list[str]:
    given = (*routine.inputs, *routine.parameters, *(state.previous for state in routine.states))
    names = sizes.symbols_in(size for view in given for size in view.shape)
    capacities = [str(state.growth.capacity) for state in routine.states if state.growth]
    return [*sorted(names), WORKERS, *capacities]


def _signature(routine: Routine, supplied: Sequence[Buffer], held: Sequence[int]) -> Signature:
    places = {buffer: place for place, buffer in enumerate(supplied)}

    def port(view: Tensor, by_reference: bool | None = None) -> Port:
        if by_reference is None:
            by_reference = is_passed_by_reference(view)
        return Port(view.dtype, view.shape, places[view.buffer] if by_reference else None)

    states = [
        StatePort(port(s.previous, n in held), port(s.fed, n in held), s.delay, s.growth)
        for n, s in enumerate(routine.states)
    ]
    inputs, parameters, outputs = (
        list(map(port, views)) for views in (routine.inputs, routine.parameters, routine.outputs)
    )
    return Signature(inputs, parameters, states, outputs, routine.checks, routine.bounds)


def _block_rows(weight_bytes: int, row_bytes: int) -> int:
    """As many as stay in the cache, or more if weights that they share are the greater load."""
    rows = min(_MOST_BLOCK_ROWS, _BLOCK_BYTES // row_bytes)
    if weight_bytes > max(_BLOCK_BYTES, 2 * row_bytes):
        most = _MOST_BLOCK_ROWS if weight_bytes > _CACHED_WEIGHT_BYTES else _WHOLE_TILES
        rows = max(rows, min(most, max(2 * _CACHED_WEIGHT_BYTES, weight_bytes // 4) // row_bytes))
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


def _is_small(repeat: Repeat[Step]) -> bool:
    return sizes.at_most(cost_of(repeat), _SMALL_ROUND * repeat.count)


def _lane_layout(parameters: Sequence[Tensor], rings: Sequence[Ring]) -> LaneLayout:
    held = [*parameters, *(ring.frames for ring in rings)]
    *starts, size = _starts(2 * WORD, (int(view.nbytes) for view in held))
    count = len(parameters)
    places = [
        RingLayout(ring.state, start, int(ring.frames.offset), *ring.frames.fixed_axes)
        for ring, start in zip(rings, starts[count:], strict=True)
    ]
    return LaneLayout(starts[:count], places, size)


def _call_layout(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], block_rows: int, row_bytes: int
) -> CallLayout:
    each = [int(view.nbytes) for view in (*inputs, *outputs)]
    capacity = max(block_rows, min(_MOST_CALL_ROWS, _STAGING_BYTES // max(1, sum(each))))
    *starts, rows = _starts(WORD * capacity, [size * capacity for size in each])
    entering, leaving = tuple(starts[: len(inputs)]), tuple(starts[len(inputs) :])
    return CallLayout(capacity, entering, leaving, rows, block_rows, rows + block_rows * row_bytes)


def _starts(header: int, lengths: Iterable[int]) -> list[int]:
    return list(itertools.accumulate(map(whole_lines, [header, *lengths])))
