"""A stream that runs on a worker, as its owner sees it."""

from __future__ import annotations

import contextlib
import warnings
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import Any, NoReturn, Self

from dataflow.actors.loop import Loop
from dataflow.actors.policy import CLOSE_SECONDS
from dataflow.actors.statistics import StreamStatistics
from dataflow.cluster.counts import Counts
from dataflow.cluster.messages import Goal
from dataflow.cluster.parameters import Parameters
from dataflow.cluster.shipping import Parcel, pack_all
from dataflow.cluster.tether import Tether
from dataflow.errors import LOG, StreamFailure, UsageError
from dataflow.graph.names import frames_to_user
from dataflow.streams import misuse, parts, snapshot
from dataflow.streams.core import Outputs, StreamCore
from dataflow.streams.live import OutputReader

_CLOSE_SECONDS = 2 * CLOSE_SECONDS


class Stream:
    """One stream, from a cluster's `open_stream`. Its methods are those of `df.Stream`.

    The driver accepts a token, and then sees to it that it reaches a worker.
    """

    def __init__(
        self,
        model: StreamCore,
        loop: Loop,
        tether: Tether,
        parameters: Parameters,
        restore: bytes | None,
    ) -> None:
        """`model` is a stream of the program that never starts. Tokens are checked against it."""
        self._model, self._loop, self._tether, self._parameters = model, loop, tether, parameters
        self._accepted = dict.fromkeys(model.plan.inputs, 0)
        self._ended: set[str] = set()
        if restore is not None:
            stored = snapshot.parse(restore)
            self._accepted = {name: stored.accepted.get(name, 0) for name in self._accepted}
            self._ended = self._accepted.keys() & stored.ended
        self._readers = 0
        self._turns = deque(tether.buffers)
        self._stepped = self._iterated = self._collecting = False
        self._closed = self._concluded = False

    @property
    def worker(self) -> int | None:
        """The number of the worker that has it, or None between two."""
        return self._tether.worker

    @property
    def accepted(self) -> dict[str, int]:
        """How many tokens each input has taken, so that a cancelled caller knows what to resend."""
        return dict(getattr(self._tether.failure, "accepted", None) or self._accepted)

    @property
    def leftovers(self) -> dict[str, int]:
        """How many tokens that derive from input were discarded, by channel."""
        return self._counts().leftovers

    async def step(self, feeds: Mapping[str, Any]) -> Outputs:
        """Send one token to each input named, and return all the output that follows.

        If cancelled, it has accepted all its tokens or none, and the next call gets the output.
        """
        self._check_collecting("step")
        if self._iterated:
            raise misuse.step_and_iteration()
        parcels, tether = self._check(feeds), self._tether
        self._stepped = self._collecting = True
        try:
            await self._loop.check_cancelled()
            if tether.failure is not None or not self._fits(parcels):
                goal = tether.pursue(Goal.OVER)  # so that unread output cannot hold up the input
                try:
                    await self._wait_for_room(parcels)
                finally:
                    tether.give_up(goal)
            self._accept(parcels)
            await self._reach(Goal.REST)
            return self._collect()
        finally:
            self._collecting = False

    async def finish(self) -> Outputs:
        """End the inputs, wait for the stream's end, and return all undelivered output."""
        self._check_collecting("finish")
        if self._readers:
            raise misuse.finish_beside_a_reader()
        self._collecting = True
        try:
            self._end(self._accepted)
            await self._reach(Goal.OVER)
            return self._collect()
        finally:
            self._collecting = False

    async def send(self, feeds: Mapping[str, Any]) -> None:
        """Send one token to each input named, waiting for room. If cancelled, it accepts none."""
        self._check_open("send")
        self._give_warnings()
        parcels = self._check(feeds)
        await self._loop.checkpoint()
        await self._wait_for_room(parcels)
        self._accept(parcels)

    async def end(self, *inputs: str) -> None:
        """End the inputs named, or all of them. Ending one twice is fine."""
        self._check_open("end")
        self._end([self._model.inlet(name).name for name in inputs] or self._accepted)
        await self._loop.checkpoint()

    async def snapshot(self) -> bytes:
        """The stream's state, for `restore=`, once the firings that have begun have ended."""
        self._check_open("take a snapshot")
        answer = await self._reach(Goal.SNAPSHOT)
        if self._tether.failure is not None:
            self._raise_failure()
        if not isinstance(answer, bytes):
            raise answer or UsageError("cannot take a snapshot: the stream has left its worker")
        return answer

    def set(self, /, **parameters: Any) -> None:
        """Change parameters for the firings that follow. Work that can be done now comes first."""
        self._check_open("set a parameter")
        self._parameters.set(parameters)

    def reset(self, node: str | None = None) -> None:
        """Return the state of one node or meta-operator, or of all, to the start."""
        self._check_open("reset")
        parts.named_paths(self._model.plan, node)
        self._tether.command("reset", node)

    def interrupt(self, node: str) -> None:
        """Cancel the work in flight from this node down, with its queued and unread tokens."""
        self._check_open("interrupt")
        paths = parts.interrupted_paths(self._model.plan, node)
        outlets = self._model.network.outlets.items()
        below = [name for name, outlet in outlets if outlet.channel.producer.name in paths]
        self._tether.command("interrupt", node, muting=below)

    def statistics(self) -> StreamStatistics:
        """Firings, time, queue depth, drops and errors for each node, as last reported."""
        nodes, unread, _ = self._counts()
        buffers = self._tether.buffers
        return StreamStatistics(nodes, {name: unread[name] + len(buffers[name]) for name in unread})

    def read(self, output: str) -> AsyncIterator[Any]:
        """The tokens of one output, for a task of its own. Iterating the stream then skips it."""
        if output not in self._tether.buffers:
            raise misuse.unknown_output(self._model.plan.graph.name, output, self._tether.buffers)
        self._turns = deque(name for name in self._turns if name != output)
        return OutputReader(lambda: self._next(lambda: deque([output])))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[str, Any]:
        """The next output's name and token. Outputs that have tokens take turns."""
        return await self._next(lambda: self._turns)

    async def _next(self, turns: Callable[[], deque[str]]) -> tuple[str, Any]:
        self._check_open("read")
        if self._stepped:
            raise misuse.step_and_iteration()
        self._give_warnings()
        self._iterated = True
        self._readers += 1
        try:
            await self._loop.checkpoint()
            await self._until(lambda: self._can_read(turns()))
        finally:
            self._readers -= 1
        names = turns()
        for _ in range(len(names)):
            name = names[0]
            names.rotate(-1)
            if self._tether.buffers[name]:
                return name, self._tether.buffers[name].popleft()
        if self._tether.status.is_over:
            self._conclude()
        raise StopAsyncIteration

    def _can_read(self, names: deque[str]) -> bool:
        """Ask for tokens meanwhile: ahead of need, unless they are made on demand."""
        tether, outlets = self._tether, self._model.network.outlets
        has_token = any(tether.buffers[name] for name in names)
        for name in names:
            channel, held = outlets[name].channel, len(tether.buffers[name])
            promised = held + tether.allowed.get(name, 0) - tether.received[name]
            if channel.lazy and not has_token:
                tether.allow(name, 1)
            elif not channel.lazy and promised <= channel.capacity // 2:
                tether.allow(name, channel.capacity - held)
        if has_token or not all(name in tether.status.exhausted for name in names):
            return has_token
        is_early = len(self._ended) < len(self._accepted) or len(names) < len(outlets)
        return tether.status.is_over or (bool(names) and is_early and tether.failure is None)

    def _check(self, feeds: Mapping[str, Any]) -> dict[str, Parcel]:
        return pack_all("input", {inlet.name: token for inlet, token in self._model.check(feeds)})

    def _fits(self, names: Iterable[str]) -> bool:
        return all(self._tether.room(name) > 0 or name in self._ended for name in names)

    async def _wait_for_room(self, parcels: dict[str, Parcel]) -> None:
        tether = self._tether
        if not self._fits(parcels):
            tether.waiting.update(parcels.keys())
            tether.wake(tether)
            try:
                await self._until(lambda: tether.status.is_over or self._fits(parcels))
            finally:
                tether.waiting.subtract(parcels.keys())
                tether.wake(tether)
        if tether.failure is not None:
            await self._until(lambda: tether.status.is_over)
            self._raise_failure()

    def _accept(self, parcels: dict[str, Parcel]) -> None:
        self._check_open("send")
        for name in self._ended.intersection(parcels):
            raise misuse.input_ended(name)
        for name in parcels:
            self._accepted[name] += 1
        self._tether.command("input", parcels)

    def _end(self, inputs: Iterable[str]) -> None:
        if names := [name for name in inputs if name not in self._ended]:
            self._ended.update(names)
            self._tether.command("end", names)
            self._tether.changed.notify()

    async def _reach(self, goal: Goal) -> Any:
        tether = self._tether
        number = tether.pursue(goal)
        try:
            if tether.is_done:
                await self._loop.checkpoint()
            await self._until(lambda: number in tether.answers or tether.is_done)
            return tether.answers.get(number)
        finally:
            tether.give_up(number)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not (self._closed or condition()):
            await self._tether.changed.wait()
        self._check_open("go on")

    def _collect(self) -> Outputs:
        self._conclude()
        return self._take_all()

    def _take_all(self) -> Outputs:
        outputs = {}
        for name, buffer in self._tether.buffers.items():
            outputs[name] = list(buffer)
            buffer.clear()
        return outputs

    def _conclude(self) -> None:
        """Raise the stream's failure, or warn once of the leftovers of one that is over."""
        self._give_warnings()
        if self._tether.failure is not None:
            self._raise_failure()
        if self._tether.status.is_over and not self._concluded:
            self._concluded = True
            if leftovers := self.leftovers:
                warnings.warn(self._model.leftover_warning(leftovers), stacklevel=frames_to_user())

    def _raise_failure(self) -> NoReturn:
        failure = self._tether.failure
        assert failure is not None
        if isinstance(failure, StreamFailure) and not self._concluded:
            failure.outputs, failure.accepted = self._take_all(), self.accepted
        self._concluded = True
        self._save_failure()
        raise failure

    def _save_failure(self) -> None:
        if self._tether.archive is not None and self._has_failed():
            self._tether.archive.save_failure()

    def _has_failed(self) -> bool:
        """One that a worker refused to open has not."""
        return self._tether.failure is not None and self._tether.counts is not None

    def _give_warnings(self) -> None:
        while self._tether.warnings:
            warnings.warn(self._tether.warnings.pop(0), stacklevel=frames_to_user())

    def _counts(self) -> Counts:
        return Counts.unpack(self._tether.counts or Counts.pack(self._model.network))

    def _check_open(self, action: str) -> None:
        if self._closed:
            raise misuse.closed(action)

    def _check_collecting(self, action: str) -> None:
        self._check_open(action)
        if self._collecting:
            raise misuse.already_collecting(action)

    async def _start(self) -> None:
        tether = self._tether
        await self._until(lambda: tether.counts is not None or tether.is_done)
        if tether.counts is None:
            self._raise_failure()

    async def _close(self, grace: float | None) -> None:
        """`grace` is None if the owner's block has raised."""
        tether = self._tether
        try:
            if grace is not None and not self._closed and len(self._ended) == len(self._accepted):
                await self._let_sinks_end(grace)
                if tether.status.is_over and tether.failure is None:
                    self._conclude()
        finally:
            self._halt()
            await self._release()
        if grace is not None:
            self._give_warnings()
            if tether.failure is not None and not self._concluded:
                self._raise_failure()

    async def _release(self) -> None:
        """Wait for the worker to close the nodes, and then close the files."""
        tether = self._tether
        try:
            with self._loop.scope(shield=True) as scope:
                scope.set_timeout(_CLOSE_SECONDS)
                while not (tether.is_done or tether.needs_opening):
                    await tether.changed.wait()
        finally:
            if tether.archive is not None:
                self._save_failure()
                tether.archive.close()

    async def _let_sinks_end(self, grace: float) -> None:
        """What was sent before `end` must reach the sinks, though nobody reads an output."""
        if not self._tether.status.is_over:
            with self._loop.scope() as scope, contextlib.suppress(UsageError):
                scope.set_timeout(grace)
                await self._reach(Goal.SINKS_ENDED)
                return
            LOG.warning("a stream was closed before its sinks had ended, after %g s", grace)

    def _halt(self) -> None:
        if not self._closed:
            self._closed = True
            self._tether.close()
