"""A stream's network, under any scheduler: every decision, and none of the waiting."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from dataflow.actors import control, deadlock, statistics
from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Behavior
from dataflow.actors.draining import Drain
from dataflow.actors.hosts import Host
from dataflow.actors.network import Network
from dataflow.actors.observer import Observer
from dataflow.actors.statistics import Counts
from dataflow.actors.wiring import ActorSpec, Environment
from dataflow.compiler.front import wiring_with_fronts
from dataflow.compiler.pipeline import unfused
from dataflow.compiler.plan import Plan
from dataflow.errors import StreamFailure
from dataflow.gc_pause import gc_paused
from dataflow.streams import node_scopes, snapshot, usage_errors
from dataflow.streams.barrier import Barrier
from dataflow.streams.endpoint import Endpoint, Offer, Options, Outputs, derive

_MANY_ACTORS = 100
"""So many new objects would set off the collector again and again, and none is garbage."""


class Scheduler(Protocol):
    host: Host

    def queue_for(self, behavior: Behavior) -> Callable[[Actor], None]:
        """The function that gives an actor with this behavior a place in the queue."""


class StreamCore(Endpoint):
    barrier: Barrier | None = None

    def __init__(
        self,
        plan: Plan,
        scheduler: Scheduler,
        notify: Callable[[], None],
        options: Options,
        now: Callable[[], float],
    ) -> None:
        Endpoint.__init__(self, plan := unfused(plan) if options.unfused else plan, options)
        self.now = now
        environment = Environment(
            plan.statics.constants,
            derive(plan, self.parameters),
            options.context,
            scheduler.host,
            self._interrupt_from_graph,
            self.warn,
            storage=snapshot.KeyStorage,
            spans=self.spans,
            seed=options.seed or 0,
        )
        wiring = plan.static_wiring if scheduler.host.is_static else plan.wiring
        if options.fronts:
            wiring = plan.derive(wiring_with_fronts)
        parts = wiring, environment, scheduler.queue_for, notify, self._behavior, deadlock.relieve
        if len(wiring.actors) < _MANY_ACTORS:
            self.network = Network(*parts)
        else:
            with gc_paused():
                self.network = Network(*parts)
        self.drain: Drain | None = None
        """Set once the owner has left cleanly, if there are sinks."""
        self._closing: list[Observer] = []
        if options.checkpointed:
            self.barrier = Barrier(plan, self.network, lambda: self.parameters, self.restored)

    def start(self, *, strict: bool = True) -> None:
        """Open the nodes. If this raises, the stream must still be closed."""
        for watcher in self.options.watchers:
            self.network.observers += (watcher(self),)
        self.network.attach()
        is_restored = self.restored is not None
        if self.restored is not None:
            snapshot.restore(self.plan, self.network, self.restored, strict=strict)
            self.restored = None
        self.network.start(is_restored=is_restored)

    @property
    def accepted(self) -> dict[str, int]:
        return {name: inlet.accepted for name, inlet in self.network.inlets.items()}

    @property
    def leftovers(self) -> dict[str, int]:
        return self.network.leftovers()

    @property
    def failure(self) -> StreamFailure | None:
        return self.network.failure

    @property
    def is_over(self) -> bool:
        return self.network.is_over

    def statistics(self) -> statistics.StreamStatistics:
        return statistics.of_network(self.network)

    def counts(self) -> Iterable[tuple[str, Counts]]:
        actors = statistics.counted_actors(self.network)
        return [(actor.name, statistics.counts_of(actor)) for actor in actors]

    def send_nowait(self, offer: Offer) -> bool:
        """Inputs that are full count as waiting, until `withdraw`."""
        network = self.network
        if network.failure is not None or network.deferred:
            return False
        inlets = network.inlets
        for name in offer:
            if (inlet := inlets[name]).closed:
                raise usage_errors.input_ended(name)
            for channel in inlet.channels:
                if len(channel.tokens) >= channel.limit:
                    return self._refuse(offer)
        for name in offer:
            network.accept(inlets[name], (offer[name],))
        return True

    def _refuse(self, offer: Offer) -> bool:
        network = self.network
        for inlet in map(network.inlets.__getitem__, offer):
            if inlet.closed:
                raise usage_errors.input_ended(inlet.name)
            network.set_waiting(inlet, inlet.awaits_room or inlet.room <= 0)
        network.review()
        return False

    def should_retry(self, offer: Offer) -> bool:
        """Whether a refused offer fits now, or the inputs noted as waiting are out of date."""
        fits = True
        for name in offer:
            inlet = self.network.inlets[name]
            is_full = inlet.room <= 0
            if inlet.closed or inlet.awaits_room != is_full:
                return not self.network.deferred
            fits = fits and not is_full
        return fits and not self.network.deferred

    def withdraw(self, offer: Offer) -> None:
        for name in offer:
            self.network.set_waiting(self.network.inlets[name], False)
        self.network.notify()  # another sender may be waiting on the same input

    def end(self, names: Sequence[str] = ()) -> None:
        network = self.network
        for name in list(map(self.check_input, names)) or network.inlets:
            self._in_order(functools.partial(network.close_inlet, network.inlets[name]))

    def receive_all(self) -> Outputs:
        return self.network.deliver_all()

    def collect(self) -> Outputs:
        if self.warnings or not self.network.open_inlets:  # a failure closes the inputs too
            self.conclude()
        return self.network.deliver_all()

    def begin_drain(self, *, flush: bool | None = None) -> None:
        """As the owner leaves cleanly: send what was accepted on to the sinks, if there are any."""
        if (drain := Drain.of(self.network)) is None:
            return
        self.drain, flushes = drain, self._flushes_on_leaving() if flush is None else flush

        def begin() -> None:
            self._announce("leave", None, ())
            drain.begin(flush=flushes)

        self._in_order(begin)

    def close(self) -> None:
        self.closed = True
        observers, self.network.observers = self.network.observers, ()
        for observer in observers:
            observer.on_halt()
        self.network.halt()
        self._closing += observers

    def release(self) -> None:
        """The last step, once the nodes have closed."""
        self._end_span()
        while self._closing:
            self._closing.pop().on_close()

    def leave(self, *, cleanly: bool) -> None:
        try:
            super().leave(cleanly=cleanly)
        finally:
            for channel in self.network.channels:
                channel.tokens.clear()  # the network is cyclic, so it waits long for the collector

    def prepare_change(self, checked: Mapping[str, Any]) -> Callable[[], None]:
        known, variables = self.parameters, derive(self.plan, {**self.parameters, **checked})

        def apply() -> None:
            self._announce("set", checked, ())
            is_current = self.parameters is known  # others may have been set meanwhile
            self.parameters = {**self.parameters, **checked}
            control.supply(
                self.network, variables if is_current else derive(self.plan, self.parameters)
            )

        return lambda: self._after_sent_tokens(apply)

    def reset(self, node: str | None, *, drained: bool | None = None) -> None:
        self.check_open("reset")
        paths = node_scopes.controlled_paths(self.plan, node)

        def apply() -> None:
            actors = [a for a in self.network.actors if not paths.isdisjoint(a.spec.nodes)]
            unpaired = (
                node is None and control.is_drained(self.network) if drained is None else drained
            )
            self._announce("reset", [node, unpaired], actors)
            self._warned_of_nan = False
            control.reset(actors, paths, unpaired=unpaired)

        self._after_sent_tokens(apply)

    def interrupt(self, node: str) -> None:
        self.check_open("interrupt")
        self._interrupt(node)

    def check_snapshot(self) -> None:
        self.check_open("take a snapshot")
        if self.network.failure is not None:
            self.raise_failure()
        snapshot.check_declared(self.network)

    def snapshot(self) -> bytes:
        self.check_snapshot()
        taken = snapshot.take(self.plan, self.network, self.parameters)
        self._snapshot_at = self.accepted
        return taken

    def _behavior(self, spec: ActorSpec, environment: Environment) -> Behavior:
        return spec.make(environment)

    def _interrupt_from_graph(self, node: str) -> None:
        self._interrupt(node_scopes.target_of(self.plan, node))

    def _interrupt(self, node: str) -> None:
        paths = node_scopes.interrupted_paths(self.plan, node)

        def apply() -> None:
            actors = [a for a in self.network.actors if not paths.isdisjoint(a.spec.nodes)]
            self._announce("interrupt", node, actors)
            control.interrupt(actors, paths)

        self.network.defer(control.Deferred(apply), first=True)

    def _after_sent_tokens(self, apply: Callable[[], None]) -> None:
        network = self.network
        event = control.after_sent_tokens(network, apply)
        if not (network.executing or network.deferred):
            self._hasten(event)
        network.defer(event)

    def _hasten(self, event: control.Deferred) -> None:
        """Do here and now all the work that the event waits for, however long."""
        event.claims = ()
        for actor in control.with_nested(self.network.actors):
            actor.recall()
        control.settle(self.network, event, math.inf, lambda actor: False)

    def _in_order(self, action: Callable[[], None]) -> None:
        if self.network.deferred:
            self.network.defer(control.Deferred(action))
        else:
            action()

    def _announce(self, kind: str, argument: Any, actors: Sequence[Actor]) -> None:
        if self.barrier is not None:
            self.barrier.note_change(actors)
        for observer in self.network.observers:
            observer.on_control(kind, argument, actors)

    def _note_failure(self) -> None:
        for observer in self.network.observers:
            observer.on_failure()
