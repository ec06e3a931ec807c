"""A JSON header followed by raw bytes: the header's length as a little-endian uint64, then both.

Recordings and snapshots store this layout (docs/formats.md), so it cannot change.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any, TypeAlias

Bytes: TypeAlias = bytes | bytearray | memoryview

_LENGTH_BYTES = 8
_to_json = json.JSONEncoder(separators=(",", ":")).encode


def pack(header: Any, payload: Iterable[Bytes] = ()) -> bytes:
    """The payload's pieces are simply joined, so the header must say where each one ends."""
    text = _to_json(header).encode()
    return b"".join([len(text).to_bytes(_LENGTH_BYTES, "little"), text, *payload])


def unpack(data: Bytes) -> tuple[Any, memoryview]:
    """The header, and a view of the payload. Raises `ValueError` if there is no whole header."""
    view = memoryview(data)
    end = _LENGTH_BYTES + int.from_bytes(view[:_LENGTH_BYTES], "little")
    if end > len(view):
        raise ValueError(f"its header needs {end} bytes, and there are only {len(view)}")
    return json.loads(bytes(view[_LENGTH_BYTES:end])), view[end:]
