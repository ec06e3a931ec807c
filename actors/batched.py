"""A Python node with `batch=`: the firings of many streams, as one call of a function of lists.

Its actors share a `Batcher`, as a region's do, and their claims execute together. That only begins
the firings. They gather on the tasks' side, and one task at a time waits to take the next batch:
until that is full or its oldest token has waited `batch_wait`, and then for the node's limit. So a
batch goes on filling for as long as it cannot be called, and no call waits for an earlier one.

    a batch        is called, and is tried again whole as far as the retries allow
    if it fails    each half is called once, and so on down
    a lone token   is an ordinary firing, with its own retries and its fallback

Only a lone token's errors are its own. Those of a larger call may speak of other streams' tokens,
so they reach no stream, and no recording. A token's recording has the attempts that it made alone,
or else the one call that gave its result, and so it replays without its batch-mates.

A call belongs to no stream. A firing that is cancelled just leaves it, and the last to leave
cancels it.

The static scheduler has one stream and no clock, so there a batch is called once it is full or
nothing else can fire. A function that is not async then runs on the scheduler's own thread.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import itertools
import math
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any, cast

import attrs
import numpy as np
from trio.lowlevel import enable_ki_protection

from dataflow.actors.awaiting import Awaiting
from dataflow.actors.batching import BatchQueue
from dataflow.actors.behavior import MOST_PER_CLAIM, Claim, ParallelFor, Tally
from dataflow.actors.channel import Channel
from dataflow.actors.failures import as_error
from dataflow.actors.hosts import Host
from dataflow.actors.limits import EVERY_STREAM
from dataflow.actors.loop import Loop, Scope, is_cancellation
from dataflow.actors.policy import (
    Attempt,
    Code,
    Firing,
    Methods,
    OutputError,
    RetryIfError,
    Runner,
)
from dataflow.actors.tasks import Job, with_loop_hint
from dataflow.actors.threads import BlockingWaiter, Threads
from dataflow.actors.values import ATOMS, unshare
from dataflow.errors import LOG


class Batched(Awaiting):
    """One stream's part. It may have a whole batch of its own tokens in flight."""

    def __init__(self, code: Code, threads: Threads | None, host: Host, calls: SharedCalls) -> None:
        super().__init__(attrs.evolve(code, bind=calls.bind_for_one), threads, host)
        self.batch = self._calls = calls
        self._most_jobs = calls.size * code.policy.concurrency

    def renew(self) -> None:
        try:
            self._loop = self._calls.loop
        except Exception as error:
            self.fault(error, "open")
            return
        self.runner = self.new_runner(self._loop)

    def ready(self, inputs: Sequence[Channel]) -> int:
        jobs = self._jobs
        if jobs and jobs[0].is_reported:
            self.needs, self.ignores_room = self._none, True
            return 1
        self.needs, self.ignores_room = self._one_each, False
        count = self._most_jobs - len(jobs) + self._early if self._may_start() else 0
        for channel in inputs:
            if len(channel.tokens) < count:
                count = len(channel.tokens)
        return count

    def execute(self, claim: Claim) -> None:
        self._calls.execute((claim,), None)

    def execute_part(self, claim: Claim) -> None:
        """Begin all the firings that were claimed, or deliver those that have ended."""
        jobs, self.attempts = self._jobs, ()
        if self.needs is self._one_each:
            for tokens in zip(*claim.tokens):  # noqa: B905 - a keyword doubles what it costs
                jobs.append(job := BatchedJob(self, tokens, self._loop, self._calls))
                self._calls.unsent.append(job)
            claim.taken = claim.count
            self._running += claim.count
        else:
            self._deliver(claim)
            if jobs and jobs[0].is_reported and not self.actor.network.observers:
                self._deliver_more(claim)
        self.is_waiting = not (self.actor.poll_after_commit or (jobs and jobs[0].is_reported))
        self._update()

    def flush(self) -> None:
        """A function has nothing to give at the end."""

    def hear_from(self, job: BatchedJob) -> None:
        self._hear_from_job(job)

    def _deliver_more(self, claim: Claim) -> None:
        ports, fired = [list(tokens) for tokens in claim.outputs], 1
        while self.has_results() and self._jobs[0].error is None:
            self._deliver(claim)
            fired += 1
            for port, tokens in zip(ports, claim.outputs, strict=True):
                port += tokens
        claim.outputs, claim.fired = ports, fired


