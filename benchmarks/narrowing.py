"""Narrow forms of a float model, as onnxruntime's own tools make them."""

from __future__ import annotations

import importlib
import logging
from pathlib import Path

import onnx

from benchmarks import hub


def _dynamic(source: Path, target: Path) -> None:
    importlib.import_module("onnxruntime.quantization").quantize_dynamic(source, target)


def _four_bits(source: Path, target: Path) -> None:
    """Blocks of 32, with the arithmetic in int8, which is onnxruntime's fastest."""
    tools = importlib.import_module("onnxruntime.quantization.matmul_nbits_quantizer")
    tool = tools.MatMulNBitsQuantizer(
        onnx.load(source), block_size=32, is_symmetric=True, accuracy_level=4
    )
    tool.process()
    onnx.save(tool.model.model, target)


def _halves(source: Path, target: Path) -> None:
    tools = importlib.import_module("onnxruntime.transformers.float16")
    onnx.save(tools.convert_float_to_float16(onnx.load(source), keep_io_types=True), target)


_TOOLS = {"_quantized": _dynamic, "_q4": _four_bits, "_fp16": _halves}


def narrowed(source: Path, name: str, suffix: str) -> Path:
    """The file for that suffix, which is made once and kept beside the exported models."""
    target = hub.FOLDER / name / f"model{suffix}.onnx"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        logging.disable(logging.WARNING)  # the tools have a line for each node
        _TOOLS[suffix](source, partial := target.with_suffix(".partial.onnx"))
        logging.disable(logging.NOTSET)
        partial.replace(target)
    return target
