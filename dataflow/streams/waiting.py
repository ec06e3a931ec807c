"""The waiting around a `StreamCore`'s decisions, for a stream under the supervisor."""

from __future__ import annotations

from collections.abc import Callable

from dataflow.actors.loop import Signal
from dataflow.actors.supervisor import Dispatcher
from dataflow.compiler.plan import Plan
from dataflow.errors import LOG
from dataflow.streams.core import Offer, Options, StreamCore


class LiveCore(StreamCore):
    """What lies behind a `Stream`. The server drives it directly, with fewer task switches."""

    def __init__(self, plan: Plan, dispatcher: Dispatcher, options: Options) -> None:
        self.dispatcher = dispatcher
        self.changed = Signal(dispatcher.loop)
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

    async def shut(self, grace: float | None) -> None:
        """Close the stream, and wait for its nodes. `grace` is None if the owner has raised."""
        network = self.network
        try:
            if grace is not None and not (self.closed or network.open_inlets):
                await self._let_sinks_end(grace)
                if network.is_over and network.failure is None:
                    self.conclude()
        finally:
            self.close()
            try:
                await self._wait_for_tasks()
            finally:
                self.release()
        self.leave(cleanly=grace is not None)

    async def _let_sinks_end(self, grace: float) -> None:
        """What was sent before `end` must reach the sinks, though nobody reads an output."""
        sinks = [a for a in self.network.actors if a.plain and not (a.outgoing or a.finished)]
        if sinks:
            self.network.set_collecting(True)
            with self.dispatcher.loop.scope() as scope:
                scope.set_timeout(grace)
                while not all(sink.finished for sink in sinks):
                    self.dispatcher.kick()
                    await self.changed.wait()
                return
            LOG.warning("a stream was closed before its sinks had ended, after %g s", grace)

    async def _wait_for_tasks(self) -> None:
        if self.network.tasks:
            with self.dispatcher.loop.scope(shield=True):
                while self.network.tasks:
                    await self.changed.wait()
