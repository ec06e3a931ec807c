"""The flight recorder: a stream's last seconds in memory, written out only if they are wanted."""

from __future__ import annotations

import itertools
import os
from collections import deque
from pathlib import Path

import attrs

from dataflow.errors import LOG, DataflowError, InputError, RecordingWarning, UsageError
from dataflow.recording import container
from dataflow.recording.journal import Journal
from dataflow.streams import snapshot
from dataflow.streams.core import StreamCore

_SEGMENTS = 4
"""The window is renewed in this many parts, so it is at most a quarter longer than asked."""


class FlightRecorder:
    """Pass one as `record=` to keep a stream's last `seconds`, in at most about `max_bytes`.

    If the stream fails they are written to `path`, as a recording that starts from a snapshot.
    """

    def __init__(
        self, path: str | os.PathLike[str], seconds: float = 30.0, *, max_bytes: int = 64 << 20
    ) -> None:
        if not all(isinstance(each, int | float) and each > 0 for each in (seconds, max_bytes)):
            raise UsageError(
                f"a flight recorder's seconds and max_bytes must be positive, got {seconds!r} "
                f"and {max_bytes!r}"
            )
        self._path, self._seconds, self._max_bytes = Path(path), seconds, max_bytes
        self._flight: _Flight | None = None
        self.saved: list[Path] = []
        """The files that it has written."""

    def save(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write what it holds now, during the stream or after. A taken name gets a number."""
        if self._flight is None:
            raise UsageError("this flight recorder has no stream yet; pass it as record= first")
        messages = self._flight.messages()
        free = _free_name(self._path if path is None else Path(path))
        writer = container.create(free)
        try:
            for message in messages:
                writer.write(message)
            writer.finish()
        except OSError as error:
            raise InputError(f"{free}: {error.strerror}; save it elsewhere") from None
        finally:
            writer.close()
        self.saved.append(free)
        return free

    def _watch(self, core: StreamCore) -> _Flight:
        if self._flight is not None:
            raise UsageError("this flight recorder has a stream already; make one for each stream")
        self._flight = _Flight(core, self)
        return self._flight


@attrs.define
class _Segment:
    start: float
    messages: list[bytes]
    """A header with a snapshot, and the batches that follow it."""
    size: int


class _Flight(Journal):
    def __init__(self, core: StreamCore, owner: FlightRecorder) -> None:
        super().__init__(core)
        snapshot.check_declared(core.network, self.recorded)
        self._owner = owner
        self.batch_bytes = min(self.batch_bytes, owner._max_bytes / _SEGMENTS / 2)
        self._segments: deque[_Segment] = deque()
        self._closing: bytes | None = None
        self._reported = False
        self._begin(None if core.options.restore is None else bytes(core.options.restore))

    def messages(self) -> list[bytes]:
        self.on_full()
        if not self._segments:
            raise UsageError(
                "the flight recorder holds nothing: more than its max_bytes has passed since the "
                "last moment between firings; raise max_bytes="
            )
        batches = [batch for segment in self._segments for batch in segment.messages[1:]]
        return [self._segments[0].messages[0], *batches, self._closing or self.closing_batch()]

    def on_full(self) -> None:
        if (batch := self.seal()) is None or not self._segments:
            return
        latest = self._segments[-1]
        latest.messages.append(batch)
        latest.size += len(batch)
        if latest.size > self._owner._max_bytes / _SEGMENTS:
            self._due = -float("inf")
        while sum(segment.size for segment in self._segments) > self._owner._max_bytes:
            self._segments.popleft()

    def on_settled(self) -> None:
        super().on_settled()
        core, network = self.core, self.core.network
        if core.now() < self._due or network.failure or snapshot.mid_firing(network, self.recorded):
            return
        self.on_full()
        try:
            self._begin(snapshot.take(core.plan, network, {}, self.recorded, self.note_opaque))
        except DataflowError as error:
            self._due = core.now() + self._owner._seconds / _SEGMENTS
            core.warn(RecordingWarning(f"the flight recorder cannot renew its window: {error}"))
        segments = self._segments
        while len(segments) > 1 and segments[1].start <= core.now() - self._owner._seconds:
            segments.popleft()

    def on_failure(self) -> None:
        if not self._reported:
            self._reported = True
            try:
                LOG.info("the failed stream is recorded in %s", self._owner.save())
            except DataflowError as error:
                self.core.warn(RecordingWarning(f"the flight recording was not written: {error}"))

    def on_halt(self) -> None:
        self._closing = self.closing_batch()
        if self.core.network.failure is not None:
            self.on_failure()

    def _begin(self, state: bytes | None) -> None:
        header, now = self.header(state), self.core.now()
        self._segments.append(_Segment(now, [header], len(header)))
        self._due = now + self._owner._seconds / _SEGMENTS


def _free_name(path: Path) -> Path:
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not os.path.lexists(each))
