"""Silero through the command, against an onnxruntime loop."""

import functools

import numpy as np
import pytest
import soundfile

from tests.onnx.models import session, silero_loop, windows
from tests.shared import CLIP, SHARED, needs_shared, packaged_silero

OPTIONS = {
    16000: "--frame 576 --hop 512 --state stateN:state --set sr=16000",
    8000: "--frame 288 --hop 256 --state stateN:state --set sr=8000",
}
RUNS = [pytest.param(packaged_silero(), CLIP, id="packaged")] + [
    pytest.param(
        SHARED / "models" / export / "silero_vad.onnx",
        SHARED / "audio" / f"{clip}.wav",
        id=f"{export}-{clip}",
        marks=needs_shared,
    )
    for export in ("silero", "silero_branching")
    for clip in ("198-209-0000", "3436-172162-0000")
]


@functools.cache
def audio_at(clip, rate):
    audio = soundfile.read(clip, dtype="float32")[0]
    return audio if rate == 16000 else (audio[:-1:2] + audio[1::2]) / 2


@functools.cache
def expected(model, clip, rate):
    speech = silero_loop(model, audio_at(clip, rate), rate)
    assert speech.min() < 0.1 < 0.9 < speech.max()
    return speech


@pytest.mark.parametrize("scheduler", ["actors", "static"])
@pytest.mark.parametrize("backend", ["native", "numpy"])
@pytest.mark.parametrize("rate", OPTIONS)
@pytest.mark.parametrize(("model", "clip"), RUNS)
def test_one_probability_per_window(succeeds, model, clip, rate, backend, scheduler):
    soundfile.write("slow.wav", audio_at(clip, 8000), 8000, "FLOAT")
    line = f"run {OPTIONS[rate]} --backend {backend} --scheduler {scheduler} -o speech.npy"
    assert succeeds(line, model, clip if rate == 16000 else "slow.wav") == ""
    wanted = expected(model, clip, rate)
    np.testing.assert_allclose(np.load("speech.npy"), wanted, rtol=0, atol=1e-4, strict=True)


def test_audio_samples_and_rows_give_the_same_bits(succeeds):
    audio = audio_at(CLIP, 16000)
    np.save("samples.npy", audio.astype(np.float64))
    np.save("rows.npy", windows(audio, 576, 512))
    succeeds(f"run {OPTIONS[16000]} -o out", packaged_silero(), CLIP, "samples.npy")
    succeeds("run --state stateN:state --set sr=16000 -o out", packaged_silero(), "input=rows.npy")
    for stem in ("samples", "rows"):
        with np.load("out/speech.npz") as first, np.load(f"out/{stem}.npz") as other:
            np.testing.assert_array_equal(other["output"], first["output"], strict=True)


def test_the_sequence_export(succeeds):
    model = packaged_silero().with_name("silero_vad_16k_sequence.onnx")
    succeeds("run --frame 576 --hop 512 --state hn:h --state cn:c -o speech.npy", model, CLIP)
    zeros = np.zeros((1, 1, 128), np.float32)
    feeds = {"input": windows(audio_at(CLIP, 16000), 576, 512), "h": zeros, "c": zeros}
    (wanted,) = session(model).run(["speech_probs"], feeds)
    np.testing.assert_allclose(np.load("speech.npy"), wanted[:, None], atol=1e-4, strict=True)


def test_show_hints_at_the_options_that_a_bare_model_needs(succeeds):
    hint = succeeds("show", packaged_silero()).partition("No report yet")[2]
    assert "--frame N" in hint
    assert "try --state stateN:state --set sr=VALUE" in hint
    assert "Conv" not in hint
    assert "Conv node" in succeeds("show --frame 100 --set sr=16000", packaged_silero())
    assert "Static schedule" in succeeds(f"show {OPTIONS[16000]}", packaged_silero())


def test_unwired_inputs_get_a_suggestion(fails):
    message = fails("run --frame 576 -o speech.npy", packaged_silero(), CLIP)
    assert "`--state stateN:state --set sr=VALUE`" in message
