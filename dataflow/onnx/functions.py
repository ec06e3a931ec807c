"""The body that a node stands for: one of the file's functions, or its schema's own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import onnx

from dataflow.errors import GraphError
from dataflow.graph.types import TokenType
from dataflow.onnx.model import DAMAGED, Context, ModelBody, OnnxNode, type_proto
from dataflow.onnx.parse import subgraphs
from dataflow.onnx.read import read_body, standard_opset


def has_function(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def function_body(node: OnnxNode, types: Sequence[TokenType | None]) -> ModelBody | None:
    """With the node's attributes put in. A schema's body depends on `types`, and may not exist."""
    if node.standard is None:
        function = node.context.functions[node.operator]
        defaults = {each.name: each for each in function.attribute_proto}
        opset = standard_opset(function.opset_import) or node.context.opset
        context = attrs.evolve(node.context, opset=opset, declared={})
    else:
        function, opset = _schema_function(node, types)
        if not function.output:
            return None
        stated = node.standard.attributes.items()
        defaults = {name: each.default_value for name, each in stated if each.default_value.type}
        context = Context(opset)
    if len(node.inputs) > len(function.input):
        raise GraphError(
            f"expected the inputs {list(function.input)}, got {node.inputs}; {DAMAGED}"
        )
    graph = onnx.GraphProto(
        node=function.node,
        input=[onnx.ValueInfoProto(name=name) for name in function.input],
        output=[
            onnx.ValueInfoProto(name=name)
            for name, wanted in zip(function.output, node.outputs, strict=False)
            if wanted
        ],
        value_info=function.value_info,
    )
    _put_in(graph.node, defaults | {each.name: each for each in node.proto.attribute})
    body = read_body(graph, context)
    if body.captures:
        raise GraphError(f"its function reads {list(body.captures)}, which it lacks; {DAMAGED}")
    return body


def _schema_function(
    node: OnnxNode, types: Sequence[TokenType | None]
) -> tuple[onnx.FunctionProto, int]:
    """The version of the body that is written for the opset nearest to the node's."""
    schema: Any = node.schema  # onnx's stubs leave these members out
    shaped = schema.context_dependent_function_opset_versions
    versions = shaped or schema.function_opset_versions
    opset = max((each for each in versions if each <= node.context.opset), default=min(versions))
    if shaped:
        protos = [b"" if each is None else type_proto(each).SerializeToString() for each in types]
        text = schema.get_context_dependent_function_with_opset_version(
            opset, present_only(node, types).SerializeToString(), protos
        )
    else:
        text = schema.get_function_with_opset_version(opset)
    function = onnx.FunctionProto.FromString(text)
    return function, standard_opset(function.opset_import) or opset


def present_only(node: OnnxNode, given: Sequence[object]) -> onnx.NodeProto:
    """The node with its inputs named by place, less those that the function around it lacks."""
    proto = onnx.NodeProto()
    proto.CopyFrom(node.proto)
    proto.input[:] = ["" if each is None else f"input{n}" for n, each in enumerate(given)]
    proto.output[:] = [name and f"output{n}" for n, name in enumerate(node.outputs)]
    return proto


def _put_in(nodes: Iterable[onnx.NodeProto], given: Mapping[str, onnx.AttributeProto]) -> None:
    for node in nodes:
        for graph in subgraphs(node):
            _put_in(graph.node, given)
        for attribute in [each for each in node.attribute if each.ref_attr_name]:
            name = attribute.name
            if attribute.ref_attr_name in given:
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            else:
                node.attribute.remove(attribute)
