"""The one walk over whatever can be reached: nodes, values, actors or records."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")


def reachable(
    starts: Iterable[_Item], following: Callable[[_Item], Iterable[_Item]]
) -> Iterator[_Item]:
    """`starts`, and all that `following` leads to from them: each once, and the nearest first.

    It is lazy, so a search ends at its first find, and it does not recurse.
    """
    seen = dict.fromkeys(starts)
    queue = list(seen)
    for item in queue:
        yield item
        for other in following(item):
            if other not in seen:
                seen[other] = None
                queue.append(other)
