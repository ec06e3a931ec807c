"""Large models with no state, on inputs of differing length, and wide batches of heavy steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import dataflow as df
from benchmarks import hub, models, peers
from benchmarks.measure import Stopwatch, race, report
from benchmarks.stepping import Feeds, Service, program_of, with_service
from dataflow import ops
from dataflow.graph.types import Array

_Summary = Callable[[Sequence[Array]], Array]


def _joined(outputs: Sequence[Array]) -> Array:
    return np.concatenate([each.ravel() for each in outputs])


def _steps(
    service: Service, feeds: Sequence[Feeds], summary: _Summary, stopwatch: Stopwatch
) -> Array:
    with service.streams(1) as streams, stopwatch:
        (outputs,) = service.step(streams, [feeds])
    return summary(outputs)


def beside_onnxruntime(
    title: str,
    path: Path,
    feeds: Sequence[Feeds],
    rounds: int = 5,
    tolerance: float = 1e-3,
    summary: _Summary = _joined,
) -> None:
    """An axis whose size differs among the feeds is declared to vary."""
    shapes = {
        name: tuple(
            n if all(each[name].shape[a] == n for each in feeds) else None
            for a, n in enumerate(x.shape)
        )
        for name, x in feeds[0].items()
    }
    session = peers.session(path)
    wanted = [session.get_outputs()[0].name]

    def theirs(stopwatch: Stopwatch) -> Array:
        with stopwatch:
            outputs = [session.run(wanted, each)[0] for each in feeds]
        return summary(outputs)

    def work(service: Service) -> None:
        ours = functools.partial(_steps, service, feeds, summary)
        report(title, race(ours, {"onnxruntime": theirs}, rounds, tolerance), len(feeds))

    with_service(program_of(path, shapes), work)


def minilm(suffix: str = "", tolerance: float = 1e-3) -> None:
    random = np.random.default_rng(0)
    sentences = [random.integers(1000, 9000, (1, length)) for length in range(6, 33)]
    feeds = [
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        for ids in sentences
    ]
    title = f"MiniLM{suffix}, 6 to 32 tokens"
    beside_onnxruntime(title, hub.path_of("minilm", suffix), feeds, 9, tolerance)


def piper() -> None:
    random, quiet = np.random.default_rng(0), np.array([0, 1, 0], np.float32)
    feeds = [
        {"input": random.integers(3, 60, (1, n)), "input_lengths": np.array([n]), "scales": quiet}
        for n in (25, 60, 130)
    ]
    beside_onnxruntime("Piper, sentences of 25 to 130 ids", hub.path_of("piper"), feeds)


def kokoro(suffix: str = "", tolerance: float = 0.02) -> None:
    """It is chaotic, so only each result's length and median level are compared."""
    random, speed = np.random.default_rng(0), np.ones(1, np.float32)
    style = random.standard_normal((1, 256), np.float32) / 10
    feeds: list[Feeds] = [
        {"input_ids": random.integers(40, 90, (1, n)), "style": style, "speed": speed}
        for n in (12, 30)
    ]

    def summary(outputs: Sequence[Array]) -> Array:
        return np.log([(each.size, 1 / np.median(abs(each))) for each in outputs])

    title = f"Kokoro{suffix}, sentences of 12 and 30 ids"
    beside_onnxruntime(title, hub.path_of("kokoro", suffix), feeds, 3, tolerance, summary)


def mel() -> Array:
    return np.random.default_rng(0).standard_normal((1, 80, 3000), np.float32) / 2


def encoder() -> None:
    path, feeds = hub.path_of("whisper_encoder"), [{"input_features": mel()}]
    beside_onnxruntime("Whisper-tiny's encoder", path, feeds, 7)


def encoder_on_two_threads() -> None:
    program, feeds = models.whisper_encoder(), [{"x": mel()}]

    def side(threads: int, stopwatch: Stopwatch) -> Array:
        return with_service(program, lambda s: _steps(s, feeds, _joined, stopwatch), threads)

    found = race(functools.partial(side, 2), {"one thread": functools.partial(side, 1)}, 7, 0)
    report("Whisper-tiny's encoder, threads=2", found, 1)


def stack() -> None:
    random, graph = np.random.default_rng(0), df.Graph("stack")
    value = graph.input("x", (2000,))
    for _ in range(12):
        value = ops.tanh(value @ (random.standard_normal((2000, 2000), np.float32) / 45))
    graph.output("y", value)
    feeds = [[{"x": x} for x in rows] for rows in random.standard_normal((12, 4, 2000), np.float32)]

    def work(service: Service) -> None:
        with service.streams(len(feeds)) as streams:

            def together(stopwatch: Stopwatch) -> object:
                with stopwatch:
                    return service.step(streams, feeds)

            def in_turn(stopwatch: Stopwatch) -> object:
                with stopwatch:
                    return [service.step([s], [f]) for s, f in zip(streams, feeds, strict=True)]

            found = race(together, {"the same in turn": in_turn}, 5, 0)
            report("12 streams of 48 M weights together", found, 48)

    with_service(df.compile(graph), work)
