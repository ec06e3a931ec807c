"""From a file to a protobuf with its external data, refusing what is damaged or too large."""

from __future__ import annotations

import math
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from dataflow.errors import GraphError
from dataflow.onnx import limits
from dataflow.onnx.model import DAMAGED, is_numeric, numpy_dtype, operator_name

_LFS_POINTER = b"version https://git-lfs"
_FETCH = "is a Git LFS pointer, and not the data that it stands for; fetch that with `git lfs pull`"


def read_file(path: Path) -> bytes:
    size = _size_of(path, "it")
    if size > limits.FILE_BYTES:
        raise GraphError(
            f"its {size:,} bytes are past the limit of {limits.FILE_BYTES:,} for one file; "
            "check the path, or export the model with external data"
        )
    return _read(path, "it", 0, size)


def parse(content: bytes) -> onnx.ModelProto:
    """The model, without its external data."""
    if not content:
        raise GraphError(f"expected an ONNX model, got an empty file; {DAMAGED}")
    if content.startswith(_LFS_POINTER):
        raise GraphError(f"it {_FETCH}")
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


def _size_of(path: Path, what: str) -> int:
    try:
        status = path.stat()
    except (OSError, ValueError) as error:
        raise _unreadable(what, getattr(error, "strerror", error)) from None
    if not stat.S_ISREG(status.st_mode):
        raise _unreadable(what, "it is not a regular file")
    return status.st_size


def _read(path: Path, what: str, offset: int, length: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)
    except OSError as error:
        raise _unreadable(what, error.strerror) from None


def _unreadable(what: str, reason: object) -> GraphError:
    return GraphError(f"cannot read {what}: {reason}; check the path")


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


def load_external_data(proto: onnx.ModelProto, path: Path | None) -> list[Path]:
    """Check every tensor's size, and then read in those kept in other files. Return the files."""
    nodes = [*proto.graph.node, *(node for each in proto.functions for node in each.node)]
    # One of another type is refused if a node reads it, and is never needed otherwise.
    tensors = [t for t in (*proto.graph.initializer, *_tensors(nodes)) if is_numeric(t.data_type)]
    limits.check_weights(sum(map(_bytes_of, tensors)))
    external = [each for each in tensors if each.data_location == onnx.TensorProto.EXTERNAL]
    if external and path is None:
        raise GraphError("it has external data; load that first, as onnx.load does")
    return list(dict.fromkeys(_load_tensor(each, path) for each in external if path))


def _bytes_of(tensor: onnx.TensorProto) -> int:
    itemsize = numpy_dtype(tensor.data_type).itemsize
    if min(tensor.dims, default=0) < 0:
        raise GraphError(f"tensor {tensor.name!r} has the shape {list(tensor.dims)}; {DAMAGED}")
    limits.check_tensor(f"tensor {tensor.name!r}", tensor.dims, itemsize)
    return math.prod(tensor.dims) * itemsize


def _load_tensor(tensor: onnx.TensorProto, model: Path) -> Path:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    what = f"the external data {location!r} of tensor {tensor.name!r}"
    file = model.parent / location
    # A download cache links each of a model's files into one other folder.
    folders = model.parent.resolve(), model.resolve().parent
    if Path(location).is_absolute() or not any(map(file.resolve().is_relative_to, folders)):
        raise GraphError(f"{what} lies outside the model's folder; keep it beside the model")
    size, needed = _size_of(file, what), _bytes_of(tensor)
    if _read(file, what, 0, len(_LFS_POINTER)) == _LFS_POINTER:
        raise GraphError(f"{what} {_FETCH}")
    offset, length = int(entries.get("offset", 0)), int(entries.get("length", needed))
    if length != needed or not 0 <= offset <= size - needed:
        raise GraphError(
            f"{what} should be {needed:,} bytes, but is given as {length:,} from offset "
            f"{offset:,} in a file of {size:,}; {DAMAGED}"
        )
    tensor.raw_data = _read(file, what, offset, needed)
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")
    return file
