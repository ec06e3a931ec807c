"""From a loop's plain body to a `Repeat`, with all the work that need not be in it moved out.

A buffer of the body is *widened* when it gets a place for every round in one longer buffer. A view
of it then has a twin outside the loop, with the rounds as a new first axis. So

    hoisting    work that no carried value reaches is done before the loop, for all rounds at once
    sinking     a product that no carried value needs is done after it, likewise
    stacking    a result is the twin of its view, and is not copied

A carried value has two places, which take turns, or one for every round if it is read outside.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import attrs

from dataflow.kernels.ir.instructions import (
    Buffer,
    Cursor,
    Instruction,
    Map,
    Product,
    Repeat,
    Scatter,
    Tensor,
    Work,
)
from dataflow.kernels.ir.sizes import Dim, is_fixed

_MOST_WIDENED_BYTES = 16 << 20
_LIKELY_ROUNDS = 256


class Scan:
    """One loop, while it is built: `slice` and `carry`, then write the body, then `close`."""

    def __init__(self, path: str, count: Dim) -> None:
        self._path, self._count = path, count
        self._cursors: dict[Buffer, Cursor] = {}
        self._initial: dict[Tensor, Tensor] = {}
        self._inner: set[Buffer] = set()

    def slice(self, x: Tensor) -> Tensor:
        """What the body sees of x[round]."""
        inside = Buffer(x.dtype, x.buffer.size)
        self._cursors[inside] = Cursor(x.buffer, x.strides[0], self._count)
        return Tensor(inside, x.offset, x.shape[1:], x.strides[1:])

    def carry(self, initial: Tensor) -> Tensor:
        previous = Tensor.whole(Buffer(initial.dtype, initial.size), initial.shape)
        self._initial[previous] = initial
        return previous

    def close(
        self, body: Sequence[Work], fed: Sequence[Tensor], results: Sequence[Tensor]
    ) -> tuple[list[Work], list[Tensor], list[Tensor]]:
        """The instructions that replace the body, the last carried values and the stacks."""
        before, rest = self._hoist(body)
        fed = self._own_buffers(fed, rest)
        inside, after = self._sink(rest, {view.buffer for view in fed})
        self._inner = _written(rest)
        escaping = {view.buffer for view in (*results, *_read(after))}
        finals = [
            self._place(previous, new, escaping, before)
            for previous, new in zip(self._initial, fed, strict=True)
        ]
        later = [self._for_all_rounds(each) for each in after]
        stacks = [self._twin(view) for view in results]
        repeat = Repeat(self._path, self._count, tuple(inside), self._cursors)
        return [*before, *([repeat] if inside else []), *later], finals, stacks

    def _hoist(self, body: Sequence[Work]) -> tuple[list[Work], list[Work]]:
        stuck, moving = {view.buffer for view in self._initial}, set(self._cursors)
        for each in body:
            touched = {view.buffer for view in (*each.operands, *each.results)}
            if not (touched.isdisjoint(moving) and touched.isdisjoint(stuck)):
                moving.update(_written([each]))
                if not (touched.isdisjoint(stuck) and self._can_widen(each)):
                    stuck.update(_written([each]))
        self._inner = moving - stuck
        before: list[Work] = []
        rest: list[Work] = []
        for each in body:
            written = _written([each])
            if not written.isdisjoint(stuck):
                rest.append(each)
            else:
                before.append(each if written.isdisjoint(moving) else self._for_all_rounds(each))
        return before, rest

    def _own_buffers(self, fed: Sequence[Tensor], body: list[Work]) -> list[Tensor]:
        """Each new value as the whole of a buffer that the loop writes, by a copy if need be."""
        free, owned = _written(each for each in body if isinstance(each, Instruction)), []
        free -= _written(each for each in body if isinstance(each, Repeat))
        for view in fed:
            if view.buffer in free and view.is_whole:
                free.remove(view.buffer)
                owned.append(view)
            else:
                owned.append(Tensor.whole(Buffer(view.dtype, view.size), view.shape))
                body += self._copy(owned[-1], view)
        return owned

    def _sink(self, body: Sequence[Work], needed: set[Buffer]) -> tuple[list[Work], list[Work]]:
        for each in reversed(body):
            if not (self._can_widen(each) and needed.isdisjoint(_written([each]))):
                needed.update(_written([each]), (view.buffer for view in each.operands))
        sunk: set[Buffer] = set()
        for each in body:
            follows = any(view.buffer in sunk for view in each.operands)
            if follows or (isinstance(each, Product) and each.result.buffer not in needed):
                sunk.update(_written([each]))
        inside = [each for each in body if sunk.isdisjoint(_written([each]))]
        return inside, [each for each in body if not sunk.isdisjoint(_written([each]))]

    def _place(
        self, previous: Tensor, fed: Tensor, escaping: set[Buffer], before: list[Work]
    ) -> Tensor:
        """Give a carried value its places, fill the first, and return the last."""
        takes_turns = escaping.isdisjoint([previous.buffer, fed.buffer])
        places = 2 if takes_turns else self._count + 1
        home = Tensor.new((places, *fed.shape), fed.dtype)
        self._cursors[previous.buffer] = Cursor(home.buffer, fed.size, places)
        self._cursors[fed.buffer] = Cursor(home.buffer, fed.size, places, ahead=1)
        before += self._copy(home[0], self._initial[previous])
        return home.at(0, self._count % 2 if takes_turns else self._count)

    def _can_widen(self, each: Work) -> bool:
        if not isinstance(each, Instruction) or isinstance(each, Scatter):
            return False
        round_bytes = each.result.buffer.size * each.result.dtype.itemsize
        rounds = self._count if is_fixed(self._count) else _LIKELY_ROUNDS
        return is_fixed(round_bytes) and rounds * round_bytes <= _MOST_WIDENED_BYTES

    def _for_all_rounds(self, each: Work) -> Instruction:
        assert isinstance(each, Instruction)
        result, operands = self._twin(each.result), tuple(map(self._twin, each.operands))
        if not isinstance(each, Product):
            return attrs.evolve(each, result=result, operands=operands)
        if operands[1].strides[0]:
            return attrs.evolve(each, result=result, operands=operands, batch=each.batch + 1)
        rows = operands[0].moveaxis(0, each.batch), each.operands[1]
        return attrs.evolve(each, result=result.moveaxis(0, each.batch), operands=rows)

    def _twin(self, view: Tensor) -> Tensor:
        buffer = view.buffer
        if buffer in self._inner and buffer not in self._cursors:
            home = Buffer(buffer.dtype, self._count * buffer.size)
            self._cursors[buffer] = Cursor(home, buffer.size, self._count)
        cursor = self._cursors.get(buffer) or Cursor(buffer, 0, self._count)
        offset = view.offset + cursor.ahead * cursor.step
        return Tensor(cursor.home, offset, (self._count, *view.shape), (cursor.step, *view.strides))

    def _copy(self, destination: Tensor, source: Tensor) -> list[Work]:
        return [Map(self._path, destination, (source,), "cast")] if source.size else []


def _written(body: Iterable[Work]) -> set[Buffer]:
    return {view.buffer for each in body for view in each.results}


def _read(body: Iterable[Work]) -> list[Tensor]:
    return [view for each in body for view in each.operands]
