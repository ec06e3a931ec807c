"""A stream under the supervisor, as its owner sees it."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from threading import get_ident
from typing import Any, Self

import attrs
import numpy as np
from trio.lowlevel import enable_ki_protection

from dataflow.actors.ports import Outlet
from dataflow.actors.supervisor import Dispatcher
from dataflow.actors.threads import Threads
from dataflow.compiler.plan import Plan
from dataflow.streams import misuse
from dataflow.streams.base import BaseStream
from dataflow.streams.core import Offer, Options, Outputs
from dataflow.streams.feeding import AsyncFeeds, Deliver, Feeder
from dataflow.streams.shortcut import Shortcut
from dataflow.streams.waiting import LiveCore

_COPY_IN_THREAD_BYTES = 8 << 20


class Stream(BaseStream):
    """One stream, from `Supervisor.open_stream`.

    Use either `step` and `finish`, or `send` and `end` with `async for` in another task.
    """

    _core: LiveCore

    def __init__(self, plan: Plan, dispatcher: Dispatcher, options: Options) -> None:
        self._dispatcher = dispatcher
        self._loop = dispatcher.loop
        self._core = LiveCore(plan, dispatcher, options)
        self._network = self._core.network
        self._turns = deque(self._network.outlets.values())
        """The outputs that iteration reads: all but those that `read` has taken."""
        self._stepped = self._iterated = False
        self._readers = 0
        self._shortcut: Shortcut | None = None

    @enable_ki_protection
    async def step(self, feeds: Mapping[str, Any]) -> Outputs:
        """Send one token to each input named, and return all the output that follows.

        If cancelled, it has accepted all its tokens or none, and the next call gets the output.
        """
        core, network, dispatcher = self._core, self._network, self._dispatcher
        if core.closed or network.collecting or self._iterated or get_ident() != dispatcher.thread:
            self._check_collecting("step")
        if network.is_quiet and self._shortcut is not None:
            if (outputs := await self._shortcut.step(feeds)) is not None:
                self._stepped = True
                return outputs
            core.check_open("step")
        network.set_collecting(True)
        try:
            offer = await self._check(feeds) if _is_bulky(feeds) else core.check(feeds)
            self._stepped = True
            if network.failure is not None or not core.try_accept(offer):
                core.withdraw(offer)
                await core.accept(offer)
            if dispatcher.should_yield(core):
                await self._loop.checkpoint()
            else:
                await self._loop.check_cancelled()
            if network.pending:
                dispatcher.work(network)
            if network.pending or network.working or core.closed:
                await core.until(lambda: network.is_at_rest)
            outputs = core.collect()
            if self._shortcut is not None:
                self._shortcut.open()
            return outputs
        finally:
            network.set_collecting(False)
            dispatcher.kick()

    @enable_ki_protection
    async def finish(self) -> Outputs:
        """End the inputs, wait for the stream's end, and return all undelivered output."""
        self._check_collecting("finish")
        if self._readers:
            raise misuse.finish_beside_a_reader()
        self._network.set_collecting(True)
        try:
            self._core.end()
            await self._loop.checkpoint()
            await self._core.until_over()
            return self._core.collect()
        finally:
            self._network.set_collecting(False)
            self._dispatcher.kick()

    @enable_ki_protection
    async def send(self, feeds: Mapping[str, Any]) -> None:
        """Send one token to each input named, waiting for room. If cancelled, it accepts none."""
        self._core.check_open("send")
        self._core.give_warnings()
        offer = await self._check(feeds)
        await self._loop.checkpoint()
        await self._core.accept(offer)
        self._dispatcher.kick()

    @enable_ki_protection
    async def end(self, *inputs: str) -> None:
        """End the inputs named, or all of them. Ending one twice is fine."""
        self._core.check_open("end")
        self._core.end(inputs)
        self._dispatcher.kick()
        await self._loop.checkpoint()

    @enable_ki_protection
    async def snapshot(self) -> bytes:
        """The stream's state, for `restore=`, once the firings that have begun have ended."""
        network = self._network
        self._core.check_snapshot()
        network.set_holding(network.holding + 1)
        try:
            await self._loop.checkpoint()
            await self._core.until(lambda: network.is_at_rest)
            return self._core.snapshot()
        finally:
            network.set_holding(network.holding - 1)
            self._dispatcher.kick()

    def read(self, output: str) -> AsyncIterator[Any]:
        """The tokens of one output, for a task of its own. Iterating the stream then skips it."""
        outlets = self._network.outlets
        if output not in outlets:
            raise misuse.unknown_output(self._core.plan.graph.name, output, outlets)
        self._turns = deque(outlet for outlet in self._turns if outlet.name != output)
        alone = deque([outlets[output]])
        return OutputReader(functools.partial(self._next, lambda: alone))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[str, Any]:
        """The next output's name and token. Outputs that have tokens take turns."""
        return await self._next(lambda: self._turns)

    @enable_ki_protection
    async def _next(self, turns: Callable[[], deque[Outlet]]) -> tuple[str, Any]:
        self._core.check_open("read")
        if self._stepped:
            raise misuse.step_and_iteration()
        self._core.give_warnings()
        self._iterated = True
        self._readers += 1
        try:
            await self._loop.checkpoint()
            await self._core.until(lambda: self._can_read(turns()))
        finally:
            self._readers -= 1
        outlets = turns()
        for _ in range(len(outlets)):
            outlet = outlets[0]
            outlets.rotate(-1)
            for token in self._network.deliver(outlet, 1):
                self._dispatcher.kick()
                return outlet.name, token
        if self._network.is_over:
            self._core.conclude()
        raise StopAsyncIteration

    def _can_read(self, outlets: deque[Outlet]) -> bool:
        network, channels = self._network, [outlet.channel for outlet in outlets]
        if network.is_over or any(channel.tokens for channel in channels):
            return True
        for channel in channels:
            if channel.lazy and not channel.closed:
                channel.want()
        # These outputs may end before the inputs do, or before others that have their own readers.
        is_early = network.open_inlets or len(channels) < len(network.outlets)
        ended = bool(channels) and all(channel.closed for channel in channels)
        return bool(is_early) and ended and network.failure is None

    def _control(self, action: str, apply: Callable[[Any], None], argument: Any) -> None:
        apply(argument)
        self._dispatcher.kick()

    def _check_collecting(self, action: str) -> None:
        self._core.check_open(action)
        if self._network.collecting:
            raise misuse.already_collecting(action)
        if self._iterated and action == "step":
            raise misuse.step_and_iteration()

    async def _check(self, feeds: Mapping[str, Any]) -> Offer:
        if _is_bulky(feeds):
            return await Threads(1).run(self._loop, functools.partial(self._core.check, feeds))
        return self._core.check(feeds)

    @enable_ki_protection
    async def _run(
        self, feeds: Mapping[str, Any] | None, deliver: Deliver | None = None
    ) -> Outputs:
        core, network, loop = self._core, self._network, self._loop
        feeder = Feeder(core, feeds, deliver)
        feeding = AsyncFeeds(core, self.send)
        network.set_collecting(True)
        async with loop.open_tasks() as spawn:
            for name, tokens in feeder.awaited.items():
                spawn(functools.partial(feeding.send_all, core.inlet(name), tokens))
            while not (network.is_over or feeding.errors):
                feeder.feed()
                feeding.stop(feeder.unneeded)
                self._dispatcher.work()
                await loop.checkpoint()
                await core.until(lambda: feeder.can_feed or network.is_over or bool(feeding.errors))
        if feeding.errors:
            raise feeding.errors.pop(0)
        return feeder.conclude(core.collect)

    def _start(self) -> None:
        self._core.start()
        self._shortcut = Shortcut.find(self._core, self._dispatcher)
        if self._shortcut is not None:
            self._shortcut.open()
        self._dispatcher.kick()

    async def _close(self, grace: float | None) -> None:
        await self._core.shut(grace)


def core_of(stream: Stream) -> LiveCore:
    """The way in for the rest of the package, which keeps the core off the public class."""
    return stream._core


@attrs.frozen
class OutputReader:
    """The tokens of the (name, token) pairs that a function gives."""

    _next_pair: Callable[[], Awaitable[tuple[str, Any]]]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        _, token = await self._next_pair()
        return token


def _is_bulky(feeds: Mapping[str, Any]) -> bool:
    """Whether copying the tokens would hold up the other streams."""
    if isinstance(feeds, dict):
        for token in feeds.values():
            if isinstance(token, np.ndarray) and token.nbytes > _COPY_IN_THREAD_BYTES:
                return True
    return False
