"""The examples' public models, from their makers. Each is downloaded once, with a progress bar."""

import importlib.metadata
import json
import shutil
import tempfile
from pathlib import Path

import onnx
import safetensors.numpy
from huggingface_hub import cached_assets_path, hf_hub_download

from examples import llama_onnx

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PIPER, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def silero() -> Path:
    """Importing silero_vad needs torch, so only look up its model file."""
    wheel = importlib.metadata.distribution("silero-vad")
    return Path(str(wheel.locate_file("silero_vad/data/silero_vad.onnx")))


def smollm2() -> Path:
    """A folder with model.onnx, config.json and tokenizer.json."""
    folder = cached_assets_path("trio-dataflow", SMOLLM2) / "onnx"
    if not folder.exists():
        # It takes its name only once it is whole.
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (draft := Path(scratch, "onnx")).mkdir()
            for name in "config.json", "tokenizer.json":
                shutil.copy(hf_hub_download(SMOLLM2, name), draft / name)
            config = json.loads((draft / "config.json").read_text())
            weights = safetensors.numpy.load_file(hf_hub_download(SMOLLM2, "model.safetensors"))
            onnx.save(llama_onnx.to_onnx(config, weights), draft / "model.onnx")
            draft.rename(folder)
    return folder


def piper() -> tuple[Path, Path]:
    """A voice's model, and its settings."""
    return Path(hf_hub_download(PIPER, VOICE)), Path(hf_hub_download(PIPER, f"{VOICE}.json"))
