"""Feed a whole stream from iterables, no further ahead than its channels have room for."""

from __future__ import annotations

from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from dataflow.actors.ports import Inlet
from dataflow.errors import InputError, StreamFailure
from dataflow.graph.tokens import conform
from dataflow.streams.core import Outputs, StreamCore

Deliver: TypeAlias = Callable[[Outputs], None]
_MOST_AT_ONCE = 256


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

    @property
    def can_feed(self) -> bool:
        return any(inlet.room > 0 and not inlet.closed for inlet in self._open)

    def feed(self) -> None:
        network = self._core.network
        if network.failure is None:
            self._deliver({name: network.deliver(o) for name, o in network.outlets.items()})
        for inlet, tokens in self._open.items():
            if not inlet.closed:
                self._fill(inlet, tokens)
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
        batch: list[Any] = []
        room = min(inlet.room, _MOST_AT_ONCE)
        # Each token is copied before the next is drawn: the iterable may reuse its buffer.
        for number, token in zip(
            range(inlet.accepted, inlet.accepted + room), tokens, strict=False
        ):
            batch.append(conform(f"input {inlet.name!r}, at token {number},", expected, token))
        if batch:
            network.accept(inlet, batch)
        if len(batch) < room:
            network.close_inlet(inlet)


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
