"""PCM bytes to samples and back. Scaling is by powers of two, so it is exact everywhere."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from dataflow.actors.behavior import Behavior, Expanding, Mapping
from dataflow.actors.wiring import Environment
from dataflow.errors import GraphError, LeftoverWarning, choices
from dataflow.graph.node import Node, Value
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.sample_rates import RULES, SignalRate
from dataflow.graph.types import BYTES, Array, TokenType, declare_count
from dataflow.kernels.subnormals import keeps_subnormals
from dataflow.signal.chunks import CUTS, Stateful, float_chunk_of, frozen, same_signal

WIDTHS = {
    **dict.fromkeys(("u8", "s8", "mulaw", "alaw"), 1),
    **{
        f"{kind}{bits}{order}": bits // 8
        for kind, bits in (("s", 16), ("s", 24), ("s", 32), ("f", 32), ("f", 64))
        for order in ("le", "be")
    },
}
"""The bytes in one sample of each encoding, under FFmpeg's names."""
USUAL_RATES = {"mulaw": 8000, "alaw": 8000}
"""G.711 is at 8 kHz unless something says otherwise."""


@functools.cache
def _levels(encoding: str) -> Array:
    """The sample that each byte stands for. The two laws are those of ITU-T G.711."""
    byte = np.arange(256)
    code = byte ^ (0xFF if encoding == "mulaw" else 0xD5)
    sign, segment, step = 1 - 2 * (code >> 7), code >> 4 & 7, code & 15
    by_encoding = {
        "u8": (byte - 128) << 8,
        "s8": ((byte ^ 128) - 128) << 8,
        "mulaw": sign * (((8 * step + 132) << segment) - 132),
        "alaw": sign * np.where(segment, (8 * step + 132) << segment, 16 * step + 8),
    }
    return frozen((by_encoding[encoding] / 32768).astype(np.float32))


@functools.cache
def _codes(encoding: str) -> Array:
    """The G.711 byte for each 16-bit sample, from -32768 up."""
    sample = np.arange(-32768, 32768)
    if encoding == "mulaw":
        size = np.minimum(np.abs(sample) + 132, 32767)
    else:
        size = np.where(sample < 0, ~sample, sample)
    segment = np.searchsorted(256 << np.arange(7), size, side="right")
    step = size >> (np.maximum(segment, encoding == "alaw") + 3) & 15
    code = (sample < 0) << 7 | segment << 4 | step
    return frozen((code ^ (0xFF if encoding == "mulaw" else 0xD5)).astype(np.uint8))


@functools.cache
def _storage(encoding: str) -> np.dtype[Any]:
    """The dtype that holds a sample of several bytes. 24 bits are held in 32."""
    kind, width = "f" if encoding[0] == "f" else "i", WIDTHS[encoding]
    return np.dtype(f"{'<' if encoding.endswith('le') else '>'}{kind}{width + width % 2}")


def to_samples(data: bytes, encoding: str, dtype: Any = np.float32) -> Array:
    """Whole samples as floats, with full scale at 1. Those of one byte are always float32."""
    return _decoder_of(encoding, np.dtype(dtype))(data)


@functools.cache
def _decoder_of(encoding: str, dtype: np.dtype[Any]) -> Callable[[bytes], Array]:
    """A packet is short, so all that does not depend on it is settled beforehand."""
    if WIDTHS[encoding] == 1:
        levels = _levels(encoding)
        return lambda data: levels.take(np.frombuffer(data, np.uint8))
    storage = _storage(encoding)
    scale = np.array(2.0 ** (1 - 8 * storage.itemsize), dtype)

    @keeps_subnormals
    def floats(data: bytes) -> Array:
        with np.errstate(all="ignore"):
            return np.frombuffer(data, storage).astype(dtype)

    def integers(data: bytes) -> Array:
        samples = np.frombuffer(data, storage).astype(dtype)
        samples *= scale
        return samples

    def three_bytes(data: bytes) -> Array:
        rows = np.frombuffer(data, np.uint8).reshape(-1, 3)
        return integers(np.pad(rows, ((0, 0), (1, 0) if encoding == "s24le" else (0, 1))).tobytes())

    return floats if storage.kind == "f" else three_bytes if WIDTHS[encoding] == 3 else integers


