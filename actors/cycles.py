"""The strongly connected components of a directed graph, by Kosaraju's two passes."""

from __future__ import annotations

from collections.abc import Sequence


def components(successors: Sequence[Sequence[int]]) -> list[list[int]]:
    """Sorted components of the vertices 0..n-1, each before all those that it leads to."""
    predecessors: list[list[int]] = [[] for _ in successors]
    for vertex, targets in enumerate(successors):
        for target in targets:
            predecessors[target].append(vertex)
    placed = [False] * len(successors)
    found = []
    for root in reversed(_finishing_order(successors)):
        if not placed[root]:
            placed[root] = True
            members = [root]
            for member in members:
                for source in predecessors[member]:
                    if not placed[source]:
                        placed[source] = True
                        members.append(source)
            found.append(sorted(members))
    return found


def _finishing_order(successors: Sequence[Sequence[int]]) -> list[int]:
    seen = [False] * len(successors)
    order = []
    for root in reversed(range(len(successors))):
        stack = [] if seen[root] else [(root, iter(successors[root]))]
        seen[root] = True
        while stack:
            vertex, targets = stack[-1]
            target = next((target for target in targets if not seen[target]), None)
            if target is None:
                order.append(vertex)
                stack.pop()
            else:
                seen[target] = True
                stack.append((target, iter(successors[target])))
    return order
