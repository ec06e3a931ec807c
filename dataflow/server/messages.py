"""The WebSocket messages that the server sends."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
from starlette.types import Message

from dataflow.graph.types import NUMERIC_KINDS
from dataflow.server.decoding import takes_pcm
from dataflow.server.json_encoding import array_bytes, describe_type, to_json
from dataflow.server.refusal import Refusal
from dataflow.server.sample_rates import output_timings
from dataflow.server.settings import Model

_LONGEST_REASON = 123
"""In bytes, by RFC 6455."""


def notice(kind: str, **fields: Any) -> Message:
    return {"type": "websocket.send", "text": to_json({"type": kind, **fields})}


def json_output(name: str, token: Any) -> Message:
    if type(token) is bytes:
        return {"type": "websocket.send", "bytes": _header(name, None, (len(token),)) + token}
    data = token.tolist() if type(token) is np.ndarray else token
    return {"type": "websocket.send", "text": f"{_opening(name)}{to_json(data)}}}"}


def binary_output(name: str, token: Any) -> Message:
    if not isinstance(token, np.ndarray) or token.dtype.kind not in NUMERIC_KINDS:
        return json_output(name, token)
    data = _header(name, token.dtype, token.shape) + array_bytes(token)
    return {"type": "websocket.send", "bytes": data}


OUTPUT_FORMATS = {"json": json_output, "binary": binary_output}


def farewell(refusal: Refusal | None) -> list[Message]:
    if refusal is None:
        return [{"type": "websocket.close", "code": 1000}]
    reason = str(refusal).encode(errors="replace")[:_LONGEST_REASON].decode(errors="ignore")
    return [
        notice("error", code=refusal.close_code, error=str(refusal)),
        {"type": "websocket.close", "code": refusal.close_code, "reason": reason},
    ]


def describe_ports(model: Model, rates: Mapping[str, int]) -> dict[str, Any]:
    """`rates` are the inputs' sample rates."""
    inputs = {
        name: describe_type(type_) | {"rate": rates.get(name), "pcm": takes_pcm(model, name)}
        for name, type_ in model.program.inputs.items()
    }
    timings = output_timings(model, rates)
    outputs = {
        name: describe_type(type_) | attrs.asdict(timings[name])
        for name, type_ in model.program.outputs.items()
    }
    parameters = {name: describe_type(type_) for name, type_ in model.program.parameters.items()}
    return {"inputs": inputs, "outputs": outputs, "parameters": parameters}


@functools.cache
def _opening(name: str) -> str:
    return f'{{"type":"output","name":{to_json(name)},"data":'


@functools.lru_cache(maxsize=1024)
def _header(name: str, dtype: np.dtype[Any] | None, shape: tuple[int, ...]) -> bytes:
    """Its length and its JSON, padded so that a typed array can view the data where it lies."""
    kind = "bytes" if dtype is None else dtype.name
    text = to_json({"type": "output", "name": name, "dtype": kind, "shape": shape}).encode()
    text += b" " * (-(4 + len(text)) % 8)
    return len(text).to_bytes(4, "little") + text
