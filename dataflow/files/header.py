"""Which of a CSV's first rows are a title, which is the header, and where the data starts."""

from __future__ import annotations

import collections
import unicodedata
from collections.abc import Iterable, Sequence

from dataflow.errors import InputError
from dataflow.files.notes import note
from dataflow.files.numbers import is_gap, is_number
from dataflow.files.source import File
from dataflow.files.text import Row, shown

_ROWS_JUDGED = 20
COLUMNS_JUDGED = 500
"""Enough to tell the layout, however wide the table is."""


def usual_width(rows: Iterable[Sequence[str]]) -> int:
    counts = collections.Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width), default=0)


def is_comment(cells: Sequence[str]) -> bool:
    return cells[0].lstrip().startswith("#") and not is_gap(cells[0])


def find_header(file: File, sample: Sequence[Row], given: int | None) -> tuple[list[str], int]:
    """The columns' names, and the place of the first row of data. `given` is a line, or 0."""
    rows = [cells for _, cells in sample]
    judged = [row for row in rows if any(map(is_number, row)) and not is_comment(row)]
    if given:
        if not sample or sample[0][0] != given:
            raise InputError(f"{file}: --header names line {given}, which is blank or missing")
        return _names(rows[0], rows[1:]), 1
    if not judged:
        raise InputError(
            f"{file}: expected rows of numbers, but found none in its first lines; "
            "if it is a table, check its content, or give --delimiter or --header"
        )
    judged = judged[-_ROWS_JUDGED:]
    common = usual_width(judged)
    unnamed = _names([], [row for row in rows if len(row) == common])
    if given == 0:
        return unnamed, 0
    numeric = [
        column
        for column in range(min(len(unnamed), COLUMNS_JUDGED))
        if 2 * sum(map(is_number, cells := [r[column] for r in judged if column < len(r)]))
        > sum(not is_gap(cell) for cell in cells)
    ]
    place, has_header = _first_row(file, sample, numeric, len(unnamed))
    if place:
        kind = "the header" if has_header else "the first row"
        note(f"{file}: line {sample[place][0]} is {kind}; skipped what is above it as a title")
    if has_header:
        return _names(rows[place], judged), place + 1
    _check_not_names(file, sample[place], numeric)
    return unnamed, place


def _first_row(
    file: File, sample: Sequence[Row], numeric: list[int], width: int
) -> tuple[int, bool]:
    """The place of the header, or else of the first row that holds a number of the table's."""
    header = first = None
    for place, (line, cells) in enumerate(sample):
        cells = _uncommented(cells)
        found = [cells[column] for column in numeric if column < len(cells)]
        is_full = len(cells) >= width
        if _counts_columns(file, line, cells, sample[place + 1 :]):
            return place, True
        if is_full and _are_names(found):
            if header is None or _is_title(sample[header], sample[place]):
                header = place
        elif not is_comment(sample[place][1]) and any(is_number(c) or is_gap(c) for c in found):
            if is_full and not any(map(str.strip, found)) and not any(map(str.strip, cells[1:])):
                continue  # a title, which a spreadsheet has padded to the table's width
            if first is None and (any(map(is_number, found)) or all(map(is_gap, found))):
                first = place
            if is_full and all(map(is_number, found)):
                break
    if header is not None:
        return header, True
    return first or 0, False


def _check_not_names(file: File, row: Row, numeric: list[int]) -> None:
    """Columns may be named by numbers, as a spectrum's are: `time,100,200`."""
    line, cells = row
    for column in numeric:
        if column < len(cells) and not (is_number(cells[column]) or is_gap(cells[column])):
            raise InputError(
                f"{file}, line {line}, column {column + 1}: expected a number like those below "
                f"it, got {shown(cells[column].strip())}; correct it, or say whether the line "
                f"names the columns with `--header {line}` or `--header none`"
            )


def _is_title(above: Row, below: Row) -> bool:
    """Two full lines of text are a title and a header, or a header and a bad row."""
    stands_out = below[0] > above[0] + 1 or any(len(cell.split()) > 1 for cell in above[1])
    words = unicodedata.normalize("NFKC", " ".join(below[1])).split()
    is_plain = not any(map(is_number, words)) and not any(map(is_gap, words))
    return is_comment(above[1]) or (stands_out and is_plain)


def _are_names(cells: list[str]) -> bool:
    """Only the first may be blank, as over the index that pandas writes."""
    named = cells[1:] if len(cells) > 1 and not cells[0].strip() else cells
    return all(map(str.strip, named)) and not (
        any(map(is_number, named)) or all(map(is_gap, named))
    )


def _counts_columns(file: File, line: int, cells: list[str], below: Sequence[Row]) -> bool:
    """pandas names unnamed columns 0, 1, 2 and so on, which could also be a row of data."""
    stripped = [cell.strip() for cell in cells[:COLUMNS_JUDGED]]
    counted = stripped[stripped[0] != "0" :]
    if line > 1 or len(counted) < 2 or counted != list(map(str, range(len(counted)))):
        return False
    if not stripped[0]:
        return True
    following = [cell for _, row in below[:1] for cell in row[-len(counted) :]]
    if following and all("." in cell or "," in cell for cell in following):
        raise InputError(
            f"{file}, line {line}: it counts from 0, so it may name the columns or be a row of "
            f"data; add `--header {line}` or `--header none`"
        )
    return False


def _uncommented(cells: list[str]) -> list[str]:
    """NumPy writes its header as a comment."""
    if not is_comment(cells) or cells[0].strip() == "#":
        return cells
    return [cells[0].strip().lstrip("# "), *cells[1:]]


def _names(header: list[str], rows: Sequence[list[str]]) -> list[str]:
    """A delimiter at the end of every line adds no column."""
    common = usual_width(rows)
    if header and header[0].strip() == "#" and len(header) > common:
        header = header[1:]
    names = [name.strip() for name in (_uncommented(header) if header else [])]
    usual = [row for row in rows if len(row) == common]
    width = max(map(_filled_width, (names, *usual)))
    return (names + [""] * width)[:width]


def _filled_width(cells: list[str]) -> int:
    return next((width for width in range(len(cells), 0, -1) if cells[width - 1].strip()), 0)
