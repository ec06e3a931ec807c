"""PCM with no header, from a file or as it arrives on a pipe."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

import attrs
import numpy as np

from dataflow.errors import InputError
from dataflow.files.audio import sample_type
from dataflow.files.notes import warn
from dataflow.files.source import File, Source
from dataflow.graph.types import Array, TokenType
from dataflow.signal.pcm import WIDTHS, to_samples

_WAV = re.compile(rb"(RIFF|RIFX|RF64)....WAVE", re.DOTALL)
_CONTAINER = re.compile(
    rb"FORM....AIF|fLaC[\0\x80]|OggS\0|ID3[\2-\4]\0|caff\0|\.snd\0|riff\.\x91|NIST_1A|\x93NUMPY",
    re.DOTALL,
)
"""Read as samples, any of these would pass for noise."""


@attrs.frozen
class RawFormat:
    encoding: str
    rate: int
    channels: int

    @property
    def stride(self) -> int:
        return WIDTHS[self.encoding] * self.channels


def open_raw(file: File, raw: RawFormat, *, is_pipe: bool) -> Source:
    length = None if is_pipe else file.path.stat().st_size // raw.stride
    blocks = functools.partial(_blocks, file, raw)
    return Source(file, length, sample_type(raw.channels), blocks, raw.rate)


def open_bytes(file: File, *, is_pipe: bool) -> Source:
    """For an input that takes bytes, and decodes them itself."""
    length = None if is_pipe else file.path.stat().st_size

    def blocks(size: int) -> Iterator[Array]:
        return (np.frombuffer(data, np.uint8) for data in _pieces(file, size))

    return Source(file, length, TokenType((), np.dtype(np.uint8)), blocks)


def _pieces(file: File, size: int) -> Iterator[bytes]:
    with file.open() as stream:
        data = stream.read1(max(12, size))
        if _WAV.match(data):
            raise InputError(
                f"{file}: expected raw PCM, got a WAV header; give a WAV without --raw, "
                "to an input that takes floats"
            )
        while data:
            yield data
            data = stream.read1(size)


def _blocks(file: File, raw: RawFormat, samples: int) -> Iterator[Array]:
    held, shape = b"", (-1, *sample_type(raw.channels).sizes)
    for place, arrived in enumerate(_pieces(file, samples * raw.stride)):
        if place == 0 and _CONTAINER.match(arrived):
            raise InputError(f"{file}: expected raw PCM, got another format's header; drop --raw")
        data = held + arrived
        whole = len(data) - len(data) % raw.stride
        yield to_samples(data[:whole], raw.encoding).reshape(shape)
        held = data[whole:]
    if held:
        warn(
            f"{file} ends {len(held)} bytes into a sample of {raw.stride}, which is dropped; "
            "check the encoding and the channels in --raw"
        )
