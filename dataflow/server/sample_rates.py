"""The sample rates of a served model's ports."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import attrs

from dataflow.graph.node import Value
from dataflow.graph.ports import find_signals
from dataflow.graph.sample_rates import SignalRate, audio_rate, input_signal
from dataflow.program import plan_of
from dataflow.server.decoding import takes_pcm
from dataflow.server.settings import Model, stated_rate, takes_frames


@attrs.frozen
class Timing:
    """How an output's tokens lie in time, as far as the graph tells."""

    rate: int | None
    """Its sample rate, if it is audio."""
    step_rate: float | None
    """Its steps for each second of input. A step is a token, or a row if the tokens are chunks."""


def input_rates(model: Model, parameters: Mapping[str, Any] = {}) -> dict[str, int]:
    """The rate of each input that has one, in a stream that has set these parameters."""
    rate = stated_rate(model, parameters)
    audio = [name for name in model.program.inputs if takes_pcm(model, name)]
    stated = dict.fromkeys(audio, rate) if rate else {}
    return {**stated, **plan_of(model.program).graph.input_rates}


def output_timings(model: Model, rates: Mapping[str, int]) -> Mapping[str, Timing]:
    """Raises GraphError if the graph cannot take its inputs at these rates."""
    return _output_timings(model, tuple(rates.items()))


@functools.lru_cache(maxsize=64)
def _output_timings(model: Model, rates: tuple[tuple[str, int], ...]) -> Mapping[str, Timing]:
    graph, hop = plan_of(model.program).graph, model.hop or model.frame
    given = {
        graph.inputs[name]: input_signal(
            graph.inputs[name], rate, hop if takes_frames(model, name) else None
        )
        for name, rate in rates
    }
    signals = find_signals(graph, given)
    return {
        name: _timing(value, signals.get(value), graph.output_rates.get(name))
        for name, value in graph.outputs.items()
    }


def _timing(value: Value, signal: SignalRate | None, declared: int | None) -> Timing:
    # Tokens of a fixed shape may be features, so only a declaration makes them audio.
    rate = declared or (None if value.type.is_fixed else audio_rate(value, signal))
    hop = signal and (1 if signal.size is None else signal.hop)
    return Timing(rate, float(signal.rate / hop) if signal and hop else None)
