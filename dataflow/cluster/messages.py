"""What a driver and a worker say to each other. One Ray call carries many streams' messages.

A worker has at most one call in hand. It answers every order with a report, and may add reports
of other streams. A report is cut at one instant: its log, its outputs and the commands that it
acknowledges all agree. So whatever a dead worker did after its last report can be done again.

A worker never waits to obey a command. Waiting is the driver's, and what it waits for is sent
whole with each order, so that any worker can take it up.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from dataflow.actors.draining import DrainStatus
from dataflow.cluster.shipping import PackedToken
from dataflow.errors import DataflowError
from dataflow.recording.flight import Extent
from dataflow.streams.barrier import Cut

Command: TypeAlias = tuple[str, Any]
"""`input` or `set` with packed tokens by name, `end` with names, `reset` or `interrupt` with a
path, or `halt` with a packed error."""


class Goal(enum.IntEnum):
    REST = enum.auto()
    """Nothing can fire, and all output is sent."""
    OVER = enum.auto()
    DRAIN = enum.auto()
    """The owner has left, and the sinks have had all that can reach them."""
    FLUSH = enum.auto()
    """The same, with the inputs ended."""
    SNAPSHOT = enum.auto()
    CUT = enum.auto()
    """The same, for a checkpoint."""
    PAUSE = enum.auto()
    """The sources are paused. It is never answered, so that it holds on any worker."""
    QUIET = enum.auto()
    LEAVE = enum.auto()
    """Give the stream up, once no firing is under way."""
    LEAVE_NOW = enum.auto()
    CLOSE = enum.auto()


LEAVING = frozenset({Goal.LEAVE, Goal.LEAVE_NOW})


class Watching(NamedTuple):
    """What the stream's owner has asked for with `record=` and `trace=`."""

    record: Extent | None
    trace_from: float | None
    """The trace's time so far, in seconds."""


class Notes(NamedTuple):
    """The next part of a stream's recording and of its trace."""

    recording: list[tuple[bool, bytes]]
    """Messages, each after whether it is a header."""
    closing_batch: bytes | None
    trace: list[str]


class Opening(NamedTuple):
    """A stream starts from `parameters` and `restore`, or goes on from its `log`."""

    context: bytes
    parameters: dict[str, PackedToken]
    restore: bytes | None
    log: Sequence[bytes] = ()
    counts: bytes | None = None
    failure: bytes | None = None
    watching: Watching | None = None
    span_headers: dict[str, str] | None = None
    checkpointed: bool = False
    seed: int | None = None


class Order(NamedTuple):
    stream: int
    opening: Opening | None
    commands: list[Command]
    goals: dict[int, int]
    allowed: dict[str, int]
    """How many tokens of each output may have been sent, since the stream began."""
    waiting: list[str]
    """The inputs on which a sender waits for room."""
    confirmed: Mapping[str, int]
    """The counts of the last checkpoint that is on disk."""


class Status(NamedTuple):
    is_at_rest: bool
    is_over: bool
    room: dict[str, int]
    exhausted: list[str]
    """The outputs that have ended, and hold no more tokens."""
    drain: DrainStatus | None = None
    is_draining: bool = False
    wants_checkpoint: bool = False


class LogEntry(NamedTuple):
    """The next part of a stream's log."""

    data: bytes | None = None
    is_keyframe: bool = False
    """All earlier parts can be dropped."""
    gap: str | None = None
    """Why the log is of no use until the next keyframe."""


class StreamUpdate(NamedTuple):
    stream: int
    status: Status
    entries: list[LogEntry]
    outputs: list[tuple[str, list[PackedToken] | None]]
    """None drops the output's unread tokens."""
    answers: dict[int, bytes | Cut | DataflowError | None]
    """For each goal that was reached."""
    notes: Notes | None
    counts: bytes
    warnings: list[Warning]
    failure: bytes | None


class Rejection(NamedTuple):
    """The worker could not open the stream, or cannot go on with it."""

    stream: int
    error: bytes
