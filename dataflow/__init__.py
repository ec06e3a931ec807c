"""An actor-based dataflow executor for stateful streaming models."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from dataflow.errors import (
    DataflowError,
    DataflowWarning,
    DeadlockError,
    GraphError,
    InputError,
    LeftoverWarning,
    NodeError,
    UsageError,
)

if TYPE_CHECKING:
    from dataflow import flow, ops, signal
    from dataflow.flow.python import operator
    from dataflow.graph.graph import Graph
    from dataflow.graph.meta import meta_operator
    from dataflow.graph.value import Value
    from dataflow.onnx.load import load_onnx
    from dataflow.program import Program, Supervisor, compile, open_supervisor
    from dataflow.streams.live import Stream
    from dataflow.streams.static import StaticStream

__all__ = [
    "DataflowError",
    "DataflowWarning",
    "DeadlockError",
    "Graph",
    "GraphError",
    "InputError",
    "LeftoverWarning",
    "NodeError",
    "Program",
    "StaticStream",
    "Stream",
    "Supervisor",
    "UsageError",
    "Value",
    "compile",
    "flow",
    "load_onnx",
    "meta_operator",
    "open_supervisor",
    "operator",
    "ops",
    "signal",
]

# Exports load on first use, so that the command starts without LLVM or ONNX.
_SUBPACKAGES = ("flow", "ops", "signal")
_HOMES = {
    "GenericOperator": "graph.generic",
    "Graph": "graph.graph",
    "Program": "program",
    "StaticStream": "streams.static",
    "Stream": "streams.live",
    "Supervisor": "program",
    "Value": "graph.value",
    "compile": "program",
    "export_onnx": "onnx.export",
    "load": "onnx.saved",
    "load_onnx": "onnx.load",
    "meta_operator": "graph.meta",
    "open_supervisor": "program",
    "operator": "flow.python",
    "register_kernel": "graph.generic",
    "save": "onnx.saved",
}

if not TYPE_CHECKING:  # so that type checkers still catch a misspelt export

    def __getattr__(name: str) -> Any:
        if name in _SUBPACKAGES:
            return importlib.import_module(f"dataflow.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'dataflow' has no attribute {name!r}")
        importlib.import_module("dataflow.ops")  # registers the operators behind `a + b`
        globals()[name] = getattr(importlib.import_module(f"dataflow.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return __all__
