"""The endpoint of a stream whose actors run in this process, under the dispatcher."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from operator import attrgetter
from typing import Any

from dataflow.actors import control
from dataflow.actors.dispatcher import Dispatcher
from dataflow.actors.draining import Drain, DrainStatus
from dataflow.actors.loop import Signal
from dataflow.compiler.plan import Plan
from dataflow.errors import StreamFailure
from dataflow.streams.core import StreamCore
from dataflow.streams.endpoint import Offer, Options
from dataflow.streams.live import Stream, endpoint_of
from dataflow.streams.waiting import LiveEndpoint

_HASTEN_SECONDS = 0.003
"""The longest that a control event holds the event loop. It waits for the rest of its work."""
_IS_LAZY = attrgetter("lazy")


class LocalEndpoint(StreamCore, LiveEndpoint):
    def __init__(
        self,
        plan: Plan,
        dispatcher: Dispatcher,
        options: Options,
        notify: Callable[[], None] | None = None,
    ) -> None:
        """With `notify`, its owner hears that way and never waits, not even in a control event."""
        self.dispatcher, self.loop, self.thread = dispatcher, dispatcher.loop, dispatcher.thread
        self.changed, self._may_defer = Signal(dispatcher.loop), notify is None
        super().__init__(plan, dispatcher, notify or self.changed.notify, options, dispatcher.now)
        # What is made on demand, or dropped if unread, must know at once that all of it is wanted.
        self.needs_collecting = any(map(_IS_LAZY, self.network.channels))
        self.should_yield = functools.partial(dispatcher.should_yield, id(self))  # type: ignore[method-assign]

    def open_nowait(self) -> bool:
        self.start()
        self.dispatcher.kick()
        return True

    def may_get_room(self, offer: Offer) -> bool:
        """Not from a turn of the scheduler: the sender would take it, and so outrun the reader."""
        network = self.network
        for name in offer:
            for channel in network.inlets[name].channels:
                if len(channel.tokens) >= channel.limit and channel.consumer in network.working:
                    return True
        return False

    def is_working(self) -> bool:
        return bool(self.network.working or self.network.pending)

    def kick(self) -> None:
        if self.dispatcher.ready:
            self.dispatcher.kick()

    def keep_up(self) -> None:
        """The background task gets one slice for each turn of the loop, however many sent in it."""
        if self.network.pending:
            self.dispatcher.work(self.network)

    def set_collecting(self, collecting: bool) -> None:
        self.network.set_collecting(collecting)
        if collecting and self.network.blocked:
            self.network.review()  # it has come to rest, but may now go on, or be in a deadlock
        self.dispatcher.kick()

    def run_nowait(self) -> bool:
        network, dispatcher = self.network, self.dispatcher
        if network.pending:
            dispatcher.work(network)
        if dispatcher.ready:
            dispatcher.kick()
        return not (
            network.pending or network.working or network.blocked or network.holding or self.closed
        )

    def is_at_rest(self) -> bool:
        """Not if its firings only wait for a snapshot or a checkpoint."""
        network, barrier = self.network, self.barrier
        return network.is_at_rest and not (network.holding or (barrier and barrier.is_wanted()))

    def is_settled(self) -> bool:
        """Whether all that was sent has been worked on, bar firings that take their time."""
        network = self.network
        if any(a.input_driven and a.needs_only_time() for a in network.actors):
            return False
        is_held_up = any(outlet.channel.is_full for outlet in network.outlets.values())
        return not (network.deferred or (is_held_up and network.blocked))

    def lead_of(self, name: str) -> int:
        """How many more tokens wait on an input than its channels were made for."""
        channels = self.network.inlets[name].channels
        return max((len(each.tokens) - each.spec.capacity for each in channels), default=0)

    def can_receive(self, names: Collection[str]) -> bool:
        outlets = self.network.outlets
        for name in names:
            if outlets[name].channel.tokens:
                return True
        for name in names if self.needs_collecting else ():
            channel = outlets[name].channel
            if channel.lazy and not channel.closed:
                channel.want()
                self.dispatcher.kick()
        return False

    def has_ended(self, names: Collection[str]) -> bool:
        outlets = self.network.outlets
        for name in names:
            if not outlets[name].channel.closed:
                return self.network.is_over
        return True

    def has_open_inputs(self) -> bool:
        return self.network.open_inlets > 0

    def receive_nowait(self, name: str, most: int = 1) -> list[Any]:
        tokens = self.network.deliver(self.network.outlets[name], most)
        if self.dispatcher.ready:
            self.dispatcher.kick()
        return tokens

    def request_snapshot(self) -> int:
        self.check_snapshot()
        self.network.set_holding(self.network.holding + 1)
        return 0

    def has_snapshot(self, ticket: int) -> bool:
        return self.network.is_quiet

    def take_snapshot(self, ticket: int) -> bytes:
        return self.snapshot()

    def end_snapshot(self, ticket: int) -> None:
        self.network.set_holding(self.network.holding - 1)
        self.dispatcher.kick()
        self.changed.notify()

    def drain_status(self) -> DrainStatus | None:
        drain = self.drain or Drain.of(self.network)
        return None if drain is None else drain.status()

    def fail(self, failure: StreamFailure) -> None:
        self.network.failure = self.network.failure or failure

    def is_released(self) -> bool:
        return not self.network.tasks

    def _has_run_to_its_end(self) -> bool:
        return not (self.network.open_inlets or self.network.unfinished)

    def _hasten(self, event: control.Deferred) -> None:
        if self._may_defer:
            control.settle(self.network, event, _HASTEN_SECONDS, self.dispatcher.is_long)
        else:
            super()._hasten(event)


def local_endpoint_of(stream: Stream) -> LocalEndpoint:
    endpoint = endpoint_of(stream)
    assert isinstance(endpoint, LocalEndpoint)
    return endpoint
