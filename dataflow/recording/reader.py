"""Read a recording, one batch at a time."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from dataflow.errors import InputError
from dataflow.recording import container, events, version1
from dataflow.recording.events import RecordedEvent
from dataflow.recording.header import Header
from dataflow.recording.signatures import Digest
from dataflow.streams import codec

_MALFORMED = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError)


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
        self.start_ns = self.end_ns = first.time_ns
        self._is_old = first.version == 1
        self.digest: Digest = version1.digest if self._is_old else codec.digest
        """The function that its digests were made with."""
        self.caveats = [version1.CAVEAT] if self._is_old else []
        self._classes: codec.Classes = {}
        with contextlib.ExitStack() as on_error, self.checking():
            on_error.push(self)
            fields = codec.decode(first.data, self._classes)
            self.header = version1.header(fields) if self._is_old else Header.from_fields(fields)
            on_error.pop_all()

    def __iter__(self) -> Iterator[list[RecordedEvent]]:
        unpack = version1.unpack if self._is_old else events.unpack
        for message in self._messages:
            self.end_ns = message.time_ns
            with self.checking():
                batch = unpack(message.data, self._classes)
            yield batch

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
