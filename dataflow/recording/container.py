"""The MCAP file around a recording: one uncompressed, checksummed chunk for each message.

It is written from mcap's records, since its `Writer` keeps an index entry for every chunk, and a
recording that is flushed twice a second may run for weeks. It is read from them too, since mcap's
readers trust the lengths in a file, and cannot tell a torn end from damage. Other tools may have
compressed the file, cut it into other chunks, or added channels of their own.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import os
import struct
import time
import zlib
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import IO, NamedTuple, TypeAlias

import lz4.frame
import zstandard
from mcap import records
from mcap.data_stream import ReadDataStream, RecordBuilder
from mcap.exceptions import EndOfFile, McapError
from mcap.opcode import Opcode

from dataflow.errors import InputError

VERSION = 2
MOST_EXPANSION, LEAST_CHUNK_LIMIT = 100, 32 << 20
"""A compressed chunk may hold this many times the file's size, or else this many bytes."""
_MAGIC = b"\x89MCAP0\r\n"
_ENCODING = "dataflow"
_TOPICS = ("/header", "/events")
_FRAME = struct.Struct("<BQ")
_MESSAGE = struct.Struct("<HIQQ")
"""The channel, the sequence number and two times."""
_CHUNK = struct.Struct("<QQQIIQ")
"""Two times, the size and checksum, an empty name of a compression, and the size as stored."""
_BLOCK = 1 << 16
_MALFORMED = (McapError, ValueError, OverflowError, struct.error)

Reserve: TypeAlias = Callable[[int], None]
"""Hears of the bytes that are about to be written, and may refuse them with an OSError."""


class ContainerWriter:
    """The first message is the header, and each later one a batch of events.

    A forked child shares the open file, and its copy of the writer leaves that alone.
    """

    def __init__(self, path: Path, reserve: Reserve | None) -> None:
        self._file = io.FileIO(path, "x", opener=functools.partial(os.open, mode=0o600))
        self._path, self._reserve, self._process = path, reserve, os.getpid()
        self._sequence = self._time = 0

    def write(self, payload: bytes) -> None:
        now = self._time = max(time.time_ns(), self._time + 1)  # other tools sort by it
        inner, outer = RecordBuilder(), RecordBuilder()
        if not self._sequence:
            records.Header("", "trio-dataflow").write(outer)
            for number, topic in enumerate(_TOPICS, 1):
                version = {"version": str(VERSION)}
                records.Channel(number, topic, _ENCODING, version, schema_id=0).write(inner)
        channel = 2 if self._sequence else 1
        # The payload ends both records. mcap's builder would copy it four times, holding the GIL.
        fields = _MESSAGE.pack(channel, self._sequence % 2**32, now, now)
        head = inner.end() + _FRAME.pack(Opcode.MESSAGE, len(fields) + len(payload)) + fields
        size, check = len(head) + len(payload), zlib.crc32(payload, zlib.crc32(head))
        fields = _CHUNK.pack(now, now, size, check, 0, size)
        head = outer.end() + _FRAME.pack(Opcode.CHUNK, len(fields) + size) + fields + head
        self._put(b"".join([b"" if self._sequence else _MAGIC, head, payload]))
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
            if not self._sequence and os.getpid() == self._process:
                self._path.unlink()

    def _put(self, data: bytes) -> None:
        if os.getpid() != self._process:
            return
        if self._reserve is not None:
            self._reserve(len(data))
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest) :]


def create(path: str | os.PathLike[str], reserve: Reserve | None = None) -> ContainerWriter:
    try:
        return ContainerWriter(Path(path), reserve)
    except FileExistsError:
        raise InputError(
            f"{path}: it exists, and a recording never overwrites; remove it or choose another name"
        ) from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; record to a folder that is writable") from None


