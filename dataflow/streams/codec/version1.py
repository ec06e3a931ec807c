"""What version 1 of recordings and snapshots did otherwise. No other file here knows of it."""

from __future__ import annotations

import dataclasses
import enum
import math
import zlib
from collections import deque
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from dataflow import envelope
from dataflow.streams.codec import arrays
from dataflow.streams.codec.comparing import NO_DIGEST
from dataflow.streams.codec.form import Opaque, Unstorable
from dataflow.streams.codec.registry import CODECS
from dataflow.streams.codec.walking import count_parts

_MOST_PARTS = 1 << 22


def _object(name: str, label: Any, parts: Any) -> tuple[str, Any]:
    return "object", [name, label, parts]


UPGRADES: dict[str, Callable[[Any], tuple[str, Any]]] = {
    "tuple": lambda items: _object("tuple", None, items),
    "set": lambda items: _object("set", None, items),
    "frozenset": lambda items: _object("frozenset", None, items),
    "complex": lambda parts: _object("complex", None, parts),
    "dict": lambda pairs: _object("dict", None, [x for key, item in pairs for x in (key, item)]),
    "deque": lambda body: _object("deque", body[1], body[0]),
    "bytearray": lambda at: _object("bytearray", None, [{"bytes": at}]),
    "codec": lambda body: _object(f"codec:{body[0]}", None, [body[1]]),
    "enum": lambda body: _object(f"{body[0]}:{body[1]}", body[2], []),
    "record": lambda body: _object(
        f"{body[0]}:{body[1]}", [list(body[2]), [], []], list(body[2].values())
    ),
    "opaque": lambda name: (
        "missing",
        [name, f"version 1 could not store a {name}; record it anew"],
    ),
}
"""From each key that is no longer written, and what it held, to today's."""


def digest_v1(token: Any) -> int:
    """The digest that version 1 gave the token: a CRC of its encoding, NaNs' own bits included."""
    if type(token) is np.ndarray and token.dtype.kind != "O":
        return (
            zlib.crc32(token.tobytes(), zlib.crc32(f"{token.dtype.str}{token.shape}".encode())) or 1
        )
    if count_parts([token], _MOST_PARTS) > _MOST_PARTS:
        return NO_DIGEST
    blobs = bytearray()
    try:
        tree = _tree(token, blobs)
    except Exception:  # it had no form then, or its codec fails
        return NO_DIGEST
    return zlib.crc32(envelope.pack(tree, [blobs])) or 1


def _tree(value: Any, blobs: bytearray) -> Any:
    def blob(data: bytes) -> list[int]:
        blobs.extend(data)
        return [len(blobs) - len(data), len(data)]

    def trees(values: Any) -> list[Any]:
        return [_tree(each, blobs) for each in values]

    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind in CODECS:
        return {
            "codec": [CODECS[kind].name.partition(":")[2], *trees(CODECS[kind].split(value)[1])]
        }
    if arrays.is_raw(value):
        tag, array = "array" if isinstance(value, np.ndarray) else "scalar", np.asarray(value)
        return {tag: [array.dtype.str, array.shape, *blob(array.tobytes())]}
    if kind in (bytes, bytearray):
        return {kind.__name__: blob(value)}
    if kind is list:
        return trees(value)
    if kind is dict:
        return {"dict": [trees((key, value[key])) for key in sorted(value, key=digest_v1)]}
    if kind in (tuple, set, frozenset):
        return {kind.__name__: trees(value if kind is tuple else sorted(value, key=digest_v1))}
    if isinstance(value, complex):
        return {"complex": trees((value.real, value.imag))}
    if isinstance(value, deque):
        return {"deque": [trees(value), value.maxlen]}
    name = kind.__qualname__.rpartition(".")[2]
    if isinstance(value, enum.Enum) and value.name in kind.__members__:
        return {"enum": ["", name, value.name]}
    return {"record": ["", name, {x: _tree(getattr(value, x), blobs) for x in _fields(value)}]}


def _fields(value: Any) -> Any:
    if attrs.has(type(value)) and type(value) is not Opaque:
        return attrs.fields_dict(type(value))
    if dataclasses.is_dataclass(type(value)):
        return [field.name for field in dataclasses.fields(value)]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return value._fields
    raise Unstorable(value)
