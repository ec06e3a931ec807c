"""The nonlinearities of neural networks."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def relu(x: ArrayLike) -> Any:
    array = np.asarray(x)
    return np.maximum(array, array.dtype.type(0))


def sigmoid(x: ArrayLike) -> Any:
    return 1 / (1 + np.exp(-_floating(x)))


def erf(x: ArrayLike) -> Any:
    array = _floating(x)
    return np.fromiter(map(math.erf, array.flat), array.dtype, array.size).reshape(array.shape)


def softmax(x: ArrayLike, axis: int | tuple[int, ...] | None) -> Any:
    array = _floating(x)
    weights = np.exp(array - array.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def _floating(x: ArrayLike) -> NDArray[Any]:
    """In the dtype that `numpy.exp` would give, so that integers cannot wrap on the way there."""
    array = np.asarray(x)
    return array.astype(np.promote_types(array.dtype, np.float16), copy=False)
