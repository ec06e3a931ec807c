"""What Opus needs beyond FFmpeg's defaults: its own rate, the reference decoder, and its pauses."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from fractions import Fraction

import av

_RATES = (8000, 12000, 16000, 24000, 48000)
_PRE_SKIP, _ORIGINAL_RATE = slice(10, 12), slice(12, 16)
"""Fields of the header, from RFC 7845."""


def original_rate(stream: av.AudioStream) -> int:
    """FFmpeg decodes all Opus at 48 kHz. Of Opus's rates, this is the least that loses nothing."""
    original = _field(stream, _ORIGINAL_RATE) or stream.rate
    return next((rate for rate in _RATES if rate >= original), stream.rate)


def _field(stream: av.AudioStream, place: slice) -> int:
    return int.from_bytes((stream.codec_context.extradata or b"")[place], "little")


class OpusDecoder:
    """libopus, since FFmpeg's own decoder can be far from it in the mode for speech."""

    def __init__(self, stream: av.AudioStream) -> None:
        self._context = av.CodecContext.create("libopus", "r")
        assert isinstance(self._context, av.AudioCodecContext)
        self._context.extradata, self._context.layout = (
            stream.codec_context.extradata,
            stream.layout,
        )
        self._context.options = {"request_sample_fmt": "flt"}
        self._has_begun = False

    def decode(self, packet: av.Packet[av.AudioStream]) -> list[av.AudioFrame]:
        frames: list[av.AudioFrame] = self._context.decode(packet)
        if frames and not self._has_begun and packet.pts is not None and packet.duration:
            # The samples that prime the decoder are cut from this frame, but not from its time.
            kept = Fraction(frames[0].samples, frames[0].rate) / packet.time_base
            frames[0].pts = packet.pts + packet.duration - round(kept)
        self._has_begun |= bool(frames)
        return frames


def by_ogg_pages(
    packets: Iterable[av.Packet[av.AudioStream]], stream: av.AudioStream, last_granule: int | None
) -> Iterator[av.Packet[av.AudioStream]]:
    """Time each page's packets back from its end.

    A page states only the time at which it ends. FFmpeg starts it where the page before ended, so
    the first page after a pause would come before the pause, and a last page would lose it.
    """
    last_end = last_granule and last_granule - _field(stream, _PRE_SKIP)
    pages = (list(page) for _, page in itertools.groupby(packets, lambda packet: packet.pos))
    for page, following in itertools.pairwise(itertools.chain(pages, [[]])):
        end = following[0].pts if following and following[0].size else last_end
        if end is not None and page[-1].pts is not None:
            pause = max(0, end - page[-1].pts - (page[-1].duration or 0))
            for packet in page:
                packet.pts = None if packet.pts is None else packet.pts + pause
        yield from page
