"""Feed a whole stream from iterables, no further ahead than its channels have room for."""

from __future__ import annotations

import functools
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
)
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
from trio.lowlevel import disable_ki_protection, enable_ki_protection

from dataflow.actors.draining import find_unneeded
from dataflow.actors.loop import Scope, is_cancellation
from dataflow.actors.ports import Inlet
from dataflow.errors import InputError, StreamFailure, UsageError
from dataflow.graph.tokens import conform_each
from dataflow.graph.types import TokenType
from dataflow.streams.core import StreamCore
from dataflow.streams.endpoint import Outputs
from dataflow.streams.live import Stream
from dataflow.streams.local import LocalEndpoint, local_endpoint_of

Deliver: TypeAlias = Callable[[Outputs], None]
_MOST_AT_ONCE = 256
_MOST_LEFTOVERS = 1000
"""The longer of two joined feeds is read on, so that a warning can count what it has left."""
_LINGER_SECONDS = 1.0
"""How long an async one is read on."""
_END = object()


class Feeder:
    """Reads the plain iterables. The async ones, in `awaited`, need a task each."""

    def __init__(
        self, core: StreamCore, feeds: Mapping[str, Any] | None, deliver: Deliver | None
    ) -> None:
        """`deliver` takes the output as it comes, so that a long run needs bounded memory."""
        self._kept: Outputs = {name: [] for name in core.network.outlets}
        self._deliver = deliver or self._keep
        feeds = {} if feeds is None else feeds
        _check_feeds(core, feeds)
        self._core = core
        self.awaited = {n: f for n, f in feeds.items() if not isinstance(f, Iterable)}
        self._open: dict[Inlet, Iterator[Any]] = {
            core.network.inlets[name]: iter(tokens)
            for name, tokens in feeds.items()
            if name not in self.awaited
        }
        for inlet in core.network.inlets.values():
            inlet.has_feeder = True
        self.unneeded: dict[Inlet, int | None] = {}
        """The inputs that nothing needs, and their leftovers if an extra token would be one."""
        self._listed = {name for name, tokens in feeds.items() if isinstance(tokens, list | tuple)}
        self._unfinished = -1

    @property
    def can_feed(self) -> bool:
        if self._core.network.open_inlets and self._unfinished != self._core.network.unfinished:
            return True
        working = self._core.network.working
        for inlet in self._open:
            for channel in () if inlet.closed else inlet.channels:
                # One that is half full and being worked on is better filled in bulk, later.
                if 2 * len(channel.tokens) <= channel.limit or channel.consumer not in working:
                    if inlet.room > 0:
                        return True
                    break
        return False

    def feed(self) -> None:
        network = self._core.network
        if network.failure is None and self._core.barrier is None:  # else checkpoints hold it all
            self._deliver({name: network.deliver(o) for name, o in network.outlets.items()})
        for inlet, tokens in self._open.items():
            if not inlet.closed:
                self._fill(inlet, tokens)
        if network.open_inlets and (self.unneeded or self._unfinished != network.unfinished):
            self._unfinished, self.unneeded = network.unfinished, find_unneeded(network)
            for inlet, left in self.unneeded.items():
                if left is None or (left >= _MOST_LEFTOVERS and inlet.name not in self._listed):
                    network.close_inlet(inlet)
        for inlet in self._open:
            network.set_waiting(inlet, not inlet.closed and inlet.room <= 0)
        network.review()

    def conclude(self, finish: Callable[[], Outputs]) -> Outputs:
        """What `finish` gives, or its failure holds, after the output that was kept so far."""
        try:
            self._keep(finish())
        except StreamFailure as failure:
            self._keep(failure.outputs)
            failure.outputs = self._kept
            raise
        return self._kept

    def _keep(self, outputs: Outputs) -> None:
        for name, tokens in outputs.items():
            self._kept[name] += tokens

    def _fill(self, inlet: Inlet, tokens: Iterator[Any]) -> None:
        network, expected = self._core.network, self._core.plan.inputs[inlet.name]
        room = max(0, min(inlet.room, _MOST_AT_ONCE))
        batch = _draw_some(f"input {inlet.name!r}", inlet.accepted, expected, islice(tokens, room))
        if batch:
            network.accept(inlet, batch)
        if len(batch) < room:
            network.close_inlet(inlet)


