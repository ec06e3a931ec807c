"""What every reader takes and returns."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from dataflow.errors import InputError
from dataflow.graph.types import Array, TokenType

STANDARD = "-"
"""The name of standard input, or of standard output."""


class NotAudio(InputError):
    """The file is in no format of audio that can be read."""


@attrs.frozen
class File:
    """A file by the name that the user gave. `path` differs if it is the copy of a pipe."""

    name: str
    path: Path

    def open(self) -> contextlib.AbstractContextManager[Any]:
        is_standard = str(self.path) == self.name == STANDARD
        return contextlib.nullcontext(sys.stdin.buffer) if is_standard else self.path.open("rb")

    def __str__(self) -> str:
        return "standard input" if self.name == STANDARD else f"file {self.name!r}"


@attrs.frozen
class Source:
    """Rows for one input, each of the type `row`, from a file whose header has been checked."""

    file: File
    length: int | None
    """None for a pipe, which is read as its bytes arrive, and only once. For compressed audio
    it is an estimate, or 0."""
    row: TokenType
    blocks: Callable[[int], Iterator[Array]]
    """Reads the file from its start, at most that many rows at a time."""
    rate: int | None = None
    """For audio, whose rows are samples: of shape () if mono, and otherwise (channels,)."""
    bits: int | None = None
    """For audio that is stored as integers, their width."""
    remedy: str = "save one token in each row"
    """What to do about rows of the wrong size."""

    @property
    def channels(self) -> int:
        return 1 if self.rate is None else self.row.size or 1

    def __str__(self) -> str:
        return str(self.file)


def sample_type(channels: int, *, is_wide: bool) -> TokenType:
    """`is_wide` says that float32 cannot hold the file's samples exactly."""
    return TokenType(() if channels == 1 else (channels,), np.dtype("f8" if is_wide else "f4"))


def gap_in(file: File, samples: int) -> InputError:
    return InputError(
        f"{file}: it is damaged, and lacks {samples:,} samples at an unknown place, so the rest "
        "would come early; make or copy it again, or convert it to WAV"
    )
