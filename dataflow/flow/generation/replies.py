"""The actor that steers a model through its replies, one *step* at a time.

    prompt, options, further inputs --> replies --> ids, last
                                        |     ^
         a piece of ids, its positions  v     |  the id that was chosen
                                      model --> sample --> Memorize

A step is a piece of the prompt, or the id made last. Only one is ever under way, and the model is
ordinary nodes. So it is batched with other streams' steps like any region, and a snapshot may fall
between any two moves. Each move takes one thing:

    awaits    takes                    and then
    PROMPT    a prompt                 sends its first piece
    PIECE     a piece's id, unused     sends the next piece
    ID        an id                    gives it, and sends it back in unless it is the last
    NOTHING   an id, unused            waits for a prompt, as its reply was interrupted

The first prompt also takes the Memorize's initial token, which means nothing.

The nodes of a step answer to this actor alone. No interrupt or reset reaches them, since one in
mid-step would leave some caches a row ahead of the others. An interrupt lets the step end, and
drops its id. Between steps those nodes are at rest, so this actor resets them there, when a reply
ends that is not to be remembered. That swaps each cache for its empty start, and copies nothing.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from dataflow.actors import control
from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Behavior, Claim, Mapping, Traits
from dataflow.actors.channel import Channel
from dataflow.actors.wiring import Environment
from dataflow.errors import GraphError
from dataflow.flow.generation.options import CHECKS, check_prompt
from dataflow.flow.generation.sampling import ID
from dataflow.graph.gradient import flat
from dataflow.graph.node import Node, Rates, nested_nodes, sealed
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.tokens import conform
from dataflow.graph.types import ANY, Array, TokenType
from dataflow.reach import reachable

CHOSEN = 0
_HALVING_POSITION = 384
"""About where an id's attention costs a small model as much as its weights do."""
_FLAG, _IDS = TokenType((), np.dtype(bool)), TokenType((None,), np.dtype(np.int64))
_OUTPUTS = {
    "ids": ID,
    "last": _FLAG,
    "piece": _IDS,
    "positions": _IDS,
    "opens": _FLAG,  # true for a reply's first step
    "settings": TokenType((3,), np.dtype(np.float64)),
    "made": ID,  # which numbers the random draws, so that pieces and interrupts use none up
    "further": ANY,  # a tuple for each reply
}
_NO_IDS, _GREEDY = sealed(np.zeros(0, np.int64)), sealed(np.array([0.0, 1.0, 1.0]))
_FLAGS = sealed(np.array(False)), sealed(np.array(True))


class _Awaits(enum.IntEnum):
    """Snapshots store these numbers."""

    PROMPT = 0
    PIECE = 1
    ID = 2
    NOTHING = 3


@attrs.define
class _Conversation:
    """All of the actor's state."""

    awaits: _Awaits = attrs.field(default=_Awaits.PROMPT, converter=_Awaits)
    is_new: bool = True
    position: int = 0
    """How many ids the model has been sent."""
    unsent: Array = _NO_IDS
    """The rest of the prompt. Between replies, what the next prompt follows."""
    made: int = 0
    is_reset: bool = False
    """A reset has come, and waits for the reply's end."""
    stop: Array = _NO_IDS
    left: int = 0
    settings: Array = _GREEDY


