"""Try seeded chunkings and firing orders on a graph, and report the smallest case that differs."""

from __future__ import annotations

import itertools
import math
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import attrs
import numpy as np

from dataflow.actors.actor import Actor
from dataflow.actors.static import StaticScheduler
from dataflow.errors import InputError, LeftoverWarning, StreamFailure
from dataflow.graph.graph import Graph
from dataflow.graph.types import declare_count
from dataflow.program import Program, compile
from dataflow.replaying.report import brief
from dataflow.replaying.tokens import Tolerance, agree
from dataflow.streams.core import Options, Outputs
from dataflow.streams.static import StaticStream
from dataflow.testing.feeds import listed_feeds

Case = TypeVar("Case")
_MOST_SHRINKS = 400


@attrs.frozen
class _Outcome:
    outputs: Outputs
    failure: StreamFailure | None = None

    @property
    def error(self) -> str:
        if self.failure is None:
            return "no error"
        return f"{type(self.failure).__name__} at {getattr(self.failure, 'node', 'rest')}"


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
    compiled, options = _compiled(graph), Options(parameters, context)
    whole = {n: each for n, each in signals.items() if isinstance(each, np.ndarray | bytes)}
    if not whole:
        raise InputError(
            "assert_chunk_invariant needs a whole array or bytes to cut, got only lists"
        )
    tolerance = Tolerance.of(rtol, atol)
    trials = declare_count("assert_chunk_invariant: trials=", trials)

    def run(length: int, cuts: Sequence[int]) -> _Outcome:
        bounds = list(itertools.pairwise([0, *cuts, length]))
        chunks = {name: [each[a:b] for a, b in bounds] for name, each in whole.items()}
        outcome = _run(StaticStream(compiled._plan, options), {**signals, **chunks})
        return attrs.evolve(outcome, outputs=_joined(compiled, outcome.outputs))

    def differs(case: tuple[int, Sequence[int]]) -> str | None:
        return _difference(run(case[0], ()), run(*case), tolerance)

    length = max(map(len, whole.values()))
    expected = _reference(run(length, ()))
    for cuts in _chunkings(length, trials, random.Random(seed)):
        if _difference(expected, run(length, cuts), tolerance):
            (length, cuts), found = _shrink((length, cuts), differs, _smaller_chunkings)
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
    plan, options = _compiled(graph)._plan, Options(parameters, context)
    trials = declare_count("assert_schedule_invariant: trials=", trials)
    tokens = listed_feeds(feeds)

    def run(count: int, order: int | None) -> tuple[_Outcome, list[str]]:
        scheduler = _Shuffled(plan.graph.loop, order)
        stream = StaticStream(plan, options, scheduler)
        scheduler.resize_channels(stream)
        return _run(stream, {name: each[:count] for name, each in tokens.items()}), scheduler.fired

    def differs(case: tuple[int, int]) -> str | None:
        return _difference(run(case[0], None)[0], run(*case)[0], None)

    def smaller(case: tuple[int, int]) -> Iterator[tuple[int, int]]:
        return ((count, order) for count in _lower(case[0]) for order in [*orders[:8], case[1]])

    longest, rng = max(map(len, tokens.values()), default=0), random.Random(seed)
    orders = [rng.getrandbits(32) for _ in range(trials)]
    expected = _reference(run(longest, None)[0])
    for order in orders:
        if _difference(expected, run(longest, order)[0], None):
            case, found = _shrink((longest, order), differs, smaller)
            raise AssertionError(
                f"the outputs depend on the schedule. The smallest case found is the first "
                f"{case[0]} tokens, fired in the order {brief(run(*case)[1])}: {found}"
            )


