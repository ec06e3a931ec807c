"""The MCAP file around a recording: one uncompressed, checksummed chunk for each message.

It is written from mcap's records, since its `Writer` keeps an index entry for every chunk, and a
recording that is flushed twice a second may run for weeks.
"""

from __future__ import annotations

import contextlib
import os
import struct
import time
import zlib
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias, cast

from mcap import records
from mcap.data_stream import RecordBuilder
from mcap.exceptions import EndOfFile, McapError, RecordLengthLimitExceeded
from mcap.stream_reader import CRCValidationError, StreamReader, breakup_chunk

from dataflow.errors import InputError

VERSION = 1
_MAGIC = b"\x89MCAP0\r\n"
_TOPICS = ("/header", "/events")

Reserve: TypeAlias = Callable[[int], None]
"""Hears of the bytes that are about to be written, and may refuse them with an OSError."""


class Writer:
    """The first message is the header, and each later one a batch of events."""

    def __init__(self, path: Path, reserve: Reserve | None) -> None:
        self._file = path.open("xb", buffering=0)
        self._path, self._reserve = path, reserve
        self._sequence = 0

    def write(self, payload: bytes) -> None:
        now, inner, outer = time.time_ns(), RecordBuilder(), RecordBuilder()
        if not self._sequence:
            records.Header("", "trio-dataflow").write(outer)
            for number, topic in enumerate(_TOPICS, 1):
                version = {"version": str(VERSION)}
                records.Channel(number, topic, "dataflow", version, schema_id=0).write(inner)
        channel = 2 if self._sequence else 1
        records.Message(channel, now, payload, now, self._sequence % 2**32).write(inner)
        data = inner.end()
        records.Chunk("", data, now, now, zlib.crc32(data), len(data)).write(outer)
        self._put((b"" if self._sequence else _MAGIC) + outer.end())
        self._sequence += 1

    def finish(self) -> None:
        builder = RecordBuilder()
        records.DataEnd(0).write(builder)
        records.Footer(0, 0, 0).write(builder)
        self._put(builder.end() + _MAGIC)

    def close(self) -> None:
        """A file that did not get its header is no recording, and is removed."""
        with contextlib.suppress(OSError):
            self._file.close()
            if not self._sequence:
                self._path.unlink()

    def _put(self, data: bytes) -> None:
        if self._reserve is not None:
            self._reserve(len(data))
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest) :]


def create(path: str | os.PathLike[str], reserve: Reserve | None = None) -> Writer:
    try:
        return Writer(Path(path), reserve)
    except FileExistsError:
        raise InputError(
            f"{path}: it exists, and a recording never overwrites; remove it or choose another name"
        ) from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; record to a folder that is writable") from None


class _Bounded:
    """Refuses a read past the end before anything is allocated for it."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._left = file, size

    def read(self, length: int) -> bytes:
        if not 0 <= length <= self._left:
            raise EndOfFile
        self._left -= length
        return self._file.read(length)


def messages(path: Path) -> Generator[records.Message, None, None]:
    """The whole messages of a file. It may be torn at its end, but not damaged."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if file.read(len(_MAGIC)) != _MAGIC:
                raise InputError(
                    f"{path}: expected an MCAP recording, got "
                    f"{'other data' if size else 'an empty file'}; give a file that record= wrote"
                )
            file.seek(max(len(_MAGIC), size - len(_MAGIC)))
            is_finished = file.read() == _MAGIC
            file.seek(0)
            yield from _checked(path, cast(Any, _Bounded(file, size)), size, is_finished)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give the path of a recording") from None


def _damaged(path: Path, what: object) -> InputError:
    return InputError(f"{path}: the recording is damaged: {what}; copy it again from its source")


def _checked(
    path: Path, file: IO[bytes], size: int, is_finished: bool
) -> Iterator[records.Message]:
    count, version = 0, None
    try:
        for record in _records(StreamReader(file, emit_chunks=True, record_size_limit=size)):
            if isinstance(record, records.Channel):
                version = _version(path, record)
            elif isinstance(record, records.Message):
                if version is None or record.sequence != count % 2**32:
                    raise _damaged(path, f"message {count} is missing")
                count += 1
                yield record
    except (EndOfFile, RecordLengthLimitExceeded):
        if is_finished:
            raise _damaged(path, f"a length after message {count} is past the file's end") from None
    except CRCValidationError:
        raise _damaged(path, f"the checksum of message {count} differs") from None
    except (McapError, ValueError, OverflowError, struct.error) as error:
        raise _damaged(path, f"message {count} is malformed ({error})") from None


def _records(reader: StreamReader) -> Iterator[records.McapRecord]:
    for record in reader.records:
        if not isinstance(record, records.Chunk):
            yield record
        elif record.compression:
            raise ValueError("it is compressed, which no recording is")
        else:
            yield from breakup_chunk(record, validate_crc=True)


def _version(path: Path, channel: records.Channel) -> str:
    if channel.message_encoding != "dataflow":
        raise InputError(
            f"{path}: this MCAP file is another program's; give one that record= wrote"
        )
    if (version := channel.metadata.get("version")) != str(VERSION):
        raise InputError(
            f"{path}: the recording has format version {version}, and this release reads up to "
            f"{VERSION}; upgrade trio-dataflow"
        )
    return version
