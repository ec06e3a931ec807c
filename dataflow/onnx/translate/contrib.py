"""How onnxruntime's own operators are called, and how they call the standard ones.

The onnx package has no schema for them, so a translator's signature is the schema: its positional
parameters are the inputs, and its keywords the attributes, with onnxruntime's defaults.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import attrs
import onnx

from dataflow.errors import GraphError
from dataflow.graph.node import Value
from dataflow.onnx.model import DAMAGED, OnnxNode
from dataflow.onnx.read import read_node
from dataflow.onnx.translate.registry import TRANSLATORS, unsupported

_OPSET = 20


def call_contrib(node: OnnxNode, inputs: Sequence[Value | None]) -> Sequence[Any]:
    translator, given = TRANSLATORS[node.operator], list(inputs)
    while given and given[-1] is None:
        given.pop()
    signature = inspect.signature(translator)
    try:
        bound = signature.bind(node, *given, **node.attributes)
    except TypeError as error:
        if "unexpected keyword" in str(error):
            raise unsupported(f"its attribute {str(error).rpartition(' ')[2]}") from None
        raise GraphError(f"it has {len(given)} inputs, and is {error}; {DAMAGED}") from None
    for name, value in bound.arguments.items():
        if value is None and "None" not in signature.parameters[name].annotation:
            raise GraphError(f"it lacks its input {name}; {DAMAGED}")
    made = translator(node, *given, **node.attributes)
    return [made] if isinstance(made, Value) else made  # type: ignore[return-value]


def standard_node(node: OnnxNode, operator: str, opset: int = _OPSET, **stated: Any) -> OnnxNode:
    """A node of a standard operator, with its attributes checked and their defaults filled in."""
    schema = onnx.defs.get_schema(operator, opset)
    given = {name: each for name, each in stated.items() if each is not None and each != ()}
    proto = onnx.helper.make_node(operator, ["x"] * schema.min_input, ["y"], **given)
    return read_node(proto, attrs.evolve(node.context, opset=opset, functions={}))


def standard(
    node: OnnxNode, operator: str, *inputs: Any, opset: int = _OPSET, **stated: Any
) -> Value:
    """The first output of a standard operator that is part of `node`."""
    inner, translator = standard_node(node, operator, opset, **stated), TRANSLATORS[operator]
    made = translator(inner, *inputs, **inner.attributes)
    first = made if isinstance(made, Value) else made[0]  # type: ignore[index]
    assert isinstance(first, Value)
    return first


def wants(node: OnnxNode, output: int) -> bool:
    return any(node.outputs[output : output + 1])
