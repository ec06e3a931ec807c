"""Claims that execute together, and calls that are sized by what they cost.

Behaviors that name the same `BatchFunction` share a `Batcher`, which has one place in the
dispatcher's queue. Those that are waiting when it comes up are claimed, executed in one call, and
committed. Nobody waits for company there. An execution that ends later may, in a `BatchQueue`: that
of a long call which mostly reads weights, or of a Python node with `batch=` (`batched.py`).

A call that would hold the event loop for long runs on a thread, one at a time for each function,
while the next batch gathers. The thread works on copies of the behaviors, which their actors adopt
as they commit. So until then a stream's state and tokens are all as they were: it can be
interrupted, closed or stored at any moment, and the claim is simply dropped.

Whether a call is long is first told from its sizes, by a pessimistic estimate. So a small one never
leaves the loop, however busy the machine is. Measured times can only bring a call back to the loop.
"""

from __future__ import annotations

import functools
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from time import perf_counter, sleep, thread_time
from typing import Generic, TypeAlias, TypeVar

import attrs

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import BatchFunction, Claim, ParallelFor
from dataflow.actors.channel import Channel
from dataflow.actors.failures import as_error
from dataflow.actors.workers import Workers

T = TypeVar("T", bound=Hashable)

LONG_SECONDS = 0.002
"""Ten times what it costs to hand a call to a thread and back."""
_LONG_BATCH_SECONDS = 0.025
_WORK_FOR_WHAT_IS_SHARED = 8
"""A long batch grows until its firings' own estimates are so many times what they share."""
_GATHERING = 0.15
"""Of a long call's time: how long the next may wait for that call's streams to come back."""


class BatchQueue(Generic[T]):
    """What gathers for a call that cannot start yet, oldest first, each with its cost."""

    def __init__(self) -> None:
        self._costs: OrderedDict[T, float] = OrderedDict()

    def __len__(self) -> int:
        return len(self._costs)

    def add(self, member: T, cost: float = 1) -> None:
        self._costs[member] = cost

    def discard(self, member: T) -> bool:
        """Whether it was here."""
        return self._costs.pop(member, None) is not None

    def first(self) -> T:
        return next(iter(self._costs))

    def take(self, budget: float, is_wanted: Callable[[T], bool] | None = None) -> dict[T, float]:
        """The oldest, until their costs reach the budget. Those no longer wanted are dropped."""
        batch = {}
        while self._costs and budget > 0:
            member, cost = self._costs.popitem(last=False)
            if is_wanted is None or is_wanted(member):
                batch[member], budget = cost, budget - cost
        return batch


class _HeldWarnings:
    """A copy's warnings count only once its actor adopts it, since its claim may be dropped."""

    def __init__(self) -> None:
        self._held: list[Warning] = []
        self._give: Callable[[Warning], None] = self._held.append

    def warn(self, warning: Warning) -> None:
        self._give(warning)

    def release(self, give: Callable[[Warning], None]) -> None:
        self._give = give
        while self._held:
            give(self._held.pop(0))


_LongClaim: TypeAlias = tuple[Actor, Claim, _HeldWarnings]


