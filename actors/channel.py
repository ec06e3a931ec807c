"""A bounded queue of tokens from one output port to one input port."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

import attrs

from dataflow.actors.wiring import ChannelSpec

ALL = sys.maxsize
"""The capacity of an output whose owner takes whatever comes."""


class Party(Protocol):
    """Either end of a channel: an actor, or a port of the stream."""

    name: str
    awaits_room: bool

    def wake(self) -> None: ...

    def lose_consumer(self) -> None: ...


@attrs.define(eq=False)
class Channel:
    spec: ChannelSpec
    capacity: int
    producer: Party = attrs.field(init=False, repr=False)
    consumer: Party = attrs.field(init=False, repr=False)
    tokens: list[Any] = attrs.Factory(list)
    produced: int = 0
    discarded: int = 0
    closed: bool = False
    broken: bool = False
    """It was closed by a failure upstream, and not by the end of the data."""
    abandoned: bool = False
    lazy: bool = False
    is_private: bool = False
    """Nobody but its consumer holds its tokens, so that needs no copy in order to change them."""
    wanted: bool = False
    dropped: int = 0
    arrivals: deque[tuple[Channel, int]] | None = None
    """Shared by a merge's inputs: which of them got tokens, and its `produced` count then."""

    @property
    def consumed(self) -> int:
        return self.produced - self.discarded - len(self.tokens)

    @property
    def is_full(self) -> bool:
        return len(self.tokens) >= self.capacity

    def put(self, tokens: Sequence[Any]) -> None:
        """Append tokens. The producer checks for room before it fires, and may then overshoot."""
        self.produced += len(tokens)
        if self.abandoned:
            self.discarded += len(tokens)
            return
        self.tokens += tokens
        self.wanted = False
        if self.arrivals is not None:
            self.arrivals.append((self, self.produced))
        self.consumer.wake()

    def consume(self, count: int) -> None:
        del self.tokens[:count]
        if self.producer.awaits_room:
            self.producer.wake()

    def drop(self, count: int) -> None:
        """Remove the oldest tokens on the owner's orders. They are counted, but no leftovers."""
        self.dropped += count
        self.consume(count)

    def resize(self, capacity: int) -> None:
        self.capacity = capacity
        if self.producer.awaits_room:
            self.producer.wake()

    def want(self) -> None:
        """Ask a lazy producer for a token."""
        if not self.wanted:
            self.wanted = True
            self.producer.wake()

    def close(self, *, broken: bool = False) -> None:
        if not self.closed:
            self.closed, self.broken = True, broken
            self.consumer.wake()

    def abandon(self) -> None:
        """Discard what is queued and all that follows, so the producer is never blocked."""
        if not self.abandoned:
            self.abandoned = True
            self.wanted = False
            self.discarded += len(self.tokens)
            self.tokens.clear()
            self.producer.lose_consumer()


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
