"""From a protobuf to a `ModelFile`, refusing what is inconsistent."""

from __future__ import annotations

import functools
import graphlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import onnx

from dataflow.errors import GraphError, choices
from dataflow.gc_pause import gc_paused
from dataflow.graph.types import Array
from dataflow.onnx import limits
from dataflow.onnx.content import Content
from dataflow.onnx.model import (
    DAMAGED,
    PACKED,
    SAVED_DOMAIN,
    STANDARD_DOMAINS,
    Context,
    ModelBody,
    ModelFile,
    OnnxNode,
    PackedTensor,
    blaming,
    is_numeric,
    known_as,
    numpy_dtype,
    operator_name,
    token_type,
)
from dataflow.onnx.parse import check_extent, load_external_data, parse
from dataflow.onnx.ports import ModelPort

OLDEST_OPSET = 9
_ANTICIPATED = {"LayerNormalization": 17}
"""onnxruntime's optimiser writes these into models of any opset. ONNX has them from this one."""
_TIED_DOMAINS = ("com.microsoft.nchwc", "com.ms.internal.nhwc")
_TIED = ("EPContext", "MatMulFpQ4", "Nhwc", "QOrdered", "QuantizeWithOrder", "DequantizeWithOrder")


def read_model(source: Content | onnx.ModelProto, weights: str | None = None) -> ModelFile:
    content = source if isinstance(source, Content) else None
    name, large = (
        (source.name, source.tensors) if isinstance(source, Content) else (source.graph.name, {})
    )
    with gc_paused(), blaming(f"model {name!r}"):
        proto = parse(source.skeleton) if isinstance(source, Content) else source
        if any(each.domain == SAVED_DOMAIN for each in proto.opset_import):
            raise GraphError("it is a saved graph, and not a plain model; open it with df.load")
        if not proto.graph.output:
            raise GraphError(f"it has no outputs; {DAMAGED}")
        check_extent(proto)
        load_external_data(proto, content)
        inputs = {port.name: _port(port) for port in proto.graph.input}
        outputs = {port.name: _port(port) for port in proto.graph.output}
        if untyped := [name for name, port in inputs.items() if not port.type.is_array]:
            raise GraphError(f"its inputs {untyped} have no type; {DAMAGED}")
        functions = {operator_name(f.domain, f.name, f.overload): f for f in proto.functions}
        context = Context(
            standard_opset(proto.opset_import), functions, large=large, weights=weights
        )
        body = read_body(proto.graph, context)
        if body.captures:
            raise GraphError(
                f"it reads {list(body.captures)}, which nothing in it makes; {DAMAGED}"
            )
    return ModelFile(name, inputs, outputs, body, proto, large)


def standard_opset(imports: Iterable[onnx.OperatorSetIdProto]) -> int:
    return max((each.version for each in imports if each.domain in STANDARD_DOMAINS), default=0)


def _port(port: onnx.ValueInfoProto) -> ModelPort:
    try:
        type_ = token_type(port.type)
    except GraphError as error:
        raise GraphError(f"port {port.name!r}: {error}") from None
    if type_.shape is not None:
        limits.check_tensor(f"port {port.name!r}", type_.shape, type_.dtype.itemsize)
    dims = port.type.tensor_type.shape.dim
    return ModelPort(type_, {axis: dim.dim_param for axis, dim in enumerate(dims) if dim.dim_param})


def read_body(graph: onnx.GraphProto, context: Context) -> ModelBody:
    if graph.sparse_initializer:
        raise GraphError("sparse weights are not supported; export the model with dense ones")
    stored = {tensor.name: tensor for tensor in graph.initializer}
    inputs, outputs = (tuple(port.name for port in ports) for ports in (graph.input, graph.output))
    declared = {each.name: each.type for each in (*graph.value_info, *graph.output)}
    inner, given = attrs.evolve(context, declared=declared), {*stored, *inputs}
    makers = _makers([read_node(node, inner) for node in graph.node], given)
    nodes = _needed(_in_order(makers), outputs)
    read = dict.fromkeys([*(name for node in nodes for name in node.reads), *outputs])
    captures = tuple(name for name in read if name not in makers and name not in given)
    packed = {n: _packed(t, context) for n, t in stored.items() if t.data_type in PACKED}
    weights = {
        name: _array(tensor, context)
        for name, tensor in stored.items()
        if is_numeric(tensor.data_type) or name in inputs or (name in read and name not in packed)
    }
    ports = {each.name: each.type for each in (*graph.input, *graph.output)}
    return ModelBody(nodes, weights, inputs, outputs, captures, ports, packed)


def _array(tensor: onnx.TensorProto, context: Context) -> Array:
    dtype = numpy_dtype(tensor.data_type)  # refuses strings and narrow floats by name
    if (data := context.large.get(tensor.raw_data)) is not None:
        return data.view(dtype.newbyteorder("<")).reshape(tuple(tensor.dims))
    return onnx.numpy_helper.to_array(tensor)


