"""The static scheduler: it sweeps through the actors in the order of the periodic schedule.

Each actor fires as often as its channels allow when the sweep reaches it, which for fixed rates is
its repetition count. For a rate that depends on the data, its place in the order is its priority.
No clock is read, so the firing order is a function of the program and its inputs.
"""

from __future__ import annotations

import heapq
import math

from dataflow.actors.actor import Actor


class StaticScheduler:
    """Runs one network, whose actors are ranked in the schedule's order."""

    def __init__(self) -> None:
        self._due: list[tuple[int, int, Actor]] = []
        self._sweep, self._rank = 0, -1

    def enqueue(self, actor: Actor) -> None:
        heapq.heappush(self._due, (self._sweep + (actor.rank <= self._rank), actor.rank, actor))

    def run(self) -> None:
        """Fire until nothing can."""
        while self._due:
            self._sweep, self._rank, actor = heapq.heappop(self._due)
            actor.fire(math.inf)
        self._rank = -1
