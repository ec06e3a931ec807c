"""Whisper-tiny by hand: NumPy's log-mel features, and a loop around onnxruntime."""

from __future__ import annotations

import functools
import importlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import hub, peers
from benchmarks.decoders import Loop
from dataflow.graph.types import Array
from dataflow.signal.design import mel_filters

_FILTERS = mel_filters(16_000, 400, 80, 0, 8000, "slaney").astype(np.float32)


@functools.cache
def _files() -> tuple[Path, Path, Any]:
    config = importlib.import_module("examples.transcribe").fetch("generation_config.json")
    encoder, decoder = map(hub.path_of, ("whisper_encoder", "whisper_decoder"))
    return encoder, decoder, json.loads(Path(config).read_text())


def _features(samples: Array) -> Array:
    padded = np.pad(np.pad(samples, (0, 480_000 - len(samples))), 200, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, 400)[:-1:160]
    power = abs(np.fft.rfft(frames * np.hanning(401)[:-1].astype(np.float32))) ** 2
    bels = np.log10(np.maximum(power @ _FILTERS, 1e-10))
    features: Array = ((np.maximum(bels, bels.max() - 8) + 4) / 4).T[None]
    return features


def whisper_by_hand(samples: Array, threads: int = 1) -> list[int]:
    encoder, decoder, config = _files()
    features = {"input_features": _features(samples)}
    (heard,) = peers.session(encoder, threads=threads).run(["last_hidden_state"], features)
    loop, ids = Loop(decoder, threads=threads), list[int]()
    start = [config["decoder_start_token_id"], config["no_timestamps_token_id"]]
    while ids[-1:] != [config["eos_token_id"]]:
        feeds = {"input_ids": np.array([ids[-1:] or start]), "encoder_hidden_states": heard}
        (logits,) = loop.step(feeds | {"use_cache_branch": np.array([bool(ids)])})
        logits[config["suppress_tokens"]] = -np.inf
        ids.append(int(logits.argmax()))
    return ids
