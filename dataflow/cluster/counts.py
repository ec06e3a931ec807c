"""A stream's statistics as they travel. Every report has them, and few are ever read."""

from __future__ import annotations

import pickle
from typing import NamedTuple

from dataflow.actors.network import Network
from dataflow.actors.statistics import Counts, NodeStatistics, counted_actors, counts_of


class StreamCounts(NamedTuple):
    nodes: dict[str, Counts]
    unread: dict[str, int]
    leftovers: dict[str, int]

    @staticmethod
    def pack(network: Network) -> bytes:
        nodes = {actor.name: counts_of(actor) for actor in counted_actors(network)}
        unread = {name: len(outlet.channel.tokens) for name, outlet in network.outlets.items()}
        leftovers = network.leftovers() if network.unfinished < len(network.actors) else {}
        return pickle.dumps((nodes, unread, leftovers))

    @classmethod
    def unpack(cls, data: bytes) -> StreamCounts:
        return cls(*pickle.loads(data))

    def carry_over(self, network: Network) -> None:
        """Have a stream that has resumed count on from here."""
        for actor in counted_actors(network):
            counts = NodeStatistics(*self.nodes[actor.name])
            actor.seconds, actor.tally.dropped = counts.seconds, counts.dropped
            actor.tally.errors = counts.errors
            actor.tally.abandoned_threads = counts.abandoned_threads
            actor.tally.limit_waits = counts.limit_waits
            actor.tally.limit_seconds = counts.limit_seconds
            actor.tally.batch_sizes = dict(counts.batch_sizes)
