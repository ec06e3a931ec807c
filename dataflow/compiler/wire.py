"""From units to actors and channels, in the order of the static schedule."""

from __future__ import annotations

from collections.abc import Sequence

from dataflow.actors.channel import HEAVY_BYTES, ChannelSpec
from dataflow.actors.rates import Edge, Schedule, solve
from dataflow.actors.wiring import ActorSpec, Bounds, Wiring
from dataflow.compiler.analysis import Analysis
from dataflow.compiler.plan import Unit, most_bytes
from dataflow.flow.steering import BUFFER
from dataflow.flow.timing import INTERRUPT
from dataflow.graph.graph import Graph
from dataflow.graph.node import Value, nested_nodes


class Topology:
    """The channels that some units need. Making one checks that they can run."""

    def __init__(self, graph: Graph, units: Sequence[Unit]) -> None:
        self._graph, self._units = graph, units
        self._analysis = Analysis(graph, units)
        self._analysis.check_ends()
        self._makers = {
            value: (number, port)
            for number, unit in enumerate(units)
            for port, value in enumerate(unit.outputs)
        }
        self._readers: dict[Unit, dict[Value, list[str]]] = {}
        self._edges = self._find_edges()
        names = [unit.name for unit in units] + [value.path for value in graph.inputs.values()]
        self.schedule: Schedule = solve(names, list(self._edges.values()))

    def wiring(self, bounds: Bounds, *, for_a_period: bool) -> Wiring:
        """With `for_a_period`, channels have room for a whole period of the schedule."""
        needed = dict(zip(self._edges, self.schedule.bounds, strict=True)) if for_a_period else {}
        capacity, max_capacity, self._bytes = (
            bounds.capacity,
            bounds.max_capacity,
            bounds.capacity_bytes,
        )
        channels: list[ChannelSpec] = []
        carrying: dict[Value, list[int]] = {}

        def connect(spec: ChannelSpec) -> int:
            carrying.setdefault(spec.value, []).append(len(channels))
            channels.append(spec)
            return len(channels) - 1

        inputs = [
            tuple(
                connect(self._into(unit, port, max(capacity, min(bound, max_capacity))))
                for port in range(0 if _is_buffer(unit) else len(unit.inputs))
                for bound in [needed.get((number, port)) or 0]
            )
            for number, unit in enumerate(self._units)
        ]
        outputs = {
            name: connect(self._channel(value, f"output:{name}", (f"output:{name}",), capacity))
            for name, value in self._graph.outputs.items()
        }
        actors = [self._actor(number, inputs[number], carrying) for number in self._order()]
        inlets = {name: tuple(carrying.get(v, ())) for name, v in self._graph.inputs.items()}
        return Wiring(tuple(actors), tuple(channels), inlets, outputs, bounds)

    def _order(self) -> list[int]:
        order = (number for number in self.schedule.order if number < len(self._units))
        return [number for number in order if not _is_buffer(self._units[number])]

    def _find_edges(self) -> dict[tuple[int, int], Edge]:
        first = len(self._units)
        inlets = {value: first + n for n, value in enumerate(self._graph.inputs.values())}
        edges = {}
        for target, unit in enumerate(self._units):
            for port, (value, need) in enumerate(zip(unit.inputs, unit.rates.consume, strict=True)):
                if value in inlets:
                    edges[target, port] = Edge(inlets[value], 0, target, 1, need)
                elif value in self._makers:
                    source, output = self._makers[value]
                    produce = self._units[source].rates.produce[output]
                    more = self._initial_tokens(value), port in unit.rates.returns
                    edges[target, port] = Edge(source, output, target, produce, need, *more)
        return edges

    def _initial_tokens(self, value: Value) -> int:
        if value not in self._makers:
            return 0
        number, port = self._makers[value]
        return self._units[number].rates.initial.get(port, 0)

    def _into(self, unit: Unit, port: int, capacity: int) -> ChannelSpec:
        value, edges = unit.inputs[port], self._region_edges(unit)
        return self._channel(
            value,
            unit.name if len(unit.inputs) == 1 else f"{unit.name}[{port}]",
            tuple(edges[value]) if edges else (f"{unit.name}[{port}]",),
            capacity,
            least=unit.rates.consume[port] or 0,
            sampled=port in unit.rates.sampled,
        )

    def _region_edges(self, unit: Unit) -> dict[Value, list[str]]:
        if unit.node is None and unit not in self._readers:
            readers = self._readers[unit] = {}
            for node in unit.nodes:
                for port, value in enumerate(node.inputs):
                    readers.setdefault(value, []).append(f"{node.path}[{port}]")
        return self._readers.get(unit, {})

    def _channel(
        self,
        value: Value,
        target: str,
        edges: tuple[str, ...],
        capacity: int,
        *,
        least: int = 0,
        sampled: bool = False,
    ) -> ChannelSpec:
        is_weighed = most_bytes(value.type) >= HEAVY_BYTES and not value.node.is_static
        if value.node.operator is BUFFER:
            capacity, is_weighed = value.node.attributes["capacity"], False
        while value.node.operator is BUFFER:
            (value,) = value.node.inputs
        initial = self._initial_tokens(value)
        return ChannelSpec(
            name=f"{value.path} -> {target}",
            capacity=max(capacity, least) + initial,
            capacity_bytes=self._bytes if is_weighed else None,
            holds_objects=value.type.dtype is object,
            from_input=value in self._analysis.from_input,
            driven=value in self._analysis.driven,
            may_discard=sampled,
            counted=not (sampled or value.node.is_static),
            reserve=initial,
            value=value,
            edges=edges,
            producer=value if value.node.is_static else None,
        )

    def _actor(
        self, number: int, inputs: tuple[int, ...], carrying: dict[Value, list[int]]
    ) -> ActorSpec:
        unit = self._units[number]
        return ActorSpec(
            name=unit.name,
            origin=unit.nodes[-1].label.origin,
            make=unit.make,
            inputs=inputs,
            outputs=tuple(tuple(carrying.get(value, ())) for value in unit.outputs),
            driven=self._analysis.is_driven(unit),
            lazy=unit in self._analysis.lazy,
            may_starve=number in self.schedule.may_starve,
            is_source=not unit.pacing and unit.nodes[0].operator.runs_user_code,
            # A lazy loop fires only for its reader, so a sink in its body cannot keep it going.
            is_sink=_is_sink(unit, carrying) and unit not in self._analysis.lazy,
            nodes=tuple(node.path for node in nested_nodes(unit.nodes)),
            values=tuple(unit.outputs),
        )


def _is_sink(unit: Unit, carrying: dict[Value, list[int]]) -> bool:
    nodes = unit.nodes if unit.holder is None else [unit.holder]
    code = [n for n in nested_nodes(nodes) if n.operator.runs_user_code]
    code = [node for node in code if node.operator is not INTERRUPT]
    is_unread = not any(value in carrying for value in unit.results)
    return any(is_unread or not node.outputs for node in code)


def _is_buffer(unit: Unit) -> bool:
    """It only sets the capacity of the channels that it stands in, and gets no actor."""
    return unit.nodes[0].operator is BUFFER
