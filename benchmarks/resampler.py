"""The resampler's pass band and stop band beside soxr's: python -m benchmarks.resampler

Each is measured from outside, with pure tones in float32. What is left after the tone is fitted
and taken away is leakage: aliases when the rate falls, images when it rises, and rounding.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import attrs
import numpy as np
import soxr

import dataflow as df
from dataflow import signal
from dataflow.graph.types import Array

Resampler = Callable[[Array], Array]
PASSBAND = 0.9


@attrs.frozen
class Bands:
    ripple: float
    """The largest change in dB of a tone in the pass band."""
    edge: float
    """Where a tone has lost 3 dB, as a share of the lower Nyquist frequency."""
    leak: float
    """The most, in dB, that any tone puts where it should not."""


def ours(rate: int, new_rate: int) -> Resampler:
    graph = df.Graph()
    graph.output("y", signal.resample(graph.input("x", (None,)), rate, new_rate))
    program = df.compile(graph)
    return lambda x: np.concatenate(program.run_static({"x": [x]})["y"])


def measure(resample: Resampler, rate: int, new_rate: int) -> Bands:
    nyquist = min(rate, new_rate) / 2
    stopped = np.geomspace(1.001, 0.999 * rate / new_rate, 60 if rate > new_rate else 0)
    shares = np.concatenate(
        [np.linspace(0.02, PASSBAND, 45), np.arange(0.902, 0.999, 0.002), stopped]
    )
    gains, leaks = 20 * np.log10(
        np.maximum([_tone(resample, share * nyquist, rate, new_rate) for share in shares], 1e-12).T
    )
    return Bands(abs(gains[shares <= PASSBAND]).max(), shares[gains > -3].max(), leaks.max())


def _tone(resample: Resampler, hertz: float, rate: int, new_rate: int) -> tuple[float, float]:
    """The amplitude of a unit tone afterwards, and of all else, away from the ends."""
    result = resample(np.sin(2 * np.pi * hertz / rate * np.arange(rate // 2)).astype(np.float32))
    places = np.arange(new_rate // 8, 3 * new_rate // 8)
    angles, rest, gain = 2 * np.pi * hertz / new_rate * places, result[places], 0.0
    if hertz < new_rate / 2:
        basis = np.stack([np.sin(angles), np.cos(angles)], axis=1)
        fitted = np.linalg.lstsq(basis, rest)[0]
        rest, gain = rest - basis @ fitted, float(np.hypot(*fitted))
    return gain, float(np.sqrt(2 * np.mean(np.square(rest, dtype=float))))


def main() -> None:
    print("| Rates | Resampler | Ripple to 90% of Nyquist | -3 dB at | Worst leakage |")
    print("| --- | --- | --- | --- | --- |")
    for rate, new_rate in ((8000, 16000), (44100, 16000), (48000, 16000), (16000, 48000)):
        theirs = functools.partial(soxr.resample, in_rate=rate, out_rate=new_rate, quality="HQ")
        for name, resample in (("dataflow", ours(rate, new_rate)), ("soxr HQ", theirs)):
            bands = measure(resample, rate, new_rate)
            print(
                f"| {rate} to {new_rate} | {name} | {bands.ripple:.5f} dB | {bands.edge:.1%} "
                f"| {bands.leak:.0f} dB |"
            )


if __name__ == "__main__":
    main()
