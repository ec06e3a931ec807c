"""The examples on the public models, against their makers' output or an onnxruntime loop."""

import csv
import runpy
import sys

import numpy as np
import pytest
import soundfile

from dataflow.cli import main
from tests.onnx.models import session
from tests.shared import ROOT, SHARED, needs_shared

pytestmark = needs_shared
MODELS = SHARED / "models"
MIX = MODELS / "gtcrn" / "mix.wav"


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")

    return run


def read(path):
    return soundfile.read(path, dtype="float32")[0]


def test_gtcrn_gives_its_makers_output(example, monkeypatch, tmp_path):
    example("denoise.py", MIX, "clean.wav", MODELS / "gtcrn" / "gtcrn.onnx")
    clean, theirs = read("clean.wav"), read(MODELS / "gtcrn" / "enh.wav")
    assert (len(clean), len(theirs)) == (len(read(MIX)), 156_160)
    np.testing.assert_allclose(clean[: len(theirs)], theirs, rtol=0, atol=2e-4)

    monkeypatch.chdir(MODELS / "gtcrn")
    monkeypatch.setattr(sys, "path", [*sys.path])
    graph = f"{ROOT / 'examples' / 'denoise.py'}:gtcrn"
    assert main(["run", graph, str(MIX), "-o", str(tmp_path / "again.wav")]) == 0
    np.testing.assert_array_equal(read(tmp_path / "again.wav"), clean)


def test_dtln_agrees_with_a_plain_loop(example):
    paths = [MODELS / "dtln" / f"model_{stage}.onnx" for stage in (1, 2)]
    noisy = read(MIX)[16_000:40_001]
    soundfile.write("noisy.wav", noisy, 16_000, "FLOAT")
    example("denoise.py", "noisy.wav", "clean.wav", *paths)

    masker, refiner = map(session, paths)
    first = second = np.zeros((1, 2, 128, 2), np.float32)
    padded = np.pad(noisy, (384, 512))
    expected = np.zeros_like(padded)
    for start in range(0, len(noisy) + 384, 128):
        spectrum = np.fft.rfft(padded[start : start + 512])[None, None]
        mask, first = masker.run(None, {"input_2": abs(spectrum), "input_3": first})
        feeds = {"input_4": np.fft.irfft(spectrum * mask), "input_5": second}
        block, second = refiner.run(None, feeds)
        expected[start : start + 512] += block[0, 0]
    np.testing.assert_allclose(read("clean.wav"), expected[384:-512], rtol=0, atol=1e-4)


def test_the_policy_starts_each_episode_afresh(example, capsys):
    path = MODELS / "b2w_policy" / "policy_force_new.onnx"
    episodes = np.random.default_rng(0).normal(0, 0.3, (2, 20, 60)).astype(np.float32)
    policy, expected = session(path), []
    with open("log.csv", "w", newline="") as file:
        log = csv.writer(file)
        log.writerow(["episode", "time", *(f"o{n}" for n in range(60))])
        for episode, rows in enumerate(episodes):
            h = c = np.zeros(policy.get_inputs()[1].shape, np.float32)
            for step, row in enumerate(rows):
                feeds = {"obs": row[None], "h_in": h, "c_in": c}
                actions, h, c = policy.run(["actions", "h_out", "c_out"], feeds)
                log.writerow([episode, step / 50, *row])
                expected.append([episode, step / 50, *actions[0]])

    example("robot_policy.py", path, "log.csv")
    printed = capsys.readouterr().out.splitlines()
    np.testing.assert_allclose(np.loadtxt(printed[1:], delimiter=","), expected, atol=1e-4)
    options = "log.csv --state auto --group-by episode --keep time --format csv"
    assert main(["run", str(path), *options.split()]) == 0
    assert capsys.readouterr().out.splitlines() == printed
