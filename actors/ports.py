"""The edge of a network, where the stream's owner stands in for an actor."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from dataflow.actors.channel import Channel


@attrs.define(eq=False)
class Port:
    name: str
    wake: Callable[[], None]
    awaits_room: bool = False

    def lose_producer(self) -> None:
        self.wake()

    def lose_consumer(self) -> None:
        self.wake()


@attrs.define(eq=False, kw_only=True)
class Inlet(Port):
    """A graph input."""

    channels: list[Channel]
    accepted: int = 0
    closed: bool = False
    has_feeder: bool = False
    """Something is sure to fill it, or close it, whenever it has room."""

    @property
    def room(self) -> int:
        room = 1 << 30
        for channel in self.channels:
            if channel.limit - len(channel.tokens) < room:
                room = channel.limit - len(channel.tokens)
        return room

    def close(self) -> None:
        self.closed = True
        for channel in self.channels:
            channel.close()


@attrs.define(eq=False, kw_only=True)
class Outlet(Port):
    """A graph output."""

    channel: Channel
    delivered: int = 0
