"""Memorize: the node that holds initial tokens, and the only way to close a cycle."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from dataflow import ops
from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Behavior, Claim, Mapping, Traits
from dataflow.actors.channel import Channel
from dataflow.actors.control import downstream
from dataflow.actors.wiring import Environment
from dataflow.errors import GraphError, NaNWarning
from dataflow.flow.steering import check_single
from dataflow.graph.gradient import Movement
from dataflow.graph.names import user_line
from dataflow.graph.node import Node, Rates, Value, unite
from dataflow.graph.operator import Operator, as_value, constant
from dataflow.graph.registry import register
from dataflow.graph.tokens import conform
from dataflow.graph.types import TokenType, declare_count, declare_type, type_of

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


class NanWatch:
    """Warns once of a NaN that is fed to a Memorize. Machine code leaves a mark instead."""

    __slots__ = ("_environment", "_is_on", "_last", "_node")

    def __init__(self, node: Node, environment: Environment) -> None:
        self._node, self._environment = node, environment
        self.start()

    def start(self) -> None:
        held: TokenType = self._node.attributes["type"]
        self._is_on, self._last = held.is_array and held.dtype.kind in "fc", None

    def look_at(self, tokens: Sequence[Any]) -> None:
        for token in tokens if self._is_on else ():
            if token is not self._last and np.isnan(token).any():  # a cache may just be kept
                self._is_on, self._last = False, None
                self._environment.warn(NaNWarning.at(self._node.path))
                return
            self._last = token


class _Memory(Behavior):
    """The state lives as tokens on `previous`. Putting the first ones there is not a firing."""

    traits = Traits(regular=True)
    starting = True

    def __init__(self, node: Node, environment: Environment) -> None:
        self._node, self._environment = node, environment
        self._type: TokenType = node.attributes["type"]
        self._delay: int = node.attributes["delay"]
        steps = node.attributes["steps"]
        self._steps_left: int = sys.maxsize if steps is None else steps
        self._checks = [value.type != self._type for value in node.inputs]
        self._watch = NanWatch(node, environment)
        self._first: list[Any] = []
        self._held: deque[Any] = deque(maxlen=self._delay)
        self._owed: deque[Any] = deque()
        """Loaded tokens that take the place of those still on their way round the loop."""
        self.needs = _BEFORE_START

    def attach(self, actor: Actor) -> None:
        self._actor = actor

    def ready(self, inputs: Sequence[Channel]) -> int:
        return min(super().ready(inputs), 1 if self.starting else self._steps_left)

    def execute(self, claim: Claim) -> None:
        if self.starting:
            self._first = [self._checked(INITIAL, claim.tokens[INITIAL][0])]
            self._held += self._first * self._delay
            claim.outputs = (), list(self._held)
            claim.taken, claim.released = 1, (INITIAL,)
            self.needs, self.starting = _AFTER_START, False
        else:
            fed: list[Any] = []
            try:
                for token in claim.tokens[FED]:
                    fed.append(self._checked(FED, token))
            finally:
                claim.taken = claim.fired = len(fed)
                claim.outputs = fed, self._remember(fed)
        self.done = not self._steps_left

    def export_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"held": list(self._held)}
        if self._owed:
            state["owed"] = list(self._owed)
        if not self._node.inputs[INITIAL].node.is_static:
            state["first"] = self._first
        if self._node.attributes["steps"] is not None:
            state["steps_left"] = self._steps_left
        return {self._node.path: state}

    def load_state(self, states: dict[str, Any]) -> None:
        state = states[self._node.path]
        held, owed, self._first = (
            [conform("this Memorize", self._type, token) for token in tokens]
            for tokens in (state["held"], state.get("owed", ()), state.get("first", self._first))
        )
        self._owed = deque(owed)
        self._steps_left = state.get("steps_left", self._steps_left)
        self._hold(held)

    def _hold(self, held: list[Any]) -> None:
        if not held:
            return
        if len(held) != self._delay:
            raise ValueError(f"expected {self._delay} tokens, got {len(held)}")
        self._watch.start()
        self._held, channels = deque(held, self._delay), self._actor.outputs[PREVIOUS]
        if self.starting:
            self.needs, self.starting = _AFTER_START, False
            self._actor.inputs[INITIAL].abandon()
            for channel in channels:
                channel.put(held)
            return
        # A round that has read its token goes on with it, and what it feeds back is replaced.
        unread = min(
            [self._delay, *(len(c.tokens) for c in channels if self._actor in downstream([c]))]
        )
        self._owed = deque(held[unread:])
        for channel in channels:
            count = min(unread, len(channel.tokens)) if isinstance(channel.consumer, Actor) else 0
            channel.tokens[len(channel.tokens) - count :] = held[unread - count : unread]

    def reset(self, paths: Collection[str], fresh: Callable[[], Behavior]) -> None:
        if not self.starting:
            start = self._node.inputs[INITIAL]
            first = [self._environment.token(start)] if start.node.is_static else self._first
            self.load_state(fresh().export_state())
            # The very token, and no copy, so that a tape knows where it came from.
            self._first = [
                t if self._type.admits(type_of(t)) else self._checked(INITIAL, t) for t in first
            ]
            self._hold(self._first * self._delay)

    def refill(self) -> None:
        self._owed.clear()
        for channel in () if self.starting else self._actor.outputs[PREVIOUS]:
            channel.put(list(self._held))

    def _remember(self, fed: list[Any]) -> list[Any]:
        """What `previous` gets for these fed tokens."""
        self._steps_left -= len(fed)
        self._watch.look_at(fed)
        replaced = [self._owed.popleft() for _ in range(min(len(fed), len(self._owed)))]
        previous = replaced + fed[len(replaced) :]
        self._held += previous
        return previous

    def _checked(self, port: int, token: Any) -> Any:
        return conform("this Memorize", self._type, token) if self._checks[port] else token


MEMORIZE = register(
    Operator(
        "memorize",
        inputs=("initial", "fed"),
        outputs=("current", "previous"),
        infer=_infer,
        behavior=_Memory,
        gradient=Movement.CONFORMS,
        rates=_rates,
        delayed_output=PREVIOUS,
    )
)


class _Restarting(Mapping):
    """Follows a Memorize's `previous`, whose first token is the initial one."""

    def __init__(self, node: Node, environment: Environment) -> None:
        super().__init__(self._choose, 2, 1)
        self._path, self._delay = node.path, node.attributes["delay"]
        self._state: dict[str, Any] = {"first": [], "owed": 0}

    def _choose(self, previous: Any, reset: Any) -> Any:
        first = self._state["first"] or [previous]
        owed = self._delay if reset else self._state["owed"]
        self._state = {"first": first, "owed": max(0, owed - 1)}
        return first[0] if owed else previous

    def export_state(self) -> dict[str, Any]:
        return {self._path: self._state}

    def load_state(self, states: dict[str, Any]) -> None:
        self._state = states[self._path]


