"""A stream under the supervisor: the waiting around a `StreamCore`'s decisions."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import AsyncIterable, Callable, Mapping
from typing import Any, Self

import numpy as np

from dataflow.actors.loop import Signal
from dataflow.actors.supervisor import Dispatcher
from dataflow.compiler.plan import Plan
from dataflow.errors import UsageError
from dataflow.streams.core import Offer, Outputs, StreamCore
from dataflow.streams.feeding import Feeder

_COPY_IN_THREAD_BYTES = 8 << 20


class Stream:
    """One stream, from `Supervisor.open_stream`.

    Use either `step` and `finish`, or `send` and `end` with `async for` in another task.
    """

    def __init__(
        self, plan: Plan, dispatcher: Dispatcher, parameters: Mapping[str, Any] | None
    ) -> None:
        self._dispatcher = dispatcher
        self._loop = dispatcher.loop
        self._changed = Signal(self._loop)
        self._core = StreamCore(
            plan, plan.wiring, parameters, dispatcher.enqueue, self._changed.notify
        )
        self._network = self._core.network
        self._turns = deque(self._network.outlets.values())
        self._stepped = self._iterated = False
        dispatcher.kick()

    @property
    def accepted(self) -> dict[str, int]:
        """How many tokens each input has taken, so that a cancelled caller knows what to resend."""
        return self._core.accepted

    @property
    def leftovers(self) -> dict[str, int]:
        """How many tokens that derive from input were discarded, by channel."""
        return self._network.leftovers()

    async def step(self, feeds: Mapping[str, Any]) -> Outputs:
        """Send one token to each input named, and return all the output that follows.

        If cancelled, it has accepted all its tokens or none, and the next call gets the output.
        """
        core, network = self._core, self._network
        self._begin_collecting("step")
        try:
            offer = await self._check(feeds) if _is_bulky(feeds) else core.check(feeds)
            self._stepped = True
            if network.failure is not None or not core.try_accept(offer):
                await self._accept(offer)
            # Streams that step in the same turn of the loop get their tokens in, and share a batch.
            await self._loop.checkpoint()
            if network.pending:
                self._dispatcher.work(until_rest_of=network)
            if network.pending or core.closed:
                await self._until(lambda: not network.pending)
            return core.collect()
        finally:
            self._end_collecting()

    async def finish(self) -> Outputs:
        """End the inputs, wait for the stream's end, and return all undelivered output."""
        self._begin_collecting("finish")
        try:
            self._core.end()
            await self._loop.checkpoint()
            await self._until(self._is_over)
            return self._core.collect()
        finally:
            self._end_collecting()

    async def send(self, feeds: Mapping[str, Any]) -> None:
        """Send one token to each input named, waiting for room. If cancelled, it accepts none."""
        self._core.check_open("send")
        offer = await self._check(feeds)
        await self._loop.checkpoint()
        await self._accept(offer)
        self._dispatcher.kick()

    async def end(self, *inputs: str) -> None:
        """End the inputs named, or all of them. Ending one twice is fine."""
        self._core.check_open("end")
        self._core.end(inputs)
        self._dispatcher.kick()
        await self._loop.checkpoint()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[str, Any]:
        """The next output's name and token. Outputs that have tokens take turns."""
        self._core.check_open("read")
        if self._stepped or self._network.collecting:
            raise _mixed_use()
        self._iterated = True
        await self._loop.checkpoint()
        await self._until(self._can_read)
        for _ in range(len(self._turns)):
            outlet = self._turns[0]
            self._turns.rotate(-1)
            for token in self._network.deliver(outlet, 1):
                self._dispatcher.kick()
                return outlet.name, token
        self._core.conclude()
        raise StopAsyncIteration

    def _can_read(self) -> bool:
        channels = [outlet.channel for outlet in self._turns]
        if self._is_over() or any(channel.tokens for channel in channels):
            return True
        # The outputs may end before the inputs do.
        return bool(channels and self._network.open_inlets) and all(c.closed for c in channels)

    def _is_over(self) -> bool:
        return self._network.is_over

    def _begin_collecting(self, action: str) -> None:
        self._core.check_open(action)
        if self._network.collecting:
            raise UsageError(
                f"cannot {action}: another task is in `step` or `finish` on this stream; "
                "open a stream for each task, or use `send` and `async for`"
            )
        if self._iterated and action == "step":
            raise _mixed_use()
        self._network.set_collecting(True)

    def _end_collecting(self) -> None:
        self._network.set_collecting(False)
        self._dispatcher.kick()

    async def _check(self, feeds: Mapping[str, Any]) -> Offer:
        if _is_bulky(feeds):
            return await self._loop.in_thread(functools.partial(self._core.check, feeds))
        return self._core.check(feeds)

    async def _accept(self, offer: Offer) -> None:
        core = self._core
        core.check_open("send")
        while self._network.failure is None:
            if core.try_accept(offer):
                return
            try:
                await self._until(lambda: core.should_retry(offer))
            finally:
                core.withdraw(offer)
        await self._until(self._is_over)
        core.raise_failure()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not (self._core.closed or condition()):
            self._dispatcher.kick()
            await self._changed.wait()
        self._core.check_open("go on")

    async def _run(self, feeds: Mapping[str, Any] | None) -> Outputs:
        feeder = Feeder(self._core, feeds)
        self._network.set_collecting(True)
        async with self._loop.open_tasks() as spawn:
            for name, tokens in feeder.awaited.items():
                spawn(functools.partial(self._send_all, name, tokens))
            while not self._is_over():
                feeder.feed()
                self._dispatcher.work()
                await self._loop.checkpoint()
                await self._until(lambda: feeder.can_feed or self._is_over())
        return self._core.collect()

    async def _send_all(self, name: str, tokens: AsyncIterable[Any]) -> None:
        async for token in tokens:
            offer = await self._check({name: token})
            await self._loop.checkpoint()
            if self._network.failure is not None:
                return
            await self._accept(offer)
            self._dispatcher.kick()
        await self.end(name)

    def _close(self, *, cleanly: bool) -> None:
        unreported = cleanly and self._core.has_unreported_failure
        if cleanly and not unreported and self._network.failure is None:
            self._core.conclude()
        self._core.close()
        if unreported:
            self._core.raise_failure()


def _is_bulky(feeds: Mapping[str, Any]) -> bool:
    """Whether copying the tokens would hold up the other streams."""
    if isinstance(feeds, dict):
        for token in feeds.values():
            if isinstance(token, np.ndarray) and token.nbytes > _COPY_IN_THREAD_BYTES:
                return True
    return False


def _mixed_use() -> UsageError:
    return UsageError(
        "`step` and iteration both take this stream's output, so they cannot be mixed; "
        "use `step` and `finish`, or else `send` and `end` with `async for`"
    )
