"""The parts of the examples that need no download."""

import numpy as np
import pytest
import scipy.signal
import soundfile

import dataflow as df
from dataflow.signal.design import mel_filters
from examples import transcribe
from tests.running import graph_of
from tests.shared import CLIP


@pytest.mark.parametrize("length", [0, 50_001, 500_000])
def test_whispers_front_end(length):
    samples = np.resize(soundfile.read(CLIP, dtype="float32")[0], length)
    program = df.compile(graph_of(transcribe.log_mel, (None,)), "numpy")
    (features,) = program.run_static({"x": [samples]})["y"]
    clip = np.pad(samples.astype(np.float64), (0, 480_000))[:480_000]
    spectra = scipy.signal.stft(clip, nperseg=400, noverlap=240, boundary="even")[2][:, :3000] * 200
    power = mel_filters(16_000, 400, 80, 0, 8000, "slaney").T @ abs(spectra) ** 2
    bels = np.log10(np.maximum(power, 1e-10))
    np.testing.assert_allclose(features[0], np.maximum(bels, bels.max() - 8) / 4 + 1, atol=1e-4)
