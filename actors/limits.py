"""`df.Limit`: a bound on calls, shared by every node, stream, event loop and thread that names it.

Each attempt at a call takes a `Place`:

    waiting  --granted-->  reserved  --its call begins-->  in flight  --released-->  gone

It counts towards `concurrency` from the grant to the release. It counts towards `per_second` from
the grant until a second after its call *began*, which for a blocking call may be much later. So
calls that were held up behind the limit cannot bunch together and exceed it. A place that is
released before its call begins counts for nothing.

Places wait in one queue for each stream, and the queues are served in turn. A stream's oldest
firing goes first, since the others' results wait for its own. There is no task behind the limit:
whoever changes anything serves the queues, and the place that is next keeps the timer.

A generator keeps its place while it waits at a yield, since its call is still open. If every place
is held like that, and one of those streams wants another, it may be for the very node that has to
take the yield. Then that stream's generators are told to read ahead, so that their calls can end.
"""

from __future__ import annotations

import bisect
import math
import numbers
import os
import threading
import uuid
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from trio.lowlevel import enable_ki_protection

from dataflow.actors.clocks import SYSTEM_CLOCK, Clock
from dataflow.actors.loop import Event, Waiter
from dataflow.errors import GraphError

T = TypeVar("T")

EVERY_STREAM = "every stream"
"""The party of a call that several streams share."""
_MARGIN = 1.01
"""Calls take unequal times to get to the service that counts them."""
_SHORTEST_WAIT = 1e-6
"""Any less might be lost in rounding, and a virtual clock would never get there."""


class Limit:
    """The most calls in flight, the most that begin in any one second, or both.

    Every node that has it as `limit=` shares it, in all streams of the process. Streams that wait
    are served in turn. A `per_second` under 1 sets calls that far apart.
    """

    def __init__(self, *, concurrency: int | None = None, per_second: float | None = None) -> None:
        if concurrency is None and per_second is None:
            raise GraphError("df.Limit needs concurrency=, per_second= or both, and got neither")
        if concurrency is not None and not _is_positive(concurrency, numbers.Integral):
            raise GraphError(
                f"df.Limit: concurrency= must be a whole number from 1 up, got {concurrency!r}"
            )
        if per_second is not None and not _is_positive(per_second, numbers.Real):
            raise GraphError(
                f"df.Limit: per_second= must be a finite, positive number, got {per_second!r}"
            )
        self._concurrency, self._per_second = concurrency, per_second
        self._gates: weakref.WeakKeyDictionary[Any, Gate] = weakref.WeakKeyDictionary()
        self._identity = uuid.uuid4()
        _LIMITS[self._identity] = self

    @property
    def concurrency(self) -> int | None:
        """The most calls in flight."""
        return self._concurrency

    @property
    def per_second(self) -> float | None:
        """The most calls that begin in any one second."""
        return self._per_second

    @property
    def in_flight(self) -> int:
        """How many calls have a place now."""
        return sum(gate.in_flight for gate in list(self._gates.values()))

    @property
    def waiting(self) -> int:
        """How many calls wait for one."""
        return sum(gate.waiting for gate in list(self._gates.values()))

    def __reduce__(self) -> tuple[Any, ...]:
        """However often it is sent to a process, it is one limit there."""
        return _from_pickle, (self._identity, self._concurrency, self._per_second)

    def __repr__(self) -> str:
        given = {"concurrency": self._concurrency, "per_second": self._per_second}
        return f"df.Limit({', '.join(f'{k}={v}' for k, v in given.items() if v is not None)})"


_LIMITS: weakref.WeakValueDictionary[uuid.UUID, Limit] = weakref.WeakValueDictionary()


def _is_positive(number: Any, kind: type) -> bool:
    return isinstance(number, kind) and not isinstance(number, bool) and 0 < number < math.inf  # type: ignore[operator]


def _from_pickle(identity: uuid.UUID, concurrency: int | None, per_second: float | None) -> Limit:
    fresh = Limit(concurrency=concurrency, per_second=per_second)
    del _LIMITS[fresh._identity]
    fresh._identity = identity
    return _LIMITS.setdefault(identity, fresh)


def _forget_the_parents_calls() -> None:
    for limit in _LIMITS.values():
        limit._gates.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_calls)


def gate_of(limit: Limit, clock: Clock = SYSTEM_CLOCK) -> Gate:
    gates = limit._gates
    return gates.get(clock.owner) or gates.setdefault(clock.owner, Gate(limit))


