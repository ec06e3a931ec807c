"""Whether a WAV or an AIFF ends where its header says. Neither library tells."""

from __future__ import annotations

import io
import os
import re
import struct
from typing import IO, TypeAlias

import attrs

_Readable: TypeAlias = IO[bytes] | io.RawIOBase
_LITTLE, _BIG = struct.Struct("<4sI"), struct.Struct(">4sI")
_CHUNK_HEADERS = {b"RIFF": _LITTLE, b"RF64": _LITTLE, b"RIFX": _BIG, b"FORM": _BIG}
_PLACEHOLDERS = (0, 0xFFFFFFFF, 0x7FFFFFFF, 0x7FFFF000, 0x80000000)
"""What programs write for a length that they cannot know, as when they write to a pipe."""
_TRAILER = re.compile(rb"TAG.{125}\Z|ID3[\2-\4]\0|APETAGEX|\0{0,4095}\Z", re.DOTALL)
"""Tags and padding, which programs append without a chunk around them."""


@attrs.frozen
class DataChunk:
    """The bytes of the chunk of samples."""

    declared: int | None
    """None if the header has a placeholder."""
    present: int
    """From its start to the end of the file."""
    runs_on: bool
    """Whether more than metadata follows its declared end."""


def find_extent(stream: _Readable) -> DataChunk | None:
    end = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    header, long_size = _CHUNK_HEADERS.get(stream.read(12)[:4]), None
    while header and len(raw := stream.read(header.size)) == header.size:
        (name, size), start = header.unpack(raw), stream.tell()
        if name == b"ds64":
            long_size = int.from_bytes(stream.read(16)[8:], "little")
        if name in (b"data", b"SSND"):
            size = size if long_size is None else long_size
            # Some writers leave out the byte that pads a chunk to an even size.
            ends = {start + size, start + size + size % 2}
            runs_on = not any(_is_metadata(stream, header, each, end) for each in ends)
            runs_on = runs_on or (size == 0 and start < end and _is_zero(stream, start))
            declared = None if size in _PLACEHOLDERS else size
            return DataChunk(declared, end - start, runs_on)
        stream.seek(start + size + size % 2)
    return None


def _is_zero(stream: _Readable, place: int) -> bool:
    """After an empty chunk, zeros are silence and not padding."""
    stream.seek(place)
    return stream.read(1) == b"\0"


def _is_metadata(stream: _Readable, header: struct.Struct, place: int, end: int) -> bool:
    while place + 1 < end:
        stream.seek(place)
        if _TRAILER.match(rest := stream.read(4096)):
            break
        name, size = header.unpack_from(rest.ljust(header.size, b"\0"))
        place += header.size + size + size % 2
        is_whole = place <= end + 1 or name in (b"LIST", b"id3 ", b"ID3 ")
        if name in _CHUNK_HEADERS or not (is_whole and re.fullmatch(rb"[\w ]{4}", name)):
            return False
    return True
