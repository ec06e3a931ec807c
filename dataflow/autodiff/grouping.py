"""Array nodes that always fire together become one node, which leaves one record.

The groups are chosen as a stream's regions are.

A group's rule is its members' rules, chained. Besides what others read, it gives the values that
those rules need, so nothing is computed twice.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

from dataflow.autodiff.arrays import input_gradients
from dataflow.autodiff.formulas import GradientFormula
from dataflow.compiler.partition import Lockstep, partition
from dataflow.flow.sinks import COMMIT_GATE
from dataflow.flow.timing import DROP_OLDEST, INTERRUPT, LATEST, MERGE
from dataflow.graph.bodies import live_nodes
from dataflow.graph.evaluator import Evaluator, kernel_step
from dataflow.graph.graph import Graph
from dataflow.graph.node import Node, Value
from dataflow.graph.operator import Operator

_TIMED = (MERGE, LATEST, DROP_OLDEST, INTERRUPT, COMMIT_GATE)


def grouped(graph: Graph) -> Graph:
    """A graph that gives the same tokens. Where the order of firings matters, it is the same."""
    nodes = live_nodes(graph)
    if any(node.operator in _TIMED for node in nodes):
        return graph
    twin = graph.copy()
    hosts = dict(zip(graph.nodes, twin.nodes, strict=True))
    copies = {v: hosts[node].outputs[v.index] for node in graph.nodes for v in node.outputs}
    moved: dict[Value, Value] = {}
    for group in _groups(nodes, set(graph.outputs.values())):
        host = hosts[group.members[-1]]
        host.operator, host.attributes = group.operator(), MappingProxyType({})
        host.rewire(copies[value] for value in group.inputs)
        host.outputs = tuple(Value(host, n, value.type) for n, value in enumerate(group.outputs))
        moved.update(zip(map(copies.__getitem__, group.outputs), host.outputs, strict=True))
    for node in twin.nodes:
        node.rewire(moved.get(value, value) for value in node.inputs)
    twin.contents.outputs = {name: moved.get(value, value) for name, value in twin.outputs.items()}
    twin.contents.merge_points = {}
    return twin


def _may_join(node: Node) -> bool:
    """A member must not fail in a firing, where it could not be named. An index can."""
    if node.is_static or not (node.operator.kernel and callable(node.operator.gradient)):
        return False
    return all(
        value.type.is_fixed and (value.dtype.kind in "bf" or value.known is not None)
        for value in (*node.inputs, *node.outputs)
    )


def _groups(nodes: Sequence[Node], delivered: set[Value]) -> list[_TapedGroup]:
    parts = partition(nodes, delivered, Lockstep(_may_join))
    return [_TapedGroup(part.members, part.leaving) for part in parts if part.members[1:]]


class _TapedGroup:
    def __init__(self, members: Sequence[Node], shared: set[Value]) -> None:
        self.members = members
        self._made = [node.outputs[0] for node in members]
        made = set(self._made)
        self.inputs = list({v: None for node in members for v in node.inputs if v not in made})
        needed = shared | self._read_by_rules(shared)
        self.outputs = [value for value in self._made if value in needed]

    def operator(self) -> Operator:
        run = Evaluator(self.inputs, map(kernel_step, self.members), {}, self.outputs)
        types, is_single = tuple(value.type for value in self.outputs), len(self.outputs) == 1

        def rule(g: Any, y: Any, *inputs: Value) -> list[Value | None]:
            ys, gs = ([y], [g]) if is_single else (y, g)
            values = dict(zip([*self.inputs, *self.outputs], [*inputs, *ys], strict=True))
            return self._chain(values, dict(zip(self.outputs, gs, strict=True)))

        return Operator(
            "group",
            ("*values",),
            lambda *_: types,
            outputs=tuple(f"result{n}" for n in range(len(types))),
            kernel=lambda *tokens: run(tokens)[0] if is_single else run(tokens),
            gradient=rule,
        )

    def _read_by_rules(self, shared: set[Value]) -> set[Value]:
        values, seeded = [*self.inputs, *self._made], [v for v in self._made if v in shared]

        def build(given: list[Value]) -> list[Value | None]:
            gradients = dict(zip(seeded, given[len(values) :], strict=True))
            return self._chain(dict(zip(values, given, strict=False)), gradients)

        formula = GradientFormula([(v.type.sizes, v.dtype) for v in (*values, *seeded)], build)
        part = formula.part({n: g for n, g in enumerate(formula.results) if g is not None})
        return {values[number] for number in part.reads if number < len(values)}

    def _chain(self, values: dict[Value, Value], gradients: dict[Value, Any]) -> list[Value | None]:
        """A member's value that is not given is made again, though only its type is read."""
        for node, made in zip(self.members, self._made, strict=True):
            if made not in values:
                values[made] = node.operator(*map(values.get, node.inputs), **node.attributes)
        for node, made in zip(reversed(self.members), reversed(self._made), strict=True):
            if gradients.get(made) is None or made.dtype.kind != "f":
                continue
            inputs = [values[value] for value in node.inputs]
            terms = input_gradients(node, inputs, [values[made]], [gradients[made]])
            for value, term in zip(node.inputs, terms, strict=True):
                if term is not None:
                    held = gradients.get(value)
                    gradients[value] = term if held is None else held + term
        return [gradients.get(value) for value in self.inputs]
