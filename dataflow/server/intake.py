"""The formats of one WebSocket's inputs, and which input its binary messages feed."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeAlias

from dataflow.server.decoding import Decoder, Format
from dataflow.server.refusal import Refusal, known

OpenDecoder: TypeAlias = Callable[[str, Format], Awaitable[Decoder]]
Feed: TypeAlias = Callable[[str, Iterable[Any]], Awaitable[None]]


class Intake:
    def __init__(self, inputs: Iterable[str], open_decoder: OpenDecoder, feed: Feed) -> None:
        self._inputs, self._open_decoder, self._feed = list(inputs), open_decoder, feed
        self._default = Format()
        self._formats: dict[str, Format] = {}
        self._decoders: dict[str, Decoder] = {}
        self._selected: str | None = None
        self.torn: Refusal | None = None
        """An input was flushed within a sample or a token. The client hears of it at the end."""

    async def start(self, start: dict[str, Any]) -> None:
        self._default = Format().updated(start)
        if start.get("input") is not None:
            await self.select(start)
        elif len(self._inputs) == 1:
            await self.select({"input": self._inputs[0]})

    async def select(self, order: dict[str, Any]) -> None:
        name = known(order.get("input"), self._inputs, "input")
        given = self._formats.get(name, self._default).updated(order)
        if given != self._formats.get(name):
            await self._flush(name)
            self._replace(name, await self._open_decoder(name, given))
            self._formats[name] = given
        self._selected = name

    def take(self, data: bytes) -> Awaitable[None]:
        if (name := self._selected) is None:
            raise Refusal(400, f"'select' an input first, from {self._inputs}")
        return self._feed(name, self._decoders[name].decode(data))

    async def end(self, name: str) -> None:
        await self._flush(name)
        self._replace(name, Decoder())

    async def restart(self) -> None:
        """Drop whatever waits to fill a sample or a frame."""
        for name, given in self._formats.items():
            self._replace(name, await self._open_decoder(name, given))

    def close(self) -> None:
        while self._decoders:
            self._decoders.popitem()[1].close()

    def _replace(self, name: str, decoder: Decoder) -> None:
        if name in self._decoders:
            self._decoders[name].close()
        self._decoders[name] = decoder

    async def _flush(self, name: str) -> None:
        if (decoder := self._decoders.get(name)) is None:
            return
        await self._feed(name, decoder.flush())
        if decoder.spare:
            self.torn = Refusal(
                400,
                f"input {name!r} ended {len(decoder.spare)} byte(s) into a sample or a token; "
                "check the encoding, the channels and the shape",
            )
