"""Memorize: the node that holds initial tokens, and the only way to close a cycle."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from dataflow.actors.behavior import Behavior, Claim
from dataflow.actors.channel import Channel
from dataflow.actors.wiring import Environment
from dataflow.errors import GraphError
from dataflow.graph.names import user_line
from dataflow.graph.node import Node, unite
from dataflow.graph.operator import Operator, Rates, as_value
from dataflow.graph.registry import register
from dataflow.graph.tokens import conform
from dataflow.graph.types import TokenType, declare_count, declare_type
from dataflow.graph.value import Value

INITIAL, FED = 0, 1
CURRENT, PREVIOUS = 0, 1
_BEFORE_START, _AFTER_START = (1, 0), (0, 1)


def _infer(initial: TokenType, *, type: TokenType, **_: Any) -> tuple[TokenType, TokenType]:
    if not type.overlaps(initial):
        raise GraphError(f"it holds {type}, but its initial value is {initial}; make them agree")
    return type, type


def _rates(node: Node) -> Rates:
    return Rates(
        consume=(None, 1),
        produce=(1, 1),
        initial={PREVIOUS: node.attributes["delay"]},
        sampled=(INITIAL,),
        finite=node.attributes["steps"] is not None,
    )


class _Memory(Behavior):
    """The state lives as tokens on `previous`. Putting the first ones there is not a firing."""

    def __init__(self, node: Node, environment: Environment) -> None:
        self._type: TokenType = node.attributes["type"]
        self._delay: int = node.attributes["delay"]
        steps = node.attributes["steps"]
        self._steps_left: int = sys.maxsize if steps is None else steps
        self._checks = [value.type != self._type for value in node.inputs]
        self.needs = _BEFORE_START

    def ready(self, inputs: Sequence[Channel]) -> int:
        return min(super().ready(inputs), 1 if self.needs is _BEFORE_START else self._steps_left)

    def execute(self, claim: Claim) -> None:
        if self.needs is _BEFORE_START:
            claim.outputs = (), [self._checked(INITIAL, claim.tokens[INITIAL][0])] * self._delay
            claim.taken, claim.released, self.needs = 1, (INITIAL,), _AFTER_START
        else:
            fed: list[Any] = []
            claim.outputs = fed, fed
            for token in claim.tokens[FED]:
                fed.append(self._checked(FED, token))
                claim.taken = claim.fired = len(fed)
            self._steps_left -= len(fed)
        self.done = not self._steps_left

    def _checked(self, port: int, token: Any) -> Any:
        return conform("this Memorize", self._type, token) if self._checks[port] else token


MEMORIZE = register(
    Operator(
        "memorize",
        inputs=("initial", "fed"),
        outputs=("current", "previous"),
        infer=_infer,
        behavior=_Memory,
        rates=_rates,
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
