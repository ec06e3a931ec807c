"""The ends of a tape's paths: the outputs where gradients start, and each `wrt`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from dataflow.autodiff.backward import Pass
from dataflow.autodiff.records import History, Layout, Leaf, Link, Record, is_real, layout_of
from dataflow.errors import InputError, choices
from dataflow.graph.graph import Graph
from dataflow.graph.node import Value
from dataflow.graph.types import Array, type_of


@attrs.define
class Ends:
    """What a stream tells one tape of the tokens at its ports."""

    history: History = attrs.Factory(History)
    variables: dict[str, Variable] = attrs.Factory(dict)
    outputs: dict[str, Output] = attrs.Factory(dict)

    @classmethod
    def of(cls, graph: Graph, wrt: Sequence[str] | None) -> Ends:
        chosen = enumerate(differentiable(graph, wrt).items())
        return cls(
            variables={name: Variable(value, 1 << bit) for bit, (name, value) in chosen},
            outputs={name: Output(value) for name, value in graph.outputs.items()},
        )

    def note_input(self, name: str, tokens: Sequence[Any]) -> None:
        if variable := self.variables.get(name):
            for token in tokens:
                self.history.add(token, (variable.grow(layout_of(token)), 0))

    def note_parameter(self, name: str, token: Any) -> None:
        if variable := self.variables.get(name):
            self.history.add(token, (variable.leaves[0][0], 0))

    def note_output(self, name: str, tokens: Sequence[Any]) -> None:
        self.outputs[name].extend(self.history, tokens)

    def note_gradient(self, name: str, tokens: Sequence[Array]) -> None:
        """An inner tape's result becomes an output."""
        self.outputs[name] = Output(None)
        self.note_output(name, tokens)

    def forget(self) -> None:
        self.history.clear()
        for variable in self.variables.values():
            variable.forget()
        self.outputs = {n: Output(o.value) for n, o in self.outputs.items() if o.value is not None}


class Variable:
    """One `wrt`. An input has a leaf for each token, and a parameter one for all its values."""

    def __init__(self, value: Value, bit: int) -> None:
        self._leaf, self.bit = Leaf(value.node), bit
        self.is_parameter = value.node.is_static
        self.leaves: list[tuple[Record, Layout]] = []
        if self.is_parameter:
            self.grow((value.type.sizes, value.dtype))

    def grow(self, layout: Layout) -> Record:
        self.leaves.append((self._leaf.record(self.bit), layout))
        return self.leaves[-1][0]

    def forget(self) -> None:
        del self.leaves[self.is_parameter :]

    def gradients(self, backward: Pass) -> list[Array]:
        found = ((backward.gradient(leaf), layout) for leaf, layout in self.leaves)
        return [np.zeros(*layout) if token is None else token for token, layout in found]


class Output:
    """What an output has delivered. With no `value`, it is a gradient from an inner tape."""

    def __init__(self, value: Value | None) -> None:
        self.value = value
        self.tokens: list[tuple[Link | None, Layout]] = []
        self.refused = None if value is None or _may_be_real(value) else value.type

    def extend(self, history: History, tokens: Sequence[Any]) -> None:
        for token in tokens if self.refused is None else ():
            if is_real(token):
                self.tokens.append((history.find(token), layout_of(token)))
            else:
                self.refused = type_of(token)


def differentiable(graph: Graph, wrt: Sequence[str] | None) -> dict[str, Value]:
    """The inputs and parameters of these names, or all that are floats."""
    ports = {**graph.inputs, **graph.parameters}
    floats = {n: v for n, v in ports.items() if v.type.is_array and v.dtype.kind == "f"}
    if not (floats or wrt):
        raise InputError(f"graph {graph.name!r} has no input or parameter of floats; declare one")
    for name in wrt or ():
        if name not in ports:
            raise InputError(
                f"wrt= names {name!r}, which is no input or parameter of graph {graph.name!r}; "
                + choices(name, floats)
            )
        if name not in floats:
            raise InputError(
                f"wrt= names {ports[name].node}, which is {ports[name].type}; only floats have "
                "gradients, so declare it with a float dtype or leave it out"
            )
    return floats if wrt is None else {name: floats[name] for name in wrt}


def _may_be_real(value: Value) -> bool:
    return value.dtype is object or (value.type.is_array and value.dtype.kind == "f")
