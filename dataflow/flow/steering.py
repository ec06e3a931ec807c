"""Operators that pick, route and repeat tokens. Their results depend on the data alone."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dataflow.actors.behavior import NOTHING, Behavior, Claim, Expanding, Filtering, Mapping, Traits
from dataflow.actors.channel import Channel
from dataflow.actors.wiring import Environment
from dataflow.errors import GraphError
from dataflow.graph.gradient import Movement
from dataflow.graph.meta import open_scope
from dataflow.graph.node import Node, Rates, Value
from dataflow.graph.operator import Operator, as_value
from dataflow.graph.registry import register
from dataflow.graph.types import TokenType, declare_count


def may_be_single(type_: TokenType, kinds: str) -> bool:
    """A flag or an index is one element. With no declared type it is checked as it arrives."""
    if not type_.is_array:
        return type_.dtype is object
    return type_.dtype.kind in kinds and all(size in (1, None) for size in type_.shape or ())


def check_single(what: str, type_: TokenType, kinds: str = "b") -> None:
    if not may_be_single(type_, kinds):
        expected = "one bool" if kinds == "b" else "one integer"
        raise GraphError(
            f"{what} must be {expected} for each token, got {type_}; compare or reduce it first"
        )


def common_type(types: Sequence[TokenType]) -> TokenType:
    """The narrowest type that covers the tokens of them all."""
    return functools.reduce(TokenType.widened, types)


def _whole(token: Any, what: str, stop: float) -> int:
    number = token.item() if isinstance(token, np.ndarray | np.generic) else token
    if not isinstance(number, int) or not 0 <= number < stop:
        most = "up" if stop == np.inf else f"to {stop - 1}"
        raise ValueError(f"expected {what} from 0 {most}, got {number!r}")
    return int(number)


def _varying(node: Node) -> Rates:
    return Rates((1,) * len(node.inputs), (None,) * len(node.outputs))


def _kept_type(x: TokenType, condition: TokenType, *, when: bool) -> TokenType:
    check_single("the condition", condition)
    return x


def _keeping(node: Node, environment: Environment) -> Behavior:
    when = node.attributes["when"]
    return Filtering(lambda x, condition: (x if bool(condition) == when else NOTHING,), 2, 1)


KEEP = register(
    Operator(
        "keep",
        ("x", "condition"),
        _kept_type,
        behavior=_keeping,
        gradient=Movement.PASSES,
        rates=_varying,
    )
)


def keep(x: Any, condition: Any, *, name: str | None = None) -> Value:
    """The tokens of `x` whose token of `condition` is true."""
    return KEEP(x, condition, name=name, when=True)


def drop(x: Any, condition: Any, *, name: str | None = None) -> Value:
    """The tokens of `x` whose token of `condition` is false."""
    return KEEP(x, condition, name=name, when=False)


def _routed_type(x: TokenType, index: TokenType, *, branch: int, branches: int) -> TokenType:
    check_single("the index", index, "biu")
    return x


def _routing(node: Node, environment: Environment) -> Behavior:
    branch, branches = node.attributes["branch"], node.attributes["branches"]
    return Filtering(
        lambda x, index: (x if _whole(index, "an index", branches) == branch else NOTHING,), 2, 1
    )


BRANCH = register(
    Operator(
        "branch",
        ("x", "index"),
        _routed_type,
        behavior=_routing,
        gradient=Movement.PASSES,
        rates=_varying,
    )
)


def route(x: Any, index: Any, branches: int = 2, *, name: str | None = None) -> tuple[Value, ...]:
    """Send each token of `x` to the one output that its `index` picks. False is 0 and true is 1."""
    count = declare_count("route: branches", branches, least=2)
    with open_scope("route", name, [x, index]):
        return tuple(BRANCH(x, index, branch=n, branches=count) for n in range(count))


def _selected_type(index: TokenType, *branches: TokenType) -> TokenType:
    check_single("the index", index, "biu")
    if not branches:
        raise GraphError("expected branches after the index, got none")
    return common_type(branches)


class _SelectInput(Behavior):
    def __init__(self, node: Node, environment: Environment) -> None:
        self._branches = len(node.inputs) - 1
        self.needs = self._index_alone = (1,) + (0,) * self._branches

    def ready(self, inputs: Sequence[Channel]) -> int:
        self.needs = self._index_alone
        if not inputs[0].tokens:
            return 0
        try:
            chosen = _whole(inputs[0].tokens[0], "an index", self._branches)
        except ValueError:
            return 1  # to fail in the firing
        self.needs = (1, *(int(branch == chosen) for branch in range(self._branches)))
        return min(1, len(inputs[1 + chosen].tokens))

    def execute(self, claim: Claim) -> None:
        claim.outputs = (claim.tokens[1 + _whole(claim.tokens[0][0], "an index", self._branches)],)
        claim.taken = claim.fired = 1


SELECT = register(
    Operator(
        "select",
        ("index", "*branches"),
        _selected_type,
        behavior=_SelectInput,
        gradient=Movement.PASSES,
        rates=lambda node: Rates((1,) + (None,) * (len(node.inputs) - 1), (1,)),
    )
)


def select(index: Any, *branches: Any, name: str | None = None) -> Value:
    """For each `index`, the next token of the branch that it picks. It undoes `route`."""
    return SELECT(index, *branches, name=name)


def _repeated_type(x: TokenType, n: TokenType) -> TokenType:
    check_single("n", n, "iu")
    return x


def _repeat_rates(node: Node) -> Rates:
    n = node.inputs[1].known
    once = all(value.node.is_static for value in node.inputs)
    return Rates((1, 1), (None if n is None else int(n.item()),), finite=once)


class _RepeatTokens(Expanding):
    def __init__(self, node: Node, environment: Environment) -> None:
        self.needs = (1, 1)
        self.once = all(value.node.is_static for value in node.inputs)

    def expand(self, token: Any, n: Any = 1) -> Iterator[Any]:
        return itertools.repeat(token, _whole(n, "a count", np.inf))


REPEAT = register(
    Operator(
        "repeat_tokens",
        ("x", "n"),
        _repeated_type,
        behavior=_RepeatTokens,
        gradient=Movement.PASSES,
        rates=_repeat_rates,
    )
)


def repeat(x: Any, n: Any, *, name: str | None = None) -> Value:
    """Give each token `n` times. `n` may be a value. A constant is repeated once over."""
    count = n if isinstance(n, Value) else declare_count("repeat: n", n, least=0)
    return REPEAT(x, as_value(count), name=name)


class _Take(Behavior):
    traits = Traits(regular=True, discards=True)

    def __init__(self, node: Node, environment: Environment) -> None:
        self._path = node.path
        self.load_state({node.path: {"left": node.attributes["n"]}})

    def ready(self, inputs: Sequence[Channel]) -> int:
        return min(self._left, len(inputs[0].tokens))

    def execute(self, claim: Claim) -> None:
        claim.outputs = claim.tokens
        claim.taken = claim.fired = claim.count
        self._left -= claim.count
        self.done = not self._left

    def export_state(self) -> dict[str, Any]:
        return {self._path: {"left": self._left}}

    def load_state(self, states: dict[str, Any]) -> None:
        self._left: int = states[self._path]["left"]
        self.done = not self._left


TAKE = register(
    Operator(
        "take_tokens",
        ("x",),
        lambda x, n: x,
        behavior=_Take,
        gradient=Movement.PASSES,
        rates=lambda node: Rates((1,), (1,), finite=True),
    )
)


def take(x: Any, n: int, *, name: str | None = None) -> Value:
    """The first `n` tokens, and then the end. The rest are not leftovers."""
    return TAKE(x, name=name, n=declare_count("take: n", n, least=0))


BUFFER = register(
    Operator(
        "buffer",
        ("x",),
        lambda x, capacity: x,
        behavior=lambda node, environment: Mapping(lambda token: token, 1, 1),
        gradient=Movement.PASSES,
    )
)


def buffer(x: Any, capacity: int, *, name: str | None = None) -> Value:
    """The same tokens, through channels that hold `capacity` of them. It adds no actor."""
    capacity = declare_count("buffer: capacity", capacity)
    value = as_value(x)
    return value if value.node.is_static else BUFFER(value, name=name, capacity=capacity)
