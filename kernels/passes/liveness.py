"""Where each buffer lives. Those whose lifetimes do not overlap share a place.

A buffer of fixed size has an offset in its token's *row* of the scratch. One whose size varies has
a *slot*, which is as large as the largest of its buffers, and is placed anew for each token.
"""

from __future__ import annotations

import bisect
from collections.abc import Collection, Iterable, Iterator, Sequence

import attrs

from dataflow.kernels.ir.instructions import Buffer, Repeat, Tensor
from dataflow.kernels.ir.sizes import Dim, typical
from dataflow.kernels.passes.steps import Step

_LINE = 64


@attrs.frozen
class MemoryPlan:
    offsets: dict[Buffer, int]
    fixed_bytes: int
    slots: dict[Buffer, int]
    slot_bytes: list[list[Dim]]
    """The sizes of each slot's buffers."""


def moments(steps: Sequence[Step]) -> Iterator[Sequence[Tensor]]:
    """What each step touches. All that a loop touches outside itself lives until its end."""
    for step in steps:
        touched = (*step.results, *step.operands)
        yield touched
        if isinstance(step, Repeat):
            for views in moments(step.body):
                yield [view for view in views if view.buffer not in step.cursors]
            yield touched


def plan_memory(timeline: Iterable[Iterable[Tensor]], supplied: Collection[Buffer]) -> MemoryPlan:
    touched = [
        dict.fromkeys(v.buffer for v in views if not v.is_constant and v.buffer not in supplied)
        for views in timeline
    ]
    last_use = {buffer: time for time, buffers in enumerate(touched) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    slots: dict[Buffer, int] = {}
    row, pool = _Row(), _Slots()
    for time, buffers in enumerate(touched):
        sized = [(buffer, buffer.size * buffer.dtype.itemsize) for buffer in buffers]
        for buffer, size in sized:
            if buffer not in offsets and buffer not in slots:
                if isinstance(size, int):
                    offsets[buffer] = row.take(size + -size % _LINE)
                else:
                    slots[buffer] = pool.take(size)
        for buffer, size in sized:
            if last_use[buffer] == time:
                if isinstance(size, int):
                    row.give_back(offsets[buffer], size + -size % _LINE)
                else:
                    pool.free.append(slots[buffer])
    return MemoryPlan(offsets, row.size, slots, pool.sizes)


class _Slots:
    def __init__(self) -> None:
        self.sizes: list[list[Dim]] = []
        self.free: list[int] = []

    def take(self, size: Dim) -> int:
        """The free one that fits best. Of equals, the last to be freed is still in the cache."""

        def misfit(slot: int) -> tuple[bool, int]:
            spare = max(map(typical, self.sizes[slot])) - typical(size)
            return size not in self.sizes[slot], abs(spare)

        if not self.free:
            self.sizes.append([size])
            return len(self.sizes) - 1
        self.free.remove(slot := min(reversed(self.free), key=misfit))
        if size not in self.sizes[slot]:
            self.sizes[slot].append(size)
        return slot


class _Row:
    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []

    def take(self, size: int) -> int:
        for number, (start, stop) in enumerate(self._gaps):
            if stop - start >= size or stop == self.size:
                self._gaps[number : number + 1] = [(start + size, stop)] * (start + size < stop)
                self.size = max(self.size, start + size)
                return start
        self.size += size
        return self.size - size

    def give_back(self, start: int, size: int) -> None:
        if not size:
            return
        stop, number = start + size, bisect.bisect(self._gaps, (start, start))
        if number < len(self._gaps) and self._gaps[number][0] == stop:
            _, stop = self._gaps.pop(number)
        if number and self._gaps[number - 1][1] == start:
            number -= 1
            start, _ = self._gaps.pop(number)
        self._gaps.insert(number, (start, stop))
