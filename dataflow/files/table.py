"""From a table's text to rows of numbers for each input, and the text that goes beside them.

The whole table is checked before any row of it runs. The numbers wait in a spool meanwhile.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import attrs
import numpy as np

from dataflow.errors import InputError
from dataflow.files.columns import describe, pick_columns
from dataflow.files.header import COLUMNS_JUDGED
from dataflow.files.notes import note, warn
from dataflow.files.numbers import NumberReader, UnclearMark, is_gap, is_number
from dataflow.files.source import File, Source
from dataflow.files.spool import Spool, SpooledTokens
from dataflow.files.text import Grid, Row, shown
from dataflow.graph.types import ANY, Array, TokenType

_BLOCK_CELLS = 1 << 14
_UNDECODED = re.compile("[\ud800-\udfff]")
_EXACT_INTEGERS = 2**53
_SUMMARY = re.compile(r"\s*((grand |sub)?totals?|sum|mean|average)\s*:?\s*", re.I)
_SUMMARY_WORDS = ("total", "sum", "mean", "average")


@attrs.frozen
class TableOptions:
    columns: Mapping[str, str] = attrs.Factory(dict)
    """What to pick for each input. The key '' stands for any input."""
    keep: tuple[str, ...] = ()
    group_by: str | None = None
    missing: str | None = None
    totals: str | None = None
    """What a row named Total is: to "skip", or "data". None refuses it."""
    skip: tuple[tuple[int, int], ...] = ()
    """The first and last line of each stretch to leave out."""
    header: int | None = None
    delimiter: str | None = None
    decimal: str | None = None

    def columns_for(self, port: str) -> str | None:
        return self.columns.get(port, self.columns.get(""))


@attrs.frozen
class Labels:
    """The text of some columns, as a list for each row. If `grouped`, the first is the group."""

    names: Sequence[str]
    rows: SpooledTokens
    grouped: bool


def read_table(
    file: File,
    grid: Grid,
    ports: Mapping[str, TokenType],
    options: TableOptions,
    spool: Spool,
    key_ports: Collection[str],
) -> tuple[dict[str, Source], Labels | None]:
    """Each of the `key_ports` gets the text of one column."""
    labelled = _label_columns(file, grid.names, options)
    picked = {port: _port_columns(file, grid.names, port, options, labelled) for port in ports}
    remedy = "pick the columns with --columns"
    remedy += f", from {_listed(grid.names)}" if any(grid.names) else ""
    for port, type_ in ports.items():  # a wide table is slow to parse, only to be refused
        if (width := len(picked[port])) > COLUMNS_JUDGED and type_.size not in (None, width):
            raise InputError(
                f"{file}: input {port!r} takes {type_}, but a row has shape {(width,)}; {remedy}"
            )
    for port in ports if grid.is_json else ():
        _note_order(file, port, [grid.names[n] for n in picked[port]], options.columns_for(port))
    keys = {port: picked[port] for port in ports if port in key_ports}
    for port in (port for port, columns in keys.items() if len(columns) > 1):
        raise InputError(
            f"{file}: input {port!r} takes one column as a key, got {len(keys[port])}; {remedy}"
        )
    used = sorted({column for port in ports.keys() - keys for column in picked[port]})
    parser = _Parser(file, grid, used, options.missing)
    tracks, texts, length = {port: SpooledTokens(spool) for port in ports}, SpooledTokens(spool), 0
    dtypes = {name: port.dtype if port.is_array else np.dtype("f8") for name, port in ports.items()}
    data = grid.rows if options.totals == "data" else _without_totals(file, grid, options.totals)
    while rows := list(itertools.islice(data, max(1, _BLOCK_CELLS // len(grid.names)))):
        labels = [[parser.text(row, column) for column in labelled] for row in rows]
        groups = [
            parser.name(row, labelled[0], "the name of a group") if options.group_by else ""
            for row in rows
        ]
        # A gap must not be filled from another key's row.
        for (column,) in keys.values():
            groups = [
                f"{group}\0{parser.text(row, column)}"
                for group, row in zip(groups, rows, strict=True)
            ]
        numbers = parser.numbers(rows, groups)
        for port, track in tracks.items():
            if port in keys:
                track.extend([parser.name(row, keys[port][0], "a key") for row in rows])
            else:
                track.extend([parser.typed(rows, numbers, picked[port], dtypes[port])])
        texts.extend(labels if labelled else [])
        length += len(rows)
    parser.report_gaps()
    sources = {
        port: Source(
            file,
            length,
            ANY if port in keys else TokenType((len(picked[port]),), dtypes[port]),
            functools.partial(_text_blocks if port in keys else _blocks, track),
            remedy=remedy,
        )
        for port, track in tracks.items()
    }
    names = [grid.names[column] or f"column {column + 1}" for column in labelled]
    # Bytes that are not UTF-8 become escapes, which every format can hold.
    names = [name.encode(errors="backslashreplace").decode() for name in names]
    return sources, Labels(names, texts, bool(options.group_by)) if labelled else None


def _without_totals(file: File, grid: Grid, totals: str | None) -> Iterator[Row]:
    """A spreadsheet's totals and subtotals would pass for data. The first row sums nothing."""
    yield from itertools.islice(grid.rows, 1)
    skipped = []
    for line, cells in grid.rows:
        text = "".join(cells).lower()
        is_likely = any(map(text.__contains__, _SUMMARY_WORDS))  # far quicker than the pattern
        if not (name := is_likely and next(filter(_SUMMARY.fullmatch, cells), "")):
            yield line, cells
        elif totals is None:
            raise InputError(
                f"{file}, line {line}: a row named {shown(name.strip())} may sum up those above "
                "it; add `--totals skip` to leave such rows out, or `--totals data` to run them"
            )
        else:
            skipped.append(line)
    if skipped:
        note(f"{file}: skipped {len(skipped):,} row(s) of totals, the first at line {skipped[0]}")


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")


