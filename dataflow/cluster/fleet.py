"""A program's workers: it places streams on them, and replaces those that die or hang.

Which stream killed a worker is known only if it was the only one at work there. So each stream
that was at work gets a strike, and a stream fails only if it is alone at its second.

    no strike     it resumes with many others
    one           it resumes in a call of its own, which settles most cases
    more          it resumes on a spare worker, alone, and moves on once it has come through
"""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable

from dataflow.actors.loop import Loop, Signal, Spawn
from dataflow.cluster.connection import START_ATTEMPTS, Connection, last_line
from dataflow.cluster.errors import ClusterError, WorkerError
from dataflow.cluster.link import Link, Stopped
from dataflow.cluster.messages import Goal
from dataflow.cluster.remote_state import RemoteStreamState
from dataflow.cluster.worker import Worker
from dataflow.errors import LOG


class Fleet:
    def __init__(
        self,
        connection: Connection,
        program: bytes,
        loop: Loop,
        spawn: Spawn,
        timeout: float | None,
    ) -> None:
        self._connection, self._loop, self.spawn = connection, loop, spawn
        self._program = connection.share(program)
        self._timeout = timeout
        self.links: dict[int, Link] = {}
        self._numbers = itertools.count()
        self._changed = Signal(loop)
        self._spare: Link | None = None
        self._isolated: deque[RemoteStreamState] = deque()
        self._start_error: ClusterError | None = None
        self._is_stopped = False

    @property
    def usable(self) -> list[Link]:
        return [link for link in self.links.values() if not link.is_draining]

    async def add(self, count: int) -> list[Link]:
        links = [self._start(attempts=1) for _ in range(count)]
        for link in links:
            await self._until_started(link)
            if not link.is_ready:
                raise self._start_error or ClusterError("the supervisor closed as a worker started")
        return links

    def place(self, stream: RemoteStreamState) -> None:
        if stream.is_done:
            return
        if stream.crash_count > 1:
            self._isolated.append(stream)
            if len(self._isolated) == 1:
                self.spawn(self._try_each_alone)
        elif links := self.usable:
            min(links, key=lambda link: (not link.is_ready, len(link.streams))).adopt(stream)
        else:
            self._strand(stream)

    def withdraw(self, stream: RemoteStreamState) -> None:
        """End a stream that no worker has opened."""
        for link in self._all_links():
            if stream.number in link.streams:
                link.drop(stream)
        stream.end()
        self._changed.notify()

    async def drain(self, link: Link, grace: float) -> None:
        link.is_draining = True
        try:
            await self._move_all(link, grace)
        except BaseException:
            link.is_draining = False
            raise
        link.stop()
        await self._until(lambda: link.number not in self.links)

    def stop(self) -> None:
        self._is_stopped = True
        for link in self._all_links():
            link.stop()

    def _strand(self, stream: RemoteStreamState) -> None:
        stream.end(WorkerError(f"no worker is left for the stream: {self._start_error}"))

    def _all_links(self) -> list[Link]:
        return [*self.links.values(), *filter(None, [self._spare])]

    def _start(self, attempts: int, *, spare: bool = False) -> Link:
        actor = self._connection.start_actor(Worker, threads=2, spare=spare)
        link = Link(next(self._numbers), self._loop, actor, self._on_leave)
        if not spare:
            self.links[link.number] = link
        self.spawn(functools.partial(self._run, link, attempts), self_ending=True)
        return link

    async def _run(self, link: Link, attempts: int) -> None:
        try:
            await link.start(self._program)
            self._changed.notify()
            await link.serve(self._timeout)
        except Stopped:
            pass
        except Exception as error:
            LOG.warning("worker %d is lost: %s", link.number, last_line(error))
            if link.is_ready:
                self._blame(link.at_work())
            elif isinstance(error, ClusterError):
                self._start_error = error
            attempts = START_ATTEMPTS if link.is_ready else attempts - 1
            if attempts and not (link.is_draining or link is self._spare or self._is_stopped):
                self._start(attempts)
        finally:
            self._retire(link)

    def _retire(self, link: Link) -> None:
        link.stop()
        self.links.pop(link.number, None)
        self._connection.stop_actor(link.actor)
        for stream in list(link.streams.values()):
            link.drop(stream)
            if self._is_stopped:
                stream.end()
            elif link is not self._spare:
                self.place(stream)
        self._changed.notify()

    def _blame(self, suspects: list[RemoteStreamState]) -> None:
        for stream in suspects:
            has_come_through = self._loop.now() - stream.placed_at > stream.probation_seconds
            stream.crash_count = 1 if has_come_through else stream.crash_count + 1
            stream.probation_seconds *= 2
            if stream.crash_count > 1 and len(suspects) == 1:
                stream.end(
                    WorkerError(
                        f"the stream has killed {stream.crash_count} workers, so it is not tried "
                        "again; look in the logs for a node that crashes, hangs or "
                        "runs out of memory"
                    )
                )

    def _on_leave(self, stream: RemoteStreamState) -> None:
        if not (self._isolated and stream is self._isolated[0]):
            self.place(stream)
        self._changed.notify()

    async def _move_all(self, link: Link, grace: float) -> None:
        """Firings that are under way get `grace` seconds to end, so that they need not repeat."""
        for goal in (Goal.LEAVE, Goal.LEAVE_NOW):
            for stream in list(link.streams.values()):
                stream.pursue(goal)
            with self._loop.scope() as scope:
                scope.set_timeout(grace if goal == Goal.LEAVE else None)
                await self._until(lambda: not link.streams)

    async def _try_each_alone(self) -> None:
        while self._isolated:
            stream = self._isolated[0]
            while stream.crash_count and not stream.is_done:
                await self._try_alone(stream)
            self._isolated.popleft()
            self.place(stream)
        if self._spare is not None:
            self._spare.stop()

    async def _try_alone(self, stream: RemoteStreamState) -> None:
        if self._spare is None or self._spare.is_stopped:
            self._spare = self._start(attempts=1, spare=True)
        link = self._spare
        await self._until_started(link)
        if not link.is_ready:
            self._strand(stream)
        if stream.is_done or link.is_stopped:
            return
        link.adopt(stream)
        with self._loop.scope() as scope:
            scope.set_timeout(stream.probation_seconds)
            while stream.crash_count and link.streams:
                await stream.changed.wait()
        if link.streams:
            stream.crash_count = 0
            await self._move_all(link, 0)

    async def _until_started(self, link: Link) -> None:
        await self._until(lambda: link.is_ready or link.is_stopped)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()
