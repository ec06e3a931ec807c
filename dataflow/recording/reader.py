"""Read a recording, one batch at a time."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from dataflow.errors import InputError
from dataflow.recording import container
from dataflow.recording.header import Header
from dataflow.recording.journal import RESULTS, input_key, output_key
from dataflow.streams import codec

_MALFORMED = (TypeError, ValueError, LookupError, AttributeError)


@attrs.frozen
class Event:
    kind: str
    fields: list[Any]
    tokens: list[Any]
    digests: list[int]


class Recording:
    """Use it in a `with` block. Iterating gives each batch's events."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._messages = container.messages(self.path)
        first = next(self._messages, None)
        if first is None:
            raise InputError(
                f"{path}: it ends before a recording's header; the process was stopped as it "
                "began, or another program wrote it"
            )
        self.start_ns = self.end_ns = first.log_time
        with self.checking():
            self.header = Header.decode(first.data)

    def __iter__(self) -> Iterator[list[Event]]:
        classes: codec.Classes = {}
        for message in self._messages:
            self.end_ns = message.log_time
            with self.checking():
                events = _events(codec.decode(message.data, classes))
            yield events

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """A checksum shows only that the bytes are as written, not that they make sense."""
        try:
            yield
        except _MALFORMED as error:
            raise InputError(f"{self.path}: the recording cannot be read: {error}") from error

    def __enter__(self) -> Recording:
        return self

    def __exit__(self, *_: object) -> None:
        self._messages.close()


def _events(batch: Any) -> list[Event]:
    tokens = {key: iter(each) for key, each in batch["tokens"].items()}
    digests = iter(batch["digests"].tolist())
    events = []
    for kind, *fields in batch["events"]:
        key, stored, digested = _extent(kind, fields)
        events.append(Event(kind, fields, _next(tokens.get(key), stored), _next(digests, digested)))
    return events


def _extent(kind: str, fields: list[Any]) -> tuple[str, int, int]:
    """Where an event's tokens are, how many it has, and how many digests."""
    match kind:
        case "input":
            return input_key(fields[0]), fields[1], 0
        case "output":
            return output_key(fields[0]), fields[1], 0
        case "set":
            return RESULTS, len(fields[0]), 0
        case "result":
            _, needs, (taken, _, _), counts, _ = fields
            return RESULTS, sum(counts), taken * sum(needs)
        case "fire":
            return "", 0, sum(fields[4])
    return "", 0, 0


def _next(items: Iterator[Any] | None, count: int) -> list[Any]:
    taken = list(itertools.islice(items or (), count)) if count else []
    if len(taken) != count:
        raise ValueError(f"an event needs {count} tokens or digests, and {len(taken)} are there")
    return taken
