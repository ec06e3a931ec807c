"""A sink class that takes part in checkpoints: one with `commit` in place of `__call__`.

Its tokens are numbered from 0. They wait at a `CommitGate` until a checkpoint that holds them is on
disk, and only then reach `commit(tokens, count)`, which stores them together with the count of all
tokens so far, in one transaction. `committed()` reads that count back. After a crash:

    before the checkpoint is on disk    the sink has none of them, and they are made again
    before the transaction ends         the checkpoint has them, and they are given again
    after it                            the checkpoint has them, and the count says to skip them

No token is ever made again once the sink may have it. So it ends with each exactly once, even if
the graph would give other tokens the second time, as one with a merge or a service may.
"""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Callable, Collection, Coroutine, Sequence
from typing import Any, NamedTuple

import attrs

from dataflow.actors.behavior import Behavior, Choice, Choosing, Claim
from dataflow.actors.channel import Channel
from dataflow.actors.policy import Code, Methods, OutputError
from dataflow.actors.values import weigh
from dataflow.actors.wiring import Environment
from dataflow.flow.steering import buffer
from dataflow.graph.node import Node, Rates, Value
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.types import ANY

MOST_HELD, MOST_HELD_BYTES = 16_384, 16 << 20
"""A gate that has this much takes no more, and calls for a checkpoint at once."""
_DROP = -1


class CommitBatch(NamedTuple):
    first: int
    """The number of its first token."""
    tokens: list[Any]


class CommitGate(Choosing):
    """A choice is the tokens to take from each input, and then how many to give, or `_DROP`.

    In a stream with no checkpoint, it gives what it has whenever the sink has room.
    """

    def __init__(self, node: Node, environment: Environment) -> None:
        super().__init__(len(node.inputs))
        self._path, self._environment = node.path, environment
        self._held: list[Any] = []
        self._given = self._durable = self._bytes = 0

    def attach(self, actor: Any) -> None:
        self._actor = actor
        actor.poll_after_commit = True

    @property
    def count(self) -> int:
        """How many tokens have come."""
        return self._given + len(self._held)

    @property
    def wants_checkpoint(self) -> bool:
        """Whether it can do nothing more until there is one."""
        return self.is_held and (self._is_full() or _has_run_out(self._actor.inputs))

    def release(self, count: int) -> None:
        """A checkpoint on disk has this many tokens."""
        if count > self._durable:
            self._durable, self.is_held = count, False
            self._actor.wake()

    def choose(self, inputs: Sequence[Channel]) -> Choice | None:
        network, none = self._actor.network, (0,) * len(inputs)
        self.is_held, self.ignores_room = False, True
        if (arrived := min(len(channel.tokens) for channel in inputs)) and not self._is_full():
            return *(arrived,) * len(inputs), 0
        due = len(self._held)
        if self._environment.committed is not None:
            due = min(due, self._durable - self._given)
        if due > 0:
            self.ignores_room = False
            return *none, due
        if self._held and network.failure is not None:  # no checkpoint will come
            return *none, _DROP
        self.is_held = bool(self._held)
        if self.wants_checkpoint:
            network.notify()
        return None

    def lacking(self, inputs: Sequence[Channel]) -> list[Channel]:
        if self._held and (self._is_full() or _has_run_out(inputs)):
            return []
        return [channel for channel in inputs if not channel.tokens]

    def execute(self, claim: Claim) -> None:
        claim.taken, count = 1, self.choice[-1]
        if count == _DROP:  # they still count, as a checkpoint with them may yet be confirmed
            self._given, self._held, self._bytes = self.count, [], 0
        elif count:
            given, self._held = self._held[:count], self._held[count:]
            claim.outputs, claim.fired = ([CommitBatch(self._given, given)],), 1
            self._given += len(given)
            self._bytes = self._bytes * len(self._held) // (len(self._held) + count)
        else:
            ports = claim.tokens
            rows = ports[0] if len(ports) == 1 else list(zip(*ports, strict=True))
            self._held += rows
            self._bytes += weigh(rows[0]) * len(rows)  # weighing each would double the cost

    def export_state(self) -> dict[str, Any]:
        return {self._path: {"given": self._given, "tokens": list(self._held)}}

    def load_state(self, states: dict[str, Any]) -> None:
        state = states[self._path]
        self._given, self._held = int(state["given"]), list(state["tokens"])
        self._bytes = weigh(self._held[:1]) * len(self._held)

    def reset(self, paths: Collection[str], fresh: Callable[[], Behavior]) -> None:
        """Its tokens are results that have been given, and its count is the sink's."""

    def _is_full(self) -> bool:
        return len(self._held) >= MOST_HELD or self._bytes >= MOST_HELD_BYTES


