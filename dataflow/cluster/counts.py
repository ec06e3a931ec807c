"""A stream's statistics as they travel. Every report has them, and few are ever read."""

from __future__ import annotations

import operator
import pickle
from typing import NamedTuple

import attrs

from dataflow.actors import statistics
from dataflow.actors.network import Network

_fields = operator.attrgetter(*attrs.fields_dict(statistics.NodeStatistics))


class Counts(NamedTuple):
    nodes: dict[str, statistics.NodeStatistics]
    unread: dict[str, int]
    leftovers: dict[str, int]

    @staticmethod
    def pack(network: Network) -> bytes:
        nodes = {actor.name: _fields(statistics.of_actor(actor)) for actor in network.actors}
        unread = {name: len(outlet.channel.tokens) for name, outlet in network.outlets.items()}
        leftovers = network.leftovers() if network.unfinished < len(network.actors) else {}
        return pickle.dumps((nodes, unread, leftovers))

    @classmethod
    def unpack(cls, data: bytes) -> Counts:
        nodes, unread, leftovers = pickle.loads(data)
        counts = {name: statistics.NodeStatistics(*fields) for name, fields in nodes.items()}
        return cls(counts, unread, leftovers)

    def carry_over(self, network: Network) -> None:
        """Have a stream that has resumed count on from here."""
        for actor in network.actors:
            counts, behavior = self.nodes[actor.name], actor.behavior
            actor.seconds, behavior.dropped = counts.seconds, counts.dropped
            behavior.errors, behavior.abandoned_threads = counts.errors, counts.abandoned_threads
