"""Behaviors that call a user's code: what they share, and the one that does so on the spot."""

from __future__ import annotations

import functools
import types
from collections.abc import Awaitable, Callable, Collection, Coroutine, Generator, Sequence
from typing import Any

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Behavior, Claim, Row, Tally, Traits, by_port
from dataflow.actors.channel import Channel
from dataflow.actors.failures import as_error
from dataflow.actors.loop import Waiter
from dataflow.actors.policy import (
    CLOSE_SECONDS,
    INITIAL,
    Attempt,
    Code,
    Firing,
    Runner,
    timed_out,
)
from dataflow.actors.threads import BlockingWaiter, Threads
from dataflow.errors import LOG


@functools.cache
def _traits_of(yields: bool, waits: bool, merges: bool) -> Traits:
    return Traits(stepwise=yields, asynchronous=waits, merging=merges, gives_own_tokens=True)


class Calling(Behavior):
    _waits = _merges = False
    attempts: Sequence[Attempt] = ()
    """Those that led to the claim which it has just executed."""

    def __init__(self, code: Code, threads: Threads | None) -> None:
        self.code, self.threads = code, threads
        self.needs = (1,) * code.inputs
        self.traits = _traits_of(code.yields, self._waits, self._merges)
        self.actor: Actor | None = None
        self.runner: Runner | None = None
        self._restarts = 0
        self._to_load: dict[str, Any] | None = None
        """A state for the next firing to start from."""
        self._stale = False
        """The next firing needs a new instance."""

    def attach(self, actor: Actor) -> None:
        self.actor = actor
        self.renew()

    def move_to(self, actor: Actor) -> None:
        self.actor = actor

    def renew(self) -> None:
        """Close the instance, if there is one, and make and open another."""
        raise NotImplementedError

    def new_runner(self, waiter: Waiter) -> Runner:
        code, actor = self.code, self.actor
        if actor is None:
            return Runner(code, waiter, self.threads, Tally(), code.mutable)
        spans = actor.network.environment.spans
        make = (
            spans.runner if spans and (self._waits or self.threads or code.policy.limit) else Runner
        )
        return make(code, waiter, self.threads, actor.tally, actor.shared_among(code.mutable))

    def runner_for(self, tokens: Sequence[Any] | None) -> Runner | None:
        """What runs a firing on these tokens, or else the flush, if there is any to run."""
        if self._stale or self.runner is None:
            self._stale = False
            self.renew()
        return None if tokens is None and not self.code.flushes else self.runner

    def conclude(self, claim: Claim, firing: Firing, row: Row | None, *, flush: bool) -> None:
        claim.outputs = () if row is None else by_port([row])
        claim.fired, claim.advances = int(not flush), int(self.traits.stepwise)
        if firing.wants_restart:
            self._restarts += 1
            self._stale, self._to_load = self.code.is_class, None
        else:
            self.done = self.code.once

    def fault(self, error: BaseException, when: str) -> None:
        if self.actor is None:  # in a body, whose owner fails in its place
            raise error
        self.actor.network.fail(self.actor, as_error(error), when)

    def export_state(self) -> dict[str, Any]:
        if not (self.code.is_class or self.code.policy.restarts):
            return {}
        return {self.code.name: {"attributes": self._attributes(), "restarts": self._restarts}}

    def _attributes(self) -> dict[str, Any] | None:
        """What the next firing starts from. None stands for what `open` leaves."""
        if self._to_load is not None:
            return None if self._to_load is INITIAL else self._to_load
        if self._stale or self.runner is None or self.runner.initial is None:
            return None
        return self.runner.export()

    def load_state(self, states: dict[str, Any]) -> None:
        attributes = states[self.code.name]["attributes"]
        if attributes is not None and set(attributes) != set(self.code.state or ()):
            raise ValueError(f"expected the state {self.code.state}, got {tuple(attributes)}")
        self._to_load = INITIAL if attributes is None else attributes
        self._restarts = states[self.code.name]["restarts"]

    def reset(self, paths: Collection[str], fresh: Callable[[], Behavior]) -> None:
        if states := fresh().export_state():
            self.load_state(states)
        self._stale = self._stale or (self.code.is_class and self.code.state is None)

    def interrupt(self, paths: Collection[str], fresh: Callable[[], Behavior]) -> None:
        self.done = self.done or (self.code.once and bool(self.busy or self.in_flight))
        self.abort()


