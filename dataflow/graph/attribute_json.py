"""Plain data as JSON that keeps its types. Reading it back never runs code.

None, booleans, numbers and text are themselves, and a tuple is a JSON array. Anything else is an
object of one key, which names its kind.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.types import NUMERIC_KINDS, Array, TokenType, declare_type
from dataflow.kernels.ir import sizes

_CLASSES = {"bytes": bytes, "object": object}


def to_text(data: Any) -> str:
    return json.dumps(_encoded(data), separators=(",", ":"))


def from_text(text: bytes | str) -> Any:
    return _decoded(json.loads(text))


def _encoded(data: Any) -> Any:
    kind = type(data)
    if data is None or kind in (bool, int, float, str):
        return data
    if kind is tuple:
        return [_encoded(each) for each in data]
    tag, content = _tagged(data)
    return {tag: _encoded(content)}


def _tagged(data: Any) -> tuple[str, Any]:
    match data:
        case np.ndarray() | np.generic() if data.dtype.kind in NUMERIC_KINDS:
            raw = np.asarray(data, data.dtype.newbyteorder("<")).tobytes()
            return "array" if isinstance(data, np.ndarray) else "scalar", (
                data.dtype,
                data.shape,
                raw,
            )
        case np.dtype() if data.kind in NUMERIC_KINDS:
            return "dtype", data.name
        case TokenType():
            return "type", (data.shape, data.dtype)
        case type() if data in _CLASSES.values():
            return "class", data.__name__
        case bytes():
            return "bytes", base64.b64encode(data).decode()
        case complex():
            return "complex", (data.real, data.imag)
        case sizes.Size():
            return "size", json.dumps(sizes.to_json(data))
        case Fraction():
            return "fraction", (data.numerator, data.denominator)
        case list() if type(data) is list:
            return "list", tuple(data)
        case Mapping() if type(data) is dict:
            return "dict", tuple(data.items())
    raise GraphError(
        f"it holds a {type(data).__name__}, and only numbers, text, bytes, numeric arrays, and "
        "tuples, lists and dicts of them can be saved; use one of those, or keep the object "
        "inside a Python node"
    )


def _dtype(name: str) -> np.dtype[Any]:
    dtype: np.dtype[Any] = declare_type("a dtype", None, name).dtype
    return dtype


def _array(content: tuple[np.dtype[Any], tuple[int, ...], bytes]) -> Array:
    dtype, shape, raw = content
    array = np.frombuffer(raw, dtype.newbyteorder("<")).reshape(shape).astype(dtype)
    array.setflags(write=False)
    return array


_READERS: dict[str, Callable[[Any], Any]] = {
    "array": _array,
    "scalar": lambda content: _array(content)[()],
    "dtype": _dtype,
    "type": lambda content: declare_type("a type", *content),
    "class": _CLASSES.__getitem__,
    "bytes": base64.b64decode,
    "complex": lambda parts: complex(*parts),
    "fraction": lambda parts: Fraction(*parts),
    "size": lambda text: sizes.from_json(json.loads(text)),
    "list": list,
    "dict": dict,
}


def _decoded(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(map(_decoded, data))
    if isinstance(data, dict):
        ((tag, content),) = data.items()
        return _READERS[tag](_decoded(content))
    return data
