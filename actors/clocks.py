"""Which time a wait is counted in, and the jitter that sets retries apart in it.

All real event loops and threads share the system's clock. A virtual clock is a world of its own:
what happens on it must not depend on what ran before it, or runs beside it.
"""

from __future__ import annotations

import itertools
import random
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Clock(NamedTuple):
    owner: Any
    """Identifies it, and lives as long as it does."""
    now: Callable[[], float]
    """Any thread may call it."""


SYSTEM_CLOCK = Clock(time, time.monotonic)

_TURNS: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()


def new_jitter(clock: Clock, seed: int, node: str) -> random.Random:
    """The generator for one node's backoff in one stream.

    Streams mostly have the same seed, and those that fail together must not retry together. So it
    is also seeded by its turn among all that have asked. On a virtual clock that is a count, and a
    run repeats. On the system's it is the time, which sets other processes apart too.
    """
    if clock is SYSTEM_CLOCK:
        turn = time.perf_counter_ns()
    else:
        turn = next(_TURNS.setdefault(clock.owner, itertools.count()))
    return random.Random(f"{seed} {node} {turn}")