@keeps_subnormals
def to_bytes(samples: Array, encoding: str) -> bytes:
    """Integers are rounded to the nearest and clipped, and NaN becomes silence."""
    if encoding[0] == "f":
        with np.errstate(all="ignore"):
            return samples.astype(_storage(encoding)).tobytes()
    is_law = encoding.endswith("law")
    full = 1 << (15 if is_law else 8 * WIDTHS[encoding] - 1)
    clipped = samples.astype(np.float64).reshape(-1).clip(-1, 1 - 1 / full)
    clipped[np.isnan(clipped)] = 0
    whole: Array = np.rint(clipped * full).astype(np.int64)
    if is_law:
        return bytes(_codes(encoding)[whole + full])
    if WIDTHS[encoding] == 1:
        return (whole + (full if encoding == "u8" else 0)).astype(np.uint8).tobytes()
    stored = whole.astype(_storage(encoding))
    if WIDTHS[encoding] == 3:
        kept = slice(0, 3) if encoding == "s24le" else slice(1, 4)
        return stored.view(np.uint8).reshape(-1, 4)[:, kept].tobytes()
    return stored.tobytes()


def _check_encoding(encoding: str) -> None:
    if not isinstance(encoding, str) or encoding not in WIDTHS:
        raise GraphError(f"there is no encoding {encoding!r}; {choices(encoding, WIDTHS)}")


def _decoded_type(data: TokenType, *, encoding: str, channels: int) -> TokenType:
    _check_encoding(encoding)
    if data.is_array:
        raise GraphError(f"expected bytes, got {data}; declare the input with dtype=bytes")
    return TokenType((None,) if channels == 1 else (None, channels), np.dtype(np.float32))


class _PcmDecoder(Stateful, Expanding):
    traits = CUTS

    def __init__(self, node: Node, environment: Environment) -> None:
        super().__init__(node, environment)
        self._decode = _decoder_of(encoding := node.attributes["encoding"], np.dtype(np.float32))
        self._channels: int = node.attributes["channels"]
        self._stride = WIDTHS[encoding] * self._channels
        self._warn = environment.warn
        self.state = {"held": b""}

    def expand(self, token: bytes) -> list[Array]:
        if self.state["held"] or len(token) % self._stride:
            data = self.state["held"] + token
            whole = len(data) - len(data) % self._stride
            token, self.state["held"] = data[:whole], data[whole:]
        samples = self._decode(token)
        samples.setflags(False)  # type: ignore[call-arg]  # twice as quick as `write=`
        return [samples if self._channels == 1 else samples.reshape(-1, self._channels)]

    def flush(self) -> None:
        if spare := len(self.state["held"]):
            message = (
                f"node {self._path!r}: the stream ended {spare} bytes into a sample of "
                f"{self._stride}, which is dropped; check the encoding and the channels"
            )
            self._warn(LeftoverWarning(message))


def _encoded_type(x: TokenType, *, encoding: str) -> TokenType:
    _check_encoding(encoding)
    float_chunk_of(x)
    return BYTES


def _encoder(node: Node, environment: Environment) -> Behavior:
    return Mapping(functools.partial(to_bytes, encoding=node.attributes["encoding"]), 1, 1)


def _decoded_signal(node: Node, signal: SignalRate) -> SignalRate | None:
    return signal.at(signal.rate, usual=USUAL_RATES.get(node.attributes["encoding"]))


DECODE_PCM = register(Operator("decode_pcm", ("data",), _decoded_type, behavior=_PcmDecoder))
ENCODE_PCM = register(Operator("encode_pcm", ("x",), _encoded_type, behavior=_encoder))
RULES.update({DECODE_PCM: _decoded_signal, ENCODE_PCM: same_signal})


def decode_pcm(
    data: Any, encoding: str = "s16le", channels: int = 1, *, name: str | None = None
) -> Value:
    """Bytes, split anywhere, as float32 chunks of shape (None,), or (None, channels) for several.

    Each token gives one chunk, which holds the samples that it completes.
    """
    channels = declare_count("decode_pcm: channels", channels)
    return DECODE_PCM(data, name=name, encoding=encoding, channels=channels)


def encode_pcm(x: Any, encoding: str = "s16le", *, name: str | None = None) -> Value:
    """Each chunk as bytes, with its channels interleaved. Integers are rounded and clipped."""
    return ENCODE_PCM(x, name=name, encoding=encoding)
