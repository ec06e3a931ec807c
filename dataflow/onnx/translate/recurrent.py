"""Recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.operator import constant
from dataflow.graph.value import Value
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.registry import integers, size_of, translates, unsupported
from dataflow.ops.recurrent import gru_sequence, lstm_sequence

_RUNS_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_LSTM_ACTIVATIONS = ("sigmoid", "tanh", "tanh")


@translates("LSTM")
def _lstm(
    node: OnnxNode,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    direction: str,
    activations: Sequence[str] = (),
    hidden_size: int | None = None,
    layout: int = 0,
) -> Sequence[Value]:
    passes, hidden = _passes(direction, r, hidden_size), size_of(r, -1)
    if activations and tuple(map(str.lower, activations)) != _LSTM_ACTIVATIONS * len(passes):
        raise unsupported(f"activations={list(activations)}")
    if peepholes is not None:
        raise unsupported("the peephole input P")
    x = _swap_leading(x) if layout else x
    if lengths is not None and set(integers("sequence_lens", lengths)) != {x.shape[0]}:
        raise unsupported("sequence_lens that differ from the length of X")
    h, c = (_initial(state, x, len(passes), hidden, layout) for state in (h, c))
    b = constant(np.zeros((len(passes), 8 * hidden), x.dtype)) if b is None else b
    runs = []
    for i, backwards in enumerate(passes):
        bias = b[i, : 4 * hidden] + b[i, 4 * hidden :]
        y, *last = lstm_sequence(ops.flip(x, 0) if backwards else x, w[i], r[i], bias, h[i], c[i])
        runs.append((ops.flip(y, 0) if backwards else y, *last))
    ys, hs, cs = zip(*runs, strict=True)
    if layout:
        return ops.transpose(ops.stack(ys, 1), (2, 0, 1, 3)), ops.stack(hs, 1), ops.stack(cs, 1)
    return ops.stack(ys, 1), ops.stack(hs), ops.stack(cs)


def _passes(direction: str, r: Value, hidden_size: int | None) -> tuple[bool, ...]:
    if direction not in _RUNS_BACKWARDS:
        raise unsupported(f"direction={direction!r}")
    passes = _RUNS_BACKWARDS[direction]
    if r.ndim != 3 or r.shape[0] != len(passes) or hidden_size not in (None, r.shape[2]):
        raise GraphError(
            f"it is {direction} with hidden_size={hidden_size}, but R is {r.type}; export it again"
        )
    return passes


def _initial(state: Value | None, x: Value, passes: int, hidden: int, layout: int) -> Value:
    if state is None:
        return constant(np.zeros((passes, size_of(x, 1), hidden), x.dtype))
    ordered = _swap_leading(state) if layout else state
    if ordered.shape[0] != passes:
        raise GraphError(
            f"expected an initial state for {passes} direction(s), got {state.type}; "
            "check the shapes given to the model"
        )
    return ordered


def _swap_leading(x: Value) -> Value:
    return ops.transpose(x, (1, 0, 2))


@translates("GRU")
def _gru(
    node: OnnxNode,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: None = None,
    h: Value | None = None,
    *,
    direction: str,
    linear_before_reset: int,
    hidden_size: int | None = None,
) -> Sequence[Value]:
    passes, hidden = _passes(direction, r, hidden_size), size_of(r, -1)
    if lengths is not None:
        raise unsupported("sequence_lens")
    h = _initial(h, x, len(passes), hidden, 0)
    b = constant(np.zeros((len(passes), 6 * hidden), x.dtype)) if b is None else b
    runs = []
    for i, backwards in enumerate(passes):
        bias = b[i, : 3 * hidden] + ops.pad(b[i, 3 * hidden : 5 * hidden], (0, hidden))
        y, last = gru_sequence(
            ops.flip(x, 0) if backwards else x,
            w[i],
            r[i],
            bias,
            b[i, 5 * hidden :],
            h[i],
            linear_before_reset=bool(linear_before_reset),
        )
        runs.append((ops.flip(y, 0) if backwards else y, last))
    ys, hs = zip(*runs, strict=True)
    return ops.stack(ys, 1), ops.stack(hs)
