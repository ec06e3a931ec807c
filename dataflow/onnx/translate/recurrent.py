"""Recurrent layers: a scan over one of `flow`'s cells, in each direction."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from dataflow import flow, ops
from dataflow.errors import GraphError
from dataflow.flow import cells
from dataflow.graph.folding import fold
from dataflow.graph.node import Value
from dataflow.graph.operator import constant
from dataflow.graph.symbols import dims_of
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.registry import (
    TRANSLATORS,
    moved,
    size_of,
    sizes_of,
    translates,
    unsupported,
)
from dataflow.onnx.translate.stored import product, recurrence
from dataflow.ops.shape import reshaped, spread
from dataflow.ops.varying import arange, check_size

State: TypeAlias = tuple[Value, ...]
Activation: TypeAlias = Callable[[Value], Value]
Products: TypeAlias = tuple[Callable[[Value], Value], cells.Recurrence]
"""With the input's weights, and with the state's."""

_RUNS_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
_PLAIN: dict[str, Activation] = {"relu": ops.relu, "sigmoid": ops.sigmoid, "tanh": ops.tanh}
_BORROWED = {
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "Softplus": {},
    "Softsign": {},
    "ThresholdedRelu": {"alpha": 1.0},
}
"""Activations that are operators too, with their defaults."""


def _activation(node: OnnxNode, name: str, numbers: dict[str, Iterator[float]]) -> Activation:
    """Each takes the next of the `numbers` that it has a use for."""
    kind = name.lower()
    if kind in _PLAIN:
        return _PLAIN[kind]
    if kind in ("affine", "scaledtanh"):
        alpha, beta = next(numbers["alpha"], 1.0), next(numbers["beta"], float(kind != "affine"))
        return lambda x: alpha * x + beta if kind == "affine" else alpha * ops.tanh(beta * x)
    for operator, defaults in _BORROWED.items():
        if operator.lower() == kind:
            chosen = {key: next(numbers[key], default) for key, default in defaults.items()}
            translator: Any = TRANSLATORS[operator]
            return functools.partial(translator, node, **chosen)
    raise unsupported(f"the activation {name!r}")


def _activations(node: OnnxNode, passes: int) -> list[tuple[Activation, ...]]:
    usual, stated = _USUAL[node.operator], node.attributes
    names = stated.get("activations") or usual * passes
    if len(names) < len(usual) * passes:
        raise GraphError(
            f"expected {len(usual) * passes} activations, got {names}; export it again"
        )
    numbers = {key: iter(stated.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    functions = (_activation(node, name, numbers) for name in names)
    return [tuple(next(functions) for _ in usual) for _ in range(passes)]


@attrs.frozen
class _Direction:
    """One direction's weights. `hidden_bias` goes with r."""

    node: OnnxNode
    times_w: Callable[[Value], Value]
    r: cells.Recurrence
    bias: Value
    hidden_bias: Value
    peepholes: Value | None
    activations: Any

    def project(self, x: Value) -> Value:
        """All that does not depend on the state, for every step at once."""
        own_place = self.node.operator == "GRU"
        return self.times_w(x) + (self.bias if own_place else self.bias + self.hidden_bias)

    def step(self, state: State, row: Value) -> State:
        stated = self.node.attributes
        options = {"activations": self.activations, "clip": stated.get("clip")}
        if self.node.operator == "LSTM":
            options |= {"peepholes": self.peepholes, "input_forget": bool(stated["input_forget"])}
            return cells.lstm_step(row, state[0], state[1], self.r, **options)
        if self.node.operator == "GRU":
            options["linear_before_reset"] = bool(stated["linear_before_reset"])
            return (cells.gru_step(row, state[0], self.r, self.hidden_bias, **options),)
        return (cells.rnn_step(row, state[0], self.r, **options),)

    def run(self, x: Value, state: State, live: Value | None, backwards: bool) -> State:
        """Every h, then the last state. Where `live[t]` is false, the state rests and h is 0."""

        def advance(old: State, rows: State) -> tuple[State, Value]:
            new = self.step(old, rows[0])
            if live is None:
                return new, new[0]
            kept = tuple(ops.where(rows[1], a, b) for a, b in zip(new, old, strict=True))
            return kept, ops.where(rows[1], new[0], 0)

        xs = (self.project(x),) if live is None else (self.project(x), live)
        if x.shape[0] == 1:
            last, y = advance(state, tuple(each[0] for each in xs))
            return y[None], *last
        last, ys = flow.scan(advance, state, xs, reverse=backwards, varying_shapes=True)
        if ys.shape[1] is None:  # a loop's results do not show that it keeps the batch's size
            ys = reshaped(ys, (dims_of(x)[0], *dims_of(state[0])))
            last = tuple(reshaped(each, dims_of(state[0])) for each in last)
        return ys, *last


