"""Structured logs: each event has a name and fields, and the command prints it as a JSON line."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import threading
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from dataflow.server.json_encoding import to_json

LOG = logging.getLogger("dataflow.server")

_STANDARD_ERROR = 2
_MOST_WAITING_LINES = 10_000
_FLUSH_SECONDS = 2.0


def log(event: str, level: int = logging.INFO, **fields: Any) -> None:
    """Under any formatter the fields are escaped JSON, so a client's text cannot forge a line."""
    if LOG.isEnabledFor(level):
        given = {name: value for name, value in fields.items() if value is not None}
        LOG.log(level, "%s %s", event, to_json(given), extra={"event": event, "fields": given})


@contextlib.contextmanager
def json_logs(level: str) -> Iterator[None]:
    """All logs and warnings go to standard error, a JSON object to a line."""
    handler, root, ours = LineWriter(_STANDARD_ERROR), logging.root, logging.getLogger("dataflow")
    handler.setLevel(level.upper())
    earlier = ours.level
    root.addHandler(handler)
    ours.setLevel(level.upper())
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        ours.setLevel(earlier)
        root.removeHandler(handler)
        handler.finish()


class LineWriter(logging.Handler):
    """Writes from a thread of its own, since a pipe that nobody reads blocks its writer.

    Lines that find the queue full are dropped, and the next one that fits is preceded by their
    count. The thread avoids `sys.stderr`: were it stuck holding that lock, Python could not exit.
    """

    def __init__(self, descriptor: int, most_waiting: int = _MOST_WAITING_LINES) -> None:
        super().__init__()
        self._descriptor, self._most_waiting, self._dropped = descriptor, most_waiting, 0
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._write, name="log writer", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= self._most_waiting:
            self._dropped += 1
            return
        self._report_dropped()
        try:
            self._lines.put(_json_line(record))
        except Exception:
            self.handleError(record)

    def finish(self) -> None:
        """Give the lines that wait a moment to be written."""
        self._report_dropped()
        self._lines.put(None)
        self._thread.join(_FLUSH_SECONDS)

    def _report_dropped(self) -> None:
        if self._dropped:
            told = {"event": "lines dropped", "fields": {"count": self._dropped}}
            self._lines.put(_json_line(logging.makeLogRecord({"levelname": "WARNING", **told})))
            self._dropped = 0

    def _write(self) -> None:
        for line in iter(self._lines.get, None):
            data = f"{line}\n".encode()
            with contextlib.suppress(OSError):  # there is nowhere left to tell of it
                while data:
                    data = data[os.write(self._descriptor, data) :]


def _json_line(record: logging.LogRecord) -> str:
    line = {
        "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
        "level": record.levelname.lower(),
        "event": getattr(record, "event", "message"),
        **getattr(record, "fields", {"logger": record.name, "message": record.getMessage()}),
    }
    if record.exc_info:
        line["traceback"] = logging.Formatter().formatException(record.exc_info)
    return to_json(line)
