"""One stream's actors and channels, and the counters that tell when it is at rest."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dataflow.actors import deadlock
from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Behavior, Claim
from dataflow.actors.channel import ALL, Channel, Supply
from dataflow.actors.observer import Observer
from dataflow.actors.ports import Inlet, Outlet
from dataflow.actors.threads import stream_context
from dataflow.actors.values import unshare
from dataflow.actors.wiring import ActorSpec, ChannelSpec, Environment, Wiring
from dataflow.errors import LOG, NodeError, StreamFailure


class Network:
    """`enqueue` hands a woken actor to the scheduler; `notify` tells the owner to look again."""

    def __init__(
        self,
        wiring: Wiring,
        environment: Environment,
        enqueue: Callable[[Actor], None],
        notify: Callable[[], None],
        make: Callable[[ActorSpec, Environment], Behavior] = lambda spec, env: spec.make(env),
    ) -> None:
        self.wiring = wiring
        self.environment = environment
        self.enqueue = enqueue
        self.notify = notify
        self.observers: tuple[Observer, ...] = ()
        self.pending = 0
        """Actors that are waiting for a turn or taking one. At 0 the network is at rest."""
        self.unfinished = len(wiring.actors)
        self.blocked: dict[Actor | Inlet, None] = {}
        self.ending: dict[Actor, None] = {}
        self.failure: StreamFailure | None = None
        self.collecting = False
        """The owner is waiting for rest, and takes all output then. It sends nothing meanwhile."""
        self.working: dict[Actor, None] = {}
        """Actors with a firing that is under way outside the scheduler."""
        self.tasks = 0
        self.holding = 0
        """How many snapshots wait for rest. Meanwhile no firing starts outside the scheduler."""
        self.relieve: Callable[[Network], None] = deadlock.relieve
        self.is_quiet = False
        """Nothing has touched it since its owner found it at rest, with empty channels."""
        self.context = stream_context()
        self.stopping: dict[Actor, None] = {}
        """Sources that go on only for the sake of accepted tokens: a failure or the owner says."""
        self.executing: Actor | None = None
        self.deferred: list[Callable[[], None]] = []
        """Control events that came from within a firing, and wait for its commit."""
        self._failed_rank = sys.maxsize
        self.channels = [self._new_channel(spec) for spec in wiring.channels]
        self.inlets = {name: self._new_inlet(name, ids) for name, ids in wiring.inputs.items()}
        self.outlets = {name: self._new_outlet(name, id_) for name, id_ in wiring.outputs.items()}
        self.open_inlets = len(self.inlets)
        self.actors = [
            Actor(self, rank, spec, make(spec, environment))
            for rank, spec in enumerate(wiring.actors)
        ]
        self.starvable = [actor for actor in self.actors if actor.spec.may_starve]
        self.dismissed: set[Actor] = set()
        """Actors that led to no sink when the owner left. What they had not read is no leftover."""

    def attach(self) -> None:
        for actor in self.actors:
            if actor.behavior.on_demand:
                for channel in actor.outgoing:
                    if isinstance(channel.consumer, Actor):
                        channel.consumer.restless = True
            actor.in_context(actor.behavior.attach, actor)
        self.run_deferred()

    def start(self) -> None:
        for actor in self.actors:
            behavior = actor.behavior
            if actor.restless or behavior.done or behavior.busy or _has_input(actor):
                actor.wake()

    @property
    def is_at_rest(self) -> bool:
        return not (self.pending or self.working)

    @property
    def is_over(self) -> bool:
        return not (self.unfinished or self.open_inlets or self.tasks)

    def accept(self, inlet: Inlet, tokens: Sequence[Any]) -> None:
        for observer in self.observers:
            observer.on_input(inlet.name, tokens)
        self.is_quiet = False
        inlet.accepted += len(tokens)
        for channel in inlet.channels:
            channel.put(tokens)

    def deliver(self, outlet: Outlet, count: int = sys.maxsize) -> list[Any]:
        tokens = outlet.channel.tokens[:count]
        if tokens:
            for observer in self.observers:
                observer.on_output(outlet.name, tokens)
            outlet.delivered += len(tokens)
            outlet.channel.consume(len(tokens))
            producer = outlet.channel.producer
            if producer.awaits_room and isinstance(producer, Inlet) and producer.room <= 0:
                self.review()  # something else holds the sender up, and no turn would find that
            if outlet.is_mutable and (self.observers or not outlet.channel.is_private):
                return list(map(unshare, tokens))
        return tokens

    def close_inlet(self, inlet: Inlet) -> None:
        if not inlet.closed:
            for observer in self.observers:
                observer.on_input_end(inlet.name)
            self.is_quiet = False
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
            channel = outlet.channel
            channel.capacity = ALL if unbounded else channel.spec.capacity
            if unbounded and (channel.lazy or channel.producer.awaits_room):
                channel.producer.wake()

    def set_holding(self, holders: int) -> None:
        released, self.holding = self.holding and not holders, holders
        for actor in self.actors if released else ():
            if actor.behavior.asynchronous:
                actor.wake()

    def after_commit(self, actor: Actor, claim: Claim) -> None:
        if actor.allowance is not None:
            actor.allowance.moves -= claim.moves
        self.run_deferred()
        for observer in self.observers:
            observer.on_settled()

    def run_deferred(self) -> None:
        while self.deferred:
            self.deferred.pop(0)()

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
            self.relieve(self)
        if not self.pending:
            self.notify()

    def retire(self, actor: Actor) -> None:
        self.unfinished -= 1
        self.blocked.pop(actor, None)
        self.ending.pop(actor, None)
        self.working.pop(actor, None)
        self.stop_sources(())
        actor.in_context(actor.behavior.close)

    def fail(
        self, actor: Actor, cause: Exception, when: str | None = None, node: str | None = None
    ) -> None:
        """Refuse further input, and let the other actors work through what was accepted.

        `when` names what a node was doing, if it was not firing. `node` is one within a region.
        """
        if when is not None:
            for observer in self.observers:
                observer.on_fault(actor, cause, when)
        actor.behavior.errors += 1
        message = "node %r failed, which ends its stream"
        self.context.copy().run(LOG.error, message, actor.name, exc_info=cause)
        # Of several failures, report one that does not depend on which came first.
        if actor.rank < self._failed_rank and not (self.failure and when == "close"):
            self._failed_rank = actor.rank
            self.failure = _node_error(actor, cause, when, node or actor.name)
        actor.finish(broken=True)
        self.stop_sources(other for other in self.actors if other.spec.is_source)
        self.set_collecting(self.collecting)
        for inlet in self.inlets.values():
            self.close_inlet(inlet)
        self.notify()

    def stop_sources(self, sources: Iterable[Actor]) -> None:
        """Have these, and those named before, check again whether anything needs them."""
        self.stopping |= dict.fromkeys(sources)
        for source in self.stopping:
            source.lose_consumer()

    def halt(self, failure: StreamFailure | None = None) -> None:
        """End every actor where it stands."""
        self.failure = self.failure or failure
        unfinished = [actor for actor in self.actors if not actor.finished]
        for actor in unfinished:
            actor.finished = True
        for actor in unfinished:
            self.retire(actor)
        for inlet in self.inlets.values():
            self.close_inlet(inlet)
        for outlet in self.outlets.values():
            outlet.channel.close(broken=True)
        self.notify()

    def leftovers(self) -> dict[str, int]:
        counts = {}
        for actor in self.actors:
            for channel in (
                () if actor.behavior.discards or actor in self.dismissed else actor.inputs
            ):
                unused = actor.behavior.unused if actor.finished and actor.flushed else 0
                if channel.spec.from_input and not channel.spec.may_discard:
                    counts[channel.spec.name] = channel.discarded + unused
        return {name: count for name, count in counts.items() if count}

    def _new_channel(self, spec: ChannelSpec) -> Channel:
        if spec.producer is None:
            return Channel(spec, spec.capacity)
        supply = Supply(spec, spec.capacity)
        supply.fill(self.environment.token(spec.producer))
        return supply

    def _new_inlet(self, name: str, numbers: Sequence[int]) -> Inlet:
        inlet = Inlet(name, self.notify, channels=[self.channels[number] for number in numbers])
        for channel in inlet.channels:
            channel.producer, channel.is_private = inlet, len(numbers) == 1
        return inlet

    def _new_outlet(self, name: str, number: int) -> Outlet:
        outlet = Outlet(name, self.notify, channel=self.channels[number])
        outlet.channel.consumer = outlet
        return outlet


def _has_input(actor: Actor) -> bool:
    return any(c.tokens for c in actor.inputs if c.spec.producer is None) or actor.behavior.starting


def _node_error(actor: Actor, cause: Exception, when: str | None, node: str) -> NodeError:
    when = f"its {when or 'flush'}" if when or actor.flushed else f"firing {actor.firings}"
    origin = actor.spec.origin if node == actor.name else f"within {actor.name!r}"
    error = NodeError(
        f"node {node!r} ({origin}) failed in {when}: "
        + "; ".join([f"{type(cause).__name__}: {cause}", *getattr(cause, "__notes__", ())]),
        node,
        actor.firings,
    )
    error.__cause__ = cause
    return error
