"""The public streaming models, against a loop around onnxruntime."""

import functools

import numpy as np
import pytest
import soundfile

import dataflow as df
from dataflow.program import plan_of
from tests.onnx.models import graph_of, session, windows
from tests.shared import CLIP, PUBLIC_MODELS, needs_shared, public_model

STEPS = 200

pytestmark = [needs_shared, pytest.mark.parametrize("name", PUBLIC_MODELS)]


def load(name, state):
    entry = public_model(name)
    return df.load_onnx(entry["file"], state=state, constants=entry["constants"])


def tokens_for(name):
    speech = soundfile.read(CLIP, dtype="float32")[0]
    if name == "dtln_1":
        rows = abs(np.fft.rfft(windows(speech, 512, 128)))
    elif name == "dtln_2":
        masks = expected_from("dtln_1")[:, 0, 0]
        rows = np.fft.irfft(np.fft.rfft(windows(speech, 512, 128)[:STEPS]) * masks)
    elif name == "gtcrn":
        spectra = np.fft.rfft(windows(speech, 512, 256) * np.sqrt(np.hanning(513)[:-1]))
        rows = np.stack([spectra.real, spectra.imag], -1)
    elif name == "b2w_policy":
        rows = np.random.default_rng(0).standard_normal((STEPS, 60))
    else:
        rows = windows(speech, *((576, 512) if "silero" in name else (256, 256)))
    return list(rows[:STEPS].astype(np.float32).reshape(STEPS, *public_model(name)["shape"]))


@functools.cache
def expected_from(name):
    entry = public_model(name)
    oracle = session(entry["file"])
    shapes = {
        i.name: [n if isinstance(n, int) else 1 for n in i.shape] for i in oracle.get_inputs()
    }
    feeds = {port: np.zeros(shapes[port], np.float32) for port in entry["state"].values()}
    feeds |= {port: np.array(value) for port, value in entry["constants"].items()}
    found = []
    for token in tokens_for(name):
        y, *state = oracle.run([entry["output"], *entry["state"]], {**feeds, entry["input"]: token})
        feeds.update(zip(entry["state"].values(), state, strict=True))
        found.append(y)
    return np.stack(found)


def test_its_state_is_found(name):
    assert load(name, "auto").state == public_model(name)["state"]


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_it_agrees_with_onnxruntime(name, backend):
    entry, expected = public_model(name), expected_from(name)
    graph = graph_of(load(name, entry["state"]), **{entry["input"]: entry["shape"]})
    program = df.compile(graph, backend)
    found = np.stack(program.run_static({entry["input"]: tokens_for(name)})[entry["output"]])
    assert found.shape == expected.shape
    assert abs(found - expected).max() <= 1e-4 * abs(expected).max()
    if backend == "native":
        assert len(plan_of(program).units) == 1
