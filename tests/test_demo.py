"""The example that `make demo` runs."""

import re
import runpy
import sys

import numpy as np
import pytest
import soundfile
import soxr

from tests.shared import CLIP, ROOT


@pytest.fixture
def demo(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["demo", *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / "speech_segments.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def phrases(path):
    """The clip is synthetic, so its phrases are simply where it is not silent."""
    audio, rate = soundfile.read(path)
    loud = np.flatnonzero(np.abs(audio) > 0.01) / rate
    return [(run[0], run[-1]) for run in np.split(loud, np.flatnonzero(np.diff(loud) > 0.4) + 1)]


def times(printed):
    return np.array(re.findall(r"([\d.]+) s to +([\d.]+) s", printed), float)


def test_it_finds_each_phrase(demo):
    found = times(demo())
    assert len(found) == 3
    np.testing.assert_allclose(found, phrases(CLIP), atol=0.2)


def test_silence_has_no_speech(demo, tmp_path):
    soundfile.write(tmp_path / "quiet.wav", np.zeros(8000), 16000)
    assert demo(tmp_path / "quiet.wav") == "Speech in quiet.wav (0.50 s): none\n"


@pytest.mark.parametrize(("rate", "channels"), [(44100, 1), (8000, 2)])
def test_other_rates_and_channels_give_the_same_phrases(demo, tmp_path, rate, channels):
    audio = soxr.resample(soundfile.read(CLIP)[0], 16000, rate)
    soundfile.write(tmp_path / "other.flac", np.stack([audio] * channels, axis=1), rate)
    np.testing.assert_allclose(times(demo(tmp_path / "other.flac")), phrases(CLIP), atol=0.2)


def test_files_that_are_missing_or_not_audio(demo, tmp_path):
    with pytest.raises(SystemExit, match="No such file"):
        demo(tmp_path / "missing.wav")
    with pytest.raises(SystemExit, match="Format not recognised"):
        demo(__file__)
