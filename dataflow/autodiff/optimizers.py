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


class _Optimizer:
    def __init__(self, weights: Mapping[str, Any], rate: float, decay: float) -> None:
        if not isinstance(weights, Mapping) or not weights:
            raise InputError(
                f"expected the starting weights in a dict by name, got {weights!r:.80}"
            )
        self._weights = {name: _floats(name, each) for name, each in weights.items()}
        self.rate = _checked("rate", rate)
        """The learning rate, which may be changed between steps."""
        self._decay = _checked("decay=", decay)

    @property
    def weights(self) -> dict[str, Array]:
        """The weights as they are now, for `stream.set`, `supervisor.set` or `parameters=`."""
        return dict(self._weights)

    def step(self, gradients: Mapping[str, Any]) -> dict[str, Array]:
        """Move the weights that have a gradient here, and return all. A refusal changes nothing."""
        if not isinstance(gradients, Mapping):
            raise InputError(
                f"expected gradients in a dict by name, got {type(gradients).__name__}"
            )
        checked = {name: self._conformed(name, each) for name, each in gradients.items()}
        rate = _checked("rate", self.rate)
        for name, gradient in checked.items():
            weight = self._weights[name]
            moved = weight - rate * (self._direction(name, gradient) + self._decay * weight)
            self._weights[name] = conform(name, type_of(weight), np.asarray(moved))
        return self.weights

    def _conformed(self, name: str, gradient: Any) -> Array:
        if name not in self._weights:
            raise InputError(
                f"got a gradient for {name!r}, which is not among the optimiser's weights; "
                f"narrow wrt=, or {choices(name, self._weights)}"
            )
        weight = self._weights[name]
        wide = TokenType(weight.shape, np.promote_types(weight.dtype, np.float32))
        array: Array = conform(f"the gradient of {name!r}", wide, gradient)
        _check_finite(name, array)
        return array

    def _direction(self, name: str, gradient: Array) -> Any:
        raise NotImplementedError


class SGD(_Optimizer):
    """Gradient descent from `weights`. Each step also shrinks a weight by `rate * decay` of it."""

    def __init__(
        self, weights: Mapping[str, Any], rate: float, *, momentum: float = 0, decay: float = 0
    ) -> None:
        super().__init__(weights, rate, decay)
        self._momentum = _checked("momentum=", momentum, below=1)
        self._velocities: dict[str, Any] = {}

    def _direction(self, name: str, gradient: Array) -> Any:
        self._velocities[name] = self._momentum * self._velocities.get(name, 0) + gradient
        return self._velocities[name]


class Adam(_Optimizer):
    """Adam, from `weights`. Each step also shrinks a weight by `rate * decay` of it."""

    def __init__(
        self,
        weights: Mapping[str, Any],
        rate: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
        decay: float = 0,
    ) -> None:
        super().__init__(weights, rate, decay)
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise InputError(f"betas= must be two numbers such as (0.9, 0.999), got {betas!r}")
        self._betas = [_checked("each of betas=", beta, below=1) for beta in betas]
        self._epsilon = _checked("epsilon=", epsilon, zero=False)
        self._moments: dict[str, tuple[int, Any, Any]] = {}

    def _direction(self, name: str, gradient: Array) -> Any:
        (first, second), (steps, mean, square) = self._betas, self._moments.get(name, (0, 0, 0))
        steps += 1
        mean = first * mean + (1 - first) * gradient
        square = second * square + (1 - second) * gradient * gradient
        self._moments[name] = steps, mean, square
        return mean / (1 - first**steps) / (np.sqrt(square / (1 - second**steps)) + self._epsilon)


def clip_gradients(
    gradients: Mapping[str, Any], norm: float | None = None, *, value: float | None = None
) -> dict[str, Any]:
    """Hold each element within `value` of 0, then scale all to a 2-norm of at most `norm`."""
    if not isinstance(gradients, Mapping):
        raise InputError(f"expected gradients in a dict by name, got {type(gradients).__name__}")
    if norm is None and value is None:
        raise InputError("clip_gradients needs a limit; give norm=, value= or both")
    most = math.inf if value is None else _checked("value=", value, zero=False)
    held: dict[str, list[Array]] = {}
    for name, given in gradients.items():
        held[name] = [_floats(name, each) for each in (given if type(given) is list else [given])]
        held[name] = [np.clip(token, -most, most) for token in held[name]]
    scale = 1.0
    if norm is not None:
        limit, sizes = (
            _checked("norm=", norm, zero=False),
            (_norm(t) for g in held.values() for t in g),
        )
        scale = limit / max(limit, math.hypot(*sizes))
    scaled = {name: [np.asarray(token * scale) for token in each] for name, each in held.items()}
    return {name: g if type(gradients[name]) is list else g[0] for name, g in scaled.items()}


def _norm(array: Array) -> float:
    """Scaled first, since it is just the exploding gradients whose squares overflow."""
    peak = float(np.abs(array).max(initial=0))
    return peak and peak * math.sqrt(np.square(array.astype(np.float64) / peak).sum())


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
            "and look for a log, a root or a division at zero, or too high a rate"
        )


def _checked(what: str, number: Any, below: float = math.inf, *, zero: bool = True) -> float:
    is_number = isinstance(number, Real) and not isinstance(number, bool)
    if not (is_number and 0 <= number < below and (zero or number)):
        bounds = ("from 0" if zero else "above 0") + (f" and below {below}" if below == 1 else "")
        raise InputError(f"{what} must be a finite number {bounds}, got {number!r}")
    return float(number)
