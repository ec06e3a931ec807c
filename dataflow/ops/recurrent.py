"""Recurrent layers that run over a sequence inside one token."""

from __future__ import annotations

from dataflow.errors import GraphError
from dataflow.graph.node import Node
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.types import TokenType
from dataflow.graph.value import Value
from dataflow.kernels.builder import Builder, Tensor, supports
from dataflow.kernels.numpy import recurrent
from dataflow.ops.rules import Operand, common_size

_MOST_UNROLLED_STEPS = 32
"""Code, and the time to compile it, grow with the steps. Longer sequences stay in NumPy."""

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


def _lower(
    builder: Builder, x: Tensor, w: Tensor, r: Tensor, bias: Tensor, h: Tensor, c: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    from_inputs = builder.map("add", builder.matmul(x, w.transpose()), bias)
    every_h = [h[None][:0]]  # gives the shape when there are no steps
    for step in range(x.shape[0]):
        gates = builder.map("add", from_inputs[step], builder.matmul(h, r.transpose()))
        h, c = _advance(builder, builder.reshape(gates, (h.shape[0], 4, h.shape[1])), c)
        every_h.append(h[None])
    return builder.concatenate(every_h), h, c


def _advance(builder: Builder, gates: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    enter, output, forget = (builder.map("sigmoid", gates[:, gate]) for gate in range(3))
    entering = builder.map("multiply", enter, builder.map("tanh", gates[:, 3]))
    c = builder.map("multiply_add", forget, c, entering)
    return builder.map("multiply", output, builder.map("tanh", c)), c


def _lowerable(node: Node) -> bool:
    x = node.inputs[0]
    return supports("tanh", x.dtype) and (x.shape[0] or 0) <= _MOST_UNROLLED_STEPS


LSTM_SEQUENCE = register(
    Operator(
        "lstm_sequence",
        _PORTS,
        _infer,
        outputs=("y", "h", "c"),
        kernel=recurrent.lstm_sequence,
        lower=_lower,
        lowerable=_lowerable,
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
