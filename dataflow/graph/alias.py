"""Aliases: the ports that may refer to one buffer, across the boundaries of branches and loops.

A branch links each operand to that input of every body, and each body's outputs to its results. A
loop links carried operand i, input i of its bodies, the body's output i and result i. A captured
value is linked to the inputs that stand for it. A body that returns an input needs no link, since
the two are one value. Aliases are the connected components, found whole and not pair by pair.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from dataflow.graph.node import Node, Value, nested_nodes
from dataflow.reach import reachable

Link = tuple[Value, Value]


def aliases(nodes: Iterable[Node], port: Value) -> frozenset[Value]:
    """`port` and every value that is linked to it by `nodes`, at any depth."""
    return _components(_all_links(nodes)).get(port, frozenset([port]))


def carried_aliases(loop: Node) -> list[frozenset[Value]]:
    """For each carried value, its aliases within one run of the loop's body."""
    body = loop.bodies[-1]
    links = list(_carried_links(loop))
    components = _components([*links, *_all_links(body.nodes)])
    return [components[entering] for entering, _ in links]


def _all_links(nodes: Iterable[Node]) -> Iterator[Link]:
    for node in nested_nodes(nodes):
        if node.bodies:
            yield from _entry_links(node)
            yield from _exit_links(node)


def _entry_links(node: Node) -> Iterator[Link]:
    carried = node.attributes.get("carried", 0)
    sliced = range(carried, carried + node.attributes.get("scanned", 0))
    for body in node.bodies:
        operands = node.inputs[len(node.inputs) - len(body.inputs) :]
        pairs = enumerate(zip(operands, body.inputs.values(), strict=True))
        yield from (link for place, link in pairs if place not in sliced)


def _exit_links(node: Node) -> Iterator[Link]:
    if "carried" in node.attributes:
        for (entering, leaving), result in zip(_carried_links(node), node.outputs, strict=False):
            yield from ((entering, leaving), (leaving, result))
    else:
        for body in node.bodies:
            yield from zip(body.outputs.values(), node.outputs, strict=True)


def _carried_links(loop: Node) -> Iterator[Link]:
    body = loop.bodies[-1]
    carried = list(body.inputs.values())[: loop.attributes["carried"]]
    return zip(carried, body.outputs.values(), strict=False)


def _components(links: Iterable[Link]) -> dict[Value, frozenset[Value]]:
    neighbours: dict[Value, list[Value]] = {}
    for one, other in links:
        neighbours.setdefault(one, []).append(other)
        neighbours.setdefault(other, []).append(one)
    components: dict[Value, frozenset[Value]] = {}
    for start in neighbours:
        if start not in components:
            component = frozenset(reachable([start], neighbours.__getitem__))
            components.update(dict.fromkeys(component, component))
    return components
