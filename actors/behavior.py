"""What an actor does when it fires, apart from when it may. `actor.py` has that.

A behavior *executes* a claim. The claim may cover many firings, and execution may stop after any of
them: what it did not take was never removed.

An actor's progress is counted in *moves*, which do not depend on how its work was cut into claims.
Starting a firing is one move, and so is each advance of a firing that gives its tokens one by one.
Replay holds each actor to the moves that it had made when a control event came.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import islice
from time import perf_counter
from typing import Any, Protocol, Self, TypeAlias

import attrs

from dataflow.actors.channel import ALL, Channel

Row: TypeAlias = Sequence[Any]
Choice: TypeAlias = tuple[int, ...]

MOST_PER_CLAIM = 256
"""Keeps one claim short where the room is unbounded."""


class _Nothing(enum.Enum):
    NOTHING = enum.auto()

    def __repr__(self) -> str:
        return "df.NOTHING"


NOTHING = _Nothing.NOTHING
"""In place of a token: this output gets none."""


@attrs.define(eq=False)
class Claim:
    behavior: Behavior
    count: int = 0
    """How many firings the tokens are enough for."""
    needs: Sequence[int] = ()
    tokens: Sequence[list[Any]] = ()
    room: int = 1
    deadline: float = math.inf
    """Execution should stop after the firing that passes this `perf_counter` time."""
    budget: int = ALL
    """The most moves that a stepwise behavior may make."""

    taken: int = 0
    """How many firings have read their tokens."""
    fired: int = 0
    """How many firings have ended. One that gives many tokens may span several claims."""
    advances: int = 0
    outputs: Sequence[Sequence[Any]] = ()
    error: Exception | None = None
    culprit: str | None = None
    """The node that failed, if the actor stands for several."""
    released: Sequence[int] = ()
    """Input ports that will never be read again."""

    @property
    def moves(self) -> int:
        # A port is released as a Memorize takes its initial value, which a region has no part of.
        return 0 if self.released else self.taken + self.advances + (self.error is not None)


ParallelFor: TypeAlias = Callable[[Callable[[], None]], None]
"""Runs some work on this thread and on any others that are free, and waits for those that began."""


class BatchFunction(Protocol):
    """Executes the claims of several streams in one go. Results and errors stay per claim."""

    @property
    def limit(self) -> int:
        """The most firings that one call on the event loop should hold."""

    @property
    def may_be_long(self) -> bool:
        """If so, a fresh behavior that takes over from the original must be as good as it."""

    @property
    def shared_seconds(self) -> float:
        """What a call takes beyond its firings' estimates, however many they are."""

    def estimate(self, inputs: Sequence[Channel], number: int, /) -> float:
        """The most seconds that a firing is likely to take, on the tokens at this place."""

    def execute(self, claims: Sequence[Claim], parallel_for: ParallelFor | None) -> None: ...


@attrs.frozen(kw_only=True)
class Traits:
    """What never changes about a kind of behavior."""

    regular: bool = False
    """Each firing gives one token to each output, so a claim's tokens tell their own firings."""
    stepwise: bool = False
    """It counts `advances`, and keeps to a claim's `budget`."""
    merging: bool = False
    """It goes on until all its inputs have ended."""
    on_demand: bool = False
    """It gives a token only when a consumer asks."""
    discards: bool = False
    """It ignores input by design, so what it leaves is no leftover."""
    gives_own_tokens: bool = False
    """It keeps no hold on a token that it gives, and never gives one twice."""
    forwards: bool = False
    """It only steers the tokens of other nodes, so a recording needs no digests of its own."""
    asynchronous: bool = False
    """Its firings run outside the scheduler."""
    only_copies: bool = False
    """It counts and copies samples, and refuses none, so it may be a part of a region's front."""


class Tally:
    """A node's counts for its statistics, beside its actor's. Most never leave these values."""

    dropped: int = 0
    errors: int = 0
    abandoned_threads: int = 0
    limit_waits: int = 0
    limit_seconds: float = 0.0
    batch_sizes: dict[int, int] | None = None