class _Replies(Behavior):
    most_firings = 1

    def __init__(self, node: Node, environment: Environment) -> None:
        self._path, self._stated = node.path, node.attributes
        self._is_single, self._state = _is_single(node), _Conversation()
        self._asked = (1,) * (len(node.inputs) - 1)
        self._for_an_id = (1,) + (0,) * (len(node.inputs) - 1)
        self._look_ahead()

    def attach(self, actor: Actor) -> None:
        self._actor = actor

    def ready(self, inputs: Sequence[Channel]) -> int:
        """A snapshot waits for rest, which a reply that is being read would not come to."""
        is_replying = self._state.awaits in (_Awaits.PIECE, _Awaits.ID)
        self.is_held = is_replying and bool(self._actor.network.holding)
        return 0 if self.is_held else super().ready(inputs)

    def execute(self, claim: Claim) -> None:
        state, given = self._state, dict[str, Any]()
        if state.awaits is _Awaits.PROMPT:
            given["further"] = self._open([tokens[0] for tokens in claim.tokens[1:]])
        elif state.awaits is _Awaits.ID:
            chosen = int(claim.tokens[CHOSEN][0])
            state.unsent = sealed(np.array([chosen], np.int64))
            state.made, state.left = state.made + 1, state.left - 1
            is_last = chosen in state.stop.tolist() or not state.left
            given = {"ids": state.unsent[0, ...], "last": _FLAGS[is_last]}
            state.awaits = _Awaits.NOTHING if is_last else _Awaits.ID
        claim.taken = 1
        try:
            if state.awaits is _Awaits.NOTHING:
                self._close()
            else:
                given |= self._step()
            claim.fired = 1
        finally:
            claim.outputs = [(given[port],) if port in given else () for port in _OUTPUTS]
        self._look_ahead()

    def _open(self, tokens: list[Any]) -> tuple[Any, ...]:
        state, prompt = self._state, check_prompt(tokens[0], self._stated["vocabulary"])
        asked = (check(token) for check, token in zip(CHECKS.values(), tokens[1:], strict=False))
        remember, stop, most, *settings = asked
        if not remember:
            self._forget()
        state.stop, state.left, state.settings = stop, most, sealed(np.array(settings, np.float64))
        state.unsent, state.is_new = sealed(np.concatenate([state.unsent, prompt])), False
        return tuple(tokens[1 + len(CHECKS) :])

    def _step(self) -> dict[str, Any]:
        state, context = self._state, self._stated["context"]
        if context is not None and (needed := state.position + len(state.unsent)) > context:
            raise ValueError(
                f"the context is full: the model holds {context:,} positions, and {needed:,} are "
                "needed; give a shorter prompt, lower max_tokens=, or reset a conversation that "
                "is remembered"
            )
        opens, start = state.awaits is _Awaits.PROMPT, state.position
        size = _piece_size(self._stated["piece"], start)
        piece, state.unsent = state.unsent[:size], state.unsent[size:]
        state.position += len(piece)
        state.awaits = _Awaits.PIECE if len(state.unsent) else _Awaits.ID
        return {
            "piece": piece,
            "positions": sealed(np.arange(start, state.position, dtype=np.int64)),
            "opens": _FLAGS[opens],
            "settings": _GREEDY if len(state.unsent) else state.settings,
            "made": sealed(np.array(state.made, np.int64)),
        }

    def _close(self) -> None:
        """No step is under way."""
        state = self._state
        self.done = self._is_single and bool(state.position)
        if state.is_reset or not self._stated["may_remember"]:
            self._forget()
        state.awaits, state.made = _Awaits.PROMPT, 0 if state.is_reset else state.made
        state.is_reset = False

    def _forget(self) -> None:
        if self._state.position:
            self._reset_model()
        self._state.position, self._state.unsent = 0, _NO_IDS

    def _reset_model(self) -> None:
        """The nodes that the chosen id depends on, but for the Memorize that brings it here."""

        def makers(channels: Iterable[Channel]) -> list[Actor]:
            found = (getattr(channel, "producer", None) for channel in channels)
            return [each for each in found if isinstance(each, Actor) and each is not self._actor]

        ends = [m for a in makers(self._actor.inputs[: CHOSEN + 1]) for m in makers(a.inputs)]
        actors, scope = list(reachable(ends, lambda a: makers(a.inputs))), _scope(self._path)
        paths = frozenset().union(*(_within(actor.spec.nodes, scope) for actor in actors))
        control.reset(actors, paths, unpaired=False)

    def _look_ahead(self) -> None:
        is_idle = self._state.awaits is _Awaits.PROMPT
        self.needs = (int(self._state.is_new), *self._asked) if is_idle else self._for_an_id

    def interrupt(self, paths: Collection[str], fresh: Callable[[], Behavior]) -> None:
        if self._state.awaits is not _Awaits.PROMPT:
            self._state.awaits = _Awaits.NOTHING

    def reset(self, paths: Collection[str], fresh: Callable[[], Behavior]) -> None:
        self._state.is_reset = True
        if self._state.awaits is _Awaits.PROMPT:
            self._close()

    def export_state(self) -> dict[str, Any]:
        state = attrs.asdict(self._state, recurse=False)
        return {self._path: state | {"awaits": int(state["awaits"])}}

    def load_state(self, states: dict[str, Any]) -> None:
        state, where = _Conversation(**states[self._path]), f"node {self._path!r}"
        if not all(type(n) is int and n >= 0 for n in (state.position, state.made, state.left)):
            raise ValueError(f"{where} has a count that is no whole number")
        state.stop, state.unsent = (conform(where, _IDS, x) for x in (state.stop, state.unsent))
        state.settings = conform(where, _OUTPUTS["settings"], state.settings)
        self._state = state
        self._look_ahead()


