"""Results as WAV or raw PCM: one output's tokens, end to end. Each stream gives channels."""

from __future__ import annotations

import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from dataflow.errors import InputError
from dataflow.files.notes import warn
from dataflow.files.results import JobResults, is_numeric
from dataflow.graph.types import Array, TokenType
from dataflow.lazy import LazyModule
from dataflow.signal.pcm import WIDTHS, to_bytes

if TYPE_CHECKING:
    import av
else:
    av = LazyModule("av")

WAV_ENCODINGS = ("u8", "s16le", "s24le", "s32le", "f32le", "f64le", "alaw", "mulaw")
_MOST_IN_A_WAV = 2**32 - 2**10
"""The bytes of samples, short of the header's. Past that it is RF64."""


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
        if is_numeric(run) and run.dtype == np.int16:
            run = run / np.float32(2**15)
        if is_numeric(run) and run.dtype.kind == "f":
            if len(declared) == 2 and declared[0] is None and declared[1]:
                return np.reshape(run, (-1, declared[1]))
            if sum(size != 1 for size in run.shape[1:]) <= 1:
                return np.reshape(run, (-1, 1))
        actual = (
            f"{run.dtype} of shape {run.shape[1:]}" if is_numeric(run) else type(run[0]).__name__
        )
        raise InputError(
            f"output {self._name!r}: audio needs floats or int16 along one axis, or chunks of "
            f"shape (None, channels), but it gives {actual}; write .npz, or end the graph with "
            "samples"
        )


def _length(samples: Array | None) -> int:
    return 0 if samples is None else len(samples)


def interleaver_for(
    results: JobResults, streams: Iterable[str], default: str = "s16le"
) -> Interleaver:
    ((name, type_),) = results.outputs.items()
    return Interleaver(name, type_, results.encoding or default, streams)


def write_raw(file: BinaryIO, results: JobResults) -> None:
    file.writelines(_pieces(results, interleaver_for(results, results.streams)))


def write_wav(file: BinaryIO, results: JobResults) -> None:
    """The samples are encoded here, as `encode_pcm` does it. FFmpeg only adds the header."""
    if not file.seekable() or file.tell() or "a" in str(getattr(file, "mode", "")):
        with tempfile.TemporaryFile() as copy:  # the header is completed last
            write_wav(copy, results)
            copy.seek(0)
            shutil.copyfileobj(copy, file)
        return
    rate, (type_,) = results.rate, results.outputs.values()
    assert rate is not None
    encoding = results.encoding or ("s16le" if type_.dtype == np.int16 else "f32le")
    with warnings.catch_warnings(action="ignore"):  # the second pass gives them
        counter = interleaver_for(results, results.streams, encoding)
        size = sum(map(len, _pieces(results, counter)))
    options = {"rf64": "always" if size > _MOST_IN_A_WAV else "never", "fflags": "+bitexact"}
    with av.open(file, "w", "wav", container_options=options) as container:
        try:
            stream = container.add_stream(f"pcm_{encoding}", rate, layout=f"{counter.channels}C")
            container.start_encoding()
        except (av.FFmpegError, ValueError, OverflowError):
            raise InputError(
                f"a WAV cannot hold {counter.channels:,} channel(s) at {rate:,} Hz; write .raw"
            ) from None
        written, stride = 0, WIDTHS[encoding] * counter.channels
        pieces = _pieces(results, interleaver_for(results, results.streams, encoding))
        for data in filter(None, pieces):
            packet = av.Packet(data)
            packet.stream, packet.time_base = stream, Fraction(1, rate)
            packet.pts = packet.dts = written // stride
            packet.duration = len(data) // stride
            container.mux(packet)
            written += len(data)


def _pieces(results: JobResults, interleaver: Interleaver) -> Iterator[bytes]:
    (name,) = results.outputs
    unread = {stream: tracks[name].runs() for stream, tracks in results.streams.items()}
    while unread:
        stream = min(unread, key=interleaver.waiting)
        if (run := next(unread[stream], None)) is None:
            del unread[stream]
        else:
            yield interleaver.add(stream, run)
    yield interleaver.finish()
