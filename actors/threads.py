"""Calls in threads, for any event loop or none."""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Callable
from typing import Any, Self, TypeVar

import trio

from dataflow.actors.loop import Event, Scope, Waiter

T = TypeVar("T")


class Threads:
    """At most `limit` calls run at once. One that is abandoned keeps its place until it returns.

    The threads are daemons, unlike those of `concurrent.futures`, so a stuck call cannot keep the
    process from exiting.
    """

    def __init__(self, limit: int) -> None:
        self._free = limit
        self._waiting: dict[Callable[[], None], None] = {}
        self._lock = threading.Lock()

    async def run(
        self,
        waiter: Waiter,
        function: Callable[[], T],
        on_abandon: Callable[[], None] | None = None,
    ) -> T:
        done, context = waiter.event(), contextvars.copy_context()
        results: list[T] = []
        errors: list[BaseException] = []

        def call() -> None:
            try:
                results.append(context.run(function))
            except BaseException as error:
                errors.append(error)
            waiter.from_thread(done.set)

        self._submit(call)
        try:
            await done.wait()
        except BaseException:
            if not (self._withdraw(call) or results or errors) and on_abandon is not None:
                on_abandon()
            raise
        if errors:
            raise errors.pop()
        return results.pop()

    def _submit(self, call: Callable[[], None]) -> None:
        with self._lock:
            self._waiting[call] = None
            if not self._free:
                return
            self._free -= 1
        trio.lowlevel.start_thread_soon(self._work, lambda outcome: None, name="dataflow")

    def _withdraw(self, call: Callable[[], None]) -> bool:
        with self._lock:
            return self._waiting.pop(call, True) is None

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._free += 1
                    return
                call = next(iter(self._waiting))
                del self._waiting[call]
            call()


class _Expired(BaseException):
    pass


class BlockingWaiter:
    """Waits by blocking, so that a coroutine needs no event loop. It is its own scope."""

    _deadline: float | None = None

    def event(self) -> Event:
        return _BlockingEvent(self)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def from_thread(self, callback: Callable[[], None]) -> None:
        callback()

    def scope(self, *, shield: bool = False) -> Scope:
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        self._deadline = None
        return kind is _Expired

    def cancel(self) -> None:
        self.set_timeout(0)

    def set_timeout(self, seconds: float | None) -> None:
        self._deadline = None if seconds is None else time.monotonic() + seconds

    @property
    def seconds_left(self) -> float | None:
        if self._deadline is None:
            return None
        return min(max(0, self._deadline - time.monotonic()), threading.TIMEOUT_MAX)


class _BlockingEvent:
    def __init__(self, waiter: BlockingWaiter) -> None:
        self._waiter, self._event = waiter, threading.Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self) -> None:
        if not self._event.wait(self._waiter.seconds_left):
            raise _Expired
