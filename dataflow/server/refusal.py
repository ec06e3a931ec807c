"""How the server says no, and the checks on a client's JSON that both protocols share."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection
from typing import Any, TypeVar

from dataflow.errors import (
    DataflowError,
    DeadlockError,
    NodeError,
    OverloadError,
    StreamFailure,
    UsageError,
    choices,
)
from dataflow.kernels.ir.sizes import SizeError
from dataflow.streams.usage_errors import check_seed

Kind = TypeVar("Kind")

LONGEST_NAME = 256
GOING_AWAY = 1001
"""The close code of a server that shuts down."""
_LONGEST_MESSAGE = 2000
_CLOSE_CODES = {413: 1009, 500: 1011, 503: 1013}
_ORIGIN = re.compile(r"(?<=') \(.+?:\d+\)")
"""The file and line that follow a node's name in our own errors."""
_SEE_LOG = "the server's log has the cause"
_JSON_NAMES = {
    dict: "an object",
    list: "an array",
    str: "a string",
    int: "a whole number",
    bool: "true or false",
}


class Refusal(Exception):
    """An HTTP status and what the client is told. On a WebSocket it becomes a close code."""

    def __init__(
        self, status: int, message: str, *, reason: str | None = None, close_code: int | None = None
    ) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.status = status
        self.reason = (reason or message)[:_LONGEST_MESSAGE]
        """What the log is told, which may be private."""
        self.close_code = close_code or _CLOSE_CODES.get(status, 4000 + status)

    @classmethod
    def of(cls, error: Refusal | DataflowError, stream: str | None = None) -> Refusal:
        """The one way from an error to a client.

        An error that wraps another quotes it, and that text can hold anything: a key in a URL, a
        path, another client's data. Only our own words about a client's input are passed on.
        """
        if isinstance(error, Refusal):
            return error
        if isinstance(error, StreamFailure):
            return cls.of_failure(error, stream)
        told = _ORIGIN.sub("", str(error))
        if error.__cause__ is not None:
            told = f"the model does not work with the values given; {_SEE_LOG}"
        return cls(503 if isinstance(error, OverloadError) else 400, told, reason=str(error))

    @classmethod
    def of_failure(cls, error: Exception, stream: str | None) -> Refusal:
        what = "the server failed"
        if isinstance(error, NodeError):
            what = f"node {error.node!r} failed"
        elif isinstance(error, DeadlockError):
            what = f"the nodes {list(error.actors)} are deadlocked"
        where = f" in stream {stream}" if stream else ""
        cause = error.__cause__ if type(error.__cause__) is SizeError else _SEE_LOG
        return cls(500, f"{what}{where}; {cause}", reason=str(error))


def too_large(what: str, limit: int) -> Refusal:
    return Refusal(413, f"{what} is over the limit of {limit} bytes; send it in smaller parts")


def shown(value: object) -> str:
    text = repr(value[:80] if isinstance(value, str | list) else value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def parse_object(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text, parse_float=_finite)
    except OverflowError as error:
        raise Refusal(400, f"{what} holds {error}, which is outside every type's range") from None
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"{what} is malformed JSON: {error}") from None
    return expect(parsed, dict, what)


def _finite(digits: str) -> float:
    if math.isinf(number := float(digits)):
        raise OverflowError(shown(digits))
    return number


def whole(value: Any) -> Any:
    """JSON has one kind of number, so 48000.0 is 48000, as far up as a float is exact."""
    is_whole = type(value) is float and value.is_integer() and abs(value) < 1 << 53
    return int(value) if is_whole else value


def expect(value: object, kind: type[Kind], what: str) -> Kind:
    value = whole(value)
    if type(value) is not kind:
        got = "nothing" if value is None else shown(value)
        raise Refusal(400, f"{what} must be {_JSON_NAMES[kind]}, got {got}")
    return value


def optional(fields: dict[str, Any], key: str, kind: type[Kind]) -> Kind | None:
    return None if fields.get(key) is None else expect(fields[key], kind, repr(key))


def seed_in(fields: dict[str, Any]) -> int | None:
    try:
        return check_seed(optional(fields, "seed", int))
    except UsageError as error:
        raise Refusal(400, str(error)) from None


def known(name: object, names: Collection[str], what: str, status: int = 400) -> str:
    """A client's choice among names. One of absurd length is not searched for a near match."""
    text = expect(name, str, f"the {what}")
    if text not in names:
        remedy = choices(text[:LONGEST_NAME], names)
        raise Refusal(status, f"there is no {what} {shown(text)}; {remedy}")
    return text


def check_fields(given: dict[str, Any], fields: Collection[str], what: str) -> None:
    """A misspelt field would leave its default in force."""
    for field, value in given.items():
        if value is not None and field not in fields:
            known(field, fields, what)


def read_shape(value: object, what: str) -> tuple[int, ...]:
    sizes = list(map(whole, expect(value, list, what)))
    if len(sizes) > 32 or not all(type(size) is int and 0 <= size < 1 << 31 for size in sizes):
        raise Refusal(400, f"{what} must list sizes from 0 up, got {shown(sizes)}")
    return tuple(sizes)
