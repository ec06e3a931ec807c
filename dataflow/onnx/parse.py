"""From bytes to a protobuf with its external data, refusing what is damaged or too large."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping

import onnx
from google.protobuf.message import DecodeError

from dataflow.errors import GraphError
from dataflow.graph.types import Array
from dataflow.onnx import limits
from dataflow.onnx.content import FETCH, LFS_POINTER, Content, ExternalData
from dataflow.onnx.model import DAMAGED, PACKED, is_numeric, numpy_dtype, operator_name


def parse(content: bytes) -> onnx.ModelProto:
    """The model, without its external data."""
    if not content:
        raise GraphError(f"expected an ONNX model, got an empty file; {DAMAGED}")
    if content.startswith(LFS_POINTER):
        raise GraphError(f"it {FETCH}")
    try:
        proto = onnx.ModelProto.FromString(content)
    except DecodeError:
        proto = onnx.ModelProto()
    if not proto.HasField("graph") or not proto.opset_import:
        raise GraphError(
            f"expected an ONNX model, but its {len(content):,} bytes are truncated or in another "
            f"format, or nest deeper than the limit of {limits.NESTING}; check the path, or "
            + DAMAGED
        )
    return proto


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [g for each in node.attribute for g in ([each.g] if each.HasField("g") else each.graphs)]


def check_extent(proto: onnx.ModelProto) -> None:
    """Count what the functions would expand to, without expanding them."""
    functions = {operator_name(f.domain, f.name, f.overload): f for f in proto.functions}
    counted: dict[tuple[str, int], int] = {}

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        limits.check_nesting(depth)
        total = 0
        for node in nodes:
            called = operator_name(node.domain, node.op_type, node.overload)
            if called in functions and (called, depth) not in counted:
                counted[called, depth] = count(functions[called].node, depth + 1)
            total += 1 + counted.get((called, depth), 0)
            total += sum(count(graph.node, depth + 1) for graph in subgraphs(node))
            limits.check_nodes(total)
        return total

    count(proto.graph.node, 0)


def _tensors(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for node in nodes:
        for attribute in node.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        for graph in subgraphs(node):
            yield from graph.initializer
            yield from _tensors(graph.node)


def _all_tensors(proto: onnx.ModelProto) -> list[onnx.TensorProto]:
    nodes = [*proto.graph.node, *(node for each in proto.functions for node in each.node)]
    return [*proto.graph.initializer, *_tensors(nodes)]


def load_external_data(proto: onnx.ModelProto, content: Content | None) -> None:
    """Check every tensor's size, and then read in those kept in other files."""
    # One of another type is refused if a node reads it, and is never needed otherwise.
    tensors = [t for t in _all_tensors(proto) if t.data_type in PACKED or is_numeric(t.data_type)]
    limits.check_weights(sum(map(bytes_of, tensors)))
    external = [each for each in tensors if each.data_location == onnx.TensorProto.EXTERNAL]
    if not external:
        return
    if content is None:
        raise GraphError("it has external data; load that first, as onnx.load does")
    places = list(map(_place_of, external))
    content.read_external(dict(places))
    for tensor, (span, _) in zip(external, places, strict=True):
        tensor.raw_data = content.external[span]
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")


def with_weights(proto: onnx.ModelProto, large: Mapping[bytes, Array]) -> onnx.ModelProto:
    """A copy, in which each placeholder has given way to its tensor's bytes."""
    whole = onnx.ModelProto()
    whole.CopyFrom(proto)
    for tensor in _all_tensors(whole):
        if (data := large.get(tensor.raw_data)) is not None:
            tensor.raw_data = data.tobytes()
    return whole


def bytes_of(tensor: onnx.TensorProto) -> int:
    code = tensor.data_type
    bits = PACKED[code][0] if code in PACKED else 8 * numpy_dtype(code).itemsize
    if min(tensor.dims, default=0) < 0:
        raise GraphError(f"tensor {tensor.name!r} has the shape {list(tensor.dims)}; {DAMAGED}")
    limits.check_tensor(f"tensor {tensor.name!r}", tensor.dims, -(-bits // 8))
    return -(-math.prod(tensor.dims) * bits // 8)


def _place_of(tensor: onnx.TensorProto) -> tuple[ExternalData, str]:
    """Its external data, and what messages call that."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, needed = entries.get("location", ""), bytes_of(tensor)
    what = f"the external data {location!r} of tensor {tensor.name!r}"
    if (length := int(entries.get("length", needed))) != needed:
        raise GraphError(
            f"{what} should be {needed:,} bytes, but is given as {length:,}; {DAMAGED}"
        )
    return ExternalData(location, int(entries.get("offset", 0)), needed), what
