"""An impure node in a replay: its recorded attempts, under the program's present policy.

The recording says what the outside world did: each attempt returned, raised, or took so long. What
comes of that is the program's to decide, so the attempts go through the same `Runner` as live ones.
That retries, restarts and calls the fallback as it would today. If it asks for an attempt that was
never made, nobody knows the answer, and the replay cannot match.

A changed program may also call the node more often than was recorded, or less. It then goes on as
best it can, so that the judge sees those calls and a sink's recording can be rewritten.
"""

from __future__ import annotations

import asyncio
import inspect
import math
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import attrs
import trio

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Behavior, Claim, Row, Tally, by_port
from dataflow.actors.channel import Channel
from dataflow.actors.failures import as_error
from dataflow.actors.policy import (
    Attempt,
    Code,
    Firing,
    Methods,
    OutputError,
    RetryIfError,
    Runner,
    ask_retry_if,
    timed_out,
)
from dataflow.actors.threads import BlockingWaiter
from dataflow.errors import InputError
from dataflow.graph.tokens import conform
from dataflow.recording.errors import recorded_error, watching_lost_parts
from dataflow.recording.events import RecordedEvent
from dataflow.replaying.script import Script

_AS_RECORDED: Any = object()
LIVE_OR_ANEW = "name it in live=, or record anew"


class Differs(Protocol):
    def __call__(self, actor: Actor, reason: str, *, stale: bool) -> None: ...


class _Unknown(OutputError):
    """The policy wants an attempt that the recording lacks. No retry or fallback hides this."""


@attrs.frozen
class Recorded:
    """How the node was called when it was recorded."""

    timeout: float | None = None
    retries: int = 0
    has_same_fallback: bool = True
    has_same_retry_if: bool = True


