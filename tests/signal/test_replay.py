"""A recording of resample -> denoise -> Silero replays on what looks like an older processor."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

from dataflow.cli import main
from dataflow.signal.pcm import to_bytes
from tests.shared import CLIP, ROOT, SHARED, needs_shared, packaged_silero

CALL = """
import dataflow as df
from dataflow import ops, signal

def graph():
    graph = df.Graph("call")
    narrow = signal.decode_pcm(graph.input("packets", dtype=bytes), "mulaw")
    hum = [0.98, -1.96, 0.98, 1, -1.956, 0.957]
    audio = signal.biquad(signal.resample(narrow, 8000, 16000), hum)
    shape = dict(size=512, hop=256, window="sqrt_hann", center=True)
    spectrum = signal.stft(audio, **shape)
    clean = signal.istft({denoised}, like=audio, **shape)
    silero = df.load_onnx({silero!r}, state="auto", constants=dict(sr=16000))
    graph.output("clean", clean)
    graph.output("features", signal.log_mel(spectrum, 16000))
    graph.output("speech", silero(signal.frame(clean, 576, 512)[None]))
    return graph
"""
GATE = "spectrum * ops.tanh(signal.magnitude(spectrum))[:, None]"
GTCRN = (
    f"df.load_onnx({str(SHARED / 'models/gtcrn/gtcrn.onnx')!r}, state='auto')"
    "(spectrum[None, :, None])[0, :, 0]"
)
REPLAY = """
import runpy
import dataflow as df
from numpy._core._multiarray_umath import __cpu_dispatch__, __cpu_features__

assert not any(__cpu_features__[name] for name in __cpu_dispatch__)
report = df.replay("call.mcap", df.compile(runpy.run_path("call.py")["graph"]()))
assert report.matches, report.divergence
print(len(report.outputs["speech"]))
"""


def lowered_features():
    """No SIMD beyond NumPy's baseline, OpenBLAS's oldest kernels, and glibc's plain libm."""
    dispatched = np._core._multiarray_umath.__cpu_dispatch__
    return {
        "NPY_DISABLE_CPU_FEATURES": " ".join(dispatched),
        "OPENBLAS_CORETYPE": "NEHALEM" if os.uname().machine == "x86_64" else "ARMV8",
        "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2,-FMA,-AVX512F",
    }


@pytest.mark.parametrize(
    "denoised", [pytest.param(GATE, id="gate"), pytest.param(GTCRN, id="gtcrn", marks=needs_shared)]
)
def test_it_replays_bit_for_bit(tmp_path, monkeypatch, denoised):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("call.py").write_text(CALL.format(denoised=denoised, silero=str(packaged_silero())))
    Path("call.ul").write_bytes(to_bytes(soundfile.read(CLIP)[0][: 94 * 512 : 2], "mulaw"))
    assert main(["run", "call.py:graph", "call.ul", "--record", "call.mcap", "-o", "out.npz"]) == 0
    with np.load("out.npz") as results:
        assert results["speech"].max() > 0.9

    environment = {**os.environ, **lowered_features(), "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", REPLAY], env=environment, capture_output=True)
    assert (done.stderr.decode(), done.stdout) == ("", b"94\n")
