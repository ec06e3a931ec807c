"""Write a model to a file whole, or not at all."""

from __future__ import annotations

import contextlib
import os
import secrets
from pathlib import Path

import onnx
from google.protobuf.message import EncodeError

from dataflow.errors import GraphError
from dataflow.graph.graph import Graph
from dataflow.graph.names import user_line
from dataflow.onnx import limits


def check_arguments(function: str, graph: object, path: object) -> None:
    if not isinstance(graph, Graph) or not isinstance(path, str | os.PathLike):
        raise GraphError(
            f"{function} ({user_line()}) takes a df.Graph and then a path, got "
            f"{type(graph).__name__} and {type(path).__name__}"
        )


def store(model: onnx.ModelProto, path: str | os.PathLike[str]) -> None:
    """A failure leaves any earlier file at `path` as it was."""
    target = Path(path).resolve()
    draft = target.parent / f".{target.name}.{secrets.token_hex(4)}"
    try:
        content = model.SerializeToString()
    except (EncodeError, ValueError):
        content = b""
    if not 0 < len(content) <= limits.FILE_BYTES:
        raise GraphError(f"it is past the limit of {limits.FILE_BYTES:,} bytes for one file")
    if target.exists() and not target.is_file():
        raise GraphError(f"cannot write {str(path)!r}: it is not a regular file; check the path")
    try:
        draft.write_bytes(content)
        draft.replace(target)
    except OSError as error:
        raise GraphError(f"cannot write {str(path)!r}: {error.strerror}; check the path") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