class NodeState:
    """A behavior as snapshots and control events see it, between its claims."""

    unused = 0
    """The tokens that it holds, and that no output has had."""

    def export_state(self) -> dict[str, Any]:
        """Between firings, the state of each of its nodes that has any, by node path.

        A state is a dict of arrays, bytes and JSON values, in a layout that no back end decides.
        A Memorize's is `{"held": tokens}`: the next `delay` tokens of `previous`, oldest first.
        """
        return {}

    def load_state(self, states: dict[str, Any]) -> None:
        """Take on states of the form that `export_state` gives. Nodes not named keep theirs."""

    def take_over(self, original: Self) -> None:
        """A fresh behavior takes on the state of one that stays as it is, for a long call."""
        if states := original.export_state():
            self.load_state(states)

    def reset(self, paths: Collection[str], fresh: Callable[[], Behavior]) -> None:
        """Return these nodes to the state of a `fresh` behavior, once any firing has ended."""
        self.export_firing()  # so that the rest of it no longer depends on the state
        if states := {p: state for p, state in fresh().export_state().items() if p in paths}:
            self.load_state(states)

    def abort(self) -> None:
        """Give up any firing or flush that has begun."""

    def interrupt(self, paths: Collection[str], fresh: Callable[[], Behavior]) -> None:
        """The actor's channels have been emptied. Drop the work in hand, and start afresh."""
        self.abort()
        self.reset(paths, fresh)

    def refill(self) -> None:
        """Put any initial tokens back, after a reset that has emptied the channels."""

    def export_firing(self) -> list[Any] | None:
        """The tokens that an unfinished firing has still to give, if they can be known."""
        return None

    def load_firing(self, rest: list[Any], *, flushing: bool) -> None:
        raise ValueError("it is not a node that can stop within a firing")


class Behavior(NodeState):
    """One node's work in one stream, as its actor sees it. Most define only `execute`."""

    traits = Traits()
    batch: BatchFunction | None = None
    most_firings = MOST_PER_CLAIM
    """In one claim."""

    # What the next claim is for. `ready` may change these.
    needs: Sequence[int] = (1,)
    """The tokens that a firing takes from each input."""
    only_port: int | None = None
    """In place of `needs`, where inputs are many: the one that it takes a token from."""
    ignores_room = False
    """It gives nothing, or gives what had room when its firing began."""
    starting = False
    """It only puts initial tokens in place."""

    # How things stand after a claim. `execute` and `flush` may change these.
    busy = False
    """A firing or a flush has more to give, and needs no further input."""
    in_flight = 0
    """How many firings have begun outside the scheduler and have not been committed as ended."""
    is_waiting = False
    """Until a token comes or one of those firings reports, another turn would find nothing."""
    done = False
    """It will never fire again, whatever arrives."""
    is_held = False
    """It waits for something outside the network, which is sure to let it go on."""
    computing = False
    """Its state is ahead of its commits, by work that needs only the processor."""

    # For a node that runs a network for each key.
    keys = 0
    nested_actors: Sequence[Any] = ()
    """An `Actor` for each node in there, or in a region's front, which only has its counts."""
    leftovers: dict[str, int] = {}  # noqa: RUF012 - one that has any makes its own
    """By channel in there."""

    def attach(self, actor: Any) -> None:
        """Called once with its `Actor`, when all the stream's actors exist and before any fires."""

    def move_to(self, actor: Any) -> None:
        """Between firings, go on in another actor of the same node, as a key's state does."""
        self.attach(actor)

    def close(self) -> None:
        """Called once, however the actor ends."""

    def ready(self, inputs: Sequence[Channel]) -> int:
        """How many firings the queued tokens allow."""
        count = 1 << 30
        for channel, need in zip(inputs, self.needs):  # noqa: B905 - a keyword doubles its cost
            if need and len(channel.tokens) < count * need:
                count = len(channel.tokens) // need
        return count

    def lacking(self, inputs: Sequence[Channel]) -> list[Channel]:
        """The inputs that the next firing waits for. If one of them is closed, the actor ends."""
        return [c for c, need in zip(inputs, self.needs, strict=True) if len(c.tokens) < need]

    def has_results(self) -> bool:
        """Whether a firing in flight has given something that waits for its commit."""
        return False

    def computing_actors(self) -> Sequence[Any]:
        """While it is `computing`, those of its nested networks that may be given a turn."""
        return ()

    def queue_progress(self) -> int:
        """While a firing waits its turn at a limit, a number that changes as that queue moves."""
        return 0

    def execute(self, claim: Claim) -> None:
        """Fill in the claim's results. If this raises, the results so far still count."""
        raise NotImplementedError

    def flush(self) -> None:
        """The input has ended. Become `busy` if anything is left to give."""


