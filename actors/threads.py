"""Calls in threads, for any event loop or none.

The threads are daemons, unlike those of `concurrent.futures`, so a stuck call cannot keep the
process from exiting. They come from trio's cache, which needs no loop of trio's.
"""

from __future__ import annotations

import contextvars
import functools
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Self, TypeVar

import sniffio
import trio

from dataflow.actors.clocks import SYSTEM_CLOCK
from dataflow.actors.loop import Event, Scope, Waiter

T = TypeVar("T")


def stream_context() -> contextvars.Context:
    """The caller's context variables, less anyio's note of its loop: a node may run on another."""
    context = contextvars.copy_context()
    if sniffio.current_async_library_cvar.get() is not None:
        context.run(sniffio.current_async_library_cvar.set, None)
    return context


class PinnedThread:
    """One thread and one context for a series of calls, as a connection or a generator needs."""

    def __init__(self) -> None:
        self.context = contextvars.copy_context()
        self.is_busy = False
        self._calls: SimpleQueue[_Call | None] | None = None

    def stand_in(self) -> PinnedThread:
        """Another thread, in a copy of this one's context."""
        return self.context.copy().run(PinnedThread)

    def start(self, call: _Call) -> None:
        if self._calls is None:
            calls: SimpleQueue[_Call | None] = SimpleQueue()
            trio.lowlevel.start_thread_soon(functools.partial(_serve, calls), _ignore, "dataflow")
            self._calls = calls
        self._calls.put(call)

    def queue(self, function: Callable[[], object]) -> None:
        """Run this after the call that is in the thread now. Nobody hears how it ends."""
        self.start(_Call(function, self))

    async def until_idle(self, waiter: Waiter) -> None:
        if self.is_busy:
            idle = waiter.event()
            self.queue(lambda: waiter.from_thread(idle.set))
            await idle.wait()

    def release(self) -> None:
        """Give the thread back once its calls have returned."""
        if self._calls is not None:
            self._calls.put(None)
            self._calls = None


def _serve(calls: SimpleQueue[_Call | None]) -> None:
    while (call := calls.get()) is not None:
        call.run()
        call.end(call)
        del call  # an idle thread holds on to no token


def _ignore(outcome: object) -> None:
    pass


class _Call:
    def __init__(
        self,
        function: Callable[[], Any],
        thread: PinnedThread | None,
        end: Callable[[_Call], None] = _ignore,
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        self.function, self.thread, self.end, self.wake = function, thread, end, wake
        self.context = contextvars.copy_context() if thread is None else thread.context
        self.results: list[Any] = []
        self.errors: list[BaseException] = []

    def start(self) -> None:
        if self.thread is None:
            trio.lowlevel.start_thread_soon(self.run, lambda _: self.end(self), "dataflow")
        else:
            self.thread.start(self)

    def run(self) -> None:
        try:
            self.results.append(self.context.run(self.function))
        except BaseException as error:
            self.errors.append(error)


class Threads:
    """At most `limit` calls run at once. One that is abandoned keeps its place until it returns.

    A call that waits for its pinned thread holds no place, so a stuck instance takes only one.
    """

    def __init__(self, limit: int) -> None:
        self._free = limit
        self._waiting: dict[_Call, None] = {}
        self._lock = threading.Lock()

    @trio.lowlevel.enable_ki_protection
    async def run(
        self,
        waiter: Waiter,
        function: Callable[[], T],
        on_abandon: Callable[[], None] | None = None,
        thread: PinnedThread | None = None,
    ) -> T:
        done = waiter.event()
        call = _Call(function, thread, self._end, lambda: waiter.from_thread(done.set))
        with self._lock:
            self._waiting[call] = None
        self._start_due()
        try:
            await done.wait()
        except BaseException:
            if not (self._withdraw(call) or call.results or call.errors) and on_abandon:
                on_abandon()
            raise
        if call.errors:
            raise call.errors.pop()
        result: T = call.results.pop()
        return result

    def _start_due(self) -> None:
        while (call := self._take_due()) is not None:
            try:
                call.start()
            except RuntimeError as error:
                error.add_note(
                    "no thread could start; raise the process's limit, or lower threads="
                )
                call.errors.append(error)
                self._leave(call)

    def _end(self, call: _Call) -> None:
        self._leave(call)
        self._start_due()

    def _take_due(self) -> _Call | None:
        with self._lock:
            for call in self._waiting if self._free else ():
                if call.thread is None or not call.thread.is_busy:
                    del self._waiting[call]
                    self._free -= 1
                    if call.thread is not None:
                        call.thread.is_busy = True
                    return call
        return None

    def _leave(self, call: _Call) -> None:
        with self._lock:
            self._free += 1
            if call.thread is not None:
                call.thread.is_busy = False
        call.wake()

    def _withdraw(self, call: _Call) -> bool:
        with self._lock:
            return self._waiting.pop(call, True) is None


class _Expired(BaseException):
    pass


class BlockingWaiter:
    """Waits by blocking, so that a coroutine needs no event loop."""

    cancellation: type[BaseException] = _Expired
    clock = SYSTEM_CLOCK

    def __init__(self) -> None:
        self.scopes: list[_BlockingScope] = []

    def event(self) -> Event:
        return _BlockingEvent(self)

    now = staticmethod(time.monotonic)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def from_thread(self, callback: Callable[[], None]) -> None:
        callback()

    def scope(self, *, shield: bool = False) -> Scope:
        return _BlockingScope(self)


class _BlockingScope:
    """Only the innermost counts: each is for a wait that is shorter than the one around it."""

    deadline: float | None = None

    def __init__(self, waiter: BlockingWaiter) -> None:
        self._scopes = waiter.scopes

    def __enter__(self) -> Self:
        self._scopes.append(self)
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        self._scopes.remove(self)
        return kind is _Expired

    def cancel(self) -> None:
        self.set_timeout(0)

    def set_timeout(self, seconds: float | None) -> None:
        self.deadline = None if seconds is None else time.monotonic() + seconds


class _BlockingEvent:
    """On a bare lock, since Ctrl-C can leave a `threading.Event` locked for good."""

    def __init__(self, waiter: BlockingWaiter) -> None:
        self._scopes, self._unset = waiter.scopes, threading.Lock()
        self._unset.acquire()

    def set(self) -> None:
        self._unset.release()

    def is_set(self) -> bool:
        return not self._unset.locked()

    async def wait(self) -> None:
        deadline = self._scopes[-1].deadline if self._scopes else None
        left = -1 if deadline is None else max(0, deadline - time.monotonic())
        if not self._unset.acquire(timeout=min(left, threading.TIMEOUT_MAX)):
            raise _Expired
