"""What a stream's actors have done so far."""

from __future__ import annotations

import operator
from collections.abc import Mapping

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

    def __add__(self, other: NodeStatistics) -> NodeStatistics:
        return NodeStatistics(*map(operator.add, _counts(self), _counts(other)))


_counts = operator.attrgetter(*attrs.fields_dict(NodeStatistics))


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
        {actor.name: of_actor(actor) for actor in network.actors},
        {name: len(outlet.channel.tokens) for name, outlet in network.outlets.items()},
    )


def of_actor(actor: Actor) -> NodeStatistics:
    behavior, counted = actor.behavior, [c for c in actor.inputs if c.spec.producer is None]
    return NodeStatistics(
        firings=actor.firings,
        seconds=actor.seconds + behavior.seconds,
        queued=0 if actor.finished else sum(len(channel.tokens) for channel in counted),
        dropped=behavior.dropped + sum(channel.dropped for channel in counted),
        errors=behavior.errors,
        abandoned_threads=behavior.abandoned_threads,
    )
