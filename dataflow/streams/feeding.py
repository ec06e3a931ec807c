"""Feed a whole stream from iterables, no further ahead than its channels have room for."""

from __future__ import annotations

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
from dataflow.graph.tokens import conform
from dataflow.graph.types import TokenType
from dataflow.streams.core import Outputs, StreamCore
from dataflow.streams.waiting import LiveCore

Deliver: TypeAlias = Callable[[Outputs], None]
_MOST_AT_ONCE = 256
_LINGER_SECONDS = 1.0
"""How long the longer of two joined async feeds has to show that it was longer, or to end."""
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
            core.inlet(name): iter(tokens)
            for name, tokens in feeds.items()
            if name not in self.awaited
        }
        for inlet in core.network.inlets.values():
            inlet.has_feeder = True
        self.unneeded: dict[Inlet, bool] = {}
        """The inputs that nothing needs, and whether to look for one more token, to warn of it."""
        self._unfinished = -1

    @property
    def can_feed(self) -> bool:
        if self._unfinished != self._core.network.unfinished:
            return True
        return any(inlet.room > 0 and not inlet.closed for inlet in self._open)

    def feed(self) -> None:
        network = self._core.network
        if network.failure is None:
            self._deliver({name: network.deliver(o) for name, o in network.outlets.items()})
        for inlet, tokens in self._open.items():
            if not inlet.closed:
                self._fill(inlet, tokens)
        if self.unneeded or self._unfinished != network.unfinished:
            self._unfinished, self.unneeded = network.unfinished, find_unneeded(network)
            for inlet, may_leave_over in self.unneeded.items():
                if not may_leave_over:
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

    def __init__(self, core: LiveCore, send: Callable[[dict[str, Any]], Awaitable[None]]) -> None:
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

    def stop(self, unneeded: Mapping[Inlet, bool]) -> None:
        for inlet, may_leave_over in unneeded.items():
            if inlet in self._scopes and inlet not in self._stopped:
                self._stopped.add(inlet)
                self._scopes[inlet].set_timeout(_LINGER_SECONDS if may_leave_over else 0)


@disable_ki_protection
async def _draw(source: AsyncIterator[Any]) -> Any:
    return await anext(source, _END)


@disable_ki_protection
def _draw_some(where: str, first: int, expected: TokenType, tokens: Iterable[Any]) -> list[Any]:
    """Each token is copied before the next is drawn: the iterable may reuse its buffer."""
    numbered = enumerate(tokens, first)
    return [conform(f"{where}, at token {number},", expected, token) for number, token in numbered]


def _check_feeds(core: StreamCore, feeds: Mapping[str, Any]) -> None:
    core.check_mapping(feeds, "tokens")
    for name, tokens in feeds.items():
        core.inlet(name)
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
