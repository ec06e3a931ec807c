"""The models that are timed, and their inputs. All but Silero come from `../shared/models`."""

from __future__ import annotations

import functools
import importlib.metadata
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import soundfile

import dataflow as df
from benchmarks import hub
from benchmarks.hub import Unavailable
from dataflow.graph.types import Array

ROOT = Path(__file__).resolve().parent.parent
LISTING = ROOT.parent / "shared" / "models" / "models.json"
SEQUENCE = "silero_vad_16k_sequence"
"""The one public model that takes a whole clip, and not a step."""
RATE, SIZE, HOP = 16_000, 576, 512
"""Of Silero's frames."""
ROOT_HANN = np.sqrt(np.hanning(513)[:-1]).astype(np.float32)
"""The window of GTCRN's spectra."""


@attrs.frozen(eq=False)
class Model:
    name: str
    path: Path
    input: str
    shape: tuple[int, ...]
    output: str
    state: Mapping[str, str]
    constants: Mapping[str, Any]
    weights: Any = None

    def __call__(self, token: df.Value) -> Any:
        bound: Any = {"state": self.state, "constants": self.constants, "weights": self.weights}
        return df.load_onnx(self.path, **bound)(token)

    @functools.cached_property
    def program(self) -> df.Program:
        """From the input `x` to the output `y`, a step for each token."""
        graph = df.Graph(self.name)
        graph.output("y", self(graph.input("x", self.shape)))
        return df.compile(graph)

    def tokens(self, count: int) -> list[Array]:
        """Speech, in the form that the model takes. Any other model gets noise."""
        if self.name.startswith("silero"):
            rows = windows(speech(count * HOP), SIZE, HOP)
        elif self.name == "gtcrn":
            spectra = np.fft.rfft(windows(speech(count * 256), 512, 256) * ROOT_HANN)
            rows = np.stack([spectra.real, spectra.imag], -1)
        elif self.name.startswith("dtln"):
            blocks = windows(speech(count * 128), 512, 128)
            rows = blocks if self.shape[-1] == 512 else abs(np.fft.rfft(blocks))
        elif self.name.startswith("fastenhancer"):
            rows = speech(count * 256)
        else:
            rows = np.random.default_rng(0).standard_normal((count, *self.shape))
        return list(rows.astype(np.float32).reshape(count, *self.shape))


@functools.cache
def silero() -> Model:
    wheel = importlib.metadata.distribution("silero-vad")
    path = Path(str(wheel.locate_file("silero_vad/data/silero_vad.onnx")))
    return Model(
        "silero_vad", path, "input", (1, SIZE), "output", {"stateN": "state"}, {"sr": RATE}
    )


@functools.cache
def public() -> dict[str, Model]:
    if not LISTING.exists():
        raise Unavailable(f"there is no {LISTING}")
    models = {}
    for entry in json.loads(LISTING.read_text()):
        fields = {key: entry[key] for key in ("name", "input", "output", "state", "constants")}
        path = LISTING.parent / entry["file"]
        models[entry["name"]] = Model(path=path, shape=tuple(entry["shape"]), **fields)
    return models


@functools.cache
def clip_program() -> df.Program:
    """Silero on chunks of audio of any length."""
    graph = df.Graph("clip")
    graph.output("y", silero()(df.signal.frame(graph.input("x", (None,)), SIZE, HOP)[None]))
    return df.compile(graph)


@functools.cache
def whisper_encoder() -> df.Program:
    path = hub.path_of("whisper_encoder")
    graph = df.Graph("whisper")
    graph.output("y", df.load_onnx(path)(graph.input("x", (1, 80, 3000)))[0])
    return df.compile(graph)


def speech(samples: int) -> Array:
    return np.resize(soundfile.read(ROOT / "examples" / "speech.wav", dtype="float32")[0], samples)


def windows(samples: Array, size: int, hop: int) -> Array:
    return np.lib.stride_tricks.sliding_window_view(np.pad(samples, (size - hop, 0)), size)[::hop]