def _piece_size(first: int, position: int) -> int:
    """An id's attention grows with its position, so pieces shrink to take about the same time."""
    return max(1, first // 8, first * _HALVING_POSITION // (_HALVING_POSITION + position))


def _is_single(node: Node) -> bool:
    """With constants and parameters alone, there is one reply."""
    return all(value.node.is_static for value in node.inputs[CHOSEN + 1 :])


def _rates(node: Node) -> Rates:
    # A reply takes one token from each input, and its steps one from the cycle.
    consume = (None, *[1] * (len(node.inputs) - 1))
    produce = [1 if port == "further" else None for port in _OUTPUTS]
    return Rates(
        consume, tuple(produce), sampled=(CHOSEN,), returns=(CHOSEN,), finite=_is_single(node)
    )


def _infer(chosen: TokenType, prompt: TokenType, *_: TokenType, **__: Any) -> tuple[TokenType, ...]:
    is_ids = (
        prompt.is_array
        and prompt.dtype.kind in "iu"
        and prompt.overlaps(TokenType((None,), prompt.dtype))
    )
    if not (is_ids or prompt.dtype is object):
        raise GraphError(
            f"expected prompts of 1-d integer ids, got {prompt}; "
            'declare them with shape=(None,) and dtype="int64"'
        )
    return tuple(_OUTPUTS.values())


REPLIES = register(
    Operator(
        "replies",
        ("chosen", "prompt", *CHECKS, "*further"),
        _infer,
        tuple(_OUTPUTS),
        behavior=_Replies,
        rates=_rates,
        gradient=flat,
    )
)


class _FurtherInput(Mapping):
    traits = Traits(regular=True, forwards=True)

    def __init__(self, node: Node, environment: Environment) -> None:
        place = node.attributes["place"]
        super().__init__(lambda further: further[place], 1, 1)


FURTHER_INPUT = register(
    Operator(
        "further_input",
        ("further",),
        lambda further, *, place, type: type,
        behavior=_FurtherInput,
        gradient=flat,
    )
)


class _EachStep(Behavior):
    """Takes a token of `x` for a reply's first step, and gives it at every one."""

    traits = Traits(forwards=True)
    most_firings = 1

    def __init__(self, node: Node, environment: Environment) -> None:
        self._path, self._type, self._kept = node.path, node.outputs[0].type, list[Any]()
        self.needs = (1, 0)

    def ready(self, inputs: Sequence[Channel]) -> int:
        self.needs = (1, 1) if inputs[0].tokens and inputs[0].tokens[0] else (1, 0)
        return min(1, super().ready(inputs))

    def execute(self, claim: Claim) -> None:
        self._kept = claim.tokens[1] or self._kept
        claim.outputs, claim.taken, claim.fired = (self._kept[:],), 1, 1

    def close(self) -> None:
        self._kept = []

    def export_state(self) -> dict[str, Any]:
        return {self._path: {"kept": self._kept}}

    def load_state(self, states: dict[str, Any]) -> None:
        kept = states[self._path]["kept"][:1]
        self._kept = [conform(f"node {self._path!r}", self._type, token) for token in kept]


EACH_STEP = register(
    Operator(
        "each_step",
        ("opens", "x"),
        lambda opens, x: x,
        behavior=_EachStep,
        rates=lambda node: Rates((1, None), (1,)),
        gradient=flat,
    )
)


def _scope(path: str) -> str:
    return path.rpartition("/")[0] + "/"


@functools.lru_cache(16)
def _within(paths: tuple[str, ...], scope: str) -> frozenset[str]:
    return frozenset(path for path in paths if path.startswith(scope))


def step_paths(nodes: Iterable[Node]) -> frozenset[str]:
    """Of the nodes that answer to a `replies` node, and to no interrupt or reset."""
    members = list(nested_nodes(nodes))
    return frozenset(
        node.path
        for owner in members
        if owner.operator is REPLIES
        for scope in [_scope(owner.path)]
        for node in members
        if node is not owner and node.path.startswith(scope)
    )
