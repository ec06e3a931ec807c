"""Models in int8, 4 bits and float16: their speed, their memory, and what narrowing costs."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import trio

import dataflow as df
from benchmarks import decoders, hub, large, models, peers
from benchmarks.measure import Stopwatch, race, report
from benchmarks.narrowing import narrowed
from benchmarks.stepping import Feeds, Service, program_of, with_service
from dataflow import cache
from dataflow.graph.types import Array

_ROUNDINGS = 0.3
"""A rounding that flips in one layer grows in the next, so results agree only this well with
onnxruntime's. `accuracy` compares both with the float model."""
_STEPS, _TOKENS = 400, 12
_LOADED = """
from benchmarks import decoders, measure
from dataflow.kernels.cpu import generate
from dataflow.onnx import translate
before = measure.resident()
program = decoders.smollm2(decoders.Path({path!r}), **{options!r})
with program.open_static_stream() as stream:
    for feeds in decoders.feeds_of(0, 0, [1] * 8):
        stream.step(feeds)
    print(measure.resident() - before)
"""


def _smollm2(suffix: str) -> Path:
    return narrowed(hub.path_of("smollm2"), "smollm2", suffix)


def int8_tokens() -> None:
    path = _smollm2("_quantized")
    decoders.tokens("SmolLM2 after quantize_dynamic, a token", path, 48, 1, _ROUNDINGS)
    # onnxruntime gives its whole batch one scale, so its results are further off still.
    decoders.tokens("the same, a token of each of 8 streams", path, 48, 8, 2 * _ROUNDINGS, rounds=5)


def four_bit_tokens() -> None:
    path = _smollm2("_q4")
    decoders.tokens("SmolLM2 in 4 bits, a token", path, 48, 1, _ROUNDINGS)
    decoders.tokens("the same, a token of each of 8 streams", path, 48, 8, _ROUNDINGS, rounds=5)


def minilm() -> None:
    large.minilm("_quantized", _ROUNDINGS)


def encoder() -> None:
    def means(outputs: Sequence[Array]) -> Array:
        return np.concatenate([each.mean(1) for each in outputs])

    path, feeds = hub.path_of("whisper_encoder", "_quantized"), [{"input_features": large.mel()}]
    large.beside_onnxruntime("Whisper-tiny's encoder_quantized", path, feeds, 7, 0.05, means)


def kokoro() -> None:
    large.kokoro("_quantized", 0.1)


def smart_turn() -> None:
    try:
        wheel = importlib.metadata.distribution("pipecat-ai")
    except importlib.metadata.PackageNotFoundError:
        raise hub.Unavailable("it needs `pip install --no-deps pipecat-ai`") from None
    folder = Path(str(wheel.locate_file("pipecat/audio/turn/smart_turn/data")))
    mels = np.random.default_rng(0).standard_normal((4, 1, 80, 800), np.float32) / 2
    feeds = [{"input_features": mel} for mel in mels]
    path = max(folder.glob("*-cpu.onnx"))
    large.beside_onnxruntime("smart-turn, 8 s of audio", path, feeds, 7, _ROUNDINGS)


def int8_weights() -> None:
    """Both sides go on from where their last round ended."""
    path = hub.path_of("smollm2")

    def side(service: Service, streams: Any, starts: Any, stopwatch: Stopwatch) -> object:
        feeds = decoders.feeds_of(0, next(starts), [1] * _TOKENS)
        with stopwatch:
            return service.step(streams, [feeds])

    def both(narrow: Service, wide: Service) -> None:
        with narrow.streams(1) as ours, wide.streams(1) as theirs:
            sides = []
            for service, streams in (narrow, ours), (wide, theirs):
                service.step(streams, [decoders.feeds_of(0, 0, [48])])
                starts = iter(range(48, 1000, _TOKENS))
                sides.append(functools.partial(side, service, streams, starts))
            found = race(sides[0], {"our float32": sides[1]}, 7, _ROUNDINGS)
            report('SmolLM2 with weights="int8", a token', found, _TOKENS)

    async def main() -> None:
        async with (
            df.open_supervisor(decoders.smollm2(path, weights="int8")) as narrow,
            df.open_supervisor(decoders.smollm2(path)) as wide,
        ):
            await trio.to_thread.run_sync(both, Service(narrow), Service(wide))

    trio.run(main)


def _small_models() -> list[models.Model]:
    return [model for name, model in models.public().items() if name != models.SEQUENCE]