def _note_order(file: File, port: str, names: Sequence[str], spec: str | None) -> None:
    """Another writer of the same objects may put their fields in another order."""
    fields = list(dict.fromkeys(re.sub(r"\[\d+\]", "", name) for name in names))
    if len(fields) > 1 + (spec or "").count(","):
        note(
            f"{file}: input {port!r} takes {_listed(fields)}, in the order of the first line; "
            "to fix the order, name each with --columns"
        )


def _blocks(track: SpooledTokens, rows: int) -> Iterator[Array]:
    for block in track:
        yield from (block[start : start + rows] for start in range(0, len(block), rows))


def _text_blocks(track: SpooledTokens, rows: int) -> Iterator[Array]:
    texts = iter(track)
    while block := list(itertools.islice(texts, rows)):
        yield np.array(block, object)


def _label_columns(file: File, names: Sequence[str], options: TableOptions) -> list[int]:
    group = pick_columns(f"{file}, --group-by", options.group_by, names) if options.group_by else []
    if len(group) > 1:
        raise InputError(f"{file}, --group-by: expected one column, got {len(group)}; name one")
    kept = (pick_columns(f"{file}, --keep", spec, names) for spec in options.keep)
    return list(dict.fromkeys(itertools.chain(group, *kept)))


def _port_columns(
    file: File, names: Sequence[str], port: str, options: TableOptions, labelled: Sequence[int]
) -> list[int]:
    if (spec := options.columns_for(port)) is not None:
        return pick_columns(f"{file}, --columns", spec, names)
    if rest := list(itertools.filterfalse(set(labelled).__contains__, range(len(names)))):
        return rest
    raise InputError(f"{file}: no column is left for input {port!r}; pick some with --columns")


