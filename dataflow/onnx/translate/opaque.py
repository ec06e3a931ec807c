"""Nodes that import cannot see into, and where their types come from."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from dataflow.graph import generic
from dataflow.graph.node import Value
from dataflow.graph.types import TokenType
from dataflow.onnx.functions import present_only
from dataflow.onnx.limits import Unsupported
from dataflow.onnx.model import OnnxNode, token_type, type_proto
from dataflow.onnx.translate.registry import unsupported

_LARGEST_HINT = 64
"""Constant inputs up to this size are shapes and axes, which help ONNX's inference."""


def inferred_types(node: OnnxNode, inputs: Sequence[Value | None]) -> list[TokenType]:
    """What ONNX's own inference makes of a standard node's outputs."""
    if node.operator == "ConvTranspose" and inputs[0] is not None:  # it may drop the spatial axes
        shape = inputs[0].type.shape
        return [TokenType(shape and (shape[0], *[None] * len(shape[1:])), inputs[0].dtype)]
    proto = present_only(node, inputs)
    values = {name: x for name, x in zip(proto.input, inputs, strict=True) if x is not None}
    data = {
        name: onnx.numpy_helper.from_array(x.known)
        for name, x in values.items()
        if x.known is not None
        and x.known.size <= _LARGEST_HINT
        and (x.known.any() or node.operator != "TopK")  # inference takes a K of 0 for an error
    }
    types = {name: type_proto(x.type) for name, x in values.items()}
    opsets = [onnx.helper.make_opsetid("", node.context.opset)]
    try:
        found = onnx.shape_inference.infer_node_outputs(
            node.schema, proto, types, data, None, opsets
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ValueError(error) from None
    return [_or_like(found.get(name), inputs) for name in proto.output]


def _or_like(declared: onnx.TypeProto | None, inputs: Sequence[Value | None]) -> TokenType:
    """Where nothing is known, any shape of the first input's dtype."""
    if declared is not None and (type_ := token_type(declared)).is_array:
        return type_
    return TokenType(None, next((x.dtype for x in inputs if x is not None), np.dtype(np.float32)))


def generic_node(node: OnnxNode, inputs: Sequence[Value | None]) -> Sequence[Value]:
    """An operator for which the user registers a kernel. The file may say what it gives."""
    if node.bodies:
        raise unsupported("an unknown operator with a graph as an attribute")
    if not any(each is not None for each in inputs):
        raise Unsupported(
            "it is not a supported operator, and has no input to set the pace of a kernel; "
            "export the model with its result as an input"
        )
    if node.standard is None:
        types = [_or_like(node.context.declared.get(name), inputs) for name in node.outputs]
    else:
        types = inferred_types(node, inputs)
    ports = {f"input{place}": x for place, x in enumerate(inputs)}
    given = {port: x for port, x in ports.items() if x is not None}
    declaration = {
        "type_name": node.operator,
        "inputs": tuple(ports),
        "parameters": (),
        "optional": tuple(port for port in ports if port not in given),
        "outputs": tuple(f"output{place}" for place in range(len(types))),
        "attributes": node.attributes,
        "given": tuple(given),
        "types": types,
    }
    return generic.restore(declaration, list(given.values()), None).outputs