class StandIn(Script):
    def __init__(
        self,
        real: Behavior,
        inputs: int,
        code: Code | None,
        recorded: Recorded | None,
        loop: str | None,
        differs: Differs,
    ) -> None:
        """Only a Python node has `code`. One that is new to the program was not `recorded`."""
        super().__init__(real, inputs)
        self._code, self._recorded, self._loop, self._differs = code, recorded, loop, differs
        self._next: Callable[[Claim], None] = self._follow
        self._upcoming: list[Attempt] = []
        """The recorded attempts that lead to the next result."""
        self.attempts: Sequence[Attempt] = ()
        """Those that today's policy made of them, for a recording of the replay."""
        self._begun: deque[list[Any]] = deque()
        self._restarts = 0
        """How many more it has used than in the recording."""
        self._has_yielded = self._has_ended_early = self._is_other_instance = False
        self._is_short = False
        """Its input has ended before the recorded calls did."""
        self.is_copy = True
        """The last commit's tokens came from the recording, and not from today's fallback."""

    def resume(self, begun: Iterable[list[Any]], *, has_yielded: bool) -> None:
        """Take on the firings that were under way as the recording starts."""
        self._begun.extend(begun)
        self._has_yielded = has_yielded

    def ready(self, inputs: Sequence[Channel]) -> int:
        self._next = self._follow
        while self.events and self.events[0].kind in ("attempt", "result"):
            if self.events[0].kind == "attempt":
                self._upcoming.append(_attempt(self.events.popleft()))
            elif not self._is_short and super().ready(inputs):
                return 1
            elif self._is_short or any(channel.closed for channel in self.lacking(inputs)):
                self._is_short, self._upcoming = True, []
                self.events.popleft()
            else:
                return 0
        event = self.events[0] if self.events else None
        if event is not None and event.kind == "finish" and not event.fields[2]:
            return super().ready(inputs)  # it ended for some other reason than its input
        if event is None and self.actor.allowance is not None and self._recorded is not None:
            return super().ready(inputs)
        return self._await_end(inputs)

    def _await_end(self, inputs: Sequence[Channel]) -> int:
        """All its recorded calls are made. Any tokens that still come are for calls beyond them."""
        self.needs = (1,) * len(inputs)
        counted = [channel for channel in inputs if channel.spec.counted]
        if counted and all(channel.tokens for channel in counted) and not self.actor.flushed:
            self._next = self._call_unrecorded
            return 1
        if counted and not any(channel.closed and not channel.tokens for channel in counted):
            return 0
        self.needs = (0,) * len(inputs)
        if self.events:
            return 1
        self._next = self._end_unrecorded
        return int(self._recorded is None)

    def execute(self, claim: Claim) -> None:
        self.attempts = ()
        self._next(claim)

    def abort(self) -> None:
        self._begun.clear()
        self._has_yielded = self._has_ended_early = False

    def reset(self, paths: Collection[str], fresh: Callable[[], Behavior]) -> None:
        self._restarts, self._is_other_instance = 0, False

    def interrupt(self, paths: Collection[str], fresh: Callable[[], Behavior]) -> None:
        self.abort()

    def _call_unrecorded(self, claim: Claim) -> None:
        """A sink has nothing to give. Any other node's call never ends."""
        claim.taken, claim.fired = 1, int(not self.actor.outputs)
        if not self.actor.input_driven:  # its input may be endless
            self.actor.finish(broken=True)

    def _end_unrecorded(self, claim: Claim) -> None:
        self.actor.finish(broken=any(c.broken or c.consumed for c in self.actor.inputs))

    def _follow(self, claim: Claim) -> None:
        is_result = self.events[0].kind == "result"
        super().execute(claim)
        if not is_result:
            return
        attempts, self._upcoming, self.is_copy = self._upcoming, [], True
        if claim.taken and not self.traits.merging and self._code is not None:
            self._begun.append([token for tokens in claim.tokens for token in tokens])
        if claim.taken and self._is_other_instance:
            self._tell(f"its later results came from another instance than today's; {LIVE_OR_ANEW}")
        ends = bool(claim.fired or claim.error)
        if self._has_ended_early and (attempts or ends):
            claim.outputs, claim.fired, claim.advances, claim.error = (), 0, 0, None
        elif attempts and self._code is not None and not self.actor.flushed:
            self._apply_policy(self._code, claim, attempts)
        self._conform(claim)
        if ends:
            self._has_yielded = self._has_ended_early = False
            if self._begun:
                self._begun.popleft()

    def _apply_policy(self, code: Code, claim: Claim, attempts: list[Attempt]) -> None:
        rerun = _Rerun(code, attempts, claim.error, self._recorded or Recorded(), self._loop)
        firing = Firing(attempts[0].restarts + self._restarts)
        firing.yielded = self._has_yielded
        row, error = None, None
        try:
            row = rerun.fire(self._begun[0] if self._begun else [], firing, self.actor.tally)
        except _Unknown as unknown:
            self._tell(f"{unknown}, whose result is not in the recording; {LIVE_OR_ANEW}")
            claim.outputs, claim.fired, claim.advances, claim.error = (), 0, 0, None
            self._has_ended_early = True
            return
        except BaseException as raised:
            error = as_error(raised)
        made = zip(firing.take_attempts(), rerun.seconds, strict=True)
        self.attempts = [attempt._replace(seconds=seconds) for attempt, seconds in made]
        if rerun.has_timed_out:
            self._tell("an attempt took longer than today's timeout", stale=code.is_class)
        elif len(self.attempts) < len(attempts):
            made_now = f"it gives up after {len(self.attempts)} of its {len(attempts)} attempts"
            self._tell(made_now, stale=code.is_class)
        if more := firing.wants_restart - (attempts[-1].remedy == "restart"):
            self._restarts += more
            self._is_other_instance |= code.is_class
        if row is _AS_RECORDED:
            self._has_yielded = True
            return
        self._has_ended_early, self.is_copy = True, False
        claim.outputs, claim.error = () if row is None else by_port([row]), error
        claim.fired = int(error is None)
        claim.advances = int(error is None and self.traits.stepwise)

    def _conform(self, claim: Claim) -> None:
        """The node may declare other types than it did."""
        where, values = f"a recorded result of {self.actor.name!r}", self.actor.spec.values
        try:
            claim.outputs = [
                [conform(where, value.type, token) for token in tokens]
                for value, tokens in zip(values, claim.outputs, strict=False)
            ]
        except InputError as error:
            claim.outputs, claim.fired, claim.error = (), 0, error

    def _tell(self, reason: str, *, stale: bool = True) -> None:
        self._differs(self.actor, reason, stale=stale)


