"""The audio that FFmpeg reads, through PyAV. `audio.py` says which that is."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction

import attrs
import av
import numpy as np
from av.container import InputContainer

from dataflow.errors import InputError
from dataflow.files import opus
from dataflow.files.notes import note, warn
from dataflow.files.pieces import Piece, Span, find_pieces
from dataflow.files.riff import find_extent
from dataflow.files.source import File, NotAudio, Source, gap_in, sample_type
from dataflow.graph.types import Array, TokenType

_OPTIONS = {
    # Only formats that hold their own samples, so no playlist or script can name another file.
    "format_whitelist": "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dts,eac3,flac,flv,loas,matroska,mov,"
    "mp3,mpeg,mpegts,nistsphere,ogg,tta,voc,w64,wav,wv",
    "protocol_whitelist": "none",
}
_VORBIS_ORDER = {
    3: [0, 2, 1],
    5: [0, 2, 1, 3, 4],
    6: [0, 2, 1, 4, 5, 3],
    7: [0, 2, 1, 5, 6, 4, 3],
    8: [0, 2, 1, 6, 7, 4, 5, 3],
}
"""FFmpeg puts the channels of Vorbis and Opus in a WAV's order. This gives the file's own."""
_LONGEST_PAUSE = 3600
"""Seconds. A longer jump is a broken timestamp, which could ask for years of silence."""


def open_audio(file: File, track: int | None) -> Source:
    with file.path.open("rb") as whole, _opened(file, Piece(whole)) as container:
        stream = _choose_track(file, container, track)
        format_ = container.format.name.partition(",")[0]
        rate = opus.original_rate(stream) if _is_opus(stream) else stream.rate
        is_wide = stream.format.bytes > 4 or stream.format.name.startswith("s32")
        row = sample_type(stream.channels, is_wide=is_wide)
        reader = _TrackReader(file, format_, find_pieces(whole, format_), track, rate, row)
        length = (container.duration or 0) * rate // av.time_base
        return Source(file, length, row, reader.blocks, rate, _bits(stream))


@contextlib.contextmanager
def _opened(file: File, piece: Piece, format_: str | None = None) -> Iterator[InputContainer]:
    """With no format, `piece` is the whole file, which has not been cut yet."""
    kind, extent = piece.peek(0, 4), find_extent(piece)
    runs_on = extent is not None and extent.runs_on
    # FFmpeg swaps no bytes for a big-endian WAV, and has no way to ignore an AIFF's length.
    if kind == b"RIFX" or (kind == b"FORM" and runs_on and format_ is not None):
        raise _not_audio(file, "its header does not describe all of its samples")
    options = _OPTIONS | {"ignore_length": str(int(runs_on))}
    piece.seek(0)
    try:
        container = av.open(
            piece, "r", format_, container_options=options, metadata_errors="replace"
        )
    except av.FFmpegError as error:
        raise _not_audio(file, error.strerror) from None
    with container:
        yield container


def _not_audio(file: File, reason: str | None) -> NotAudio:
    return NotAudio(
        f"{file}: expected audio, an array or a table, but it is truncated or in another format "
        f"({reason}); convert it to WAV, FLAC, .npy or .csv, or describe raw PCM with --raw"
    )


def _choose_track(file: File, container: InputContainer, track: int | None) -> av.AudioStream:
    tracks = [each for each in container.streams.audio if each.codec_context and each.format]
    if not tracks:
        raise _not_audio(file, "it has no audio track that can be decoded")
    if (track is None and len(tracks) > 1) or (track or 1) > len(tracks):
        raise InputError(f"{file}: it has {len(tracks)} audio track(s); pick one with --track N")
    return tracks[(track or 1) - 1]


def _is_opus(stream: av.AudioStream) -> bool:
    return stream.codec_context.name == "opus"


def _bits(stream: av.AudioStream) -> int | None:
    """Those of the file's integers. FFmpeg widens 24 to 32, and PyAV does not say so."""
    context = stream.codec_context
    header = context.extradata or b""
    if context.name == "flac" and len(header) > 13:
        return (int.from_bytes(header[12:14]) >> 4 & 31) + 1
    if context.name.startswith(("pcm_s", "pcm_u")):
        return int("".join(filter(str.isdigit, context.name)))
    return 16 if stream.format.name.startswith("s16") else None


