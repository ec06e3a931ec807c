"""The windows that have tokens and have not been given: fixed ones, and sessions.

Both kinds keep one rule. A window's tokens are in the order of their arrival, and with a `reduce`
its value is exactly `functools.reduce` over that list. So two partial results are never combined,
the function need not be associative, and a sum of floats has the bits of the plain loop.

Times here are ticks, as `event_time.py` defines them.
"""

from __future__ import annotations

import functools
import heapq
import math
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator
from fractions import Fraction
from itertools import islice
from operator import attrgetter
from typing import Any, TypeAlias

import attrs

from dataflow.actors.behavior import NOTHING
from dataflow.actors.values import ATOMS, unshare
from dataflow.flow.event_time import Tick

Reduce: TypeAlias = Callable[[Any, Any], Any]
Closed: TypeAlias = tuple[Tick, Tick, dict[Hashable, Any]]
"""A start, an end, and the value of each key that has a window there."""


class OpenWindows:
    def __init__(self, reduce: Reduce | None, limit: int) -> None:
        self._reduce, self._limit = reduce, limit
        self._count = 0
        self.next_end: Tick = math.inf
        """No window ends before this."""

    def __len__(self) -> int:
        return self._count

    def add(self, key: Hashable, tick: Tick, token: Any) -> None:
        """Put in a token that is not late."""
        raise NotImplementedError

    def close(self, level: Tick) -> Iterator[Closed]:
        """Take out those that end at or before `level`: by their ends, then their first tokens."""
        raise NotImplementedError

    def export(self) -> tuple[list[Any], list[Hashable], list[Any]]:
        """Where the windows lie, in plain numbers; their keys; and what they hold."""
        raise NotImplementedError

    def load(self, layout: list[Any], keys: list[Hashable], values: list[Any]) -> None:
        """Fill an empty one from what `export` gave."""
        raise NotImplementedError

    def _count_one_more(self) -> None:
        if self._count >= self._limit:
            raise ValueError(
                f"expected at most {self._limit:,} open windows, and this token needs one more; "
                "check the keys and the times' unit, lower lateness=, or raise max_windows="
            )
        self._count += 1