class _Shuffled(StaticScheduler):
    """With a seed, it fires whichever actor chance picks, often for one token only."""

    def __init__(self, loop: str | None, seed: int | None) -> None:
        super().__init__(loop)
        self._random = None if seed is None else random.Random(seed)
        self._ready: list[Actor] = []
        self.fired: list[str] = []

    def resize_channels(self, stream: StaticStream) -> None:
        if self._random is None:
            return
        for actor in stream._core.network.actors:
            for channel in actor.inputs:
                if channel.spec.counted and self._random.random() < 0.5:
                    channel.capacity = max(*actor.behavior.needs, 1) + channel.spec.reserve

    def enqueue(self, actor: Actor) -> None:
        (super().enqueue if self._random is None else self._ready.append)(actor)

    def _fire_all(self) -> None:
        super()._fire_all()
        while self._ready and self._random:
            actor = self._ready.pop(self._random.randrange(len(self._ready)))
            before = actor.firings
            actor.fire(self._random.choice((-math.inf, math.inf)))
            self.fired += [actor.name] * (actor.firings - before)


def _compiled(graph: Program | Graph) -> Program:
    return graph if isinstance(graph, Program) else compile(graph)


def _reference(outcome: _Outcome) -> _Outcome:
    """A graph that always fails would agree with itself, and show nothing."""
    if outcome.failure is not None:
        raise outcome.failure
    return outcome


def _run(stream: StaticStream, feeds: Mapping[str, Any]) -> _Outcome:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LeftoverWarning)
        try:
            with stream:
                return _Outcome(stream._run(feeds))
        except StreamFailure as failure:
            return _Outcome({}, failure)


def _joined(program: Program, outputs: Outputs) -> Outputs:
    joined = dict(outputs)
    for name, tokens in outputs.items():
        type_ = program.outputs[name]
        if type_.dtype is bytes:
            joined[name] = [b"".join(tokens)]
        elif type_.shape and type_.shape[0] is None and None not in type_.shape[1:]:
            joined[name] = [np.concatenate([np.zeros((0, *type_.sizes[1:]), type_.dtype), *tokens])]
    return joined


def _difference(expected: _Outcome, actual: _Outcome, tolerance: Tolerance | None) -> str | None:
    if expected.error != actual.error:
        return f"expected {expected.error}, got {actual.error}"
    for name, tokens in expected.outputs.items():
        for index, (wanted, got) in enumerate(zip(tokens, actual.outputs[name], strict=False)):
            if not agree(wanted, got, tolerance):
                return f"token {index} of {name!r} is {brief(got)}, and was {brief(wanted)}"
        if len(tokens) != len(actual.outputs[name]):
            return f"{name!r} has {len(actual.outputs[name])} tokens, and had {len(tokens)}"
    return None


def _chunkings(length: int, trials: int, rng: random.Random) -> Iterator[Sequence[int]]:
    """Where to cut. A cut that is made twice gives an empty chunk."""
    yield [0, length // 2, length // 2, length]
    yield range(1, min(length, 2000))
    for _ in range(trials):
        count = int(min(length + 1, 500) ** rng.random())
        yield sorted(rng.randint(0, length) for _ in range(count))


def _lower(number: int) -> Iterator[int]:
    return (number - (number >> shift) for shift in range(number.bit_length()))


def _smaller_chunkings(case: tuple[int, Sequence[int]]) -> Iterator[tuple[int, Sequence[int]]]:
    length, cuts = case
    for shorter in _lower(length):
        yield shorter, [cut for cut in cuts if cut <= shorter]
    for kept in _lower(len(cuts)):
        removed = len(cuts) - kept
        for start in range(0, len(cuts), removed)[:8]:
            yield length, [*cuts[:start], *cuts[start + removed :]]
    for place, cut in enumerate(cuts[:8]):
        for earlier in _lower(cut):
            yield length, sorted([*cuts[:place], earlier, *cuts[place + 1 :]])


def _shrink(
    case: Case, differs: Callable[[Case], str | None], smaller: Callable[[Case], Iterator[Case]]
) -> tuple[Case, str | None]:
    found, candidates = differs(case), smaller(case)
    for _ in range(_MOST_SHRINKS):
        if (candidate := next(candidates, None)) is None:
            break
        if (difference := differs(candidate)) is not None:
            case, found, candidates = candidate, difference, smaller(candidate)
    return case, found or "it differed once, and not when it was run again"
