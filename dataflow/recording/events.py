"""The layout of a batch of events, which docs/formats.md lists.

A batch has the events as JSON, their tokens in a list for each port, so that like arrays are stored
as one, and their digests in one array. Each event in turn takes its share of those.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from dataflow.streams import codec

Entry: TypeAlias = tuple[list[Any], Sequence[Any], Sequence[int]]
"""An event to be written: its kind and fields, its tokens, and its digests."""
Extent: TypeAlias = Callable[[str, list[Any]], tuple[int, int]]

_MOST_IDLE_MOVES = 4096
"""In one commit, beyond a move for each token. A damaged count must not run a node for ever."""


@attrs.frozen
class RecordedEvent:
    kind: str
    fields: list[Any]
    tokens: list[Any] = attrs.Factory(list)
    digests: list[int] = attrs.Factory(list)
    opaque: codec.Opaque | None = None
    """A part of its tokens that has not come back."""


def pack(entries: Sequence[Entry], on_opaque: Callable[[codec.Unstorable], None]) -> bytes:
    tokens: dict[str, list[Any]] = {}
    for event, kept, _ in entries:
        if kept:
            tokens.setdefault(_list_name(event[0], event[1]), []).extend(kept)
    digests = [each for entry in entries for each in entry[2]]
    events = codec.Plain([entry[0] for entry in entries])
    batch = {"events": events, "tokens": tokens, "digests": np.array(digests, "<u4")}
    return codec.encode(batch, on_opaque=on_opaque)


def extent(kind: str, fields: list[Any]) -> tuple[int, int]:
    """How many tokens an event has, and how many digests."""
    match kind, fields:
        case "input" | "output" | "unread", [str(), int(count)]:
            return count, 0
        case "fire", [int(), int(), int(), int(moves), list(counts)]:
            if not 0 <= moves <= sum(counts) + _MOST_IDLE_MOVES:
                raise ValueError(f"a commit has {moves} moves")
            return 0, sum(counts)
        case ("request", [int(), list(counts)]) | ("result", [int(), _, _, list(counts), _]):
            return sum(counts), 0
        case "attempt", [int(), _, _, _, error]:
            return int(error is not None), 0
        case "set", [list(names), *_]:
            return len(names), 0
        case "end" | "choice" | "flush" | "finish" | "fail" | "fault" | "trip", _:
            return 0, 0
        case "reset" | "interrupt" | "leave" | "close", _:
            return 0, 0
    raise ValueError(f"it has a malformed event, {kind!r:.40}")


def unpack(data: bytes, classes: codec.Classes, extent_of: Extent = extent) -> list[RecordedEvent]:
    lost: list[codec.Opaque] = []
    batch = codec.decode(data, classes, on_opaque=lost.append)
    lists = {name: iter(each) for name, each in batch["tokens"].items()}
    digests = iter(batch["digests"].tolist())
    events = []
    for kind, *fields in batch["events"]:
        stored, digested = extent_of(kind, fields)
        tokens = _next(lists[_list_name(kind, fields[0])], stored) if stored else []
        opaque = codec.find_opaque(tokens) if lost else None
        events.append(RecordedEvent(kind, fields, tokens, _next(digests, digested), opaque))
    return events


def _list_name(kind: str, first_field: Any) -> str:
    return f"{kind}:{first_field}" if kind in ("input", "output") else "results"


def _next(items: Iterator[Any], count: int) -> list[Any]:
    taken = list(itertools.islice(items, count))
    if len(taken) != count:
        raise ValueError(f"an event needs {count} tokens or digests, and {len(taken)} are there")
    return taken
