"""What a stream's actors have done so far."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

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


Counts: TypeAlias = tuple[int, float, int, int, int, int]
"""The fields of `NodeStatistics`, for sums that are taken often."""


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
        {actor.name: NodeStatistics(*counts_of(actor)) for actor in network.actors},
        {name: len(outlet.channel.tokens) for name, outlet in network.outlets.items()},
    )


def counts_of(actor: Actor) -> Counts:
    tally, queued = actor.tally, 0
    dropped = tally.dropped
    for channel in actor.inputs:
        if channel.spec.producer is None:
            queued, dropped = queued + len(channel.tokens), dropped + channel.dropped
    queued = 0 if actor.finished else queued
    return actor.firings, actor.seconds, queued, dropped, tally.errors, tally.abandoned_threads