def halves() -> None:
    def side(model: models.Model, tokens: list[Array], stopwatch: Stopwatch) -> object:
        def work(service: Service) -> object:
            with service.streams(1) as streams, stopwatch:
                return service.step(streams, [[{"x": token} for token in tokens]])

        return with_service(model.program, work)

    ratios = []
    for model in _small_models():
        half = attrs.evolve(model, path=narrowed(model.path, model.name, "_fp16"))
        ours, theirs = (functools.partial(side, m, model.tokens(_STEPS)) for m in (half, model))
        found = race(ours, {"our float32": theirs}, 11, 0.05)
        ratios.append(report(f"one step of {model.name} in float16", found, _STEPS))
    print(f"their geometric mean: {statistics.geometric_mean(ratios):.2f}x")


def memory() -> None:
    """Resident after 8 tokens, beyond the imports, on a first start and then on a second."""
    plain = hub.path_of("smollm2")
    for path in _smollm2("_quantized"), _smollm2("_q4"):
        first, second = (count / path.stat().st_size for count in _resident(path))
        print(f"{path.name} takes {first:.2f} times its file, and then {second:.2f}")
    first, second = (count >> 20 for count in _resident(plain, weights="int8"))
    print(f'{plain.name} with weights="int8" takes {first} MiB, and then {second}')


def _resident(path: Path, **options: str) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", _LOADED.format(path=str(path), options=options)]
        variables = {**os.environ, cache.VARIABLE: folder}
        return [int(subprocess.check_output(command, env=variables)) for _ in range(2)]


def _ids(repository: str, count: int) -> Array:
    """The start of a text that every Python has: the help on its `class` statement."""
    file = importlib.import_module("huggingface_hub").hf_hub_download(repository, "tokenizer.json")
    tokenizer = importlib.import_module("tokenizers").Tokenizer.from_file(file)
    text = " ".join(importlib.import_module("pydoc_data.topics").topics["class"].split())
    return np.array(tokenizer.compile().encode(text).ids[:count])


def _ours(path: Path, feeds: Feeds, **options: Any) -> Array:
    program = program_of(path, {name: x.shape for name, x in feeds.items()}, **options)
    result: Array = program.run_static({name: [x] for name, x in feeds.items()})["y"][0]
    return result


def _theirs(path: Path, feeds: Feeds) -> Array:
    session = peers.session(path, exact=True)
    caches = {
        port.name: np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32)
        for port in session.get_inputs()
        if port.name not in feeds
    }
    result: Array = session.run([session.get_outputs()[0].name], {**feeds, **caches})[0]
    return result


def _log_softmax(logits: Array) -> Array:
    shifted = logits[0].astype(np.float64) - logits[0].max(-1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return result


def decoder_accuracy() -> None:
    ids, plain = _ids(hub.SMOLLM2, 256), hub.path_of("smollm2")
    feeds = {**decoders.feeds_of(0, 0, [len(ids)])[0], "input_ids": ids[None]}
    exact = _log_softmax(_theirs(plain, feeds))

    def show(title: str, found: Array) -> None:
        perplexity = np.exp(-found[np.arange(len(ids) - 1), ids[1:]].mean())
        divergence = (np.exp(exact) * (exact - found)).sum(-1).mean()
        same = (found.argmax(-1) == exact.argmax(-1)).mean()
        print(f"{title}: perplexity {perplexity:.2f}, KL {divergence:.4f}, same choice {same:.1%}")

    show("SmolLM2", exact)
    for weights in "float16", "int8":
        show(f"weights={weights}", _log_softmax(_ours(plain, feeds, state="auto", weights=weights)))
    for path in _smollm2("_quantized"), _smollm2("_q4"):
        show(f"{path.name}, ours", _log_softmax(_ours(path, feeds, state="auto")))
        show(f"{path.name}, onnxruntime", _log_softmax(_theirs(path, feeds)))


def _error(found: Array, exact: Array) -> str:
    return f"{np.linalg.norm(found - exact) / np.linalg.norm(exact):.2%}"


def accuracy() -> None:
    """The error's root mean square, relative to that of the float32 model's result."""
    ids = _ids("Xenova/all-MiniLM-L6-v2", 128)[None]
    words = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    for name, feeds in ("minilm", words), ("whisper_encoder", {"input_features": large.mel()}):
        plain, published = hub.path_of(name), hub.path_of(name, "_quantized")
        exact = _theirs(plain, feeds)
        found = {f"weights={w}": _ours(plain, feeds, weights=w) for w in ("float16", "int8")}
        found |= {"published": _ours(published, feeds), "onnxruntime": _theirs(published, feeds)}
        print(f"{name}:", ", ".join(f"{key} {_error(y, exact)}" for key, y in found.items()))
    for model in _small_models():
        tokens = {"x": model.tokens(_STEPS)}
        exact, *others = (
            np.array(attrs.evolve(model, weights=weights).program.run_static(tokens)["y"])
            for weights in (None, "float16", "int8")
        )
        half, byte = (_error(each, exact) for each in others)
        print(f"{model.name}: weights=float16 {half}, weights=int8 {byte}")
