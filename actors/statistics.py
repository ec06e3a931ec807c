"""What a stream's actors have done so far."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import attrs

from dataflow.actors.actor import Actor
from dataflow.actors.network import Network


@attrs.frozen
class NodeStatistics:
    """The counts of one node, or of the native region that goes by its name."""

    firings: int = 0
    """One for each token's worth of work, however it was batched."""
    seconds: float = 0.0
    """The time that its firings took."""
    queued: int = 0
    """The tokens that wait on its inputs now."""
    dropped: int = 0
    """Tokens given up on purpose: by `drop_oldest`, a restart, a reset or an interrupt."""
    errors: int = 0
    """Every error, also those that a retry, a fallback or a restart dealt with."""
    abandoned_threads: int = 0
    """Blocking calls that were left to run on."""
    limit_waits: int = 0
    """Attempts that had to wait for the node's `limit`."""
    limit_seconds: float = 0.0
    """The time that they waited, which is part of `seconds`."""
    batch_sizes: Mapping[int, int] = attrs.field(factory=dict, converter=dict, hash=False)
    """With `batch=`, how many tokens went into calls of each size."""
    keys: int = 0
    """The keys that a `keyed` node holds now."""


Counts: TypeAlias = tuple[Any, ...]
"""The fields of `NodeStatistics`, for sums that are taken often. Few nodes need the last four."""


@attrs.frozen
class StreamStatistics:
    nodes: Mapping[str, NodeStatistics]
    """By node path, or by a region's name."""
    unread: Mapping[str, int]
    """The tokens that wait on each output."""


@attrs.frozen
class SupervisorStatistics:
    nodes: Mapping[str, NodeStatistics]
    """Totals over all streams, open and closed."""
    open_streams: int
    """How many are open now."""
    opened: int
    """How many have been opened."""
    failed: int
    """How many have ended in an error."""
    refused: int
    """How many were refused with `OverloadError`."""


def of_network(network: Network) -> StreamStatistics:
    return StreamStatistics(
        {actor.name: NodeStatistics(*counts_of(actor)) for actor in counted_actors(network)},
        {name: len(outlet.channel.tokens) for name, outlet in network.outlets.items()},
    )


def counted_actors(network: Network) -> list[Actor]:
    """Its own, and one for each node that runs for every key."""
    actors = list(network.actors)
    for actor in actors:
        actors += actor.behavior.nested_actors
    return actors


def counts_of(actor: Actor) -> Counts:
    tally, queued = actor.tally, 0
    dropped = tally.dropped
    for channel in actor.inputs:
        if channel.spec.producer is None:
            queued, dropped = queued + len(channel.tokens), dropped + channel.dropped
    queued = 0 if actor.finished else queued
    counts = actor.firings, actor.seconds, queued, dropped, tally.errors, tally.abandoned_threads
    if tally.limit_waits or tally.batch_sizes or actor.behavior.keys:
        sizes = _BatchSizes(tally.batch_sizes or ())  # copied at once: a task may be counting
        return (
            *counts,
            tally.limit_waits,
            tally.limit_seconds,
            sizes,
            0 if actor.finished else actor.behavior.keys,
        )
    return counts


def add_counts(totals: dict[str, Counts], more: Iterable[tuple[str, Counts]]) -> None:
    for name, counts in more:
        earlier = totals.get(name, ())
        totals[name] = total = tuple(map(operator.add, earlier, counts))
        if len(earlier) != len(counts):
            totals[name] += max(earlier, counts, key=len)[len(total) :]


class _BatchSizes(dict[int, int]):
    """A `Counter` would go through every size so far, for each stream that closes."""

    def __add__(self, other: Mapping[int, int]) -> _BatchSizes:
        total = _BatchSizes(self)
        for size, tokens in other.items():
            total[size] = total.get(size, 0) + tokens
        return total
