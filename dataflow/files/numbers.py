"""From a table's cells to numbers, with either decimal mark."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Sequence

import numpy as np

from dataflow.graph.types import Array

_GAPS = " \u00a0\u202f\u2009'\u2019"
_WORDS = {"true": 1.0, "false": 0.0}
_MISSING = re.compile(r"|[+-]?(nan|inf|infinity)|#?n/?a|null|none|-+|\?|#\w+[/\w]*[!?]", re.I)


def _pattern(mark: str, grouping: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{grouping}{_GAPS}]\d{{3}})+"
    digits = rf"(?:\d+|{grouped})(?:[{mark}]\d*)?|[{mark}]\d+"
    return re.compile(rf"[-+\u2212]?(?:{digits})(?:[eE][-+\u2212]?\d+)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_PLAIN = {
    ".": str.maketrans("\u2212", "-", f",{_GAPS}"),
    ",": str.maketrans("\u2212,", "-.", f".{_GAPS}"),
}


class UnclearMark(Exception):
    """The cell at `place` is a number under either mark, and nothing says which."""

    def __init__(self, place: int) -> None:
        self.place = place


def read_number(cell: str, mark: str) -> float:
    """NaN if the cell is no number."""
    text = cell.strip()
    if _PATTERNS[mark].fullmatch(text):
        return float(text.translate(_PLAIN[mark]))
    return _WORDS.get(text.lower(), math.nan)


def is_number(cell: str) -> bool:
    return any(not math.isnan(read_number(cell, mark)) for mark in _PATTERNS)


def is_gap(cell: str) -> bool:
    """Whether the cell is how some program writes a missing number."""
    return _MISSING.fullmatch(cell.strip()) is not None


class NumberReader:
    """Reads one file's cells. The first that hold a mark settle it for the rest."""

    def __init__(self, mark: str | None, likely: str | None) -> None:
        self.mark = mark
        self._likely = likely

    def read(self, cells: Sequence[str]) -> Array:
        """float64, which is not finite where a cell is no number."""
        joined = "\0".join(cells)
        if self.mark is None and ("," in joined or "." in joined):
            self.mark = self._settle(cells) if "," in joined else "."
        mark = self.mark or "."
        if "_" not in joined and ("," if mark == "." else ".") not in joined:
            with contextlib.suppress(ValueError):
                plain = cells if mark == "." else (cell.replace(",", ".") for cell in cells)
                return np.fromiter(map(float, plain), np.float64, len(cells))
        return np.array([read_number(cell, mark) for cell in cells], np.float64)

    def _settle(self, cells: Sequence[str]) -> str | None:
        dot, comma = (np.array([read_number(cell, mark) for cell in cells]) for mark in ".,")
        if lead := np.isnan(comma).sum() - np.isnan(dot).sum():
            return "." if lead > 0 else ","
        unclear = np.flatnonzero(np.isfinite(dot) & np.isfinite(comma) & (dot != comma))
        if not unclear.size:
            return None if np.array_equal(dot, comma, equal_nan=True) else self._likely or "."
        if self._likely is None:
            raise UnclearMark(int(unclear[0]))
        return self._likely
