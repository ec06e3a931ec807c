"""Memorize: the node that holds initial tokens, and the only way to close a cycle."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from dataflow.errors import GraphError
from dataflow.graph.names import user_line
from dataflow.graph.node import Node, unite
from dataflow.graph.operator import Operator, as_value
from dataflow.graph.registry import register
from dataflow.graph.types import TokenType, declare_count, declare_type
from dataflow.graph.value import Value

INITIAL, FED = 0, 1
CURRENT, PREVIOUS = 0, 1


def _infer(initial: TokenType, *, type: TokenType, **_: Any) -> tuple[TokenType, TokenType]:
    if not type.overlaps(initial):
        raise GraphError(f"it holds {type}, but its initial value is {initial}; make them agree")
    return type, type


MEMORIZE = register(
    Operator(
        "memorize",
        inputs=("initial", "fed"),
        outputs=("current", "previous"),
        infer=_infer,
        delayed_output=PREVIOUS,
    )
)


class Memorize:
    """A loop under construction: read `previous`, then `feed` the next value, once."""

    def __init__(self, node: Node) -> None:
        self._node = node

    @property
    def previous(self) -> Value:
        """The initial token h0, and then every fed token: h0..hN."""
        return self._node.outputs[PREVIOUS]

    def feed(self, value: Any) -> Value:
        """Close the loop with the tokens h1..hN, and return the port that carries them."""
        node, fed = self._node, as_value(value)
        where = f"{node}, fed at {user_line()}"
        if len(node.inputs) > FED:
            raise GraphError(f"{where}: it is fed already; make one Memorize for each state")
        if not self.previous.type.overlaps(fed.type):
            raise GraphError(
                f"{where}: it holds {self.previous.type}, but is fed {fed.type}; give the initial "
                "value that shape and dtype, or pass shape= with None where the state grows"
            )
        unite([node.owner, fed.node.owner], where)
        node.inputs = (*node.inputs, fed)
        return node.outputs[CURRENT]


def memorize(
    initial: Any,
    *,
    steps: int | None = None,
    delay: int = 1,
    shape: Iterable[int | None] | None = None,
    name: str | None = None,
) -> Memorize:
    """Hold a state that starts as `initial`: an array, any object, or a value's first token.

    With `steps=n` both ports stop after the nth fed token. `delay=k` starts `previous` with k
    copies of the initial token. The state has the type of `initial`, unless `shape` loosens it.
    """
    start = as_value(initial)
    attributes = {
        "steps": None if steps is None else declare_count("memorize: steps=", steps, least=0),
        "delay": declare_count("memorize: delay=", delay),
        "type": start.type if shape is None else declare_type("memorize", shape, start.dtype),
    }
    return Memorize(MEMORIZE.apply([start], attributes, name))
