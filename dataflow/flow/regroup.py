"""Pop and Stack, which trade an array's first axis for a run of tokens and back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Behavior, Claim, Expanding, Traits
from dataflow.actors.wiring import Environment
from dataflow.errors import GraphError
from dataflow.graph.gradient import Movement
from dataflow.graph.node import Node, Rates, Value
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.types import ANY, TokenType, declare_count, has_masked


def _popped_type(x: TokenType) -> TokenType:
    if x.dtype is bytes or x.shape == ():
        raise GraphError(f"expected an array with an axis to pop, got {x}; add one with x[None]")
    return x if x.shape is None else TokenType(x.shape[1:], x.dtype)


def _pop_rates(node: Node) -> Rates:
    (x,) = node.inputs
    return Rates((1,), (x.type.shape[0] if x.type.shape else None,), finite=x.node.is_static)


class _Pop(Expanding):
    def __init__(self, node: Node, environment: Environment) -> None:
        self.once = node.inputs[0].node.is_static

    def expand(self, token: Any) -> Iterator[Any]:
        if isinstance(token, np.ndarray) and not token.ndim:
            raise TypeError("pop takes an array with an axis, got shape (); add one with x[None]")
        if isinstance(token, np.ndarray) and token.dtype != object:
            return iter(token) if token.ndim > 1 else (token[n, ...] for n in range(len(token)))
        if isinstance(token, list | tuple | np.ndarray):
            return iter(token)
        raise TypeError(f"pop takes an array, list or tuple, got {type(token).__name__}")


POP = register(
    Operator("pop", ("x",), _popped_type, behavior=_Pop, gradient=Movement.COPIES, rates=_pop_rates)
)


def pop(x: Any, *, name: str | None = None) -> Value:
    """Give each slice along axis 0 of each token. A constant or parameter is popped once."""
    return POP(x, name=name)


def stacked_type(x: TokenType, n: int | None) -> TokenType:
    if not x.is_array:
        return ANY
    return x if x.shape is None else TokenType((n, *x.shape), x.dtype)


def stacked(tokens: Sequence[Any]) -> Any:
    """Arrays along a new axis 0; any other tokens as a tuple."""
    are_plain = set(map(type, tokens)) == {np.ndarray}
    if not (are_plain or all(isinstance(token, np.ndarray | np.generic) for token in tokens)):
        return tuple(tokens)
    stack = np.array if are_plain else np.ma.stack if has_masked(tokens) else np.stack
    try:
        array = stack(tokens)  # np.array is much the fastest
    except ValueError:
        shapes = list(dict.fromkeys(token.shape for token in tokens))
        raise ValueError(
            f"expected arrays of one shape to stack, got {shapes}; pad them, or join tokens of "
            "varying shape as tuples, with flow.window"
        ) from None
    array.setflags(write=False)
    return array


class _Stack(Behavior):
    """Its state is the tokens that wait on its input."""

    traits = Traits(regular=True)

    def __init__(self, node: Node, environment: Environment) -> None:
        self.needs = (node.attributes["n"],)

    def attach(self, actor: Actor) -> None:
        (self._input,) = actor.inputs

    def reset(self, paths: Collection[str], fresh: Callable[[], Behavior]) -> None:
        tokens = self._input.tokens
        partial = len(tokens) % self.needs[0]
        del tokens[len(tokens) - partial :]
        self._input.dropped += partial
        self._input.consume(0)

    def execute(self, claim: Claim) -> None:
        (n,), (tokens,) = self.needs, claim.tokens
        stacks: list[Any] = []
        claim.outputs = (stacks,)
        for start in range(0, len(tokens), n):
            stacks.append(stacked(tokens[start : start + n]))
            claim.taken = claim.fired = len(stacks)


STACK = register(
    Operator(
        "stack_tokens",
        ("x",),
        stacked_type,
        behavior=_Stack,
        gradient=Movement.COPIES,
        rates=lambda node: Rates((node.attributes["n"],), (1,)),
    )
)


def stack(x: Any, n: int, *, name: str | None = None) -> Value:
    """Join each `n` tokens along a new axis 0. Tokens that are not arrays join as a tuple."""
    return STACK(x, name=name, n=declare_count("stack: n", n))
