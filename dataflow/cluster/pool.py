"""Run jobs on workers, one at a time on each. A job whose worker dies runs again, once.

A job may take any time, so each worker has a second thread that shows it to be alive meanwhile.
"""

from __future__ import annotations

import contextlib
import queue
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

import attrs

from dataflow.cluster.connection import (
    SILENCE_SECONDS,
    START_ATTEMPTS,
    START_SECONDS,
    Connection,
    could_not_start,
    hung,
    is_death,
    last_line,
    no_room,
)
from dataflow.errors import LOG

Job = TypeVar("Job")
Result = TypeVar("Result")

_CHECKS = 12
"""A worker hangs once it has missed this many. A pause of the driver's own costs it only one."""


@attrs.frozen
class JobFailure:
    reason: str


class JobWorker:
    """The Ray actor."""

    def ping(self) -> None:
        pass

    def prepare(self, make: Callable[[], Callable[[Any], Any]]) -> None:
        self._run = make()

    def run(self, job: Any) -> Any:
        return self._run(job)


@attrs.define(eq=False)
class _Slot:
    actor: Any
    attempts: int
    is_placed: bool = False
    is_ready: bool = False
    job: int | None = None
    is_checking: bool = False
    """Its call only shows that it is alive, so that a job is not blamed for an earlier death."""
    pulse: Future[None] | None = None
    missed: int = 0


class WorkerPool(Generic[Job, Result]):
    def __init__(
        self, connection: Connection, make: Callable[[], Callable[[Job], Result]], workers: int
    ) -> None:
        """Each worker calls `make` once, for the function that runs a job."""
        self._connection, self._make = connection, make
        self._slots: list[_Slot] = []
        self._idle: list[_Slot] = []
        self._ended: queue.SimpleQueue[tuple[_Slot, Future[Any]]] = queue.SimpleQueue()
        self._next_check = 0.0
        for _ in range(workers):
            self._start(START_ATTEMPTS)

    def wait_until_ready(self) -> None:
        """Without this, each worker takes jobs as soon as it can."""
        while not all(slot.is_ready for slot in self._slots):
            self._hear(*self._next_ended())

    def run(
        self, jobs: Sequence[Job], on_loss: Callable[[Job], None]
    ) -> Iterator[tuple[Job, Result | JobFailure]]:
        """Results come as they are made. `on_loss` hears of a job that was cut short."""
        self._jobs, self._on_loss = jobs, on_loss
        self._due, self._struck = deque(range(len(jobs))), set[int]()
        for _ in jobs:
            ended = None
            while ended is None:
                self._hand_out()
                ended = self._hear(*self._next_ended())
            self._hand_out()
            yield ended

    def close(self) -> None:
        for slot in self._slots:
            self._connection.stop_actor(slot.actor)
            if slot.job is not None:
                self._on_loss(self._jobs[slot.job])

    def _start(self, attempts: int) -> None:
        self._slots.append(
            slot := _Slot(self._connection.start_actor(JobWorker, threads=2), attempts)
        )
        self._started_at = time.monotonic()
        self._watch(slot, slot.actor.ping.remote())

    def _watch(self, slot: _Slot, reference: Any) -> None:
        reference.future().add_done_callback(lambda future: self._ended.put((slot, future)))

    def _hand_out(self) -> None:
        while self._idle and self._due:
            slot = self._idle.pop()
            slot.job = self._due.popleft()
            slot.is_checking = slot.job in self._struck
            self._call(slot)

    def _call(self, slot: _Slot) -> None:
        assert slot.job is not None
        actor, job = slot.actor, self._jobs[slot.job]
        self._watch(slot, actor.ping.remote() if slot.is_checking else actor.run.remote(job))

    def _next_ended(self) -> tuple[_Slot, Future[Any]]:
        while True:
            if time.monotonic() >= self._next_check:
                self._check()
            with contextlib.suppress(queue.Empty):
                slot, call = self._ended.get(timeout=max(0, self._next_check - time.monotonic()))
                if slot in self._slots:  # the call of one that hung ends once it is killed
                    return slot, call

    def _check(self) -> None:
        """While any worker has found room, the others may take as long as they like."""
        self._next_check = time.monotonic() + SILENCE_SECONDS / _CHECKS
        placed = [slot for slot in self._slots if slot.is_placed]
        if (
            not placed
            and self._ended.empty()
            and time.monotonic() > self._started_at + START_SECONDS
        ):
            raise no_room()
        for slot in placed:
            if slot.pulse is None or slot.pulse.done():
                slot.pulse, slot.missed = slot.actor.ping.remote().future(), 0
                continue
            slot.missed += 1
            if slot.missed >= _CHECKS:
                silence: Future[None] = Future()
                silence.set_exception(hung(SILENCE_SECONDS))
                self._ended.put((slot, silence))

    def _hear(self, slot: _Slot, call: Future[Any]) -> tuple[Job, Result | JobFailure] | None:
        error = call.exception()
        if error is not None and (is_death(error) or not slot.is_ready):
            return self._lose(slot, error)
        if not slot.is_placed:
            slot.is_placed = True
            self._watch(slot, slot.actor.prepare.remote(self._make))
        elif slot.is_checking:
            slot.is_checking = False
            self._call(slot)
        else:
            number, slot.job, slot.is_ready = slot.job, None, True
            self._idle.append(slot)
            if number is not None:
                return self._jobs[number], JobFailure(last_line(error)) if error else call.result()
        return None

    def _lose(self, slot: _Slot, error: BaseException) -> tuple[Job, JobFailure] | None:
        self._slots.remove(slot)
        self._connection.stop_actor(slot.actor)
        LOG.warning("a worker is lost: %s", last_line(error))
        attempts = START_ATTEMPTS if slot.is_ready else (slot.attempts - 1) * is_death(error)
        if attempts:
            self._start(attempts)
        elif not self._slots:
            raise could_not_start(error) from error
        if slot.job is None:
            return None
        if not slot.is_checking:
            self._on_loss(self._jobs[slot.job])
            if slot.job in self._struck:
                reason = "it has killed 2 workers, so it is not tried again; run it without --ray"
                return self._jobs[slot.job], JobFailure(reason)
            self._struck.add(slot.job)
        self._due.appendleft(slot.job)
        return None
