"""Operators whose results depend on when tokens arrive. A recording holds each of their choices."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import NOTHING, Behavior, Choice, Choosing, Claim, Traits
from dataflow.actors.channel import Channel
from dataflow.actors.wiring import Environment
from dataflow.errors import GraphError
from dataflow.flow.steering import check_single, common_type
from dataflow.graph.gradient import Movement
from dataflow.graph.names import user_line
from dataflow.graph.node import Node, Rates, Value
from dataflow.graph.operator import Operator, as_value
from dataflow.graph.registry import register
from dataflow.graph.types import TokenType, declare_count

_TOKENS, _IS_CLOSED = attrgetter("tokens"), attrgetter("closed")


def _counted(what: str, x: Any) -> Value:
    where = f"{what} ({user_line()})"
    if isinstance(x, list | tuple) and any(isinstance(each, Value) for each in x):
        raise GraphError(f"{where}: expected a value, got a {type(x).__name__}; unpack it with *")
    if not isinstance(x, Value) or x.node.is_static:
        raise GraphError(
            f"{where}: expected a stream of tokens, got a constant or parameter, "
            "which never arrives or ends; use flow.pop or flow.repeat to make tokens of it"
        )
    return x


class _Merge(Choosing):
    traits = Traits(merging=True)

    def __init__(self, node: Node, environment: Environment) -> None:
        super().__init__(len(node.inputs))
        self._path = node.path
        self._arrivals: deque[tuple[Channel, int]] = deque()

    def attach(self, actor: Actor) -> None:
        self._actor = actor
        self._ports = dict(zip(actor.inputs, itertools.count()))
        self._inputs = actor.inputs
        for channel in actor.inputs:
            channel.share_arrivals(self._arrivals)
            if channel.lazy:
                actor.poll_after_commit = True

    def ready(self, inputs: Sequence[Channel]) -> int:
        """A whole choice is as long as the inputs are many, so it is made only to be recorded."""
        if self._actor.network.observers or self.chooser != self.choose or len(inputs) == 1:
            self.only_port = None
            return super().ready(inputs)
        self._forget_consumed()
        self.only_port = self._ports[self._arrivals[0][0]] if self._arrivals else 0
        return min(1, len(self._arrivals))

    def export_state(self) -> dict[str, Any]:
        waiting = [(c, count) for c, count in self._arrivals if count > c.consumed]
        order = [[self._ports[c], count - c.consumed] for c, count in waiting]
        return {self._path: {"arrivals": order}}

    def load_state(self, states: dict[str, Any]) -> None:
        self._arrivals.extendleft(
            (self._inputs[port], count) for port, count in states[self._path]["arrivals"][::-1]
        )

    def choose(self, inputs: Sequence[Channel]) -> Choice | None:
        self._forget_consumed()
        if not self._arrivals:
            return None
        return tuple(int(channel is self._arrivals[0][0]) for channel in inputs)

    def execute(self, claim: Claim) -> None:
        self._forget_consumed()
        claim.outputs = (claim.tokens[claim.needs.index(1) if self.only_port is None else 0],)
        claim.taken = claim.fired = 1

    def _forget_consumed(self) -> None:
        while self._arrivals:
            channel, produced = self._arrivals[0]
            if channel.tokens and channel.consumed < produced:
                return
            self._arrivals.popleft()

    def lacking(self, inputs: Sequence[Channel]) -> list[Channel]:
        if any(map(_TOKENS, inputs)):
            return []
        return list(itertools.filterfalse(_IS_CLOSED, inputs)) or list(inputs)


MERGE = register(
    Operator(
        "merge",
        ("*values",),
        lambda *types: common_type(types),
        behavior=_Merge,
        gradient=Movement.PASSES,
        rates=lambda node: Rates((None,) * len(node.inputs), (None,), merging=True),
    )
)


def merge(*values: Any, name: str | None = None) -> Value:
    """The tokens of all the values, in the order of their arrival. It ends when they all have."""
    if not values:
        raise GraphError(f"merge ({user_line()}): expected one or more values, got none")
    return MERGE(*(_counted("merge", x) for x in values), name=name)


_SAMPLED, _PACE, _DEFAULT = range(3)


class _Latest(Choosing):
    def __init__(self, node: Node, environment: Environment) -> None:
        super().__init__(len(node.inputs))
        self._path = node.path
        self._newest: list[Any] = []

    def choose(self, inputs: Sequence[Channel]) -> Choice | None:
        fresh, defaults = len(inputs[_SAMPLED].tokens), len(inputs) - _DEFAULT
        self.ignores_room = bool(fresh)
        if fresh:
            return (fresh, 0) + (0,) * defaults
        if inputs[_PACE].tokens and (self._newest or defaults):
            return (0, 1) + (1,) * defaults
        return None

    def execute(self, claim: Claim) -> None:
        claim.taken = 1
        if claim.tokens[_SAMPLED]:
            self._newest = claim.tokens[_SAMPLED][-1:]
        else:
            claim.outputs, claim.fired = (self._newest or claim.tokens[_DEFAULT],), 1

    def lacking(self, inputs: Sequence[Channel]) -> list[Channel]:
        if not inputs[_PACE].tokens:
            return [inputs[_PACE]]
        has_one = self._newest or inputs[_SAMPLED].tokens or len(inputs) > _DEFAULT
        return [] if has_one else [inputs[_SAMPLED]]

    def export_state(self) -> dict[str, Any]:
        return {self._path: {"newest": self._newest}}

    def load_state(self, states: dict[str, Any]) -> None:
        self._newest = list(states[self._path]["newest"])


LATEST = register(
    Operator(
        "latest",
        ("x", "at", "*default"),
        lambda x, at, *default: common_type([x, *default]),
        behavior=_Latest,
        gradient=Movement.PASSES,
        rates=lambda node: Rates((None, 1, None)[: len(node.inputs)], (1,), sampled=(_SAMPLED,)),
    )
)


def latest(x: Any, at: Any, *, default: Any = NOTHING, name: str | None = None) -> Value:
    """For each token of `at`, the newest token of `x`, whose producer it never holds up.

    Until `x` has given one, it gives the constant or parameter `default`, or else waits.
    """
    defaults = [] if default is NOTHING else [as_value(default)]
    if defaults and not defaults[0].node.is_static:
        raise GraphError(f"latest ({user_line()}): default= must be a constant or a parameter")
    return LATEST(_counted("latest", x), _counted("latest", at), *defaults, name=name)


class _DropOldest(Choosing):
    """Tokens wait on its input, so that the one it gives on demand is as new as can be."""

    traits = Traits(on_demand=True)

    def __init__(self, node: Node, environment: Environment) -> None:
        super().__init__(1)
        self._keep: int = node.attributes["keep"]

    def attach(self, actor: Actor) -> None:
        self._actor = actor
        actor.inputs[0].resize(max(actor.inputs[0].capacity, self._keep + 1))

    def choose(self, inputs: Sequence[Channel]) -> Choice | None:
        actor, waiting = self._actor, len(inputs[0].tokens)
        self.ignores_room = False
        # With no consumer left, it lets its tokens go, or it could never end.
        is_due = waiting and (actor.is_wanted() or all(c.abandoned for c in actor.outgoing))
        if waiting <= self._keep:
            return (1, True) if is_due else None  # with no room, its actor waits as any other
        if is_due and not any(channel.is_full for channel in actor.outgoing):
            return 1, True
        if actor.consumers_are_moving():
            actor.wake()  # they are not behind: they have not had their turn
            return None
        self.ignores_room = True
        return waiting - self._keep, False

    def execute(self, claim: Claim) -> None:
        count, gives = self.choice
        claim.taken = 1
        if gives:
            claim.outputs, claim.fired = claim.tokens, 1
        else:
            self._actor.tally.dropped += count

    def lacking(self, inputs: Sequence[Channel]) -> list[Channel]:
        return [channel for channel in inputs if not channel.tokens]


DROP_OLDEST = register(
    Operator(
        "drop_oldest",
        ("x",),
        lambda x, keep: x,
        behavior=_DropOldest,
        gradient=Movement.PASSES,
        rates=lambda node: Rates((1,), (None,)),
    )
)


def drop_oldest(x: Any, keep: int = 1, *, name: str | None = None) -> Value:
    """While the consumer is behind, hold only the newest `keep` tokens, and count the others."""
    kept = declare_count("drop_oldest: keep", keep)
    return DROP_OLDEST(_counted("drop_oldest", x), name=name, keep=kept)


class _Interrupter(Behavior):
    def __init__(self, node: Node, environment: Environment) -> None:
        self._path, self._interrupt = node.path, environment.interrupt

    def execute(self, claim: Claim) -> None:
        if any(bool(flag) for flag in claim.tokens[0]):
            self._interrupt(self._path)
        claim.taken = claim.fired = claim.count


def _interrupter_type(when: TokenType, *, node: str) -> tuple[TokenType, ...]:
    check_single("when", when)
    return ()


INTERRUPT = register(
    Operator(
        "interrupt", ("when",), _interrupter_type, (), behavior=_Interrupter, runs_user_code=True
    )
)


def interrupt(node: str, when: Any, *, name: str | None = None) -> None:
    """At each true token of `when`, do what `stream.interrupt(node)` does.

    `node` is a node's or a meta-operator's path. Inside a meta-operator, it is sought there first.
    """
    if not isinstance(node, str):
        raise GraphError(
            f"interrupt ({user_line()}): expected a node's path, got {node!r}; "
            "give that node a name=, and pass the same text here"
        )
    INTERRUPT.apply([_counted("interrupt", when)], {"node": node}, name)
