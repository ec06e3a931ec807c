"""The actors' side of a node whose firings wait, and so end later, in tasks.

A firing takes its tokens in one commit, and each of its reports is another. So the channels are
only ever touched in the scheduler's turns, and a cancelled task has nothing to undo. A yield is
delivered at once, and its task goes on when there is room for the next. If nobody is watching, the
task itself commits the end of a firing, and that commit also starts the next, if there is one.

Firings that overlap are delivered in their order. One that ends early waits with its result, and
leaves its place to the next, for as long as the waiting results would fit in the output's channel.
"""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any

from trio.lowlevel import enable_ki_protection

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import NOTHING, Behavior, Claim, by_port
from dataflow.actors.calling import Calling
from dataflow.actors.channel import ALL, Channel
from dataflow.actors.hosts import Host
from dataflow.actors.limits import gate_of
from dataflow.actors.loop import Work
from dataflow.actors.policy import Code
from dataflow.actors.tasks import InstanceTask, Job, JobQueue, LimitedJob, Reader
from dataflow.actors.threads import Threads
from dataflow.actors.values import unshare, weigh
from dataflow.errors import LOG

_ORDER = itertools.count()


class Awaiting(Calling):
    _waits = True
    _has_failed = False
    """A job has, which will end the stream when its turn comes."""
    actor: Actor

    def __init__(self, code: Code, threads: Threads | None, host: Host) -> None:
        super().__init__(code, threads)
        self._host = host
        self._jobs: deque[Job] = deque()
        self._running = 0
        """The jobs that are neither waiting for a commit nor paused."""
        self._early = self._early_bytes = 0
        """The jobs that have ended behind an earlier one, and the size of their results."""
        self._instance: InstanceTask | None = None
        self._opening = False
        self._most_jobs = 1 if code.once else code.policy.concurrency
        self._one_each, self._none = self.needs, (0,) * code.inputs
        self._next: Callable[[Claim], None] = self._start

    def has_results(self) -> bool:
        return bool(self._jobs) and self._jobs[0].is_reported

    def queue_progress(self) -> int:
        limit = self.code.policy.limit
        if limit is None or not any(job.waits_for_place for job in self._jobs):
            return 0
        return gate_of(limit, self._loop.clock).progress(self._loop.clock.now())

    def ready(self, inputs: Sequence[Channel]) -> int:
        jobs = self._jobs
        if jobs and jobs[0].is_reported:
            return self._plan(self._deliver, self._none, ignores_room=True)
        if jobs and jobs[0].is_paused:
            return self._plan(self._resume, self._none)
        self._plan(self._start, self._one_each)
        for channel in inputs:
            if not channel.tokens:
                return 0
        return self._may_start()

    def lacking(self, inputs: Sequence[Channel]) -> list[Channel]:
        return [channel for channel in inputs if not channel.tokens] if self._may_start() else []

    def execute(self, claim: Claim) -> None:
        self.attempts = ()
        self._next(claim)
        self._update()
        if self._running == self._most_jobs and self.actor.input_driven and not self.traits.merging:
            self.actor.suspend()

    def flush(self) -> None:
        self._launch(None)
        self._update()

    def abort(self) -> None:
        while self._jobs:
            job = self._jobs.pop()
            job.is_dropped = True
            self._host.to_tasks(job.cancel)
        self._running = self._early = self._early_bytes = 0
        self._has_failed = False
        self._update()
        self.actor.resume()

    def renew(self) -> None:
        earlier = self._end_instance()
        try:
            self._loop = self._host.loop
        except Exception as error:
            self.fault(error, "open")
            return
        self.runner = self.new_runner(self._loop)
        if self.code.is_class:
            tell = functools.partial(self._post, self._hear_from_instance)
            timeout = self.code.policy.timeout
            self._instance = InstanceTask(self.runner, self._loop, timeout, tell, earlier)
            self._opening = True
            self._spawn(self._instance.run, self._instance.stop)
            self._update()

    def close(self) -> None:
        if self._jobs:
            self.abort()
        self._end_instance()

    def _plan(
        self, action: Callable[[Claim], None], needs: Sequence[int], *, ignores_room: bool = False
    ) -> int:
        self._next, self.needs, self.ignores_room = action, needs, ignores_room
        return 1

    def _may_start(self) -> bool:
        actor = self.actor
        if self.done or actor.flushed or actor.network.holding:
            return False
        return len(self._jobs) < self._most_jobs or (self._early > 0 and self._may_run_ahead())

    def _may_run_ahead(self) -> bool:
        """Whether a job may start in the place of one that has ended early."""
        if self._has_failed or len(self._jobs) - self._early >= self._most_jobs:
            return False
        for channel in self.actor.outgoing or self.actor.inputs:  # a sink goes by its input's
            spec = channel.spec
            if self._early >= spec.capacity or self._early_bytes >= (spec.capacity_bytes or ALL):
                return False
        return True

    def _go_on(self, job: Job) -> bool:
        """In the job's own task: end its firing and begin the next, in one commit."""
        actor = self.actor
        if job.cancelled or job.wants_restart or job.yielded:
            return False
        tokens: list[Any] = []
        if self._stale or self._to_load is not None or (claim := actor.claim_next(tokens)) is None:
            return False
        now = job.now()
        actor.seconds += now - job.running_since
        job.tokens, job.state, job.running_since = tokens, None, now
        row = job.row or ()
        claim.outputs = (row,) if len(row) == 1 and row[0] is not NOTHING else by_port([row])
        claim.needs = self._one_each
        claim.taken = claim.fired = 1
        actor.commit(claim, actor.spec.is_sink)  # an owner that is leaving watches its sinks
        if actor.network.pending:
            self._host.to_actors(actor, _nothing)
        return True

    def _start(self, claim: Claim) -> None:
        claim.taken = 1
        self._launch([tokens[0] for tokens in claim.tokens])

    def _launch(self, tokens: Sequence[Any] | None) -> None:
        if (runner := self.runner_for(tokens)) is None:
            return
        network, state, self._to_load = self.actor.network, self._to_load, None
        is_watched = bool(network.observers)
        is_limited = self.code.policy.limit is not None
        kind = LimitedJob if is_limited and self.code.yields else Job
        job = kind(runner, tokens, state, self._restarts, self._loop, self._report, is_watched)
        if is_limited:
            job.order = next(_ORDER)
        if tokens and self._most_jobs == 1 and self._host.shares_thread and not self.code.yields:
            job.go_on = self._go_on
        self._jobs.append(job)
        self._running += 1
        instance = self._instance
        if instance is not None and self._most_jobs == 1:
            self._host.to_tasks(functools.partial(instance.submit, job))
            return
        if (queue := network.free_task) is not None and queue.instance is instance:
            network.free_task = None
            queue.jobs.append(job)
            return
        queue = JobQueue(self._loop, isolates=True)
        queue.instance, queue.network = instance, network if self._host.shares_thread else None
        queue.jobs.append(job)
        work = queue.run if instance is None else functools.partial(instance.run_beside, queue)
        self._spawn(work, queue.cancel)

    def _deliver(self, claim: Claim) -> None:
        job = self._jobs[0]
        job.is_reported = False
        if job.keeps_attempts:
            self.attempts = job.take_attempts()
        if job.error is not None:
            claim.error = job.error
        elif job.is_over:
            self._jobs.popleft()
            if job.weight is not None:
                self._early, self._early_bytes = self._early - 1, self._early_bytes - job.weight
            self.conclude(claim, job, job.row, flush=job.tokens is None)
        else:
            claim.outputs, claim.advances, job.is_paused = by_port([job.row or ()]), 1, True

    def _resume(self, claim: Claim) -> None:
        self._jobs[0].is_paused = False
        self._running += 1
        self._host.to_tasks(self._jobs[0].resume)

    def _is_working(self) -> bool:
        return self._opening or self._running > 0

    def _update(self) -> None:
        self.in_flight, actor = len(self._jobs), self.actor
        if self._is_working() and not actor.finished:
            actor.network.working[actor] = None
        else:
            actor.network.working.pop(actor, None)

    def _end_instance(self) -> InstanceTask | None:
        instance, self._instance, self.runner = self._instance, None, None
        if instance is not None:
            self._host.to_tasks(instance.stop)
        return instance

    def _spawn(self, work: Work, stop: Callable[[], None]) -> None:
        self.actor.network.tasks += 1
        self._host.spawn(functools.partial(self._run_task, work), stop, self.actor.context)

    @enable_ki_protection
    async def _run_task(self, work: Work) -> None:
        try:
            await work()
        except BaseException as error:
            if self._host.shares_thread:
                raise
            self._post(self.fault, error, "task")  # nobody would hear of it in that thread
        finally:
            self._host.to_actors(self.actor, self._hear_of_task_end)

    def _post(self, handler: Callable[..., None], *arguments: Any) -> None:
        """From the tasks' side, have the actors' side call `handler` and then look again."""

        def handle() -> None:
            handler(*arguments)
            self._update()
            self.actor.resume()
            self.actor.network.review()

        self._host.to_actors(self.actor, handle)

    def _report(self, job: Job) -> None:
        self._host.to_actors(self.actor, functools.partial(self._hear_from_job, job))

    def _hear_from_job(self, job: Job) -> None:
        self.actor.seconds += job.seconds
        if not job.is_dropped:
            job.is_reported = True
            if job is not self._jobs[0] and job.is_over:
                self._hold_early(job)
            self._running -= 1
            if job.go_on is not None and (claim := self.actor.claim_result()) is not None:
                self._deliver(claim)
                self._update()
                self.actor.commit(claim)
            else:
                self._update()
                self.actor.resume()
        elif job.error is not None:
            self.actor.tally.errors += 1
            message = "node %r failed as its firing was cancelled"
            LOG.error(message, self.code.name, exc_info=job.error)

    def _hold_early(self, job: Job) -> None:
        job.weight, self._has_failed = weigh(job.row), self._has_failed or job.error is not None
        job.tokens = job.tokens and ()
        self._early, self._early_bytes = self._early + 1, self._early_bytes + job.weight

    def _hear_of_task_end(self) -> None:
        network = self.actor.network
        network.tasks -= 1
        if self.actor.finished and not network.tasks:
            network.notify()

    def _hear_from_instance(self, error: Exception | None, when: str) -> None:
        self._opening = self._opening and when != "open"
        if error is not None:
            self.fault(error, when)


