"""A stream under a supervisor, as its owner sees it, wherever its actors run.

Each awaited call first tries its endpoint's call that does not wait, and waits only if it must.
A sender with no room, or a reader whose tokens are on their way, first lets the loop turn once.
In a busy stream that is enough, and it costs a third of what it does to wait and be woken.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from threading import get_ident
from typing import Any, Self

import attrs
import numpy as np
from trio.lowlevel import enable_ki_protection

from dataflow.actors.threads import Threads
from dataflow.streams import usage_errors
from dataflow.streams.controls import Controls
from dataflow.streams.endpoint import Offer, Outputs
from dataflow.streams.waiting import LiveEndpoint

_COPY_IN_THREAD_BYTES = 8 << 20


class Stream(Controls):
    """One stream, from `Supervisor.open_stream`.

    Use either `step` and `finish`, or `send` and `end` with `async for` in another task.
    """

    _endpoint: LiveEndpoint

    def __init__(self, endpoint: LiveEndpoint) -> None:
        self._endpoint, self._loop = endpoint, endpoint.loop
        self._may_be_bulky = endpoint.plan.largest_input > _COPY_IN_THREAD_BYTES
        self._turns: deque[str] | None = None
        """The outputs that iteration reads: all but those that `read` has taken."""
        self._stepped = self._iterated = self._collecting = False
        self._readers = 0

    @enable_ki_protection
    async def step(self, feeds: Mapping[str, Any]) -> Outputs:
        """Send one token to each input named, and return all the output that follows.

        If cancelled, it has accepted all its tokens or none, and the next call gets the output.
        """
        endpoint, loop = self._endpoint, self._loop
        if endpoint.closed or self._collecting or self._iterated or get_ident() != endpoint.thread:
            self._check_collecting("step")
        self._collecting, is_slow = True, endpoint.needs_collecting
        try:
            if is_slow:
                endpoint.set_collecting(True)
            is_bulky = self._may_be_bulky and _is_bulky(feeds)
            offer = await self._check_in_thread(feeds) if is_bulky else endpoint.check(feeds)
            self._stepped = True
            if not endpoint.send_nowait(offer):
                if not is_slow:
                    endpoint.set_collecting(is_slow := True)
                await endpoint.send_after_refusal(offer)
            await (loop.checkpoint() if endpoint.should_yield() else loop.check_cancelled())
            if not endpoint.run_nowait():
                if not is_slow:
                    endpoint.set_collecting(is_slow := True)
                await endpoint.until(endpoint.is_at_rest)
            return endpoint.collect()
        except BaseException:
            endpoint.kick()
            raise
        finally:
            self._collecting = False
            if is_slow:
                endpoint.set_collecting(False)

    @enable_ki_protection
    async def finish(self) -> Outputs:
        """End the inputs, wait for the stream's end, and return all undelivered output."""
        endpoint = self._endpoint
        self._check_collecting("finish")
        if self._readers:
            raise usage_errors.finish_beside_a_reader()
        self._collecting = True
        endpoint.set_collecting(True)
        try:
            endpoint.end()
            await self._loop.checkpoint()
            endpoint.keep_up()
            await endpoint.until(endpoint.has_collected_all)
            return endpoint.collect()
        finally:
            self._collecting = False
            endpoint.set_collecting(False)

    @enable_ki_protection
    async def send(self, feeds: Mapping[str, Any]) -> None:
        """Send one token to each input named, waiting for room. If cancelled, it accepts none."""
        endpoint = self._endpoint
        if endpoint.closed or endpoint.warnings or get_ident() != endpoint.thread:
            endpoint.check_open("send")
            endpoint.give_warnings()
        is_bulky = self._may_be_bulky and _is_bulky(feeds)
        offer = await self._check_in_thread(feeds) if is_bulky else endpoint.check(feeds)
        if endpoint.should_yield() or endpoint.may_get_room(offer):
            await self._loop.checkpoint()
            endpoint.keep_up()
            if endpoint.closed:
                raise usage_errors.closed("send")
        else:
            await self._loop.check_cancelled()
        if not endpoint.send_nowait(offer):
            await endpoint.send_after_refusal(offer)
        endpoint.kick()

    @enable_ki_protection
    async def end(self, *inputs: str) -> None:
        """End the inputs named, or all of them. Ending one twice is fine."""
        self._endpoint.check_open("end")
        self._endpoint.end(inputs)
        self._endpoint.kick()
        await self._loop.checkpoint()

    @enable_ki_protection
    async def snapshot(self) -> bytes:
        """The stream's state, for `restore=`, once the firings that have begun have ended."""
        endpoint = self._endpoint
        ticket = endpoint.request_snapshot()
        try:
            await self._loop.checkpoint()
            await endpoint.until(lambda: endpoint.has_snapshot(ticket))
            return endpoint.take_snapshot(ticket)
        finally:
            endpoint.end_snapshot(ticket)

    @enable_ki_protection
    async def checkpoint(self) -> None:
        """Write a checkpoint now. Once this returns, all that was accepted is on disk."""
        self._endpoint.check_open("write a checkpoint")
        if self._endpoint.checkpoints is None:
            raise usage_errors.no_checkpoint()
        await self._endpoint.checkpoints.save_now()

    def read(self, output: str) -> AsyncIterator[Any]:
        """The tokens of one output, for a task of its own. Iterating the stream then skips it."""
        graph = self._endpoint.plan.graph
        if output not in graph.outputs:
            raise usage_errors.unknown_output(graph.name, output, graph.outputs)
        if output in (turns := self._shared_turns()):
            turns.remove(output)
        return _OutputReader(functools.partial(self._next, deque([output])))

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[tuple[str, Any]]:
        """The next output's name and token. Outputs that have tokens take turns."""
        return self._next(self._turns or self._shared_turns())

    def _shared_turns(self) -> deque[str]:
        if self._turns is None:
            self._turns = deque(self._endpoint.plan.graph.outputs)
        return self._turns

    @enable_ki_protection
    async def _next(self, names: deque[str]) -> tuple[str, Any]:
        endpoint = self._endpoint
        if endpoint.closed or self._stepped or endpoint.warnings or get_ident() != endpoint.thread:
            endpoint.check_open("read")
            if self._stepped:
                raise usage_errors.step_and_iteration()
            endpoint.give_warnings()
        self._iterated = True
        self._readers += 1
        try:
            has_token = endpoint.can_receive(names)
            if has_token and not endpoint.should_yield():
                await self._loop.check_cancelled()
            else:
                if has_token or endpoint.is_working() or endpoint.has_ended(names):
                    await self._loop.checkpoint()
                if endpoint.closed or not endpoint.can_receive(names):
                    await endpoint.until(functools.partial(self._can_read, names))
        finally:
            self._readers -= 1
        for place, name in enumerate(names):
            for token in endpoint.receive_nowait(name):
                names.rotate(-1 - place)
                return name, token
        if endpoint.is_over:
            endpoint.conclude()
        raise StopAsyncIteration

    def _can_read(self, names: deque[str]) -> bool:
        endpoint = self._endpoint
        if endpoint.can_receive(names):
            return True
        if not endpoint.has_ended(names):
            return False
        # These outputs may end before the inputs do, or before others that have their own readers.
        is_early = endpoint.has_open_inputs() or len(names) < len(endpoint.plan.graph.outputs)
        return endpoint.is_over or (bool(names) and is_early and endpoint.failure is None)

    def _control(self, action: str, apply: Callable[[Any], None], argument: Any) -> None:
        apply(argument)
        self._endpoint.kick()

    def _check_collecting(self, action: str) -> None:
        self._endpoint.check_open(action)
        if self._collecting:
            raise usage_errors.already_collecting(action)
        if self._iterated and action == "step":
            raise usage_errors.step_and_iteration()

    async def _check_in_thread(self, feeds: Mapping[str, Any]) -> Offer:
        offer = await Threads(1).run(self._loop, functools.partial(self._endpoint.check, feeds))
        self._endpoint.check_open("send")
        return offer


def endpoint_of(stream: Stream) -> LiveEndpoint:
    """The way in for the rest of the package, which keeps the endpoint off the public class."""
    return stream._endpoint


@attrs.frozen
class _OutputReader:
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
