"""One step of each recurrent cell, in ONNX's layout of gates.

The formulas use only Python's operators and the `Activations` that they are given, so one text
serves a graph's values, NumPy's arrays and native terms. Each takes `projected`, which is
`x @ w.T + bias` and can be computed for all steps at once, and returns the new state, h first.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from dataflow.ops import elementwise


@attrs.frozen
class Activations:
    gate: Callable[[Any], Any]
    candidate: Callable[[Any], Any]
    output: Callable[[Any], Any]


ON_VALUES = Activations(elementwise.sigmoid, elementwise.tanh, elementwise.tanh)


def _gates(joined: Any, count: int, hidden: int) -> list[Any]:
    return [joined[..., gate * hidden : (gate + 1) * hidden] for gate in range(count)]


def rnn_step(activations: Activations, projected: Any, r: Any, h: Any) -> tuple[Any]:
    return (activations.candidate(projected + h @ r.T),)


def gru_step(
    activations: Activations,
    projected: Any,
    r: Any,
    candidate_bias: Any,
    h: Any,
    *,
    linear_before_reset: bool,
) -> tuple[Any]:
    """The rows of `r[3H, H]` are the update, reset and candidate gates.

    `candidate_bias[H]` is added to the candidate's product with h. PyTorch, and Keras by default,
    apply the reset gate after that, which is `linear_before_reset`.
    """
    hidden = r.shape[-1]
    both = 2 * hidden
    recurrent = h @ (r if linear_before_reset else r[:both]).T
    gates = activations.gate(projected[..., :both] + recurrent[..., :both])
    update, reset = _gates(gates, 2, hidden)
    if linear_before_reset:
        remembered = reset * (recurrent[..., both:] + candidate_bias)
    else:
        remembered = (reset * h) @ r[both:].T + candidate_bias
    candidate = activations.candidate(projected[..., both:] + remembered)
    return (candidate + update * (h - candidate),)


def lstm_step(
    activations: Activations,
    projected: Any,
    r: Any,
    h: Any,
    c: Any,
    *,
    peepholes: Any = None,
    input_forget: bool = False,
) -> tuple[Any, Any]:
    """The rows of `r[4H, H]` are the input, output, forget and candidate gates.

    `peepholes[3H]` let the first three see c. With `input_forget`, forget is 1 less input.
    """
    hidden = r.shape[-1]
    enter, output, forget, candidate = _gates(projected + h @ r.T, 4, hidden)
    if peepholes is not None:
        to_enter, to_output, to_forget = _gates(peepholes, 3, hidden)
        enter, forget = enter + to_enter * c, forget + to_forget * c
    entering = activations.gate(enter)
    kept = 1 - entering if input_forget else activations.gate(forget)
    c = kept * c + entering * activations.candidate(candidate)
    if peepholes is not None:
        output = output + to_output * c
    return activations.gate(output) * activations.output(c), c
