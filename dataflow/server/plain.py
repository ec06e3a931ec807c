"""Tokens as strict JSON, and as little-endian bytes."""

from __future__ import annotations

import base64
import dataclasses
import json
import math
from collections import deque
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from dataflow.graph.types import Array, TokenType

_STRICT = json.JSONEncoder(allow_nan=False, separators=(",", ":"))


def to_json(value: Any) -> str:
    """JSON has no NaN or infinity, so they become strings that NumPy and `Number` both read."""
    try:
        return _STRICT.encode(value)
    except (TypeError, ValueError):
        return _STRICT.encode(_plain(value))


def _plain(value: Any) -> Any:
    match value:
        case float() if not math.isfinite(value):
            return json.dumps(float(value))
        case None | bool() | int() | float() | str():
            return value
        case complex():
            return _plain([value.real, value.imag])
        case np.ndarray() | np.generic():
            return _plain(value.tolist())
        case bytes() | bytearray():
            return base64.b64encode(value).decode()
        case Mapping():
            return {str(key): _plain(each) for key, each in value.items()}
        case list() | tuple() | deque() | set() | frozenset():
            return [_plain(each) for each in value]
    if dataclasses.is_dataclass(value):
        return _plain({each.name: getattr(value, each.name) for each in dataclasses.fields(value)})
    return _plain(attrs.asdict(value, recurse=False)) if attrs.has(type(value)) else str(value)


def array_bytes(array: Array) -> bytes:
    return array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()


def array_from(data: bytes | memoryview, dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "b":  # any other byte in a bool would break the kernels' logic
        return np.frombuffer(data, np.uint8).astype(bool)
    return np.frombuffer(data, dtype.newbyteorder("<")).astype(dtype, copy=False)


def describe_type(type_: TokenType) -> dict[str, Any]:
    dtype = type_.dtype.name if type_.is_array else type_.dtype.__name__
    return {"dtype": dtype, "shape": type_.shape}
