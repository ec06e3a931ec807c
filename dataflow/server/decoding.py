"""From a WebSocket's binary messages to an input's tokens.

This happens before the stream, so a recording holds the model's own tokens, and replays without
knowing what the client sent.
"""

from __future__ import annotations

import asyncio
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import numpy as np

from dataflow import signal
from dataflow.files.raw import RawFormat
from dataflow.graph.graph import Graph
from dataflow.graph.types import Array, TokenType
from dataflow.program import Program, compile, plan_of
from dataflow.server.containers import Unwrapper
from dataflow.server.json_encoding import array_from
from dataflow.server.refusal import Refusal, known, optional, read_shape, too_large
from dataflow.server.settings import Model, stated_rate
from dataflow.signal.cutting import cut_windows, last_windows
from dataflow.signal.fitting import fit_frame
from dataflow.signal.pcm import DECODE_PCM, USUAL_RATES, WIDTHS, to_samples

_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 88200, 96000)
"""Each needs a resampler compiled, so clients choose from a list."""
_MOST_CHANNELS = 32
_PIECE_BYTES = 16 << 10
"""A long message is decoded a piece at a time, as the stream takes it."""


@attrs.frozen
class Format:
    """What a client's binary messages hold. With no encoding, it is the input's own type."""

    encoding: str | None = None
    rate: int | None = None
    channels: int | None = None
    shape: tuple[int, ...] | None = None

    @property
    def sample_rate(self) -> int | None:
        return self.rate or USUAL_RATES.get(self.encoding or "")

    def updated(self, fields: dict[str, Any]) -> Format:
        changes = {key: fields[key] for key in attrs.fields_dict(Format) if key in fields}
        if changes.get("encoding") is not None:
            known(changes["encoding"], WIDTHS, "encoding")
        if changes.get("shape") is not None:
            changes["shape"] = read_shape(changes["shape"], "'shape'")
        for key, most in (("rate", 1_000_000), ("channels", _MOST_CHANNELS)):
            if (count := optional(changes, key, int)) is not None:
                if not 1 <= count <= most:
                    raise Refusal(400, f"{key!r} must be from 1 to {most}, got {count}")
                changes[key] = count
        if changes.get("encoding", "") is None:
            return Format(**changes)
        return attrs.evolve(self, **changes)


class Decoder:
    """Each message is one token, as it is."""

    spare = b""
    """The bytes so far of a sample or a row that is not yet whole."""
    unwrapper: Unwrapper | None = None

    def take(self, message: bytes) -> Iterable[Any]:
        return self.decode(self.unwrapper.unwrap(message) if self.unwrapper else message)

    def decode(self, data: bytes) -> Iterable[Any]:
        return (data,)

    def flush(self) -> Iterable[Any]:
        return ()

    def close(self) -> None:
        """Let go of whatever it runs."""

    def _whole(self, data: bytes, stride: int) -> bytes:
        if self.spare or len(data) % stride:
            data = self.spare + data
            end = len(data) - len(data) % stride
            data, self.spare = data[:end], data[end:]
        return data


class _RowDecoder(Decoder):
    """Bytes, split anywhere, as tokens of one shape or as chunks of such rows."""

    def __init__(self, dtype: np.dtype[Any], row: tuple[int, ...], *, chunks: bool) -> None:
        self._dtype, self._row, self._chunks = dtype, row, chunks
        self._stride = dtype.itemsize * math.prod(row)

    def decode(self, data: bytes) -> Iterable[Any]:
        rows = array_from(self._whole(data, self._stride), self._dtype).reshape(-1, *self._row)
        return (rows,) if self._chunks and len(rows) else rows


class _Framer:
    """The windows of `signal.frame` in an input's shape, without the cost of a second stream."""

    def __init__(self, size: int, hop: int, shape: tuple[int, ...]) -> None:
        self._size, self._hop, self._shape = size, hop, shape
        self._held: Array = np.zeros(size - hop, np.float32)

    def cut(self, samples: Array) -> list[Array]:
        windows, self._held = cut_windows(self._held, samples, self._size, self._hop)
        return [window.reshape(self._shape) for window in windows]

    def flush(self) -> list[Array]:
        windows = last_windows(self._held, self._size, self._hop)
        return [window.reshape(self._shape) for window in windows]


class _Pcm(Decoder):
    def __init__(
        self, given: Format, row: tuple[int, ...], resampler: Program | None, framer: _Framer | None
    ) -> None:
        assert given.encoding is not None
        self._encoding, self._channels, self._row = given.encoding, given.channels or 1, row
        self._stride = WIDTHS[given.encoding] * self._channels
        self._resampler = None if resampler is None else resampler.open_static_stream()
        self._framer = framer

    def decode(self, data: bytes) -> Iterable[Any]:
        return self._piece(data) if len(data) <= _PIECE_BYTES else self._pieces(data)

    def flush(self) -> Iterable[Any]:
        tokens = self._tokens(_joined(self._resampler.finish())) if self._resampler else []
        return [*tokens, *(self._framer.flush() if self._framer else ())]

    def close(self) -> None:
        if self._resampler is not None:
            self._resampler.__exit__(None, None, None)

    def _pieces(self, data: bytes) -> Iterator[Any]:
        for start in range(0, len(data), _PIECE_BYTES):
            yield from self._piece(data[start : start + _PIECE_BYTES])

    def _piece(self, data: bytes) -> list[Array]:
        samples = to_samples(self._whole(data, self._stride), self._encoding)
        if self._row:
            samples = samples.reshape(-1, *self._row)
        elif self._channels > 1:  # summed in the order of `signal.mono`
            columns = samples.reshape(-1, self._channels).T
            with np.errstate(all="ignore"):
                samples = functools.reduce(np.add, columns) / self._channels
        if self._resampler is not None:
            return self._tokens(_joined(self._resampler.step({"samples": samples})))
        return self._tokens(samples)

    def _tokens(self, samples: Array) -> list[Array]:
        if not len(samples):
            return []
        return self._framer.cut(samples) if self._framer else [samples]


