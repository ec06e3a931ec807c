"""Try seeded chunkings and firing orders on a graph, and report the smallest case that differs."""

from __future__ import annotations

import itertools
import random
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from dataflow.errors import InputError, LeftoverWarning, StreamFailure
from dataflow.graph.graph import Graph
from dataflow.graph.types import declare_count
from dataflow.program import Program, plan_of
from dataflow.replaying.tokens import Tolerance, differences
from dataflow.streams import codec
from dataflow.streams.codec import brief
from dataflow.streams.endpoint import Outputs
from dataflow.testing.feeds import compiled
from dataflow.testing.search import Problem, Result, Search
from dataflow.testing.shrinking import fewer, lower, shrink
from dataflow.testing.virtual import Outcome


def assert_chunk_invariant(
    graph: Program | Graph,
    signals: Mapping[str, Any],
    *,
    trials: int = 20,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    parameters: Mapping[str, Any] | None = None,
    context: Any = None,
) -> None:
    """Check that the outputs do not depend on how the inputs are cut into chunks.

    An array or `bytes` is a whole signal, which is cut along axis 0. A list holds tokens that are
    sent as they are. An output whose own chunks vary in length is compared joined.
    """
    __tracebackhide__ = True
    program = compiled(graph)
    whole = {n: each for n, each in signals.items() if isinstance(each, np.ndarray | bytes)}
    if not whole:
        raise InputError(
            "assert_chunk_invariant needs a whole array or bytes to cut, got only lists"
        )
    tolerance = Tolerance.of(rtol, atol)
    trials = declare_count("assert_chunk_invariant: trials=", trials)

    def run(length: int, cuts: Sequence[int]) -> Outcome:
        bounds = list(itertools.pairwise([0, *cuts, length]))
        chunks = {name: [each[a:b] for a, b in bounds] for name, each in whole.items()}
        outcome = _run(program, {**signals, **chunks}, parameters=parameters, context=context)
        return attrs.evolve(outcome, outputs=_joined(program, outcome.outputs))

    def differs(case: tuple[int, Sequence[int]]) -> str | None:
        return _difference(run(case[0], ()), run(*case), tolerance)

    length = max(map(len, whole.values()))
    expected = _reference(run(length, ()))
    for cuts in _chunkings(length, trials, random.Random(seed)):
        if _difference(expected, run(length, cuts), tolerance):
            length, cuts = shrink((length, cuts), lambda c: bool(differs(c)), _smaller_chunkings)
            found = differs((length, cuts)) or "it differed once, and not when it was run again"
            sizes = [b - a for a, b in itertools.pairwise([0, *cuts, length])]
            raise AssertionError(
                f"the outputs depend on chunking. The smallest case found is the first {length} "
                f"samples in chunks of {brief(sizes)}, against one chunk: {found}"
            )


def assert_schedule_invariant(
    graph: Program | Graph,
    feeds: Mapping[str, Iterable[Any]],
    *,
    trials: int = 20,
    seed: int = 0,
    parameters: Mapping[str, Any] | None = None,
    context: Any = None,
) -> None:
    """Check that the outputs do not depend on the order of firings, or on the channels' sizes."""
    __tracebackhide__ = True
    trials = declare_count("assert_schedule_invariant: trials=", trials)
    search = Search(plan_of(compiled(graph)), feeds, parameters, lambda: context)

    def problem_of(result: Result) -> Problem | None:
        found = _difference(search.plain(result.case).outcome, result.outcome, None)
        return None if found is None else Problem(None, found)

    _reference(search.plain(search.whole).outcome)
    if (smallest := search.find(problem_of, trials, seed)) is not None:
        raise AssertionError(
            "the outputs depend on the schedule. The smallest case found is "
            f"{search.describe(smallest[0])}: {smallest[1].text}"
        )


def _reference(outcome: Outcome) -> Outcome:
    """A graph that always fails would agree with itself, and show nothing."""
    if outcome.failure is not None:
        raise outcome.failure
    return outcome


def _run(program: Program, feeds: Mapping[str, Any], **options: Any) -> Outcome:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LeftoverWarning)
        try:
            return Outcome(program.run_static(feeds, **options))
        except StreamFailure as failure:
            return Outcome({}, failure)


def _joined(program: Program, outputs: Outputs) -> Outputs:
    joined = dict(outputs)
    for name, tokens in outputs.items():
        type_ = program.outputs[name]
        if type_.dtype is bytes:
            joined[name] = [b"".join(tokens)]
        elif type_.shape and type_.shape[0] is None and None not in type_.shape[1:]:
            joined[name] = [np.concatenate([np.zeros((0, *type_.sizes[1:]), type_.dtype), *tokens])]
    return joined


def _difference(expected: Outcome, actual: Outcome, tolerance: Tolerance | None) -> str | None:
    if _ending(expected) != _ending(actual):
        return f"expected {_ending(expected)}, got {_ending(actual)}"
    for name, tokens in expected.outputs.items():
        for index, (wanted, got) in enumerate(zip(tokens, actual.outputs[name], strict=False)):
            if not _agree(wanted, got, tolerance):
                return f"token {index} of {name!r} is {brief(got)}, and was {brief(wanted)}"
        if len(tokens) != len(actual.outputs[name]):
            return f"{name!r} has {len(actual.outputs[name])} tokens, and had {len(tokens)}"
    return None


def _ending(outcome: Outcome) -> str:
    if outcome.failure is None:
        return "no error"
    return f"{type(outcome.failure).__name__} at {getattr(outcome.failure, 'node', 'rest')}"


def _agree(expected: Any, actual: Any, tolerance: Tolerance | None) -> bool:
    """Both tokens are at hand, so a part that cannot be stored is left to its own `==`."""
    return all(
        codec.digest(part.expected) == codec.NO_DIGEST and bool(part.expected == part.actual)
        for part in differences(expected, actual, tolerance)
    )


def _chunkings(length: int, trials: int, rng: random.Random) -> Iterator[Sequence[int]]:
    """Where to cut. A cut that is made twice gives an empty chunk."""
    yield [0, length // 2, length // 2, length]
    yield range(1, min(length, 2000))
    for _ in range(trials):
        count = int(min(length + 1, 500) ** rng.random())
        yield sorted(rng.randint(0, length) for _ in range(count))


def _smaller_chunkings(case: tuple[int, Sequence[int]]) -> Iterator[tuple[int, Sequence[int]]]:
    length, cuts = case
    for shorter in lower(length):
        yield shorter, [cut for cut in cuts if cut <= shorter]
    for kept in fewer(cuts):
        yield length, kept
    for place, cut in enumerate(cuts[:8]):
        for earlier in lower(cut):
            yield length, sorted([*cuts[:place], earlier, *cuts[place + 1 :]])
