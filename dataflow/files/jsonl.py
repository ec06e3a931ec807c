"""JSON Lines as a table. Nested values become columns such as `imu.x` and `joints[3]`."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from dataflow.errors import InputError
from dataflow.files.source import File
from dataflow.files.text import Grid, Row

_SAMPLE_LINES = 100
_ELEMENT = re.compile(r"\[\d+\]$")
_Record = tuple[int, dict[str, str]]


def read_jsonl(file: File, text: Iterable[str], *, takes_all: bool) -> Grid:
    """The first lines settle the columns. Unless `takes_all`, later ones may bring other fields."""
    records = _records(file, text)
    sample = list(itertools.islice(records, _SAMPLE_LINES))
    if not sample:
        raise InputError(f"{file}: expected a JSON value on each line, got only blank lines")
    seen = dict.fromkeys(name for _, fields in sample for name in fields)
    arrays = {name.partition("[")[0] for name in seen if "[" in name}
    # A null in place of an array is a gap in the array's columns, and not a column of its own.
    names = [n for n in seen if n not in arrays or any(fields.get(n) for _, fields in sample)]
    rows = _rows(file, itertools.chain(sample, records), names, takes_all)
    return Grid(names, rows, ".", is_json=True)


def _records(file: File, text: Iterable[str]) -> Iterator[_Record]:
    # Numbers stay as they are written, so that --keep loses no digit of a timestamp.
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
    for number, line in enumerate(text, 1):
        if not line.strip():
            continue
        try:
            fields = dict(_flattened("", decoder.decode(line.strip())))
        except (json.JSONDecodeError, RecursionError) as error:
            column = getattr(error, "colno", 1) + len(line) - len(line.lstrip())
            raise InputError(
                f"{file}, line {number}, column {column}: it is not valid JSON "
                f"({getattr(error, 'msg', 'it is nested too deeply')}); write one whole number, "
                "array or object on each line"
            ) from None
        yield number, fields


def _flattened(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _flattened(f"{name}.{key}" if name else key, each)
    elif isinstance(value, list):
        for index, each in enumerate(value):
            yield from _flattened(f"{name}[{index}]", each)
    else:
        yield name, json.dumps(value) if isinstance(value, bool) else value or ""


def _rows(
    file: File, records: Iterable[_Record], names: list[str], takes_all: bool
) -> Iterator[Row]:
    known, arrays = set(names), {name.partition("[")[0] for name in names}
    elements = [(name, name[: name.rindex("[")]) for name in names if _ELEMENT.search(name)]
    for number, fields in records:
        for name in sorted(fields.keys() - known):
            if fields[name] and (takes_all or name.partition("[")[0] in arrays):
                raise InputError(
                    f"{file}, line {number}: it has a field {name!r} that the first lines lack; "
                    "give each line the same fields and lengths, or pick fields with --columns"
                )
        # Nothing tells which elements a short array lacks, so all of them are gaps.
        if short := {array for name, array in elements if name not in fields}:
            fields |= {name: "" for name, array in elements if array in short}
        yield number, [fields.get(name, "") for name in names]