def _packed(tensor: onnx.TensorProto, context: Context) -> PackedTensor:
    data = context.large.get(tensor.raw_data)
    if data is None:
        data = np.frombuffer(
            tensor.raw_data or bytes(n & 0xFF for n in tensor.int32_data), np.uint8
        )
    return PackedTensor(data, tuple(tensor.dims), *PACKED[tensor.data_type])


def _makers(nodes: Iterable[OnnxNode], given: Collection[str]) -> dict[str, OnnxNode]:
    makers: dict[str, OnnxNode] = {}
    for node in nodes:
        for name in filter(None, node.outputs):
            if name in makers or name in given:
                raise GraphError(f"{node} makes {name!r}, which is already defined; {DAMAGED}")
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


def read_node(proto: onnx.NodeProto, context: Context) -> OnnxNode:
    try:
        _check_portable(proto)
        schema = _schema(proto, context)
        given = {each.name: each for each in proto.attribute}
        if schema is not None:
            _check_ports(proto, schema)
            given = _with_defaults(given, schema, context.opset)
        attributes = {
            n: _plain(onnx.helper.get_attribute_value(a), context) for n, a in given.items()
        }
    except GraphError as error:
        name = known_as(proto.name, proto.output)
        raise GraphError(f"{proto.op_type} node {name!r}: {error}") from None
    return OnnxNode(proto, context, schema, attributes, tuple(proto.input), tuple(proto.output))


def _check_portable(proto: onnx.NodeProto) -> None:
    is_prepacked = any(each.name == "weight_prepacked" and each.i for each in proto.attribute)
    if proto.domain in _TIED_DOMAINS or (
        proto.domain == "com.microsoft" and (is_prepacked or proto.op_type.startswith(_TIED))
    ):
        raise GraphError(
            f"{proto.domain}.{proto.op_type} has its data laid out for one processor; load the "
            "model that it was made from, or have onnxruntime save it with ORT_ENABLE_EXTENDED or "
            "less, for the CPU"
        )


def _schema(proto: onnx.NodeProto, context: Context) -> onnx.defs.OpSchema | None:
    """An older opset will do for an operator that did not change before the oldest one read."""
    name, opset = operator_name(proto.domain, proto.op_type, proto.overload), context.opset
    if name in context.functions or not onnx.defs.has(name):
        return None
    return _standard_schema(name, max(opset, _ANTICIPATED.get(name, 0)))


@functools.lru_cache(1024)
def _standard_schema(name: str, opset: int) -> onnx.defs.OpSchema:
    newest = onnx.defs.onnx_opset_version()
    if not onnx.defs.has(name, max(opset, OLDEST_OPSET)):
        raise GraphError(f"opset {opset} has no such operator; {DAMAGED}")
    schema = onnx.defs.get_schema(name, max(opset, OLDEST_OPSET))
    if not schema.since_version <= opset <= newest:
        raise GraphError(
            f"expected an opset from {OLDEST_OPSET} to {newest}, got {opset}; "
            "export the model for one of those"
        )
    return schema


def _check_ports(proto: onnx.NodeProto, schema: onnx.defs.OpSchema) -> None:
    ports: Iterable[tuple[str, Any]] = zip(proto.input, schema.inputs, strict=False)
    if not (
        schema.min_input <= len(proto.input) <= schema.max_input
        and schema.min_output <= len(proto.output) <= schema.max_output
        and all(name or port.option.name != "Single" for name, port in ports)
    ):
        raise GraphError(
            f"expected the ports {[port.name for port in schema.inputs]} -> "
            f"{[port.name for port in schema.outputs]}, got {list(proto.input)} -> "
            f"{list(proto.output)}; {DAMAGED}"
        )


def _with_defaults(
    given: Mapping[str, onnx.AttributeProto], schema: onnx.defs.OpSchema, opset: int
) -> dict[str, onnx.AttributeProto]:
    declared = schema.attributes
    for name, attribute in given.items():
        if name not in declared:
            raise GraphError(
                f"it has no attribute {name!r} in opset {opset}; {choices(name, declared)}"
            )
        expected: Any = declared[name].type  # an enum, which onnx's stubs leave opaque
        if attribute.type != int(expected):
            raise GraphError(f"attribute {name!r} must be {expected.name}; {DAMAGED}")
    if missing := [name for name, each in declared.items() if each.required and name not in given]:
        raise GraphError(f"it lacks the attributes {missing}; {DAMAGED}")
    defaults = {n: each.default_value for n, each in declared.items() if each.default_value.type}
    return {**defaults, **given}


def _plain(attribute: Any, context: Context) -> Any:
    match attribute:
        case onnx.GraphProto():
            return read_body(attribute, context)
        case onnx.TensorProto() if is_numeric(attribute.data_type):
            return _array(attribute, context)
        case onnx.TensorProto() if attribute.data_type in PACKED:
            return _packed(attribute, context)
        case bytes():
            return attribute.decode(errors="surrogateescape")
        case list():
            return tuple(_plain(each, context) for each in attribute)
    return attribute
