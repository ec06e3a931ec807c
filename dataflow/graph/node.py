"""Nodes, and the sets that own them.

`flow.memorize(zeros)` names no graph, so a node with no input from a graph starts in a draft. When
a node joins values of two owners, the drafts among them dissolve into the other.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from dataflow.errors import GraphError
from dataflow.graph.names import Label, Namespace

if TYPE_CHECKING:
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
        return self.label.path

    def __str__(self) -> str:
        return f"node {self.path!r} ({self.label.origin})"

    def __repr__(self) -> str:
        return f"<Node {self.path}: {self.operator.name}>"


@attrs.define(eq=False, repr=False)
class NodeSet:
    """The nodes of a graph, or of a draft if it has no `graph_name`, in the order they joined."""

    graph_name: str | None = None
    nodes: dict[Node, None] = attrs.Factory(dict)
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


def unite(owners: Iterable[NodeSet], where: object) -> NodeSet:
    """The one owner of nodes that are about to be connected."""
    distinct = list(dict.fromkeys(owners))
    if len(distinct) <= 1:
        return distinct[0] if distinct else NodeSet()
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
