"""What every reader takes and returns."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from dataflow.graph.types import Array, TokenType

STANDARD = "-"
"""The name of standard input, or of standard output."""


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
    """None for a pipe, which is read as its bytes arrive, and only once."""
    row: TokenType
    blocks: Callable[[int], Iterator[Array]]
    """Reads the file from its start, at most that many rows at a time."""
    rate: int | None = None
    """For audio, whose rows are samples: of shape () if mono, and otherwise (channels,)."""
    remedy: str = "save one token in each row"
    """What to do about rows of the wrong size."""

    @property
    def channels(self) -> int:
        return 1 if self.rate is None else self.row.size or 1

    def __str__(self) -> str:
        return str(self.file)


def sample_type(channels: int) -> TokenType:
    return TokenType(() if channels == 1 else (channels,), np.dtype(np.float32))
