"""On a worker: a stream's recording and trace, which go to the driver with its reports.

A report is cut at one instant, so the next worker goes on from just where the notes end. A firing
that runs again there is noted only from the point that it had reached, and the recording reads as
that of a stream that never moved.
"""

from __future__ import annotations

from dataflow.actors.behavior import Claim
from dataflow.actors.observer import Observer
from dataflow.cluster.in_flight import FiringsInFlight
from dataflow.cluster.messages import Notes, Watching
from dataflow.recording.flight import Flight, Start
from dataflow.recording.trace import Tracing
from dataflow.streams.core import StreamCore


class Noting:
    """Make it before the stream starts, and call `follow` before anything fires."""

    def __init__(self, core: StreamCore, watching: Watching, *, is_new: bool) -> None:
        self._recording: list[tuple[bool, bytes]] = []
        self._trace: list[str] = []
        self._journal = (
            None if watching.record is None else _RemoteJournal(core, self, watching.record)
        )
        self.observers: list[Observer] = []
        if self._journal is not None:
            self.observers.append(self._journal)
            if is_new:
                self._journal.begin(self._journal.first_header())
        if watching.trace_from is not None:
            self.observers.append(Tracing(core, self._trace.append, watching.trace_from))

    def follow(self, firings: FiringsInFlight) -> None:
        if self._journal is not None:
            self._journal.firings = firings

    def begin(self, header: bytes | Start) -> None:
        self._recording.append((True, bytes(header)))

    def add(self, batch: bytes) -> None:
        self._recording.append((False, batch))

    def take(self) -> Notes:
        closing_batch = None if self._journal is None else self._journal.conclude()
        notes = Notes(self._recording, closing_batch, self._trace.copy())
        self._recording = []
        self._trace.clear()
        return notes


class _RemoteJournal(Flight):
    firings: FiringsInFlight

    def _new_part(self, claim: Claim) -> Claim:
        return self.firings.new_part(claim)

    def _can_renew(self) -> bool:
        """A snapshot would hold the tokens that were put back, which the events have taken."""
        return not self.firings.is_repeating and super()._can_renew()
