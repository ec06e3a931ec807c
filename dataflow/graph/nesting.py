"""Wrapping and expanding meta-operators. Nesting lives in names alone, so only paths change."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from dataflow.errors import GraphError
from dataflow.graph.edit import Edits, Selection, is_port
from dataflow.graph.names import Label, NameScope, Namespace, check_name, user_line
from dataflow.graph.node import Node
from dataflow.graph.query import Part


class Nesting(Edits):
    def wrap(self, nodes: Selection, name: str) -> Part:
        """Make some nodes and whole meta-operators, all of one level, into a meta-operator."""
        with self._editing("wrap"):
            check_name("wrap", name)
            chosen = sorted(self._select(nodes), key=self._members.nodes.__getitem__)
            if port := next(filter(is_port, chosen), None):
                raise GraphError(f"{port} is a port of the graph itself; leave it out")
            scope, labels = self._level_of(chosen)
            label = Label(name, True, user_line(), scope)
            self._names_in(scope, without=labels).check(label)
            self._move(chosen, {each: each.name for each in labels}, NameScope(label))
        return self._part(chosen)

    def expand(self, path: str) -> tuple[Node, ...]:
        """Put a meta-operator's nodes in its place, and return them."""
        with self._editing("expand"):
            scopes = self._scopes()
            paths = {label.path: label for label in scopes}
            if not isinstance(path, str) or path not in paths:
                raise self._unknown("meta-operator", path, paths)
            label = paths[path]
            depth, taken = len(label.lineage), self._names_in(label.scope, without=[label])
            children = dict.fromkeys(node.label.lineage[depth] for node in scopes[label])
            renamed = {child: attrs.evolve(child) for child in children}
            taken.admit_all(renamed.values())
            names = {child: twin.name for child, twin in renamed.items()}
            self._move(scopes[label], names, label.scope)
        return tuple(scopes[label])

    def _level_of(self, chosen: Sequence[Node]) -> tuple[NameScope | None, list[Label]]:
        """The one scope that holds the nodes, and its members that they make up."""
        inside = set(chosen)
        whole = {label for label, nodes in self._scopes().items() if inside.issuperset(nodes)}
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

    def _names_in(self, scope: NameScope | None, without: Sequence[Label]) -> Namespace:
        labels = {label for node in self.nodes for label in node.label.lineage} - set(without)
        return Namespace({label.name for label in labels if label.scope is scope})

    def _move(
        self, nodes: Sequence[Node], names: Mapping[Label, str], scope: NameScope | None
    ) -> None:
        """Put labels into a scope, under names that are free there."""
        before = {label: (label.name, label.scope) for label in names}
        assert self._members.journal is not None
        self._members.journal.append(lambda: self._relabel(nodes, before))
        self._relabel(nodes, {label: (name, scope) for label, name in names.items()})

    def _relabel(
        self, nodes: Sequence[Node], places: Mapping[Label, tuple[str, NameScope | None]]
    ) -> None:
        for node in nodes:
            self._members.release_name(node)
        for label, (name, scope) in places.items():
            label.name, label.scope = name, scope
        for node in nodes:
            self._members.take_name(node)
