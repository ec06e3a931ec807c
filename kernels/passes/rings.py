"""States as rings, so that a cache which shifts by a frame at each step is never moved.

    fed = concatenate([previous[1:], frame])

Such a state is the last few frames. A lane keeps them in a ring, and a step stores one frame and
loads only those that it reads. A state with a delay is a ring too, and any other is a ring of one.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from dataflow.kernels.ir.instructions import Buffer, Map, State, Tensor, Work, dense_strides
from dataflow.kernels.passes.copy_propagation import Box, Origins
from dataflow.kernels.passes.references import is_passed_by_reference

_LEAST_FRAME_BYTES = 128
_LEAST_SHIFTED_BYTES = 2048
_MOST_PIECES = 256


@attrs.frozen(eq=False)
class Ring:
    state: int
    frames: Tensor
    """Where its frames, oldest first, lie among all the values that the state holds."""
    fed: Tensor
    loaded: Tensor
    """Where a step finds the oldest frame, and after it any others that it reads."""
    spans: Sequence[range] = (range(1),)
    """The frames that are to be loaded there."""

    @property
    def length(self) -> int:
        return int(self.frames.shape[0])

    def loading_only(self, read: Sequence[Tensor]) -> Ring:
        """The ring that loads just the frames under these views of `loaded`."""
        used = np.zeros(self.loaded.size, bool)
        for view in read:
            (view.view_of(used) if view.is_fixed else used)[...] = True
        frames = np.flatnonzero(used.reshape(-1, self.fed.size).any(axis=1)) if used.size else used
        runs = np.split(frames, np.flatnonzero(np.diff(frames) > 1) + 1)
        return attrs.evolve(self, spans=[range(run[0], run[-1] + 1) for run in runs if run.size])


def as_rings(states: Sequence[State], work: Sequence[Work]) -> tuple[list[Ring], list[Work]]:
    """The rings, and the instructions with the copies between rings and states added.

    A state that is large and does not shift, or that varies in size, gets none.
    """
    origins = Origins(work)
    rings: list[Ring] = []
    first: list[Work] = []
    last: list[Work] = []
    for number, state in enumerate(states):
        previous, fed = state.previous, state.fed
        may_shift = state.delay == 1 and previous.is_fixed and fed.is_fixed
        parts = _parts(state, origins) if may_shift and fed.buffer in origins else []
        if not parts and state.delay == 1 and is_passed_by_reference(previous):
            continue
        if not parts:
            held = Buffer(fed.dtype, state.delay * fed.size)
            frames = Tensor.whole(held, (state.delay, *fed.shape))
            rings.append(Ring(number, frames, fed, previous))
        for frames in parts:
            newest = frames[-1]
            newest = attrs.evolve(newest, buffer=fed.buffer, offset=fed.offset + newest.offset)
            rings.append(Ring(number, frames, _like(newest), _like(frames)))
            first.append(Map("", frames, (rings[-1].loaded,), "cast"))
            last.append(Map("", rings[-1].fed, (newest,), "cast"))
    return rings, [*first, *work, *last]


def _parts(state: State, origins: Origins) -> list[Tensor]:
    """The state's previous value, shared out among rings. Nothing if no part of it shifts."""
    previous = state.previous
    if previous.nbytes < _LEAST_SHIFTED_BYTES:
        return []
    pieces = origins.pieces(state.fed, _MOST_PIECES) or []
    taken, parts = np.zeros(previous.size, bool), []
    for box, origin in pieces:
        frames = _shifting(previous, box, origin)
        if frames is not None and not frames.view_of(taken).any():
            frames.view_of(taken)[...] = True
            parts.append(frames)
    if not parts:
        return []
    for box, _ in pieces:
        covered = previous[box].view_of(taken)
        if not covered.any():
            parts.append(previous[box][None])
        elif not covered.all():
            return []
    return parts


def _shifting(previous: Tensor, box: Box, origin: Tensor) -> Tensor | None:
    """The frames, if this box of the new value is the old one moved along an axis."""
    place = previous[box]
    distance = origin.offset - place.offset
    if (origin.buffer, origin.strides) != (place.buffer, place.strides) or not distance:
        return None
    for axis, stride in enumerate(dense_strides(previous.shape)):
        shift, rest = divmod(int(distance), int(stride))
        start, stop = box[axis].start + min(shift, 0), box[axis].stop + max(shift, 0)
        if rest or start < 0 or stop > previous.shape[axis] or place.shape[axis] % shift:
            continue
        span = previous[(*box[:axis], slice(start, stop), *box[axis + 1 :])]
        windows = span.windows(axis, abs(shift), abs(shift))
        frames = windows.moveaxis(axis, 0).moveaxis(-1, axis + 1)[:: 1 if shift > 0 else -1]
        is_worthwhile = (
            frames[0].nbytes >= _LEAST_FRAME_BYTES and place.nbytes >= _LEAST_SHIFTED_BYTES
        )
        return frames if is_worthwhile else None
    return None


def _like(view: Tensor) -> Tensor:
    return Tensor.new(view.shape, view.dtype)
