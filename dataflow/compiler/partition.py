"""The partitioner: it divides sorted nodes into parts, some of which are fused.

A *policy* says which nodes may be fused, and gives every node a *mark* that follows from the marks
of its inputs. The rest is the same for every policy:

    1. Admitted nodes with equal marks form a group.
    2. A group that feeds only one other joins it, if the policy lets it wait for that one.
    3. Nodes that do not fit where they landed are no longer admitted, and all is done again.

`Lockstep` is the policy for a stream's regions and for the groups that `gradients` tapes as one
node. `Levels` is the policy for the body of a branch or a loop.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Protocol, TypeAlias, TypeVar

import attrs

from dataflow.graph.node import Node, Value


class Ported(Protocol):
    """A node, or a step of a body."""

    @property
    def inputs(self) -> Sequence[Value]: ...
    @property
    def outputs(self) -> Sequence[Value]: ...


_Item = TypeVar("_Item", bound=Ported)
_Mark = TypeVar("_Mark", bound=Hashable)
Roots: TypeAlias = frozenset[Value]


@attrs.frozen
class PartitionPolicy(Generic[_Item, _Mark]):
    admits: Callable[[_Item], bool]
    needs_edges: ClassVar[bool]
    """Whether a group must also be connected."""

    def mark(
        self, item: _Item, is_admitted: bool, marks: Mapping[Value, _Mark], inside: set[Value]
    ) -> _Mark:
        """`marks` covers the values made so far, and `inside` has all that admitted items make."""
        raise NotImplementedError

    def may_wait(self, feeder: _Mark, reader: _Mark) -> bool:
        return False

    def depth(self, mark: _Mark) -> int:
        """Greater for a mark that another may wait for."""
        return 0

    def fits(self, item: _Item, mark: _Mark, stays_inside: Callable[[Value], bool]) -> bool:
        return True


class Lockstep(PartitionPolicy[Node, Roots]):
    """Fusing must not change how many tokens an output gets, or when.

    It does not if every value that leaves a part depends on all that enters it, by a path that
    crosses no `previous`. So a node's mark is its *roots*: the counted values from nodes that are
    not admitted, which reach it by such paths. Connected nodes with equal roots fire in step. An
    edge between groups always leads to more roots, so fusing makes no cycle.
    """

    needs_edges = True

    def mark(
        self, item: Node, is_admitted: bool, marks: Mapping[Value, Roots], inside: set[Value]
    ) -> Roots:
        roots: Roots = frozenset()
        for value in item.inputs if is_admitted else ():
            if not (value.node.is_static or (value.is_delayed and value in inside)):
                more = marks[value] if value in inside else frozenset([value])
                roots = more if roots <= more else roots if more <= roots else roots | more
        return roots

    def may_wait(self, feeder: Roots, reader: Roots) -> bool:
        return feeder <= reader

    def depth(self, mark: Roots) -> int:
        return len(mark)

    def fits(self, item: Node, mark: Roots, stays_inside: Callable[[Value], bool]) -> bool:
        """A Memorize needs an input to drive it, and all readers of its `previous` beside it."""
        delayed = item.operator.delayed_output
        return delayed is None or (bool(mark) and stays_inside(item.outputs[delayed]))


class Levels(PartitionPolicy[_Item, int]):
    """All of a body's inputs arrive together, so it needs no rule about token counts.

    Admitted items are on the odd levels and the rest on the even ones, each as early as it can be.
    Every odd level is one part, and the parts can run in the order of their marks.
    """

    needs_edges = False

    def mark(
        self, item: _Item, is_admitted: bool, marks: Mapping[Value, int], inside: set[Value]
    ) -> int:
        level = max((marks.get(value, 0) for value in item.inputs), default=0)
        return level + (level % 2 != is_admitted)


@attrs.frozen(eq=False)
class Partition(Generic[_Item, _Mark]):
    """One part: admitted items, or a single one that is not."""

    members: list[_Item]
    is_fused: bool
    mark: _Mark
    leaving: set[Value]
    """The values that it makes for other parts, and for the results."""


def partition(
    items: Sequence[_Item], results: Collection[Value], policy: PartitionPolicy[_Item, _Mark]
) -> list[Partition[_Item, _Mark]]:
    """The parts of `items`, which are sorted, in the order of their last members."""
    readers: dict[Value, list[_Item | None]] = {value: [None] for value in results}
    for item in items:
        for value in item.inputs:
            readers.setdefault(value, []).append(item)
    admitted = set(filter(policy.admits, items))
    while True:
        grouping = _Grouping(items, admitted, readers, policy)
        if not (misfits := grouping.misfits()):
            return grouping.parts()
        admitted -= misfits


@attrs.define(eq=False)
class _Group:
    """A set of the union-find forest."""

    mark: Any
    parent: _Group | None = None

    def find(self) -> _Group:
        top = self
        while top.parent is not None:
            top.parent = top.parent.parent or top.parent
            top = top.parent
        return top

    def join(self, other: _Group) -> None:
        if self.find() is not other.find():
            self.find().parent = other.find()


class _Grouping(Generic[_Item, _Mark]):
    """One try at a partition."""

    def __init__(
        self,
        items: Sequence[_Item],
        admitted: set[_Item],
        readers: Mapping[Value, Sequence[_Item | None]],
        policy: PartitionPolicy[_Item, _Mark],
    ) -> None:
        self._admitted, self._readers, self._policy = admitted, readers, policy
        self._groups = dict(self._marked(items))
        self._fused = [item for item in items if item in admitted]
        self._join_equals()
        self._join_feeders()

    def misfits(self) -> set[_Item]:
        return {item for item in self._fused if not self._fits(item)}

    def parts(self) -> list[Partition[_Item, _Mark]]:
        members: dict[_Group, list[_Item]] = {}
        for item, group in self._groups.items():
            members[group.find()] = earlier = members.pop(group.find(), [])
            earlier.append(item)
        return [
            Partition(
                each,
                each[0] in self._admitted,
                group.mark,
                {v for item in each for v in item.outputs if self._fed(v) - {group}},
            )
            for group, each in members.items()
        ]

    def _marked(self, items: Sequence[_Item]) -> Iterable[tuple[_Item, _Group]]:
        marks: dict[Value, _Mark] = {}
        inside = {value for item in self._admitted for value in item.outputs}
        for item in items:
            mark = self._policy.mark(item, item in self._admitted, marks, inside)
            marks.update(dict.fromkeys(item.outputs, mark))
            yield item, _Group(mark)

    def _join_equals(self) -> None:
        firsts: dict[_Mark, _Group] = {}
        makers = {value: self._groups[item] for item in self._fused for value in item.outputs}
        for item in self._fused:
            group = self._groups[item]
            if not self._policy.needs_edges:
                group.join(firsts.setdefault(group.mark, group))
            for value in item.inputs:
                if value in makers and makers[value].mark == group.mark:
                    group.join(makers[value])

    def _join_feeders(self) -> None:
        """The deepest first, so that a group's readers have settled before it looks at them."""
        made: dict[_Group, list[Value]] = {}
        for item in self._fused:
            made.setdefault(self._groups[item].find(), []).extend(item.outputs)
        fused = set(made)
        for group in sorted(made, key=lambda group: -self._policy.depth(group.mark)):
            direct: set[_Group | None] = set()
            delayed: set[_Group | None] = set()
            for value in made[group]:
                (delayed if value.is_delayed else direct).update(self._fed(value) - {group})
            target, *others = direct or delayed or {None}
            if target is None or others or target not in fused:
                continue
            if self._policy.may_wait(group.mark, target.mark):
                group.join(target)

    def _fits(self, item: _Item) -> bool:
        group = self._groups[item].find()
        return self._policy.fits(item, group.mark, lambda value: self._fed(value) <= {group})

    def _fed(self, value: Value) -> set[_Group | None]:
        """The groups that read it. None stands for the results."""
        readers = self._readers.get(value, ())
        return {None if item is None else self._groups[item].find() for item in readers}