class _InlineFiring(Firing):
    def __init__(
        self,
        runner: Runner,
        tokens: Sequence[Any] | None,
        state: dict[str, Any] | None,
        restarts: int,
    ) -> None:
        super().__init__(restarts)
        self._begin = functools.partial(runner.run, tokens, state, self)
        self.flush = tokens is None
        self.coroutine: Coroutine[Any, Any, Row | None] | None = None

    def advance(self) -> Row:
        """The next yield. The last row comes as `StopIteration`."""
        self.coroutine = self.coroutine or self._begin()
        row: Row = self.coroutine.send(None)
        if not isinstance(row, list | tuple):
            raise TypeError("it returned something to await; declare it with `async def`")
        return row

    def emit(self, row: Row) -> Awaitable[None]:
        return _suspend(row)


@types.coroutine
def _suspend(row: Row) -> Generator[Row, None, None]:
    yield row


def _finish(
    coroutine: Coroutine[Any, Any, None], waiter: BlockingWaiter, seconds: float | None
) -> None:
    """Run an `open` or a `close`. The time limit has effect only on one that is in a thread."""
    with waiter.scope() as scope:
        scope.set_timeout(seconds)
        try:
            coroutine.send(None)
        except StopIteration:
            return
        coroutine.close()
        raise TypeError("it returned something to await; declare the method with `async def`")
    raise timed_out(seconds)


class Inline(Calling):
    """Runs the code in the scheduler's turn. Each yield is a commit of its own."""

    def __init__(self, code: Code, threads: Threads | None) -> None:
        super().__init__(code, threads)
        self._waiter = BlockingWaiter()
        self._firing: _InlineFiring | None = None

    def ready(self, inputs: Sequence[Channel]) -> int:
        return 0 if self.done else min(1, super().ready(inputs))

    def execute(self, claim: Claim) -> None:
        self.attempts = ()
        if not self.busy:
            claim.taken = 1
            self._begin([tokens[0] for tokens in claim.tokens])
        firing = self._firing
        if firing is None or (self.traits.stepwise and claim.moves >= claim.budget):
            return
        try:
            row = firing.advance()
        except StopIteration as end:
            self._firing, self.busy = None, False
            self.conclude(claim, firing, end.value, flush=firing.flush)
        else:
            claim.outputs, claim.advances = by_port([row]), 1
        finally:
            self.attempts = firing.take_attempts()

    def call(self, tokens: Sequence[Any]) -> Row:
        """A whole firing of a function, with no actor, as in a body."""
        self._begin(tokens)
        firing, self._firing, self.busy = self._firing, None, False
        assert firing is not None
        try:
            firing.advance()
        except StopIteration as end:
            self._restarts += firing.wants_restart
            return end.value or ()
        raise TypeError("it yielded inside a body; return one token for each output")

    def fast_forward(self, tokens: Sequence[Any] | None, yields: int) -> bool:
        """Begin a firing, or the flush, and drop its first yields. False if it has too few."""
        self._begin(tokens)
        try:
            for _ in range(yields if self._firing else 0):
                self._firing.advance()  # type: ignore[union-attr]
        except StopIteration:
            return False
        return True

    def flush(self) -> None:
        self._begin(None)

    def abort(self) -> None:
        firing, self._firing, self.busy = self._firing, None, False
        if firing is not None and firing.coroutine is not None:
            firing.cancelled = True
            try:
                firing.coroutine.close()
            except BaseException as raised:
                if self.actor is not None:
                    self.actor.tally.errors += 1
                message = "node %r failed as its firing was cancelled"
                LOG.error(message, self.code.name, exc_info=as_error(raised))

    def renew(self) -> None:
        self._close_instance()
        try:
            self.runner = self.new_runner(self._waiter)
            _finish(self.runner.open(), self._waiter, self.code.policy.timeout)
        except BaseException as raised:
            self.fault(raised, "open")

    def close(self) -> None:
        self.abort()
        self._close_instance()

    def _begin(self, tokens: Sequence[Any] | None) -> None:
        if (runner := self.runner_for(tokens)) is not None:
            state, self._to_load = self._to_load, None
            self._firing, self.busy = _InlineFiring(runner, tokens, state, self._restarts), True

    def _close_instance(self) -> None:
        runner, self.runner = self.runner, None
        if runner is not None:
            try:
                _finish(runner.close(), self._waiter, CLOSE_SECONDS)
            except BaseException as raised:
                self.fault(raised, "close")
