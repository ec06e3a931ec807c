"""Stable topological order, without recursion."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from dataflow.errors import GraphError
from dataflow.graph.node import Node, Value
from dataflow.reach import reachable

Item = TypeVar("Item", bound=Hashable)


def topological(items: Sequence[Item], sources: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """At each place, the earliest item whose sources are all placed.

    Sources that are not among `items` are ignored. Items on or after a cycle are left out.
    """
    places = {item: place for place, item in enumerate(items)}
    if all(places.get(source, -1) < places[item] for item in items for source in sources(item)):
        return list(items)
    waiting = [0] * len(items)
    followers: list[list[int]] = [[] for _ in items]
    for place, item in enumerate(items):
        for source in sources(item):
            if source in places:
                waiting[place] += 1
                followers[places[source]].append(place)
    ready = [place for place, count in enumerate(waiting) if not count]
    ordered = []
    while ready:
        place = heapq.heappop(ready)
        ordered.append(items[place])
        for follower in followers[place]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    return ordered


def dependencies(node: Node) -> list[Node]:
    """The nodes that must fire before this one. The edge from a `previous` is no dependency."""
    return [value.node for value in node.inputs if not value.is_delayed]


def sort_nodes(nodes: Sequence[Node]) -> list[Node]:
    """Each node after its dependencies, and otherwise in the order given."""
    ordered = topological(nodes, dependencies)
    if len(ordered) < len(nodes):
        placed = set(ordered)
        raise _illegal_cycle({node: None for node in nodes if node not in placed})
    return ordered


def needed_nodes(nodes: Iterable[Node], results: Iterable[Value]) -> set[Node]:
    """The nodes that run a user's code or make one of `results`, and all that these depend on."""
    starts = [value.node for value in results]
    starts += (node for node in nodes if node.operator.runs_user_code)
    return set(upstream(starts))


def upstream(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, and all that they read from, across back edges too."""
    return reachable(nodes, lambda node: [value.node for value in node.inputs])


def _illegal_cycle(stuck: dict[Node, None]) -> GraphError:
    trail: dict[Node, int] = {}
    node = next(iter(stuck))
    while node not in trail:
        trail[node] = len(trail)
        node = next(source for source in dependencies(node) if source in stuck)
    cycle = list(trail)[trail[node] :]
    route = " -> ".join(repr(member.path) for member in [node, *reversed(cycle)])
    return GraphError(
        f"{node} is on a cycle with no Memorize, so it could never fire: {route}; "
        "close the cycle with flow.memorize, and read its .previous"
    )
