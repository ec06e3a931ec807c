"""Control events, at the level of actors and channels. Each is applied between firings."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from time import perf_counter
from typing import Any

import attrs

from dataflow.actors.actor import QUEUED, Actor, consumers_of
from dataflow.actors.behavior import MOST_PER_CLAIM, Claim, Expanding, Filtering
from dataflow.actors.channel import Channel, Supply
from dataflow.actors.network import Network
from dataflow.reach import reachable


@attrs.define
class Deferred:
    """A control event, which comes after the work that was under way when it was called."""

    apply: Callable[[], None]
    claims: Sequence[Claim] = ()
    """The long calls that had begun."""
    until_firings: int = 0
    """It also waits for the tokens already sent, though not past this count of firings in all."""

    def is_due(self, actors: Sequence[Actor]) -> bool:
        if any(a.detached is not None and a.detached in self.claims for a in actors):
            return False
        if any(a.behavior.computing and not a.finished for a in actors):
            return False
        is_busy = any(a.input_driven and a.needs_only_time() for a in actors)
        return not is_busy or _firings(actors) >= self.until_firings


def after_sent_tokens(network: Network, apply: Callable[[], None]) -> Deferred:
    """The work is bounded, and nothing is awaited: what is held up stays queued."""
    actors = network.actors
    budget = 0 if network.executing else 4 * MOST_PER_CLAIM * len(actors)
    claims = [actor.detached for actor in actors if actor.detached is not None]
    return Deferred(apply, claims, _firings(actors) + budget)


def settle(
    network: Network, event: Deferred, seconds: float, is_long: Callable[[Actor], bool]
) -> None:
    """Take here and now the turns that an event waits for, as far as they are short."""
    deadline, firings = perf_counter() + seconds, _firings(network.actors)
    while True:
        if firings >= event.until_firings:  # only what is half done goes on
            event.until_firings = 0
        actors = with_nested(
            a for a in network.actors if event.until_firings or a.behavior.computing
        )
        if not (due := [actor for actor in actors if actor.turn is QUEUED and not is_long(actor)]):
            return
        for actor in due:
            if perf_counter() > deadline:
                return
            before = actor.firings
            actor.fire(deadline)
            firings += max(1, actor.firings - before) if actor.network is network else 0
            if 0 < event.until_firings <= firings:
                break


def with_nested(actors: Iterable[Actor]) -> list[Actor]:
    """And the actors that are doing the work of those that are `computing`."""
    found = list(actors)
    for actor in found:
        found += actor.behavior.computing_actors()
    return found


def _firings(actors: Sequence[Actor]) -> int:
    return sum(actor.firings for actor in actors)


def is_drained(network: Network) -> bool:
    """Whether every token that is still queued waits for input, and not for time or room."""
    return not (network.working or any(a.turn is QUEUED or _is_held_up(a) for a in network.actors))


def _is_held_up(actor: Actor) -> bool:
    network, behavior = actor.network, actor.behavior
    if network.holding and behavior.traits.asynchronous and actor.inputs:  # for a snapshot
        return actor in network.blocked or all(channel.tokens for channel in actor.inputs)
    is_paused = bool(network.holding) and behavior.is_held
    return is_paused or (actor.input_driven and actor in network.blocked)


def supply(network: Network, variables: Mapping[Any, Any]) -> None:
    for actor in network.actors:
        actor.recall()
    network.environment.variables.update(variables)
    for channel in network.channels:
        if isinstance(channel, Supply) and channel.spec.producer in variables:
            channel.fill(variables[channel.spec.producer])
    for observer in network.observers:
        observer.on_supplied()


def reset(actors: Sequence[Actor], paths: Collection[str], *, unpaired: bool) -> None:
    """With `unpaired`, the tokens that wait to be joined are dropped too, except a source's."""
    live = [actor for actor in actors if not actor.finished]
    for actor in live:
        actor.recall()
        for reader in consumers_of(c for c in actor.outgoing if c.spec.reserve):
            reader.recall()  # its claim holds a Memorize's state, which is about to change
    renewed = set(live) - _fed_by_sources_alone(actors) if unpaired else set()
    for channel in (channel for actor in live if unpaired for channel in actor.inputs):
        if channel.spec.counted and (channel.spec.from_input or channel.producer in renewed):
            channel.drop(len(channel.tokens))
    for actor in live:
        if actor in renewed or not _holds_a_loops_tokens(actor):
            actor.in_context(actor.behavior.reset, paths, actor.fresh_behavior)
        if actor in renewed:
            actor.behavior.refill()
        actor.wake()


def _holds_a_loops_tokens(actor: Actor) -> bool:
    """A Stack or a Frame on a cycle holds tokens that the cycle needs back, or it would run dry."""
    behavior = actor.behavior
    regroups = isinstance(behavior, Expanding | Filtering) or max(behavior.needs, default=0) > 1
    return regroups and actor in downstream(actor.outgoing)


def downstream(channels: Iterable[Channel], *, ended: bool = False) -> set[Actor]:
    """The actors that these channels lead to: the unfinished ones, or with `ended`, all."""

    def consumers(channels: Iterable[Channel]) -> list[Actor]:
        return [actor for actor in consumers_of(channels) if ended or not actor.finished]

    return set(reachable(consumers(channels), lambda actor: consumers(actor.outgoing)))


def _fed_by_sources_alone(actors: Sequence[Actor]) -> set[Actor]:
    sources = (actor for actor in actors if not any(c.spec.counted for c in actor.inputs))
    return set(
        reachable(sources, lambda a: (c for c in consumers_of(a.outgoing) if not c.spec.driven))
    )


def interrupt(actors: Sequence[Actor], paths: Collection[str]) -> None:
    """What they have given to an actor that is not among them stays on its way.

    The paths may begin or end within a region's front. Its input or its output is then spared.
    """
    members = {actor for actor in actors if actor.spec.nodes[0] in paths}
    for actor in actors:
        actor.recall()
        inputs = actor.inputs if actor in members else ()
        entering = [c for c in inputs if c.spec.counted and c.producer not in members]
        # Inputs that are joined must stay in step, so they lose whole firings.
        joined = len({c.spec.value for c in entering}) > 1 and not actor.behavior.traits.merging
        most = min(len(c.tokens) for c in entering) if joined else math.inf
        for channel in entering:
            channel.drop(int(min(most, len(channel.tokens))))
        for channel in actor.outgoing if actor.name in paths else ():
            if members.issuperset(consumers_of([channel])):
                channel.drop(len(channel.tokens))
    for actor in actors:
        if not actor.finished:
            actor.in_context(actor.behavior.interrupt, paths, actor.fresh_behavior)
            actor.behavior.refill()
            actor.wake()
