"""Nodes, and the sets that own them.

`flow.memorize(zeros)` names no graph, so a node with no input from a graph starts in a draft. When
a node joins values of two owners, the drafts among them dissolve into the other.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from dataflow.errors import GraphError
from dataflow.graph.names import Label, Namespace

if TYPE_CHECKING:
    from dataflow.graph.graph import Graph
    from dataflow.graph.operator import Operator
    from dataflow.graph.value import Value


@attrs.define(eq=False, repr=False)
class Node:
    """One use of an operator."""

    operator: Operator
    inputs: tuple[Value, ...]
    attributes: Mapping[str, Any]
    label: Label
    owner: NodeSet
    outputs: tuple[Value, ...] = ()
    is_producer: bool = False
    """A constant, a parameter, or array maths on these alone: always available, never counted."""

    @property
    def path(self) -> str:
        """Its name, after those of the meta-operators, bodies and nodes that it is inside."""
        holder = self.owner.holder
        if holder is None:
            return self.label.path
        return f"{holder.path}/{self.owner.graph_name}/{self.label.path}"

    @property
    def input_ports(self) -> tuple[str, ...]:
        """The name of the port that each of `inputs` enters by."""
        names = self.operator.inputs
        if not (names and names[-1].startswith("*")):
            return names[: len(self.inputs)]
        spread = range(len(self.inputs) - len(names) + 1)
        return (*names[:-1], *(f"{names[-1][1:]}{n}" for n in spread))[: len(self.inputs)]

    @property
    def bodies(self) -> tuple[Graph, ...]:
        """The subgraphs of a branch or a loop."""
        return self.attributes["bodies"] if self.operator.has_bodies else ()

    def hold_bodies(self) -> None:
        for body in self.bodies:
            body._members.holder, body._members.is_body = self, True

    def __str__(self) -> str:
        return f"node {self.path!r} ({self.label.origin})"

    def __repr__(self) -> str:
        return f"<Node {self.path}: {self.operator.name}>"


@attrs.define(eq=False, repr=False)
class NodeSet:
    """The nodes of a graph, or of a draft if it has no `graph_name`, in the order they joined."""

    graph_name: str | None = None
    nodes: dict[Node, None] = attrs.Factory(dict)
    is_body: bool = False
    holder: Node | None = None
    """The branch or loop whose body this is, once the body is complete."""
    _names: Namespace = attrs.Factory(Namespace)
    _named: set[Label] = attrs.Factory(set)

    def add(self, node: Node) -> None:
        outermost = node.label.lineage[0]
        if self.graph_name is not None and outermost not in self._named:
            self._names.admit(outermost)
            self._named.add(outermost)
        node.owner = self
        self.nodes[node] = None

    def remove_scope(self, label: Label) -> None:
        """Forget what a meta-operator's call added."""
        self.nodes = {node: None for node in self.nodes if label not in node.label.lineage}
        if label in self._named:
            self._named.remove(label)
            self._names.taken.remove(label.name)


def nested_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, and those in their bodies at any depth."""
    levels = [nodes]
    for level in levels:
        for node in level:
            yield node
            levels += (body.nodes for body in node.bodies)


def unite(owners: Iterable[NodeSet], where: object) -> NodeSet:
    """The one owner of nodes that are about to be connected."""
    distinct = list(dict.fromkeys(owners))
    if len(distinct) <= 1:
        return distinct[0] if distinct else NodeSet()
    if any(owner.is_body for owner in distinct):
        raise GraphError(
            f"{where}: it would connect the inside of a branch or loop body with the outside; "
            "return the value from the body, and feed a Memorize where it was made"
        )
    graphs = [owner for owner in distinct if owner.graph_name is not None]
    if len(graphs) > 1:
        raise GraphError(
            f"{where}: expected values of one graph, got values of {graphs[0].graph_name!r} and of "
            f"another graph, {graphs[1].graph_name!r}; build the shared part in each graph, "
            "for instance with a meta-operator"
        )
    survivor = graphs[0] if graphs else max(distinct, key=lambda owner: len(owner.nodes))
    for draft in distinct:
        if draft is not survivor:
            for node in draft.nodes:
                survivor.add(node)
    return survivor
