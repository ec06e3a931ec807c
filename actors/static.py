"""The static scheduler: it sweeps through the actors in the order of the periodic schedule.

Each actor fires as often as its channels allow when the sweep reaches it, which for fixed rates is
its repetition count. For a rate that depends on the data, its place in the order is its priority.
No decision reads a clock, so the firing order is a function of the program and its inputs.

Async firings overlap on a private event loop. When nothing else can fire, the scheduler waits for
the first of them in that same order, whichever ends first. Sources come last: one may never yield.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from queue import Empty, SimpleQueue
from time import perf_counter

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Behavior
from dataflow.actors.hosts import Callback, Host, PrivateHost
from dataflow.actors.network import Network

_POLL_SECONDS = 0.01


class StaticScheduler:
    """Runs one network, whose actors are ranked in the schedule's order."""

    def __init__(self, loop: str | None = None) -> None:
        self._this_sweep: list[int] = []
        self._next_sweep: list[int] = []
        """Two heaps of ranks. An actor that the sweep has passed must wait for the next."""
        self._rank = -1
        self._nested: deque[Actor] = deque()
        """Those of keys' networks have no place in the schedule. They go between sweeps."""
        self._queue = self._enqueue  # bound once, for all the actors
        self._mail: dict[Actor, deque[Callback]] = {}
        self._inbox: SimpleQueue[tuple[Actor, Callback]] = SimpleQueue()
        """All that the threads share. Unlike a condition, Ctrl-C cannot leave it locked."""
        self.host: Host = PrivateHost(self._post, loop or "trio", is_static=True)

    def queue_for(self, behavior: Behavior) -> Callable[[Actor], None]:
        return self._queue

    def _enqueue(self, actor: Actor) -> None:
        if actor.network.holder is None:
            heappush(self._this_sweep if actor.rank > self._rank else self._next_sweep, actor.rank)
        else:
            self._nested.append(actor)

    def run(
        self,
        network: Network,
        can_feed: Callable[[], bool] | None = None,
        until: Callable[[], bool] | None = None,
    ) -> bool:
        """Fire until nothing can and no firing is pending, or until a batch could be fed more.

        `until` is asked after each sweep, and now and then in a wait. Returns whether it said stop.
        """
        if self._fire_all(network.actors, until):
            return True
        while network.working or self._has_mail() or (network.tasks and _is_ending(network)):
            if self.host.partial_batches and can_feed is not None and can_feed():
                break
            first = min(network.working, key=_waiting_order, default=None)
            self._await_mail(first, None if until is None else _POLL_SECONDS)()
            if self._fire_all(network.actors, until) or (until is not None and until()):
                return True
        return False

    def close(self, network: Network) -> None:
        """Wait for the tasks of a network that has halted."""
        self.host.stop()
        while self._has_mail():
            self._await_mail(None)()

    def _fire_all(self, actors: Sequence[Actor], until: Callable[[], bool] | None) -> bool:
        while (due := self._this_sweep) or self._next_sweep or self._nested:
            while due:
                self._rank = rank = heappop(due)
                actor, start = actors[rank], perf_counter()
                actor.fire(math.inf)
                actor.seconds += perf_counter() - start
            self._rank, self._this_sweep, self._next_sweep = -1, self._next_sweep, due
            while self._nested:
                actor, start = self._nested.popleft(), perf_counter()
                actor.fire(math.inf)
                actor.seconds += perf_counter() - start
            if until is not None and until():
                return True
        return False

    def _post(self, actor: Actor, callback: Callback) -> None:
        while (holder := actor.network.holder) is not None:  # it is the one that is waited for
            actor = holder
        self._inbox.put((actor, callback))

    def _has_mail(self) -> bool:
        return bool(self._mail) or not self._inbox.empty()

    def _await_mail(self, actor: Actor | None, seconds: float | None = None) -> Callback:
        while not (self._inbox.empty() and (actor in self._mail if actor else self._mail)):
            try:
                addressee, callback = self._inbox.get(timeout=seconds)
            except Empty:
                return lambda: None
            self._mail.setdefault(addressee, deque()).append(callback)
        actor = actor or min(self._mail, key=lambda each: each.rank)
        callback = self._mail[actor].popleft()
        if not self._mail[actor]:
            del self._mail[actor]
        return callback


def _waiting_order(actor: Actor) -> tuple[bool, bool, int]:
    is_source = actor.spec.is_source
    return is_source, is_source and not actor.is_mid_firing(), actor.rank


def _is_ending(network: Network) -> bool:
    """Whether only tasks are left: those that close nodes, or that read and yield at will."""
    if not network.unfinished:
        return True
    streaming = (
        a for a in network.actors if a.behavior.traits.asynchronous and a.behavior.traits.merging
    )
    return not network.open_inlets and any(
        a.behavior.in_flight and not a.allowance for a in streaming
    )
