"""CSV as people save it: find the delimiter, the header and the first row of data."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from dataflow.errors import InputError
from dataflow.files.header import COLUMNS_JUDGED, find_header, is_comment, usual_width
from dataflow.files.notes import note
from dataflow.files.numbers import is_number
from dataflow.files.source import File
from dataflow.files.text import Grid, Row, shown

_DELIMITERS = "\t;|, "
_SAMPLE_LINES, _SAMPLE_SIZE = 200, 200_000
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.I)
_WITH_DECIMAL_COMMA = re.compile(r"\s*[-+]?\d+(,\d+([eE][-+]?\d+)?)?\s*")


def read_delimited(
    file: File,
    text: Iterator[str],
    *,
    header: int | None,
    delimiter: str | None,
    decimal: str | None,
    wants_one: bool,
) -> Grid:
    """`header` is the header's line, or 0 for none. `wants_one` says that one column is needed."""
    start = _first_lines(text, header or 0)
    if start and (hint := _EXCEL_HINT.fullmatch(start[0])):
        delimiter, start[0] = delimiter or hint[1], "\n"
    start = ["\n" if number < (header or 0) else line for number, line in enumerate(start, 1)]
    if delimiter is None:
        delimiter = _find_delimiter(start, _DELIMITERS.replace(decimal or "\0", ""))
        if delimiter == "," and wants_one and decimal is None and _is_one_column(file, start):
            delimiter = ";"
    rows = _rows(file, itertools.chain(start, text), delimiter)
    sample = list(itertools.islice(rows, len(start)))
    names, first = find_header(file, sample, header)
    data = _within(file, itertools.chain(sample[first:], rows), len(names))
    return Grid(names, data, decimal, "," if delimiter == ";" else None)


def _first_lines(text: Iterator[str], skipped: int) -> list[str]:
    lines = list(itertools.islice(text, skipped))
    filled = size = 0
    # The longer the lines are, the fewer are judged: down to 20, and if they are huge, to 3.
    while filled < (
        _SAMPLE_LINES if size < _SAMPLE_SIZE else 20 if size < 10 * _SAMPLE_SIZE else 3
    ):
        if not (line := next(text, "")):
            break
        lines.append(line)
        filled, size = filled + bool(line.strip()), size + len(line)
    return lines


def _reader(lines: Iterable[str], delimiter: str, *, strict: bool) -> Any:
    """Padding is no part of a cell, even after a closing quote."""
    if delimiter == " ":
        lines = (line.strip() + "\n" for line in lines)
    else:
        padding = re.compile(rf'(?<!")" +(?=[{re.escape(delimiter)}\r\n]|$)')
        lines = (padding.sub('"', line) if '" ' in line else line for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _find_delimiter(lines: Sequence[str], candidates: str) -> str:
    """The one that cuts most lines alike, and leaves the largest share of cells as numbers."""
    filled = [line for line in lines if line.strip()]

    def score(delimiter: str) -> float:
        try:
            rows = list(_reader(filled[-20:], delimiter, strict=False))
        except csv.Error:
            return 0
        width = usual_width(rows)
        usual = [row[:COLUMNS_JUDGED] for row in rows if len(row) == width > 1]
        cells = [cell for row in usual if any(map(is_number, row)) for cell in row if cell.strip()]
        return sum(map(is_number, cells)) / len(cells) if cells else 0

    scores = {delimiter: score(delimiter) for delimiter in candidates}
    if scores[" "] < 1 and sum(map(bool, scores.values())) > 1:
        del scores[" "]  # a space within a timestamp is no delimiter
    best = max(scores, key=lambda delimiter: scores[delimiter])
    return best if scores[best] else "," if "," in candidates else ";"


def _is_one_column(file: File, lines: Sequence[str]) -> bool:
    """Lines such as `0,5` are one number under a header of one name, or else might be two."""
    filled = [line for line in lines if line.strip()]
    above = list(itertools.takewhile(lambda line: not _WITH_DECIMAL_COMMA.fullmatch(line), filled))
    data = filled[len(above) :]
    if not any("," in line for line in data) or not all(map(_WITH_DECIMAL_COMMA.fullmatch, data)):
        return False
    if not above:
        raise InputError(
            f"{file}: a line such as {shown(next(x for x in data if ',' in x).strip())} may be one "
            "number with a decimal comma, or two columns; add `--decimal ,` or `--delimiter ,`"
        )
    return "," not in above[-1]


def _rows(file: File, lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    """The rows that are not blank. A line of `""` is not: pandas writes a lone gap that way."""
    marked = ("nan\n" if line.strip() == '""' else line for line in lines)
    reader, line = _reader(marked, delimiter, strict=True), 1
    empty: int | None = 0  # the line of the first such row, until it has been noted
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                if empty:
                    note(f"{file}: skipped rows of empty cells, the first at line {empty}")
                    empty = None
                yield line, cells
            elif empty == 0 and len(cells) > 1:
                empty = line
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{file}, line {line}: it is not valid CSV ({error}); close each quote that is opened, "
            "and double any quote within a cell"
        ) from None


def _within(file: File, rows: Iterable[Row], width: int) -> Iterator[Row]:
    for line, cells in rows:
        if len(cells) != width and is_comment(cells):
            continue
        if len(cells) > width and any(map(str.strip, cells[width:])):
            raise InputError(
                f"{file}, line {line}, column {width + 1}: expected {width} cells, got "
                f"{len(cells)}; correct the row, and quote any cell that holds the delimiter"
            )
        yield line, cells[:width]