class FixedWindows(OpenWindows):
    """Window number n covers `n * hop <= tick < n * hop + size`, for every key.

    A fraction is read as the decimal that it prints as, so that the fourth window of 0.1 starts
    at 0.3 and not at 0.30000000000000004. Tokens are placed by the very bounds that are given out.

    The bounds cut time into *stretches*, within which all ticks have the same windows. Tokens come
    from only a few stretches at a time, so these are remembered until the next window closes.
    """

    def __init__(self, size: Tick, hop: Tick, reduce: Reduce | None, limit: int) -> None:
        super().__init__(reduce, limit)
        exact_size, exact_hop = Fraction(repr(size)), Fraction(repr(hop))
        self._scale = math.lcm(exact_size.denominator, exact_hop.denominator)
        self._size, self._hop = int(exact_size * self._scale), int(exact_hop * self._scale)
        self._open: dict[int, dict[Hashable, Any]] = {}
        self._numbers: list[int] = []
        """Those of `_open`, as a heap."""
        self._forget_stretches()

    def add(self, key: Hashable, tick: Tick, token: Any) -> None:
        stop, windows = self._stretches[bisect_right(self._starts, tick)]
        if tick >= stop:
            windows = self._new_stretch(tick)
        reduce, is_atom = self._reduce, type(token) in ATOMS
        for values in windows:
            if key not in values:
                self._count_one_more()
                values[key] = [token] if reduce is None else token if is_atom else unshare(token)
            elif reduce is None:
                values[key].append(token)
            else:
                values[key] = reduce(values[key], token if is_atom else unshare(token))

    def close(self, level: Tick) -> Iterator[Closed]:
        self._forget_stretches()
        while self._numbers and self.next_end <= level:
            number = heapq.heappop(self._numbers)
            end, values = self.next_end, self._open.pop(number)
            self._count -= len(values)
            self.next_end = self._end(self._numbers[0]) if self._numbers else math.inf
            yield self._start(number), end, values

    def export(self) -> tuple[list[Any], list[Hashable], list[Any]]:
        keys: list[Hashable] = []
        held: list[Any] = []
        for values in self._open.values():
            keys += values
            held += values.values()
        return [[number, len(values)] for number, values in self._open.items()], keys, held

    def load(self, layout: list[Any], keys: list[Hashable], values: list[Any]) -> None:
        for number, count in layout:
            span = slice(self._count, self._count + count)
            self._window(number).update(zip(keys[span], values[span], strict=True))
            self._count += count

    def _start(self, number: int) -> Tick:
        return self._unscaled(number * self._hop)

    def _end(self, number: int) -> Tick:
        return self._unscaled(number * self._hop + self._size)

    def _unscaled(self, scaled: int) -> Tick:
        return scaled if self._scale == 1 else scaled / self._scale

    def _window(self, number: int) -> dict[Hashable, Any]:
        if number not in self._open:
            self._open[number] = {}
            heapq.heappush(self._numbers, number)
            self.next_end = self._end(self._numbers[0])
        return self._open[number]

    def _forget_stretches(self) -> None:
        self._starts: list[Tick] = []
        self._stretches: list[tuple[Tick, list[dict[Hashable, Any]]]] = [(-math.inf, [])]
        """The stop and the windows of each, after one for the time before them all."""

    def _new_stretch(self, tick: Tick) -> list[dict[Hashable, Any]]:
        above, below = tick.as_integer_ratio()
        scaled = above * self._scale // below
        first, last = (scaled - self._size) // self._hop + 1, scaled // self._hop
        # A bound that is just above the tick may round down on to it.
        first += self._end(first) <= tick
        last += self._start(last + 1) <= tick
        start = max(self._start(last), self._end(first - 1))
        stop = min(self._start(last + 1), self._end(first))
        if not start <= tick < stop:
            raise ValueError(
                f"expected a time at which a float can tell {self._start(1)!r} apart, got "
                f"{tick!r}; count the times and the sizes in a smaller unit, as whole numbers"
            )
        windows = list(map(self._window, range(first, last + 1)))
        place = bisect_right(self._starts, start)
        self._starts.insert(place, start)
        self._stretches.insert(place + 1, (stop, windows))
        return windows


@attrs.define(eq=False)
class _SessionWindow:
    key: Hashable
    start: Tick
    end: Tick
    first: int
    """The number of its first token, among all keys' in the order of arrival."""
    value: Any = NOTHING
    """The reduction of its tokens before those in `waiting`."""
    waiting: list[tuple[int, Any]] = attrs.Factory(list)
    """Tokens after their numbers."""
    is_merged: bool = False


_START = attrgetter("start")


