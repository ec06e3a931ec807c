"""While a body's function runs, new nodes join that body, and outer values become its inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

import attrs

from dataflow.errors import GraphError
from dataflow.graph.names import CURRENT_SCOPE, user_line
from dataflow.graph.node import NodeSet, Value

MOST_NESTED = 100
"""Bodies within bodies. Tracing and every pass recurse through them, on Python's stack."""


@attrs.define(eq=False)
class Tracer:
    """A body under construction."""

    members: NodeSet
    parent: Tracer | None
    make_input: Callable[[Value], Value]
    operands: Sequence[Value] = ()
    """The values of the level just outside that the body's node is given."""
    captures: dict[Value, Value] = attrs.Factory(dict)
    """From a value of the level just outside to the input that stands for it."""
    depth: int = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.depth = 1 if self.parent is None else self.parent.depth + 1
        if self.depth > MOST_NESTED:
            raise GraphError(
                f"a branch or loop ({user_line()}) is nested {self.depth} deep, past the limit of "
                f"{MOST_NESTED}; use flow.case for a chain of conditions, and a loop for recursion"
            )

    def capture(self, outer: Value) -> Value:
        if outer not in self.captures:
            self.captures[outer] = self.make_input(outer)
        return self.captures[outer]


TRACER: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


@contextlib.contextmanager
def traced_by(tracer: Tracer | None) -> Iterator[None]:
    """Build in the tracer's body or, for None, outside every body."""
    if tracer is TRACER.get():
        yield
        return
    entered, scope = TRACER.set(tracer), CURRENT_SCOPE.set(None)
    try:
        yield
    finally:
        CURRENT_SCOPE.reset(scope)
        TRACER.reset(entered)


def localize(value: Value) -> Value | None:
    """What stands for `value` where nodes are being added, or None if it is out of reach."""
    owner, tracer = value.node.owner, TRACER.get()
    crossed = []
    while tracer is not None and tracer.members is not owner:
        crossed.append(tracer)
        tracer = tracer.parent
    if tracer is None and (owner.is_body or owner.is_removed):
        return None
    for inner in reversed(crossed):
        value = inner.capture(value)
    return value
