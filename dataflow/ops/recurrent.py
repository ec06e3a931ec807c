"""Recurrent layers that run over a sequence inside one token."""

from __future__ import annotations

from dataflow.errors import GraphError
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.types import TokenType
from dataflow.graph.value import Value
from dataflow.kernels.numpy import recurrent
from dataflow.ops.rules import Operand, common_size

_PORTS = ("x", "w", "r", "bias", "h", "c")
_RANKS = (3, 2, 2, 1, 2, 2)
_LAYOUT = "give x[T, B, I], w[4H, I], r[4H, H], bias[4H], h[B, H] and c[B, H], of one float dtype"


def _infer(*types: TokenType) -> tuple[TokenType, ...]:
    for port, type_, rank in zip(_PORTS, types, _RANKS, strict=True):
        if len(type_.dims) != rank or type_.dtype.kind != "f":
            raise GraphError(f"expected floats of rank {rank} for {port}, got {type_}; {_LAYOUT}")
    x, w, r, _, h, c = (type_.dims for type_ in types)
    batch, width = common_size(x[1], h[0], c[0]), common_size(w[1], x[2])
    hidden = common_size(r[1], h[1], c[1])
    gates = None if hidden is None else 4 * hidden
    state = (batch, hidden)
    shapes = [(x[0], batch, width), (gates, width), (gates, hidden), (gates,), state, state]
    dtype = types[0].dtype
    for port, type_, shape in zip(_PORTS, types, shapes, strict=True):
        if not type_.overlaps(expected := TokenType(shape, dtype)):
            raise GraphError(f"expected {expected} for {port}, got {type_}; {_LAYOUT}")
    return TokenType((x[0], *state), dtype), TokenType(state, dtype), TokenType(state, dtype)


LSTM_SEQUENCE = register(
    Operator(
        "lstm_sequence", _PORTS, _infer, outputs=("y", "h", "c"), kernel=recurrent.lstm_sequence
    )
)


def lstm_sequence(
    x: Operand,
    w: Operand,
    r: Operand,
    bias: Operand,
    h: Operand,
    c: Operand,
    *,
    name: str | None = None,
) -> tuple[Value, Value, Value]:
    """Run an LSTM forwards over `x[T, B, I]`, giving every h, the last h and the last c.

    `w[4H, I]`, `r[4H, H]` and `bias[4H]` hold the input, output, forget and cell gates, in order.
    """
    y, last_h, last_c = LSTM_SEQUENCE.apply((x, w, r, bias, h, c), {}, name).outputs
    return y, last_h, last_c
