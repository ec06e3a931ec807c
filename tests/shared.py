"""Where tests find real models and speech."""

import importlib.metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
CLIP = ROOT / "examples" / "speech.wav"

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="no public models in ../shared")


def packaged_silero():
    """The model in its makers' wheel, which `make test` installs."""
    wheel = importlib.metadata.distribution("silero-vad")
    return Path(str(wheel.locate_file("silero_vad/data/silero_vad.onnx")))
