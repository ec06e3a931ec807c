"""Results as CSV or JSON Lines: a row for each token."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from dataflow.files.results import ABSENT, JobResults, as_text, for_json, is_numeric, numerals

_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
_PLAIN_NUMBER = re.compile(r"-\d+([.,]\d+)?([eE][-+]?\d+)?")
_NEEDS_QUOTES = re.compile(r'[,;"\t\r\n]')
"""A spreadsheet in another locale would start a new cell at a bare semicolon or tab."""


def write_csv(file: BinaryIO, results: JobResults) -> None:
    widths = [_width(results, name) for name in results.outputs]
    names = (
        name if width == 1 else f"{name}[{index}]"
        for name, width in zip(results.outputs, widths, strict=True)
        for index in range(width)
    )
    _write_line(file, map(_text_cell, (*results.label_names, *names)))
    for labels, tokens in results.rows():
        cells = list(map(_text_cell, labels))
        for token, width in zip(tokens, widths, strict=True):
            given = _cells(token)
            cells += given + [""] * (width - len(given))
        _write_line(file, cells)


def _write_line(file: BinaryIO, cells: Iterable[str]) -> None:
    file.write(((",".join(cells) or '""') + "\r\n").encode(errors="backslashreplace"))


def _width(results: JobResults, name: str) -> int:
    runs = (run for stream in results.streams for run in results.runs(stream, name))
    sizes = (run[0].size if is_numeric(run) else 1 for run in runs)
    return max(sizes, default=math.prod(results.item_shape(name)) or 1)


def _cells(token: Any) -> list[str]:
    if token is ABSENT:
        return []
    return numerals(token) if is_numeric(token) else [_text_cell(as_text(token))]


def _text_cell(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    risky = text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r"))
    if risky and not _PLAIN_NUMBER.fullmatch(text):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def write_jsonl(file: BinaryIO, results: JobResults) -> None:
    for labels, tokens in results.rows():
        file.write(
            json_line(
                zip((*results.label_names, *results.outputs), (*labels, *tokens), strict=True)
            )
        )


def json_line(fields: Iterable[tuple[str, Any]]) -> bytes:
    record = {name: for_json(_shortest(token)) for name, token in fields if token is not ABSENT}
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _shortest(token: Any) -> Any:
    """JSON would write a float32 of 0.1 with all the digits of its float64."""
    if not is_numeric(token) or token.dtype.kind not in "fc":
        return token
    wide = float if token.dtype.kind == "f" else complex
    return np.reshape(list(map(wide, numerals(token))), token.shape)
