"""An actor-based dataflow executor for stateful streaming models."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from dataflow.collector import collector_paused
from dataflow.errors import (
    DataflowError,
    DataflowWarning,
    DeadlockError,
    GraphError,
    InputError,
    LeftoverWarning,
    NaNWarning,
    NodeError,
    OverloadError,
    RecordingWarning,
    UsageError,
)

if TYPE_CHECKING:
    from dataflow import aio, flow, ops, signal
    from dataflow.actors.behavior import NOTHING
    from dataflow.autodiff import SGD, Adam, Tape, clip_gradients, gradients
    from dataflow.flow.python import operator
    from dataflow.graph.generic import GenericOperator, register_kernel
    from dataflow.graph.graph import Graph
    from dataflow.graph.meta import meta_operator
    from dataflow.graph.node import Node
    from dataflow.graph.value import Value
    from dataflow.onnx.export import export_onnx
    from dataflow.onnx.load import load_onnx
    from dataflow.onnx.saved import load, save
    from dataflow.program import Program, compile, open_supervisor
    from dataflow.recording.flight import FlightRecorder
    from dataflow.replaying import replay
    from dataflow.streams.codec import register_codec
    from dataflow.streams.live import Stream
    from dataflow.streams.static import StaticStream
    from dataflow.streams.supervisor import Supervisor

__all__ = [
    "NOTHING",
    "SGD",
    "Adam",
    "DataflowError",
    "DataflowWarning",
    "DeadlockError",
    "FlightRecorder",
    "GenericOperator",
    "Graph",
    "GraphError",
    "InputError",
    "LeftoverWarning",
    "NaNWarning",
    "Node",
    "NodeError",
    "OverloadError",
    "Program",
    "RecordingWarning",
    "StaticStream",
    "Stream",
    "Supervisor",
    "Tape",
    "UsageError",
    "Value",
    "aio",
    "clip_gradients",
    "compile",
    "export_onnx",
    "flow",
    "gradients",
    "load",
    "load_onnx",
    "meta_operator",
    "open_supervisor",
    "operator",
    "ops",
    "register_codec",
    "register_kernel",
    "replay",
    "save",
    "signal",
]

# Exports load on first use, so that the command starts without LLVM or ONNX.
_SUBPACKAGES = ("aio", "flow", "ops", "signal")
_HOMES = {
    "Adam": "autodiff",
    "FlightRecorder": "recording.flight",
    "GenericOperator": "graph.generic",
    "Graph": "graph.graph",
    "NOTHING": "actors.behavior",
    "Node": "graph.node",
    "Program": "program",
    "SGD": "autodiff",
    "StaticStream": "streams.static",
    "Stream": "streams.live",
    "Supervisor": "streams.supervisor",
    "Tape": "autodiff",
    "Value": "graph.value",
    "clip_gradients": "autodiff",
    "compile": "program",
    "export_onnx": "onnx.export",
    "gradients": "autodiff",
    "load": "onnx.saved",
    "load_onnx": "onnx.load",
    "meta_operator": "graph.meta",
    "open_supervisor": "program",
    "operator": "flow.python",
    "register_codec": "streams.codec",
    "register_kernel": "graph.generic",
    "replay": "replaying",
    "save": "onnx.saved",
}

if not TYPE_CHECKING:  # so that type checkers still catch a misspelt export

    def __getattr__(name: str) -> Any:
        if name in _SUBPACKAGES:
            return importlib.import_module(f"dataflow.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'dataflow' has no attribute {name!r}")
        with collector_paused():
            importlib.import_module("dataflow.ops")  # registers the operators behind `a + b`
            globals()[name] = getattr(importlib.import_module(f"dataflow.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return __all__
