"""How the server says no, and the checks on a client's JSON that both protocols share."""

from __future__ import annotations

import json
from collections.abc import Collection
from typing import Any, TypeVar

from dataflow.errors import DataflowError, OverloadError, StreamFailure, choices

Kind = TypeVar("Kind")

LONGEST_NAME = 256
GOING_AWAY = 1001
"""The close code of a server that shuts down."""
_LONGEST_MESSAGE = 2000
_CLOSE_CODES = {413: 1009, 500: 1011, 503: 1013}
_JSON_NAMES = {
    dict: "an object",
    list: "an array",
    str: "a string",
    int: "a whole number",
    bool: "true or false",
}


class Refusal(Exception):
    """An HTTP status and its cause. On a WebSocket it becomes a close code."""

    def __init__(self, status: int, message: str, *, close_code: int | None = None) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.status = status
        self.close_code = close_code or _CLOSE_CODES.get(status, 4000 + status)

    @classmethod
    def of(cls, error: Refusal | DataflowError) -> Refusal:
        if isinstance(error, Refusal):
            return error
        if isinstance(error, StreamFailure):
            return cls(500, str(error))
        return cls(503 if isinstance(error, OverloadError) else 400, str(error))


def too_large(what: str, limit: int) -> Refusal:
    return Refusal(413, f"{what} is over the limit of {limit} bytes; send it in smaller parts")


def shown(value: object) -> str:
    text = repr(value[:80] if isinstance(value, str | list) else value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def parse_object(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"{what} is malformed JSON: {error}") from None
    return expect(parsed, dict, what)


def expect(value: object, kind: type[Kind], what: str) -> Kind:
    if type(value) is not kind:
        got = "nothing" if value is None else shown(value)
        raise Refusal(400, f"{what} must be {_JSON_NAMES[kind]}, got {got}")
    return value


def optional(fields: dict[str, Any], key: str, kind: type[Kind]) -> Kind | None:
    return None if fields.get(key) is None else expect(fields[key], kind, repr(key))


def known(name: object, names: Collection[str], what: str, status: int = 400) -> str:
    """A client's choice among names. One of absurd length is not searched for a near match."""
    text = expect(name, str, f"the {what}")
    if text not in names:
        remedy = choices(text[:LONGEST_NAME], names)
        raise Refusal(status, f"there is no {what} {shown(text)}; {remedy}")
    return text


def read_shape(value: object, what: str) -> tuple[int, ...]:
    sizes = expect(value, list, what)
    if len(sizes) > 32 or not all(type(size) is int and 0 <= size < 1 << 31 for size in sizes):
        raise Refusal(400, f"{what} must list sizes from 0 up, got {shown(sizes)}")
    return tuple(sizes)