class Batcher:
    """`schedule` gives it a place in the queue, and `post` gets back to the loop from a thread."""

    def __init__(
        self,
        function: BatchFunction,
        workers: Workers,
        schedule: Callable[[Batcher], None],
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        self._function, self._workers = function, workers
        self._schedule, self._post = schedule, post
        self._limit = function.limit * workers.batch_factor
        self._waiting: deque[Actor] = deque()
        self._detached = BatchQueue[tuple[Actor, Claim]]()
        self._is_calling = False
        self._expected = 0
        """How many claims the next long call is waiting for."""
        self._gathering = object()
        self._correction = 1.0
        """The last measured time, over its estimate."""

    def add(self, actor: Actor) -> None:
        if not self._waiting:
            self._schedule(self)
        self._waiting.append(actor)

    def is_long(self, actor: Actor) -> bool:
        return self._is_long(self._function.estimate(actor.inputs, 0))

    def take_turn(self, deadline: float) -> Actor | None:
        """Fire a batch, or else return a lone actor for the caller to fire."""
        waiting, may_be_long = self._waiting, self._function.may_be_long
        if len(waiting) == 1 and not may_be_long:
            return waiting.pop()
        start, firings, estimate = perf_counter(), 0, 0.0
        actors: list[Actor] = []
        claims: list[Claim] = []
        self._waiting = deque()  # a claim that ends an actor may wake others
        limit = self._limit
        while waiting and firings < limit:
            actor = waiting.popleft()
            if (claim := actor.claim()) is None:
                continue
            if may_be_long:
                claim.deadline, seconds = deadline, self._size(actor, claim)
                if actor.detached is claim:
                    continue
                if self._predict(estimate := estimate + seconds) >= LONG_SECONDS / 2:
                    firings = limit
            actors.append(actor)
            claims.append(claim)
            firings += claim.count or 1
        if waiting:
            if not self._waiting:
                self._schedule(self)
            waiting += self._waiting
            self._waiting = waiting
        if claims:
            self._execute(claims, estimate)
            seconds = (perf_counter() - start) / len(claims)
            for actor, claim in zip(actors, claims, strict=True):
                actor.seconds += seconds
                actor.commit(claim)
        if may_be_long and self._detached and not self._is_calling:
            self._start_long_call()
        return None

    def _size(self, actor: Actor, claim: Claim) -> float:
        """Detach a claim whose first firing is long, or cut it short of a later one that is.

        Returns the estimate for what is left in it.
        """
        total, count = 0.0, 0
        while count < claim.count and not actor.behavior.busy:
            seconds = self._function.estimate(actor.inputs, count)
            is_long = self._is_long(seconds)
            if is_long and not count:
                claim.count, claim.tokens = 1, [tokens[:1] for tokens in claim.tokens]
                self._detached.add((actor, claim), seconds)
                actor.detach(claim)
                return seconds
            if is_long or self._predict(total) >= LONG_SECONDS / 2:
                claim.count, claim.tokens = count, [tokens[:count] for tokens in claim.tokens]
                break
            total, count = total + seconds, count + 1
        return total

    def _is_long(self, estimate: float) -> bool:
        return self._predict(estimate + self._function.shared_seconds) >= LONG_SECONDS

    def _predict(self, estimate: float) -> float:
        return estimate * self._correction

    def _execute(self, claims: Sequence[Claim], estimate: float) -> None:
        estimate += self._function.shared_seconds if estimate else 0
        start = thread_time() if estimate >= LONG_SECONDS else None
        self._function.execute(claims, self._workers.parallel_for)
        if start is not None and all(claim.fired == claim.count for claim in claims):
            self._correction = min(1.0, (thread_time() - start) / estimate)

    def _start_long_call(self) -> None:
        if len(self._detached) < self._expected:
            return
        self._expected = 0
        budget = _LONG_BATCH_SECONDS * self._workers.count / (self._correction or math.ulp(1))
        budget = max(budget, _WORK_FOR_WHAT_IS_SHARED * self._function.shared_seconds)
        estimates = self._detached.take(budget, lambda each: each[0].detached is each[1])
        batch = [(actor, claim, _HeldWarnings()) for actor, claim in estimates]
        total = sum(estimates.values())
        for _, claim in estimates:
            claim.deadline = math.inf
        if batch:
            self._is_calling = True
            end = functools.partial(self._end_long_call, batch, total, perf_counter())
            self._workers.start(lambda: self._call_on_copies(batch, total), lambda: self._post(end))

    def _call_on_copies(self, batch: Sequence[_LongClaim], estimate: float) -> None:
        claims = [claim for _, claim, _ in batch]
        try:
            for actor, claim, warnings in batch:
                environment = attrs.evolve(actor.network.environment, warn=warnings.warn)
                original, claim.behavior = claim.behavior, actor.spec.make(environment)
                claim.behavior.take_over(original)
            self._execute(claims, estimate)
        except Exception as error:
            for claim in claims:
                claim.error = claim.error or error

    def _end_long_call(self, batch: Sequence[_LongClaim], estimate: float, start: float) -> None:
        seconds, company = perf_counter() - start, len(batch) + len(self._detached)
        if company > 1 and estimate < len(batch) * self._function.shared_seconds * 2:
            self._gather(company, seconds * _GATHERING)
        for actor, claim, warnings in batch:
            actor.seconds += seconds / len(batch)
            if actor.detached is claim:
                warnings.release(actor.network.environment.warn)
                actor.complete(claim)
        self._is_calling = False
        self._start_long_call()

    def _gather(self, expected: int, seconds: float) -> None:
        """Else streams that step in a loop settle into groups, which each read all the weights."""
        self._expected = expected
        self._gathering = this = object()

        def give_up() -> None:
            if self._gathering is this and self._expected:
                self._expected = 0
                self._start_long_call()

        self._workers.start(functools.partial(sleep, seconds), lambda: self._post(give_up))


@attrs.frozen(eq=False)
class OneByOne:
    """For behaviors that gain nothing from company, but whose calls may be long.

    They must run none of a user's code, since that expects its stream's thread and context.
    """

    estimate: Callable[[Sequence[Channel], int], float]
    limit: int = 1
    may_be_long: bool = True
    shared_seconds: float = 0

    def execute(self, claims: Sequence[Claim], parallel_for: ParallelFor | None) -> None:
        for claim in claims:
            try:
                claim.behavior.execute(claim)
            except BaseException as raised:
                claim.error = as_error(raised)
