"""Make a failing case smaller, for as long as it goes on failing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Case = TypeVar("Case")
Item = TypeVar("Item")
_MOST_TRIES = 1000
_MOST_PLACES = 16


def shrink(
    case: Case, fails: Callable[[Case], bool], smaller: Callable[[Case], Iterator[Case]]
) -> Case:
    candidates = smaller(case)
    for _ in range(_MOST_TRIES):
        if (candidate := next(candidates, None)) is None:
            break
        if fails(candidate):
            case, candidates = candidate, smaller(candidate)
    return case


def lower(number: int) -> Iterator[int]:
    """Numbers below this one, from 0 up by halves."""
    return (number - (number >> shift) for shift in range(number.bit_length()))


def fewer(items: Sequence[Item]) -> Iterator[list[Item]]:
    """The items less a run of them, from the longest runs down."""
    for kept in lower(len(items)):
        removed = len(items) - kept
        for start in range(0, len(items), removed)[:_MOST_PLACES]:
            yield [*items[:start], *items[start + removed :]]
