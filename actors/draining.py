"""What a network still owes its sinks when its owner leaves, and the feeds that it still needs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from dataflow.actors.actor import Actor
from dataflow.actors.channel import Channel
from dataflow.actors.control import downstream
from dataflow.actors.network import Network
from dataflow.actors.ports import Inlet
from dataflow.reach import reachable


class DrainStatus(NamedTuple):
    progress: int
    """It changes as tokens move towards the sinks. A source that merely ticks is no progress."""
    undelivered: int
    sinks: list[str]
    is_busy: bool
    """Work is due or under way that needs only the processor, and so cannot be stuck."""


class Drain:
    """The unfinished sinks of a network, and the actors that lead to them."""

    def __init__(self, network: Network, sinks: list[Actor]) -> None:
        self._network, self.sinks = network, sinks
        self._actors, self._sources = _upstream(sinks), find_sources(network)
        self._flushes = True

    @classmethod
    def of(cls, network: Network) -> Drain | None:
        if not network.wiring.has_sinks:
            return None
        sinks = [actor for actor in network.actors if actor.spec.is_sink and not actor.finished]
        return cls(network, sinks) if sinks else None

    def begin(self, *, flush: bool) -> None:
        """Stop the sources and all that leads to no sink. With `flush`, end the inputs too."""
        network, self._flushes = self._network, flush
        for outlet in network.outlets.values():
            outlet.channel.abandon()
        for actor in network.actors:
            if not (actor.finished or actor in self._actors):
                actor.finish(broken=True)
        network.stop_sources(
            (actor for actor in network.actors if actor in self._sources), broken=False
        )
        for inlet in network.inlets.values() if flush else ():
            network.close_inlet(inlet)

    def status(self) -> DrainStatus | None:
        """None once the sinks have had all that can reach them."""
        network, sinks = self._network, [sink.name for sink in self.sinks if not sink.finished]
        is_moving = network.pending or network.working.keys() - self._sources
        if not (sinks and (self._flushes or is_moving)):
            return None
        live = [a for a in self._actors if not (a.finished or a in self._sources)]
        queued = (c for actor in live for c in actor.inputs if _is_queue(c) and not c.lazy)
        held = sum(max(0, len(c.tokens) - c.spec.reserve) for c in queued)
        is_busy = any(a.needs_only_time() and (a.input_driven or a.spec.is_sink) for a in live)
        undelivered = held + sum(actor.behavior.in_flight for actor in live)
        return DrainStatus(self._progress(), undelivered, sinks, is_busy)

    def _progress(self) -> int:
        moves = sum(sink.firings + sink.flushed for sink in self.sinks)
        for actor in self._actors:
            if actor.input_driven:
                moves += actor.behavior.queue_progress()
            for channel in filter(_is_queue, actor.inputs):
                if channel.spec.from_input or actor.spec.is_sink:
                    moves += channel.produced + channel.consumed
        return moves


def find_unneeded(network: Network) -> dict[Inlet, int | None]:
    """The open inputs that lead to no output or sink any more.

    Each has its count of leftovers so far, or None if the way was cut on purpose, as by `take`.
    """
    reading = [o.channel for o in network.outlets.values() if not o.channel.abandoned]
    ends = [channel.producer for channel in reading] + [a for a in network.actors if a.spec.is_sink]
    needed = _upstream(end for end in ends if isinstance(end, Actor))
    unneeded: dict[Inlet, int | None] = {}
    for inlet in network.inlets.values():
        if not (inlet.closed or inlet in ends or any(c.consumer in needed for c in inlet.channels)):
            cuts = [c for c in _cuts_below(inlet) if not c.spec.may_discard]
            unneeded[inlet] = max((channel.discarded for channel in cuts), default=None)
    return unneeded


def _cuts_below(inlet: Inlet) -> Iterable[Channel]:
    """The channels at which its tokens meet an actor that has ended with no wish to lose them."""

    def onward(channel: Channel) -> list[Channel]:
        actor = channel.consumer
        return actor.outgoing if isinstance(actor, Actor) and not actor.finished else []

    for channel in reachable(inlet.channels, onward):
        actor = channel.consumer
        is_cut = isinstance(actor, Actor) and actor.finished and not actor.behavior.traits.discards
        if is_cut and channel.spec.from_input:
            yield channel


def find_sources(network: Network) -> set[Actor]:
    """The actors that make tokens out of nothing: those with no input, and loops with none."""
    roots = [a for a in network.actors if not any(c.spec.counted for c in a.inputs)]
    starts = [c for inlet in network.inlets.values() for c in inlet.channels]
    fed = downstream(starts + [channel for root in roots for channel in root.outgoing], ended=True)
    return {*roots, *(a for a in network.actors if a.outgoing and a not in fed)}


def _is_queue(channel: Channel) -> bool:
    return channel.spec.producer is None and not channel.spec.may_discard


def _upstream(actors: Iterable[Actor]) -> set[Actor]:
    def producers(actor: Actor) -> list[Actor]:
        read = (c.producer for c in actor.inputs if c.spec.producer is None and not c.abandoned)
        return [each for each in read if isinstance(each, Actor) and not each.finished]

    return set(reachable((actor for actor in actors if not actor.finished), producers))
