"""The formats of one WebSocket's inputs, and which input its binary messages feed."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeAlias

from dataflow.graph.sample_rates import rate_among
from dataflow.server.decoding import Decoder, Decoders, Format
from dataflow.server.refusal import Refusal, known
from dataflow.server.sample_rates import input_rates, output_timings
from dataflow.server.settings import Model

Feed: TypeAlias = Callable[[str, Iterable[Any]], Awaitable[None]]


class Intake:
    def __init__(
        self, model: Model, parameters: Mapping[str, Any], decoders: Decoders, feed: Feed
    ) -> None:
        self._model, self._open, self._feed = model, decoders.open, feed
        self._inputs = list(model.program.inputs)
        self.rates = input_rates(model, parameters)
        """Each input's sample rate. One that the model leaves open keeps the client's first."""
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
            if name not in self.rates and given.encoding and given.sample_rate:
                self.rates[name] = given.sample_rate
                output_timings(self._model, self.rates)  # it may meet audio at another rate
            self._formats[name] = given
            await self._reopen(name)
        self._selected = name

    def check_change(self, parameters: Mapping[str, Any]) -> None:
        """A parameter such as `sr` must go on telling the truth about the PCM."""
        if rate_among(parameters) is None:
            return
        for name, rate in input_rates(self._model, parameters).items():
            is_pcm = name in self._formats and self._formats[name].encoding
            if is_pcm and rate != self.rates.get(name):
                raise Refusal(
                    400, f"input {name!r} cannot change to {rate} Hz part way; open another stream"
                )
            self.rates[name] = rate

    def take(self, data: bytes) -> Awaitable[None]:
        if (name := self._selected) is None:
            raise Refusal(400, f"'select' an input first, from {self._inputs}")
        return self._feed(name, self._decoders[name].take(data))

    async def end(self, name: str) -> None:
        await self._flush(name)
        self._replace(name, Decoder())

    async def restart(self) -> None:
        """Drop whatever waits to fill a sample or a frame."""
        for name in self._formats:
            await self._reopen(name)

    def close(self) -> None:
        while self._decoders:
            self._decoders.popitem()[1].close()

    async def _reopen(self, name: str) -> None:
        given, rate = self._formats[name], self.rates.get(name)
        self._replace(name, await self._open(self._model, name, given, rate))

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
