"""Control events, at the level of actors and channels. Each is applied between firings."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from time import perf_counter
from typing import Any

from dataflow.actors.actor import MOST_PER_CLAIM, Actor
from dataflow.actors.behavior import Expanding, Filtering
from dataflow.actors.channel import Channel, Supply
from dataflow.actors.network import Network


def settle(network: Network, seconds: float) -> None:
    """Take the turns that are due, so that an event comes after the tokens sent before it.

    The work is bounded, and nothing is awaited: what is held up stays queued.
    """
    due = deque(actor for actor in network.actors if actor.queued)
    network.pending += len(due)  # their places in the scheduler's queue still count
    enqueue, network.enqueue = network.enqueue, due.append
    budget, deadline = 4 * MOST_PER_CLAIM * len(network.actors), perf_counter() + seconds
    try:
        while due and budget > 0 and perf_counter() < deadline:
            actor = due.popleft()
            before = actor.firings
            actor.fire(deadline)
            budget -= max(1, actor.firings - before)
    finally:
        network.enqueue = enqueue
        for actor in due:
            enqueue(actor)


def is_drained(network: Network) -> bool:
    """Whether every token that is still queued waits for input, and not for time or room."""
    return not (network.working or any(a.queued or _is_held_up(a) for a in network.actors))


def _is_held_up(actor: Actor) -> bool:
    return actor.plain and actor in actor.network.blocked


def supply(network: Network, variables: Mapping[Any, Any]) -> None:
    network.environment.variables.update(variables)
    for channel in network.channels:
        if isinstance(channel, Supply) and channel.spec.producer in variables:
            channel.fill(variables[channel.spec.producer])


def reset(actors: Sequence[Actor], paths: Collection[str], *, unpaired: bool) -> None:
    """With `unpaired`, the tokens that wait to be joined are dropped too, except a source's."""
    live = [actor for actor in actors if not actor.finished]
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
    reached, frontier = set(), list(channels)
    while frontier:
        consumer = frontier.pop().consumer
        if (
            isinstance(consumer, Actor)
            and consumer not in reached
            and (ended or not consumer.finished)
        ):
            reached.add(consumer)
            frontier += consumer.outgoing
    return reached


def _fed_by_sources_alone(actors: Sequence[Actor]) -> set[Actor]:
    frontier = [actor for actor in actors if not any(c.spec.counted for c in actor.inputs)]
    reached = set(frontier)
    while frontier:
        for consumer in (channel.consumer for channel in frontier.pop().outgoing):
            if isinstance(consumer, Actor) and not (consumer.spec.driven or consumer in reached):
                reached.add(consumer)
                frontier.append(consumer)
    return reached


def interrupt(actors: Sequence[Actor], paths: Collection[str]) -> None:
    """`actors` holds every consumer of its members."""
    members = set(actors)
    for actor in actors:
        entering = [c for c in actor.inputs if c.spec.counted and c.producer not in members]
        # Inputs that are joined must stay in step, so they lose whole firings.
        joined = len({c.spec.value for c in entering}) > 1 and not actor.behavior.merging
        most = min(len(c.tokens) for c in entering) if joined else math.inf
        for channel in entering:
            channel.drop(int(min(most, len(channel.tokens))))
        for channel in actor.outgoing:
            channel.drop(len(channel.tokens))
    for actor in actors:
        if not actor.finished:
            actor.in_context(actor.behavior.interrupt, paths, actor.fresh_behavior)
            actor.behavior.refill()
            actor.wake()
