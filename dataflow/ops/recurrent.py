"""Recurrent layers that run over a sequence inside one token. `cells` has their formulas."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.node import Node
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.types import Shape, TokenType
from dataflow.graph.value import Value
from dataflow.kernels.builder import Builder, Tensor, supports
from dataflow.kernels.numpy.activations import sigmoid
from dataflow.ops import cells
from dataflow.ops.rules import Operand, common_size, listed
from dataflow.ops.terms import Term

_MOST_UNROLLED_STEPS = 128
"""Code, and the time to compile it, grow with the steps. Longer sequences stay in NumPy."""

_ON_ARRAYS = cells.Activations(sigmoid, np.tanh, np.tanh)
_ON_TERMS = cells.Activations(
    lambda x: x.map("sigmoid"), lambda x: x.map("tanh"), lambda x: x.map("tanh")
)


@attrs.frozen
class _Layer:
    """Its ports are x, w, r and bias, then its `vectors`, then its `state`."""

    step: Callable[..., tuple[Any, ...]]
    gates: int
    vectors: tuple[str, ...]
    state: tuple[str, ...]

    @property
    def layout(self) -> dict[str, tuple[str, ...]]:
        """The axes of each port, by the letters that messages use."""
        rows = f"{self.gates}H"
        common = {"x": ("T", "B", "I"), "w": (rows, "I"), "r": (rows, "H"), "bias": (rows,)}
        return common | dict.fromkeys(self.vectors, ("H",)) | dict.fromkeys(self.state, ("B", "H"))

    def infer(self, *types: TokenType, **_: Any) -> tuple[TokenType, ...]:
        ports = list(zip(self.layout, self.layout.values(), types, strict=True))
        remedy = "give " + listed([f"{port}[{', '.join(axes)}]" for port, axes, _ in ports])
        remedy += ", of one float dtype"
        sizes: dict[str, int | None] = {}
        for port, axes, type_ in ports:
            if len(type_.dims) != len(axes) or type_.dtype.kind != "f":
                raise GraphError(
                    f"expected floats of rank {len(axes)} for {port}, got {type_}; {remedy}"
                )
        for _, axes, type_ in (*ports[1:4], ports[0], *ports[4:]):
            sizes |= {
                a: common_size(sizes.get(a), n) for a, n in zip(axes, type_.dims, strict=True)
            }
        sizes[f"{self.gates}H"] = sizes["H"] and self.gates * sizes["H"]

        def typed(axes: Sequence[str]) -> TokenType:
            shape: Shape = tuple(sizes[axis] for axis in axes)
            return TokenType(shape, types[0].dtype)

        for port, axes, type_ in ports:
            if not type_.overlaps(typed(axes)):
                raise GraphError(f"expected {typed(axes)} for {port}, got {type_}; {remedy}")
        return typed("TBH"), *(typed("BH") for _ in self.state)

    def sweep(
        self, activations: cells.Activations, operands: Sequence[Any], options: dict[str, Any]
    ) -> tuple[list[Any], Sequence[Any]]:
        """Every h, after an empty slice that gives their shape, and the last state."""
        x, w, r, bias, *rest = operands
        vectors, state = rest[: len(self.vectors)], tuple(rest[len(self.vectors) :])
        projected, every_h = x @ w.T + bias, [state[0][None][:0]]
        for step in range(x.shape[0]):
            state = self.step(activations, projected[step], r, *vectors, *state, **options)
            every_h.append(state[0][None])
        return every_h, state

    def kernel(self, *operands: Any, **options: Any) -> tuple[Any, ...]:
        every_h, state = self.sweep(_ON_ARRAYS, [*map(np.asarray, operands)], options)
        return np.concatenate(every_h), *state

    def lower(self, builder: Builder, *operands: Tensor, **options: Any) -> tuple[Tensor, ...]:
        every_h, state = self.sweep(_ON_TERMS, [Term(builder, x) for x in operands], options)
        return builder.concatenate([h.tensor for h in every_h]), *(each.tensor for each in state)


def _lowerable(node: Node) -> bool:
    x = node.inputs[0]
    return supports("tanh", x.dtype) and (x.shape[0] or 0) <= _MOST_UNROLLED_STEPS


def _define(name: str, layer: _Layer) -> Operator:
    return register(
        Operator(
            name,
            tuple(layer.layout),
            layer.infer,
            outputs=("y", *layer.state),
            kernel=layer.kernel,
            lower=layer.lower,
            lowerable=_lowerable,
        )
    )


RNN_SEQUENCE = _define("rnn_sequence", _Layer(cells.rnn_step, 1, (), ("h",)))
GRU_SEQUENCE = _define("gru_sequence", _Layer(cells.gru_step, 3, ("candidate_bias",), ("h",)))
LSTM_SEQUENCE = _define("lstm_sequence", _Layer(cells.lstm_step, 4, (), ("h", "c")))


def rnn_sequence(*operands: Operand, name: str | None = None) -> tuple[Value, ...]:
    """From `x[T, B, I]`, w, r, bias and h to every h and the last h of a tanh RNN."""
    return RNN_SEQUENCE.apply(operands, {}, name).outputs


def gru_sequence(
    *operands: Operand, linear_before_reset: bool, name: str | None = None
) -> tuple[Value, ...]:
    """From `x[T, B, I]`, w, r, bias, candidate_bias and h to every h and the last h of a GRU."""
    return GRU_SEQUENCE.apply(operands, {"linear_before_reset": linear_before_reset}, name).outputs


def lstm_sequence(*operands: Operand, name: str | None = None) -> tuple[Value, ...]:
    """From `x[T, B, I]`, w, r, bias, h and c to every h, the last h and the last c of an LSTM."""
    return LSTM_SEQUENCE.apply(operands, {}, name).outputs
