"""The sample rate of each output of a job, from those of the files that feed it."""

from __future__ import annotations

from collections.abc import Mapping

import attrs
import numpy as np

import dataflow as df
from dataflow.cli.feeds import Feed
from dataflow.cli.recipe import AudioOptions
from dataflow.errors import InputError
from dataflow.files.results import JobResults
from dataflow.graph.node import Value
from dataflow.graph.ports import find_signals
from dataflow.graph.sample_rates import SignalRate, audio_rate, input_signal
from dataflow.signal.pcm import WIDTHS

_SLACK_SAMPLES, _SLACK_SHARE = 1024, 0.02
"""By how much padding and a filter's tail may change a duration. 44.1 for 48 kHz is 8%."""


@attrs.frozen
class SampleRates:
    graph: df.Graph
    feeds: Mapping[str, Feed]
    signals: Mapping[Value, SignalRate]
    asked: int | None
    """What --rate says of the output, when there is no audio for it to resample."""

    @classmethod
    def find(cls, graph: df.Graph, feeds: Mapping[str, Feed], audio: AudioOptions) -> SampleRates:
        given, defaults = {}, {}
        for port, feed in feeds.items():
            value, rate = graph.inputs[port], graph.input_rates.get(port)
            if feed.as_bytes and audio.raw:
                if rate not in (None, audio.raw.rate):
                    raise InputError(
                        f"input {port!r} takes audio at {rate} Hz, but --raw says "
                        f"{audio.raw.rate}, and bytes pass as they are; convert the file"
                    )
                rate = audio.raw.rate
            if rate := feed.rates[1] if feed.rates else rate:
                given[value] = input_signal(value, rate, feed.hop if feed.frame else None)
            elif feed.as_bytes and audio.rate:
                defaults[value] = audio.rate
        is_heard = any(feed.rates for feed in feeds.values())
        signals = find_signals(graph, given, defaults)
        return cls(graph, feeds, signals, None if is_heard else audio.rate)

    def of_samples(self, name: str) -> int | None:
        """The rate at which an output plays, if the graph tells."""
        value = self.graph.outputs[name]
        return self.graph.output_rates.get(name) or audio_rate(value, self.signals.get(value))

    def of_tokens(self, name: str) -> float | None:
        signal = self.signals.get(self.graph.outputs[name])
        return float(signal.rate / signal.hop) if signal and signal.hop else None

    def check_wav(self, name: str) -> None:
        """Refuse before the run what no result could settle."""
        for port, feed in self.feeds.items():
            is_chunked = not self.graph.inputs[port].type.is_fixed
            if (
                is_chunked
                and feed.frame not in (None, feed.hop)
                and name not in self.graph.output_rates
            ):
                raise InputError(
                    f"input {port!r} takes chunks end to end, so frames that overlap would repeat "
                    f"samples in the WAV; leave out --hop, or declare the sample_rate of {name!r}"
                )
        if self.of_samples(name) or self.asked:
            return
        if not self.signals:
            raise InputError(
                f"output {name!r} has no sample rate, and no input is audio; add --rate HZ"
            )
        if self.of_tokens(name):
            raise InputError(
                f"output {name!r} gives {self.graph.outputs[name].type} "
                f"{self.of_tokens(name):g} times a second, which is no audio end to end; join "
                "frames that overlap with signal.overlap_add, declare its sample_rate, "
                "or write .npy"
            )

    def for_wav(self, results: JobResults, rows: Mapping[str, int]) -> int:
        """`rows` counts what each input was fed.

        After a Python node, the graph does not tell the rate. Then it is the one among the graph's
        rates at which the result lasts as long as the input.
        """
        (name,) = results.outputs
        if rate := self.of_samples(name) or self.asked:
            return rate
        known = {int(each.rate) for each in self.signals.values() if each.rate.denominator == 1}
        seconds, samples = self._seconds(rows), _count_samples(results)
        if seconds is None and len(known) == 1:
            return known.pop()
        slack = _SLACK_SAMPLES + max((feed.frame or 0 for feed in self.feeds.values()), default=0)
        if seconds is not None and known:
            rate = min(known, key=lambda rate: abs(samples - rate * seconds))
            if abs(samples - rate * seconds) <= max(slack, _SLACK_SHARE * samples):
                return rate
        heard = "" if seconds is None else f" for {seconds:.2f} s of input"
        raise InputError(
            f"output {name!r} gives {samples:,} samples{heard}, so its rate is unknown; "
            "declare it with graph.output(..., sample_rate=HZ), or write .raw or .npy"
        )

    def _seconds(self, rows: Mapping[str, int]) -> float | None:
        heard = [rows[port] / feed.rates[0] for port, feed in self.feeds.items() if feed.rates]
        return max(heard, default=None)


def _count_samples(results: JobResults) -> int:
    ((name, type_),) = results.outputs.items()
    runs = results.runs(next(iter(results.streams)), name)
    if type_.dtype is bytes:
        return sum(len(data) for run in runs for data in run) // WIDTHS[results.encoding or "s16le"]
    return sum(len(run) if name in results.chunked else np.size(run) for run in runs)
