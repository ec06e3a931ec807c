"""What this package's operators share: the type of a chunk, and actors that hold plain state."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np

from dataflow.actors.behavior import Behavior, Traits
from dataflow.actors.wiring import Environment
from dataflow.errors import GraphError
from dataflow.graph.meta import open_scope
from dataflow.graph.names import user_line
from dataflow.graph.node import Node, Value
from dataflow.graph.operator import as_value
from dataflow.graph.sample_rates import SignalRate
from dataflow.graph.tokens import conform
from dataflow.graph.types import Array, TokenType, loose_array, type_of


@contextlib.contextmanager
def scope(operator: str, name: str | None, x: Any) -> Iterator[Value]:
    """Build a meta-operator on `x`. An error names it, and the line that called it."""
    try:
        with open_scope(operator, name, [x]):
            yield as_value(x)
    except GraphError as error:
        raise GraphError(f"signal.{operator} ({user_line()}): {error}") from None


def chunk_of(x: TokenType) -> TokenType:
    """The type of chunks of any length that hold the same samples as `x`."""
    if not x.is_array or not x.shape or None in x.shape[1:]:
        remedy = (
            "decode them with signal.decode_pcm"
            if x.dtype is bytes
            else "declare shape=(None,) or (None, channels) where they are made, or add an axis"
        )
        raise GraphError(f"expected chunks with samples along axis 0, got {x}; {remedy}")
    return TokenType((None, *x.shape[1:]), x.dtype)


def float_chunk_of(x: TokenType) -> TokenType:
    chunk = chunk_of(x)
    if chunk.dtype.kind != "f":
        raise GraphError(f"expected float samples, got {x}; scale them so that full scale is 1")
    return chunk


def declare_number(what: str, number: Any) -> float:
    """Check a user's argument that need not be whole."""
    if isinstance(number, bool) or not isinstance(number, Real) or not math.isfinite(number):
        raise GraphError(f"{what} must be a finite number, got {number!r}")
    return float(number)


def real_array(what: str, numbers: Any) -> Array:
    """Check a user's coefficients, which a cast to floats must not change in kind."""
    array = loose_array(numbers)
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise GraphError(f"expected {what} as an array of finite real numbers, got {numbers!r:.60}")
    return array


def framed_signal(node: Node, signal: SignalRate) -> SignalRate | None:
    """The rule for sample rates of an operator that cuts its input into frames."""
    size, hop = node.attributes["size"], Fraction(node.attributes["hop"])
    return signal.at(rate_along_axis_0(node.inputs[0], signal), size=size, hop=hop)


def same_signal(node: Node, signal: SignalRate) -> SignalRate | None:
    """The rule for sample rates of an operator that gives its input's samples as chunks."""
    return signal.at(rate_along_axis_0(node.inputs[0], signal))


def rate_along_axis_0(value: Value, signal: SignalRate) -> Fraction | None:
    return signal.rate_of(value.shape[0] if value.type.is_fixed else None)


def silence(like: TokenType, length: int) -> Array:
    return frozen(np.zeros((length, *like.sizes[1:]), like.dtype))


def frozen(array: Array) -> Array:
    array.setflags(write=False)
    return array


CUTS = Traits(stepwise=True, only_copies=True)
"""Of the behaviors that turn each chunk into any number of tokens."""


class Stateful(Behavior):
    """A behavior whose whole state is its `state`, a dict of arrays, bytes and integers."""

    state: dict[str, Any]

    def __init__(self, node: Node, environment: Environment) -> None:
        self._path = node.path

    def export_state(self) -> dict[str, Any]:
        return {self._path: dict(self.state)}

    def load_state(self, states: dict[str, Any]) -> None:
        given = states.get(self._path, self.state)
        self.state = {key: self._checked(key, given[key]) for key in self.state}

    def _checked(self, key: str, value: Any) -> Any:
        held = self.state[key]
        if isinstance(held, np.ndarray):
            return conform(f"its state {key!r}", chunk_of(type_of(held)), value)
        if type(value) is not type(held):
            raise ValueError(f"its state {key!r} is {type(held).__name__}, got {value!r}")
        return value