def _joined(outputs: dict[str, list[Array]]) -> Array:
    return np.concatenate(outputs["resampled"] or [np.zeros(0, np.float32)])


@functools.cache
def _resampler(rate: int, new_rate: int, row: tuple[int, ...], backend: str) -> Program:
    graph = Graph("resampler")
    graph.output("resampled", signal.resample(graph.input("samples", (None, *row)), rate, new_rate))
    return compile(graph, backend)


class Decoders:
    """Makes decoders. A resampler is compiled once, in a thread, while other streams go on."""

    def __init__(self, most_bytes: int) -> None:
        """A token's bytes are held until it is whole, so a client's shape must fit `most_bytes`."""
        self._most_bytes = most_bytes
        self._compiling = asyncio.Lock()

    async def open(self, model: Model, name: str, given: Format, rate: int | None) -> Decoder:
        """`rate` is the one that the input takes."""
        port = model.program.inputs[name]
        where = f"input {name!r} takes {port}"
        if given.encoding is None:
            if given.rate or given.channels:
                raise Refusal(400, "'rate' and 'channels' describe PCM; add its 'encoding'")
            decoder = _array_decoder(where, port, given.shape, self._most_bytes)
            decoder.unwrapper = None if _may_take_files(model, name) else Unwrapper(name, None)
            return decoder
        if given.shape is not None:
            raise Refusal(400, "'shape' describes arrays; leave it out, or leave out 'encoding'")
        row, framer = _pcm_layout(where, model, name, given.channels or 1)
        sent, resampler = given.sample_rate or rate, None
        if sent is not None and rate is not None and sent != rate:
            resampler = await self._resampler(sent, rate, row, model)
        decoder = _Pcm(given, row, resampler, framer)
        stated = RawFormat(given.encoding, sent or 0, given.channels or 1)
        decoder.unwrapper = Unwrapper(name, stated)
        return decoder

    async def _resampler(self, sent: int, rate: int, row: tuple[int, ...], model: Model) -> Program:
        own = {stated_rate(model, {}), *plan_of(model.program).graph.input_rates.values()}
        if sent not in _RATES or rate not in (*_RATES, *own):
            listed = ", ".join(map(str, sorted({rate, *_RATES})))
            raise Refusal(400, f"cannot resample from {sent} Hz to {rate} Hz; use one of {listed}")
        async with self._compiling:
            return await asyncio.to_thread(_resampler, sent, rate, row, model.program.backend)


def _may_take_files(model: Model, name: str) -> bool:
    """Whether an input's tokens are plain bytes, which the graph does not read as samples."""
    graph = plan_of(model.program).graph
    value = graph.inputs[name]
    if name in graph.input_rates or (value.type.is_array and value.dtype.itemsize > 1):
        return False
    return not any(node.operator is DECODE_PCM and node.inputs[0] is value for node in graph.nodes)


def takes_pcm(model: Model, name: str) -> bool:
    try:
        _pcm_layout("", model, name, 1)
    except Refusal:
        return False
    return True


def _pcm_layout(
    where: str, model: Model, name: str, channels: int
) -> tuple[tuple[int, ...], _Framer | None]:
    """The shape of one sample, and what cuts samples into frames."""
    port = model.program.inputs[name]
    if port.dtype is bytes or (port.is_array and port.dtype.kind != "f"):
        raise Refusal(400, f"{where}, but PCM decodes to floats; leave out 'encoding'")
    if model.frame is not None and (shape := fit_frame(model.frame, port)) is not None:
        return (), _Framer(model.frame, model.hop or model.frame, shape)
    if port.admits_shape((None,)):
        return (), None
    if port.admits_shape((None, channels)):
        return (channels,), None
    if port.is_fixed:
        raise Refusal(
            400,
            f"{where}, and the server has no frame size for PCM; start it with --frame "
            f"{port.size}, and --hop if frames overlap, or leave out 'encoding' and send arrays",
        )
    raise Refusal(400, f"{where}, which audio with {channels} channel(s) does not fit")


def _array_decoder(
    where: str, port: TokenType, shape: tuple[int, ...] | None, most_bytes: int
) -> Decoder:
    if not port.is_array:
        if shape is not None:
            raise Refusal(400, f"{where}, which has no shape; leave out 'shape'")
        return Decoder()
    if shape is not None and not port.admits_shape(shape):
        raise Refusal(400, f"{where}, but 'shape' is {list(shape)}")
    if shape is not None and math.prod(shape) * port.dtype.itemsize > most_bytes:
        raise too_large(f"a token of shape {list(shape)}", most_bytes)
    type_ = port if shape is None else attrs.evolve(port, shape=shape)
    if type_.shape is None or None in type_.shape[1:] or 0 in type_.shape:
        return _Unsized(where)
    if type_.is_fixed:
        return _RowDecoder(port.dtype, type_.sizes, chunks=False)
    return _RowDecoder(port.dtype, type_.sizes[1:], chunks=True)


class _Unsized(Decoder):
    """A client that sends only JSON needs no shape, so the refusal waits for a binary message."""

    def __init__(self, where: str) -> None:
        self._where = where

    def decode(self, data: bytes) -> Iterable[Any]:
        raise Refusal(400, f"{self._where}, so bytes alone do not tell a token; state a 'shape'")