@attrs.frozen
class _TrackReader:
    file: File
    format: str
    pieces: list[Span]
    track: int | None
    rate: int
    row: TokenType

    def blocks(self, samples: int) -> Iterator[Array]:
        held, count = [], 0
        for run in self._runs():
            held.append(run)
            if (count := count + len(run)) >= samples:
                joined, whole = np.concatenate(held), count - count % samples
                yield from np.split(joined[:whole], whole // samples)
                held, count = [joined[whole:]], count - whole
        if count:
            yield np.concatenate(held)

    def _runs(self) -> Iterator[Array]:
        timeline, faults = _Timeline(self.file, self.rate, self.row), list[str]()
        with self.file.path.open("rb") as whole:
            for start, end in self.pieces:
                piece, began = Piece(whole, start, end), timeline.seconds
                with _opened(self.file, piece, self.format) as container:
                    stream = _choose_track(self.file, container, self.track)
                    packets = container.demux(stream)
                    if self.format == "ogg" and _is_opus(stream):
                        granule = None if len(container.streams) > 1 else piece.last_ogg_granule
                        packets = opus.by_ogg_pages(packets, stream, granule)
                    frames = _frames(packets, stream, faults)
                    yield from timeline.play(frames, stream, self.format)
                    seconds = timeline.seconds - began
                    stated = (stream.duration or 0) * (stream.time_base or 0)
                    if self.format == "flac" and seconds < stated <= timeline.last_timestamp:
                        raise gap_in(self.file, round((stated - seconds) * self.rate))
                    if self._is_cut_short(piece, container, seconds, stated):
                        faults.append("its end is missing")
        if timeline.paused and self.format == "flac":
            faults.append("frames are missing")
        if faults and not timeline.given:
            raise _not_audio(self.file, faults[0])
        if faults:
            warn(
                f"{self.file} is truncated or damaged ({faults[0]}); "
                f"read the {timeline.given:,} samples that it gives"
            )
        if timeline.paused:
            note(f"{self.file} has no audio for {timeline.paused:.2f} s; kept that time as silence")

    def _is_cut_short(
        self, piece: Piece, container: InputContainer, seconds: Fraction, stated: Fraction | int
    ) -> bool:
        """Where a header states no duration, FFmpeg's is a guess from the bit rate."""
        if self.format == "ogg":
            return piece.last_ogg_granule is None
        if self.format == "matroska" and len(container.streams) == 1:
            return seconds < ((container.duration or 0) - (container.start_time or 0)) / 1e6 - 0.2
        if self.format == "mov" or piece.has_xing_frame:
            return seconds < stated - 0.25  # which may count the encoder's padding
        return self.format == "flac" and seconds < stated


def _frames(
    packets: Iterable[av.Packet[av.AudioStream]], stream: av.AudioStream, faults: list[str]
) -> Iterator[av.AudioFrame]:
    """A packet that cannot be decoded is left out, and the timestamps keep its place."""
    is_opus = _is_opus(stream) and "libopus" in av.codecs_available
    decoder = opus.OpusDecoder(stream) if is_opus else stream.codec_context
    try:
        for packet in packets:
            try:
                yield from decoder.decode(packet)
            except av.FFmpegError as error:
                if stream.codec_context.name.startswith("amr"):
                    yield _amr_pause(stream.rate)
                else:
                    faults.append(str(error.strerror))
    except av.FFmpegError as error:
        faults.append(str(error.strerror))


def _amr_pause(rate: int) -> av.AudioFrame:
    """A phone marks each 20 ms of a pause with a packet that FFmpeg's decoder refuses."""
    frame = av.AudioFrame.from_ndarray(np.zeros((1, rate // 50), np.float32), "fltp", "mono")
    frame.rate = rate
    return frame


@attrs.define
class _Timeline:
    """Lays frames end to end at one rate, with silence where their timestamps leave a gap."""

    _file: File
    _rate: int
    _row: TokenType
    seconds: Fraction = Fraction(0)
    """The time of all that it has taken, pauses too."""
    given: int = 0
    paused: float = 0
    last_timestamp: Fraction = Fraction(0)
    """Where the newest frame ends, by its own piece's clock."""

    def play(
        self, frames: Iterable[av.AudioFrame], stream: av.AudioStream, format_: str
    ) -> Iterator[Array]:
        codec = stream.codec_context.name
        # Other containers round their timestamps, or take them from a clock that jitters.
        slack = 0.01 if format_ == "flac" or (format_, codec) == ("ogg", "opus") else 0.05
        order = _VORBIS_ORDER.get(stream.channels) if codec in ("vorbis", "opus") else None
        resampler, setup, origin = av.AudioResampler(), None, None
        for frame in frames:
            gap, duration = Fraction(0), Fraction(frame.samples, frame.rate)
            if frame.pts is not None and frame.time_base:
                start = frame.pts * frame.time_base - self.seconds
                self.last_timestamp = frame.pts * frame.time_base + duration
                if origin is None or start < origin - 1:  # the clock has started again
                    origin = start
                gap = start - origin if start > origin + slack else gap
            if gap or setup != (frame.format.name, frame.layout.name, frame.rate):
                yield from self._catch_up(resampler, order, gap)
                setup = frame.format.name, frame.layout.name, frame.rate
                packed = "dbl" if self._row.dtype == np.float64 else "flt"
                resampler = av.AudioResampler(packed, rate=self._rate)
            self.seconds += duration
            yield from (self._give(self._samples(f, order)) for f in resampler.resample(frame))
        yield from self._catch_up(resampler, order, Fraction(0))

    def _catch_up(
        self, resampler: av.AudioResampler, order: list[int] | None, pause: Fraction
    ) -> Iterator[Array]:
        """Flush the resampler, and then cut or pad so that the count of samples fits the time."""
        if pause > _LONGEST_PAUSE:
            raise InputError(
                f"{self._file}: its timestamps jump by {float(pause):,.0f} s after "
                f"{float(self.seconds):,.1f} s, and the longest pause is {_LONGEST_PAUSE:,} s; "
                "cut it there, or convert it to WAV"
            )
        self.seconds, self.paused = self.seconds + pause, self.paused + float(pause)
        due = math.floor(self.seconds * self._rate)
        for frame in resampler.resample(None):
            if frame is not None:
                yield self._give(self._samples(frame, order)[: max(0, due - self.given)])
        while (lacking := min(due - self.given, self._rate)) > 0:
            yield self._give(np.zeros((lacking, *self._row.sizes), self._row.dtype))

    def _samples(self, frame: av.AudioFrame, order: list[int] | None) -> Array:
        channels, expected = frame.layout.nb_channels, self._row.size or 1
        if channels not in (1, expected):
            raise InputError(
                f"{self._file}: it starts with {expected} channel(s), and has {channels} after "
                f"{float(self.seconds):,.1f} s; cut it there, or convert its parts alike"
            )
        samples: Array = frame.to_ndarray().reshape(-1, channels)
        if channels < expected:
            return samples.repeat(expected, axis=1)
        return samples[:, order] if order else samples.reshape(-1, *self._row.sizes)

    def _give(self, samples: Array) -> Array:
        self.given += len(samples)
        return samples
