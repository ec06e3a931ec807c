"""A source class that can go on from a position: one with `read` in place of `__call__`.

Each firing is a call of `read(position)`, which returns some tokens and the position after them.
The position is the node's whole state, and it changes in the very commit that delivers those
tokens. So a read that is under way has changed nothing yet. A snapshot need not wait for it,
however long its broker is quiet, and it can be cancelled or tried again at no loss.

A firing gives one list for each output, and an `unbatch` node after it gives the tokens singly.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from dataflow.actors.awaiting import Awaiting
from dataflow.actors.behavior import NOTHING, Behavior, Claim, Expanding, Row, Traits, by_port
from dataflow.actors.calling import Calling, Inline
from dataflow.actors.policy import Code, Firing, Methods, OutputError
from dataflow.actors.values import seal, unshare
from dataflow.flow.steering import buffer
from dataflow.graph.node import Rates, Value
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.types import TokenType

_END: Row = ()


class _Reading(Calling):
    def __init__(self, code: Code, *rest: Any) -> None:
        self._position: Any = None
        bind = functools.partial(self._bind, code.bind)
        to_row = functools.partial(_columns_and_position, code.to_row)
        super().__init__(attrs.evolve(code, bind=bind, to_row=to_row), *rest)

    def _bind(self, bind: Callable[[], Methods]) -> Methods:
        methods = bind()
        return attrs.evolve(methods, call=lambda: methods.call(unshare(self._position)))

    def conclude(self, claim: Claim, firing: Firing, row: Row | None, *, flush: bool) -> None:
        if row:
            self._position = row[-1]
        super().conclude(claim, firing, row[:-1] if row else None, flush=flush)
        self.done = row is _END

    def export_state(self) -> dict[str, Any]:
        return {self.code.name: {"position": [self._position], "restarts": self._restarts}}

    def load_state(self, states: dict[str, Any]) -> None:
        state = states[self.code.name]
        (self._position,), self._restarts = state["position"], state["restarts"]

    def export_firing(self) -> list[Any]:
        return []

    def reset(self, paths: Collection[str], fresh: Callable[[], Behavior]) -> None:
        """A source goes on."""


class ReadingInline(_Reading, Inline):
    pass


class ReadingInTask(_Reading, Awaiting):
    pass


def _columns_and_position(to_row: Callable[[Any], Row], result: Any) -> Row:
    if result is None:
        return _END
    is_pair = isinstance(result, tuple) and len(result) == 2
    if not (is_pair and isinstance(result[0], list | np.ndarray)):
        got = (
            f"({', '.join(type(x).__name__ for x in result)})" if is_pair else type(result).__name__
        )
        raise OutputError(
            f"expected `read` to return a list of tokens and the position after them, got {got}; "
            "return `[], position` if there is nothing new, and None at the end"
        )
    columns = by_port(list(map(to_row, result[0])))
    return [*(column or NOTHING for column in columns), seal(result[1])]


class _Unbatch(Expanding):
    traits = Traits(stepwise=True, gives_own_tokens=True)

    def expand(self, token: Any) -> Iterable[Any]:
        tokens: list[Any] = token
        return tokens


UNBATCH = register(
    Operator(
        "unbatch",
        ("batches",),
        lambda batches, type: type,
        behavior=lambda node, environment: _Unbatch(),
        rates=lambda node: Rates((1,), (None,)),
    )
)


def tokens_of(batches: Sequence[Value], types: Iterable[TokenType]) -> tuple[Value, ...]:
    """The source reads one batch ahead."""
    pairs = zip(batches, types, strict=True)
    return tuple(UNBATCH(buffer(each, 1), type=type_) for each, type_ in pairs)
