"""What the readers of text share."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO, TypeAlias

import attrs

Row: TypeAlias = tuple[int, list[str]]
"""A line's number, from 1, and its cells."""


@attrs.frozen
class Grid:
    """A table as text. A row may have fewer cells than there are names, but never more."""

    names: list[str]
    """Each column's name, or ''."""
    rows: Iterator[Row]
    decimal: str | None = None
    """The decimal mark, if the format or the user has settled it."""
    likely_decimal: str | None = None
    """The mark that the delimiter implies, for a number such as 1,234 that shows neither."""
    is_json: bool = False


def open_text(path: Path) -> TextIO:
    """UTF-8, -16 or -32. Other bytes survive as surrogates, and matter only where they are used."""
    file = path.open("rb")  # just once, since it may be a pipe
    encoding = json.detect_encoding(file.peek(4)[:4])
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    return io.TextIOWrapper(file, encoding, errors, newline="")


def without_lines(text: TextIO, skipped: Sequence[tuple[int, int]]) -> Iterator[str]:
    """Those from each first to each last become blank, so that the rest keep their numbers."""
    if not skipped:
        return text
    return (
        "\n" if any(first <= number <= last for first, last in skipped) else line
        for number, line in enumerate(text, 1)
    )


def shown(cell: str) -> str:
    return repr(cell if len(cell) <= 40 else f"{cell[:40]}...")
