"""The audio that libsndfile reads. `audio.py` says which that is."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Sequence

import soundfile

from dataflow.errors import InputError
from dataflow.files.notes import warn
from dataflow.files.pieces import Piece, Span, find_pieces
from dataflow.files.riff import DataChunk, find_extent
from dataflow.files.source import File, Source, gap_in, sample_type
from dataflow.graph.types import Array, TokenType

_LOGGED_SHORTFALL = re.compile(r": (\d+) \(should be (\d+)\)")
_BITS = re.compile(r"(?:PCM|ALAC|DPCM|DWVW)_[SU]?(\d+)")
_FLOATS = ("FLOAT", "DOUBLE", "VORBIS")


def open_audio(file: File) -> Source | None:
    """None if FFmpeg should read it."""
    with file.path.open("rb") as stream:
        extent = find_extent(stream)
    with contextlib.suppress(soundfile.LibsndfileError), _opened(file, None) as sound:
        if sound.subtype.startswith(("MPEG", "OPUS")) or not (spans := _spans(file, sound, extent)):
            return None
        _check_length(file, extent, sound.extra_info)
        # The other codecs, such as G.711 and ADPCM, decode to 16 bits.
        stated = _BITS.fullmatch(sound.subtype)
        bits = int(stated[1]) if stated else None if sound.subtype in _FLOATS else 16
        row = sample_type(sound.channels, is_wide=sound.subtype == "DOUBLE" or bits == 32)
        blocks = functools.partial(_blocks, file, spans, row)
        return Source(file, sound.frames, row, blocks, sound.samplerate, bits)
    return None


def _spans(
    file: File, first: soundfile.SoundFile, extent: DataChunk | None
) -> Sequence[Span | None]:
    """The parts to read in turn, where None is the whole. There are none if any would be missed.

    libsndfile stops where the first header says, and takes a later header for samples.
    """
    if extent is not None and extent.declared:
        return [] if extent.runs_on else [None]
    if extent is not None and extent.runs_on and not (first.frames and first.format == "AIFF"):
        return []  # it sees through a length of 0 in an AIFF alone
    with file.path.open("rb") as stream:
        spans = find_pieces(stream, first.format.lower().removesuffix("ex"))
        if first.format != "OGG":
            return [] if spans[1:] else [None]
        for span in spans:
            with _opened(file, span) as link:
                if _kind(link) != _kind(first) or Piece(stream, *span).last_ogg_granule is None:
                    return []
    return spans if spans[1:] else [None]


def _kind(sound: soundfile.SoundFile) -> tuple[str, int, int]:
    return sound.subtype, sound.samplerate, sound.channels


def _check_length(file: File, extent: DataChunk | None, log: str) -> None:
    """libsndfile is silent when a header promises more than the file holds."""
    if extent is None:
        sizes = [(int(a), int(b)) for a, b in _LOGGED_SHORTFALL.findall(log)]
    else:
        sizes = [(extent.declared or 0, extent.present)]
    for declared, present in sizes[:1]:
        if present < declared:
            warn(
                f"{file} is truncated: its header declares {declared:,} bytes, "
                f"but it holds {present:,}; reading those"
            )


class _Sequential(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Otherwise soundfile seeks after each read, and some codecs then lose their last block."""
        return False


@contextlib.contextmanager
def _opened(file: File, span: Span | None) -> Iterator[soundfile.SoundFile]:
    with file.path.open("rb") as whole:
        # Given a name, soundfile would take the format from its suffix.
        handle = os.dup(whole.fileno()) if span is None else Piece(whole, *span)
        with _Sequential(handle) as sound:
            yield sound


def _blocks(
    file: File, spans: Sequence[Span | None], row: TokenType, samples: int
) -> Iterator[Array]:
    try:
        for span in spans:
            with _opened(file, span) as sound:
                lacking = sound.frames
                while len(block := sound.read(samples, row.dtype.name)):
                    lacking -= len(block)
                    yield block
                if lacking > 0 and sound.format == "OGG":  # it passes over a bad page in silence
                    raise gap_in(file, lacking)
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"{file}: it is damaged ({error.error_string.rstrip('.')}); make or copy it again"
        ) from None
