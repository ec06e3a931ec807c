"""Where tests find real models and speech."""

import functools
import importlib.metadata
import json
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
CLIP = ROOT / "examples" / "speech.wav"

needs_shared = pytest.mark.needs_shared
"""Without the folder, such a test is skipped, or fails if CI is set: see conftest.py."""

PUBLIC_MODELS = [
    "silero_vad",
    "silero_vad_16k_sequence",
    "silero_vad_repo",
    "dtln_1",
    "dtln_2",
    "gtcrn",
    "fastenhancer_t",
    "b2w_policy",
]
"""Named here, so that the same tests are collected with the folder and without it."""


@functools.cache
def public_model(name):
    """Its entry in the folder's listing, with the whole path of its file."""
    listing = SHARED / "models" / "models.json"
    (entry,) = (each for each in json.loads(listing.read_text()) if each["name"] == name)
    return entry | {"file": listing.parent / entry["file"]}


def packaged_silero():
    """The model in its makers' wheel, which `make test` installs."""
    wheel = importlib.metadata.distribution("silero-vad")
    return Path(str(wheel.locate_file("silero_vad/data/silero_vad.onnx")))
