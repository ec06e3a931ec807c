"""Write a model to a file whole, or not at all."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import onnx
from google.protobuf.message import EncodeError

from dataflow import atomic
from dataflow.errors import GraphError
from dataflow.graph.graph import Graph
from dataflow.graph.names import user_line
from dataflow.onnx import limits


@contextlib.contextmanager
def writing(function: str, graph: object, path: object) -> Iterator[None]:
    """Check the arguments of a public function that writes a graph. Its errors name the graph."""
    if not isinstance(graph, Graph) or not isinstance(path, str | os.PathLike):
        raise GraphError(
            f"{function} ({user_line()}) takes a df.Graph and then a path, got "
            f"{type(graph).__name__} and {type(path).__name__}"
        )
    where = f"{function} of graph {graph.name!r}"
    try:
        yield
    except GraphError as error:
        raise GraphError(f"{where}: {error}") from None
    except UnicodeEncodeError as error:
        raise GraphError(f"{where}: the name {error.object!r} is not UTF-8; rename it") from None


def serialised(model: onnx.ModelProto) -> bytes:
    with contextlib.suppress(EncodeError, ValueError):
        if len(content := model.SerializeToString()) <= limits.FILE_BYTES:
            return bytes(content)
    raise GraphError(f"it is past the limit of {limits.FILE_BYTES:,} bytes for one file")


def store(model: onnx.ModelProto, path: str | os.PathLike[str]) -> None:
    """A failure leaves any earlier file at `path` as it was."""
    content = serialised(model)
    try:
        with atomic.replacing(path) as file:
            file.write(content)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise GraphError(f"cannot write {str(path)!r}: {reason}; check the path") from None