class _Parser:
    """Turns the `used` columns of each block of rows into numbers, and fills or refuses gaps."""

    def __init__(self, file: File, grid: Grid, used: list[int], missing: str | None) -> None:
        self._file, self._names, self._used, self._missing = file, grid.names, used, missing
        self._reader = NumberReader(grid.decimal, grid.likely_decimal)
        self._last: dict[str, Array] = {}
        self._gaps = self._unheld = 0
        self._first_gap = ""
        self._may_be_header = not grid.is_json

    def text(self, row: Row, column: int) -> str:
        text = _cell(row, column).strip()
        if column and len(row[1]) < len(self._names):
            self._refuse(row, len(row[1]), "", f"correct it, or leave it out with --skip {row[0]}")
        if _UNDECODED.search(text):
            self._refuse(row, column, "UTF-8 or UTF-16 text", "save the file as CSV UTF-8")
        return text

    def name(self, row: Row, column: int, expected: str) -> str:
        if not (name := self.text(row, column)):
            self._refuse(row, column, expected, "fill it in on every row")
        return name

    def numbers(self, rows: Sequence[Row], groups: Sequence[str]) -> Array:
        width, used = len(self._names), self._used
        # Nothing tells which cells a short row lacks, so none of its numbers has a known column.
        filled = (cells if len(cells) == width else [""] * width for _, cells in rows)
        try:
            chosen = filled if len(used) == width else ([row[n] for n in used] for row in filled)
            flat = self._reader.read(list(itertools.chain.from_iterable(chosen)))
        except UnclearMark as unclear:
            row, column = divmod(unclear.place, len(used))
            expected = "a number whose comma is clearly a decimal mark, or clearly not"
            self._refuse(rows[row], used[column], expected, "add `--decimal ,` or `--decimal .`")
        numbers = flat.reshape(len(rows), len(used))
        gaps = ~np.isfinite(numbers)
        self._check(rows, gaps)
        if self._missing == "hold":
            self._hold(numbers, gaps, groups)
        elif self._missing == "zero":
            numbers[gaps] = 0
        return numbers

    def typed(self, rows: Sequence[Row], numbers: Array, columns: list[int], dtype: Any) -> Array:
        chosen = numbers[:, np.searchsorted(self._used, columns)]
        with np.errstate(all="ignore"):
            cast: Array = chosen.astype(dtype, order="C")
        if dtype.kind in "fc":
            wrong = ~np.isfinite(cast)
        else:
            wrong = (cast != chosen) | (abs(chosen) >= _EXACT_INTEGERS)
        for row, place in np.argwhere(wrong)[:1]:
            expected = f"a number that {dtype} holds" + ("" if dtype.kind in "fc" else " exactly")
            self._refuse(rows[row], columns[place], expected, "correct it, or use a .npy file")
        return cast

    def report_gaps(self) -> None:
        if self._gaps:
            how = "zero" if self._missing == "zero" else "the value above"
            warn(
                f"{self._file}: filled {self._gaps:,} missing cell{'s' * (self._gaps > 1)} with "
                f"{how}, the first at {self._first_gap}"
                + (f"; {self._unheld:,} had none above, and became 0" if self._unheld else "")
            )

    def _check(self, rows: Sequence[Row], gaps: Array) -> None:
        places = [(int(row), self._used[place]) for row, place in np.argwhere(gaps)]
        for row in np.flatnonzero(gaps.all(axis=1)).tolist():
            self._check_not_heading(rows[row], is_first=row == 0 and self._may_be_header)
        self._may_be_header = False
        for row, column in places:
            cell, is_short = _cell(rows[row], column), len(rows[row][1]) < len(self._names)
            if not is_short and is_number(cell) and "e" not in cell.lower():
                expected = f"the decimal mark {self._reader.mark!r}, as in the rest of the file"
                self._refuse(rows[row], column, expected, "use one mark throughout")
        for row, column in places[:1] if self._missing is None else ():
            remedy = "correct it, leave it out with --columns, or add --missing hold|zero"
            if len(rows[row][1]) < len(self._names):
                column = len(rows[row][1])
                remedy = "correct it, or add --missing hold|zero to fill the whole row"
            self._refuse(rows[row], column, "a finite number", remedy)
        if places and not self._gaps:
            self._first_gap = self._place(rows[places[0][0]], places[0][1])
        self._gaps += len(places)

    def _check_not_heading(self, row: Row, *, is_first: bool) -> None:
        """Filled in, a line of units or a repeated header would become a row of data.

        A dash is the unit of a plain number.
        """
        line, cells = row
        texts = ((column, _cell(row, column).strip()) for column in self._used)
        words = [n for n, text in texts if text == "-" or not (is_gap(text) or is_number(text))]
        if words and (is_first or [cell.strip() for cell in cells] == self._names):
            remedy = f"correct it; if this line gives units or repeats names, add --skip {line}"
            remedy += f", and if it names the columns, --header {line}" if is_first else ""
            self._refuse(row, words[0], "a finite number", remedy)

    def _hold(self, numbers: Array, gaps: Array, groups: Sequence[str]) -> None:
        """A gap takes the last value of its own group."""
        for row, group, gap in zip(numbers, groups, gaps, strict=True):
            if gap.any():
                row[gap] = self._last[group][gap] if group in self._last else np.nan
            self._last[group] = row.copy()
        self._unheld += int(np.isnan(numbers).sum())
        numbers[np.isnan(numbers)] = 0

    def _place(self, row: Row, column: int) -> str:
        return f"line {row[0]}, {describe(column, self._names)}"

    def _refuse(self, row: Row, column: int, expected: str, remedy: str) -> NoReturn:
        cell = _cell(row, column).strip()
        actual = shown(cell) if cell else "an empty cell"
        if column >= len(row[1]):
            expected, actual = f"{len(self._names)} cells", f"a row of {len(row[1])}"
        raise InputError(
            f"{self._file}, {self._place(row, column)}: expected {expected}, got {actual}; {remedy}"
        )


def _cell(row: Row, column: int) -> str:
    return row[1][column] if column < len(row[1]) else ""
