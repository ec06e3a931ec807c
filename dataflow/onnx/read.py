"""From a file to a `Model`, refusing what is damaged, inconsistent or unknown."""

from __future__ import annotations

import graphlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from dataflow.errors import GraphError, choices
from dataflow.graph.types import Array, TokenType
from dataflow.onnx.model import Body, Model, OnnxNode, Port, known_as, numpy_dtype

OLDEST_OPSET = 9
_STANDARD_DOMAINS = ("", "ai.onnx")
_DAMAGED = "export or download the model again"


def read_model(path: str, operators: Collection[str]) -> Model:
    """Read a model that may use the standard `operators`."""
    try:
        proto = _parse(path)
        _check_operators(proto.graph, operators)
        body = _body(proto.graph, _opset(proto))
        inputs = {port.name: _port(port) for port in proto.graph.input}
        outputs = {port.name: _port(port) for port in proto.graph.output}
        if undefined := [name for name in body.captures if name not in inputs]:
            raise GraphError(f"it reads {undefined}, which nothing in it makes; {_DAMAGED}")
    except GraphError as error:
        raise GraphError(f"model {path!r}: {error}") from None
    except (TypeError, ValueError) as error:
        raise GraphError(f"model {path!r}: it is damaged ({error}); {_DAMAGED}") from error
    return Model(path, inputs, outputs, body)


def _parse(path: str) -> onnx.ModelProto:
    try:
        size = Path(path).stat().st_size
        proto = onnx.load(path, format="protobuf")
    except OSError as error:
        raise GraphError(f"cannot read it: {error.strerror or error}; check the path") from None
    except onnx.checker.ValidationError as error:
        raise GraphError(f"cannot read its external data: {error}") from None
    except DecodeError:
        proto = onnx.ModelProto()
    if size == 0:
        raise GraphError(f"expected an ONNX model, got an empty file; {_DAMAGED}")
    if not proto.graph.output or not proto.opset_import:
        raise GraphError(
            f"expected an ONNX model, but its {size:,} bytes are truncated or in another format; "
            f"check the path, or {_DAMAGED}"
        )
    return proto


def _opset(proto: onnx.ModelProto) -> int:
    versions = [each.version for each in proto.opset_import if each.domain in _STANDARD_DOMAINS]
    opset: int = max(versions, default=0)
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opset <= newest:
        raise GraphError(
            f"expected an opset from {OLDEST_OPSET} to {newest}, got {opset}; "
            "export the model for one of those"
        )
    return opset


def _check_operators(graph: onnx.GraphProto, operators: Collection[str]) -> None:
    unknown: dict[str, str] = {}
    for node in _all_nodes(graph):
        standard = node.domain in _STANDARD_DOMAINS
        operator = str(node.op_type) if standard else f"{node.domain}.{node.op_type}"
        if operator not in operators:
            unknown.setdefault(operator, known_as(node.name, node.output))
    if unknown:
        listed = ", ".join(f"{name} (node {node!r})" for name, node in sorted(unknown.items()))
        raise GraphError(
            f"it uses unsupported operators: {listed}; export it without them, or run that part "
            "in a @df.operator function"
        )


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from _all_nodes(attribute.g)


def _port(port: onnx.ValueInfoProto) -> Port:
    if not port.type.HasField("tensor_type"):
        kind = port.type.WhichOneof("value") or "no type"
        raise GraphError(f"port {port.name!r}: expected a tensor, got {kind}; export it as one")
    tensor = port.type.tensor_type
    dims = tensor.shape.dim
    # Some exporters write -1 for a dimension that varies.
    shape = [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in dims]
    return Port(
        TokenType(
            tuple(shape) if tensor.HasField("shape") else None, numpy_dtype(tensor.elem_type)
        ),
        {axis: dim.dim_param for axis, dim in enumerate(dims) if dim.dim_param},
    )