def _has_run_out(inputs: Sequence[Channel]) -> bool:
    return any(channel.closed and not channel.tokens for channel in inputs)


COMMIT_GATE = register(
    Operator(
        "commit_gate",
        ("*values",),
        lambda *types: ANY,
        behavior=CommitGate,
        rates=lambda node: Rates((1,) * len(node.inputs), (None,)),
    )
)


def batches_of(values: Sequence[Any]) -> Value:
    """While the sink is busy, the next batch grows."""
    return buffer(COMMIT_GATE(*values), 1)


def committing(code: Code, environment: Environment, *, is_async: bool) -> Code:
    """The code of a sink's node, which takes each `CommitBatch` to the class's own methods."""

    def bind() -> Methods:
        counts = environment.committed or {}
        sink = _Sink(code.bind(), counts.get(code.name), is_counted=code.name in counts)
        if is_async:
            return attrs.evolve(sink.methods, call=sink.commit, open=sink.open, is_coroutine=True)
        commit, open_ = (functools.partial(_run, each) for each in (sink.commit, sink.open))
        return attrs.evolve(sink.methods, call=commit, open=open_)

    return attrs.evolve(code, bind=bind)


class _Sink:
    """One instance. Its methods may be plain or async, so each is called as if it were async."""

    def __init__(self, methods: Methods, expected: range | None, *, is_counted: bool) -> None:
        self.methods, self._expected, self._is_counted = methods, expected, is_counted
        self._possible: tuple[int, ...] = ()
        """What its count can be now. There are two, after a commit that may have failed."""

    async def open(self) -> None:
        if self.methods.open is not None:
            await _result(self.methods.open())
        found, expected = await self._count(), self._expected
        if expected is not None and found not in expected:
            raise _mismatch(found, expected)
        self._possible = (found,)

    async def commit(self, batch: CommitBatch) -> None:
        found, (first, tokens) = await self._count(), batch
        if not self._is_counted:
            first = found
        elif found not in self._possible:
            raise OutputError(
                f"expected `committed` to return {self._possible[-1]}, got {found}; store the "
                "count that `commit` is given, and keep one for each sink of each stream"
            )
        elif found < first:
            raise _mismatch(found, range(first, first + len(tokens) + 1))
        if rest := tokens[found - first :]:
            self._possible = found, found + len(rest)
            await _result(self.methods.call(rest, found + len(rest)))
            self._possible = self._possible[1:]

    async def _count(self) -> int:
        assert self.methods.committed is not None
        found = await _result(self.methods.committed())
        if isinstance(found, bool) or not isinstance(found, numbers.Integral) or found < 0:
            raise OutputError(
                f"expected `committed` to return the last count that `commit` stored, got "
                f"{found!r:.60}; return an int, which is 0 before the first"
            )
        return int(found)


def _mismatch(found: int, expected: range) -> OutputError:
    least, most = expected[0], expected[-1]
    span = f"{least}" if least == most else f"from {least} to {most}"
    return OutputError(
        f"the sink has committed {found} tokens, and by the stream's checkpoint it should have "
        f"{span}, so rows would be {'lost' if found < least else 'repeated'}; use the checkpoint "
        "that belongs with the sink's data, or start again with no such file and an empty sink"
    )


async def _result(returned: Any) -> Any:
    return await returned if inspect.iscoroutine(returned) else returned


def _run(method: Callable[..., Coroutine[Any, Any, None]], *arguments: Any) -> None:
    for _ in method(*arguments).__await__():
        raise TypeError("it returned something to await; declare the method with `async def`")
