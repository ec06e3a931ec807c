"""The memory of a lane and of a call, as a kernel's code and its caller both see it."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

WORD = 8


@attrs.frozen
class RingLayout:
    """In a lane that has taken n steps, a ring's oldest frame is the one at n modulo its length."""

    state: int
    start: int
    offset: int
    shape: Sequence[int]
    strides: Sequence[int]
    """With `offset` and `shape`, the view of the state's values that the ring's frames are."""


@attrs.frozen
class LaneLayout:
    """A lane starts with a word that marks NaN, and one that counts its steps."""

    parameters: Sequence[int]
    rings: Sequence[RingLayout]
    size: int


@attrs.frozen
class CallLayout:
    """The arena holds the lanes' addresses, each input's and output's tokens, and the rows."""

    capacity: int
    """The most tokens in one call."""
    inputs: Sequence[int]
    outputs: Sequence[int]
    rows: int
    block_rows: int
    """How many tokens are worked on together."""
    size: int


@attrs.frozen
class Layout:
    """What a caller must know of a kernel."""

    lane: LaneLayout
    call: CallLayout
    cost: int
    """The time that one token takes, in multiply-adds."""
