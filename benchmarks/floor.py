"""How far each model's machine code, and a whole step, are from its matrix products alone."""

from __future__ import annotations

import statistics

import attrs

from benchmarks import live, models
from benchmarks.measure import Stopwatch
from benchmarks.models import Model
from dataflow.kernels.cpu.profile import profiling

_ROUNDS, _TOKENS, _STREAMS = 5, 768, 64


def every_model() -> None:
    print("us a step in the products / in all machine code / in all: one stream, then 64")
    for name, model in models.public().items():
        if name not in (models.SEQUENCE, "silero_vad_repo"):
            print(f"{name:<16}{'    '.join(_shares(model))}", flush=True)


def _shares(model: Model) -> list[str]:
    with profiling() as profile:
        timed = attrs.evolve(model).program
    tokens, found = model.tokens(_TOKENS), []
    for streams in 1, _STREAMS:
        inputs = [tokens[first::streams] for first in range(streams)]
        plain, probed = (
            live.tasks(live.TRIO, live.our_streams(live.TRIO, program), inputs)
            for program in (model.program, timed)
        )
        rounds = []
        for _ in range(_ROUNDS):
            probed(stopwatch := Stopwatch())
            plain(stopwatch)
            laps = profile.take()
            products = sum(seconds for lap, seconds in laps if lap.is_product)
            rounds.append((products, sum(seconds for _, seconds in laps), stopwatch.seconds))
        medians = map(statistics.median, zip(*rounds, strict=True))
        found.append(" /".join(f"{1e6 * seconds / _TOKENS:6.1f}" for seconds in medians))
    return found
