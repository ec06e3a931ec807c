"""How a file's rows become a port's tokens: mixed, resampled, framed and reshaped."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np

import dataflow as df
from dataflow import signal
from dataflow.cli.models import Model, stated_rate
from dataflow.cli.recipe import EACH, AudioOptions
from dataflow.errors import InputError
from dataflow.files.source import Source
from dataflow.graph.conversion import converted
from dataflow.graph.types import Array, TokenType
from dataflow.signal.fitting import Sizes, fit_shape

_BLOCK_NUMBERS = 1 << 15


@attrs.frozen
class Feed:
    """The way from blocks of rows of the type `row` to tokens."""

    row: TokenType
    shape: Sizes | None
    """The shape of each token, or None if chunks of any length are the tokens."""
    frame: int | None = None
    hop: int = 1
    mixes: bool = False
    rates: tuple[int, int] | None = None
    """For audio, the file's rate and the tokens'."""
    as_bytes: bool = False
    integers: tuple[np.dtype[Any], int] | None = None
    """For audio into an input of integers: its dtype, and the bits of full scale."""
    chunk: int | None = None
    """The length of each chunk but the last, where the chunks of several inputs must line up."""

    @property
    def tokens_per_block(self) -> int:
        return max(1, _BLOCK_NUMBERS // (self.hop * (self.row.size or 1)))

    def rows_for(self, tokens: int) -> int:
        rate, new_rate = self.rates or (1, 1)
        return max(1, tokens * self.hop * rate // new_rate)

    def tokens_from(self, rows: int) -> int:
        rate, new_rate = self.rates or (1, 1)
        each = self.hop if self.shape is not None else self.chunk or self.tokens_per_block
        return -(-rows * new_rate // (rate * each))


class Cutter:
    """One stream's use of a feed. It keeps the samples that do not yet make a token."""

    def __init__(self, feed: Feed, source: Source, backend: str) -> None:
        self._feed, self._source = feed, source
        program = _program(feed, backend) if feed.row.is_array else None
        self._stream = None if program is None else program.open_static_stream()
        sizes = feed.row.sizes if feed.row.is_array and not feed.mixes else ()
        self._held = np.zeros((0, *sizes), feed.row.dtype)

    def cut(self, block: Array) -> list[Any]:
        if not self._feed.row.is_array:
            return list(block)
        rows = self._cast(block)
        if self._stream is not None:
            return self._tokens(self._stream.step({"rows": rows})["tokens"])
        if self._feed.as_bytes:
            return [rows.tobytes()]
        return self._tokens([rows] if self._feed.shape is None else list(rows))

    def finish(self) -> list[Any]:
        tokens = []
        if self._stream is not None:
            with self._stream:
                tokens = self._tokens(self._stream.finish()["tokens"])
        return [*tokens, self._quantised(self._held)] if len(self._held) else tokens

    def cut_all(self, blocks: Iterator[Array]) -> Iterator[Any]:
        for block in blocks:
            yield from self.cut(block)
        yield from self.finish()

    def _tokens(self, made: list[Array]) -> list[Array]:
        if (shape := self._feed.shape) is not None:
            return [self._quantised(np.asarray(token).reshape(shape)) for token in made]
        if not any(map(len, made)):
            return []
        if (size := self._feed.chunk) is None:
            return [self._quantised(np.concatenate(made))]
        # A last chunk of one sample would be broadcast over a longer file's, so two are held back.
        joined = np.concatenate([self._held, *made])
        *chunks, self._held = np.split(joined, range(size, len(joined) - 1, size))
        return list(map(self._quantised, chunks))

    def _quantised(self, samples: Array) -> Array:
        if self._feed.integers is None:
            return samples
        dtype, bits = self._feed.integers
        full = 2 ** (bits - 1)
        whole: Array = np.rint(np.nan_to_num(samples) * full).clip(-full, full - 1)
        return (whole + (full if dtype.kind == "u" else 0)).astype(dtype)

    def _cast(self, block: Array) -> Array:
        row = self._feed.row
        try:
            cast = block if block.dtype == row.dtype else converted(block, row.dtype)
        except ValueError as error:
            raise InputError(
                f"{self._source}: expected numbers that {row.dtype} can hold, but {error}; "
                f"scale it, and save it as {row.dtype}"
            ) from None
        return cast.reshape(len(block), *row.sizes)


@functools.lru_cache(maxsize=32)
def _program(feed: Feed, backend: str) -> df.Program | None:
    graph = df.Graph("feed")
    rows = tokens = graph.input("rows", (None, *feed.row.dims), feed.row.dtype)
    if feed.mixes:
        tokens = signal.mono(tokens)
    if feed.rates is not None:
        tokens = signal.resample(tokens, *feed.rates)
    if feed.frame is not None:
        tokens = signal.frame(tokens, feed.frame, feed.hop)
    graph.output("tokens", tokens)
    return None if tokens is rows else df.compile(graph, backend)


