"""The large public models, which are downloaded by name into the user's own cache.

SmolLM2 is exported from its weights, in an environment that has the exporter:

    pip install torch==2.13.0 optimum-onnx==0.1.0 transformers==4.57.6 onnxscript platformdirs
    pip install ctranslate2
    python benchmarks/hub.py
"""

from __future__ import annotations

import importlib
from pathlib import Path

import platformdirs

FOLDER = platformdirs.user_cache_path("trio-dataflow-benchmarks")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CTRANSLATE2 = FOLDER / "smollm2-ctranslate2"
_FILES = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model"),
    "whisper_encoder": ("Xenova/whisper-tiny.en", "onnx/encoder_model"),
    "whisper_decoder": ("Xenova/whisper-tiny.en", "onnx/decoder_model_merged"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model"),
}


class Unavailable(Exception):
    """What a row needs is not on this machine."""


def path_of(name: str, suffix: str = "") -> Path:
    if name == "smollm2":
        if not (path := FOLDER / "smollm2" / f"model{suffix}.onnx").exists():
            raise Unavailable("SmolLM2 is not exported; benchmarks/hub.py says how")
        return path
    repository, stem = _FILES[name]
    hub = importlib.import_module("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(repository, f"{stem}{suffix}.onnx"))
    except OSError as error:
        raise Unavailable(f"{repository} could not be downloaded: {error}") from None


def _export() -> None:
    hub, exporter = map(importlib.import_module, ("huggingface_hub", "optimum.exporters.onnx"))
    weights = hub.snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    converter = importlib.import_module("ctranslate2.converters").TransformersConverter(weights)
    converter.convert(str(CTRANSLATE2), quantization="int8", force=True)
    exporter.main_export(
        weights,
        output=FOLDER / "smollm2",
        opset=18,
        task="text-generation-with-past",
        do_validation=False,
        no_post_process=True,
    )


if __name__ == "__main__":
    _export()
