"""What any supervisor keeps of its streams, wherever they run: admission, counts and draining."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Generic, Protocol, TypeVar

from dataflow.actors.loop import Loop, Signal
from dataflow.actors.statistics import NodeStatistics, StreamStatistics, SupervisorStatistics
from dataflow.errors import OverloadError


class Member(Protocol):
    def statistics(self) -> StreamStatistics: ...

    async def _close(self, grace: float | None) -> None: ...


S = TypeVar("S", bound=Member)


class Roster(Generic[S]):
    def __init__(
        self,
        loop: Loop,
        nodes: Iterable[str],
        has_failed: Callable[[S], bool],
        max_streams: int | None,
        grace: float,
    ) -> None:
        self._loop, self._has_failed = loop, has_failed
        self._max_streams, self._grace = max_streams, grace
        self.streams: dict[S, None] = {}
        self.opened = 0
        self._stream_closed = Signal(loop)
        self._totals = dict.fromkeys(nodes, NodeStatistics())
        self._failed = self._refused = 0
        self._draining = False

    def admit(self) -> None:
        most = self._max_streams
        if self._draining or (most is not None and len(self.streams) >= most):
            self._refused += 1
            raise OverloadError(
                "cannot open a stream: the supervisor is shutting down; try another"
                if self._draining
                else f"cannot open a stream: {most} are open; try later, or raise max_streams="
            )

    @contextlib.asynccontextmanager
    async def holding(self, stream: S) -> AsyncIterator[None]:
        """List the stream for the block, and then close it: with grace, unless the block raised."""
        self.streams[stream] = None
        grace = None
        try:
            yield
            grace = self._grace
        finally:
            try:
                await stream._close(grace)
            finally:
                del self.streams[stream]
                self._failed += self._has_failed(stream)
                _add_counts(self._totals, stream)
                self._stream_closed.notify()

    async def drain(self) -> None:
        self._draining = True
        with self._loop.scope() as scope:
            scope.set_timeout(self._grace)
            while self.streams:
                await self._stream_closed.wait()

    def statistics(self) -> SupervisorStatistics:
        nodes = dict(self._totals)
        for stream in self.streams:
            _add_counts(nodes, stream)
        failed = self._failed + sum(map(self._has_failed, self.streams))
        return SupervisorStatistics(nodes, len(self.streams), self.opened, failed, self._refused)


def _add_counts(totals: dict[str, NodeStatistics], stream: Member) -> None:
    for name, counts in stream.statistics().nodes.items():
        totals[name] = totals[name] + counts if name in totals else counts
