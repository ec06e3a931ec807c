"""A folder of recordings that stays under a cap."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import threading
from pathlib import Path

from dataflow.actors.observer import Observer
from dataflow.errors import GraphError, InputError
from dataflow.recording.flight import FlightRecorder
from dataflow.recording.recorder import Recorder
from dataflow.streams.core import StreamCore

_FLIGHT_SECONDS = 30.0
_FLIGHT_BYTES = 8 << 20
_OWN_FILE = re.compile(r".+-\d{8}T\d{6}Z-[0-9a-f]{12}\.mcap")


class Folder:
    """It deletes only files that are named as it names them. Any thread may call it."""

    def __init__(self, path: Path, cap: int, *, failures_only: bool) -> None:
        self.path, self.cap, self.failures_only = path, cap, failures_only
        self._lock = threading.RLock()
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            found = {f: f.stat() for f in path.iterdir() if _OWN_FILE.fullmatch(f.name)}
            if not os.access(path, os.W_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        except OSError as error:
            raise InputError(
                f"cannot record to {str(path)!r}: {error.strerror}; give a folder that is writable"
            ) from None
        oldest_first = sorted(found, key=lambda file: found[file].st_mtime_ns)
        self._finished = {file: found[file].st_size for file in oldest_first}
        self._growing: dict[Path, int] = {}
        self.size = sum(self._finished.values())

    def reserve(self, file: Path, more: int) -> None:
        """Make room for a file to grow, or raise OSError if open recordings fill the cap."""
        with self._lock:
            if self.size + more > self.cap and sum(self._growing.values()) + more > self.cap:
                raise OSError(errno.EDQUOT, f"open recordings fill the cap of {self.cap} bytes")
            self._growing[file] = self._growing.get(file, 0) + more
            self.size += more
            self._prune()

    def settle(self, file: Path) -> None:
        """The file will not grow again, and may be deleted in its turn."""
        with self._lock:
            self.size -= self._growing.pop(file, 0)
            with contextlib.suppress(OSError):
                self._finished[file] = file.stat().st_size
                self.size += self._finished[file]
            self._prune()

    def _prune(self) -> None:
        while self.size > self.cap and self._finished:
            oldest = next(iter(self._finished))
            self.size -= self._finished.pop(oldest)
            with contextlib.suppress(OSError):
                oldest.unlink()


class ServedRecording:
    """One stream's file in a folder. It is the stream's `record=`."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self.path = folder, folder.path / f"{name}.mcap"

    def __watch_stream__(self, core: StreamCore) -> Observer:
        folder = self._folder
        if folder.failures_only:
            most = min(_FLIGHT_BYTES, folder.cap // 2 + 1)
            # A graph that cannot be snapshot has no window, so all of its stream is recorded.
            with contextlib.suppress(GraphError):
                return FlightRecorder(self.path, _FLIGHT_SECONDS, max_bytes=most).__watch_stream__(
                    core
                )
        return Recorder(self.path, core, functools.partial(folder.reserve, self.path))

    def close(self, *, failed: bool) -> Path | None:
        """The file, if it is kept."""
        if self._folder.failures_only and not failed:
            with contextlib.suppress(OSError):
                self.path.unlink()
        self._folder.settle(self.path)
        return self.path if os.path.exists(self.path) else None
