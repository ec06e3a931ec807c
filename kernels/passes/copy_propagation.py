"""Copy only the elements that will be read, and from where they were first made.

Exported models slice, join, pad and scatter the same data again and again. Here each copied
element is traced to its *origin*. A copy is cut down to the box that its readers need, and that box
into a few pieces whose origins are each one strided view. The copies between then have no reader.
Elements are traced one by one, so only for fixed views of buffers that are not too large.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import attrs
import numpy as np

from dataflow.kernels.ir.instructions import Array, Buffer, Gather, Map, Repeat, Tensor, Work
from dataflow.kernels.ir.sizes import is_fixed

Box: TypeAlias = tuple[slice, ...]

_INDEX_BITS = 32
_MOST_TRACED = 1 << 20
_MOST_PIECES = 8


class Origins:
    """Where each element was made: its buffer's number, above the bits of its index."""

    def __init__(self, instructions: Sequence[Work]) -> None:
        self._numbers: dict[Buffer, int] = {}
        self._buffers: list[Buffer] = []
        self._traced: dict[Buffer, Array] = {}
        repeats = (each for each in instructions if isinstance(each, Repeat))
        rewritten = {view.buffer for repeat in repeats for view in repeat.results}
        copies = [each for each in instructions if isinstance(each, Map) and each.is_copy]
        rewritten.update(each.result.buffer for each in copies if not _is_traceable(each))
        for each in copies:
            if each.result.buffer not in rewritten:
                self._trace(each)

    def __contains__(self, buffer: Buffer) -> bool:
        return buffer in self._traced

    def pieces(self, view: Tensor, most: int) -> list[tuple[Box, Tensor]] | None:
        """The boxes of a view with the origin of each, unless there are too many."""
        codes = self._codes(view)
        pending, found = [tuple(slice(0, size) for size in view.shape)], []
        while pending:
            box = pending.pop()
            inside = np.asarray(codes[box])
            parts = _cut(inside, box)
            pending += parts[::-1]
            if not parts:
                found.append((box, self._view(inside)))
            if len(found) + len(pending) > most:
                return None
        return found

    def _trace(self, copy: Map) -> None:
        buffer = copy.result.buffer
        if buffer not in self._traced:
            self._traced[buffer] = self._codes(Tensor.whole(buffer, [buffer.size]))
        copy.result.view_of(self._traced[buffer])[...] = self._codes(copy.operands[0])

    def _codes(self, view: Tensor) -> Array:
        if view.buffer in self._traced:
            return view.view_of(self._traced[view.buffer])
        if view.buffer not in self._numbers:
            self._numbers[view.buffer] = len(self._buffers)
            self._buffers.append(view.buffer)
        codes = np.array((self._numbers[view.buffer] << _INDEX_BITS) + view.offset, np.int64)
        for size, stride in zip(*view.fixed_axes, strict=True):
            codes = np.add.outer(codes, np.arange(size) * stride)
        return codes

    def _view(self, codes: Array) -> Tensor:
        first = int(codes.flat[0])
        seconds = (
            np.moveaxis(codes, axis, -1).flat[int(n > 1)] for axis, n in enumerate(codes.shape)
        )
        number, offset = divmod(first, 1 << _INDEX_BITS)
        strides = tuple(int(second) - first for second in seconds)
        return Tensor(self._buffers[number], offset, codes.shape, strides)


def _is_traceable(copy: Map) -> bool:
    views = copy.result, copy.operands[0]
    size = copy.result.buffer.size
    return all(view.is_fixed for view in views) and is_fixed(size) and size <= _MOST_TRACED


def propagate_copies(instructions: Sequence[Work], leaving: Iterable[Tensor]) -> list[Work]:
    origins = Origins(instructions)
    read: dict[Buffer, Array] = {}

    def mark(view: Tensor) -> None:
        if view.buffer in origins:
            if view.buffer not in read:
                read[view.buffer] = np.zeros(view.buffer.size, bool)
            (view.view_of(read[view.buffer]) if view.is_fixed else read[view.buffer])[...] = True

    for view in leaving:
        mark(view)
    routed: list[Work] = []
    for each in reversed(instructions):
        replacements: Sequence[Work] = [each]
        if isinstance(each, Map) and each.is_copy and each.result.buffer in origins:
            replacements = _needed_copies(each, read.get(each.result.buffer), origins)
        routed += reversed(replacements)
        for view in (view for kept in replacements for view in kept.operands):
            # A gather reads outside its view.
            mark(
                Tensor.whole(view.buffer, [view.buffer.size]) if isinstance(each, Gather) else view
            )
    return routed[::-1]


def _needed_copies(copy: Map, read: Array | None, origins: Origins) -> list[Map]:
    if read is None or not (wanted := copy.result.view_of(read)).any():
        return []
    box = tuple(_span(wanted, axis) for axis in range(wanted.ndim))
    result, source = copy.result[box], copy.operands[0][box]
    pieces = origins.pieces(source, _MOST_PIECES) if source.buffer in origins else None
    return [
        attrs.evolve(copy, result=result[part], operands=(origin,))
        for part, origin in pieces or [((), source)]
    ]


def _span(wanted: Array, axis: int) -> slice:
    """The sparsest slice along an axis that holds all that is wanted."""
    others = tuple(other for other in range(wanted.ndim) if other != axis)
    indices = np.flatnonzero(wanted.any(others))
    return slice(int(indices[0]), int(indices[-1]) + 1, int(np.gcd.reduce(np.diff(indices))) or 1)


def _cut(codes: Array, box: Box) -> list[Box]:
    """The box cut along the axis with the fewest even runs. Nothing if it is one strided view."""
    options = [(axis, _runs(codes, axis)) for axis in range(codes.ndim) if codes.shape[axis] > 1]
    uneven = [(axis, runs) for axis, runs in options if len(runs) > 1]
    if not uneven:
        return []
    axis, runs = min(uneven, key=lambda option: len(option[1]))
    first = box[axis].start
    return [(*box[:axis], slice(first + a, first + b), *box[axis + 1 :]) for a, b in runs]


def _runs(codes: Array, axis: int) -> list[tuple[int, int]]:
    """The stretches of an axis along which all origins move by one stride, within their buffers."""
    moves = np.diff(np.moveaxis(codes, axis, 0), axis=0).reshape(codes.shape[axis] - 1, -1)
    least, most = moves.min(axis=1), moves.max(axis=1)
    is_even = (least == most) & (abs(least) < 1 << (_INDEX_BITS - 1))
    if is_even.all() and (least == least[0]).all():
        return [(0, codes.shape[axis])]
    starts, strides = [0], least.tolist()
    for index, even in enumerate(is_even.tolist()):
        if not even or strides[index] != strides[starts[-1]]:
            starts.append(index + 1)
    return list(zip(starts, [*starts[1:], codes.shape[axis]], strict=True))
