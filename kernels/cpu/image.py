"""A routine's machine code with all that is needed to call it, and the same as bytes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import attrs
import numpy as np

from dataflow import blobs, envelope
from dataflow.kernels.cpu import layout
from dataflow.kernels.cpu.memory import LINE, whole_lines
from dataflow.kernels.cpu.target import Target
from dataflow.kernels.ir import sizes
from dataflow.kernels.ir.instructions import Array, Routine

_RECORDS = {name: each for name, each in vars(layout).items() if attrs.has(each)}


@attrs.frozen(eq=False)
class Image:
    target: Target
    code: bytes
    """An object file."""
    constants: Array
    weights: Mapping[int, Array]
    """Each by the offset, among the constants, of the word for its address."""
    layout: layout.Layout


INSTRUMENTED: ContextVar[Callable[[Routine, Target], Image] | None] = ContextVar(
    "instrumented", default=None
)
"""While it is set, it takes the place of the code generator and of the cache."""


def to_bytes(image: Image, paths: Sequence[str]) -> list[envelope.Bytes]:
    """In pieces, so that the constants are not copied. They come last, and start on a cache line.

    A node is kept as its place in `paths`, so the bytes serve renamed nodes too.
    """
    header = {
        "code": len(image.code),
        "constants": len(image.constants),
        "weights": [(offset, blobs.digest_of(array)) for offset, array in image.weights.items()],
        "layout": _encoded(image.layout, {path: place for place, path in enumerate(paths)}),
    }
    front = envelope.pack(header, [image.code])
    return [front.ljust(whole_lines(len(front)), b"\0"), image.constants.data]


def from_bytes(
    stored: memoryview, target: Target, paths: Sequence[str], fetch: Callable[[str], Array | None]
) -> Image | None:
    """None if some weight is gone. The constants stay in `stored`, which starts on a cache line."""
    header, payload = envelope.unpack(stored)
    weights = {}
    for offset, digest in header["weights"]:
        if (array := fetch(digest)) is None:
            return None
        weights[offset] = array
    constants = np.frombuffer(stored, np.uint8, offset=len(stored) - header["constants"])
    assert not (constants.size and constants.ctypes.data % LINE)
    code = bytes(payload[: header["code"]])
    return Image(target, code, constants, weights, _decoded(header["layout"], paths))


def _encoded(value: Any, places: Mapping[str, int]) -> Any:
    if attrs.has(type(value)):
        fields = attrs.asdict(value, recurse=False)
        if "path" in fields:
            fields["path"] = places[fields["path"]]
        return {type(value).__name__: [_encoded(each, places) for each in fields.values()]}
    if isinstance(value, sizes.Size):
        return {"size": sizes.to_json(value)}
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    return [_encoded(each, places) for each in value] if isinstance(value, list | tuple) else value


def _decoded(data: Any, paths: Sequence[str]) -> Any:
    if isinstance(data, list):
        return tuple(_decoded(each, paths) for each in data)
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind not in _RECORDS:
        return sizes.from_json(content) if kind == "size" else np.dtype(content)
    record: Any = _RECORDS[kind](*_decoded(content, paths))
    return attrs.evolve(record, path=paths[record.path]) if kind in ("Bound", "Check") else record
