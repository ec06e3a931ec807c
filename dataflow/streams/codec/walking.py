"""Walks over a value's parts. None takes longer for a part that appears many times."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dataflow.streams.codec import arrays
from dataflow.streams.codec.form import (
    ATOMS,
    MAPPINGS,
    MAX_DEPTH,
    SCALARS,
    Opaque,
    Unstorable,
)
from dataflow.streams.codec.registry import take_apart

_BRIEF_PARTS, _BRIEF_LENGTH = 20_000, 200


def _parts(value: Any) -> Sequence[Any]:
    if type(value) is list or type(value) is tuple:
        return value
    if type(value) in SCALARS or type(value) is Opaque or arrays.is_raw(value):
        return []
    try:
        return take_apart(value)[2]
    except Unstorable:
        return []


def find_opaque(value: Any) -> Opaque | None:
    """A part that is not the real thing, if the value has one."""
    frontier, seen = [value], {id(value)}
    for each in frontier:
        if type(each) is Opaque:
            return each
        for part in _parts(each):
            if type(part) not in SCALARS and id(part) not in seen:
                seen.add(id(part))
                frontier.append(part)
    return None


def count_parts(values: list[Any], most: int) -> int:
    """How many parts a walk that is blind to sharing would meet, or `most + 1` if it is more."""
    total = 0
    for _ in range(MAX_DEPTH):
        below: list[Any] = []
        for value in values:
            below += _parts(value)
            if total + len(below) > most:
                return most + 1
        if not below:
            return total
        total, values = total + len(below), below
    return most + 1


def brief(value: Any) -> str:
    """A `repr` on one short line."""
    if count_parts([value], _BRIEF_PARTS) > _BRIEF_PARTS:
        return f"a large {type(value).__qualname__}"
    try:
        with np.printoptions(threshold=8, edgeitems=3):
            text = " ".join(repr(value).split())
    except Exception:  # a report of one fault must not end in another
        return f"a {type(value).__qualname__} whose repr fails"
    return text if len(text) <= _BRIEF_LENGTH else f"{text[:_BRIEF_LENGTH]}..."


def transform(value: Any, change: Callable[[Any], Any], *, keys: bool = True) -> Any:
    """A copy in which each part is what `change` makes of it, from the leaves up.

    Leaves are scalars, arrays, and atoms such as dates. A container is made anew from its changed
    parts, and is then changed itself. Raises `ValueError` if two keys of a mapping become one.
    """
    done: dict[int, tuple[Any, Any]] = {}

    def changed(part: Any) -> Any:
        if type(part) in SCALARS:
            return change(part)
        if id(part) not in done:
            done[id(part)] = part, change(rebuilt(part))
        return done[id(part)][1]

    def rebuilt(whole: Any) -> Any:
        if type(whole) is Opaque or arrays.is_raw(whole):
            return whole
        form, label, parts = take_apart(whole)
        if form.layout in ATOMS:
            return whole
        is_mapping = form.layout in MAPPINGS
        kept = 2 if form.name == "defaultdict" else 0  # its factory
        for place in range(kept, len(parts)):
            if keys or not is_mapping or place % 2:
                parts[place] = changed(parts[place])
        copy = form.join(label, parts)
        if is_mapping and len(copy) < len(whole):
            raise ValueError(f"two keys of a {form.name} have become one; keep them distinct")
        return copy

    return changed(value)
