"""A user's code, and the rules by which it is called: limits, timeouts, retries and so on.

The rules are written once, as coroutines. A synchronous node's are driven by hand, and never wait.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import inspect
import math
import numbers
import random
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Hashable, Sequence
from types import GeneratorType
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import attrs
from trio.lowlevel import disable_ki_protection

from dataflow.actors.behavior import NOTHING, Row, Tally
from dataflow.actors.clocks import new_jitter
from dataflow.actors.failures import as_error
from dataflow.actors.limits import Limit, Place, gate_of
from dataflow.actors.loop import Scope, Waiter, is_cancellation
from dataflow.actors.state import DeclaredState
from dataflow.actors.threads import PinnedThread, Threads
from dataflow.actors.values import seal, unshare
from dataflow.errors import LOG

CLOSE_SECONDS = 5.0
"""How long a node's `close` may wait before it is cancelled."""
STUCK_SECONDS = 1.0
"""How long `close` waits for its instance's thread, before it takes the call there for stuck."""
MOST_BACKOFF_SECONDS = 30.0
_EXHAUSTED = object()


class OutputError(TypeError):
    """A node gave the wrong outputs. That is a bug in it, which no retry or fallback hides."""


class RetryIfError(OutputError):
    """A node's `retry_if` raised, or gave something that is no answer."""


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
    retry_if: Callable[[Exception], Any] | None = None
    limit: Limit | None = None
    batch: int | None = None
    batch_wait: float = 0.005


@attrs.define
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
    flushes: bool
    closes: bool
    mutable: tuple[int, ...]
    """The input ports whose tokens are values that the code could change."""
    stream: Hashable = None
    """Whose turn its calls take at a limit."""
    seed: int = 0


@attrs.define
class Methods:
    call: Callable[..., Any]
    state: DeclaredState | None = None
    open: Callable[[], Any] | None = None
    flush: Callable[[], Any] | None = None
    close: Callable[[], Any] | None = None
    committed: Callable[[], Any] | None = None
    is_coroutine: bool = False
    """`call` is sure to give a coroutine, whose result is the firing's."""


Remedy: TypeAlias = Literal["retry", "restart", "fallback"]


class Attempt(NamedTuple):
    """One call of a node's code, up to a yield, its return or its error. Recordings hold these."""

    seconds: float
    """From its start or its last yield. Infinite if it ran out of time."""
    error: Exception | None = None
    remedy: Remedy | None = None
    """What the rules made of the error."""
    restarts: int = 0
    """How many the node had used before this firing."""


class FiringTelemetry(Protocol):
    """A firing's span. `spans.py` has OpenTelemetry's."""

    def note_wait(self, kind: str, seconds: float) -> None: ...

    def shared_call(
        self, members: Sequence[Any], size: int
    ) -> contextlib.AbstractContextManager[None]:
        """Around a call for a batch of this size, whose firings have these spans."""

    def end(self, error: BaseException | None, *, is_cancelled: bool = False) -> None: ...


class Firing:
    """What the rules know of the firing that they run."""

    place: Place | None = None
    """At the node's limit, for the attempt that is about to be made or is under way."""
    order: int = 0
    """The lowest of a stream's firings is the first to get a place."""
    span: FiringTelemetry | None = None

    def __init__(self, restarts: int, now: Callable[[], float] = time.monotonic) -> None:
        self.restarts, self.now = restarts, now
        self.cancelled = self.yielded = self.wants_restart = False
        self.keeps_attempts = True
        self.since = 0.0
        """When the present attempt began, or last yielded."""
        self._attempts: list[Attempt] = []

    def emit(self, row: Row) -> Awaitable[None]:
        """Deliver a yield, and wait for room."""
        raise NotImplementedError

    async def catch_up(self) -> None:
        """Deliver the yields that `emit` has put by, if it does that."""

    def note(self, error: Exception | None = None, remedy: Remedy | None = None) -> None:
        if self.keeps_attempts:
            self._attempts.append(Attempt(self.now() - self.since, error, remedy, self.restarts))

    def add_attempt(self, attempt: Attempt) -> None:
        """One that was made for it, as a batch's call is."""
        self._attempts.append(attempt)

    def take_attempts(self) -> list[Attempt]:
        """Those since its last commit."""
        attempts, self._attempts = self._attempts, []
        return attempts


