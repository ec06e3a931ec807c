"""On the driver: the files or the flight recorder that a stream's notes go to."""

from __future__ import annotations

import os
from collections.abc import Callable
from time import perf_counter
from typing import Any

from dataflow.cluster.messages import Notes, Watching
from dataflow.errors import UsageError
from dataflow.recording.flight import Extent, FlightRecorder, FlightWindow
from dataflow.recording.recorder import RecordingFile
from dataflow.recording.trace import TraceFile
from dataflow.streams.endpoint import Endpoint


class Archive:
    def __init__(
        self, record: Any, trace: Any, now: Callable[[], float], warn: Callable[[Warning], None]
    ) -> None:
        """`record` and `trace` are the stream's options. Close it, however the stream ends."""
        self._started = perf_counter()
        self._file: RecordingFile | None = None
        self._window: FlightWindow | None = None
        self._trace: TraceFile | None = None
        self._closing_batch: bytes | None = None
        if isinstance(record, FlightRecorder):
            self._window = FlightWindow(record, now, lambda: self._closing_batch)
        elif isinstance(record, str | os.PathLike):
            self._file = RecordingFile(record, warn)
        elif record is not None:
            raise UsageError(f"record= takes a path or a FlightRecorder, got {record!r}")
        try:
            self._trace = None if trace is None else TraceFile(trace, warn)
        except BaseException:
            self.close()
            raise

    def watching(self) -> Watching:
        extent = self._window.extent if self._window else Extent() if self._file else None
        return Watching(extent, perf_counter() - self._started if self._trace else None)

    def take(self, notes: Notes) -> None:
        self._closing_batch = notes.closing_batch
        for is_header, message in notes.recording:
            if self._window is not None:
                (self._window.begin if is_header else self._window.add)(message)
            elif self._file is not None:
                self._file.add(message)
        if self._trace is not None:
            for event in notes.trace:
                self._trace.add(event)

    def cut_short(self) -> None:
        """The stream was lost, in a way that no event tells."""
        self._closing_batch = None

    def save_failure(self, stream: Endpoint) -> None:
        if self._window is not None:
            self._window.save_failure(stream)

    def close(self) -> None:
        if self._file is not None:
            self._file.close(self._closing_batch)
        if self._trace is not None:
            self._trace.close()
