"""All that the driver knows of one stream: enough to go on with it on any worker."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from dataflow.actors.channel import ChannelSpec
from dataflow.actors.loop import Loop, Signal
from dataflow.actors.values import weigh
from dataflow.cluster.archive import Archive
from dataflow.cluster.errors import WorkerError
from dataflow.cluster.messages import (
    LEAVING,
    Command,
    Goal,
    LogEntry,
    Opening,
    Order,
    Status,
    StreamUpdate,
)
from dataflow.cluster.shipping import PackedToken, unpack, unpack_error
from dataflow.errors import LOG, DataflowError

_PROBATION_SECONDS = 10.0
_MOST_LOG_BYTES = 16 << 20
"""By how much the events may outgrow their keyframe, while no new one can be taken."""


class RemoteStreamState:
    crash_count = 0
    """The workers that have died while working on it, since it last came through."""
    probation_seconds = _PROBATION_SECONDS / 2
    """A stream that is never at rest comes through by running this long. Each crash doubles it."""
    placed_at = 0.0

    def __init__(
        self,
        number: int,
        loop: Loop,
        opening: Opening,
        inputs: Iterable[str],
        outputs: Iterable[str],
    ) -> None:
        self.number, self._opening = number, opening
        self.changed = Signal(loop)
        self.wake: Callable[[RemoteStreamState], None] = lambda stream: None
        """Tells its worker's link that it has an order."""
        self.worker: int | None = None
        self.needs_opening = True
        self.status = Status(True, False, dict.fromkeys(inputs, 0), [])
        self.counts: bytes | None = None
        self.warnings: list[Warning] = []
        self.failure: DataflowError | None = None
        self.archive: Archive | None = None
        self.is_done = False
        """No worker has it, or is to have it."""

        self.buffers: dict[str, deque[Any]] = {name: deque() for name in outputs}
        self.received = dict.fromkeys(self.buffers, 0)
        self.allowed: dict[str, int] = {}
        self.unacknowledged = dict.fromkeys(self.status.room, 0)
        self.waiting: Counter[str] = Counter()
        self.goals: dict[int, int] = {}
        self.answers: dict[int, Any] = {}
        self.confirmed: Mapping[str, int] = {}
        self._token_bytes: dict[str, int] = {}
        self._numbers = itertools.count()
        self._unsent: list[Command] = []
        self._sent: list[Command] = []
        self._muted: dict[str, Command] = {}
        """Outputs whose tokens are stale until the worker has had this interrupt."""
        self._log: list[bytes] = []
        self._log_room = 0
        self._gap: str | None = None
        self._packed_failure: bytes | None = None

    def room(self, name: str) -> int:
        return self.status.room[name] - self.unacknowledged[name]

    def read_ahead(self, name: str, channel: ChannelSpec) -> int:
        """How many tokens of an output the driver may hold, going by the size of the last ones."""
        if channel.capacity_bytes is None:
            return channel.capacity
        fitting = channel.capacity_bytes // self._token_bytes.get(name, channel.capacity_bytes)
        return min(channel.capacity, max(2, fitting))

    def command(self, kind: str, argument: Any, muting: Collection[str] = ()) -> None:
        if self.is_done:
            return
        self._unsent.append(command := (kind, argument))
        for name in argument if kind == "input" else ():
            self.unacknowledged[name] += 1
        for name in muting:
            self._muted[name] = command
            self.buffers[name].clear()
        self.wake(self)

    def pursue(self, goal: Goal) -> int:
        number = next(self._numbers)
        self.goals[number] = goal.value
        self.wake(self)
        return number

    def give_up(self, number: int) -> None:
        self.answers.pop(number, None)
        if self.goals.pop(number, None) is not None:
            self.wake(self)

    def close(self) -> None:
        """Only a goal to leave stays, since its worker may have met that already."""
        self.goals = {n: goal for n, goal in self.goals.items() if goal in LEAVING}
        self.pursue(Goal.CLOSE)
        self.changed.notify()

    def allow(self, output: str, count: int) -> None:
        """Let the worker send this many more tokens than have come."""
        if self.received[output] + count > self.allowed.get(output, 0):
            self.allowed[output] = self.received[output] + count
            self.wake(self)

    def order(self) -> Order:
        opening = None
        if self.needs_opening:
            self.needs_opening = False
            opening = self._opening._replace(
                log=self._log,
                counts=self.counts,
                failure=self._packed_failure,
                watching=None if self.archive is None else self.archive.watching(),
            )
        self._sent, self._unsent = self._unsent, []
        return Order(
            self.number,
            opening,
            self._sent,
            self.goals,
            self.allowed,
            [*+self.waiting],
            self.confirmed,
        )

    def take(self, report: StreamUpdate) -> set[int]:
        """Returns the goals that were reached."""
        self.status, self.counts = report.status, report.counts
        for entry in report.entries:
            self._extend_log(entry)
        if self.archive is not None and report.notes is not None:
            self.archive.take(report.notes)
        if self._sent:
            self._acknowledge()
        for name, packed in report.outputs:
            self._receive(name, packed)
        for warning in report.warnings:
            self.warn(warning)
        if report.failure is not None:
            self._packed_failure, self.failure = report.failure, unpack_error(report.failure)
        reached = set()
        for number, answer in report.answers.items():
            if number in self.goals:
                reached.add(self.goals.pop(number))
                self.answers[number] = answer
        self.changed.notify()
        return reached

    def warn(self, warning: Warning) -> None:
        LOG.warning("%s", warning)
        self.warnings.append(warning)

    def detach(self) -> None:
        """Its worker has gone. Whatever that had not reported is to be done again."""
        self._unsent, self._sent = self._sent + self._unsent, []
        self.goals = {n: goal for n, goal in self.goals.items() if goal not in LEAVING}
        self.worker, self.needs_opening, self.wake = None, True, lambda stream: None
        is_spent = self.status.is_over and len(self.status.exhausted) == len(self.buffers)
        if Goal.CLOSE in self.goals.values():
            self.end()
        elif self._gap is not None and not is_spent:
            self.end(WorkerError(f"the stream has lost its worker, and cannot resume: {self._gap}"))
        elif self._gap is not None:
            self.end()
        self.changed.notify()

    def end(self, failure: DataflowError | None = None) -> None:
        if failure is not None and self.archive is not None:
            self.archive.cut_short()
        self.is_done, self.failure, self._log = True, self.failure or failure, []
        self.status = self.status._replace(is_at_rest=True, is_over=True, exhausted=[*self.buffers])
        self.changed.notify()

    def _extend_log(self, entry: LogEntry) -> None:
        self._gap, size = entry.gap, len(entry.data or b"")
        if entry.is_keyframe:
            self._log, self._log_room = [], _MOST_LOG_BYTES + size
            self._opening = self._opening._replace(parameters={}, restore=None)
        else:
            self._log_room -= size
        if self._log_room < 0:
            self._log, self._gap = [], "its state has long been impossible to store"
        elif entry.data is not None:
            self._log.append(entry.data)

    def _acknowledge(self) -> None:
        sent, self._sent = self._sent, []
        for command in sent:
            for name in command[1] if command[0] == "input" else ():
                self.unacknowledged[name] -= 1
            if self._muted:
                self._muted = {n: each for n, each in self._muted.items() if each is not command}

    def _receive(self, name: str, packed: list[PackedToken] | None) -> None:
        if packed is None:
            self.buffers[name].clear()
            return
        self.received[name] += len(packed)
        self._token_bytes[name] = max([1, *map(weigh, packed)])
        if name not in self._muted:
            self.buffers[name] += map(unpack, packed)
