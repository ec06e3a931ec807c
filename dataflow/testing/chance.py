"""What may go otherwise in a run: when tokens arrive, how long calls take, and which calls fail.

Each departure from a plain run is drawn as the run gets there, and is noted under a key. Given
those notes in place of a seed, the run repeats; given fewer of them, it is closer to a plain one.
A call's key has a digest of its tokens and not its number, so it outlasts the removal of others.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
import random
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from dataflow.actors.behavior import Behavior
from dataflow.actors.loop import Loop
from dataflow.actors.policy import Code, Methods, Policy
from dataflow.actors.wiring import Environment
from dataflow.flow.definition import Definition, is_recorded
from dataflow.graph.node import Node
from dataflow.streams import codec

MakeError: TypeAlias = Callable[[], Exception]

_SHORTEST, _LONGEST = 1e-3, 10.0
"""Delays, in seconds, are spread evenly over these orders of magnitude."""
_OUTAGE = 0.6
"""The chance that a call fails if its last attempt did. Otherwise few would reach a fallback."""
_JITTER = 1e-4
"""Sets calls apart in time, since trio wakes the tasks of one instant in an order of its own."""


@attrs.frozen
class Departure:
    what: Callable[[], str]
    """Puts the token or the call into words."""
    delay: float = 0.0
    fails: bool = False
    error: MakeError | None = None
    """If it fails with none, it runs out of time."""
    is_late: bool = False
    """It fails once its work is done, as when a reply is lost."""

    def __str__(self) -> str:
        fates = [f"is delayed by {self.delay:.3g} s"] if self.delay else []
        if self.fails:
            fate = "times out" if self.error is None else f"raises {self.error()!r}"
            fates.append(f"{fate} {'after' if self.is_late else 'before'} its work")
        return f"{self.what()} {' and '.join(fates)}"


Departures: TypeAlias = Mapping[Hashable, Departure]


class Chance:
    def __init__(
        self,
        given: Departures,
        seed: int | None,
        errors: Callable[[str], Sequence[MakeError]] | None,
    ) -> None:
        """With a `seed` it draws more. With no `errors`, by node, no call fails or times out."""
        self._given, self._errors = given, errors
        self._seed, rng = seed, random.Random(seed or 0)
        # Some runs have few faults and some many, since either kind may hide the other's bugs.
        self._fault_rate = 0 if seed is None else rng.choice([0, 0.05, 0.2, 0.5])
        self._delay_rate = 0 if seed is None else rng.choice([0, 0.2, 0.7])
        self.made: dict[Hashable, Departure] = {}

    def arrival(self, name: str, index: int) -> float:
        """The wait before an input's token."""
        key = name, index
        delay = self._delay(self._random(key), _LONGEST)
        drawn = Departure(lambda: f"token {index} of {name!r}", delay)
        return self._note(key, self._given.get(key, drawn)).delay

    def behavior(
        self, node: Node, definition: Definition, environment: Environment, loop: Loop
    ) -> Behavior:
        """The node's behavior, with no threads, and with its calls left to chance."""
        fields = attrs.asdict(definition, recurse=False)
        fields["policy"] = attrs.evolve(definition.policy, blocking=False)
        calls = _SimulatedCalls(self, node, definition.policy, loop)
        return _Simulated(**fields, calls=calls, must_wait=definition.waits).behavior(
            node, environment
        )

    def call(
        self,
        key: Hashable,
        what: Callable[[], str],
        calls: _SimulatedCalls,
        streak: int,
        waits: bool,
    ) -> Departure:
        timeout, rng = calls.policy.timeout, self._random(key)
        drawn = Departure(what, self._delay(rng, min(_LONGEST, (timeout or math.inf) / 2)) * waits)
        if self._seed is not None and self._errors and calls.is_impure:
            kinds: list[MakeError | None] = [*self._errors(calls.node.path)]
            kinds += [None] if timeout and calls.is_guarded else []
            if kinds and rng.random() < (_OUTAGE if streak else self._fault_rate):
                drawn = attrs.evolve(
                    drawn, fails=True, error=rng.choice(kinds), is_late=rng.random() < 0.5
                )
        chosen = self._given.get(key, drawn)
        if chosen.fails and not calls.may_fail(streak, is_late=chosen.is_late):
            chosen = Departure(what, chosen.delay)
        return self._note(key, chosen)

    def _random(self, key: Hashable) -> random.Random:
        """One for each key, so that nothing depends on the order in which tasks start."""
        return random.Random(repr((self._seed, key)))

    def _delay(self, rng: random.Random, most: float) -> float:
        if rng.random() >= self._delay_rate:
            return 0.0
        return min(most, _SHORTEST * math.pow(_LONGEST / _SHORTEST, rng.random()))

    def _note(self, key: Hashable, departure: Departure) -> Departure:
        if departure.delay or departure.fails:
            self.made[key] = departure
        return departure


