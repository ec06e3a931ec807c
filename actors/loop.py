"""All that the supervisor and live streams need of an event loop, and trio's form of it."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol, TypeAlias, TypeVar

import trio

T = TypeVar("T")
Spawn: TypeAlias = Callable[[Callable[[], Awaitable[None]]], None]


class Event(Protocol):
    def set(self) -> None: ...

    def wait(self) -> Awaitable[object]: ...


class Loop(Protocol):
    def event(self) -> Event: ...

    def checkpoint(self) -> Awaitable[None]:
        """Let other tasks run, and raise if this one is cancelled."""

    def open_tasks(self) -> AbstractAsyncContextManager[Spawn]:
        """An owner of tasks, which cancels them on exit. A lone error comes out unwrapped."""

    def in_thread(self, function: Callable[[], T]) -> Awaitable[T]:
        """Call a function in a thread, which is abandoned on cancellation."""


class Signal:
    """Wakes all tasks that wait on it. They check their own conditions again."""

    __slots__ = ("_event", "_loop")

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._event: Event | None = None

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    def wait(self) -> Awaitable[object]:
        if self._event is None:
            self._event = self._loop.event()
        return self._event.wait()


class TrioLoop:
    def event(self) -> Event:
        return trio.Event()

    def checkpoint(self) -> Awaitable[None]:
        return trio.lowlevel.checkpoint()

    @contextlib.asynccontextmanager
    async def open_tasks(self) -> AsyncIterator[Spawn]:
        try:
            async with trio.open_nursery() as nursery:
                yield nursery.start_soon
                nursery.cancel_scope.cancel()
            return
        except BaseExceptionGroup as group:
            if len(group.exceptions) > 1:
                raise
            (lone,) = group.exceptions
        raise lone  # outside the handler, so that the group does not become its context

    def in_thread(self, function: Callable[[], T]) -> Awaitable[T]:
        return trio.to_thread.run_sync(function, abandon_on_cancel=True)