def free_name(path: Path) -> Path:
    """The path, with a number if it is taken."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not os.path.lexists(each))


class Message(NamedTuple):
    data: bytes
    time_ns: int
    version: int


def messages(path: Path) -> Generator[Message, None, None]:
    """The whole messages of a file. It may be torn at its end, but not damaged."""
    try:
        with path.open("rb") as file:
            yield from _ContainerReader(path, file)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give the path of a recording") from None


class _ContainerReader:
    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path, self._file = path, file
        self._size = os.fstat(file.fileno()).st_size
        if file.read(len(_MAGIC)) != _MAGIC:
            raise InputError(
                f"{path}: expected an MCAP recording, got "
                f"{'other data' if self._size else 'an empty file'}; give a file that record= wrote"
            )
        self._written = self._before_zeros()
        """A power cut can leave zeros in place of the last bytes, from here on."""
        file.seek(max(len(_MAGIC), self._written - len(_MAGIC)))
        self._is_finished = file.read(len(_MAGIC)) == _MAGIC
        self._versions: dict[int, int | None] = {}
        """By channel. Another program's has none."""
        self._library = ""
        self._count = 0

    def __iter__(self) -> Iterator[Message]:
        self._file.seek(len(_MAGIC))
        try:
            for opcode, body in self._records():
                if (message := self._take(opcode, body)) is not None:
                    yield message
        except _MALFORMED as error:
            raise InputError(
                f"{self._path}: the recording is damaged at message {self._count}: "
                f"{str(error) or 'a length is past its end'}; copy it again from its source"
            ) from None
        if not any(self._versions.values()) and (self._versions or self._is_finished):
            by = f", written by {self._library[:80]!r}" if self._library else ""
            raise InputError(
                f"{self._path}: this MCAP file is another program's{by}; "
                "give one that record= wrote"
            )

    def _before_zeros(self) -> int:
        for end in range(self._size, 0, -_BLOCK):
            start = self._file.seek(max(0, end - _BLOCK))
            if block := self._file.read(end - start).rstrip(b"\0"):
                return start + len(block)
        return 0

    def _records(self) -> Iterator[tuple[int, bytes]]:
        """Those within chunks too, up to the end of the data or to where the file is torn."""
        try:
            for opcode, body in _framed(self._file, self._size):
                may_be_torn = self._file.tell() > self._written
                if opcode in (Opcode.DATA_END, Opcode.FOOTER):
                    return
                if opcode != Opcode.CHUNK:
                    if may_be_torn:
                        return
                    yield opcode, body
                elif (data := self._chunk(body, may_be_torn)) is not None:
                    yield from _within(data)
        except EndOfFile:
            if self._is_finished:
                raise

    def _chunk(self, body: bytes, may_be_torn: bool) -> bytes | None:
        try:
            chunk = records.Chunk.read(_stream(body))
            data = self._decompressed(chunk)
            if chunk.uncompressed_crc not in (0, zlib.crc32(data)):
                raise ValueError("its checksum differs")
        except _MALFORMED as error:
            if may_be_torn:
                return None
            raise ValueError(error) from None
        return None if may_be_torn and not chunk.uncompressed_crc else data

    def _decompressed(self, chunk: records.Chunk) -> bytes:
        if not chunk.compression:
            return chunk.data
        most, size = max(MOST_EXPANSION * self._size, LEAST_CHUNK_LIMIT), chunk.uncompressed_size
        if size > most or chunk.compression not in ("lz4", "zstd"):
            raise InputError(
                f"{self._path}: expected chunks of lz4 or zstd that hold at most {most} bytes, got "
                f"{chunk.compression[:20]!r} with {size}; rewrite it with no compression"
            )
        opened = lz4.frame.open if chunk.compression == "lz4" else zstandard.open
        try:
            with opened(io.BytesIO(chunk.data), "rb") as file:
                data: bytes = file.read(size)
        except (RuntimeError, EOFError, zstandard.ZstdError) as error:
            raise ValueError(error) from None
        if len(data) != size:
            raise ValueError("a chunk is shorter than it says")
        return data

    def _take(self, opcode: int, body: bytes) -> Message | None:
        if opcode == Opcode.HEADER:
            self._library = records.Header.read(_stream(body)).library
        elif opcode == Opcode.CHANNEL:
            channel = records.Channel.read(_stream(body))
            self._versions[channel.id] = self._version(channel)
        elif opcode == Opcode.MESSAGE:
            message = records.Message.read(_stream(body), len(body))
            if message.channel_id not in self._versions:
                raise ValueError("its channel is missing")
            if version := self._versions[message.channel_id]:
                if message.sequence not in (0, self._count % 2**32):  # in MCAP, 0 means unnumbered
                    raise ValueError("it is missing")
                self._count += 1
                return Message(message.data, message.log_time, version)
        return None

    def _version(self, channel: records.Channel) -> int | None:
        if channel.message_encoding != _ENCODING:
            return None
        version = channel.metadata.get("version", "")
        if version not in map(str, range(1, VERSION + 1)):
            raise InputError(
                f"{self._path}: the recording has format version {version:.20}, and this release "
                f"reads up to {VERSION}; upgrade trio-dataflow"
            )
        return int(version)


def _framed(file: IO[bytes], size: int) -> Iterator[tuple[int, bytes]]:
    """Each record's opcode and body. A length is checked before anything is allocated for it."""
    while (left := size - file.tell() - _FRAME.size) > -_FRAME.size:
        opcode, length = _FRAME.unpack(file.read(_FRAME.size)) if left >= 0 else (0, 0)
        if length > left or not opcode:
            raise EndOfFile
        yield opcode, file.read(length)


def _within(chunk: bytes) -> Iterator[tuple[int, bytes]]:
    try:
        yield from _framed(io.BytesIO(chunk), len(chunk))
    except EndOfFile:  # which would pass for a torn end
        raise ValueError("a record does not fit its chunk") from None


def _stream(body: bytes) -> ReadDataStream:
    return ReadDataStream(io.BytesIO(body))
