"""The edge of a network, where the stream's owner stands in for an actor."""

from __future__ import annotations

from collections.abc import Callable

from dataflow.actors.channel import Channel


class Port:
    __slots__ = ("awaits_room", "name", "wake")

    name: str
    wake: Callable[[], None]
    awaits_room: bool

    def lose_producer(self) -> None:
        self.wake()

    def lose_consumer(self) -> None:
        self.wake()


class Inlet(Port):
    """A graph input."""

    __slots__ = ("accepted", "channels", "closed", "has_feeder")

    has_feeder: bool
    """Something is sure to fill it, or close it, whenever it has room."""

    def __init__(self, name: str, wake: Callable[[], None], channels: list[Channel]) -> None:
        self.name, self.wake, self.channels = name, wake, channels
        self.awaits_room = self.closed = self.has_feeder = False
        self.accepted, is_private = 0, len(channels) == 1
        for channel in channels:
            channel.producer, channel.is_private = self, is_private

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


class Outlet(Port):
    """A graph output."""

    __slots__ = ("channel", "delivered")

    def __init__(self, name: str, wake: Callable[[], None], channel: Channel) -> None:
        self.name, self.wake, self.channel = name, wake, channel
        self.awaits_room, self.delivered = False, 0
        channel.consumer = self