def _body(graph: onnx.GraphProto, opset: int) -> Body:
    if graph.sparse_initializer:
        raise GraphError("sparse weights are not supported; export the model with dense ones")
    weights = {tensor.name: _array(tensor) for tensor in graph.initializer}
    outputs = tuple(port.name for port in graph.output)
    given = {*weights, *(port.name for port in graph.input)}
    makers = _makers([_node(node, opset) for node in graph.node], given)
    nodes = _needed(_in_order(makers), outputs)
    read = dict.fromkeys([*(name for node in nodes for name in node.reads), *outputs])
    captures = tuple(name for name in read if name not in makers and name not in weights)
    return Body(nodes, weights, outputs, captures)


def _makers(nodes: Iterable[OnnxNode], given: Collection[str]) -> dict[str, OnnxNode]:
    makers: dict[str, OnnxNode] = {}
    for node in nodes:
        for name in filter(None, node.outputs):
            if name in makers or name in given:
                raise GraphError(f"{node} makes {name!r}, which is already defined; {_DAMAGED}")
            makers[name] = node
    return makers


def _in_order(makers: Mapping[str, OnnxNode]) -> list[OnnxNode]:
    sources = {n: [makers[name] for name in n.reads if name in makers] for n in makers.values()}
    try:
        return list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        raise GraphError(
            f"its nodes form a cycle: {' -> '.join(map(str, error.args[1]))}; cut the cycle into "
            "an output and an input, and join them with state={output: input}"
        ) from None


def _needed(ordered: Sequence[OnnxNode], outputs: Iterable[str]) -> tuple[OnnxNode, ...]:
    wanted, needed = set(outputs), []
    for node in reversed(ordered):
        if not wanted.isdisjoint(node.outputs):
            needed.append(node)
            wanted.update(node.reads)
    return tuple(reversed(needed))


def _node(proto: onnx.NodeProto, opset: int) -> OnnxNode:
    try:
        if not onnx.defs.has(proto.op_type, opset):
            raise GraphError(f"opset {opset} has no such operator; {_DAMAGED}")
        schema = onnx.defs.get_schema(proto.op_type, opset)
        _check_ports(proto, schema)
        attributes = _attributes(proto, schema, opset)
    except GraphError as error:
        name = known_as(proto.name, proto.output)
        raise GraphError(f"{proto.op_type} node {name!r}: {error}") from None
    return OnnxNode(proto.name, schema, tuple(proto.input), tuple(proto.output), attributes)


def _check_ports(proto: onnx.NodeProto, schema: onnx.defs.OpSchema) -> None:
    if not (
        schema.min_input <= len(proto.input) <= schema.max_input
        and schema.min_output <= len(proto.output) <= schema.max_output
        and all(proto.input[: schema.min_input])
    ):
        raise GraphError(
            f"expected the ports {[port.name for port in schema.inputs]} -> "
            f"{[port.name for port in schema.outputs]}, got {list(proto.input)} -> "
            f"{list(proto.output)}; {_DAMAGED}"
        )


def _attributes(proto: onnx.NodeProto, schema: onnx.defs.OpSchema, opset: int) -> dict[str, Any]:
    declared = schema.attributes
    given = {name: each.default_value for name, each in declared.items() if each.default_value.type}
    for attribute in proto.attribute:
        name = attribute.name
        if name not in declared:
            raise GraphError(
                f"it has no attribute {name!r} in opset {opset}; {choices(name, declared)}"
            )
        expected: Any = declared[name].type  # an enum, which onnx's stubs leave opaque
        if attribute.type != int(expected):
            raise GraphError(f"attribute {name!r} must be {expected.name}; {_DAMAGED}")
        given[name] = attribute
    if missing := [name for name, each in declared.items() if each.required and name not in given]:
        raise GraphError(f"it lacks the attributes {missing}; {_DAMAGED}")
    return {name: _plain(onnx.helper.get_attribute_value(a), opset) for name, a in given.items()}


def _plain(attribute: Any, opset: int) -> Any:
    match attribute:
        case onnx.GraphProto():
            return _body(attribute, opset)
        case onnx.TensorProto():
            return _array(attribute)
        case bytes():
            return attribute.decode()
        case list():
            return tuple(_plain(each, opset) for each in attribute)
    return attribute


def _array(tensor: onnx.TensorProto) -> Array:
    numpy_dtype(tensor.data_type)
    return onnx.numpy_helper.to_array(tensor)