class Place:
    """One attempt's claim on a gate. Its fields are the gate's to change, under its lock."""

    def __init__(self, gate: Gate, waiter: Waiter, party: Hashable, order: int) -> None:
        self.gate, self.waiter, self.party, self.now = gate, waiter, party, waiter.clock.now
        self.order = order
        self.waited: float | None = None
        """For how many seconds, if it was not granted at once."""
        self.is_granted = self.has_begun = self.has_timer = False
        self.holders = 1
        """The attempt, and any thread that runs its call. An abandoned thread stays on."""
        self._thread = threading.get_ident()
        self._event: Event | None = None

    def run(self, call: Callable[[], T]) -> T | None:
        """Make the call, or a step of it, in any thread. Not if the attempt is over by now."""
        if not self.gate.enter(self):
            return None
        try:
            return call()
        finally:
            self.gate.release(self)

    def new_event(self) -> Event:
        self._event = self.waiter.event()
        return self._event

    def wake(self) -> None:
        event, self._event = self._event, None
        if event is not None and threading.get_ident() == self._thread:
            event.set()
        elif event is not None:
            self.waiter.from_thread(event.set)


class Gate:
    """A limit's state on one clock."""

    def __init__(self, limit: Limit) -> None:
        rate = limit.per_second
        self._most_in_flight = limit.concurrency or math.inf
        self._most_recent = math.inf if rate is None else max(1, math.floor(rate))
        self._window = 0.0 if rate is None else _MARGIN / min(1, rate)
        self._lock = threading.RLock()  # the collector may close a firing while this is held
        self._queues: OrderedDict[Hashable, list[Place]] = OrderedDict()
        self._expiries: deque[float] = deque()
        """When each recent call stops counting."""
        self._paused: dict[Place, None] = {}
        self.in_flight = self.waiting = self._reserved = self._grants = 0

    def progress(self, now: float) -> int:
        """It changes for as long as those that wait are sure to get their turn."""
        return self._grants if self.in_flight >= self._most_in_flight else hash(now)

    @enable_ki_protection
    def request(self, waiter: Waiter, party: Hashable, order: int) -> Place:
        """It must be released, whether or not it has been granted."""
        place = Place(self, waiter, party, order)
        with self._lock:
            if not self._queues and self._has_room(place.now()):
                self._grant(place)
            else:
                bisect.insort(self._queues.setdefault(party, []), place, key=lambda p: p.order)
                self.waiting += 1
                self._serve(place.now())
        return place

    @enable_ki_protection
    async def until_granted(self, place: Place) -> None:
        while True:
            with self._lock:
                self._serve(now := place.now())
                if place.is_granted:
                    return
                event, place.has_timer = place.new_event(), self._timekeeper() is place
                seconds = max(self._expiries[0] - now, _SHORTEST_WAIT) if place.has_timer else None
            with place.waiter.scope() as scope:
                scope.set_timeout(seconds)
                await event.wait()

    @enable_ki_protection
    def enter(self, place: Place) -> bool:
        with self._lock:
            if not place.holders:
                return False
            place.holders += 1
            if not place.has_begun:
                place.has_begun, now = True, place.now()
                self._reserved -= 1
                if self._window:
                    self._expiries.append(now + self._window)
                    self._serve(now)
            return True

    @enable_ki_protection
    def release(self, place: Place) -> None:
        with self._lock:
            place.holders -= 1
            if place.holders:
                return
            if place.is_granted:
                self.in_flight -= 1
                self._reserved -= not place.has_begun
            else:
                self._dequeue(place)
            if self._queues:
                self._serve(place.now())

    @enable_ki_protection
    async def pause(self, place: Place) -> bool:
        """Wait at a yield until the place is woken. False at once if it must read ahead instead."""
        try:
            with self._lock:
                self._paused[place] = None
                if self._is_in_the_way(place):
                    return False
                event = place.new_event()
                self._serve(place.now())
            await event.wait()
            return True
        finally:
            with self._lock:
                self._paused.pop(place, None)

    def _serve(self, now: float) -> None:
        while self._queues and self._has_room(now):
            place = self._next()
            self._dequeue(place)
            if place.party in self._queues:
                self._queues.move_to_end(place.party)
            self._grant(place)
            place.wake()
        if (timekeeper := self._timekeeper()) is not None and not timekeeper.has_timer:
            timekeeper.wake()
        if len(self._paused) >= self._most_in_flight:
            for place in filter(self._is_in_the_way, list(self._paused)):
                place.wake()

    def _has_room(self, now: float) -> bool:
        while self._expiries and self._expiries[0] <= now:
            self._expiries.popleft()
        recent = len(self._expiries) + self._reserved
        return self.in_flight < self._most_in_flight and recent < self._most_recent

    def _next(self) -> Place:
        return next(iter(self._queues.values()))[0]

    def _timekeeper(self) -> Place | None:
        """The next place, if time is all that it waits for."""
        waits_for_time = self._expiries and self.in_flight < self._most_in_flight
        return self._next() if self._queues and waits_for_time else None

    def _is_in_the_way(self, place: Place) -> bool:
        is_wanted = place.party in self._queues or EVERY_STREAM in self._queues
        return is_wanted and len(self._paused) >= self._most_in_flight

    def _grant(self, place: Place) -> None:
        place.is_granted = True
        self.in_flight += 1
        self._reserved += 1
        self._grants += 1

    def _dequeue(self, place: Place) -> None:
        self._queues[place.party].remove(place)
        self.waiting -= 1
        if not self._queues[place.party]:
            del self._queues[place.party]