class _SimulatedCalls:
    """One node's calls in one run."""

    def __init__(self, chance: Chance, node: Node, policy: Policy, loop: Loop) -> None:
        self._chance, self.node, self.policy, self._loop = chance, node, policy, loop
        self.is_impure = is_recorded(node)
        self.is_guarded = bool(policy.retries or policy.fallback or policy.restarts)
        self._counts: Counter[int] = Counter()
        self._streaks: Counter[int] = Counter()
        """By a digest of the tokens, the faults in a row."""
        self._restarts = 0
        self.yields = False

    def may_fail(self, streak: int, *, is_late: bool) -> bool:
        """A node that is ready for so many faults gets no more. One that is ready for none does."""
        policy = self.policy
        if streak < policy.retries and not (is_late and self.yields):
            return True
        if policy.restarts:
            self._restarts += 1
            return self._restarts <= policy.restarts
        return policy.fallback is not None or not self.is_guarded

    def on_the_spot(self, call: Callable[..., Any], *tokens: Any) -> Any:
        departure, _ = self._begin(tokens, waits=False)
        if departure.error is None:
            return call(*tokens)
        if departure.is_late and inspect.isgenerator(rows := call(*tokens)):
            return _first_then_raise(rows, departure.error)
        raise departure.error()

    async def in_time(self, call: Callable[..., Any], *tokens: Any) -> Any:
        departure, jitter = self._begin(tokens, waits=True)
        await self._loop.sleep(departure.delay + jitter)
        if departure.is_late or not departure.fails:
            result = call(*tokens)
            result = await result if inspect.iscoroutine(result) else result
            if not departure.fails:
                return result
            if inspect.isgenerator(result) or inspect.isasyncgen(result):
                return self._cut_short(result, departure)
        await self._fail(departure)

    def _begin(self, tokens: Sequence[Any], *, waits: bool) -> tuple[Departure, float]:
        digest, path = codec.digest(list(tokens)), self.node.path
        self._counts[digest] += 1
        count, streak = self._counts[digest], self._streaks[digest]

        def what() -> str:
            again = f", on its call {count} with that input," if count > 1 else ""
            return f"{path}({', '.join(map(codec.brief, tokens))}){again}"

        departure = self._chance.call((path, digest, count), what, self, streak, waits)
        if departure.fails:
            self._streaks[digest] += 1
        is_over = not departure.fails or streak >= self.policy.retries
        if is_over and self.policy.concurrency == 1:  # else an equal call may be amid its retries
            del self._streaks[digest]
        return departure, _JITTER * zlib.crc32(f"{path} {digest} {count}".encode()) / 2**32

    async def _cut_short(self, rows: Any, departure: Departure) -> AsyncIterator[Any]:
        if inspect.isgenerator(rows):
            with contextlib.closing(rows):
                first = list(itertools.islice(rows, 1))
        else:
            async with contextlib.aclosing(rows):
                first = [row for row in [await anext(rows, rows)] if row is not rows]
        for row in first:
            yield row
        await self._fail(departure)

    async def _fail(self, departure: Departure) -> None:
        if departure.error is None:
            await self._loop.event().wait()
        assert departure.error is not None
        raise departure.error()


def _first_then_raise(rows: Any, error: MakeError) -> Iterator[Any]:
    with contextlib.closing(rows):
        yield from itertools.islice(rows, 1)
    raise error()


@attrs.frozen(eq=False, slots=False)
class _Simulated(Definition):
    calls: _SimulatedCalls = attrs.field(kw_only=True)
    must_wait: bool = attrs.field(kw_only=True)

    @property
    def is_async(self) -> bool:
        return self.must_wait

    @property
    def is_plain(self) -> bool:
        """Never, since a plain function is called without its `Code`, and so could not fail."""
        return False

    def code_for(self, node: Node, environment: Environment) -> Code:
        code = super().code_for(node, environment)
        self.calls.yields = self.is_generator
        make_call = self.calls.in_time if self.must_wait else self.calls.on_the_spot

        def bind() -> Methods:
            methods = code.bind()
            return attrs.evolve(
                methods, call=functools.partial(make_call, methods.call), is_coroutine=False
            )

        return attrs.evolve(code, bind=bind)
