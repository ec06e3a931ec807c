"""A file that was joined from several, as by `cat` or by a service that streams speech.

FFmpeg would play an inner header as noise, stop at it, or keep the encoder's padding around it.
So the file is cut wherever its format's header starts again, and each piece is read as a file.
"""

from __future__ import annotations

import io
import itertools
import mmap
import os
import re
from typing import IO, Any, TypeAlias

Span: TypeAlias = tuple[int, int]
"""Where a piece starts and ends."""
_XING = rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb].{2,4}\0{7,32}(?:Xing|Info)"
"""The first frame of an MP3, if it states the length."""
_HEADERS = {
    "wav": rb"RIFF....WAVE(?:fmt |JUNK|LIST|bext)",
    "flac": rb"fLaC[\0\x80]\0\0\x22",
    "ogg": rb"OggS\0\x02\0{8}",
    "aiff": rb"FORM....AIF[FC][A-Z]{4}",
    "w64": rb"riff\.\x91\xcf\x11\xa5\xd6",
    "au": rb"\.snd\0\0......\0\0\0.\0...\0\0\0",
    "caf": rb"caff\0\x01\0\0desc",
    "mov": rb"\0\0\0[\x10-\x40]ftyp\w{2}",
    "asf": rb"0&\xb2u\x8ef\xcf\x11\xa6\xd9",
    "mp3": rb"ID3[\2-\4]\0.[\0-\x7f]{4}(?:[A-Z]{3}|\0{3})|" + _XING,
    "matroska": rb"\x1aE\xdf\xa3.{1,8}B\x86\x81",
    "amr": rb"#!AMR(?:-WB)?\n",
}
"""By FFmpeg's name for the format. Each is too long to occur in samples by chance."""
_NO_AUDIO = re.compile(rb"\0*+(?:.{0,20}|TAG.{125}|3DI.{7}(?:TAG.{125})?)", re.DOTALL)
"""What may be left around an ID3v2 tag: padding, its footer, and a tag of the first version."""


class Piece(io.RawIOBase):
    """Some of a file's bytes, as a file. It has no name for FFmpeg to take as a format or a URL."""

    def __init__(self, whole: IO[bytes], start: int = 0, end: int | None = None) -> None:
        self._whole, self._start, self._place = whole, start, 0
        self._size = (whole.seek(0, os.SEEK_END) if end is None else end) - start

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = max(0, offset + (0, self._place, self._size)[whence])
        return self._place

    def readinto(self, buffer: Any) -> int:
        data = self.peek(self._place, len(buffer))
        buffer[: len(data)] = data
        self._place += len(data)
        return len(data)

    def peek(self, place: int, size: int) -> bytes:
        if place >= self._size:
            return b""
        self._whole.seek(self._start + place)
        return self._whole.read(min(size, self._size - place))

    @property
    def has_xing_frame(self) -> bool:
        return re.match(_XING, self.peek(0, 64), re.DOTALL) is not None

    @property
    def last_ogg_granule(self) -> int | None:
        """The time at which its last page ends, if that is whole and ends a stream."""
        tail = self.peek(max(0, self._size - 2**16), 2**16)
        page = tail[tail.rfind(b"OggS\0") :].ljust(27, b"\0")
        is_whole = len(page) >= 27 + page[26] + sum(page[27 : 27 + page[26]])
        return (
            int.from_bytes(page[6:14], "little", signed=True) if is_whole and page[5] & 4 else None
        )


def find_pieces(whole: IO[bytes], format_: str) -> list[Span]:
    with mmap.mmap(whole.fileno(), 0, access=mmap.ACCESS_READ) as data:
        starts = [0]
        for found in re.finditer(_HEADERS.get(format_, rb"\A"), data, re.DOTALL):
            # The tracks of one Ogg file each have a first page, and those come together.
            if found.start() and not (
                format_ == "ogg" and _follows_first_page(data, found.start())
            ):
                starts.append(found.start())
        edges = itertools.pairwise([*starts, len(data)])
        pieces = [(start + _tag_size(data[start : start + 10]), end) for start, end in edges]
        filled = [(a, b) for a, b in pieces if not _NO_AUDIO.fullmatch(data, a, max(a, b))]
    return filled or pieces[:1]


def _follows_first_page(data: mmap.mmap, place: int) -> bool:
    previous = data.rfind(b"OggS\0", 0, place)
    return previous >= 0 and bool(data[previous + 5] & 2)


def _tag_size(head: bytes) -> int:
    """An ID3v2 tag states its size in four bytes of seven bits."""
    if not head.startswith(b"ID3"):
        return 0
    return 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:])))
