"""A kernel's ports and memory, as its code and its caller both see them."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from dataflow.kernels.ir.instructions import Bound, Check, DType, Growth, Shape
from dataflow.kernels.ir.sizes import Dim

WORD = 8


@attrs.frozen
class Port:
    dtype: DType
    shape: Shape
    place: int | None = None
    """Which of a frame's addresses it has, if it is passed by reference. Ports may share one."""


@attrs.frozen
class StatePort:
    previous: Port
    fed: Port
    delay: int
    growth: Growth | None


@attrs.frozen
class Signature:
    inputs: Sequence[Port]
    parameters: Sequence[Port]
    states: Sequence[StatePort]
    outputs: Sequence[Port]
    checks: Sequence[Check]
    bounds: Sequence[Bound]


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
    """The arena holds the lanes' addresses, the tokens that are passed by value, and the rows."""

    capacity: int
    """The most tokens in one call."""
    inputs: Sequence[int]
    outputs: Sequence[int]
    rows: int
    block_rows: int
    """How many tokens are worked on together."""
    size: int


@attrs.frozen
class FrameLayout:
    """A *frame* tells the code of one token's sizes, and of where its varying buffers are.

    It is a word for each symbol, each address that the caller supplies, and each slot's address. It
    is passed as one more input, and lies at the start of the token's row.
    """

    symbols: Sequence[str]
    places: int
    slots: Sequence[Sequence[Dim]]
    """The bytes of the buffers that take turns in each."""

    @property
    def words(self) -> int:
        return len(self.symbols) + self.places + len(self.slots)


@attrs.frozen
class Layout:
    """What a caller must know of a kernel."""

    signature: Signature
    lane: LaneLayout
    call: CallLayout
    frame: FrameLayout | None
    cost: Dim
    """The time that one token takes, in multiply-adds."""
    weight_bytes: int
    """What a call reads, however many tokens it has."""
    splits: bool
    """Whether threads can share the work of one token."""
