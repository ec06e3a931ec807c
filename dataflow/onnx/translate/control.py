"""Operators that own bodies."""

from __future__ import annotations

from collections.abc import Callable

from dataflow.graph.value import Value
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.registry import known, translates


@translates("If")
def _if(
    node: OnnxNode,
    condition: Value,
    *,
    then_branch: Callable[[], list[Value]],
    else_branch: Callable[[], list[Value]],
) -> list[Value]:
    return then_branch() if known("condition", condition).item() else else_branch()
