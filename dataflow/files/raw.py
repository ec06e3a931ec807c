"""PCM with no header, from a file or as it arrives on a pipe."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

import attrs
import numpy as np

from dataflow.errors import InputError
from dataflow.files.notes import warn
from dataflow.files.source import File, Source, sample_type
from dataflow.graph.types import Array, TokenType
from dataflow.signal.pcm import WIDTHS, to_samples

_CONTAINERS = re.compile(
    rb"(?P<WAV>(RIFF|RIFX|RF64|BW64)....WAVE|riff\.\x91\xcf\x11)|(?P<AIFF>FORM....AIF[FC])"
    rb"|(?P<FLAC>fLaC[\0\x80])|(?P<Ogg>OggS\0)|(?P<WebM>\x1aE\xdf\xa3)|(?P<MP4>\0\0..ftyp)"
    rb"|(?P<MP3>ID3[\2-\4]\0)|(?P<AMR>#!AMR)|(?P<CAF>caff\0)|(?P<AU>\.snd\0)"
    rb"|(?P<SPHERE>NIST_1A)|(?P<NumPy>\x93NUMPY)",
    re.DOTALL,
)


def container_of(head: bytes) -> str | None:
    """The format whose header the bytes start with. Read as samples, it would pass for noise."""
    found = _CONTAINERS.match(head)
    return found and found.lastgroup


@attrs.frozen
class RawFormat:
    encoding: str
    rate: int
    channels: int

    @property
    def stride(self) -> int:
        return WIDTHS[self.encoding] * self.channels

    @property
    def bits(self) -> int | None:
        if self.encoding.startswith("f"):
            return None
        return 16 if self.encoding.endswith("law") else 8 * WIDTHS[self.encoding]

    @property
    def row(self) -> TokenType:
        return sample_type(self.channels, is_wide=self.encoding.startswith(("s32", "f64")))


def open_raw(file: File, raw: RawFormat, *, is_pipe: bool) -> Source:
    length = None if is_pipe else file.path.stat().st_size // raw.stride
    blocks = functools.partial(_blocks, file, raw)
    return Source(file, length, raw.row, blocks, raw.rate, raw.bits)


def open_bytes(file: File, *, is_pipe: bool) -> Source:
    """For an input that takes bytes, and decodes them itself."""
    length = None if is_pipe else file.path.stat().st_size

    def blocks(size: int) -> Iterator[Array]:
        return (np.frombuffer(data, np.uint8) for data in _pieces(file, size))

    return Source(file, length, TokenType((), np.dtype(np.uint8)), blocks)


def _pieces(file: File, size: int) -> Iterator[bytes]:
    with file.open() as stream:
        data = stream.read1(max(12, size))
        if container_of(data) == "WAV":
            raise InputError(
                f"{file}: expected raw PCM, got a WAV header; give a WAV without --raw, "
                "to an input that takes floats"
            )
        while data:
            yield data
            data = stream.read1(size)


def _blocks(file: File, raw: RawFormat, samples: int) -> Iterator[Array]:
    held, shape = b"", (-1, *raw.row.sizes)
    for place, arrived in enumerate(_pieces(file, samples * raw.stride)):
        if place == 0 and (kind := container_of(arrived)):
            raise InputError(f"{file}: expected raw PCM, got the header of {kind}; drop --raw")
        data = held + arrived
        whole = len(data) - len(data) % raw.stride
        yield to_samples(data[:whole], raw.encoding, raw.row.dtype).reshape(shape)
        held = data[whole:]
    if held:
        warn(
            f"{file} ends {len(held)} bytes into a sample of {raw.stride}, which is dropped; "
            "check the encoding and the channels in --raw"
        )
