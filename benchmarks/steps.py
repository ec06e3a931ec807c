"""One stream: a step at a time through each model, and a whole clip through Silero."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Mapping, Sequence

import numpy as np
import trio

import dataflow as df
from benchmarks import models, peers
from benchmarks.measure import Comparison, Stopwatch, race, report
from benchmarks.models import HOP, RATE, SEQUENCE, SIZE, Model
from dataflow.graph.types import Array

_STEPS = 200
_CLIP_FRAMES = 600 * RATE // HOP


def silero_step() -> None:
    found = _race_steps(models.silero(), peers.ONNXRUNTIME, rounds=31)
    report("Silero, one `await stream.step`", found, _STEPS)


def every_model() -> None:
    ratios = [
        report(f"one step of {name}", _race_steps(model, peers.all_for(model), 11), _STEPS)
        for name, model in models.public().items()
        if name != SEQUENCE
    ]
    mean = statistics.geometric_mean(ratios)
    print(f"their geometric mean: {mean:.2f}x")


def _race_steps(
    model: Model, others: Mapping[str, peers.Peer], rounds: int
) -> dict[str, Comparison]:
    tokens = model.tokens(_STEPS)

    async def ours(stopwatch: Stopwatch) -> list[Array]:
        async with df.open_supervisor(model.program) as service, service.open_stream() as stream:
            with stopwatch:
                return [(await stream.step({"x": token}))["y"][0] for token in tokens]

    sides = {name: functools.partial(loop, peer, model, tokens) for name, peer in others.items()}
    return race(lambda stopwatch: trio.run(ours, stopwatch), sides, rounds, tolerance=1e-3)


def loop(
    peer: peers.Peer, model: Model, tokens: Sequence[Array], stopwatch: Stopwatch
) -> list[Array]:
    step = peer(model)
    with stopwatch:
        return [step(token) for token in tokens]


def clip() -> None:
    samples, program = models.speech(_CLIP_FRAMES * HOP), models.clip_program()
    frames = np.ascontiguousarray(models.windows(samples, SIZE, HOP))
    peer = peers.session(models.silero().path.with_name(f"{SEQUENCE}.onnx"))

    def ours(stopwatch: Stopwatch) -> object:
        with stopwatch:
            return trio.run(program.run, {"x": [samples]})["y"]

    def theirs(most: int, stopwatch: Stopwatch) -> Array:
        h = c = np.zeros((1, 1, 128), np.float32)
        results = []
        with stopwatch:
            for start in range(0, len(frames), most):
                feeds = {"input": frames[start : start + most], "h": h, "c": c}
                result, h, c = peer.run(["speech_probs", "hn", "cn"], feeds)
                results.append(result)
        return np.concatenate(results)

    sides = {
        "onnxruntime, one call": functools.partial(theirs, len(frames)),
        "onnxruntime, 128 frames a call": functools.partial(theirs, 128),
    }
    report("a 10-minute clip through Silero", race(ours, sides, 3, 1e-3), _CLIP_FRAMES)
