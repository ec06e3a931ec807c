"""Silero's exports through the library. tests/cli runs the step-wise ones on every clip."""

import numpy as np
import pytest
import soundfile

import dataflow as df
from tests.onnx.models import graph_of, session, silero_loop, windows
from tests.shared import CLIP, packaged_silero

AUDIO = soundfile.read(CLIP, dtype="float32", frames=40_000)[0]
WINDOWS = windows(AUDIO, 576, 512)[:72]

pytestmark = pytest.mark.parametrize("backend", ["numpy", "native"])


@pytest.mark.parametrize(("length", "cuts"), [(1, 72), (12, 6), (None, [1, 8, 40])])
def test_the_sequence_export_with_any_length(backend, length, cuts):
    path = packaged_silero().with_name("silero_vad_16k_sequence.onnx")
    zeros = np.zeros((1, 1, 128), np.float32)
    (expected,) = session(path).run(["speech_probs"], {"input": WINDOWS, "h": zeros, "c": zeros})
    graph = graph_of(df.load_onnx(path, state={"hn": "h", "cn": "c"}), input=(length, 576))
    results = df.compile(graph, backend=backend).run_static({"input": np.split(WINDOWS, cuts)})
    np.testing.assert_allclose(np.concatenate(results["speech_probs"]), expected, atol=1e-4)


def test_a_batch_of_two(backend):
    model = df.load_onnx(
        packaged_silero(),
        state={"stateN": "state"},
        constants={"sr": 16000},
        shapes={"state": (2, 2, 128)},
    )
    program = df.compile(graph_of(model, input=(2, 576)), backend=backend)
    results = program.run_static({"input": [np.stack([each, -each]) for each in WINDOWS]})
    expected = np.hstack([silero_loop(packaged_silero(), each)[:72] for each in (AUDIO, -AUDIO)])
    np.testing.assert_allclose(results["output"], expected, atol=1e-4)
