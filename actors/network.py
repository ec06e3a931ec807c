"""One stream's actors and channels, and the counters that tell when it is at rest."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from dataflow.actors import deadlock
from dataflow.actors.actor import Actor
from dataflow.actors.channel import Channel, Supply
from dataflow.actors.observer import Observer
from dataflow.actors.ports import Inlet, Outlet
from dataflow.actors.wiring import ChannelSpec, Environment, Wiring
from dataflow.errors import NodeError, StreamFailure


class Network:
    """`enqueue` hands a woken actor to the scheduler; `notify` tells the owner to look again."""

    def __init__(
        self,
        wiring: Wiring,
        environment: Environment,
        enqueue: Callable[[Actor], None],
        notify: Callable[[], None],
        observers: Sequence[Observer] = (),
    ) -> None:
        self.wiring = wiring
        self.environment = environment
        self.enqueue = enqueue
        self.notify = notify
        self.observers = tuple(observers)
        self.pending = 0
        """Actors that are waiting for a turn or taking one. At 0 the network is at rest."""
        self.unfinished = len(wiring.actors)
        self.blocked: dict[Actor | Inlet, None] = {}
        self.ending: dict[Actor, None] = {}
        self.failure: StreamFailure | None = None
        self.collecting = False
        """The owner is waiting for rest, and takes all output then. It sends nothing meanwhile."""
        self._failed_rank = sys.maxsize
        self.channels = [self._new_channel(spec) for spec in wiring.channels]
        self.inlets = {name: self._new_inlet(name, ids) for name, ids in wiring.inputs.items()}
        self.outlets = {name: self._new_outlet(name, id_) for name, id_ in wiring.outputs.items()}
        self.open_inlets = len(self.inlets)
        self.actors = [
            Actor(self, rank, spec, spec.make(environment))
            for rank, spec in enumerate(wiring.actors)
        ]
        self.starvable = [actor for actor in self.actors if actor.spec.may_starve]

    def start(self) -> None:
        for actor in self.actors:
            if not actor.plain or actor.behavior.ready(actor.inputs):
                actor.wake()

    @property
    def is_over(self) -> bool:
        return not (self.unfinished or self.open_inlets)

    def accept(self, inlet: Inlet, tokens: Sequence[Any]) -> None:
        for observer in self.observers:
            observer.on_input(inlet.name, tokens)
        inlet.accepted += len(tokens)
        for channel in inlet.channels:
            channel.put(tokens)

    def deliver(self, outlet: Outlet, count: int = sys.maxsize) -> list[Any]:
        tokens = outlet.channel.tokens[:count]
        if tokens:
            for observer in self.observers:
                observer.on_output(outlet.name, tokens)
            outlet.channel.consume(len(tokens))
        return tokens

    def close_inlet(self, inlet: Inlet) -> None:
        if not inlet.closed:
            self.open_inlets -= 1
            self.set_waiting(inlet, False)
            inlet.close()
            self.review()

    def set_waiting(self, inlet: Inlet, waiting: bool) -> None:
        """Say whether a sender is waiting for room, so that a stall can count it in."""
        inlet.awaits_room = waiting
        if waiting:
            self.blocked[inlet] = None
        else:
            self.blocked.pop(inlet, None)

    def set_collecting(self, collecting: bool) -> None:
        self.collecting = collecting
        unbounded = collecting or self.failure is not None
        for outlet in self.outlets.values():
            outlet.channel.resize(sys.maxsize if unbounded else outlet.channel.spec.capacity)

    def turn_taken(self) -> None:
        self.pending -= 1
        if not self.pending:
            self.review()

    def review(self) -> None:
        """At rest, release whatever would otherwise wait forever, or fail."""
        if self.pending:
            return
        if self.unfinished and (
            self.blocked or self.ending or self.starvable or not self.open_inlets
        ):
            deadlock.relieve(self)
        if not self.pending:
            self.notify()

    def retire(self, actor: Actor) -> None:
        self.unfinished -= 1
        self.blocked.pop(actor, None)
        self.ending.pop(actor, None)

    def fail(self, actor: Actor, cause: Exception) -> None:
        """Refuse further input, and let the other actors work through what was accepted."""
        # Of several failures, report one that does not depend on which came first.
        if actor.rank < self._failed_rank:
            self._failed_rank = actor.rank
            self.failure = _node_error(actor, cause)
        actor.finish(broken=True)
        self.set_collecting(self.collecting)
        for inlet in self.inlets.values():
            self.close_inlet(inlet)
        self.notify()

    def halt(self, failure: StreamFailure | None = None) -> None:
        """End every actor where it stands."""
        self.failure = self.failure or failure
        for actor in self.actors:
            actor.finished, was_finished = True, actor.finished
            if not was_finished:
                self.retire(actor)
        for inlet in self.inlets.values():
            self.close_inlet(inlet)
        for outlet in self.outlets.values():
            outlet.channel.close(broken=True)
        self.notify()

    def leftovers(self) -> dict[str, int]:
        return {
            channel.spec.name: channel.discarded
            for channel in self.channels
            if channel.discarded and channel.spec.from_input and not channel.spec.may_discard
        }

    def _new_channel(self, spec: ChannelSpec) -> Channel:
        if spec.producer is None:
            return Channel(spec, spec.capacity)
        supply = Supply(spec, spec.capacity)
        supply.fill(self.environment.token(spec.producer))
        return supply

    def _new_inlet(self, name: str, numbers: Sequence[int]) -> Inlet:
        inlet = Inlet(name, self.notify, channels=[self.channels[number] for number in numbers])
        for channel in inlet.channels:
            channel.producer = inlet
        return inlet

    def _new_outlet(self, name: str, number: int) -> Outlet:
        outlet = Outlet(name, self.notify, channel=self.channels[number])
        outlet.channel.consumer = outlet
        return outlet


def _node_error(actor: Actor, cause: Exception) -> NodeError:
    when = "its flush" if actor.flushed else f"firing {actor.firings}"
    error = NodeError(
        f"node {actor.name!r} ({actor.spec.origin}) failed in {when}: "
        f"{type(cause).__name__}: {cause}",
        actor.name,
        actor.firings,
    )
    error.__cause__ = cause
    return error
