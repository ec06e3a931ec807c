"""Try seeded runs of a graph, and shrink the first that has a problem."""

from __future__ import annotations

import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from dataflow.compiler.plan import Plan
from dataflow.errors import InputError, choices
from dataflow.program import watchers_for
from dataflow.streams.codec import brief
from dataflow.streams.endpoint import Options
from dataflow.testing.chance import Chance, Departure, Departures, MakeError
from dataflow.testing.feeds import listed_feeds
from dataflow.testing.shrinking import fewer, lower, shrink
from dataflow.testing.virtual import Outcome, Trial

_OTHER_ORDERS = 8
"""A seed orders a smaller run in quite another way, so this many more are tried with it."""


@attrs.frozen
class Case:
    """One run, in full."""

    tokens: tuple[tuple[str, int], ...]
    """The input and number of each token that is sent."""
    departures: Departures = attrs.Factory(dict)
    order: int | None = None


@attrs.frozen
class Problem:
    kind: object
    """A smaller case counts only if its problem is of the same kind."""
    text: str
    error: BaseException | None = None


@attrs.frozen
class Result:
    case: Case
    outcome: Outcome
    context: Any


class Search:
    def __init__(
        self,
        plan: Plan,
        feeds: Mapping[str, Iterable[Any]],
        parameters: Mapping[str, Any] | None,
        make_context: Callable[[], Any],
        errors: Callable[[str], Sequence[MakeError]] | None = None,
        patience: float | None = None,
    ) -> None:
        """With no `errors`, nothing but timing varies."""
        self._plan, self._feeds, self._parameters = plan, listed_feeds(feeds), parameters
        self._make_context, self._errors, self._patience = make_context, errors, patience
        for name in sorted(self._feeds.keys() ^ plan.inputs.keys()):
            remedy = "give it a list" if name in plan.inputs else choices(name, plan.inputs)
            raise InputError(f"expected tokens for each input, and no more; for {name!r}, {remedy}")
        rounds = range(max(map(len, self._feeds.values()), default=0))
        self.whole = Case(
            tuple((name, n) for n in rounds for name, each in self._feeds.items() if n < len(each))
        )
        self._plain: dict[Hashable, Result] = {}

    def run(self, case: Case, *, seed: int | None = None, record: Any = None) -> Result:
        """With a `seed`, departures are drawn. The result's case has all that came about."""
        chance, context = Chance(case.departures, seed, self._errors), self._make_context()
        options = Options(self._parameters, context, watchers=watchers_for(record, None))
        feeds = {
            name: [(n, tokens[n]) for port, n in case.tokens if port == name]
            for name, tokens in self._feeds.items()
        }
        outcome = Trial(self._plan, options, feeds, chance, case.order, self._patience).run()
        return Result(attrs.evolve(case, departures=chance.made), outcome, context)

    def plain(self, case: Case) -> Result:
        """The run on the same tokens, with nothing left to chance."""
        if case.tokens not in self._plain:
            self._plain[case.tokens] = self.run(Case(case.tokens))
        return self._plain[case.tokens]

    def find(
        self, problem_of: Callable[[Result], Problem | None], runs: int, seed: int
    ) -> tuple[Result, Problem] | None:
        """The smallest run with the problem of the first that has one."""
        rng = random.Random(seed)
        orders = [rng.getrandbits(32) for _ in range(max(runs, _OTHER_ORDERS))]
        for order in orders[:runs]:
            result = self.run(attrs.evolve(self.whole, order=order), seed=rng.getrandbits(32))
            if (problem := problem_of(result)) is not None:
                return self._shrunk(result, problem, problem_of, orders[:_OTHER_ORDERS])
        return None

    def feeds_of(self, case: Case) -> dict[str, list[Any]]:
        return {
            name: [tokens[n] for port, n in case.tokens if port == name]
            for name, tokens in self._feeds.items()
        }

    def describe(self, result: Result) -> str:
        case = result.case
        count = max((n + 1 for _, n in case.tokens), default=0)
        is_start = case.tokens == tuple(each for each in self.whole.tokens if each[1] < count)
        text = (
            f"the first {count} tokens" if is_start else f"the feeds {brief(self.feeds_of(case))}"
        )
        if case.order is not None:
            text += f", fired in the order {brief(list(result.outcome.fired))}"
        if case.departures:
            text += ", where " + "; ".join(map(str, case.departures.values()))
        return text

    def _shrunk(
        self,
        result: Result,
        problem: Problem,
        problem_of: Callable[[Result], Problem | None],
        orders: list[int],
    ) -> tuple[Result, Problem]:
        smallest = result, problem

        def fails(case: Case) -> bool:
            nonlocal smallest
            found = problem_of(tried := self.run(case))
            # A check may hold only for the whole input, and fail on any part of it.
            if found and found.kind == problem.kind and problem_of(self.plain(case)) is None:
                smallest = tried, found
            return smallest[0] is tried

        shrink(result.case, fails, lambda _: _smaller(smallest[0].case, orders))
        return smallest


def _smaller(case: Case, orders: list[int]) -> Iterator[Case]:
    if case.order is not None:
        yield attrs.evolve(case, order=None)
    for kept in fewer(list(case.departures.items())):
        yield attrs.evolve(case, departures=dict(kept))
    rounds = sorted({n for _, n in case.tokens})
    others = [] if case.order is None else orders
    for count in lower(len(rounds)):
        tokens = tuple(each for each in case.tokens if each[1] < rounds[count])
        yield from (Case(tokens, case.departures, order) for order in [case.order, *others])
    for numbers in map(set, fewer(rounds)):
        yield attrs.evolve(case, tokens=tuple(each for each in case.tokens if each[1] in numbers))
    for fewer_tokens in fewer(case.tokens) if len(case.tokens) > len(rounds) else ():
        yield attrs.evolve(case, tokens=tuple(fewer_tokens))
    for key, departure in case.departures.items():
        if departure.delay and departure.fails:
            for simpler in (
                attrs.evolve(departure, delay=0),
                Departure(departure.what, departure.delay),
            ):
                yield attrs.evolve(case, departures={**case.departures, key: simpler})
