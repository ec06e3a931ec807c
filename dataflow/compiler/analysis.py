"""What follows from where each unit's tokens come from: who ends, who waits, what is a leftover."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from dataflow.compiler.plan import Unit
from dataflow.errors import GraphError
from dataflow.graph.graph import Graph
from dataflow.graph.node import Value
from dataflow.reach import reachable


class Analysis:
    def __init__(self, graph: Graph, units: Sequence[Unit]) -> None:
        self._graph, self._units = graph, units
        self._readers: dict[Value, list[Unit]] = {}
        for unit in units:
            for value in unit.pacing:
                self._readers.setdefault(value, []).append(unit)
        self._read = {*graph.outputs.values(), *(v for unit in units for v in unit.inputs)}
        inputs = list(graph.inputs.values())
        self.driven = self._downstream(inputs, surely=True)
        """Values that end when the graph's inputs do."""
        self.from_input = self._downstream(inputs, cross_previous=False)
        """Values whose unconsumed tokens are leftovers."""
        self.lazy = self._find_lazy()
        """Units that depend only on `previous` and static values, and only serve to be joined."""

    def is_driven(self, unit: Unit) -> bool:
        return (all if unit.rates.merging and unit.pacing else any)(
            value in self.driven for value in unit.pacing
        )

    def check_ends(self) -> None:
        finite = [value for unit in self._units if unit.rates.finite for value in unit.outputs]
        ending = self._downstream([*self._graph.inputs.values(), *finite])
        for name, value in self._graph.outputs.items():
            if value not in ending:
                raise _endless(f"output {name!r}, from {value.node},")
        for unit in filter(self._is_sink, self._units):
            if not (unit.rates.finite or any(value in ending for value in unit.pacing)):
                raise _endless(str(unit.nodes[0]))

    def _is_sink(self, unit: Unit) -> bool:
        return not any(value in self._read for value in unit.results)

    def _downstream(
        self, starts: Iterable[Value], *, cross_previous: bool = True, surely: bool = False
    ) -> set[Value]:
        """With `surely`, a merge counts only if all its inputs do."""
        reached: set[Value] = set()

        def following(value: Value) -> Iterator[Value]:
            reached.add(value)
            for unit in self._readers.get(value, ()):
                if not (surely and unit.rates.merging) or reached.issuperset(unit.pacing):
                    yield from (v for v in unit.outputs if cross_previous or not v.is_delayed)

        return set(reachable(starts, following))

    def _find_lazy(self) -> set[Unit]:
        sources = [unit for unit in self._units if not unit.pacing and unit.rates.finite]
        starts = [value for unit in sources for value in unit.outputs if not value.is_delayed]
        anchored = self.from_input | self._downstream(starts, cross_previous=False)
        lazy = {
            unit
            for unit in self._units
            if not any(value in anchored for value in (*unit.pacing, *unit.outputs))
        }
        # Nothing joins an output or a sink to a later token, so what leads to one must not wait.
        makers = {value: unit for unit in lazy for value in unit.outputs}

        def making(values: Iterable[Value]) -> list[Unit]:
            return [makers[value] for value in values if value in makers]

        ends = [*making(self._graph.outputs.values()), *filter(self._is_sink, lazy)]
        return lazy.difference(reachable(ends, lambda unit: making(unit.inputs)))


def _endless(what: str) -> GraphError:
    return GraphError(
        f"{what} would never end: expected an input, a source node, a Pop of a constant or a "
        "Memorize with steps= upstream of it, and found none; add one of them"
    )
