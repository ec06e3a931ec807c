"""`Tape`: it watches one stream, and takes gradients back through what it saw."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from dataflow.actors.observer import Observer
from dataflow.autodiff.backward import Pass
from dataflow.autodiff.records import (
    History,
    Layout,
    Leaf,
    Link,
    Record,
    check_way_back,
    is_real,
    layout_of,
)
from dataflow.autodiff.watching import Watch
from dataflow.errors import InputError, UsageError, choices
from dataflow.graph.graph import Graph
from dataflow.graph.types import Array, type_of
from dataflow.graph.value import Value
from dataflow.streams.core import StreamCore

Names: TypeAlias = str | Iterable[str]
Gradients: TypeAlias = dict[str, Any]
"""By name: a list of tokens for an input, and an array for a parameter."""


class Tape:
    """Records a stream that is opened with `tapes=[tape]`.

    `wrt` names the inputs and parameters that gradients may be asked for. By default it is all
    those of floats. Work that depends on none of them leaves no record.
    """

    def __init__(self, wrt: Names | None = None) -> None:
        self._wrt = None if wrt is None else listed("wrt=", wrt)
        self._history = History()
        self._stream: Watch | None = None
        self._variables: dict[str, _Variable] = {}
        self._outputs: dict[str, _Output] = {}

    def backward(
        self,
        of: Names = "loss",
        wrt: Names | None = None,
        *,
        seed: Any = None,
        keep: bool = False,
        tapes: Sequence[Tape] = (),
    ) -> Gradients:
        """The gradients of the sum of the tokens that output `of` has delivered since `unchain`.

        `seed` weights them: one number, or a number or an array for each token. With several
        outputs it is a dict by name. Records are freed as they are used, unless `keep` is set.

        Other `tapes` on the stream record this pass. Each gradient becomes an output of theirs,
        named like `"dloss/dw"`, so that their own `backward` gives second derivatives.
        """
        if self._stream is None:
            raise UsageError("this tape has watched nothing; open a stream with tapes=[tape]")
        names, variables = listed("of=", of), self._chosen(wrt)
        outer = self._outer(tapes)
        seeds = [pair for name in names for pair in self._seeds(name, _seed_of(name, names, seed))]
        goals = sum(variable.bit for variable in variables.values())
        if self._history.has_barriers:
            check_way_back((link[0] for link, _ in seeds), goals)
        backward = Pass(goals, [tape._history for tape in outer], keep=keep)
        backward.run(seeds)
        results: Gradients = {}
        for name, variable in variables.items():
            tokens = variable.gradients(backward)
            for tape in outer:
                output = tape._outputs[f"d{'+'.join(names)}/d{name}"] = _Output(None)
                output.extend(tape._history, tokens)
            copies = [np.array(token) for token in tokens]
            results[name] = copies[0] if variable.is_parameter else copies
        return results

    def unchain(self) -> None:
        """Forget all that has happened. The stream keeps its state, which now counts as given."""
        if self._stream is not None:
            self._stream.forget(self._history)
        for variable in self._variables.values():
            variable.forget()
        self._outputs = {
            n: _Output(o.value) for n, o in self._outputs.items() if o.value is not None
        }

    def __repr__(self) -> str:
        return f"<Tape for {list(self._variables) or self._wrt or 'all that is floats'}>"

    def _watch(self, core: StreamCore) -> Observer:
        if self._stream is not None:
            raise UsageError("a tape watches one stream, once; make a new df.Tape for each")
        graph = core.plan.graph
        chosen = differentiable(graph, self._wrt)
        self._variables = {n: _Variable(v, 1 << bit) for bit, (n, v) in enumerate(chosen.items())}
        self._outputs = {name: _Output(value) for name, value in graph.outputs.items()}
        shared = next((each for each in core.network.observers if isinstance(each, Watch)), None)
        self._stream = shared or Watch(core)
        self._stream.join(self)
        return Observer() if shared else self._stream

    def _accept(self, name: str, tokens: Sequence[Any]) -> None:
        if variable := self._variables.get(name):
            for token in tokens:
                self._history.add(token, (variable.grow(layout_of(token)), 0))

    def _supply(self, name: str, token: Any) -> None:
        if variable := self._variables.get(name):
            self._history.add(token, (variable.leaves[0][0], 0))

    def _deliver(self, name: str, tokens: Sequence[Any]) -> None:
        self._outputs[name].extend(self._history, tokens)

    def _chosen(self, wrt: Names | None) -> dict[str, _Variable]:
        for name in (names := self._variables if wrt is None else listed("wrt=", wrt)):
            if name not in self._variables:
                raise InputError(
                    f"wrt= names {name!r}, which this tape does not follow; add it to "
                    f"df.Tape(wrt=...), or {choices(name, self._variables)}"
                )
        return {name: self._variables[name] for name in names}

    def _outer(self, tapes: Sequence[Tape]) -> list[Tape]:
        if not isinstance(tapes, Sequence) or not all(isinstance(each, Tape) for each in tapes):
            raise UsageError(f"tapes= takes a list of df.Tape, got {tapes!r}")
        if any(tape is self or tape._stream is not self._stream for tape in tapes):
            raise UsageError(
                "a backward pass can be recorded only by other tapes on the same stream; "
                "open it with tapes=[inner, outer], and call inner.backward(tapes=[outer])"
            )
        return list(dict.fromkeys(tapes))

    def _seeds(self, name: str, seed: Any) -> Iterator[tuple[Link, Array]]:
        if name not in self._outputs:
            raise InputError(
                f"of= names {name!r}, which is no output; {choices(name, self._outputs)}"
            )
        output = self._outputs[name]
        where = f"output {name!r}" + (
            "" if output.value is None else f", from {output.value.node},"
        )
        if output.refused is not None:
            raise InputError(f"{where} gives {output.refused}; only floats have gradients")
        weights = _weights(where, seed, len(output.tokens))
        for number, ((link, layout), weight) in enumerate(zip(output.tokens, weights, strict=True)):
            filled = _filled(f"{where} at token {number}", weight, layout)
            if link is not None:
                yield link, filled


class _Variable:
    """One `wrt`. An input has a leaf for each token, and a parameter one for all its values."""

    def __init__(self, value: Value, bit: int) -> None:
        self._leaf, self.bit = Leaf(value.node), bit
        self.is_parameter = value.node.is_producer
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


class _Output:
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


def listed(keyword: str, names: Names) -> list[str]:
    given = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not given or not all(isinstance(name, str) for name in given):
        raise InputError(f"{keyword} takes a name or a list of names, got {names!r}")
    return list(dict.fromkeys(map(str, given)))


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


def _seed_of(name: str, names: Sequence[str], seed: Any) -> Any:
    if seed is None or (len(names) == 1 and not isinstance(seed, Mapping)):
        return seed
    if not isinstance(seed, Mapping) or not seed.keys() <= set(names):
        got = list(seed) if isinstance(seed, Mapping) else type(seed).__name__
        raise InputError(f"seed= must be a dict by the names in of=, {list(names)}, got {got}")
    return seed.get(name)


def _weights(where: str, seed: Any, count: int) -> Sequence[Any]:
    if not isinstance(seed, Iterable) or getattr(seed, "ndim", None) == 0:
        return [1 if seed is None else seed] * count
    if len(weights := list(seed)) != count:
        raise InputError(
            f"{where} has {count} token(s) on the tape, but seed= has {len(weights)}; give a list "
            "with a number or an array for each, such as [array] for one"
        )
    return weights


def _filled(where: str, weight: Any, layout: Layout) -> Array:
    try:
        array = np.asarray(weight)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" or array.shape not in ((), layout[0]):
        got = type_of(array) if type_of(array).is_array else type(weight).__name__
        raise InputError(
            f"{where} takes as its seed a number or an array of shape {layout[0]}, got {got}"
        )
    return np.full(layout[0], array, layout[1])