class _Rerun:
    """One commit's attempts, as the code that a `Runner` calls."""

    def __init__(
        self,
        code: Code,
        attempts: list[Attempt],
        failure: Exception | None,
        recorded: Recorded,
        loop: str | None,
    ) -> None:
        """`failure` is the error that the recorded firing ended in, if it did."""
        self._failure = failure
        self._code, self._attempts, self._recorded, self._loop = code, attempts, recorded, loop
        self.seconds: list[float] = []
        """Of the attempts so far."""
        self.has_timed_out = False

    def fire(self, tokens: list[Any], firing: Firing, counts: Tally) -> Row | None:
        code, policy = self._code, self._code.policy
        at_once = attrs.evolve(
            policy,
            limit=None,
            timeout=None,
            backoff=0.0,
            retry_if=policy.retry_if and self._retry_if,
            fallback=policy.fallback and self._fall_back,
        )
        scripted = attrs.evolve(
            code,
            policy=at_once,
            is_class=False,
            mutable=code.mutable if tokens else (),  # a streaming node's firing has none
            bind=lambda: Methods(self._attempt),
            to_row=lambda result: result if result is _AS_RECORDED else code.to_row(result),
        )
        try:
            Runner(scripted, BlockingWaiter(), None, counts, ()).fire(tokens, firing).send(None)
        except StopIteration as end:
            row: Row | None = end.value
            return row
        raise AssertionError("nothing in it waits")

    def _attempt(self, *tokens: Any) -> Any:
        if len(self.seconds) == len(self._attempts):
            raise _Unknown(f"it would make attempt {len(self.seconds) + 1}")
        attempt, timeout = self._attempts[len(self.seconds)], self._code.policy.timeout
        now, then = timeout or math.inf, self._recorded.timeout or math.inf
        if attempt.seconds == math.inf and now > then:
            raise _Unknown("it would wait longer for an attempt that timed out")
        # Under the same timeout, an attempt that ended a little late did so all the same.
        if now < then and attempt.seconds > now:
            self.has_timed_out |= attempt.seconds < math.inf
            attempt = Attempt(math.inf, timed_out(timeout))
        self.seconds.append(attempt.seconds)
        if attempt.error is not None:
            raise attempt.error
        return _AS_RECORDED

    def _retry_if(self, error: Exception) -> bool:
        """If it reads what was not stored, such as a client's response, its old answer stands."""
        retry_if, number = self._code.policy.retry_if, len(self.seconds) - 1
        assert retry_if is not None
        with watching_lost_parts(error) as uses:
            try:
                answer = ask_retry_if(retry_if, error)
                if not uses:
                    return answer is not False
            except RetryIfError:
                if not uses:
                    raise
        if not self._recorded.has_same_retry_if:
            raise _Unknown(
                f"its retry_if= has changed, and reads a part of a {type(error).__name__} that "
                "could not be stored, so it may make another attempt"
            )
        remedy = self._attempts[number].remedy
        if remedy is None and isinstance(self._failure, RetryIfError):
            raise self._failure
        return remedy == "retry" or number >= self._recorded.retries

    def _fall_back(self, error: Exception, *tokens: Any) -> Any:
        """One that waits is impure, as such a node is, so it is run only if it has to be."""
        policy = self._code.policy
        assert policy.fallback is not None
        result = policy.fallback(error, *tokens)
        if not inspect.isawaitable(result):
            return result
        was_used = len(self.seconds) == len(self._attempts) and self._attempts[-1].remedy
        if was_used and self._recorded.has_same_fallback:
            getattr(result, "close", lambda: None)()
            return _AS_RECORDED
        return _wait_for(result, self._loop)


def _attempt(event: RecordedEvent) -> Attempt:
    _, seconds, remedy, restarts, summary = event.fields
    error = None if summary is None else recorded_error(*summary, *event.tokens)
    return Attempt(math.inf if seconds is None else seconds, error, remedy, restarts)


def _wait_for(result: Awaitable[Any], loop: str | None) -> Any:
    """In a thread, since this one may have an event loop already."""

    async def wait() -> Any:
        return await result

    with ThreadPoolExecutor(1) as pool:
        if loop == "asyncio":
            return pool.submit(asyncio.run, wait()).result()
        return pool.submit(trio.run, wait).result()
