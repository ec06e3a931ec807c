"""Results as WAV or raw PCM: one output's tokens, end to end. Each stream gives channels."""

from __future__ import annotations

import struct
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from dataflow.errors import InputError
from dataflow.files.notes import warn
from dataflow.files.results import Results, is_numeric
from dataflow.graph.types import Array, TokenType
from dataflow.signal.pcm import WIDTHS, to_bytes

WAV_TAGS = {
    "u8": 1,
    "s16le": 1,
    "s24le": 1,
    "s32le": 1,
    "f32le": 3,
    "f64le": 3,
    "alaw": 6,
    "mulaw": 7,
}
"""The encodings that a WAV can hold, and its number for each."""
_LONGEST = 0xFFFFFFFF


class Interleaver:
    """Turns the tokens of one output, from one or more streams, into PCM as they come."""

    def __init__(self, name: str, type_: TokenType, encoding: str, streams: Iterable[str]) -> None:
        self._name, self._type, self._encoding = name, type_, encoding
        self._held: dict[str, Array | None] = dict.fromkeys(streams)
        self._clipped = 0
        self.channels = len(self._held)

    def waiting(self, stream: str) -> int:
        return _length(self._held[stream])

    def add(self, stream: str, run: Any) -> bytes:
        """`run` is a stack of tokens, or a list of tokens that are bytes already."""
        if self._type.dtype is bytes and len(self._held) == 1:
            return b"".join(run)
        samples, held = self._samples(run), self._held[stream]
        self._held[stream] = samples if held is None else np.concatenate((held, samples))
        return self._release(min(map(_length, self._held.values())))

    def finish(self) -> bytes:
        """Streams that fell short are padded with silence."""
        data = self._release(max(map(_length, self._held.values())))
        if self._clipped:
            warn(
                f"output {self._name!r}: {self._clipped:,} samples were beyond full scale or not "
                f"numbers, and {self._encoding} clipped them; --encoding f32le keeps them"
            )
        return data

    def _release(self, count: int) -> bytes:
        if not count:
            return b""
        parts = []
        for stream, held in self._held.items():
            samples = np.zeros((0, 1), np.float32) if held is None else held
            parts.append(np.pad(samples[:count], ((0, max(0, count - len(samples))), (0, 0))))
            self._held[stream] = samples[count:]
        block = np.concatenate(parts, axis=1)
        self.channels = block.shape[1]
        if not self._encoding.startswith("f"):
            self._clipped += int(np.count_nonzero(~(abs(block) <= 1)))
        return to_bytes(block, self._encoding)

    def _samples(self, run: Any) -> Array:
        """As [sample, channel]. Only chunks, declared as (None, channels), have channels."""
        declared = self._type.shape or ()
        if is_numeric(run) and run.dtype.kind == "f":
            if len(declared) == 2 and declared[0] is None and declared[1]:
                return np.reshape(run, (-1, declared[1]))
            if sum(size != 1 for size in run.shape[1:]) <= 1:
                return np.reshape(run, (-1, 1))
        actual = (
            f"{run.dtype} of shape {run.shape[1:]}" if is_numeric(run) else type(run[0]).__name__
        )
        raise InputError(
            f"output {self._name!r}: audio needs floats along one axis, or chunks of shape "
            f"(None, channels), but it gives {actual}; write .npz, or end the graph with samples"
        )


def _length(samples: Array | None) -> int:
    return 0 if samples is None else len(samples)


def interleaver_for(
    results: Results, streams: Iterable[str], default: str = "s16le"
) -> Interleaver:
    ((name, type_),) = results.outputs.items()
    return Interleaver(name, type_, results.encoding or default, streams)


def write_raw(file: BinaryIO, results: Results) -> None:
    file.writelines(_pieces(results, interleaver_for(results, results.streams)))


def write_wav(file: BinaryIO, results: Results) -> None:
    """libsndfile stamps the time on a file of floats, and scales integers by another factor."""
    (rate,), encoding = results.rates.values(), results.encoding or "f32le"
    assert rate is not None
    with warnings.catch_warnings(action="ignore"):  # the second pass gives them
        counter = interleaver_for(results, results.streams, encoding)
        size = sum(map(len, _pieces(results, counter)))
    file.write(_wav_header(encoding, rate, counter.channels, size))
    file.writelines(_pieces(results, interleaver_for(results, results.streams, encoding)))
    file.write(bytes(size % 2))


def _wav_header(encoding: str, rate: int, channels: int, size: int) -> bytes:
    """Past 4 GB it is RF64, which keeps the sizes in a chunk of its own."""
    tag, stride = WAV_TAGS[encoding], WIDTHS[encoding] * channels
    if stride > 0xFFFF or rate * stride > _LONGEST:
        raise InputError(f"a WAV cannot hold {channels:,} channel(s) at {rate:,} Hz; write .raw")
    form = struct.pack("<HHIIHH", tag, channels, rate, rate * stride, stride, 8 * WIDTHS[encoding])
    chunks = _chunk(b"fmt ", form if tag == 1 else form + bytes(2))
    if tag != 1:
        chunks += _chunk(b"fact", struct.pack("<I", min(size // stride, _LONGEST)))
    total = 4 + len(chunks) + 8 + size + size % 2
    if total < _LONGEST:
        return struct.pack(
            f"<4sI4s{len(chunks)}s4sI", b"RIFF", total, b"WAVE", chunks, b"data", size
        )
    chunks = _chunk(b"ds64", struct.pack("<QQQI", total + 36, size, size // stride, 0)) + chunks
    unknown = struct.pack("<I", _LONGEST)
    return b"RF64" + unknown + b"WAVE" + chunks + b"data" + unknown


def _chunk(name: bytes, body: bytes) -> bytes:
    return name + struct.pack("<I", len(body)) + body


def _pieces(results: Results, interleaver: Interleaver) -> Iterator[bytes]:
    (name,) = results.outputs
    unread = {stream: tracks[name].runs() for stream, tracks in results.streams.items()}
    while unread:
        stream = min(unread, key=interleaver.waiting)
        if (run := next(unread[stream], None)) is None:
            del unread[stream]
        else:
            yield interleaver.add(stream, run)
    yield interleaver.finish()
