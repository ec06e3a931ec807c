"""Frame: from chunks of any length to windows of one length."""

from __future__ import annotations

from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np

from dataflow.actors.behavior import Expanding
from dataflow.actors.wiring import Environment
from dataflow.errors import GraphError
from dataflow.graph.gradient import Movement
from dataflow.graph.node import Node, Rates, Value
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.sample_rates import RULES
from dataflow.graph.tokens import conform
from dataflow.graph.types import Array, TokenType, declare_count
from dataflow.signal.chunks import CUTS, framed_signal, silence
from dataflow.signal.cutting import cut_windows, last_windows


def _chunk_type(x: TokenType) -> TokenType:
    """A chunk of no declared shape is taken to be mono samples, and checked as it arrives."""
    if x.shape is None and x.dtype is not bytes:
        return TokenType((None,), x.dtype if x.is_array else np.dtype(np.float32))
    if not x.shape or None in x.shape[1:]:
        raise GraphError(
            f"expected chunks with samples along axis 0 and no other varying axis, got {x}; "
            "decode or reshape them first"
        )
    return x


def _infer(x: TokenType, *, size: int, hop: int) -> TokenType:
    if hop > size:
        raise GraphError(f"expected hop <= size, got hop={hop} and size={size}; lower the hop")
    chunk = _chunk_type(x)
    return TokenType((size, *chunk.dims[1:]), chunk.dtype)


def _rates(node: Node) -> Rates:
    length = _chunk_type(node.inputs[0].type).dims[0]
    return Rates((1,), (None if length is None else Fraction(length, node.attributes["hop"]),))


def _checked(expected: TokenType, token: Any) -> Any:
    """An array is converted by its own method, which a tape can follow."""
    copy = conform("frame", expected, token)
    return token.astype(copy.dtype, copy=False) if isinstance(token, np.ndarray) else copy


class _Frame(Expanding):
    traits = CUTS

    def __init__(self, node: Node, environment: Environment) -> None:
        self._size: int = node.attributes["size"]
        self._hop: int = node.attributes["hop"]
        self._window = node.outputs[0]
        given = node.inputs[0].type
        self._unchecked = _chunk_type(given) if given.shape is None else None
        self._held = silence(self._window.type, self._size - self._hop)

    def expand(self, token: Any) -> Iterable[Array]:
        chunk = token if self._unchecked is None else _checked(self._unchecked, token)
        windows, self._held = cut_windows(self._held, chunk, self._size, self._hop)
        return windows

    def flush(self) -> None:
        if windows := last_windows(self._held, self._size, self._hop):
            self.give_at_end(windows)

    def export_state(self) -> dict[str, Any]:
        return {self._window.node.path: {"samples": self._held}}

    def load_state(self, states: dict[str, Any]) -> None:
        samples = states[self._window.node.path]["samples"]
        expected = TokenType((None, *self._window.shape[1:]), self._window.dtype)
        self._held = conform("frame", expected, samples)


FRAME = register(
    Operator("frame", ("x",), _infer, behavior=_Frame, gradient=Movement.COPIES, rates=_rates)
)
RULES[FRAME] = framed_signal


def frame(x: Any, size: int, hop: int | None = None, *, name: str | None = None) -> Value:
    """Cut chunks along axis 0 into windows of `size` samples that start every `hop` samples.

    The stream starts with `size - hop` zeros and the last window is padded with zeros, so n samples
    give ceil(n / hop) windows. `hop` defaults to `size`.
    """
    size = declare_count("frame: size", size)
    hop = size if hop is None else declare_count("frame: hop", hop)
    return FRAME(x, name=name, size=size, hop=hop)
