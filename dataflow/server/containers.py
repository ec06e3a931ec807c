"""Keeps a file's header out of a stream of samples, where it would play as noise."""

from __future__ import annotations

import io
import re
import sys

import soundfile

from dataflow.files.raw import RawFormat, container_of
from dataflow.server.refusal import Refusal

_SIGNATURE_BYTES = 12
_CHUNK_NAME = re.compile(rb"\0?([\w ]{4}|[\w ]{,3}\Z)")
"""After a byte of padding, perhaps, and as far as the message goes."""
_WAV_ENCODINGS = {
    "PCM_U8": "u8",
    "PCM_16": "s16le",
    "PCM_24": "s24le",
    "PCM_32": "s32le",
    "FLOAT": "f32le",
    "DOUBLE": "f64le",
    "ULAW": "mulaw",
    "ALAW": "alaw",
}


class Unwrapper:
    """Takes the samples out of WAVs in the format that the client stated, and refuses other files.

    A WAV may fill one message or many, and another may follow it. Whatever comes after a WAV's
    declared end is samples again, since a live source cannot know its length.
    """

    def __init__(self, name: str, stated: RawFormat | None) -> None:
        """With no `stated` format every file is refused. A rate of 0 is taken from the first."""
        self._name, self._stated = name, stated
        self._head = b""
        """The stream's first bytes, as a message may end within a signature."""
        self._audio, self._trailer = sys.maxsize, 0
        """The bytes left of a WAV's samples, and of the chunks that follow them."""
        self._in_trailer = False

    def unwrap(self, data: bytes) -> bytes:
        if kind := self._container(data):
            data = self._past_header(kind, data)
        if len(data) <= self._audio:
            self._audio -= len(data)
            return data
        samples, after = data[: self._audio], data[self._audio :]
        if not (self._in_trailer or _CHUNK_NAME.match(after)):
            self._trailer = 0  # the declared length was stale
        rest = after[self._trailer :]
        self._trailer -= len(after) - len(rest)
        self._in_trailer = self._trailer > 0
        self._audio = 0 if self._in_trailer else sys.maxsize
        if kind := container_of(rest):
            raise self._refusal(f"a {kind} header within a message; give each file its own")
        return samples + rest

    def _container(self, data: bytes) -> str | None:
        if len(self._head) < _SIGNATURE_BYTES:
            self._head += data[:_SIGNATURE_BYTES]
            return container_of(self._head) or container_of(data)
        kind = container_of(data)
        return None if kind == "WebM" else kind  # its four bytes come by chance on a busy server

    def _past_header(self, kind: str, data: bytes) -> bytes:
        if kind != "WAV" or self._stated is None:
            raise self._refusal(
                f"the header of a file ({kind}); decode it first, and state the 'encoding', "
                "'rate' and 'channels' of its samples"
            )
        if (header := _wav_header(data)) is None:
            raise self._refusal(
                "a WAV that is compressed, big-endian or joined to another, or whose header is "
                "not all in one message; send its samples alone"
            )
        found, start = header
        if not self._stated.rate:
            self._stated = RawFormat(self._stated.encoding, found.rate, self._stated.channels)
        if found != self._stated:
            raise self._refusal(
                f"a WAV in another format; start with 'encoding': {found.encoding!r}, "
                f"'rate': {found.rate} and 'channels': {found.channels}"
            )
        total, audio = (int.from_bytes(data[at : at + 4], "little") for at in (4, start - 4))
        self._audio, self._trailer = audio or sys.maxsize, max(0, 8 + total - start - audio)
        self._in_trailer = False
        return data[start:]

    def _refusal(self, got: str) -> Refusal:
        return Refusal(400, f"input {self._name!r} takes raw samples, got {got}")


def _wav_header(data: bytes) -> tuple[RawFormat, int] | None:
    """Its format, and where its samples start: libsndfile stops there when it opens a file."""
    file = io.BytesIO(data)
    try:
        with soundfile.SoundFile(file) as wav:
            start, encoding = file.tell(), _WAV_ENCODINGS.get(wav.subtype)
            if encoding and data.startswith(b"RIFF") and data[start - 8 : start - 4] == b"data":
                return RawFormat(encoding, wav.samplerate, wav.channels), start
    except soundfile.SoundFileError:
        pass
    return None
