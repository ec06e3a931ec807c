"""The static scheduler: it sweeps through the actors in the order of the periodic schedule.

Each actor fires as often as its channels allow when the sweep reaches it, which for fixed rates is
its repetition count. For a rate that depends on the data, its place in the order is its priority.
No decision reads a clock, so the firing order is a function of the program and its inputs.

Async firings overlap on a private event loop. When nothing else can fire, the scheduler waits for
the first of them in that same order, whichever ends first. Sources come last: one may never yield.
"""

from __future__ import annotations

import heapq
import math
import threading
from collections import deque
from time import perf_counter

from dataflow.actors.actor import Actor
from dataflow.actors.hosts import Callback, Host, PrivateHost
from dataflow.actors.network import Network


class StaticScheduler:
    """Runs one network, whose actors are ranked in the schedule's order."""

    def __init__(self, loop: str | None = None) -> None:
        self._due: list[tuple[int, int, int, Actor]] = []
        self._sweep, self._rank, self._turns = 0, -1, 0
        self._mail: dict[Actor, deque[Callback]] = {}
        self._mail_came = threading.Condition()
        self.host: Host = PrivateHost(self._post, loop or "trio", is_static=True)

    def enqueue(self, actor: Actor) -> None:
        self._turns += 1
        sweep = self._sweep + (actor.rank <= self._rank)
        heapq.heappush(self._due, (sweep, actor.rank, self._turns, actor))

    def now(self) -> float:
        return perf_counter()

    def run(self, network: Network) -> None:
        """Fire until nothing can, and no firing is pending."""
        self._fire_all()
        while network.working or self._mail or (network.tasks and _is_ending(network)):
            first = min(network.working, key=lambda a: (a.spec.is_source, a.rank), default=None)
            self._await_mail(first)()
            self._fire_all()

    def close(self, network: Network) -> None:
        """Wait for the tasks of a network that has halted."""
        while network.tasks:
            self._await_mail(None)()
        self.host.stop()

    def _fire_all(self) -> None:
        while self._due:
            self._sweep, self._rank, _, actor = heapq.heappop(self._due)
            start = perf_counter()
            actor.fire(math.inf)
            actor.seconds += perf_counter() - start
        self._rank = -1

    def _post(self, actor: Actor, callback: Callback) -> None:
        with self._mail_came:
            self._mail.setdefault(actor, deque()).append(callback)
            self._mail_came.notify()

    def _await_mail(self, actor: Actor | None) -> Callback:
        with self._mail_came:
            self._mail_came.wait_for(lambda: actor in self._mail if actor else self._mail)
            actor = actor or min(self._mail, key=lambda each: each.rank)
            callback = self._mail[actor].popleft()
            if not self._mail[actor]:
                del self._mail[actor]
        return callback


def _is_ending(network: Network) -> bool:
    """Whether only tasks are left: those that close nodes, or that read and yield at will."""
    if not network.unfinished:
        return True
    streaming = (a for a in network.actors if a.behavior.asynchronous and a.behavior.merging)
    return not network.open_inlets and any(
        a.behavior.in_flight and not a.allowance for a in streaming
    )
