"""Recurrent layers, one time step after another."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dataflow.kernels.numpy.activations import sigmoid


def lstm_sequence(*operands: ArrayLike) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """From x, w, r, bias, h and c to every h, the last h and the last c. Gates are i, o, f, c."""
    x, w, r, bias, h, c = map(np.asarray, operands)
    y = np.empty((len(x), *h.shape), x.dtype)
    for step, row in enumerate(x):
        enter, output, forget, candidate = np.split(row @ w.T + bias + h @ r.T, 4, axis=-1)
        c = sigmoid(forget) * c + sigmoid(enter) * np.tanh(candidate)
        y[step] = h = sigmoid(output) * np.tanh(c)
    return y, h, c
