"""SGD, Adam and clipping. An optimiser holds the weights, and each `step` returns new ones."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from dataflow.errors import InputError, choices
from dataflow.graph.tokens import conform
from dataflow.graph.types import Array, TokenType, type_of
from dataflow.kernels.subnormals import keeps_subnormals

_WIDE = np.dtype(np.float64)
"""The square of a float32 gradient need not fit float32."""


class _Optimizer:
    def __init__(self, weights: Mapping[str, Any], learning_rate: float, decay: float) -> None:
        if not isinstance(weights, Mapping) or not weights:
            raise InputError(
                f"expected the starting weights in a dict by name, got {weights!r:.80}"
            )
        self._weights = {name: _floats(name, each) for name, each in weights.items()}
        self._states: dict[str, Any] = {}
        self._decay = _checked("weight_decay=", decay)
        self.learning_rate = learning_rate

    @property
    def learning_rate(self) -> float:
        """The size of a step. It may be set between steps."""
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, number: float) -> None:
        self._learning_rate = _checked("learning_rate", number)

    @property
    def weights(self) -> dict[str, Array]:
        """The weights as they are now, for `stream.set`, `supervisor.set` or `parameters=`."""
        return dict(self._weights)

    @keeps_subnormals
    def step(self, gradients: Mapping[str, Any]) -> dict[str, Array]:
        """Move the weights that have a gradient here, and return all. A refusal changes nothing."""
        _check_dict(gradients)
        moves = {name: self._moved(name, self._conformed(name, g)) for name, g in gradients.items()}
        for name, move in moves.items():
            self._weights[name], self._states[name] = move
        return self.weights

    def _conformed(self, name: str, gradient: Any) -> Array:
        if name not in self._weights:
            raise InputError(
                f"got a gradient for {name!r}, which is not among the optimiser's weights; "
                f"narrow wrt=, or {choices(name, self._weights)}"
            )
        wide = TokenType(self._weights[name].shape, _WIDE)
        array: Array = conform(f"the gradient of {name!r}", wide, gradient)
        _check_finite(name, array)
        return array

    def _moved(self, name: str, gradient: Array) -> tuple[Array, Any]:
        """The weight and its state after a step."""
        weight = self._weights[name]
        try:
            with np.errstate(over="raise"):
                direction, state = self._direction(gradient, self._states.get(name))
                change = self._learning_rate * (direction + self._decay * weight.astype(_WIDE))
                moved = np.asarray(weight - change).astype(weight.dtype)
        except FloatingPointError:
            raise InputError(
                f"the step for {name!r} overflows {weight.dtype}, which would ruin the weights; "
                "use df.clip_gradients, or lower the learning rate"
            ) from None
        return conform(name, type_of(weight), moved), state

    def _direction(self, gradient: Array, state: Any) -> tuple[Any, Any]:
        """Where to go against, and the next state. A weight's first state is None."""
        raise NotImplementedError


class SGD(_Optimizer):
    """Gradient descent from `weights`.

    Each step also shrinks a weight by `learning_rate * weight_decay` of it.
    """

    def __init__(
        self,
        weights: Mapping[str, Any],
        learning_rate: float,
        *,
        momentum: float = 0,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(weights, learning_rate, weight_decay)
        self._momentum = _checked("momentum=", momentum, below=1)

    def _direction(self, gradient: Array, state: Any) -> tuple[Any, Any]:
        velocity = gradient if state is None else self._momentum * state + gradient
        return velocity, velocity


class Adam(_Optimizer):
    """Adam, from `weights`.

    Each step also shrinks a weight by `learning_rate * weight_decay` of it, as in AdamW.
    """

    def __init__(
        self,
        weights: Mapping[str, Any],
        learning_rate: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(weights, learning_rate, weight_decay)
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise InputError(f"betas= must be two numbers such as (0.9, 0.999), got {betas!r}")
        self._betas = [_checked("each of betas=", beta, below=1) for beta in betas]
        self._epsilon = _checked("epsilon=", epsilon, zero=False)

    def _direction(self, gradient: Array, state: Any) -> tuple[Any, Any]:
        (first, second), (steps, mean, square) = self._betas, state or (0, 0, 0)
        steps += 1
        mean = first * mean + (1 - first) * gradient
        square = second * square + (1 - second) * gradient * gradient
        spread = np.sqrt(square / (1 - second**steps)) + self._epsilon
        return mean / (1 - first**steps) / spread, (steps, mean, square)


@keeps_subnormals
def clip_gradients(
    gradients: Mapping[str, Any], norm: float | None = None, *, value: float | None = None
) -> dict[str, Any]:
    """Hold each element within `value` of 0, then scale all to a 2-norm of at most `norm`."""
    _check_dict(gradients)
    if norm is None and value is None:
        raise InputError("clip_gradients needs a limit; give norm=, value= or both")
    most = math.inf if value is None else _checked("value=", value, zero=False)
    longest = math.inf if norm is None else _checked("norm=", norm, zero=False)
    tokens = {
        name: [_floats(name, each) for each in (given if type(given) is list else [given])]
        for name, given in gradients.items()
    }

    def held(token: Array) -> Array:
        return np.asarray(token.astype(_WIDE).clip(-most, most))

    length = math.hypot(*(_norm(held(token)) for each in tokens.values() for token in each))
    scale = longest / length if length > longest else 1.0
    scaled = {n: [np.asarray(held(t) * scale, t.dtype) for t in each] for n, each in tokens.items()}
    return {name: g if type(gradients[name]) is list else g[0] for name, g in scaled.items()}


def _check_dict(gradients: Any) -> None:
    if not isinstance(gradients, Mapping):
        raise InputError(f"expected gradients in a dict by name, got {type(gradients).__name__}")


def _norm(array: Array) -> float:
    """Scaled first, since it is just the exploding gradients whose squares overflow."""
    peak = float(np.abs(array).max(initial=0))
    return peak and peak * math.sqrt(np.square(array / peak).sum())


def _floats(name: str, given: Any) -> Array:
    dtype = given.dtype if isinstance(given, np.ndarray | np.generic) else np.dtype(np.float64)
    if dtype.kind != "f":
        raise InputError(f"{name!r} must be floats, got {type_of(given)}; convert it with .astype")
    array: Array = conform(repr(name), TokenType(None, dtype), given)
    _check_finite(name, array)
    return array


def _check_finite(name: str, array: Array) -> None:
    if not np.isfinite(array).all():
        raise InputError(
            f"got NaN or infinity for {name!r}, which would ruin the weights; skip this step, "
            "and look for a log, a root or a division at zero, or too high a learning rate"
        )


def _checked(what: str, number: Any, below: float = math.inf, *, zero: bool = True) -> float:
    is_number = isinstance(number, Real) and not isinstance(number, bool)
    if not (is_number and 0 <= number < below and (zero or number)):
        bounds = ("from 0" if zero else "above 0") + (f" and below {below}" if below == 1 else "")
        raise InputError(f"{what} must be a finite number {bounds}, got {number!r}")
    return float(number)