def _nothing() -> None:
    """Posted only so that the scheduler looks at its queue."""


class Streaming(Awaiting):
    """One firing lasts as long as the stream, and reads each counted input as it likes."""

    _merges = True

    def __init__(
        self, code: Code, threads: Threads | None, host: Host, counted: Sequence[bool]
    ) -> None:
        super().__init__(code, threads, host)
        self._counted = counted
        self._needs_at_start = tuple(int(not each) for each in counted)
        self._readers: dict[int, Reader] = {}
        self._asked: dict[int, None] = {}

    def attach(self, actor: Actor) -> None:
        actor.poll_after_commit = True
        super().attach(actor)

    def ready(self, inputs: Sequence[Channel]) -> int:
        if not self._jobs:
            self._plan(self._start, self._needs_at_start)
            return int(not self.done)
        for port in () if self.has_results() else self._asked:
            if inputs[port].tokens or inputs[port].closed:
                count = min(1, len(inputs[port].tokens))
                needs = [count * (each == port) for each in range(len(inputs))]
                return self._plan(functools.partial(self._feed, port), needs, ignores_room=True)
        return super().ready(inputs)

    def lacking(self, inputs: Sequence[Channel]) -> list[Channel]:
        return [inputs[port] for port in self._asked]

    def interrupt(self, paths: Collection[str], fresh: Callable[[], Behavior]) -> None:
        self.abort()

    def _start(self, claim: Claim) -> None:
        claim.taken = 1
        self._asked, self._readers = {}, {}
        for port in filter(self._counted.__getitem__, range(len(self._counted))):
            ask = functools.partial(self._post, self._asked.setdefault, port)
            self._readers[port] = Reader(self._host.loop, ask)
        self._launch([self._readers.get(n) or tokens[0] for n, tokens in enumerate(claim.tokens)])

    def _feed(self, port: int, claim: Claim) -> None:
        del self._asked[port]
        if not claim.tokens[port] and self.actor.inputs[port].broken:
            self.actor.finish(broken=True)  # as with a flush, it must not take this for the end
            return
        claim.taken = 1
        tokens = claim.tokens[port]
        if port in self.code.mutable and self.actor.shared_among([port]):
            tokens = list(map(unshare, tokens))
        self._host.to_tasks(functools.partial(self._readers[port].give, tokens))

    def _is_working(self) -> bool:
        return super()._is_working() and (self._opening or not self._asked)
