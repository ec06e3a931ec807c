"""Audio in any format that libsndfile reads, as float32 with full scale at 1."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import re
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import attrs
import numpy as np
import soundfile

from dataflow.errors import InputError
from dataflow.files.notes import warn
from dataflow.files.source import File, Source, sample_type
from dataflow.graph.types import Array

_LITTLE, _BIG = struct.Struct("<4sI"), struct.Struct(">4sI")
_CHUNK_HEADERS = {b"RIFF": _LITTLE, b"RF64": _LITTLE, b"RIFX": _BIG, b"FORM": _BIG}
_LONGEST = 0xFFFFFFFF
_PLACEHOLDERS = (0, _LONGEST, 0x7FFFFFFF, 0x7FFFF000, 0x80000000)
"""What programs write for a length that they cannot know, as when they write to a pipe."""
_UNKNOWN_FRAMES = 2**63 - 1
_LOGGED_SHORTFALL = re.compile(r": (\d+) \(should be (\d+)\)")


class NotAudio(InputError):
    """libsndfile cannot open the file."""


@attrs.frozen
class _DataChunk:
    start: int
    declared: int
    present: int
    is_unsized: bool


def open_audio(file: File) -> Source:
    chunk = _find_data(file)
    with _opened(file, chunk) as sound:
        _check_length(file, chunk, sound.extra_info)
        length = 0 if sound.frames == _UNKNOWN_FRAMES else sound.frames
        blocks = functools.partial(_blocks, file, chunk)
        return Source(file, length, sample_type(sound.channels), blocks, sound.samplerate)


def _blocks(file: File, chunk: _DataChunk | None, samples: int) -> Iterator[Array]:
    with _opened(file, chunk) as sound:
        done, shape = 0, (samples, *sample_type(sound.channels).sizes)
        while True:
            block = np.full(shape, np.nan, np.float32)
            try:
                count = sound.buffer_read_into(block, "float32")
            except soundfile.LibsndfileError as error:
                # The count is lost with the error, but not the samples that were decoded.
                block = block[~np.isnan(block.reshape(samples, -1)).any(axis=1)]
                _warn_of_end(file, done + len(block), error.error_string.rstrip("."))
                yield block
                return
            if not count:
                break
            done += count
            yield block[:count]
        expected = sound.frames * (0.9 if sound.format == "MP3" else 1)  # which may be an estimate
        if done < expected < _UNKNOWN_FRAMES or "lacks an end-of-stream" in sound.extra_info:
            _warn_of_end(file, done, "its end is missing")


def _warn_of_end(file: File, samples: int, reason: str) -> None:
    warn(f"{file} is truncated or damaged ({reason}); read its first {samples:,} samples")


class _Stream(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Otherwise soundfile seeks after each read, which a FLAC of no stated length fails."""
        return False


@contextlib.contextmanager
def _opened(file: File, chunk: _DataChunk | None) -> Iterator[soundfile.SoundFile]:
    with contextlib.ExitStack() as stack:
        # Given a name, soundfile would take the format from its suffix.
        descriptor = os.open(file.path, os.O_RDONLY)
        handle: Any = descriptor
        if chunk is not None and chunk.is_unsized:
            handle = stack.enter_context(_Unsized(descriptor, chunk.start - 4))
        try:
            sound = stack.enter_context(_Stream(handle))
        except soundfile.LibsndfileError as error:
            raise NotAudio(
                f"{file}: expected audio, an array or a table, but it is truncated or in another "
                f"format ({error.error_string.rstrip('.')}); convert it to WAV, FLAC, .npy or "
                ".csv, or describe raw PCM with --raw"
            ) from None
        yield sound


class _Unsized(io.FileIO):
    """Reads the length field at `field` as the longest, which libsndfile cuts to the file's."""

    def __init__(self, descriptor: int, field: int) -> None:
        super().__init__(descriptor)
        self._field = field

    def readinto(self, buffer: Any) -> int:
        start, count = self.tell(), super().readinto(buffer) or 0
        for place in range(max(start, self._field), min(start + count, self._field + 4)):
            memoryview(buffer)[place - start] = 0xFF
        return count


def _check_length(file: File, chunk: _DataChunk | None, log: str) -> None:
    """libsndfile is silent when a header disagrees with the size of the file."""
    if chunk is None:
        sizes = [(int(a), int(b)) for a, b in _LOGGED_SHORTFALL.findall(log)]
    elif chunk.is_unsized and chunk.present > _LONGEST:
        raise InputError(
            f"{file}: its header gives no length, and a WAV cannot hold its {chunk.present:,} "
            "bytes; make it again as raw PCM, and describe that with --raw"
        )
    else:
        sizes = [] if chunk.is_unsized else [(chunk.declared, chunk.present)]
    for declared, present in sizes[:1]:
        if present < declared:
            warn(
                f"{file} is truncated: its header declares {declared:,} bytes, "
                f"but it holds {present:,}; reading those"
            )


def _find_data(file: File) -> _DataChunk | None:
    """The chunk of samples in a WAV or an AIFF."""
    with file.path.open("rb") as stream:
        end, kind = file.path.stat().st_size, stream.read(12)[:4]
        header, long_size = _CHUNK_HEADERS.get(kind), None
        while header and len(raw := stream.read(header.size)) == header.size:
            (name, size), start = header.unpack(raw), stream.tell()
            if name == b"ds64":
                long_size = int.from_bytes(stream.read(16)[8:], "little")
            if name in (b"data", b"SSND"):
                size = size if long_size is None else long_size
                is_unsized = (
                    kind.startswith(b"RIF")
                    and size in _PLACEHOLDERS
                    and not _only_chunks_follow(stream, header, start + size, end)
                )
                return _DataChunk(start, size, end - start, is_unsized)
            stream.seek(start + size + size % 2)
    return None


def _only_chunks_follow(stream: BinaryIO, header: struct.Struct, place: int, end: int) -> bool:
    """Whether a length that looks like a placeholder is true, as in an empty file with tags."""
    while place + header.size <= end:
        stream.seek(place)
        name, size = header.unpack(stream.read(header.size))
        if not re.fullmatch(rb"[\w ]{4}", name):
            return False
        place += header.size + size + size % 2
    return place == end
