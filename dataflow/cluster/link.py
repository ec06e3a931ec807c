"""The driver's side of one worker: it gathers its streams' orders into calls."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import attrs

from dataflow.actors.loop import Loop, Signal
from dataflow.cluster.connection import START_SECONDS, could_not_start, hung, no_room
from dataflow.cluster.errors import WorkerError
from dataflow.cluster.messages import LEAVING, Goal, Rejection, StreamUpdate
from dataflow.cluster.remote_state import RemoteStreamState
from dataflow.cluster.shipping import unpack_error

_MOST_OPENINGS, _MOST_SUSPECTS = 64, 16
"""In one turn, so that a dead worker's streams do not hold up this one's for long."""
_SLICES = 4
"""The timeout is counted in slices, so that a pause of the driver's own uses up only one."""


@attrs.frozen
class WorkerInfo:
    """A worker, as `Supervisor.workers` lists it."""

    number: int
    """What `drain` takes. It is never used for another worker."""
    host: str
    """The machine that it runs on."""
    pid: int
    """Its process's id there."""
    streams: int
    """How many it has now."""
    calls: int
    """The Ray calls that it has been sent."""


class Stopped(Exception):
    """The link was stopped while it waited."""


class Link:
    def __init__(
        self, number: int, loop: Loop, actor: Any, on_leave: Callable[[RemoteStreamState], None]
    ) -> None:
        """`on_leave` hears of each stream that the worker no longer has."""
        self.number, self.actor, self._loop, self._on_leave = number, actor, loop, on_leave
        self.streams: dict[int, RemoteStreamState] = {}
        self.is_ready = self.is_draining = self.is_stopped = False
        self._identity, self._calls = ("", 0), 0
        self._timeout: float | None = None
        self._due: dict[RemoteStreamState, None] = {}
        self._in_call: list[RemoteStreamState] = []
        self._changed = Signal(loop)

    @property
    def info(self) -> WorkerInfo:
        return WorkerInfo(self.number, *self._identity, len(self.streams), self._calls)

    def adopt(self, stream: RemoteStreamState) -> None:
        self.streams[stream.number] = stream
        stream.worker, stream.wake = self.number, self._wake
        self._wake(stream)

    def drop(self, stream: RemoteStreamState) -> None:
        del self.streams[stream.number]
        self._due.pop(stream, None)
        stream.detach()

    def at_work(self) -> list[RemoteStreamState]:
        """The streams whose code the worker may have been running."""
        busy = (t for t in self.streams.values() if not (t.status.is_at_rest or t.needs_opening))
        return list(dict.fromkeys([*self._in_call, *busy]))

    def stop(self) -> None:
        self.is_stopped = True
        self._changed.notify()

    async def start(self, program: list[Any]) -> None:
        with self._loop.scope() as scope:
            scope.set_timeout(START_SECONDS)
            self._identity = await self._start_up(self.actor.identify.remote())
        if not self._identity[1]:
            raise no_room()
        await self._start_up(self.actor.load.remote(*program, self._loop.name))
        self.is_ready = True

    async def serve(self, timeout: float | None) -> None:
        """It ends only by raising `Stopped`, or an error for a worker that has died or hangs.

        While it has streams, a worker gets a call in each slice, if only to show that it answers.
        """
        self._timeout = timeout
        while True:
            news = self._watch(self.actor.wait_for_news.remote())
            while True:
                await self._until(lambda: bool(self.streams) or news.done())  # noqa: B023
                await self._for_a_slice(lambda: bool(self._due) or news.done())  # noqa: B023
                had_news = news.done()
                await self._take_turn()
                if had_news:
                    break

    async def _take_turn(self) -> None:
        """A suspect gets a call to itself, right after one that shows the worker to be alive."""
        ordinary, suspects, openings = [], [], 0
        for stream in self._due:
            if stream.needs_opening and stream.crash_count:
                suspects.append(stream)
            elif not stream.needs_opening or (openings := openings + 1) <= _MOST_OPENINGS:
                ordinary.append(stream)
        await self._exchange(ordinary)
        for suspect in suspects[:_MOST_SUSPECTS]:
            if suspect in self._due:
                await self._exchange([suspect])
        for _ in range(2):  # the tasks that were woken get their next tokens into the next call
            await self._loop.checkpoint()

    async def _exchange(self, streams: list[RemoteStreamState]) -> None:
        for stream in streams:
            del self._due[stream]
            if stream.needs_opening:
                stream.placed_at = self._loop.now()
        orders = pickle.dumps([stream.order() for stream in streams], pickle.HIGHEST_PROTOCOL)
        self._in_call, self._calls = streams, self._calls + 1
        answers = await self._result(self.actor.exchange.remote(orders))
        self._in_call = []
        for answer in pickle.loads(answers):
            if answer.stream in self.streams:
                self._take(self.streams[answer.stream], answer)

    def _take(self, stream: RemoteStreamState, answer: StreamUpdate | Rejection) -> None:
        if isinstance(answer, Rejection):
            stream.end(unpack_error(answer.error))
        else:
            try:
                reached = stream.take(answer)
            except Exception as error:  # unpickling runs a user's code
                reached = set()
                stream.failure = WorkerError(f"a token from the worker cannot be read: {error!r}")
                stream.pursue(Goal.CLOSE)
            if stream.crash_count and stream.status.is_at_rest:
                stream.crash_count = 0
            if Goal.CLOSE in reached:
                stream.end()
            elif LEAVING.isdisjoint(reached):
                return
        self.drop(stream)
        self._on_leave(stream)

    async def _start_up(self, reference: Any) -> Any:
        try:
            return await self._result(reference)
        except Stopped:
            raise
        except Exception as error:
            raise could_not_start(error) from error

    async def _result(self, reference: Any) -> Any:
        future = self._watch(reference)
        for _ in range(_SLICES):
            await self._for_a_slice(future.done)
            if future.done():
                return future.result()
        assert self._timeout is not None
        raise hung(self._timeout)

    async def _for_a_slice(self, condition: Callable[[], bool]) -> None:
        with self._loop.scope() as scope:
            scope.set_timeout(self._timeout and self._timeout / _SLICES)
            await self._until(condition)

    def _watch(self, reference: Any) -> Future[Any]:
        future: Future[Any] = reference.future()
        future.add_done_callback(lambda _: self._loop.from_thread(self._changed.notify))
        return future

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not (self.is_stopped or condition()):
            await self._changed.wait()
        if self.is_stopped:
            raise Stopped

    def _wake(self, stream: RemoteStreamState) -> None:
        self._due[stream] = None
        self._changed.notify()
