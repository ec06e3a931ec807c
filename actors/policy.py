"""A user's code, and the rules by which it is called: timeouts, retries, fallbacks and restarts.

The rules are written once, as coroutines. A synchronous node's are driven by hand, and never wait.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import itertools
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from types import GeneratorType
from typing import Any, Protocol

import attrs

from dataflow.actors.behavior import NOTHING, Behavior, Row
from dataflow.actors.loop import Scope, Waiter
from dataflow.actors.threads import Threads
from dataflow.errors import LOG

CLOSE_SECONDS = 5.0
"""How long a node's `close` may wait before it is cancelled."""
MOST_BACKOFF_SECONDS = 30.0
_EXHAUSTED = object()


class OutputError(TypeError):
    """A node gave the wrong outputs. That is a bug in it, which no retry or fallback hides."""


@attrs.frozen
class Policy:
    blocking: bool = False
    threads: int = 16
    concurrency: int = 1
    timeout: float | None = None
    retries: int = 0
    backoff: float = 0.1
    fallback: Callable[..., Any] | None = None
    restarts: int = 0


@attrs.frozen
class Code:
    """One node's code in one stream."""

    name: str
    policy: Policy
    bind: Callable[[], Methods]
    """Makes an instance, if the node is a class."""
    to_row: Callable[[Any], Row]
    inputs: int
    is_class: bool
    state: tuple[str, ...] | None
    """The attributes that hold a class's state, if it has declared them."""
    yields: bool
    once: bool
    """Its one firing is its whole life: it is a generator with no counted input."""


@attrs.frozen
class Methods:
    call: Callable[..., Any]
    instance: Any = None
    open: Callable[[], Any] | None = None
    flush: Callable[[], Any] | None = None
    close: Callable[[], Any] | None = None


class Firing(Protocol):
    """What the rules know of the firing that they run."""

    cancelled: bool
    yielded: bool
    may_restart: bool
    wants_restart: bool

    def emit(self, row: Row) -> Awaitable[None]:
        """Deliver a yield, and wait for room."""


INITIAL: dict[str, Any] = {}
"""In place of a state to load: the one that the instance had when it was opened."""


class Runner:
    """Calls one instance of the code. It counts errors on `counts`."""

    def __init__(
        self, code: Code, waiter: Waiter, threads: Threads | None, counts: Behavior
    ) -> None:
        self._code, self._policy = code, code.policy
        self._waiter, self._threads, self._counts = waiter, threads, counts
        self.methods = code.bind()
        self.initial: dict[str, Any] | None = None

    async def open(self) -> None:
        if self.methods.open is not None:
            await self._call(self.methods.open)
        try:
            self.initial = self.export()
        except Exception as error:
            error.add_note("each attribute in state= must be set by now, and be copyable")
            raise

    async def close(self) -> None:
        if self.methods.close is not None:
            # It must not queue behind stuck calls: it may be just what releases them.
            self._threads = self._threads and Threads(1)
            await self._call(self.methods.close)

    def export(self) -> dict[str, Any]:
        instance, names = self.methods.instance, self._code.state or ()
        return {name: copy.deepcopy(getattr(instance, name)) for name in names}

    def load(self, state: dict[str, Any]) -> None:
        for name, value in ((self.initial or {}) if state is INITIAL else state).items():
            setattr(self.methods.instance, name, copy.deepcopy(value))

    async def flush(self, firing: Firing) -> Row | None:
        assert self.methods.flush is not None
        result = await self._attempt(self.methods.flush, firing)
        return None if result is None else self._code.to_row(result)

    async def fire(self, tokens: Sequence[Any], firing: Firing) -> Row | None:
        """The firing's last row. A generator's rows go through `firing.emit`."""
        call, policy = functools.partial(self.methods.call, *tokens), self._policy
        for attempt in itertools.count():
            try:
                result = await self._attempt(call, firing)
                break
            except OutputError:
                raise
            except Exception as error:
                if firing.cancelled:
                    raise
                if firing.yielded or attempt >= policy.retries:
                    result = await self._recover(error, tokens, firing)
                    break
                self._note(error, "it is tried again")
            await self._waiter.sleep(
                min(policy.backoff * 2 ** min(attempt, 64), MOST_BACKOFF_SECONDS)
            )
        return None if result is NOTHING else self._code.to_row(result)

    async def _recover(self, error: Exception, tokens: Sequence[Any], firing: Firing) -> Any:
        policy = self._policy
        if policy.restarts and not firing.may_restart:
            error.add_note(f"it has used up its {policy.restarts} restarts")
            raise error
        if not policy.restarts and policy.fallback is None:
            raise error
        firing.wants_restart = bool(policy.restarts)
        self._note(error, "it is restarted" if policy.restarts else "its fallback is used")
        if policy.fallback is None:
            self._counts.dropped += 1
            return NOTHING
        result = policy.fallback(error, *tokens)
        return await result if inspect.isawaitable(result) else result

    def _note(self, error: Exception, remedy: str) -> None:
        self._counts.errors += 1
        LOG.warning("node %r failed, and %s", self._code.name, remedy, exc_info=error)

    async def _attempt(self, call: Callable[[], Any], firing: Firing) -> Any:
        # One scope for all of a generator's life, since its own scopes may span its yields.
        with self._waiter.scope() as scope:
            scope.set_timeout(self._policy.timeout)
            result = await self._call(call)
            if inspect.isgenerator(result):
                await self._drain(result, firing, scope)
            elif inspect.isasyncgen(result):
                await self._drain_async(result, firing, scope)
            else:
                return result
            return NOTHING
        raise timed_out(self._policy.timeout)

    async def _call(self, call: Callable[[], Any]) -> Any:
        if self._threads is None:
            result = call()
        else:
            result = await self._threads.run(self._waiter, call, self._count_abandoned)
        return await result if inspect.iscoroutine(result) else result

    def _count_abandoned(self) -> None:
        self._counts.abandoned_threads += 1
        LOG.warning("node %r has abandoned a call that is still running", self._code.name)

    async def _drain(
        self, rows: GeneratorType[Any, Any, Any], firing: Firing, scope: Scope
    ) -> None:
        advance = functools.partial(next, rows, _EXHAUSTED)
        try:
            while (result := await self._call(advance)) is not _EXHAUSTED:
                await self._emit(result, firing, scope)
        finally:
            if not rows.gi_running:  # in an abandoned thread, which drops it on returning
                rows.close()

    async def _drain_async(
        self, rows: AsyncGenerator[Any, Any], firing: Firing, scope: Scope
    ) -> None:
        async for result in rows:
            try:
                await self._emit(result, firing, scope)
            except BaseException as error:
                # Thrown in, and not GeneratorExit, so that its nurseries and scopes unwind.
                with contextlib.suppress(StopAsyncIteration):
                    await rows.athrow(error)
                    await rows.aclose()
                raise

    async def _emit(self, result: Any, firing: Firing, scope: Scope) -> None:
        firing.yielded = True
        scope.set_timeout(None)
        await firing.emit(self._code.to_row(result))
        scope.set_timeout(self._policy.timeout)


def timed_out(seconds: float | None) -> TimeoutError:
    return TimeoutError(f"it took longer than {seconds:g} s" if seconds else "it ran out of time")
