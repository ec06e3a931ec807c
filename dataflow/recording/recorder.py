"""Record a whole stream to a file, as it runs."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable

from dataflow.errors import RecordingWarning
from dataflow.recording import container
from dataflow.recording.journal import Journal
from dataflow.streams.core import StreamCore

_FLUSH_SECONDS = 0.4


class RecordingFile:
    """A file that grows as its stream runs. If it cannot, it stops with a warning."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        warn: Callable[[Warning], None],
        reserve: container.Reserve | None = None,
    ) -> None:
        self._path, self._warn = path, warn
        self._writer: container.ContainerWriter | None = container.create(path, reserve)

    def add(self, message: bytes | None) -> None:
        if message is not None:
            self._attempt(lambda writer: writer.write(message))

    def close(self, closing_batch: bytes | None = None) -> None:
        """Without a closing batch, the recording reads as cut short."""
        if closing_batch is not None:
            self.add(closing_batch)
            self._attempt(container.ContainerWriter.finish)
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def _attempt(self, action: Callable[[container.ContainerWriter], None]) -> None:
        try:
            if self._writer is not None:
                action(self._writer)
        except OSError as error:
            self.close()
            self._warn(
                RecordingWarning(
                    f"the recording {str(self._path)!r} has stopped: {error.strerror}. It "
                    "replays up to this point, and the stream goes on."
                )
            )


class Recorder(Journal):
    watches_channels = False

    def __init__(
        self,
        path: str | os.PathLike[str],
        core: StreamCore,
        reserve: container.Reserve | None = None,
    ) -> None:
        super().__init__(core)
        self._writing, self._process = threading.Lock(), os.getpid()
        self._closing: bytes | None = None
        header = self.first_header()
        self._file = RecordingFile(path, core.warn, reserve)
        self._file.add(header)
        _FLUSHER.add(self)

    def flush(self) -> None:
        if os.getpid() != self._process:  # a fork's copy of the lock may be held for good
            self._entries.clear()
            return
        with self._writing:
            self._file.add(self.seal())

    def on_failure(self) -> None:
        self.flush()

    def on_halt(self) -> None:
        self._closing = self.closing_batch()

    def on_close(self) -> None:
        _FLUSHER.remove(self)
        self.flush()
        with self._writing if os.getpid() == self._process else contextlib.nullcontext():
            self._file.close(self._closing)


class _Flusher:
    """One thread writes what all recorders hold, so that an idle stream loses nothing either."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """A forked child has its parent's recorders and lock, and not its thread."""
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
            time.sleep(_FLUSH_SECONDS)
            with self._lock:
                recorders = list(self._recorders)
                if not recorders:
                    self._thread = None
                    return
            while recorders:
                recorders.pop().flush()


_FLUSHER = _Flusher()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_FLUSHER.forget)