class Sessions(OpenWindows):
    """A token opens or extends a session of its key, and may join two into one.

    Two that are joined may have had their tokens in turns. So a token is reduced only when it is
    older than every token of the key's other open sessions, and waits until then. With one open
    session, which is the usual case, nothing waits.
    """

    def __init__(self, gap: Tick, reduce: Reduce | None, limit: int) -> None:
        super().__init__(reduce, limit)
        self._gap, self._arrived = gap, 0
        self._open: dict[Hashable, list[_SessionWindow]] = {}
        """Each key's, in the order of time."""
        self._ends: list[tuple[Tick, int, _SessionWindow]] = []
        """A heap with an entry for each. One whose end has moved is put back as it comes up."""

    def add(self, key: Hashable, tick: Tick, token: Any) -> None:
        end, number = tick + self._gap, self._arrived
        if end == tick:
            raise ValueError(
                f"expected a time at which a float can tell {self._gap!r} apart, got {tick!r}; "
                "count the times and the gap in a smaller unit, as whole numbers"
            )
        self._arrived += 1
        sessions = self._open.setdefault(key, [])
        place = bisect_right(sessions, tick, key=_START)
        joins_next = place < len(sessions) and sessions[place].start < end
        if place and tick < (session := sessions[place - 1]).end:
            if joins_next:
                self._merge(session, sessions.pop(place))
            if end > session.end:
                session.end = end
        elif joins_next:
            session = sessions[place]
            session.start = tick
        else:
            self._count_one_more()
            sessions.insert(place, session := _SessionWindow(key, tick, end, number))
            self._watch(session, number)
        reduce = self._reduce
        if reduce is not None and len(sessions) == 1 and not session.waiting:
            own = token if type(token) in ATOMS else unshare(token)
            session.value = own if session.value is NOTHING else reduce(session.value, own)
            return
        session.waiting.append((number, token))
        if reduce is not None and len(session.waiting) % len(sessions) == 0:  # to spread its cost
            others = (other.first for other in sessions if other is not session)
            _fold(reduce, session, min(others, default=math.inf))

    def close(self, level: Tick) -> Iterator[Closed]:
        ends, due = self._ends, []
        while ends and ends[0][0] <= level:
            _, number, session = heapq.heappop(ends)
            if session.is_merged:
                continue
            if session.end <= level:
                due.append(session)
            else:
                heapq.heappush(ends, (session.end, number, session))
        self.next_end = ends[0][0] if ends else math.inf
        for session in sorted(due, key=attrgetter("end", "first")):
            self._count -= 1
            del self._open[session.key][0]
            if not self._open[session.key]:
                del self._open[session.key]
            if self._reduce is None:
                session.value = [token for _, token in session.waiting]
            else:
                _fold(self._reduce, session, math.inf)
            yield session.start, session.end, {session.key: session.value}

    def export(self) -> tuple[list[Any], list[Hashable], list[Any]]:
        sessions = [session for each in self._open.values() for session in each]
        waiting = [each for session in sessions for each in session.waiting]
        layout = [
            self._arrived,
            *(list(map(attrgetter(name), sessions)) for name in ("start", "end", "first")),
            [session.value is not NOTHING for session in sessions],
            [len(session.waiting) for session in sessions],
            [number for number, _ in waiting],
        ]
        held = [token for _, token in waiting]
        held += (session.value for session in sessions if session.value is not NOTHING)
        return layout, [session.key for session in sessions], held

    def load(self, layout: list[Any], keys: list[Hashable], values: list[Any]) -> None:
        self._arrived, *columns, numbers = layout
        self._count, reduced = len(keys), values[len(numbers) :][::-1]
        waiting = zip(numbers, values, strict=False)
        for key, start, end, first, has_value, count in zip(keys, *columns, strict=True):
            value = reduced.pop() if has_value else NOTHING
            session = _SessionWindow(key, start, end, first, value, list(islice(waiting, count)))
            self._open.setdefault(key, []).append(session)
            self._watch(session, first)

    def _watch(self, session: _SessionWindow, number: int) -> None:
        heapq.heappush(self._ends, (session.end, number, session))
        self.next_end = self._ends[0][0]

    def _merge(self, left: _SessionWindow, right: _SessionWindow) -> None:
        """At most one of them has a value, and its tokens came before all that wait."""
        left.end, left.first = right.end, min(left.first, right.first)
        left.value = right.value if left.value is NOTHING else left.value
        if left.waiting and right.waiting and right.waiting[0][0] < left.waiting[-1][0]:
            left.waiting = sorted(left.waiting + right.waiting)
        else:
            left.waiting += right.waiting
        right.is_merged, right.value, right.waiting = True, NOTHING, []
        self._count -= 1


def _fold(reduce: Reduce, session: _SessionWindow, before: float) -> None:
    """Reduce the waiting tokens whose numbers are under `before`."""
    count = bisect_right(session.waiting, (before,))
    tokens = [unshare(token) for _, token in session.waiting[:count]]
    del session.waiting[:count]
    if tokens:
        earlier = [] if session.value is NOTHING else [session.value]
        session.value = functools.reduce(reduce, earlier + tokens)
