"""What every reader returns."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

import attrs

from dataflow.graph.types import Array, TokenType


@attrs.frozen
class Source:
    """A file whose header has been checked: `length` rows, each of the type `row`."""

    path: Path
    length: int
    row: TokenType
    blocks: Callable[[int], Iterator[Array]]
    """Reads the file from its start, at most that many rows at a time."""
    is_audio: bool = False
    """Whether the rows are samples, which are never tokens by themselves."""

    def __str__(self) -> str:
        return f"file {str(self.path)!r}"
