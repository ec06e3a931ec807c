"""An actor-based dataflow executor for stateful streaming models."""

import importlib
import sys

import lazy_loader

from dataflow.gc_pause import gc_paused

# The names in __init__.pyi load on first use, so that the command starts without LLVM or ONNX.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    with gc_paused():
        export = _load(name)
        if "dataflow.graph.node" in sys.modules:
            importlib.import_module("dataflow.ops")  # registers the operators behind `a + b`
    return export
