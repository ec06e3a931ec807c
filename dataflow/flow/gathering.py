"""Operators that hold several tokens and give them as one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dataflow.actors.behavior import NOTHING, Claim, Filtering, Row
from dataflow.actors.wiring import Environment
from dataflow.errors import GraphError
from dataflow.flow.regroup import stacked, stacked_type
from dataflow.flow.steering import check_single
from dataflow.graph.gradient import Movement
from dataflow.graph.node import Node, Rates, Value
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.types import ANY, TokenType, declare_count


def _gathered_type(x: TokenType, n: int | None) -> TokenType:
    return stacked_type(x, n) if x.is_fixed else ANY


class _Gathering(Filtering):
    def __init__(self, node: Node, gather: Callable[..., Row]) -> None:
        super().__init__(gather, len(node.inputs), 1)
        self._path, self._attributes = node.path, node.attributes
        self._join = stacked if node.inputs[0].type.is_fixed else tuple
        self._held: list[Any] = []

    def export_state(self) -> dict[str, Any]:
        return {self._path: {"tokens": list(self._held), "unused": self.unused}}

    def load_state(self, states: dict[str, Any]) -> None:
        self._held, self.unused = list(states[self._path]["tokens"]), states[self._path]["unused"]


class _SlidingWindow(_Gathering):
    def __init__(self, node: Node, environment: Environment) -> None:
        super().__init__(node, self._gather)

    def _gather(self, token: Any) -> Row:
        self._held.append(token)
        self.unused += 1
        if len(self._held) < self._attributes["size"]:
            return (NOTHING,)
        joined = self._join(self._held)
        del self._held[: self._attributes["hop"]]
        self.unused = 0
        return (joined,)


def _window_type(x: TokenType, *, size: int, hop: int) -> TokenType:
    if hop > size:
        raise GraphError(f"expected hop <= size, got hop={hop} and size={size}; lower the hop")
    return _gathered_type(x, size)


WINDOW = register(
    Operator(
        "window_tokens",
        ("x",),
        _window_type,
        behavior=_SlidingWindow,
        gradient=Movement.COPIES,
        rates=lambda node: Rates((1,), (None,)),
    )
)


def window(x: Any, size: int, hop: int = 1, *, name: str | None = None) -> Value:
    """Whole windows of `size` tokens, which start every `hop` tokens.

    Arrays of one fixed shape join along a new axis 0, and other tokens as a tuple.
    """
    size, hop = declare_count("window: size", size), declare_count("window: hop", hop)
    return WINDOW(x, name=name, size=size, hop=hop)


class _Collect(_Gathering):
    def __init__(self, node: Node, environment: Environment) -> None:
        super().__init__(node, self._gather)

    def _gather(self, token: Any, until: Any) -> Row:
        self._held.append(token)
        is_last = until or len(self._held) == self._attributes["limit"]
        return (self._release() if is_last else NOTHING,)

    def abort(self) -> None:
        self.busy = False

    def flush(self) -> None:
        self.busy = bool(self._held)

    def execute(self, claim: Claim) -> None:
        if self.busy:
            self.busy = False
            claim.outputs = ([self._release()] if self._held else [],)
        else:
            super().execute(claim)

    def _release(self) -> Any:
        held, self._held = self._held, []
        return self._join(held)


def _collected_type(x: TokenType, until: TokenType, *, limit: int | None) -> TokenType:
    check_single("until", until)
    return _gathered_type(x, None)


COLLECT = register(
    Operator(
        "collect",
        ("x", "until"),
        _collected_type,
        behavior=_Collect,
        gradient=Movement.COPIES,
        rates=lambda node: Rates((1, 1), (None,)),
    )
)


def collect(x: Any, until: Any, *, limit: int | None = None, name: str | None = None) -> Value:
    """Join tokens as `window` does, up to and with the one whose `until` is true.

    A run also ends at `limit` tokens, and at the end of the stream.
    """
    most = None if limit is None else declare_count("collect: limit=", limit)
    return COLLECT(x, until, name=name, limit=most)
