"""All that the supervisor and live streams need of an event loop, and trio's form of it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, Protocol, Self, TypeAlias

import trio

from dataflow.actors.clocks import SYSTEM_CLOCK, Clock

Work: TypeAlias = Callable[[], Awaitable[None]]
_MOST_CONDITIONS = 4
"""Cancelled waits leave theirs behind, so there must be a bound."""


class Event(Protocol):
    def set(self) -> None: ...

    def is_set(self) -> bool: ...

    def wait(self) -> Awaitable[object]: ...


class Scope(Protocol):
    """A block that is left early, with no error, if it is cancelled or runs out of time."""

    def __enter__(self) -> Self: ...

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool: ...

    def cancel(self) -> None: ...

    def set_timeout(self, seconds: float | None) -> None:
        """Count from now, or stop counting."""


class RenewableScope(Scope, Protocol):
    """Bounds two phases in turn, where the second leaves scopes that the first has entered."""

    def renew(self) -> bool:
        """Start the second phase, uncancelled and with no timeout. Says if the first was cut."""


class Spawn(Protocol):
    def __call__(self, work: Work, *, self_ending: bool = False) -> None:
        """Start a task. Its owner waits for a `self_ending` one, and never cancels it."""


class Waiter(Protocol):
    """What a firing needs in order to wait."""

    cancellation: type[BaseException]
    clock: Clock

    def event(self) -> Event: ...

    def sleep(self, seconds: float, /) -> Awaitable[None]: ...

    def scope(self, *, shield: bool = False) -> Scope:
        """With `shield`, cancellation from outside is held off, but for asyncio's own kind."""

    def from_thread(self, callback: Callable[[], None]) -> None:
        """Have the loop call this soon, unless it has ended."""


class Loop(Waiter, Protocol):
    name: str
    last_to_fire: object
    """Stands for the task that began a node's firing last."""

    def now(self) -> float: ...

    def renewable_scope(self) -> RenewableScope: ...

    def run_apart(self, work: Work) -> Awaitable[None]:
        """Run code that may never leave a scope it enters. That is an error here, and no crash."""

    def checkpoint(self) -> Awaitable[None]:
        """Let other tasks run, and raise if this one is cancelled."""

    def check_cancelled(self) -> Awaitable[None]:
        """Raise if this task is cancelled, and otherwise go straight on."""

    def open_tasks(self) -> AbstractAsyncContextManager[Spawn]:
        """An owner of tasks, which cancels them on exit. A lone error comes out unwrapped."""


def is_cancellation(raised: BaseException, waiter: Waiter) -> bool:
    if isinstance(raised, BaseExceptionGroup):
        return raised.subgroup(waiter.cancellation) is not None
    return isinstance(raised, waiter.cancellation)


class Signal:
    """Wakes all tasks that wait on it. They check their own conditions again."""

    __slots__ = ("_conditions", "_event", "_loop")

    def __init__(self, loop: Waiter) -> None:
        self._loop = loop
        self._event: Event | None = None
        self._conditions: list[Callable[[], bool]] | None = None
        """None if some task wants to hear of every change."""

    def notify(self) -> None:
        if (event := self._event) is not None:
            for condition in self._conditions or (_always,):
                if condition():
                    self._event = self._conditions = None
                    event.set()
                    return

    def wait(self) -> Awaitable[object]:
        if self._event is None:
            self._event = self._loop.event()
        self._conditions = None
        return self._event.wait()

    def wait_for(self, condition: Callable[[], bool]) -> Awaitable[object]:
        """Spares the task a switch for each change after which its condition is still false."""
        if self._event is None:
            self._event, self._conditions = self._loop.event(), [condition]
        elif self._conditions is not None and len(self._conditions) < _MOST_CONDITIONS:
            self._conditions.append(condition)
        else:
            self._conditions = None
        return self._event.wait()


def _always() -> bool:
    return True


class _TrioScope:
    def __init__(self, shield: bool) -> None:
        self._scope = trio.CancelScope(shield=shield)

    def __enter__(self) -> Self:
        self._scope.__enter__()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        return self._scope.__exit__(kind, error, traceback)

    def cancel(self) -> None:
        self._scope.cancel()

    def set_timeout(self, seconds: float | None) -> None:
        self._scope.deadline = math.inf if seconds is None else trio.current_time() + seconds


class _TrioRenewableScope(_TrioScope):
    """A trio scope stays cancelled, so a spare one waits inside it, to shield the second phase."""

    def __enter__(self) -> Self:
        self._both = contextlib.ExitStack()
        self._both.enter_context(self._scope)
        self._spare = self._both.enter_context(trio.CancelScope())
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        return bool(self._both.__exit__(kind, error, traceback))

    def renew(self) -> bool:
        first, self._scope = self._scope, self._spare
        self._spare.shield = True
        return first.cancel_called


class TrioLoop:
    name = "trio"
    cancellation: type[BaseException] = trio.Cancelled

    def __init__(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        self.last_to_fire: object = None
        clock = trio.lowlevel.current_clock()
        is_real = type(clock).__name__ == "SystemClock"  # trio does not export the class
        self.clock = SYSTEM_CLOCK if is_real else Clock(self._token, clock.current_time)

    # These are called for every token, so they are trio's own functions with nothing in between.
    event = staticmethod(trio.Event)
    now = staticmethod(trio.current_time)
    sleep = staticmethod(trio.sleep)
    checkpoint = staticmethod(trio.lowlevel.checkpoint)
    check_cancelled = staticmethod(trio.lowlevel.checkpoint_if_cancelled)

    def scope(self, *, shield: bool = False) -> Scope:
        return _TrioScope(shield)

    def renewable_scope(self) -> RenewableScope:
        return _TrioRenewableScope(shield=False)

    async def run_apart(self, work: Work) -> None:
        async with self.open_tasks() as spawn:
            spawn(work, self_ending=True)

    def from_thread(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(callback)

    @contextlib.asynccontextmanager
    async def open_tasks(self) -> AsyncIterator[Spawn]:
        def spawn(work: Work, *, self_ending: bool = False) -> None:
            nursery.start_soon(*((_shielded, work) if self_ending else (work,)))

        try:
            async with trio.open_nursery() as nursery:
                yield spawn
                nursery.cancel_scope.cancel()
            return
        except BaseExceptionGroup as group:
            if len(group.exceptions) > 1:
                raise
            (lone,) = group.exceptions
        raise lone  # outside the handler, so that the group does not become its context


@trio.lowlevel.enable_ki_protection
async def _shielded(work: Work) -> None:
    with trio.CancelScope(shield=True):
        await work()
