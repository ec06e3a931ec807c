"""The actors' side of a node whose firings wait, and so run as tasks.

A firing takes its tokens in one commit, and each of its reports is another. So the channels are
only ever touched in the scheduler's turns, and a cancelled task has nothing to undo. A yield is
delivered at once, and its task goes on when there is room for the next.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any

from trio.lowlevel import enable_ki_protection

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Behavior, Claim, by_port
from dataflow.actors.calling import Calling
from dataflow.actors.channel import Channel
from dataflow.actors.hosts import Host, PrivateHost
from dataflow.actors.loop import Work
from dataflow.actors.policy import Code
from dataflow.actors.tasks import Job, Life, Reader, Report
from dataflow.actors.threads import Threads
from dataflow.actors.values import unshare
from dataflow.errors import LOG


class Awaiting(Calling):
    asynchronous = True
    actor: Actor

    def __init__(self, code: Code, threads: Threads | None, host: Host) -> None:
        super().__init__(code, threads)
        self._host = host
        self._jobs: deque[Job] = deque()
        self._life: Life | None = None
        self._opening = False
        self._one_each, self._none = self.needs, (0,) * code.inputs
        self._next: Callable[[Claim], None] = self._start

    def ready(self, inputs: Sequence[Channel]) -> int:
        head = self._jobs[0] if self._jobs else None
        if head is not None and head.report is not None:
            return self._plan(self._deliver, self._none, ignores_room=True)
        if head is not None and head.paused:
            return self._plan(self._resume, self._none)
        self._plan(self._start, self._one_each)
        return int(self._may_start() and all(channel.tokens for channel in inputs))

    def lacking(self, inputs: Sequence[Channel]) -> list[Channel]:
        return [channel for channel in inputs if not channel.tokens] if self._may_start() else []

    def execute(self, claim: Claim) -> None:
        self.attempts = ()
        self._next(claim)
        self._update()

    def flush(self) -> None:
        self._launch(None)
        self._update()

    def abort(self) -> None:
        while self._jobs:
            self._host.to_tasks(self._jobs.pop().cancel)
        self._update()

    def renew(self) -> None:
        earlier = self._end_life()
        try:
            loop = self._host.loop
        except Exception as error:
            self.fault(error, "open")
            return
        self.runner = self.new_runner(loop)
        if self.code.is_class:
            tell = functools.partial(self._post, self._hear_from_life)
            self._life = Life(self.runner, loop, self.code.policy.timeout, tell, earlier)
            self._opening = True
            self._spawn(self._life.run, self._life.stop)
            self._update()

    def close(self) -> None:
        self.abort()
        self._end_life()

    def _plan(
        self, action: Callable[[Claim], None], needs: Sequence[int], *, ignores_room: bool = False
    ) -> int:
        self._next, self.needs, self.ignores_room = action, needs, ignores_room
        return 1

    def _may_start(self) -> bool:
        actor, limit = self.actor, 1 if self.code.once else self.code.policy.concurrency
        return len(self._jobs) < limit and not (self.done or actor.flushed or actor.network.holding)

    def _start(self, claim: Claim) -> None:
        claim.taken = 1
        self._launch([tokens[0] for tokens in claim.tokens])

    def _launch(self, tokens: Sequence[Any] | None) -> None:
        if (body := self.prepare(tokens)) is None:
            return
        send = functools.partial(self._post, self._hear_from_job)
        job = Job(body, self._host.loop, send, self._restarts, flush=tokens is None)
        self._jobs.append(job)
        if self._life is None:
            self._spawn(job.run, job.cancel)
        elif self.code.policy.concurrency > 1:
            self._spawn(functools.partial(self._life.run_beside, job), job.cancel)
        else:
            self._host.to_tasks(functools.partial(self._life.submit, job))

    def _deliver(self, claim: Claim) -> None:
        job = self._jobs[0]
        report, job.report = job.report, None
        assert report is not None
        self.attempts = report.attempts
        if report.error is not None:
            claim.error = report.error
        elif report.last:
            self._jobs.popleft()
            self.conclude(claim, job, report.row, flush=job.flush)
        else:
            claim.outputs, claim.advances, job.paused = by_port([report.row or ()]), 1, True

    def _resume(self, claim: Claim) -> None:
        self._jobs[0].paused = False
        self._host.to_tasks(self._jobs[0].resume)

    def _is_working(self) -> bool:
        return self._opening or any(job.report is None and not job.paused for job in self._jobs)

    def _update(self) -> None:
        self.in_flight = len(self._jobs)
        if self._is_working() and not self.actor.finished:
            self.actor.network.working[self.actor] = None
        else:
            self.actor.network.working.pop(self.actor, None)

    def _end_life(self) -> Life | None:
        life, self._life, self.runner = self._life, None, None
        if life is not None:
            self._host.to_tasks(life.stop)
        return life

    def _spawn(self, work: Work, stop: Callable[[], None]) -> None:
        @enable_ki_protection
        async def counted() -> None:
            try:
                await work()
            except BaseException as error:
                if not isinstance(self._host, PrivateHost):
                    raise
                self._post(self.fault, error, "task")  # nobody would hear of it in that thread
            finally:
                self._post(self._count_task, -1)

        self._count_task(+1)
        self._host.spawn(counted, stop, self.actor.context)

    def _post(self, handler: Callable[..., None], *arguments: Any) -> None:
        """From the tasks' side, have the actors' side call `handler` and then look again."""

        def handle() -> None:
            handler(*arguments)
            self._update()
            self.actor.wake()
            self.actor.network.review()

        self._host.to_actors(self.actor, handle)

    def _count_task(self, change: int) -> None:
        self.actor.network.tasks += change
        if self.actor.finished:
            self.actor.network.notify()

    def _hear_from_job(self, job: Job, report: Report) -> None:
        job.report = report
        self.seconds += report.seconds
        if report.error is not None and job not in self._jobs:
            self.errors += 1
            message = "node %r failed as its firing was cancelled"
            LOG.error(message, self.code.name, exc_info=report.error)

    def _hear_from_life(self, error: Exception | None, when: str) -> None:
        self._opening = self._opening and when != "open"
        if error is not None:
            self.fault(error, when)


class Streaming(Awaiting):
    """One firing lasts as long as the stream, and reads each counted input as it likes."""

    merging = True

    def __init__(
        self, code: Code, threads: Threads | None, host: Host, counted: Sequence[bool]
    ) -> None:
        super().__init__(code, threads, host)
        self._counted = counted
        self._needs_at_start = tuple(int(not each) for each in counted)
        self._readers: dict[int, Reader] = {}
        self._asked: dict[int, None] = {}

    def attach(self, actor: Actor) -> None:
        actor.restless = True
        super().attach(actor)

    def ready(self, inputs: Sequence[Channel]) -> int:
        if not self._jobs:
            self._plan(self._start, self._needs_at_start)
            return int(not self.done)
        for port in self._asked if self._jobs[0].report is None else ():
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