class Mapping(Behavior):
    """One token from each input makes one token for each output."""

    traits = Traits(regular=True)

    def __init__(self, function: Callable[..., Any], inputs: int, outputs: int) -> None:
        self.function = function
        self.needs = (1,) * inputs
        self.width = outputs

    def execute(self, claim: Claim) -> None:
        results: list[Any] = []
        function = self.function
        try:
            for operands in zip(*claim.tokens):  # noqa: B905 - a keyword doubles what it costs
                results.append(function(*operands))
                if perf_counter() > claim.deadline:
                    break
        finally:
            claim.taken = claim.fired = len(results)
            claim.outputs = (results,) if self.width == 1 else list(zip(*results, strict=True))

    def call(self, tokens: Sequence[Any]) -> Row:
        """A whole firing with no actor, as in a body."""
        result = self.function(*tokens)
        return (result,) if self.width == 1 else result


class Filtering(Behavior):
    """One token from each input makes a row, with a token or `NOTHING` for each output."""

    def __init__(self, function: Callable[..., Row], inputs: int, outputs: int) -> None:
        self.function = function
        self.needs = (1,) * inputs
        self.width = outputs

    def execute(self, claim: Claim) -> None:
        rows: list[Row] = []
        function, deadline = self.function, claim.deadline
        try:
            for operands in zip(*claim.tokens) if self.needs else [()] * claim.count:  # noqa: B905
                if rows and perf_counter() > deadline:
                    break
                rows.append(function(*operands))
        finally:
            claim.taken = claim.fired = len(rows)
            claim.outputs = by_port(rows)

    def call(self, tokens: Sequence[Any]) -> Row:
        return self.function(*tokens)


def by_port(rows: Sequence[Row]) -> list[list[Any]]:
    if len(rows) == 1:
        ports = []
        for token in rows[0]:
            ports.append([] if token is NOTHING else [token])
        return ports
    return [[t for t in port if t is not NOTHING] for port in zip(*rows, strict=True)]


class Expanding(Behavior):
    """One token makes any number for the one output. A long firing resumes as room appears."""

    traits = Traits(stepwise=True)
    once = False
    """It has only producers for inputs, and fires a single time."""
    _rest: Iterator[Any] = iter(())
    _flushing = False

    def expand(self, token: Any) -> Iterable[Any]:
        raise NotImplementedError

    def give_at_end(self, tokens: Sequence[Any]) -> None:
        self._rest, self.busy, self._flushing = iter(tokens), True, True

    @property
    def most_firings(self) -> int:  # type: ignore[override]
        return 1 if self.once else MOST_PER_CLAIM

    def execute(self, claim: Claim) -> None:
        results: list[Any] = []
        claim.outputs = (results,)
        if claim.count == 1 and claim.budget == ALL and len(claim.tokens) == 1:
            made = self.expand(claim.tokens[0][0])
            claim.taken, self.done = 1, self.once
            if type(made) is list and len(made) < claim.room:  # the usual case: it all fits
                claim.outputs, claim.fired, claim.advances = (made,), 1, len(made) + 1
                return
            self._rest, self.busy = iter(made), True
        while (wanted := claim.room - len(results)) > 0:
            if (moves := claim.budget - claim.taken - claim.advances) <= 0:
                return
            if not self.busy:
                if claim.taken == claim.count:
                    return
                made = self.expand(*[tokens[claim.taken] for tokens in claim.tokens])
                self.done, moves = self.once, moves - 1
                claim.taken += 1
                self._rest, self.busy = iter(made), True
            given = list(islice(self._rest, wanted := min(moves, wanted)))
            results += given
            claim.advances += len(given)
            if len(given) < wanted:
                self.busy = False
                claim.advances += 1
                claim.fired += not self._flushing

    def abort(self) -> None:
        self._rest, self.busy = iter(()), False

    def export_firing(self) -> list[Any] | None:
        rest = list(self._rest)
        self._rest = iter(rest)
        return rest if self.busy else None

    def load_firing(self, rest: list[Any], *, flushing: bool) -> None:
        self._rest, self.busy, self.done, self._flushing = iter(rest), True, self.once, flushing


class Choosing(Behavior):
    """Timing enters here alone: `chooser` looks at what has arrived, and replay replaces it.

    A choice starts with the number of tokens to take from each input. Execution depends only on it.
    """

    choice: Choice = ()

    def __init__(self, inputs: int) -> None:
        self.needs = (0,) * inputs
        self.chooser: Callable[[Sequence[Channel]], Choice | None] = self.choose

    def choose(self, inputs: Sequence[Channel]) -> Choice | None:
        raise NotImplementedError

    def ready(self, inputs: Sequence[Channel]) -> int:
        choice = self.chooser(inputs)
        if choice is None:
            return 0
        self.choice, self.needs = choice, choice[: len(inputs)]
        return 1