def plan_feeds(sources: Mapping[str, Source], model: Model, audio: AudioOptions) -> dict[str, Feed]:
    ports = model.inputs
    framed = [name for name, source in sources.items() if _holds_samples(source, ports[name])]
    if not framed and len(sources) == 1:
        framed = [name for name, source in sources.items() if source.row.size == 1]
    if audio.frame is not None and not framed:
        found = "".join(f"{source} has rows of {source.row}; " for source in sources.values())
        raise InputError(f"--frame cuts audio or a 1-d array of samples; {found}leave it out")
    unframed = attrs.evolve(audio, frame=None)
    feeds = {
        name: _plan(source, name, model, audio if name in framed else unframed)
        for name, source in sources.items()
    }
    if len(feeds) == 1:
        return feeds
    _check_rates_agree(sources, model, feeds)
    chunk = min(feed.tokens_per_block for feed in feeds.values())
    return {n: attrs.evolve(f, chunk=chunk) if f.rates else f for n, f in feeds.items()}


def _check_rates_agree(
    sources: Mapping[str, Source], model: Model, feeds: Mapping[str, Feed]
) -> None:
    open_ = {
        feed.rates[1]: sources[name]
        for name, feed in feeds.items()
        if feed.rates and stated_rate(model, name) is None
    }
    if len(open_) > 1:
        found = ", and ".join(f"{source} is at {rate} Hz" for rate, source in open_.items())
        raise InputError(
            f"{found}; add --rate HZ to resample them alike, or declare each input's sample_rate"
        )


def _holds_samples(source: Source, port: TokenType) -> bool:
    return source.rate is not None or (source.row.size == 1 and port.size != 1)


def _plan(source: Source, name: str, model: Model, audio: AudioOptions) -> Feed:
    port = model.inputs[name]
    where = f"{source}: input {name!r} takes {port}"
    if not source.row.is_array:
        return Feed(source.row, ())
    if port.dtype is bytes and source.row == TokenType((), np.dtype(np.uint8)):
        return Feed(source.row, None, as_bytes=True)
    if source.rate is not None and port.is_array and port.dtype.kind in "iu":
        dtype, integers = source.row.dtype, (port.dtype, _bits(where, source, port))
    else:
        dtype, integers = _dtype(where, source, port), None
    feed = Feed(TokenType((), dtype), None, integers=integers)
    if source.rate is not None:
        rates = source.rate, _rate(source, name, stated_rate(model, name), audio.rate)
        feed = attrs.evolve(feed, rates=rates)
        if source.channels > 1 and audio.mono:
            feed = attrs.evolve(feed, row=TokenType(source.row.shape, dtype), mixes=True)
        elif audio.frame is None and _takes_channels(model, port, source, audio):
            return attrs.evolve(feed, row=TokenType(port.dims[1:], dtype))
        else:
            _check_channels(source, audio)
    if audio.frame is not None:
        shape = _fit(where, "a frame", (audio.frame,), port, "set --frame to the input's size")
        return attrs.evolve(feed, shape=shape, frame=audio.frame, hop=audio.hop or audio.frame)
    if source.rate is None:
        cut = "cut the samples with --frame" if source.row.size == 1 else source.remedy
        shape = _fit(where, "a row", source.row.sizes, port, cut)
        return Feed(TokenType(source.row.shape, dtype), shape)
    if model.takes_chunks and port.admits_shape((None,)):
        return feed
    raise InputError(
        f"{where}, but got audio with no frame size; add --frame {port.size or 'N'}, "
        "and --hop if the frames overlap"
    )


def _rate(source: Source, name: str, stated: int | None, asked: int | None) -> int:
    if stated and asked and stated != asked:
        raise InputError(
            f"{source}: input {name!r} takes audio at {stated} Hz, but --rate is {asked}; "
            "leave out --rate, and the file is resampled to the input's rate"
        )
    return stated or asked or source.rate or 0


def _bits(where: str, source: Source, port: TokenType) -> int:
    """int16 is audio's usual scale, and any file is brought to it. Other types have none."""
    if port.dtype == np.int16:
        return 16
    is_signed = port.dtype.kind == "i" or source.bits == 8
    if source.bits is None or source.bits > 8 * port.dtype.itemsize or not is_signed:
        held = f"signed integers of {source.bits} bits" if source.bits else "floats"
        raise InputError(f"{where}, but the file holds {held}; convert it to PCM of that type")
    return source.bits


def _takes_channels(model: Model, port: TokenType, source: Source, audio: AudioOptions) -> bool:
    channels = source.channels if audio.channel is None else 1
    return model.takes_chunks and port.shape == (None, channels)


def _check_channels(source: Source, audio: AudioOptions) -> None:
    if source.channels > 1 and audio.channel is None:
        raise InputError(
            f"{source}: expected mono audio, got {source.channels} channels; add --mono to mix "
            f"them, --channel N to pick one, or --channel {EACH} for a stream for each"
        )


def _dtype(where: str, source: Source, port: TokenType) -> Any:
    given = source.row.dtype
    if port.dtype is object:
        return np.dtype(np.float32) if source.rate else given
    if not port.is_array:
        raise InputError(f"{where}, but the file gives {given}; give a file of raw PCM")
    if given.kind != port.dtype.kind and not {given.kind, port.dtype.kind} <= set("iu"):
        remedy = "use a float input" if source.rate else f"scale it and save it as {port.dtype}"
        raise InputError(f"{where}, but the file gives {given}; {remedy}")
    return port.dtype


def _fit(where: str, what: str, given: Sizes, port: TokenType, remedy: str) -> Sizes:
    if (shape := fit_shape(given, port)) is None:
        raise InputError(
            f"{where}, but {what} has shape {given}; {remedy}"
            + ("" if port.is_fixed else ", or settle the input's shape with --shape")
        )
    return shape
