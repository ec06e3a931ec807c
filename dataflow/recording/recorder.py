"""Record a whole stream to a file, as it runs."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable

from dataflow.errors import RecordingWarning
from dataflow.recording import container
from dataflow.recording.journal import Journal
from dataflow.streams.core import StreamCore

FLUSH_SECONDS = 0.4


class Recorder(Journal):
    watches_channels = False

    def __init__(self, path: str | os.PathLike[str], core: StreamCore) -> None:
        super().__init__(core)
        self._path = path
        self._writing = threading.Lock()
        header = self.header(None if core.options.restore is None else bytes(core.options.restore))
        self._writer: container.Writer | None = container.create(path)
        self._write(lambda writer: writer.write(header))
        _FLUSHER.add(self)

    def on_full(self) -> None:
        self._write(self._write_batch)

    def on_failure(self) -> None:
        self._write(self._write_batch)

    def on_halt(self) -> None:
        self._closing = self.closing_batch()

    def on_close(self) -> None:
        _FLUSHER.remove(self)

        def finish(writer: container.Writer) -> None:
            self._write_batch(writer)
            writer.write(self._closing)
            writer.finish()
            writer.close()
            self._writer = None

        self._write(finish)

    def _write_batch(self, writer: container.Writer) -> None:
        if (batch := self.seal()) is not None:
            writer.write(batch)

    def _write(self, action: Callable[[container.Writer], None]) -> None:
        with self._writing:
            if self._writer is None:
                self.seal()
                return
            try:
                action(self._writer)
            except OSError as error:
                self._writer.close()
                self._writer = None
                self.core.warn(
                    RecordingWarning(
                        f"the recording {str(self._path)!r} has stopped: {error.strerror}. It "
                        "replays up to this point, and the stream goes on."
                    )
                )


class _Flusher:
    """One thread writes what all recorders hold, so that an idle stream loses nothing either."""

    def __init__(self) -> None:
        self._recorders: set[Recorder] = set()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def add(self, recorder: Recorder) -> None:
        with self._lock:
            self._recorders.add(recorder)
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(
                    target=self._run, name="dataflow flush", daemon=True
                )
                self._thread.start()

    def remove(self, recorder: Recorder) -> None:
        with self._lock:
            self._recorders.discard(recorder)

    def _run(self) -> None:
        while True:
            time.sleep(FLUSH_SECONDS)
            with self._lock:
                recorders = list(self._recorders)
                if not recorders:
                    self._thread = None
                    return
            while recorders:
                recorders.pop().on_full()


_FLUSHER = _Flusher()
