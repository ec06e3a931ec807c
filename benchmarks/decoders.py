"""Decoders with growing caches: SmolLM2, and Whisper's merged decoder."""

from __future__ import annotations

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import dataflow as df
from benchmarks import hub, peers
from benchmarks.measure import Stopwatch, race, report, resident
from benchmarks.stepping import Feeds, Service, program_of, with_service
from dataflow import cache
from dataflow.graph.types import Array

_PORTS = dict.fromkeys(["input_ids", "attention_mask", "position_ids"], (1, None))
_TOKENS = 12
_START = """
import resource, time, numpy as np, trio, dataflow as df
graph, model = df.Graph(), df.load_onnx({path!r}, state="auto")
logits = model(**{{name: graph.input(name, (1, None), "int64") for name in model.inputs}})
graph.output("y", logits[:, -1])
feeds = dict(input_ids=[[[9]]], attention_mask=[[[1]]], position_ids=[[[0]]])
assert trio.run(df.compile(graph).run, feeds)["y"]
print(time.time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


@functools.cache
def smollm2(path: Path, **options: str) -> df.Program:
    return program_of(path, _PORTS, lambda logits: logits[:, -1], state="auto", **options)


def feeds_of(seed: int, start: int, lengths: Sequence[int]) -> list[Feeds]:
    """Steps of so many ids each, from a position on."""
    random = np.random.default_rng([seed, start])
    feeds: list[Feeds] = []
    for length in lengths:
        ids, mask = random.integers(10, 9000, (1, length)), np.ones((1, start + length), np.int64)
        positions = np.arange(start, start := start + length)[None]
        feeds.append({"input_ids": ids, "attention_mask": mask, "position_ids": positions})
    return feeds


class Loop:
    """A decoder by hand, around onnxruntime."""

    def __init__(self, path: Path, batch: int = 1, threads: int = 1) -> None:
        self._session = session = peers.session(path, threads=threads)
        self._wanted = [
            port.name for port in session.get_outputs() if "attentions" not in port.name
        ]
        self._caches = {
            port.name: np.zeros((batch, port.shape[1], 0, port.shape[3]), np.float32)
            for port in session.get_inputs()
            if port.name.startswith("past_key_values")
        }

    def step(self, feeds: Feeds) -> Array:
        logits, *presents = self._session.run(self._wanted, {**feeds, **self._caches})
        for name, present in zip(self._wanted[1:], presents, strict=True):
            if present.size:
                self._caches[name.replace("present", "past_key_values")] = present
        last: Array = logits[:, -1]
        return last


def tokens(
    title: str, path: Path, prompt: int, count: int = 1, tolerance: float = 1e-3, rounds: int = 7
) -> None:
    """`count` streams beside one batch. Both sides go on from where their last round ended."""
    peer, starts = Loop(path, count), {"ours": prompt, "theirs": prompt}

    def following(side: str) -> list[list[Feeds]]:
        starts[side] += _TOKENS
        return [feeds_of(n, starts[side] - _TOKENS, [1] * _TOKENS) for n in range(count)]

    def batches(feeds: Sequence[Sequence[Feeds]]) -> list[Feeds]:
        steps = zip(*feeds, strict=True)
        return [
            {name: np.concatenate([f[name] for f in step]) for name in _PORTS} for step in steps
        ]

    def theirs(stopwatch: Stopwatch) -> Array:
        feeds = batches(following("theirs"))
        with stopwatch:
            logits = list(map(peer.step, feeds))
        return np.swapaxes(logits, 0, 1)

    def work(service: Service) -> None:
        with service.streams(count) as streams:

            def ours(stopwatch: Stopwatch) -> object:
                feeds = following("ours")
                with stopwatch:
                    return service.step(streams, feeds)

            service.step(streams, prompts := [feeds_of(n, 0, [prompt]) for n in range(count)])
            peer.step(*batches(prompts))
            report(title, race(ours, {"onnxruntime": theirs}, rounds, tolerance), count * _TOKENS)

    with_service(smollm2(path), work)


def one_stream() -> None:
    tokens("SmolLM2, a token after 48", hub.path_of("smollm2"), 48)


def eight_streams() -> None:
    tokens("SmolLM2, a token of each of 8 streams", hub.path_of("smollm2"), 48, 8, rounds=5)


def long_context() -> None:
    tokens("SmolLM2, a token after 1,000", hub.path_of("smollm2"), 1000, rounds=5)


def prefill() -> None:
    path, feeds = hub.path_of("smollm2"), feeds_of(0, 0, [256])

    def theirs(stopwatch: Stopwatch) -> Array:
        peer = Loop(path)
        with stopwatch:
            return peer.step(*feeds)

    def ours(service: Service, stopwatch: Stopwatch) -> object:
        with service.streams(1) as streams, stopwatch:
            return service.step(streams, [feeds])

    def work(service: Service) -> None:
        found = race(functools.partial(ours, service), {"onnxruntime": theirs}, 5, 1e-3)
        report("SmolLM2, a prefill of 256", found, 1)

    with_service(smollm2(path), work)


def growth() -> None:
    def work(service: Service) -> None:
        with service.streams(1) as streams:
            done = 0
            for length in 100, 500, 1000, 2000:
                pieces = [min(100, length - start) for start in range(done, length, 100)]
                service.step(streams, [feeds_of(0, done, pieces)])
                times = []
                for feeds in feeds_of(0, length, [1] * _TOKENS):
                    with (stopwatch := Stopwatch()):
                        service.step(streams, [[feeds]])
                    times.append(stopwatch.seconds)
                done, time_ = length + _TOKENS, statistics.median(times)
                print(f"after {length:>5}: {1e3 * time_:.1f} ms a token, {resident() >> 20} MiB")

    with_service(smollm2(hub.path_of("smollm2")), work)


def start_up(path: Path | None = None) -> None:
    path = path or hub.path_of("smollm2")
    with tempfile.TemporaryDirectory() as folder:
        # An installed package has its bytecode, which a checkout may have been told not to keep.
        variables = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        variables = {**os.environ, **variables, cache.VARIABLE: folder}
        for title in "first", "second", "third":
            launched, script = time.time(), _START.format(path=str(path))
            ended, peak = subprocess.check_output(
                [sys.executable, "-c", script], env=variables
            ).split()
            print(
                f"SmolLM2's {title} start gives a result after {float(ended) - launched:.1f} s, "
                f"and peaks at {int(peak) / path.stat().st_size:.2f} times the file"
            )


def transcript() -> None:
    """The start ids and then 48 more, one at a time, for a new stream."""
    path, random = hub.path_of("whisper_decoder"), np.random.default_rng(0)
    heard = random.standard_normal((1, 1500, 384), np.float32)
    ids = [np.array([[50257, 50362]]), *random.integers(10, 9000, (48, 1, 1))]
    feeds = [
        {"input_ids": each, "encoder_hidden_states": heard, "use_cache_branch": np.array([n > 0])}
        for n, each in enumerate(ids)
    ]
    ports = {name: (1, None) if name == "input_ids" else x.shape for name, x in feeds[0].items()}

    def theirs(stopwatch: Stopwatch) -> object:
        peer = Loop(path)
        with stopwatch:
            return list(map(peer.step, feeds))

    def ours(service: Service, stopwatch: Stopwatch) -> object:
        with service.streams(1) as streams, stopwatch:
            return service.step(streams, [feeds])

    def work(service: Service) -> None:
        found = race(functools.partial(ours, service), {"onnxruntime": theirs}, 5, 1e-3)
        report("Whisper-tiny's decoder, a transcript of 50 ids", found, 1)

    with_service(program_of(path, ports, lambda logits: logits[:, -1], state="auto"), work)
