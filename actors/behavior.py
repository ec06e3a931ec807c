"""What an actor does when it fires, apart from when it may.

A firing has three parts. The actor *claims* tokens, which stay in their channels. Its behavior
*executes* the claim, and touches no channel. The actor *commits* the result. A claim may cover many
firings, and execution may stop after any of them: what it did not take was never removed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from time import perf_counter
from typing import Any, Protocol

import attrs

from dataflow.actors.channel import Channel


@attrs.define(eq=False)
class Claim:
    behavior: Behavior
    count: int
    """How many firings the tokens are enough for."""
    needs: Sequence[int]
    tokens: list[list[Any]]
    room: int
    deadline: float = math.inf
    """Execution should stop after the firing that passes this `perf_counter` time."""

    taken: int = 0
    """How many firings have read their tokens."""
    fired: int = 0
    """How many firings have ended. One that gives many tokens may span several claims."""
    outputs: Sequence[Sequence[Any]] = ()
    error: Exception | None = None
    released: Sequence[int] = ()
    """Input ports that will never be read again."""


class Batcher(Protocol):
    """Executes the claims of several streams in one go. Results and errors stay per claim."""

    limit: int
    """The most firings that one call should hold."""

    def execute(self, claims: Sequence[Claim]) -> None: ...


class Behavior:
    """One node's work and state in one stream."""

    needs: Sequence[int] = (1,)
    """The tokens that the next firing takes from each input."""
    batcher: Batcher | None = None
    busy = False
    """A firing or a flush has more to give, and needs no further input."""
    done = False
    """It will never fire again, whatever arrives."""

    def ready(self, inputs: Sequence[Channel]) -> int:
        """How many firings the queued tokens allow."""
        count = 1 << 30
        for channel, need in zip(inputs, self.needs, strict=False):
            if need and len(channel.tokens) < count * need:
                count = len(channel.tokens) // need
        return count

    def lacking(self, inputs: Sequence[Channel]) -> list[Channel]:
        """The inputs that the next firing waits for. If one of them is closed, the actor ends."""
        return [c for c, need in zip(inputs, self.needs, strict=True) if len(c.tokens) < need]

    def execute(self, claim: Claim) -> None:
        """Fill in the claim's results. If this raises, the results so far still count."""
        raise NotImplementedError

    def flush(self) -> None:
        """The input has ended. Become `busy` if anything is left to give."""

    def export_state(self) -> dict[str, Any]:
        """Between firings, the state of each of its nodes that has any, by node path.

        A state is a dict of arrays, bytes and JSON values, in a layout that no back end decides.
        A Memorize's is `{"held": tokens}`: the next `delay` tokens of `previous`, oldest first.
        """
        return {}

    def load_state(self, states: dict[str, Any]) -> None:
        """Take on states of the form that `export_state` gives. Nodes not named keep theirs."""


class Mapping(Behavior):
    """One token from each input makes one token for each output."""

    def __init__(self, function: Callable[..., Any], inputs: int, outputs: int) -> None:
        self.function = function
        self.needs = (1,) * inputs
        self.width = outputs

    def execute(self, claim: Claim) -> None:
        results: list[Any] = []
        function, deadline = self.function, claim.deadline
        try:
            for operands in zip(*claim.tokens, strict=True):
                results.append(function(*operands))
                if perf_counter() > deadline:
                    break
        finally:
            claim.taken = claim.fired = len(results)
            claim.outputs = (results,) if self.width == 1 else list(zip(*results, strict=True))


class Expanding(Behavior):
    """One token makes any number for the one output. A long firing resumes as room appears."""

    _rest: Iterator[Any]
    _flushing = False

    def expand(self, token: Any) -> Iterator[Any]:
        raise NotImplementedError

    def give_at_end(self, tokens: Sequence[Any]) -> None:
        self._rest, self.busy, self._flushing = iter(tokens), True, True

    def execute(self, claim: Claim) -> None:
        results: list[Any] = []
        claim.outputs = (results,)
        while self.busy or claim.taken < claim.count:
            if not self.busy:
                self._rest = self.expand(claim.tokens[0][claim.taken])
                claim.taken += 1
            results += islice(self._rest, claim.room - len(results))
            self.busy = len(results) == claim.room
            if self.busy:
                return
            claim.fired += not self._flushing
