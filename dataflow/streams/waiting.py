"""The waiting around a `StreamCore`'s decisions, for a stream under the supervisor."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident

from dataflow.actors.draining import Drain
from dataflow.actors.loop import Signal
from dataflow.actors.supervisor import Dispatcher
from dataflow.compiler.plan import Plan
from dataflow.errors import LOG
from dataflow.streams import misuse
from dataflow.streams.core import Offer, Options, StreamCore


class LiveCore(StreamCore):
    """What lies behind a `Stream`. The server drives it directly, with fewer task switches."""

    def __init__(self, plan: Plan, dispatcher: Dispatcher, options: Options) -> None:
        self.dispatcher = dispatcher
        self.changed = Signal(dispatcher.loop)
        self._drain: Drain | None = None
        super().__init__(plan, dispatcher, self.changed.notify, options)

    async def until(self, condition: Callable[[], bool]) -> None:
        """Raises `UsageError` if the stream is closed first."""
        while not (self.closed or condition()):
            self.dispatcher.kick()
            await self.changed.wait()
        self.check_open("go on")

    async def until_over(self) -> None:
        await self.until(lambda: self.network.is_over)

    async def accept(self, offer: Offer) -> None:
        """Wait for room for all the tokens. If cancelled, it has accepted none."""
        self.check_open("send")
        while self.network.failure is None:
            if self.try_accept(offer):
                return
            try:
                await self.until(lambda: self.should_retry(offer))
            finally:
                self.withdraw(offer)
        await self.until_over()
        self.raise_failure()

    def check_open(self, action: str) -> None:
        if get_ident() != self.dispatcher.thread:
            raise misuse.other_thread(action)
        super().check_open(action)

    def depart(self, grace: float) -> None:
        """Close the stream to its owner, and start the clock for its sinks."""
        if not self.closed:
            self._drain, self._grace = self.begin_drain(), grace
            self._progress, self._progress_at = -1, self.now()
            self.changed.notify()

    async def until_delivered(self) -> None:
        """After `depart`, wait for the sinks for as long as they get anywhere."""
        network, loop = self.network, self.dispatcher.loop
        while (drain := self._drain) is not None and not drain.is_done:
            if (progress := drain.progress) != self._progress:
                self._progress, self._progress_at = progress, self.now()
            left = self._progress_at + self._grace - self.now()
            self.dispatcher.kick()
            if network.pending:
                await loop.checkpoint()
            elif left <= 0:
                self.abandon(self._grace)
            else:
                with loop.scope() as scope:
                    scope.set_timeout(left)
                    await self.changed.wait()

    def abandon(self, grace: float | None = None) -> None:
        """Close the stream where it stands. It has failed if tokens were on their way to sinks."""
        drain = self._drain or Drain(self.network)
        if (count := drain.undelivered) or (grace is not None and not drain.is_done):
            stuck = [sink.name for sink in drain.sinks if not sink.finished]
            failure = misuse.undelivered(count, stuck, grace)
            LOG.error("%s", failure)
            self.network.failure = self.network.failure or failure
        self.close()

    async def shut(self, grace: float | None) -> None:
        """Close the stream, and wait for its nodes. `grace` is None if the owner has raised."""
        network, was_open = self.network, not self.closed
        try:
            if grace is not None:
                self.depart(grace)
            await self.until_delivered()  # also for an owner that the supervisor has turned out
            if was_open and grace is not None and not (network.open_inlets or network.unfinished):
                self.warn_of_leftovers()
        finally:
            self.close()
            try:
                await self._wait_for_tasks()
            finally:
                self.release()
        self.leave(cleanly=grace is not None)

    async def _wait_for_tasks(self) -> None:
        if self.network.tasks:
            with self.dispatcher.loop.scope(shield=True):
                while self.network.tasks:
                    await self.changed.wait()
