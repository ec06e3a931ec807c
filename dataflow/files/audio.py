"""Mono audio in any format that libsndfile reads, as float32 with full scale at 1."""

from __future__ import annotations

import contextlib
import functools
import os
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile

from dataflow.errors import DataflowWarning, InputError
from dataflow.files.source import Source
from dataflow.graph.types import Array, TokenType

_SAMPLE = TokenType((), np.dtype(np.float32))
_LITTLE, _BIG = struct.Struct("<4sI"), struct.Struct(">4sI")
_CHUNK_HEADERS = {b"RIFF": _LITTLE, b"RIFX": _BIG, b"FORM": _BIG}  # two kinds of WAV, and AIFF
_UNKNOWN_LENGTH = 0xFFFFFFFF


def open_audio(path: Path) -> Source:
    with _opened(path) as sound:
        channels, length = sound.channels, sound.frames
    if channels != 1:
        raise InputError(
            f"file {str(path)!r}: expected mono audio, got {channels} channels; "
            "mix them or pick one first, for instance with `sox IN OUT channels 1`"
        )
    _check_length(path, length)
    return Source(path, length, _SAMPLE, functools.partial(_blocks, path), is_audio=True)


def _blocks(path: Path, samples: int) -> Iterator[Array]:
    with _opened(path) as sound:
        while len(block := sound.read(samples, dtype="float32")):
            yield block


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[soundfile.SoundFile]:
    try:
        # Given a name, soundfile would take the format from its suffix.
        with soundfile.SoundFile(os.open(path, os.O_RDONLY)) as sound:
            yield sound
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"file {str(path)!r}: expected audio or .npy, but it is truncated or in another "
            f"format ({error.error_string.rstrip('.')}); convert it to WAV, FLAC or .npy"
        ) from None


def _check_length(path: Path, samples: int) -> None:
    """libsndfile is silent when a header disagrees with the size of the file."""
    declared, present = _data_bytes(path)
    if present < declared < _UNKNOWN_LENGTH:
        warnings.warn(
            f"file {str(path)!r} is truncated: its header declares {declared:,} bytes of audio, "
            f"but it holds {present:,}; reading those",
            DataflowWarning,
            stacklevel=1,
        )
    elif present and not declared and not samples:
        raise InputError(
            f"file {str(path)!r}: its header declares no audio, but {present:,} bytes follow; "
            "repair it, for instance with `sox --ignore-length IN OUT`"
        )


def _data_bytes(path: Path) -> tuple[int, int]:
    """The size that the audio chunk declares, and the bytes after it. Zeros in other formats."""
    with path.open("rb") as file:
        header = _CHUNK_HEADERS.get(file.read(12)[:4])
        while header and len(raw := file.read(header.size)) == header.size:
            name, size = header.unpack(raw)
            if name in (b"data", b"SSND"):
                return size, path.stat().st_size - file.tell()
            file.seek(size + size % 2, os.SEEK_CUR)
    return 0, 0
