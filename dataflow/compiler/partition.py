"""Choose the regions: the sets of nodes that each become one actor of machine code.

Fusing must not change how many tokens an output gets, or when. It does not if every value that
leaves a region depends on all that enters it, by a path that crosses no `previous`.

So each fusable node is marked with its *roots*: the unfusable values that reach it by such paths.
Connected nodes with equal roots fire in step and form a group. A group that only feeds one other
group, whose roots include its own, can wait for that group, and joins it.

A Memorize stays in only if all readers of its `previous` land in its own region. Any other becomes
an ordinary actor, its ports become roots, and the marking is done again.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import attrs

from dataflow.graph.node import Node
from dataflow.graph.value import Value


@attrs.define(eq=False)
class _Group:
    roots: frozenset[Value]
    _parent: _Group | None = None

    def find(self) -> _Group:
        top = self
        while top._parent is not None:
            top._parent = top._parent._parent or top._parent
            top = top._parent
        return top

    def join(self, other: _Group) -> None:
        if self.find() is not other.find():
            self.find()._parent = other.find()


def find_regions(
    nodes: Sequence[Node], outputs: Collection[Value], is_fusable: Callable[[Node], bool]
) -> list[list[Node]]:
    """Partition the fusable ones among `nodes`, which are sorted and hold no producer."""
    readers: dict[Value, list[Node | None]] = {value: [None] for value in outputs}
    for node in nodes:
        for value in node.inputs:
            readers.setdefault(value, []).append(node)
    fusable = [node for node in nodes if is_fusable(node)]
    while True:
        groups = _group_by_roots(fusable)
        _join_feeders(groups, readers)
        misfits = {node for node in fusable if not _fits(node, groups, readers)}
        if not misfits:
            break
        fusable = [node for node in fusable if node not in misfits]
    regions: dict[_Group, list[Node]] = {}
    for node in fusable:
        regions.setdefault(groups[node].find(), []).append(node)
    return list(regions.values())


def _group_by_roots(fusable: Sequence[Node]) -> dict[Node, _Group]:
    inside = set(fusable)
    groups: dict[Node, _Group] = {}
    for node in fusable:
        roots: frozenset[Value] = frozenset()
        for value in node.inputs:
            if value.node.is_static or (value.is_delayed and value.node in inside):
                continue
            more = groups[value.node].roots if value.node in inside else frozenset([value])
            roots = more if roots <= more else roots if more <= roots else roots | more
        groups[node] = _Group(roots)
    for node, group in groups.items():
        for value in node.inputs:
            if value.node in inside and groups[value.node].roots == group.roots:
                group.join(groups[value.node])
    return groups


def _join_feeders(groups: dict[Node, _Group], readers: dict[Value, list[Node | None]]) -> None:
    values: dict[_Group, list[Value]] = {}
    for node, group in groups.items():
        values.setdefault(group.find(), []).extend(node.outputs)
    # A group feeds groups with more roots, so in this order its readers have settled already.
    for group in sorted(values, key=lambda group: -len(group.roots)):
        direct: set[_Group | None] = set()
        delayed: set[_Group | None] = set()
        for value in values[group]:
            fed = {_group_of(reader, groups) for reader in readers.get(value, ())}
            (delayed if value.is_delayed else direct).update(fed - {group})
        target, *others = direct or delayed or {None}
        if target is not None and not others and group.roots <= target.roots:
            group.join(target)


def _fits(node: Node, groups: dict[Node, _Group], readers: dict[Value, list[Node | None]]) -> bool:
    group = groups[node].find()
    if node.operator.delayed_output is None:
        return True
    previous = node.outputs[node.operator.delayed_output]
    together = all(_group_of(reader, groups) is group for reader in readers.get(previous, ()))
    return together and bool(group.roots)


def _group_of(node: Node | None, groups: dict[Node, _Group]) -> _Group | None:
    return groups[node].find() if node in groups else None
