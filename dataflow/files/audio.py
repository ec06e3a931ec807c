"""Audio in any format, as floats with full scale at 1: the choice of a library to read it.

FFmpeg reads what is compressed, joined or written to a pipe. libsndfile keeps intact files of PCM,
its near kin and Vorbis. FFmpeg 8 misreads or refuses several of those (big-endian WAV, G.72x, ALAC
in CAF, short Vorbis), and takes longer to load. Neither is imported until a file needs it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from dataflow.errors import InputError
from dataflow.files.raw import container_of
from dataflow.files.source import File, Source
from dataflow.lazy import LazyModule

if TYPE_CHECKING:
    from dataflow.files import ffmpeg, sndfile
else:
    ffmpeg, sndfile = LazyModule("dataflow.files.ffmpeg"), LazyModule("dataflow.files.sndfile")

_COMPRESSED = {"FLAC", "MP3", "WebM", "MP4", "AMR"}


def open_audio(file: File, track: int | None) -> Source:
    """`track` counts from 1. It raises `NotAudio` if neither library knows the format."""
    with file.path.open("rb") as stream:
        head = stream.read(16)
    # A bare MPEG frame starts with eleven set bits, which is too little for `container_of`.
    is_compressed = container_of(head) in _COMPRESSED or head >= b"\xff\xe0"
    source = None if is_compressed else sndfile.open_audio(file)
    if source is not None and track not in (None, 1):
        raise InputError(f"{file}: there is no audio track {track}, as it has one; drop --track")
    return source or ffmpeg.open_audio(file, track)