class BatchedJob(Job):
    tokens: Sequence[Any]
    call: _SharedCall | None = None

    def __init__(
        self, owner: Batched, tokens: Sequence[Any], loop: Loop, calls: SharedCalls
    ) -> None:
        assert owner.runner is not None
        is_watched = bool(owner.actor.network.observers)
        Job.__init__(self, owner.runner, tokens, None, 0, loop, _never, is_watched)
        self.owner, self._calls = owner, calls

    @property
    def waits_for_place(self) -> bool:
        if self.call is None:
            return not self.is_over
        return any(each.place and not each.place.is_granted for each in (self, self.call))

    def cancel(self) -> None:
        self.cancelled = True
        self._calls.withdraw(self)


def _never(job: Job) -> None:
    raise OutputError("it gave a generator as a token; give a list of its items")


class _SharedCall(Firing):
    """The task for one batch, or for a part of one that has failed."""

    scope: Scope | None = None

    def __init__(self, loop: Loop, *, is_part: bool) -> None:
        super().__init__(0, loop.now)
        self.is_part, self.is_due = is_part, loop.event()
        self.jobs: dict[BatchedJob, None] = {}

    def cancel(self) -> None:
        self.cancelled = True
        if self.scope is not None:
            self.scope.cancel()


class SharedCalls:
    """One node's `BatchFunction`, for all the streams of a scheduler."""

    limit, may_be_long, shared_seconds = MOST_PER_CLAIM, False, 0.0

    def __init__(
        self, code: Code, outputs: int, threads: Threads | None, host: Host, *, needs_task: bool
    ) -> None:
        """It keeps nothing of the stream whose `code` it is given."""
        assert code.policy.batch is not None
        self.size, self._wait = code.policy.batch, 0.0 if host.is_static else code.policy.batch_wait
        self._function, self._outputs = code.bind().call, outputs
        self._code = attrs.evolve(code, bind=self.bind_for_one, stream=EVERY_STREAM)
        self._threads, self._host, self._tally = threads, host, Tally()
        self._is_inline = host.is_static and not needs_task
        self.unsent: list[BatchedJob] = []
        """The firings that have just begun. All else is the tasks' side's."""
        self._queue = BatchQueue[BatchedJob]()
        self._gathering: _SharedCall | None = None
        self._held_until = -math.inf
        """When the limit last let a batch go that had waited, and so held up the whole queue."""

    @functools.cached_property
    def loop(self) -> Loop:
        return cast(Loop, BlockingWaiter()) if self._is_inline else self._host.loop

    @functools.cached_property
    def _runner(self) -> Runner:
        return Runner(self._code, self.loop, self._threads, self._tally, ())

    def bind_for_one(self) -> Methods:
        return Methods(lambda *tokens: self._call([[token] for token in tokens], alone=True))

    def estimate(self, inputs: Sequence[Channel], number: int) -> float:
        return 0.0

    def execute(self, claims: Sequence[Claim], parallel_for: ParallelFor | None) -> None:
        earlier = len(self.unsent)
        for claim in claims:
            claim.behavior.execute_part(claim)  # type: ignore[attr-defined]
        if len(self.unsent) == earlier:
            return
        if self._host.is_static:
            self._host.to_actors(self.unsent[-1].owner.actor, self._send_rest)
            self._send(len(self.unsent) // self.size * self.size)
        else:
            self._send(len(self.unsent))

    def _send_rest(self) -> None:
        self._send(len(self.unsent))

    def _send(self, count: int) -> None:
        jobs, self.unsent = self.unsent[:count], self.unsent[count:]
        partial = self._host.partial_batches
        (partial.add if self.unsent else partial.discard)(self)
        if jobs and self._is_inline:
            self._admit(jobs)
        elif jobs:
            self._host.to_tasks(functools.partial(self._admit, jobs))

    def _admit(self, jobs: Sequence[BatchedJob]) -> None:
        now = self.loop.now()
        for job in jobs:
            if not job.is_dropped:
                job.running_since = now
                if (spans := job.owner.actor.network.environment.spans) is not None:
                    job.span = spans.begin_firing(self._code.name)
                self._queue.add(job)
        self._gather()

    def withdraw(self, job: BatchedJob) -> None:
        if job.span is not None:
            job.span.end(None, is_cancelled=True)
        call, job.call = job.call, None
        if call is not None:
            del call.jobs[job]
            if not call.jobs:
                call.cancel()
        elif self._queue.discard(job) and not self._queue and self._gathering is not None:
            self._gathering.cancel()
            self._gathering = None

    def _gather(self) -> None:
        while self._gathering is None and self._queue:
            self._gathering = _SharedCall(self.loop, is_part=False)
            self._start(self._gathering)
        call = self._gathering
        if call is not None and len(self._queue) >= self.size and not call.is_due.is_set():
            call.is_due.set()

    def _start(self, call: _SharedCall) -> None:
        if self._is_inline:
            with contextlib.suppress(StopIteration):
                contextvars.Context().run(self._run(call).send, None)
                raise TypeError("it returned something to await; declare it with `async def`")
        else:
            self._host.spawn(functools.partial(self._run, call), call.cancel, contextvars.Context())

    @enable_ki_protection
    async def _run(self, call: _SharedCall) -> None:
        try:
            with self.loop.scope() as call.scope:
                if not (call.cancelled or call.is_part):
                    await self._until_due(call)
                for attempt in itertools.count():
                    if call.cancelled or await self._try(call, attempt):
                        break
        except BaseException as raised:
            if is_cancellation(raised, self.loop):
                raise
            self._fail(call, as_error(raised))
        finally:
            if call.place is not None:
                call.place.gate.release(call.place)

    async def _until_due(self, call: _SharedCall) -> None:
        seconds = self._queue.first().running_since + self._wait - self.loop.now()
        if seconds > 0 and not call.is_due.is_set():
            with self.loop.scope() as scope:
                scope.set_timeout(seconds)
                await call.is_due.wait()

    async def _try(self, call: _SharedCall, attempt: int) -> bool:
        """False if the same call is to be made again."""
        if self._code.policy.limit is not None:
            await self._runner.wait_for_place(call)
        if call is self._gathering:
            self._hand_over(self._queue.take(self.size), call)
            self._gathering = None
            if not self._is_inline:
                self._gather()
        if not (jobs := list(call.jobs)):
            return True
        self._count(jobs, call, is_first=not attempt)
        if len(jobs) == 1:
            await self._fire_alone(jobs[0], call)
            return True
        try:
            await self._fire_together(jobs, call)
            return True
        except OutputError:
            raise
        except Exception as error:
            is_retried, delay = self._consider(error, attempt, call)
        if delay:
            await self.loop.sleep(delay)
        if not is_retried:
            self._split(call)
        return not is_retried

    async def _fire_alone(self, job: BatchedJob, call: _SharedCall) -> None:
        job.place, call.place = call.place, None
        try:
            job.row = await job.runner.fire(job.tokens, job)
        finally:
            job.place, call.place = None, job.place  # if its call never began
        self._end(call)

    async def _fire_together(self, jobs: Sequence[BatchedJob], call: _SharedCall) -> None:
        mutable, to_row = self._code.mutable, self._code.to_row
        columns = list(map(list, zip(*[job.tokens for job in jobs], strict=True)))
        for port in mutable:  # it may be called on them again
            if not ATOMS.issuperset(map(type, columns[port])):
                columns[port] = list(map(unshare, columns[port]))
        function = functools.partial(self._call, columns)
        spans, start = [job.span for job in jobs if job.span is not None], call.now()
        try:
            with spans[0].shared_call(spans, len(jobs)) if spans else contextlib.nullcontext():
                results = await self._runner.attempt(function, call)
        finally:  # one stream's counts have it, so that their total is right
            jobs[0].owner.actor.tally.abandoned_threads += self._tally.abandoned_threads
            self._tally.abandoned_threads = 0
        attempt = Attempt(call.now() - start)
        for job, result in zip(jobs, results, strict=True):
            if job.keeps_attempts:
                job.add_attempt(attempt)
            try:
                job.row = to_row(result)
            except Exception as error:
                job.error = error
        # The results are copied by now, so the next call may begin before they are seen to.
        if self._code.policy.limit is not None and not self._is_inline:
            await self.loop.checkpoint()
        self._end(call)

    def _call(self, columns: list[list[Any]], *, alone: bool = False) -> Any:
        count = len(columns[0])

        def checked(results: Any) -> Any:
            results = _one_for_each(results, count, self._outputs)
            return results[0] if alone else results

        async def checked_later(results: Awaitable[Any]) -> Any:
            return checked(await results)

        results = self._function(*columns)
        return checked_later(results) if inspect.iscoroutine(results) else checked(results)

    def _consider(self, error: Exception, attempt: int, call: _SharedCall) -> tuple[bool, float]:
        """Whether a call that failed is made again whole, and the wait before that or its parts."""
        may_retry = not call.is_part and attempt < self._code.policy.retries
        try:
            delay = self._runner.retry_delay(error, attempt if may_retry else 0, call)
        except RetryIfError:  # the token that is to blame will meet it again
            delay = None
        is_retried = may_retry and delay is not None
        for job in call.jobs if is_retried else ():
            job.owner.actor.tally.errors += 1
        remedy = "tried again" if is_retried else "split"
        LOG.warning("node %r failed, and its batch is %s", self._code.name, remedy, exc_info=error)
        return is_retried, delay or 0.0

    def _split(self, call: _SharedCall) -> None:
        jobs, call.jobs = list(call.jobs), {}
        for half in filter(None, (jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :])):
            self._hand_over(half, part := _SharedCall(self.loop, is_part=True))
            self._start(part)

    def _hand_over(self, jobs: Iterable[BatchedJob], call: _SharedCall) -> None:
        for job in jobs:
            job.call, call.jobs[job] = call, None

    def _count(self, jobs: Sequence[BatchedJob], call: _SharedCall, *, is_first: bool) -> None:
        size, waited, now = len(jobs), None if call.place is None else call.place.waited, call.now()
        was_queued = is_first and not call.is_part
        if was_queued and waited is not None:
            self._held_until = now
        for job in jobs:
            tally = job.owner.actor.tally
            if is_first:
                sizes = tally.batch_sizes = tally.batch_sizes or {}
                sizes[size] = sizes.get(size, 0) + 1
            if was_queued:
                waited = now - job.running_since if job.running_since < self._held_until else None
            if waited is not None:
                tally.limit_waits += 1
                tally.limit_seconds += waited
                if job.span is not None:
                    job.span.note_wait("limit", waited)

    def _fail(self, call: _SharedCall, error: Exception) -> None:
        for job in call.jobs:
            # Each stream's owner gets an error that it may change.
            job.error = error if len(call.jobs) == 1 else OutputError(str(error))
        if not self._is_inline:
            with_loop_hint(error, self.loop)
        self._end(call)

    def _end(self, call: _SharedCall) -> None:
        """They are reported in one go, so that the next batch may be as full as this one."""
        jobs, call.jobs, now = call.jobs, {}, call.now()
        for job in jobs:
            job.call, job.is_over, job.seconds = None, True, now - job.running_since
            if job.span is not None:
                job.span.end(job.error)

        def hear() -> None:
            for job in jobs:
                job.owner.hear_from(job)

        if jobs:
            self._host.to_actors(next(iter(jobs)).owner.actor, hear)


def _one_for_each(results: Any, count: int, outputs: int) -> Sequence[Any]:
    if not outputs:
        return [None] * count
    if isinstance(results, tuple) and outputs > 1:
        raise OutputError(
            f"expected a list with a tuple of its {outputs} outputs for each token, got a tuple; "
            "turn a list for each output into that with list(zip(a, b))"
        )
    is_list = isinstance(results, Sequence) and not isinstance(results, str | bytes | bytearray)
    if not (is_list or (isinstance(results, np.ndarray) and results.ndim)):
        raise OutputError(
            f"expected a list of {count} result(s) for its batch, got {type(results).__name__}; "
            "return a list or an array, with an item for each token"
        )
    if len(results) != count:
        raise OutputError(
            f"expected {count} result(s) for a batch of {count}, got {len(results)}; return one "
            "for each token, in order, with df.NOTHING for a token that has none"
        )
    return list(results)
