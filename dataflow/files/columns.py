"""The columns that an option picks: by number from 1, by name in any case, or by range."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

from dataflow.errors import InputError, choices

_MOST_LISTED = 30


def pick_columns(where: str, spec: str, names: Sequence[str]) -> list[int]:
    """Places from 0, in the order given. `where` starts an error's message."""
    whole = "," in spec and _named(where, spec.strip(), names)
    return whole or [
        column for part in spec.split(",") for column in _part(where, part.strip(), names)
    ]


def describe(column: int, names: Sequence[str]) -> str:
    return f"column {column + 1}" + (f" ({names[column]!r})" if names[column] else "")


def _part(where: str, part: str, names: Sequence[str]) -> list[int]:
    if found := _single(where, part, names):
        return found
    for dash in re.finditer(r"-|:|\.\.", part):
        start, end = part[: dash.start()].strip(), part[dash.end() :].strip()
        first = _single(where, start, names)
        last = _single(where, end, names) if end else [len(names) - 1]
        if first and last:
            step = 1 if first[0] <= last[-1] else -1
            return list(range(first[0], last[-1] + step, step))
    listed = list(dict.fromkeys(name.partition("[")[0] or name for name in names if name))
    if not listed:
        remedy = f"its columns have no names, so give numbers from 1 to {len(names)}"
    elif len(listed) > _MOST_LISTED:
        remedy = choices(part, listed).partition("choose from")[0]
        remedy += f"give names from {listed[0]!r} to {listed[-1]!r}"
    else:
        remedy = choices(part, listed)
    raise InputError(f"{where}: there is no column {part!r}; {remedy}")


def _single(where: str, part: str, names: Sequence[str]) -> list[int]:
    if not part.isdecimal():
        return _named(where, part, names)
    if not 1 <= int(part) <= len(names):
        raise InputError(
            f"{where}: there is no column {part}; columns count from 1, and there are {len(names)}"
        )
    return [int(part) - 1]


def _named(where: str, name: str, names: Sequence[str]) -> list[int]:
    """One column, or else all that match a `*`, or all the parts of an array or an object."""
    folded = [_folded(each) for each in names]
    for wanted, among in ((name, names), (_folded(name), folded)):
        found = [column for column, each in enumerate(among) if name and each == wanted]
        if len(found) > 1:
            raise InputError(
                f"{where}: columns {found[0] + 1} and {found[1] + 1} are both named {name!r}; "
                "pick one by its number"
            )
        if found:
            return found
    pattern = re.compile(re.escape(_folded(name)).replace(r"\*", ".*") + r"([\[.].*)?", re.S)
    return [column for column, each in enumerate(folded) if name and pattern.fullmatch(each)]


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
