"""An endpoint under an event loop: the calls beneath a `Stream`'s, and its waits on them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from threading import get_ident
from typing import Any, Protocol

from dataflow.actors.draining import DrainStatus
from dataflow.actors.loop import Loop, Signal
from dataflow.actors.workers import Workers
from dataflow.errors import LOG, StreamFailure
from dataflow.streams import usage_errors
from dataflow.streams.endpoint import Endpoint, Offer


class Checkpoints(Protocol):
    """The `Checkpointer` of a stream that has one, which takes over its leaving."""

    async def save_now(self) -> None: ...

    def depart(self, grace: float) -> None: ...

    def stop(self) -> None: ...

    async def until_ended(self) -> None: ...

    def release(self) -> None: ...


class LiveEndpoint(Endpoint):
    """Whatever may change the answer of one of these calls notifies `changed`."""

    loop: Loop
    changed: Signal
    thread: int
    needs_collecting = True
    """Whether a step must say that it collects before it sends, and not only before it waits."""
    close_seconds: float | None = None
    """The longest wait for `is_released`."""
    barrier: Any
    """With `checkpoint=`, it has the `BarrierCalls`."""
    checkpoints: Checkpoints | None = None
    _grace: float | None = None
    """Set once its sinks are being waited for."""
    _writes = 0
    """How many files are being written on threads."""

    def open_nowait(self) -> bool:
        """Start it. If that takes time, `is_open` tells when it has started or failed to."""
        raise NotImplementedError

    def is_open(self) -> bool:
        return True

    def check_started(self) -> None:
        """Raise whatever kept it from starting."""

    def should_yield(self) -> bool:
        """Whether the owner should let the loop turn before it goes on."""
        return True

    def may_get_room(self, offer: Offer) -> bool:
        """Whether an input is full, behind a firing that a turn of the loop could end."""
        return False

    def is_working(self) -> bool:
        """Whether a turn of the loop could bring output."""
        return False

    def kick(self) -> None:
        """See to it that what the last calls have made ready is worked on."""

    def keep_up(self) -> None:
        """The owner is about to send again, though the last token may not have had its turn."""

    def should_retry(self, offer: Offer) -> bool:
        """Whether to call `send_nowait` again, after it has refused this offer."""
        raise NotImplementedError

    def withdraw(self, offer: Offer) -> None:
        """Follows each refusal by `send_nowait`, once the wait has ended."""
        raise NotImplementedError

    def set_collecting(self, collecting: bool) -> None:
        """While the owner collects, it takes all output, and so no output is ever full."""
        raise NotImplementedError

    def run_nowait(self) -> bool:
        """Whether it has come to rest. If not, `is_at_rest` tells when it has."""
        raise NotImplementedError

    def is_at_rest(self) -> bool:
        raise NotImplementedError

    def has_collected_all(self) -> bool:
        return self.is_over

    def can_receive(self, names: Collection[str]) -> bool:
        """Whether one of these outputs has a token. Those that are made on demand are asked for."""
        raise NotImplementedError

    def has_ended(self, names: Collection[str]) -> bool:
        """Whether these outputs, which hold no token, will get none."""
        raise NotImplementedError

    def has_open_inputs(self) -> bool:
        raise NotImplementedError

    def receive_nowait(self, name: str, most: int = 1) -> list[Any]:
        raise NotImplementedError

    def request_snapshot(self) -> int:
        """Start no more firings that wait. Returns a ticket, for the next three calls."""
        raise NotImplementedError

    def has_snapshot(self, ticket: int) -> bool:
        raise NotImplementedError

    def take_snapshot(self, ticket: int) -> bytes:
        raise NotImplementedError

    def end_snapshot(self, ticket: int) -> None:
        raise NotImplementedError

    def begin_drain(self) -> None:
        raise NotImplementedError

    def drain_status(self) -> DrainStatus | None:
        """What its sinks are still owed, if it has any that are unfinished."""
        raise NotImplementedError

    def fail(self, failure: StreamFailure) -> None:
        """Make this its failure, unless it has one."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def is_released(self) -> bool:
        """After `close`, whether its nodes have closed."""
        raise NotImplementedError

    def release(self) -> None:
        raise NotImplementedError

    def check_open(self, action: str) -> None:
        if get_ident() != self.thread:
            raise usage_errors.other_thread(action)
        if self.closed:
            raise usage_errors.closed(action)

    def write_aside(self, write: Callable[[], Warning | None]) -> None:
        given: list[Warning | None] = []

        def end() -> None:
            self._writes -= 1
            for warning in filter(None, given):
                self.warn(warning)
            self.changed.notify()

        self._writes += 1
        Workers().start(lambda: given.append(write()), lambda: self.loop.from_thread(end))

    async def until(self, condition: Callable[[], bool]) -> None:
        """Raises `UsageError` if the stream is closed first."""

        def is_due() -> bool:
            return self.closed or condition()

        while not is_due():
            self.kick()
            await self.changed.wait_for(is_due)
        if self.closed:
            raise usage_errors.closed("go on")

    async def send_after_refusal(self, offer: Offer) -> None:
        """Wait for room for all the tokens. If cancelled, it has accepted none."""
        while True:
            try:
                await self.until(lambda: self.should_retry(offer) or self.failure is not None)
            finally:
                self.withdraw(offer)
            if self.failure is not None:
                await self.until(lambda: self.is_over)
                self.raise_failure()
            if self.send_nowait(offer):
                return

    def depart(self, grace: float) -> None:
        """Close the stream to its owner, and start the clock for its sinks."""
        if not self.closed:
            self.closed = True
            if self.checkpoints is None:
                self.begin_drain()
            else:
                self.checkpoints.depart(grace)
            if self.checkpoints is not None or self.drain_status() is not None:
                self._grace, self._progress, self._progress_at = grace, -1, self.loop.now()
            self.changed.notify()

    async def until_delivered(self) -> None:
        """After `depart`, wait for the sinks for as long as they get anywhere."""
        if self.checkpoints is not None and self._grace is not None:
            await self.checkpoints.until_ended()
            return
        while self._grace is not None and (status := self.drain_status()) is not None:
            if status.progress != self._progress or status.is_busy:
                self._progress, self._progress_at = status.progress, self.loop.now()
            left = self._progress_at + self._grace - self.loop.now()
            if left <= 0 and not status.is_busy:
                self.abandon(self._grace)
                return
            self.kick()
            with self.loop.scope() as scope:
                scope.set_timeout(left if left > 0 else None)
                await self.changed.wait()

    def abandon(self, grace: float | None = None) -> None:
        """Close the stream where it stands. It has failed if tokens were on their way to sinks."""
        status, self._grace = self.drain_status(), None
        if self.checkpoints is not None:  # what it has lost is made again
            self.checkpoints.stop()
        elif status is not None and (status.undelivered or grace is not None):
            failure = usage_errors.undelivered(status.undelivered, status.sinks, grace)
            LOG.error("%s", failure)
            self.fail(failure)
        self.close()

    async def shut(self, grace: float | None) -> None:
        """Close the stream, and wait for its nodes. `grace` is None if the owner has raised."""
        was_open = not self.closed
        try:
            if grace is not None:
                self.depart(grace)
            if self._grace is not None:  # also for an owner that the supervisor has turned out
                await self.until_delivered()
            if was_open and grace is not None and self._has_run_to_its_end():
                self.warn_of_leftovers()
        finally:
            self._grace = None
            self.close()
            try:
                if self.checkpoints is not None:
                    self.checkpoints.stop()
                    with self.loop.scope(shield=True):
                        await self.checkpoints.until_ended()
                if not self.is_released():
                    with self.loop.scope(shield=True) as scope:
                        scope.set_timeout(self.close_seconds)
                        while not self.is_released():
                            await self.changed.wait()
            finally:
                if self.checkpoints is not None:
                    self.checkpoints.release()
                self.release()
                while self._writes:
                    with self.loop.scope(shield=True):
                        await self.changed.wait()
        self.leave(cleanly=grace is not None)

    def _has_run_to_its_end(self) -> bool:
        raise NotImplementedError