INITIAL: dict[str, Any] = {}
"""In place of a state to load: the one that the instance had when it was opened."""


class Runner:
    """Calls one instance of the code. It counts errors on `counts`.

    `shared` lists the input ports whose tokens somebody else holds too.
    """

    methods: Methods
    _jitter: random.Random | None = None

    def __init__(
        self,
        code: Code,
        waiter: Waiter,
        threads: Threads | None,
        counts: Tally,
        shared: Sequence[int],
    ) -> None:
        self._code, self._policy = code, (policy := code.policy)
        self._waiter, self._threads, self._counts = waiter, threads, counts
        # A later attempt, and the fallback, must get the tokens as they came.
        self._shared = code.mutable if policy.retries or policy.fallback else shared
        self._is_direct = policy.timeout is None and policy.limit is None
        self._thread: PinnedThread | None = None
        self._close: Callable[[], Any] | None = None
        self.initial: dict[str, Any] | None = None
        """The declared state as `open` left it."""
        if not code.is_class:
            self.methods, self.initial = code.bind(), {}

    async def open(self) -> None:
        if not self._code.is_class:
            return
        if self._threads is not None and self._policy.concurrency == 1:
            self._thread = PinnedThread()
        await self._call(self._make_and_open, self._thread)
        state = self.methods.state
        assert state is not None
        try:
            state.unshare()
            self.initial = state.copy(state.read())
        except Exception as error:
            error.add_note("each attribute in state= must be set by now, and be copyable")
            raise

    def _make_and_open(self) -> Any:
        self.methods = methods = self._code.bind()
        self._close = methods.close
        assert methods.state is not None
        methods.state.unshare()
        return None if methods.open is None else methods.open()

    async def close(self) -> None:
        """It takes no place among the node's threads: it may be what releases a stuck call."""
        thread, self._threads = self._thread, self._threads and Threads(1)
        try:
            if thread is not None and self._code.closes and not await self._frees_up(thread):
                thread.release()
                thread = thread.stand_in()
            if self._code.closes:
                await self._call(lambda: self._close and self._close(), thread)
        finally:
            if thread is not None:
                thread.release()

    async def _frees_up(self, thread: PinnedThread) -> bool:
        with self._waiter.scope() as scope:
            scope.set_timeout(STUCK_SECONDS)
            await thread.until_idle(self._waiter)
        return not thread.is_busy

    def export(self) -> dict[str, Any]:
        """The declared attributes themselves. Store or copy them before the next firing."""
        return {} if self.methods.state is None else self.methods.state.read()

    def run(
        self, tokens: Sequence[Any] | None, state: dict[str, Any] | None, firing: Firing
    ) -> Coroutine[Any, Any, Row | None]:
        """A firing, or with no tokens the flush, from `state` if that is given."""
        if state is not None and self.methods.state is not None:
            self.methods.state.write((self.initial or {}) if state is INITIAL else state)
        return self._flush(firing) if tokens is None else self.fire(tokens, firing)

    @disable_ki_protection
    async def _flush(self, firing: Firing) -> Row | None:
        assert self.methods.flush is not None
        firing.since = firing.now()
        result = await self.attempt(self.methods.flush, firing)
        return None if result is None else self._code.to_row(result)

    # Under trio, Ctrl-C waits for the runtime's next checkpoint, but stops a user's code at once.
    @disable_ki_protection
    async def fire(self, tokens: Sequence[Any], firing: Firing) -> Row | None:
        """The firing's last row. A generator's rows go through `firing.emit`."""
        policy, attempt = self._policy, 0
        while True:
            try:
                if firing.keeps_attempts:
                    firing.since = firing.now()
                own = own_tokens(tokens, self._shared) if self._shared else tokens
                if self.methods.is_coroutine and self._is_direct:  # nothing to arrange
                    try:
                        result = await self.methods.call(*own)
                    except BaseException as raised:
                        raise self._as_error(raised)  # noqa: B904 - it has its cause, or is the same
                else:
                    result = await self.attempt(functools.partial(self.methods.call, *own), firing)
                if firing.keeps_attempts:
                    firing.note()
                break
            except OutputError:
                raise
            except Exception as error:
                try:
                    delay = self.retry_delay(error, attempt, firing)
                except RetryIfError:
                    firing.note(error)
                    raise
                firing.note(
                    error, remedy := self._last_resort(firing) if delay is None else "retry"
                )
                if remedy is None:
                    if policy.restarts and not firing.cancelled:
                        error.add_note(f"it has used up its {policy.restarts} restarts")
                    raise
                if delay is None:
                    result = await self._recover(error, tokens, firing)
                    break
                self._note(error, "it is tried again")
            await self._waiter.sleep(delay)
            attempt += 1
        return None if result is NOTHING and self._code.yields else self._code.to_row(result)

    def retry_delay(self, error: Exception, attempt: int, firing: Firing) -> float | None:
        """The seconds until the next attempt, or None if there is to be none."""
        code, policy = self._code, self._policy
        if firing.cancelled or firing.yielded or attempt >= policy.retries:
            return None
        answer = True if policy.retry_if is None else ask_retry_if(policy.retry_if, error)
        if answer is not True:
            return None if answer is False else answer
        if not policy.backoff:
            return 0.0
        self._jitter = self._jitter or new_jitter(self._waiter.clock, code.seed, code.name)
        longest: float = min(policy.backoff * 2 ** min(attempt, 64), MOST_BACKOFF_SECONDS)
        return self._jitter.uniform(longest / 2, longest)

    def _last_resort(self, firing: Firing) -> Remedy | None:
        policy = self._policy
        if firing.cancelled:
            return None
        if policy.restarts:
            return "restart" if firing.restarts < policy.restarts else None
        return None if policy.fallback is None else "fallback"

    async def _recover(self, error: Exception, tokens: Sequence[Any], firing: Firing) -> Any:
        policy = self._policy
        firing.wants_restart = bool(policy.restarts)
        self._note(error, "it is restarted" if policy.restarts else "its fallback is used")
        if policy.fallback is None:
            self._counts.dropped += 1
            return NOTHING
        result = policy.fallback(error, *own_tokens(tokens, self._shared))
        return await result if inspect.isawaitable(result) else result

    def _note(self, error: Exception, remedy: str) -> None:
        self._counts.errors += 1
        LOG.warning("node %r failed, and %s", self._code.name, remedy, exc_info=error)

    def attempt(self, call: Callable[[], Any], firing: Firing) -> Awaitable[Any]:
        """One call, within the node's limit and its timeout."""
        if self._policy.limit is None:
            return self._attempt_in_time(call, firing)
        return self._attempt_in_turn(call, firing)

    async def wait_for_place(self, firing: Firing) -> None:
        """Give the firing a place at the node's limit. If this raises, it has none."""
        assert self._policy.limit is not None
        gate = gate_of(self._policy.limit, self._waiter.clock)
        firing.place = place = gate.request(self._waiter, self._code.stream, firing.order)
        if place.is_granted:
            return
        start = place.now()
        try:
            await gate.until_granted(place)
        except BaseException:
            firing.place = None
            gate.release(place)
            raise
        finally:
            self._counts.limit_waits += 1
            place.waited = place.now() - start
            self._counts.limit_seconds += place.waited

    async def _attempt_in_turn(self, call: Callable[[], Any], firing: Firing) -> Any:
        if firing.place is None:
            await self.wait_for_place(firing)
        place, firing.since = firing.place, firing.now()
        assert place is not None
        try:
            try:
                result = await self._attempt_in_time(call, firing)
            finally:
                firing.place = None
                place.gate.release(place)
        except Exception:
            await firing.catch_up()
            raise
        await firing.catch_up()
        return result

    async def _attempt_in_time(self, call: Callable[[], Any], firing: Firing) -> Any:
        # One scope for all of a generator's life, since its own scopes may span its yields.
        with self._waiter.scope() as scope:
            scope.set_timeout(self._policy.timeout)
            result = await self._call(call, self._thread, firing.place)
            if inspect.isgenerator(result):
                await self._drain(result, firing, scope)
            elif inspect.isasyncgen(result):
                await self._drain_async(result, firing, scope)
            else:
                return result
            return NOTHING
        firing.since = -math.inf
        raise timed_out(self._policy.timeout)

    @disable_ki_protection
    async def _call(
        self,
        call: Callable[[], Any],
        thread: PinnedThread | None = None,
        place: Place | None = None,
    ) -> Any:
        if place is not None:
            call = functools.partial(place.run, call)
        try:
            if self._threads is None:
                result = call()
            else:
                # Sealed in its thread, before the next call can reuse a buffer.
                result = await self._threads.run(
                    self._waiter, lambda: seal(call()), self._count_abandoned, thread
                )
            return await result if inspect.iscoroutine(result) else result
        except BaseException as raised:
            raise self._as_error(raised)  # noqa: B904

    def _as_error(self, raised: BaseException) -> BaseException:
        return raised if is_cancellation(raised, self._waiter) else as_error(raised)

    def _count_abandoned(self) -> None:
        self._counts.abandoned_threads += 1
        LOG.warning("node %r has abandoned a call that is still running", self._code.name)

    async def _drain(
        self, rows: GeneratorType[Any, Any, Any], firing: Firing, scope: Scope
    ) -> None:
        advance = functools.partial(next, rows, _EXHAUSTED)
        thread = self._thread or (None if self._threads is None else PinnedThread())
        try:
            while (result := await self._call(advance, thread, firing.place)) is not _EXHAUSTED:
                await self._emit(result, firing, scope)
        finally:
            try:
                await self._close_generator(rows, thread)
            finally:
                if thread is not None and thread is not self._thread:
                    thread.release()

    async def _close_generator(
        self, rows: GeneratorType[Any, Any, Any], thread: PinnedThread | None
    ) -> None:
        """Its `finally` runs where its other code did."""
        if thread is None:
            rows.close()
        elif thread.is_busy:
            thread.queue(rows.close)
        elif rows.gi_suspended:
            with self._waiter.scope(shield=True) as scope:
                scope.set_timeout(CLOSE_SECONDS)
                await Threads(1).run(self._waiter, rows.close, self._count_abandoned, thread)

    async def _drain_async(
        self, rows: AsyncGenerator[Any, Any], firing: Firing, scope: Scope
    ) -> None:
        while (result := await self._call(lambda: _next_row(rows))) is not _EXHAUSTED:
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
        firing.note()
        scope.set_timeout(None)
        await firing.emit(self._code.to_row(result))
        firing.since = firing.now()
        scope.set_timeout(self._policy.timeout)


