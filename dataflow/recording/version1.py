"""The migration from version 1 of the format. No other module knows that version.

What it did not store is marked as unknown, in the terms that version 2 has for that.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import attrs

from dataflow.recording import events
from dataflow.recording.events import RecordedEvent
from dataflow.recording.header import Header
from dataflow.streams import codec

digest = codec.digest_v1
CAVEAT = (
    "the recording has format version 1, which holds no attempts, and every parameter's value: a "
    "changed default, retries=, fallback= or restarts= goes unseen until it is recorded anew"
)


def header(fields: dict[str, Any]) -> Header:
    actors = fields.pop("actors")
    tracks = [{key: each for key, each in actor.items() if key != "name"} for actor in actors]
    return Header.from_fields(fields | {"tracks": tracks, "numerics": 1, "signatures": None})


def unpack(data: bytes, classes: codec.Classes) -> list[RecordedEvent]:
    return [new for old in events.unpack(data, classes, _extent) for new in _migrated(old)]


def _extent(kind: str, fields: list[Any]) -> tuple[int, int]:
    """A result had a digest of each token that the node took."""
    stored, digested = events.extent(kind, fields)
    return stored, fields[2][0] * sum(fields[1]) if kind == "result" else digested


def _migrated(event: RecordedEvent) -> Iterator[RecordedEvent]:
    kind, fields = event.kind, event.fields
    if kind == "result" and event.digests:
        counts = [need * fields[2][0] for need in fields[1]]
        yield RecordedEvent("request", [fields[0], counts], digests=event.digests)
    if kind == "close":
        yield from (RecordedEvent("unread", [name, count]) for name, count in fields[2].items())
        fields = fields[:2]
    elif kind == "reset":
        fields = fields[0]
    # The tracks that were busy, a failure's cause, or whether a node's input had run out.
    has_more = kind in ("set", "reset", "interrupt", "close", "fail", "finish")
    yield attrs.evolve(event, fields=[*fields, None] if has_more else fields)
