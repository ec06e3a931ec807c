"""Questions about a graph. None of them recurses, and none visits a node twice."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import TypeAlias

import attrs

from dataflow.errors import GraphError, choices
from dataflow.graph import alias
from dataflow.graph.names import Label, user_line
from dataflow.graph.node import Node, NodeSet, nested_nodes
from dataflow.graph.order import sort_nodes
from dataflow.graph.ports import Ports
from dataflow.graph.value import Value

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


class Queries(Ports):
    """Where a node is wanted, one of its values or its path will do."""

    @property
    def values(self) -> tuple[Value, ...]:
        """The outputs of all its nodes."""
        return tuple(value for node in self._members.nodes for value in node.outputs)

    @property
    def meta_operators(self) -> dict[str, Part]:
        """Each call of a meta-operator, at any depth, by path."""
        return {label.path: self._part(nodes) for label, nodes in self._scopes().items()}

    def node(self, path: str) -> Node:
        """The node at a path, which may lead into a body."""
        paths = {node.path: node for node in nested_nodes(self._members.nodes)}
        if path not in paths:
            raise self._unknown("node", path, paths)
        return paths[path]

    def producer(self, value: Value) -> Node:
        """The node that makes a value."""
        return self._own_value(value).node

    def consumers(self, value: Value) -> tuple[Node, ...]:
        """The nodes that read a value, each once."""
        return tuple(self._members.readers(self._own_value(value)))

    def predecessors(self, node: NodeRef, *, back_edges: bool = True) -> tuple[Node, ...]:
        """The nodes that it reads from. A back edge is one from a Memorize's `previous`."""
        values = _edges(self._own_node(node).inputs, back_edges)
        return tuple(dict.fromkeys(value.node for value in values))

    def successors(self, node: NodeRef, *, back_edges: bool = True) -> tuple[Node, ...]:
        """The nodes that read from it."""
        values = _edges(self._own_node(node).outputs, back_edges)
        return tuple(dict.fromkeys(n for value in values for n in self._members.readers(value)))

    def roots(self) -> tuple[Node, ...]:
        """The nodes with no predecessor: inputs, parameters, constants and source nodes."""
        return tuple(node for node in self._members.nodes if not node.inputs)

    def leaves(self) -> tuple[Node, ...]:
        """The nodes with no successor."""
        return tuple(node for node in self._members.nodes if not self.successors(node))

    def sources(self) -> tuple[Value, ...]:
        """The values that are computed from no other."""
        return tuple(value for node in self.roots() for value in node.outputs)

    def sinks(self) -> tuple[Value, ...]:
        """The values that no node reads."""
        return tuple(value for value in self.values if not self._members.readers(value))

    def has_path(self, source: NodeRef, target: NodeRef, *, back_edges: bool = True) -> bool:
        """Whether edges lead from one node or value to another. Each leads to itself."""
        goal = self._own_node(target)
        if not isinstance(source, Value):
            return goal in self._downstream([self._own_node(source)], back_edges)
        values = _edges([self._own_value(source)], back_edges)
        readers = [node for value in values for node in self._members.readers(value)]
        return source is target or goal in self._downstream(readers, back_edges)

    def counts(self) -> Counts:
        """How many nodes, values and edges it has."""
        nodes = self._members.nodes
        return Counts(
            nodes=len(nodes),
            values=sum(len(node.outputs) for node in nodes),
            edges=sum(len(node.inputs) for node in nodes),
            operators=dict(Counter(node.operator.name for node in nodes)),
        )

    def topological_order(self) -> tuple[Node, ...]:
        """Each node after those that it reads, back edges aside. Ties go to the older node."""
        return tuple(sort_nodes(self.nodes))

    def aliases(self, port: Value) -> frozenset[Value]:
        """The values that may share a buffer with `port`, itself included, in and out of bodies."""
        if not (isinstance(port, Value) and self._encloses(port.node.owner)):
            self._own_value(port)
        return alias.aliases(self._members.nodes, port)

    def _encloses(self, members: NodeSet) -> bool:
        while members is not self._members and members.holder is not None:
            members = members.holder.owner
        return members is self._members

    def _downstream(self, starts: Iterable[Node], back_edges: bool) -> Iterator[Node]:
        frontier = list(dict.fromkeys(starts))
        reached = set(frontier)
        for node in frontier:
            yield node
            for value in _edges(node.outputs, back_edges):
                fresh = [each for each in self._members.readers(value) if each not in reached]
                reached.update(fresh)
                frontier += fresh

    def _scopes(self) -> dict[Label, list[Node]]:
        scopes: dict[Label, list[Node]] = {}
        for node in self._members.nodes:
            for label in node.label.lineage[:-1]:
                scopes.setdefault(label, []).append(node)
        return scopes

    def _part(self, nodes: Iterable[Node]) -> Part:
        inside = dict.fromkeys(nodes)
        named = {*self._outputs.values(), *self._merge_points.values()}
        read = dict.fromkeys(v for node in inside for v in node.inputs if v.node not in inside)
        given = [
            value
            for node in inside
            for value in node.outputs
            if value in named or any(n not in inside for n in self._members.readers(value))
        ]
        return Part(tuple(inside), tuple(read), tuple(given))

    def _own_node(self, node: NodeRef) -> Node:
        found = self.node(node) if isinstance(node, str) else node
        found = found.node if isinstance(found, Value) else found
        if isinstance(found, Node) and found.owner is self._members:
            return found
        where = f"graph {self.name!r} ({user_line()})"
        if not isinstance(found, Node):
            raise GraphError(f"{where}: expected a node, a value or a path, got {node!r}")
        raise GraphError(f"{where}: {found} is not part of it; {_whereabouts(found.owner)}")

    def _own_value(self, value: Value) -> Value:
        if not isinstance(value, Value):
            raise GraphError(
                f"graph {self.name!r} ({user_line()}): expected a value, got {value!r}; "
                "a node's values are its .outputs"
            )
        self._own_node(value.node)
        return value

    def _unknown(self, kind: str, name: object, names: Iterable[str]) -> GraphError:
        nearest = sorted(names, key=lambda each: -_likeness(str(name), each))[:_MOST_CHOICES]
        return GraphError(
            f"graph {self.name!r} has no {kind} {name!r} ({user_line()}); {choices(name, nearest)}"
        )


def _edges(values: Iterable[Value], back_edges: bool) -> list[Value]:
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
