"""A bounded queue of tokens from one output port to one input port.

A channel is full at `capacity` tokens, or sooner if its tokens are heavy. Weighing costs time, so
it is done only where the type does not vouch for a small size, and only once tokens queue up: a
lone token always has room. The weights set `limit`, the count at which the producer must wait, and
that one number is all that the firing rules look at.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Hashable, Sequence
from itertools import islice
from typing import Any, Protocol

import attrs

from dataflow.actors.values import WEIGHTLESS, weigh

ALL = sys.maxsize
"""The capacity of an output whose owner takes whatever comes."""
HEAVY_BYTES = 4096
"""A lighter token counts only towards `capacity`."""
_LEAST_LIMIT = 2
_LONGEST_LIST = 2048
_ALWAYS = -1


@attrs.frozen
class ChannelSpec:
    name: str
    capacity: int
    capacity_bytes: int | None = None
    """None if its tokens need no weighing."""
    from_input: bool = False
    """Its tokens derive from a graph input by a path that crosses no `previous`."""
    driven: bool = False
    """It is sure to close once the graph's inputs have."""
    may_discard: bool = False
    """Its consumer ignores some tokens by design, so they are not leftovers."""
    counted: bool = False
    """Its tokens set the consumer's pace."""
    holds_objects: bool = False
    """Its tokens may be of any type, and so may be values that a reader could change."""
    reserve: int = 0
    """The number of initial tokens, which a lazy producer keeps topped up."""
    producer: Hashable | None = None
    """Set if this is no queue but a constant or parameter: its key in the environment."""
    value: Any = None
    """What it carries, in the terms of the layers above."""
    edges: tuple[str, ...] = ()
    """The node ports that read it. Unlike its name, these do not depend on what was fused."""


class Party(Protocol):
    """Either end of a channel: an actor, or a port of the stream."""

    name: str
    awaits_room: bool

    def wake(self) -> None: ...

    def lose_producer(self) -> None: ...

    def lose_consumer(self) -> None: ...


