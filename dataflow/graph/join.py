"""Merge points, at which separately built graphs are joined."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import MappingProxyType

import numpy as np

from dataflow.errors import GraphError, choices
from dataflow.graph.edit import is_port
from dataflow.graph.names import NameScope, Namespace, new_label
from dataflow.graph.nesting import Nesting
from dataflow.graph.node import NodeSet
from dataflow.graph.ports import Ports
from dataflow.graph.sample_rates import expect_rate
from dataflow.graph.value import Value


class Joins(Nesting):
    @property
    def merge_points(self) -> Mapping[str, Value]:
        """The value at each merge point, by name."""
        return MappingProxyType(self._merge_points)

    def merge_point(self, name: str, value: Value) -> None:
        """Name a value, so that `join` connects another graph's input of that name to it."""
        with self._editing("merge_point"):
            self._check_unused("merge point", name, self._merge_points)
            self._merge_points[name] = self._adopt(value)

    def move_merge_point(self, name: str, value: Value) -> None:
        """Point a merge point at another value. Graphs that are joined already stay as they are."""
        with self._editing("move_merge_point"):
            if name not in self._merge_points:
                raise self._unknown("merge point", name, self._merge_points)
            self._merge_points[name] = self._adopt(value)

    def join(
        self,
        other: Ports,
        *,
        new_inputs: Iterable[str] = (),
        outputs: bool = True,
        name: str | None = None,
    ) -> dict[str, Value]:
        """Add a copy of another graph, and return the values of its outputs.

        Each of its inputs reads the merge point of that name, but for `new_inputs`, which become
        inputs here. A parameter of the same name and default is shared, and a merge point of the
        same name stays as it is here. With `name`, its nodes become a meta-operator.
        """
        with self._editing("join"):
            if not isinstance(other, Ports):
                raise GraphError(f"expected a df.Graph, got {type(other).__name__}")
            guest = other.copy()
            self._take_loop(guest)
            fresh = {new_inputs} if isinstance(new_inputs, str) else set(new_inputs)
            moves = self._meet(guest, fresh) | self._shared_parameters(guest)
            self._take_ports(guest, fresh, moves, outputs)
            self._take_nodes(guest, moves, name)
            for port, rate in guest.input_rates.items():
                if port not in fresh:
                    expect_rate(self._merge_points[port], rate, needed_by=f"its input {port!r}")
        return {port: moves.get(value, value) for port, value in guest.outputs.items()}

    def _take_loop(self, guest: Ports) -> None:
        if self.loop and guest.loop and self.loop != guest.loop:
            raise GraphError(f"it needs {self.loop}, but graph {guest.name!r} needs {guest.loop}")
        self.loop = self.loop or guest.loop

    def _meet(self, guest: Ports, fresh: set[str]) -> dict[Value, Value]:
        if port := min(fresh - guest.inputs.keys(), default=None):
            raise GraphError(
                f"new_inputs: there is no input {port!r}; {choices(port, guest.inputs)}"
            )
        moves = {}
        for port, value in guest.inputs.items():
            if port in fresh:
                continue
            if port not in self._merge_points:
                raise GraphError(
                    f"there is no merge point {port!r} for {value.node} of graph {guest.name!r}; "
                    f"{choices(port, self._merge_points)}. If it is to be an input of the joined "
                    "graph, list it in new_inputs="
                )
            moves[value] = met = self._merge_points[port]
            if not value.type.admits(met.type):
                raise GraphError(
                    f"{value.node} of graph {guest.name!r} takes {value.type}, but merge point "
                    f"{port!r} is {met.type}, from {met.node}; convert it, and move the merge point"
                )
        return moves

    def _shared_parameters(self, guest: Ports) -> dict[Value, Value]:
        return {
            theirs: ours
            for port, theirs in guest.parameters.items()
            if (ours := self._parameters.get(port)) is not None
            and ours.type == theirs.type
            and np.array_equal(ours.node.attributes["default"], theirs.node.attributes["default"])
        }

    def _take_ports(
        self, guest: Ports, fresh: set[str], moves: Mapping[Value, Value], outputs: bool
    ) -> None:
        for port, value in guest.inputs.items():
            if port in fresh:
                self._check_unused("input", port, self._inputs, self._parameters)
                self._inputs[port] = value
        self._input_rates |= {port: n for port, n in guest.input_rates.items() if port in fresh}
        for port, value in guest.parameters.items():
            if value not in moves:
                self._check_unused("parameter", port, self._inputs, self._parameters)
                self._parameters[port] = value
        for port, value in guest._merge_points.items():
            self._merge_points.setdefault(port, moves.get(value, value))
        if outputs:
            for port, value in guest.outputs.items():
                self._check_unused("output", port, self._outputs)
                self._outputs[port] = moves.get(value, value)
            self._output_rates |= guest.output_rates

    def _take_nodes(self, guest: Ports, moves: Mapping[Value, Value], name: str | None) -> None:
        merged = {value.node for value in moves}
        nodes = [node for node in guest.nodes if node not in merged]
        outermost = dict.fromkeys(node.label.outermost for node in nodes if not is_port(node))
        if name is None:
            # Numbering comes first, so that no numbered name takes the place of a chosen one.
            Namespace(set(self._members.names.taken)).admit_all(outermost)
        else:
            scope = NameScope(new_label("join", name))
            for label in outermost:
                label.scope = scope
        rewired = [node for node in nodes if any(value in moves for value in node.inputs)]
        for node in nodes:
            node.owner = NodeSet()
            node.inputs = tuple(moves.get(value, value) for value in node.inputs)
        for node in nodes:
            self._members.add(node)
        self._settle(rewired)
