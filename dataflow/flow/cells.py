"""Recurrent cells. Each formula is written once, as a step, for streams and for scans alike.

Weights are laid out as in ONNX: gates are stacked along axis 0, as i, o, f, c for an LSTM and as
z, r, h for a GRU. A step takes `projected`, the input's share of the gates, since that does not
depend on the state and can be computed for a whole sequence at once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.flow.memory import Memorize, memorize
from dataflow.graph.meta import meta_operator
from dataflow.graph.names import user_line
from dataflow.graph.node import Value
from dataflow.graph.operator import as_value, constant
from dataflow.graph.types import TokenType

Activation = Callable[[Value], Value]
Recurrence = Value | Callable[[Value, slice], Value]
"""The weights r, or for narrow ones a function from h and some rows to `h @ r[rows].T`."""
_ALL = slice(None)


def _recurrent(h: Value, r: Recurrence, rows: slice = _ALL) -> Value:
    if not isinstance(r, Value):
        return r(h, rows)
    return h @ (r if rows == _ALL else r[rows]).T


def lstm_step(
    projected: Value,
    h: Value,
    c: Value,
    r: Recurrence,
    *,
    peepholes: Value | None = None,
    activations: Sequence[Activation] = (ops.sigmoid, ops.tanh, ops.tanh),
    clip: float | None = None,
    input_forget: bool = False,
) -> tuple[Value, Value]:
    """The next h and c."""
    gate, squash = _clipped(activations[:2], clip)
    enter, leave, forget, candidate = _parts(projected + _recurrent(h, r), 4)
    if peepholes is not None:
        to_enter, to_leave, to_forget = _parts(peepholes, 3)
        enter, forget = enter + to_enter * c, forget + to_forget * c
    entering = gate(enter)
    c = (1 - entering if input_forget else gate(forget)) * c + entering * squash(candidate)
    if peepholes is not None:
        leave = leave + to_leave * c
    return gate(leave) * activations[2](c), c


def gru_step(
    projected: Value,
    h: Value,
    r: Recurrence,
    hidden_bias: Value,
    *,
    activations: Sequence[Activation] = (ops.sigmoid, ops.tanh),
    clip: float | None = None,
    linear_before_reset: bool = False,
) -> Value:
    """The next h. `hidden_bias[3H]` goes with `r`."""
    gate, squash = _clipped(activations, clip)
    edge = 2 * _last_size(projected) // 3
    if linear_before_reset:
        recurrent = _recurrent(h, r) + hidden_bias
        update, reset = _parts(gate(projected[..., :edge] + recurrent[..., :edge]), 2)
        remembered = reset * recurrent[..., edge:]
    else:
        recurrent = _recurrent(h, r, slice(edge)) + hidden_bias[:edge]
        update, reset = _parts(gate(projected[..., :edge] + recurrent), 2)
        remembered = _recurrent(reset * h, r, slice(edge, None)) + hidden_bias[edge:]
    return (1 - update) * squash(projected[..., edge:] + remembered) + update * h


def rnn_step(
    projected: Value,
    h: Value,
    r: Recurrence,
    *,
    activations: Sequence[Activation] = (ops.tanh,),
    clip: float | None = None,
) -> Value:
    """The next h."""
    (squash,) = _clipped(activations, clip)
    return squash(projected + _recurrent(h, r))


@meta_operator
def lstm(
    x: Value, w: Any, r: Any, bias: Any = None, *, h0: Any = None, c0: Any = None
) -> tuple[Value, Value]:
    """One LSTM step for each token `x[..., I]`. It gives h and c, which start at zero.

    `w[4H, I]` and `r[4H, H]` hold the input, output, forget and cell gates. `bias` is `[4H]`, or
    `[8H]` with that of `w` and then that of `r`.
    """
    cell = _Cell("lstm", 4, x, w, r, bias)
    hidden, memory = cell.state("hidden", h0), cell.state("cell", c0)
    h, c = lstm_step(cell.projected(both=True), hidden.previous, memory.previous, cell.r)
    return hidden.feed(h), memory.feed(c)


@meta_operator
def gru(
    x: Value, w: Any, r: Any, bias: Any = None, *, h0: Any = None, linear_before_reset: bool = False
) -> Value:
    """One GRU step for each token `x[..., I]`. It gives h, which starts at zero.

    `w[3H, I]` and `r[3H, H]` hold the update, reset and hidden gates. `bias` is `[3H]`, or `[6H]`
    with that of `w` and then that of `r`. PyTorch's GRU has `linear_before_reset=True`.
    """
    cell = _Cell("gru", 3, x, w, r, bias)
    hidden = cell.state("hidden", h0)
    operands = cell.projected(both=False), hidden.previous, cell.r, cell.hidden_bias()
    return hidden.feed(gru_step(*operands, linear_before_reset=linear_before_reset))


@meta_operator
def rnn(
    x: Value, w: Any, r: Any, bias: Any = None, *, h0: Any = None, activation: Activation = ops.tanh
) -> Value:
    """For each token `x[..., I]`, give h = activation(x @ w.T + h @ r.T + bias), from zero.

    `w` is `[H, I]` and `r` is `[H, H]`. `bias` is `[H]`, or `[2H]` with two that are added.
    """
    if not callable(activation):
        raise GraphError(
            f"rnn ({user_line()}): activation= must be a function of a value, such as ops.relu, "
            f"got {activation!r}"
        )
    cell = _Cell("rnn", 1, x, w, r, bias)
    hidden = cell.state("hidden", h0)
    projected = cell.projected(both=True)
    return hidden.feed(rnn_step(projected, hidden.previous, cell.r, activations=[activation]))


class _Cell:
    """A streaming cell's checked operands."""

    def __init__(self, kind: str, gates: int, x: Any, w: Any, r: Any, bias: Any) -> None:
        self._where, self._x = f"{kind} ({user_line()})", as_value(x)
        if not (self._x.type.shape and self._x.type.is_fixed and self._x.dtype.kind == "f"):
            raise GraphError(
                f"{self._where}: expected x as floats of a fixed shape [..., I], "
                f"got {self._x.type}; declare its shape, and pop a sequence with flow.pop"
            )
        self._w, self.r = self._operand(w), self._operand(r)
        hidden = (self.r.type.shape or (0,))[-1] or 0
        self._rows, self._state_shape = gates * hidden, (*self._x.type.sizes[:-1], hidden)
        self._check("r", self.r, (self._rows, hidden))
        self._check("w", self._w, (self._rows, _last_size(self._x)))
        self._bias = None if bias is None else self._operand(bias)
        if self._bias is not None:
            self._check("bias", self._bias, (self._rows,), (2 * self._rows,))

    def projected(self, *, both: bool) -> Value:
        """With `both`, the bias of `r` is added here too."""
        product = self._x @ self._w.T
        if self._bias is None:
            return product
        if self._bias.size == self._rows:
            return product + self._bias
        own = self._bias[: self._rows]
        return product + (own + self.hidden_bias() if both else own)

    def hidden_bias(self) -> Value:
        if self._bias is None or self._bias.size == self._rows:
            return constant(np.zeros(self._rows, self._x.dtype))
        return self._bias[self._rows :]

    def state(self, name: str, initial: Any) -> Memorize:
        start = self._operand(np.zeros(self._state_shape) if initial is None else initial)
        self._check(f"the initial {name} state", start, self._state_shape)
        return memorize(start, name=name)

    def _operand(self, operand: Any) -> Value:
        """Float weights take the precision of x."""
        if not isinstance(operand, Value):
            return constant(operand, self._x.dtype)
        differs = operand.type.is_array and operand.dtype != self._x.dtype
        return operand.astype(self._x.dtype) if differs and operand.dtype.kind == "f" else operand

    def _check(self, port: str, value: Value, *shapes: tuple[int, ...]) -> None:
        types = [TokenType(shape, self._x.dtype) for shape in shapes]
        if value.type not in types:
            raise GraphError(
                f"{self._where}: expected {' or '.join(map(str, types))} for {port}, got "
                f"{value.type}; stack the gates along axis 0, with no axis for the direction"
            )


def _last_size(x: Value) -> int:
    size = x.shape[-1]
    if size is None:
        raise GraphError(f"expected gates of a fixed width, got {x.type}; fix the weights' shapes")
    return size


def _parts(x: Value, count: int) -> list[Value]:
    width = _last_size(x) // count
    return [x[..., part * width : (part + 1) * width] for part in range(count)]


def _clipped(activations: Sequence[Activation], clip: float | None) -> Sequence[Activation]:
    if clip is None:
        return activations

    def bounded(activation: Activation) -> Activation:
        return lambda x: activation(ops.clip(x, -clip, clip))

    return list(map(bounded, activations))