class Channel:
    __slots__ = (
        "_arrivals", "_heavy", "_note_above", "_typical", "_weighed", "abandoned", "broken",
        "capacity", "capacity_bytes", "closed", "consumer", "discarded", "dropped", "is_private",
        "lazy", "limit", "produced", "producer", "spec", "tokens", "wanted",
    )  # fmt: skip

    producer: Party
    consumer: Party
    broken: bool
    """It was closed by a failure upstream, and not by the end of the data."""
    is_private: bool
    """Nobody but its consumer holds its tokens, so that needs no copy in order to change them."""

    def __init__(self, spec: ChannelSpec) -> None:
        self.spec = spec
        self.tokens: list[Any] = []
        self.capacity = self.limit = spec.capacity
        self.capacity_bytes = spec.capacity_bytes
        self.produced = self.discarded = self.dropped = self._weighed = self._typical = 0
        self.closed = self.broken = self.abandoned = False
        self.lazy = self.wanted = self.is_private = False
        self._arrivals: deque[tuple[Channel, int]] | None = None
        self._heavy: _HeavyTokens | None = None
        self._note_above = _LONGEST_LIST
        """A longer queue needs a look. So does any, if it is abandoned, lazy or a merge's."""
        if spec.capacity_bytes is not None:  # until some tokens have been weighed, expect the worst
            self._note_above, self._typical = 1, spec.capacity_bytes
            self.limit = min(spec.capacity, _LEAST_LIMIT + spec.reserve)

    @property
    def consumed(self) -> int:
        return self.produced - self.discarded - len(self.tokens)

    @property
    def is_full(self) -> bool:
        return len(self.tokens) >= self.limit

    @property
    def is_full_by_weight(self) -> bool:
        return self.limit <= len(self.tokens) < self.capacity

    def put(self, tokens: Sequence[Any]) -> None:
        """Append tokens. The producer checks for room before it fires, and may then overshoot."""
        self.produced += len(tokens)
        self.tokens += tokens
        if len(self.tokens) <= self._note_above or self._note_put():
            self.consumer.wake()

    def consume(self, count: int) -> None:
        del self.tokens[:count]
        if self._heavy is not None:
            self._set_limit()
        if self.producer.awaits_room:
            self.producer.wake()

    def share_arrivals(self, arrivals: deque[tuple[Channel, int]]) -> None:
        """For a merge's inputs: note which of them gets tokens, and its `produced` count then."""
        self._arrivals, self._note_above = arrivals, _ALWAYS

    def drop(self, count: int) -> None:
        """Remove the oldest tokens on the owner's orders. They are counted, but no leftovers."""
        self.dropped += count
        self.consume(count)

    def resize(self, capacity: int, capacity_bytes: int | None = None) -> None:
        """With no `capacity_bytes`, it holds that many tokens of any weight."""
        self.capacity = self.limit = capacity
        self.capacity_bytes = capacity_bytes
        if capacity_bytes is not None:
            self._note_above = min(self._note_above, 1)
            self._set_limit()
        if self.producer.awaits_room:
            self.producer.wake()

    def restore_capacity(self) -> None:
        """As it was made, after a time with no bound."""
        spec = self.spec
        self.capacity = self.limit = spec.capacity
        if spec.capacity_bytes is not None:
            self.capacity_bytes = spec.capacity_bytes
            self._set_limit()

    def allow_for(self, firings: int) -> None:
        """If tokens come too seldom to queue up and be weighed, make room for the firings of two.

        Otherwise an output for rare cases would hold its node to two firings in each claim.
        """
        if not self._weighed and self.capacity_bytes is not None:
            likely = _LEAST_LIMIT * firings // (self.produced + 1)
            self.limit = min(self.capacity, max(self.limit, likely))

    def want(self) -> None:
        """Ask a lazy producer for a token."""
        if not self.wanted:
            self.wanted, self._note_above = True, _ALWAYS
            self.producer.wake()

    def close(self, broken: bool = False) -> None:
        if not self.closed:
            self.closed, self.broken = True, broken
            self.consumer.lose_producer()

    def abandon(self) -> None:
        """Discard what is queued and all that follows, so the producer is never blocked."""
        if not self.abandoned:
            self.abandoned = True
            if self.tokens:
                self._discard()
            if not self.closed:
                self.wanted, self._note_above = False, _ALWAYS
                self.producer.lose_consumer()

    def _discard(self) -> None:
        self.discarded += len(self.tokens)
        self.tokens = []

    def _note_put(self) -> bool:
        """Whether the tokens are kept."""
        self.wanted = False
        if self.abandoned:
            self._discard()
            return False
        if self._arrivals is not None:
            self._arrivals.append((self, self.produced))
        if len(self.tokens) > 1:
            self._note_backlog()
        return True

    def _note_backlog(self) -> None:
        tokens = self.tokens
        if len(tokens) > _LONGEST_LIST and type(tokens) is list and self.capacity < ALL:
            tokens = self.tokens = LongQueue(tokens)  # type: ignore[assignment]
        if self.capacity_bytes is None:
            return
        fresh = tokens[self._weighed - self.produced :] if self._weighed < self.produced else ()
        self._weighed, typical = self.produced, 0
        if not (WEIGHTLESS.issuperset(map(type, fresh)) or _is_short_text(fresh)):
            for number, token in enumerate(fresh, self.produced - len(fresh) + 1):
                if type(token) not in WEIGHTLESS and (size := weigh(token)) >= HEAVY_BYTES:
                    self._heavy = self._heavy or _HeavyTokens()
                    self._heavy.add(number, size)
                    typical = max(typical, size)
        if typical or self._typical or self._heavy is not None:
            self._typical = typical
            self._set_limit()

    def _set_limit(self) -> None:
        """Leave room for as many more as would fit, if they were like the last ones."""
        held = 0 if self._heavy is None else self._heavy.after(self.produced - len(self.tokens))
        if not held:
            self._heavy = None
        if self.capacity_bytes is not None:
            more = max(0, self.capacity_bytes - held) // (self._typical or 1)
            least = _LEAST_LIMIT + self.spec.reserve
            self.limit = min(self.capacity, max(least, len(self.tokens) + more))


def _is_short_text(tokens: Sequence[Any]) -> bool:
    return set(map(type, tokens)) == {str} and max(map(len, tokens)) < HEAVY_BYTES


class _HeavyTokens:
    """The sizes of a channel's heavy tokens, by their numbers."""

    def __init__(self) -> None:
        self._sizes: deque[tuple[int, int]] = deque()
        self._total = 0

    def add(self, number: int, size: int) -> None:
        self._sizes.append((number, size))
        self._total += size

    def after(self, gone: int) -> int:
        """The weight that is left, once this many tokens have gone."""
        while self._sizes and self._sizes[0][0] <= gone:
            self._total -= self._sizes.popleft()[1]
        return self._total


class LongQueue(deque[Any]):
    """A list is quicker while it is short, but taking its first token moves all the others.

    This takes slices as a list does, in a time that depends on their distance from either end.
    """

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return super().__getitem__(index)
        start, stop, _ = index.indices(len(self))
        if start <= len(self) - stop:
            return list(islice(self, start, stop))
        return list(islice(reversed(self), len(self) - stop, len(self) - start))[::-1]

    def __delitem__(self, index: Any) -> None:
        self[index] = ()

    def __setitem__(self, index: Any, tokens: Any) -> None:
        start, stop, _ = index.indices(len(self))
        self.rotate(-start)
        for _ in range(stop - start):
            self.popleft()
        self.extendleft(reversed(tokens))
        self.rotate(start)


class Supply(Channel):
    """A constant or parameter, seen as a channel that never runs short and counts nothing."""

    __slots__ = ()

    def fill(self, token: Any) -> None:
        self.tokens = [token] * self.capacity

    def consume(self, count: int) -> None:
        pass

    def drop(self, count: int) -> None:
        pass

    def abandon(self) -> None:
        pass