@translates(*_GATES)
def _recurrent(
    node: OnnxNode, x: Value, w: Value, r: Value, *others: Value | None, **stated: Any
) -> Sequence[Value]:
    def products(i: int) -> Products:
        ahead = w[i]
        return lambda x: product(node, x, ahead.T), recurrence(node, r[i])

    return layer(node, products, x, r, *others, **stated)


def layer(
    node: OnnxNode,
    products: Callable[[int], Products],
    x: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    direction: str,
    hidden_size: int | None = None,
    layout: int = 0,
    **_cell_options: Any,
) -> Sequence[Value]:
    """`products` has those of each direction. Only the shape of `r` is read."""
    passes, hidden = _passes(node, direction, x, r, hidden_size), size_of(r, -1)
    x, rows = moved(x, layout, 0), size_of(r, 1)
    given = (h, c) if node.operator == "LSTM" else (h,)
    initial = [_initial(state, x, len(passes), hidden, layout) for state in given]
    b = constant(np.zeros((len(passes), 2 * rows), x.dtype)) if b is None else b
    live, runs = _live(x, lengths), []
    for i, activations in enumerate(_activations(node, len(passes))):
        peeps = None if peepholes is None else peepholes[i]
        weights = _Direction(node, *products(i), b[i, :rows], b[i, rows:], peeps, activations)
        runs.append(weights.run(x, tuple(state[i] for state in initial), live, passes[i]))
    ys, *lasts = zip(*runs, strict=True)
    if live is not None:  # as in onnxruntime, an empty sequence ends in zeros; ONNX does not say
        lasts = [tuple(ops.where(ops.any(live, 0), each, 0) for each in last) for last in lasts]
    return moved(ops.stack(ys, 1), 2 * layout, 0), *(ops.stack(last, layout) for last in lasts)


def _passes(
    node: OnnxNode, direction: str, x: Value, r: Value, hidden_size: int | None
) -> tuple[bool, ...]:
    if direction not in _RUNS_BACKWARDS:
        raise unsupported(f"direction={direction!r}")
    if x.ndim != 3:
        raise GraphError(f"expected X of rank 3, got {x.type}; check the shapes given to the model")
    passes, hidden = _RUNS_BACKWARDS[direction], hidden_size or size_of(r, -1)
    if sizes_of(r) != [len(passes), _GATES[node.operator] * hidden, hidden]:
        raise GraphError(
            f"it is {direction} with hidden_size={hidden_size}, but R is {r.type}; export it again"
        )
    return passes


def _initial(state: Value | None, x: Value, passes: int, hidden: int, layout: int) -> Value:
    if state is None:
        return spread(constant(0, x.dtype), (passes, dims_of(x)[1], hidden))
    ordered = moved(state, layout, 0)
    if not ordered.type.overlaps(attrs.evolve(x.type, shape=(passes, x.shape[1], hidden))):
        raise GraphError(
            f"expected an initial state for {passes} direction(s), a batch of {x.shape[1]} and "
            f"{hidden} units, got {state.type}; check the shapes given to the model"
        )
    return check_size(ordered, 1, dims_of(x)[1], "the batch of its initial state", "like that of X")


def _live(x: Value, lengths: Value | None) -> Value | None:
    """Whether each step lies within each sequence, as [step, batch, 1]. None if all do."""
    if lengths is None:
        return None
    steps, stated = dims_of(x)[0], fold(lengths)
    if stated is not None and isinstance(steps, int) and (stated == steps).all():
        return None
    return lengths[:, None] > arange(steps, lengths.dtype)[:, None, None]
