"""Wrapping and expanding meta-operators. Nesting lives in names alone, so only paths change."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from dataflow.errors import GraphError
from dataflow.graph.edit import Selection, editing, is_port, select
from dataflow.graph.names import Label, NameScope, Namespace, check_name, user_line
from dataflow.graph.node import Node
from dataflow.graph.ports import Ports
from dataflow.graph.query import Part, part_of, scopes_of, unknown


def wrap(graph: Ports, nodes: Selection, name: str) -> Part:
    with editing(graph, "wrap"):
        check_name("wrap", name)
        chosen = sorted(select(graph, nodes), key=graph.contents.members.nodes.__getitem__)
        if port := next(filter(is_port, chosen), None):
            raise GraphError(f"{port} is a port of the graph itself; leave it out")
        scope, labels = _level_of(graph, chosen)
        label = Label(name, True, user_line(), scope)
        _names_in(graph, scope, without=labels).check(label)
        _move(graph, chosen, {each: each.name for each in labels}, NameScope(label))
    return part_of(graph, chosen)


def expand(graph: Ports, path: str) -> tuple[Node, ...]:
    with editing(graph, "expand"):
        scopes = scopes_of(graph)
        paths = {label.path: label for label in scopes}
        if not isinstance(path, str) or path not in paths:
            raise unknown(graph, "meta-operator", path, paths)
        label = paths[path]
        depth, taken = len(label.lineage), _names_in(graph, label.scope, without=[label])
        children = dict.fromkeys(node.label.lineage[depth] for node in scopes[label])
        renamed = {child: attrs.evolve(child) for child in children}
        taken.admit_all(renamed.values())
        names = {child: twin.name for child, twin in renamed.items()}
        _move(graph, scopes[label], names, label.scope)
    return tuple(scopes[label])


def _level_of(graph: Ports, chosen: Sequence[Node]) -> tuple[NameScope | None, list[Label]]:
    """The one scope that holds the nodes, and its members that they make up."""
    inside = set(chosen)
    whole = {label for label, nodes in scopes_of(graph).items() if inside.issuperset(nodes)}
    labels = dict.fromkeys(
        next((label for label in node.label.lineage if label in whole), node.label)
        for node in chosen
    )
    first, *others = labels
    if stray := next((label for label in others if label.scope is not first.scope), None):
        raise GraphError(
            f"{first.path!r} ({first.origin}) and {stray.path!r} ({stray.origin}) are in "
            "different meta-operators; expand those first, or wrap the whole of them"
        )
    return first.scope, list(labels)


def _names_in(graph: Ports, scope: NameScope | None, without: Sequence[Label]) -> Namespace:
    labels = {label for node in graph.nodes for label in node.label.lineage} - set(without)
    return Namespace({label.name for label in labels if label.scope is scope})


def _move(
    graph: Ports, nodes: Sequence[Node], names: Mapping[Label, str], scope: NameScope | None
) -> None:
    """Put labels into a scope, under names that are free there."""
    before = {label: (label.name, label.scope) for label in names}
    assert graph.contents.members.journal is not None
    graph.contents.members.journal.append(lambda: _relabel(graph, nodes, before))
    _relabel(graph, nodes, {label: (name, scope) for label, name in names.items()})


def _relabel(
    graph: Ports, nodes: Sequence[Node], places: Mapping[Label, tuple[str, NameScope | None]]
) -> None:
    for node in nodes:
        graph.contents.members.release_name(node)
    for label, (name, scope) in places.items():
        label.name, label.scope = name, scope
    for node in nodes:
        graph.contents.members.take_name(node)