class AsyncFeeds:
    """Reads the async iterables, each in a task of its own."""

    def __init__(
        self, core: LocalEndpoint, send: Callable[[dict[str, Any]], Awaitable[None]]
    ) -> None:
        self._core, self._send = core, send
        self._scopes: dict[Inlet, Scope] = {}
        self._stopped: set[Inlet] = set()
        self.errors: list[BaseException] = []
        """What the feeds have raised, of whatever class. The run raises it in its own task."""

    @enable_ki_protection
    async def send_all(self, inlet: Inlet, tokens: AsyncIterable[Any]) -> None:
        core, loop = self._core, self._core.dispatcher.loop
        try:
            with loop.scope() as self._scopes[inlet]:
                source = aiter(tokens)
                while not inlet.closed and (token := await _draw(source)) is not _END:
                    await self._send_if_open(inlet, token)
        except BaseException as raised:
            if is_cancellation(raised, loop):
                raise
            self.errors.append(raised)
        else:
            core.network.close_inlet(inlet)
        finally:
            self._scopes.pop(inlet)
            core.dispatcher.kick()
            core.changed.notify()

    async def _send_if_open(self, inlet: Inlet, token: Any) -> None:
        try:
            await self._send({inlet.name: token})
        except (StreamFailure, UsageError):
            if not inlet.closed:  # if it is, the run knows why
                raise

    def stop(self, unneeded: Mapping[Inlet, int | None]) -> None:
        for inlet, left in unneeded.items():
            if inlet in self._scopes and inlet not in self._stopped:
                self._stopped.add(inlet)
                self._scopes[inlet].set_timeout(0 if left is None else _LINGER_SECONDS)


@disable_ki_protection
async def _draw(source: AsyncIterator[Any]) -> Any:
    return await anext(source, _END)


@disable_ki_protection
def _draw_some(where: str, first: int, expected: TokenType, tokens: Iterable[Any]) -> list[Any]:
    """Each token is copied before the next is drawn: the iterable may reuse its buffer."""
    return conform_each(lambda number: f"{where}, at token {first + number},", expected, tokens)


@enable_ki_protection
async def run_whole(
    stream: Stream, feeds: Mapping[str, Any] | None, deliver: Deliver | None = None
) -> Outputs:
    core = local_endpoint_of(stream)
    network, loop = core.network, core.loop
    feeder, feeding = Feeder(core, feeds, deliver), AsyncFeeds(core, stream.send)
    network.set_collecting(True)
    async with loop.open_tasks() as spawn:
        for name, tokens in feeder.awaited.items():
            spawn(functools.partial(feeding.send_all, network.inlets[name], tokens))
        while not (network.is_over or feeding.errors):
            feeder.feed()
            feeding.stop(feeder.unneeded)
            core.dispatcher.work()
            if network.working or not feeder.can_feed or core.should_yield():
                await loop.checkpoint()
                await core.until(lambda: feeder.can_feed or network.is_over or bool(feeding.errors))
    if feeding.errors:
        raise feeding.errors.pop(0)
    return feeder.conclude(core.collect)


def _check_feeds(core: StreamCore, feeds: Mapping[str, Any]) -> None:
    core.check_mapping(feeds, "tokens")
    if core.barrier is not None and core.plan.inputs:
        raise UsageError(
            "a whole run with checkpoint= cannot tell where its feeds should go on from; read them "
            "with a source class, or open a stream and send what follows its `accepted` counts"
        )
    for name, tokens in feeds.items():
        core.check_input(name)
        bare = isinstance(tokens, np.ndarray | bytes | bytearray | memoryview | str | Mapping)
        if bare or not isinstance(tokens, Iterable | AsyncIterable):
            raise InputError(
                f"input {name!r} takes an iterable of tokens here, got a bare "
                f"{type(tokens).__name__}; write [x] for one token, or list(x) for one per item"
            )
    if missing := [name for name in core.plan.inputs if name not in feeds]:
        raise InputError(
            f"expected tokens for every input, got none for {', '.join(map(repr, missing))}; "
            "give each an iterable, which may be empty"
        )
