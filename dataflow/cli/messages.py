"""Errors, warnings and notes, on standard error."""

from __future__ import annotations

import contextlib
import logging
import sys
import warnings
from collections.abc import Callable, Iterator

from dataflow.errors import DataflowWarning
from dataflow.files.notes import Note, warn
from dataflow.graph.names import printable


def say(message: str) -> None:
    # Through sys.stderr, which a progress bar replaces so as to stay below what is written.
    sys.stderr.write("".join(f"{printable(line)}\n" for line in message.split("\n")))


@contextlib.contextmanager
def warnings_to(take: Callable[[str], None]) -> Iterator[None]:
    """Each warning within the block becomes one line."""

    def show(message: Warning | str, *_: object, **__: object) -> None:
        kind = "note" if isinstance(message, Note) else "warning"
        take(f"{kind}: {' '.join(str(message).split())}")

    with warnings.catch_warnings(action="always", category=DataflowWarning):
        warnings.showwarning = show
        log = logging.getLogger("dataflow.cache")  # its refusals would otherwise go unseen
        handlers, log.handlers = log.handlers, [_AsWarning()]
        try:
            yield
        finally:
            log.handlers = handlers


class _AsWarning(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(record.getMessage())