def ask_retry_if(retry_if: Callable[[Exception], Any], error: Exception) -> bool | float:
    """Whether to try again, or else the seconds after which to."""
    remedy = "have it return True, False or a number of seconds, for any error"
    try:
        answer = retry_if(error)
        if isinstance(answer, datetime.timedelta):
            answer = answer.total_seconds()
        if isinstance(answer, bool) or not isinstance(answer, numbers.Real | str | bytes):
            return bool(answer)
    except OutputError:
        raise
    except Exception as raised:
        raise RetryIfError(
            f"its retry_if= raised {raised!r} when it was given {type(error).__name__}; {remedy}"
        ) from raised
    if isinstance(answer, str | bytes) or not math.isfinite(answer):
        raise RetryIfError(f"its retry_if= returned {answer!r}; {remedy}") from error
    return max(0.0, float(answer))


def own_tokens(tokens: Sequence[Any], shared: Sequence[int]) -> Sequence[Any]:
    if not shared:
        return tokens
    owned = list(tokens)
    for port in shared:
        owned[port] = unshare(owned[port])
    return owned


async def _next_row(rows: AsyncGenerator[Any, Any]) -> Any:
    return await anext(rows, _EXHAUSTED)


def timed_out(seconds: float | None) -> TimeoutError:
    return TimeoutError(f"it took longer than {seconds:g} s" if seconds else "it ran out of time")