RESTART = register(
    Operator(
        "restart",
        ("previous", "reset"),
        lambda x, reset, delay: x,
        behavior=_Restarting,
        gradient=Movement.PASSES,
    )
)


def _with_reset(node: Node, reset: Value) -> Value:
    initial, previous = node.inputs[INITIAL], node.outputs[PREVIOUS]
    delay = node.attributes["delay"]
    try:
        check_single("reset=", reset.type)
    except GraphError as error:
        raise GraphError(f"{node}: {error}") from None
    fixed = previous.type.is_fixed and reset.type.is_fixed
    if fixed and delay == 1 and initial.node.is_static:  # array maths, so the loop can be fused
        return ops.where(reset.reshape(()), initial, previous)
    return RESTART(previous, reset, delay=delay)


class Memorize:
    """A loop under construction: read `previous`, then `feed` the next value, once."""

    def __init__(self, node: Node, previous: Value) -> None:
        self._node, self._previous = node, previous

    @property
    def previous(self) -> Value:
        """The initial token h0, and then every fed token: h0..hN."""
        return self._previous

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
        node.rewire([*node.inputs, fed])
        return node.outputs[CURRENT]


def _holds_no_number(initial: Any) -> bool:
    """An empty list says nothing of a dtype, and is how a history starts."""
    return isinstance(initial, list | tuple) and all(map(_holds_no_number, initial))


def memorize(
    initial: Any,
    *,
    steps: int | None = None,
    delay: int = 1,
    shape: Iterable[int | None] | None = None,
    reset: Any = None,
    name: str | None = None,
) -> Memorize:
    """Hold a state that starts as `initial`: an array, any object, or a value's first token.

    With `steps=n` both ports stop after the nth fed token. `delay=k` starts `previous` with k
    copies of the initial token. The state has the type of `initial`, unless `shape` loosens it.
    `reset` has a bool for each step, and a true one makes that step start from `initial`.
    """
    start = (
        constant(initial, object)
        if shape is None and _holds_no_number(initial)
        else as_value(initial)
    )
    attributes = {
        "steps": None if steps is None else declare_count("memorize: steps=", steps, least=0),
        "delay": declare_count("memorize: delay=", delay),
        "type": start.type if shape is None else declare_type("memorize", shape, start.dtype),
    }
    node = MEMORIZE.apply([start], attributes, name)
    previous = node.outputs[PREVIOUS] if reset is None else _with_reset(node, as_value(reset))
    return Memorize(node, previous)
