"""The shape in which a frame or a row enters an input, for the command and the server alike."""

from __future__ import annotations

import math
from typing import TypeAlias

from dataflow.graph.types import TokenType

Sizes: TypeAlias = tuple[int, ...]


def fit_shape(given: Sizes, port: TokenType) -> Sizes | None:
    """The shape that numbers of the shape `given` take in a port, if they fit it."""
    if port.shape is None:
        return None if port.dtype is bytes else given
    size, least = math.prod(given), least_shape(port)
    with_leading_axes = (*least[: max(0, len(least) - len(given))], *given)
    for shape in (with_leading_axes, (*least[:-1], size), least):
        if port.admits_shape(shape) and math.prod(shape) == size:
            return shape
    return None


def fit_frame(frame: int | None, port: TokenType) -> Sizes | None:
    """The shape that a frame of so many samples takes in a port, if there is one and it fits."""
    return None if frame is None else fit_shape((frame,), port)


def least_shape(port: TokenType) -> Sizes:
    """A port's shape, with 1 for each size that varies."""
    return tuple(1 if n is None else n for n in port.shape or ())
