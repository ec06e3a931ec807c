"""Tokens as strict JSON, and as little-endian bytes."""

from __future__ import annotations

import base64
import json
from typing import Any

import numpy as np

from dataflow.files.json_encoding import JsonEncoding
from dataflow.graph.types import Array, TokenType

_STRICT = json.JSONEncoder(allow_nan=False, separators=(",", ":"))
_plain = JsonEncoding(json.dumps, lambda data: base64.b64encode(data).decode())


def to_json(value: Any) -> str:
    """JSON has no NaN or infinity, so they become strings that NumPy and `Number` both read."""
    try:
        return _STRICT.encode(value)
    except (TypeError, ValueError):
        return _STRICT.encode(_plain(value))


def array_bytes(array: Array) -> bytes:
    return array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()


def array_from(data: bytes | memoryview, dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "b":  # any other byte in a bool would break the kernels' logic
        return np.frombuffer(data, np.uint8).astype(bool)
    return np.frombuffer(data, dtype.newbyteorder("<")).astype(dtype, copy=False)


def describe_type(type_: TokenType) -> dict[str, Any]:
    dtype = type_.dtype.name if type_.is_array else type_.dtype.__name__
    return {"dtype": dtype, "shape": type_.shape}
