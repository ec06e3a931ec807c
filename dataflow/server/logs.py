"""Structured logs: each event has a name and fields, and the command prints it as a JSON line."""

from __future__ import annotations

import logging
from datetime import UTC, datetime
from typing import Any

from dataflow.server.plain import to_json

LOG = logging.getLogger("dataflow.server")


def log(event: str, level: int = logging.INFO, **fields: Any) -> None:
    """Under any formatter the fields are escaped JSON, so a client's text cannot forge a line."""
    if LOG.isEnabledFor(level):
        given = {name: value for name, value in fields.items() if value is not None}
        LOG.log(level, "%s %s", event, to_json(given), extra={"event": event, "fields": given})


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": getattr(record, "event", "message"),
            **getattr(record, "fields", {"logger": record.name, "message": record.getMessage()}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return to_json(line)
