"""One stream's actors and channels, as the layers above see them.

    the owner    accept, close_inlet, set_waiting, deliver, deliver_all, set_collecting,
                 set_holding, pause, stop_sources, halt
    a control    defer, and the functions of `control.py`
    anyone       is_at_rest, is_over, failure, leftovers, and the actors, inlets and outlets

Actors see only its base, the `Ledger`. Nothing here waits or reads a clock: the owner is told
through `notify` that something has changed, and looks.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any

from dataflow.actors.actor import Actor, Ledger
from dataflow.actors.behavior import Behavior
from dataflow.actors.channel import ALL, Channel, ChannelSpec, Supply
from dataflow.actors.observer import Observer
from dataflow.actors.ports import Inlet, Outlet
from dataflow.actors.values import ATOMS, unshare
from dataflow.actors.wiring import ActorSpec, Environment, Wiring
from dataflow.errors import LOG, NodeError, StreamFailure

_DISCARDED, _UNUSED = attrgetter("discarded"), attrgetter("behavior.unused")
_NESTED_LEFTOVERS = attrgetter("behavior.leftovers")


class Network(Ledger):
    observers: tuple[Observer, ...]

    def __init__(
        self,
        wiring: Wiring,
        environment: Environment,
        queue_for: Callable[[Behavior], Callable[[Actor], None]],
        notify: Callable[[], None],
        make: Callable[[ActorSpec, Environment], Behavior],
        relieve: Callable[[Network], None],
    ) -> None:
        super().__init__(environment, queue_for, notify)
        self.wiring, self.make = wiring, make
        self.relieve = relieve
        """Called when something may be waiting forever."""
        self.unfinished = len(wiring.actors)
        self.failure: StreamFailure | None = None
        self.collecting = False
        """The owner is waiting for rest, and takes all output then. It sends nothing meanwhile."""
        self._failed_rank = sys.maxsize
        self.channels = channels = [
            Channel(spec) if spec.producer is None else self._new_supply(spec)
            for spec in wiring.channels
        ]
        self.inlets: dict[str, Inlet] = {}
        for name, numbers in wiring.inputs.items():
            self.inlets[name] = Inlet(name, notify, list(map(channels.__getitem__, numbers)))
        self.outlets: dict[str, Outlet] = {}
        for name, number in wiring.outputs.items():
            self.outlets[name] = Outlet(name, notify, channels[number])
        self.open_inlets = len(self.inlets)
        self._outlets = list(self.outlets.values())
        self._outgoing = list(map(channels.__getitem__, wiring.outputs.values()))
        self.actors = [
            Actor(self, channels, rank, spec, make(spec, environment))
            for rank, spec in enumerate(wiring.actors)
        ]
        self.starvable = list(map(self.actors.__getitem__, wiring.starvable))

    def attach(self, moved: Collection[Actor] = ()) -> None:
        """The behaviors of those that have `moved` here are open already."""
        try:
            for actor in self.actors:
                self.executing, behavior = actor, actor.behavior
                if behavior.traits.on_demand:
                    for channel in actor.outgoing:
                        if isinstance(channel.consumer, Actor):
                            channel.consumer.poll_after_commit = True
                if actor not in moved:
                    actor.context.run(behavior.attach, actor)
        finally:
            self.executing = None
        if self.deferred:
            self._run_deferred()

    def start(self, *, is_restored: bool) -> None:
        """Wake the actors that need no token to arrive. A restored one may hold some already."""
        for actor in self.actors:
            behavior = actor.behavior
            is_due = actor.poll_after_commit or behavior.starting or behavior.done or behavior.busy
            if is_due or (is_restored and _has_input(actor)):
                actor.wake()

    @property
    def is_at_rest(self) -> bool:
        return not (self.pending or self.working)

    @property
    def is_quiet(self) -> bool:
        """At rest, but for sources whose reads have changed nothing yet, and may take for ever."""
        return not self.pending and all(
            actor.spec.is_source and not actor.is_mid_firing() for actor in self.working
        )

    @property
    def is_over(self) -> bool:
        return not (self.unfinished or self.open_inlets or self.tasks)

    def accept(self, inlet: Inlet, tokens: Sequence[Any]) -> None:
        if self.observers:
            for observer in self.observers:
                observer.on_input(inlet.name, tokens)
        inlet.accepted += len(tokens)
        for channel in inlet.channels:
            channel.put(tokens)

    def deliver(self, outlet: Outlet, count: int = ALL) -> list[Any]:
        channel = outlet.channel
        tokens = channel.tokens[:count]
        if not tokens:
            return tokens
        if self.observers:
            for observer in self.observers:
                observer.on_output(outlet.name, tokens)
        outlet.delivered += (count := len(tokens))
        channel.consume(count)
        if self.blocked and isinstance(inlet := channel.producer, Inlet) and inlet.room <= 0:
            self.review()  # something else holds the sender up, and no turn would find that
        if channel.spec.holds_objects and (self.observers or not channel.is_private):
            return tokens if ATOMS.issuperset(map(type, tokens)) else list(map(unshare, tokens))
        return tokens

    def deliver_all(self) -> dict[str, list[Any]]:
        outputs = {}
        for outlet in self._outlets:
            outputs[outlet.name] = self.deliver(outlet)
        return outputs

    def close_inlet(self, inlet: Inlet) -> None:
        if not inlet.closed:
            for observer in self.observers:
                observer.on_input_end(inlet.name)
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
        if collecting or self.failure is not None:
            for channel in self._outgoing:
                channel.capacity = channel.limit = ALL
                channel.capacity_bytes = None
                if channel.lazy or channel.producer.awaits_room:
                    channel.producer.wake()
        else:
            for channel in self._outgoing:
                channel.restore_capacity()

    def set_holding(self, holders: int) -> None:
        released, self.holding = self.holding and not holders, holders
        for actor in self.actors if released else ():
            if actor.behavior.traits.asynchronous or actor.behavior.is_held:
                actor.wake()

    def pause(self, actors: Collection[Actor]) -> None:
        """These begin no more firings, and any that were paused before go on."""
        earlier, self.paused = self.paused, actors
        for actor in self.actors:
            if actor in actors:
                actor.awaits_room = True
            elif actor in earlier:
                actor.wake()

    def defer(self, event: Any, *, first: bool = False) -> None:
        """Apply a `control.Deferred` when it is due, which may be now. No input comes till then."""
        self.deferred.insert(0 if first else len(self.deferred), event)
        self._run_deferred()
        self.review()

    def after_turn(self) -> None:
        if self.deferred:
            self._run_deferred()
        for observer in self.observers:
            observer.on_settled()

    def _run_deferred(self) -> None:
        while self.deferred and not self.executing and self.deferred[0].is_due(self.actors):
            self.deferred.pop(0).apply()
            self.notify()

    def review(self) -> None:
        """At rest, release whatever would otherwise wait forever, or fail."""
        if self.blocked or self.ending or self.starvable or not (self.open_inlets or self.working):
            if self.pending:
                return
            if self.unfinished:
                self.relieve(self)
        if not self.pending:
            self.notify()

    def retire(self, actor: Actor) -> None:
        self.unfinished -= 1
        if self.blocked or self.ending or self.working or self.stopping:
            self.blocked.pop(actor, None)
            self.ending.pop(actor, None)
            self.working.pop(actor, None)
            for source in self.stopping:
                source.lose_consumer()
        if type(actor.behavior).close is not Behavior.close:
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
        actor.tally.errors += 1
        message = "node %r failed, which ends its stream"
        self.context.copy().run(LOG.error, message, actor.name, exc_info=cause)
        # Of several failures, report one that does not depend on which came first.
        if actor.rank < self._failed_rank and not (self.failure and when == "close"):
            self._failed_rank = actor.rank
            self.failure = _node_error(actor, cause, when, node or actor.name)
        actor.finish(broken=True)
        self.stop_sources((other for other in self.actors if other.spec.is_source), broken=True)
        self.set_collecting(self.collecting)
        for other in self.actors:
            if other.behavior.is_held:
                other.wake()
        for inlet in self.inlets.values():
            self.close_inlet(inlet)
        self.notify()

    def stop_sources(self, sources: Iterable[Actor], *, broken: bool) -> None:
        """They end once no accepted token needs them."""
        for source in sources:
            self.stopping[source] = broken
            source.lose_consumer()

    def halt(self, failure: StreamFailure | None = None) -> None:
        """End every actor where it stands."""
        self.failure = self.failure or failure
        self.deferred.clear()
        unfinished = [actor for actor in self.actors if not actor.finished]
        for actor in unfinished:
            actor.stop()
        for actor in unfinished:
            self.retire(actor)
        for inlet in self.inlets.values():
            self.close_inlet(inlet)
        for outlet in self.outlets.values():
            outlet.channel.close(broken=True)
        self.notify()

    def leftovers(self) -> dict[str, int]:
        counts: dict[str, int] = {}
        has_any = any(map(_DISCARDED, self.channels)) or any(map(_UNUSED, self.actors))
        has_any = has_any or any(map(_NESTED_LEFTOVERS, self.actors))
        for actor in self.actors if has_any else ():
            counts |= actor.behavior.leftovers
            unused = actor.behavior.unused if actor.flushed and actor.finished else 0
            for channel in actor.inputs:
                if (channel.discarded or unused) and self._leaves_over(actor, channel):
                    counts[channel.spec.name] = channel.discarded + unused
        return counts

    def _leaves_over(self, actor: Actor, channel: Channel) -> bool:
        # Broken with no failure: it led to no sink when the owner left.
        is_dismissed = self.failure is None and any(c.broken for c in actor.outgoing)
        is_meant = actor.behavior.traits.discards or channel.spec.may_discard or is_dismissed
        return channel.spec.from_input and not is_meant

    def _new_supply(self, spec: ChannelSpec) -> Supply:
        supply = Supply(spec)
        supply.fill(self.environment.token(spec.producer))
        return supply


def _has_input(actor: Actor) -> bool:
    return any(channel.tokens and channel.spec.producer is None for channel in actor.inputs)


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
