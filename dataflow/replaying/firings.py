"""Put an actor's commits together into firings, to show to a user."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import attrs

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import NOTHING, Claim
from dataflow.compiler.plan import Unit
from dataflow.recording.journal import begun, taken_tokens
from dataflow.replaying.stand_in import StandIn

_MOST_KEPT = 100
"""Of the tokens at one port of a firing, which may last as long as its stream."""


@attrs.define
class ReplayedFiring:
    node: str
    number: int
    taken: list[list[Any]]
    given: list[list[Any]]
    is_copy: bool = False
    """Its tokens came from the recording."""

    @property
    def inputs(self) -> list[Any]:
        return [token for tokens in self.taken for token in tokens]

    @property
    def outputs(self) -> list[Any]:
        """Where there are several ports, one that got no token shows `NOTHING`."""
        empty = [NOTHING] if len(self.given) > 1 else []
        return [token for tokens in self.given for token in tokens or empty]


class OpenFirings:
    """One actor's firings that have begun."""

    def __init__(self, actor: Actor, unit: Unit, *, whole: bool) -> None:
        """Unless they are kept `whole`, long firings keep only their latest tokens."""
        # What a branch or a loop exchanges with its own bodies shows in their nodes' firings.
        returns = unit.rates.returns if len(actor.inputs) - 1 in unit.rates.returns else ()
        self._ports = len(actor.inputs) - len(returns), len(unit.results)
        self._first_result = len(unit.outputs) - len(unit.results)
        self._actor, self._first_kept = actor, 0 if whole else -_MOST_KEPT
        behavior = actor.behavior
        self._overlaps = behavior.traits.asynchronous or isinstance(behavior, StandIn)
        self._overlaps &= not behavior.traits.merging
        self.unfinished: deque[ReplayedFiring] = deque()

    def advance(self, claim: Claim) -> tuple[list[ReplayedFiring], list[ReplayedFiring]]:
        """The firings that a commit takes tokens for or gives tokens of, and those that it ends."""
        if claim.released:
            return [], []
        actor, count, taken = self._actor, begun(claim), taken_tokens(claim)
        is_copy = isinstance(actor.behavior, StandIn) and actor.behavior.is_copy
        if count > 1:  # then each gives one token to each port
            firings = [
                ReplayedFiring(
                    actor.name,
                    actor.firings + n,
                    [
                        t[n * need : (n + 1) * need]
                        for t, need in zip(taken, claim.needs, strict=True)
                    ],
                    [list(tokens[n : n + 1]) for tokens in claim.outputs],
                    is_copy,
                )
                for n in range(count)
            ]
            return firings, firings
        ends = bool(claim.fired or claim.error)
        if not (count or ends or any(claim.outputs) or claim.advances):
            return [], []
        if not self.unfinished or (count and self._overlaps):
            self.begin()
        newest, oldest = self.unfinished[-1], self.unfinished[0]
        self._extend(newest.taken, taken)
        self._extend(oldest.given, claim.outputs[self._first_result :])
        oldest.is_copy = is_copy
        return [oldest, newest], [self.unfinished.popleft()] if ends else []

    def begin(self) -> ReplayedFiring:
        actor = self._actor
        taken, given = ([list[Any]() for _ in range(count)] for count in self._ports)
        self.unfinished.append(
            ReplayedFiring(actor.name, actor.firings + len(self.unfinished), taken, given)
        )
        return self.unfinished[-1]

    def _extend(self, ports: list[list[Any]], more: Sequence[Sequence[Any]]) -> None:
        for kept, tokens in zip(ports, more, strict=False):
            kept += tokens
            del kept[: self._first_kept]
