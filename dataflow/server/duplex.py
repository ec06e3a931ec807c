"""A stream between a socket's two directions.

`Stream.send` and iteration each let the event loop turn for every token. A socket's tasks have
just been woken, so here they wait only when they must. All the tokens that arrive in one turn of
the loop are then executed as one batch.
"""

from __future__ import annotations

import asyncio
import sys
from typing import Any

from dataflow.server.refusal import Refusal
from dataflow.streams.core import Offer
from dataflow.streams.live import Stream, core_of

_TOKEN_OVERHEAD = 128


class Duplex:
    def __init__(self, stream: Stream, most_ahead: int) -> None:
        self._stream, self._core = stream, core_of(stream)
        self._network = self._core.network
        self._outlets = list(self._network.outlets.values())
        self._has_source = any(actor.spec.is_source for actor in self._network.actors)
        self._most_ahead = most_ahead
        self._call_soon, self._will_work = asyncio.get_running_loop().call_soon, False

    def offer(self, name: str, token: Any) -> Offer | None:
        """Take a token, or else return what to `wait_to_send`."""
        network = self._network
        if network.failure is not None:
            return None  # dropped: the writer is about to report the failure
        if network.inlets[name].closed:
            raise Refusal(400, f"input {name!r} has ended; send everything before 'end'")
        offer = self._core.check({name: token})
        if len(network.inlets) > 1:
            check_lead(self._stream, name, offer[0][1], self._most_ahead)
        if not self._core.try_accept(offer):
            return offer
        if not self._will_work:
            self._will_work = True
            self._call_soon(self._work)
        return None

    async def wait_to_send(self, offer: Offer) -> None:
        """If the stream fails meanwhile, the writer reports that after the outputs."""
        core, network = self._core, self._network
        while True:
            try:
                await core.until(lambda: core.should_retry(offer))
            finally:
                core.withdraw(offer)
            if network.failure is not None or core.try_accept(offer):
                break
        core.dispatcher.kick()

    async def settle(self) -> None:
        """Wait until all that was sent has been worked on, bar firings that take their time."""
        network = self._network

        def is_settled() -> bool:
            is_held_up = network.blocked and any(o.channel.is_full for o in self._outlets)
            return not (network.pending or is_held_up)

        if not self._has_source:  # a source never settles
            await self._core.until(is_settled)

    async def wait_for_output(self) -> bool:
        """False once the stream has ended and all is taken. Then a failure is raised."""
        core, network = self._core, self._network
        while True:
            for outlet in self._outlets:
                channel = outlet.channel
                if channel.lazy and not (channel.tokens or channel.closed):
                    channel.want()
                    core.dispatcher.kick()
                if channel.tokens:
                    return True
            if network.is_over:
                if network.failure is not None:
                    self._core.raise_failure()
                return False
            self._core.check_open("read")
            await core.changed.wait()

    def take(self) -> list[tuple[str, Any]]:
        deliver = self._network.deliver
        taken = [(outlet.name, token) for outlet in self._outlets for token in deliver(outlet)]
        self._core.dispatcher.kick()
        return taken

    def _work(self) -> None:
        """Each stream that got input works a slice, as in `step`.

        The dispatcher's own task gets one slice for each turn of the loop, however many sockets
        were read in that turn. Near full load, reading would crowd out the work.
        """
        self._will_work = False
        if self._network.pending:
            self._core.dispatcher.work(self._network)
        self._core.dispatcher.kick()


def check_lead(stream: Stream, name: str, token: Any, limit: int) -> None:
    """An input's queue grows while the graph waits for another input, but only so far."""
    channels = core_of(stream).network.inlets[name].channels
    ahead = max((len(each.tokens) - each.spec.capacity for each in channels), default=0)
    size = token.nbytes if hasattr(token, "nbytes") else sys.getsizeof(token)
    if ahead * (size + _TOKEN_OVERHEAD) > limit:
        raise Refusal(
            413, f"input {name!r} is too far ahead of the others; interleave the inputs' tokens"
        )
