"""What answers questions about a graph. None of them recurses, and none visits a node twice."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import TypeAlias

import attrs

from dataflow.errors import GraphError, choices
from dataflow.graph.names import Label, user_line
from dataflow.graph.node import Node, NodeSet, Value, nested_nodes
from dataflow.graph.ports import Ports
from dataflow.reach import reachable

NodeRef: TypeAlias = Node | Value | str
"""A node, one of its values, or its path."""

_MOST_CHOICES = 20


@attrs.frozen
class Counts:
    nodes: int
    """The nodes, without those inside bodies."""
    values: int
    """One for each output of each node."""
    edges: int
    """One for each input of each node."""
    operators: Mapping[str, int]
    """The number of nodes of each operator, by its name."""


@attrs.frozen(eq=False)
class Part:
    """Some nodes of a graph, such as those of one meta-operator, seen from the outside."""

    nodes: tuple[Node, ...]
    """Oldest first."""
    inputs: tuple[Value, ...]
    """The values that they read and do not make, in the order of first use."""
    outputs: tuple[Value, ...]
    """The values that they make for other nodes, outputs and merge points."""


def node_at(graph: Ports, path: str) -> Node:
    paths = {node.path: node for node in nested_nodes(graph.contents.members.nodes)}
    if path not in paths:
        raise unknown(graph, "node", path, paths)
    return paths[path]


def encloses(graph: Ports, members: NodeSet) -> bool:
    while members is not graph.contents.members and members.holder is not None:
        members = members.holder.owner
    return members is graph.contents.members


def successors(graph: Ports, node: Node, back_edges: bool = True) -> list[Node]:
    values = edges(node.outputs, back_edges)
    return [each for value in values for each in graph.contents.members.readers(value)]


def downstream(graph: Ports, starts: Iterable[Node], back_edges: bool) -> Iterator[Node]:
    return reachable(starts, lambda node: successors(graph, node, back_edges))


def scopes_of(graph: Ports) -> dict[Label, list[Node]]:
    scopes: dict[Label, list[Node]] = {}
    for node in graph.contents.members.nodes:
        for label in node.label.lineage[:-1]:
            scopes.setdefault(label, []).append(node)
    return scopes


def part_of(graph: Ports, nodes: Iterable[Node]) -> Part:
    inside = dict.fromkeys(nodes)
    named = {*graph.contents.outputs.values(), *graph.contents.merge_points.values()}
    read = dict.fromkeys(v for node in inside for v in node.inputs if v.node not in inside)
    given = [
        value
        for node in inside
        for value in node.outputs
        if value in named or any(n not in inside for n in graph.contents.members.readers(value))
    ]
    return Part(tuple(inside), tuple(read), tuple(given))


def own_node(graph: Ports, node: NodeRef) -> Node:
    found = node_at(graph, node) if isinstance(node, str) else node
    found = found.node if isinstance(found, Value) else found
    if isinstance(found, Node) and found.owner is graph.contents.members:
        return found
    where = f"graph {graph.name!r} ({user_line()})"
    if not isinstance(found, Node):
        raise GraphError(f"{where}: expected a node, a value or a path, got {node!r}")
    raise GraphError(f"{where}: {found} is not part of it; {_whereabouts(found.owner)}")


def own_value(graph: Ports, value: Value) -> Value:
    if not isinstance(value, Value):
        raise GraphError(
            f"graph {graph.name!r} ({user_line()}): expected a value, got {value!r}; "
            "a node's values are its .outputs"
        )
    own_node(graph, value.node)
    return value


def unknown(graph: Ports, kind: str, name: object, names: Iterable[str]) -> GraphError:
    nearest = sorted(names, key=lambda each: -_likeness(str(name), each))[:_MOST_CHOICES]
    return GraphError(
        f"graph {graph.name!r} has no {kind} {name!r} ({user_line()}); {choices(name, nearest)}"
    )


def edges(values: Iterable[Value], back_edges: bool) -> list[Value]:
    return [value for value in values if back_edges or not value.is_delayed]


def _likeness(one: str, other: str) -> int:
    return len(set(pairwise(one)) & set(pairwise(other)))


def _whereabouts(owner: NodeSet) -> str:
    if owner.is_removed:
        return "an edit has removed it"
    if owner.is_body:
        return "it is inside a body, which is one of its holder's .bodies"
    if owner.graph_name is None:
        return "it is connected to no graph yet"
    return f"it belongs to another graph, {owner.graph_name!r}; bring that in with join"
