"""The states of all keys, as a snapshot has them. Either behavior reads what the other wrote.

The node's own path has the `keys`. Each node of its function has, in the order of those, one of:

    by_key    a list of its usual states, with None where it has ended
    stacked   for a Memorize, one array of the tokens that it holds, which is far quicker to store

If tokens wait inside the function, the node's own path has them `by_key` and by port. If nodes have
ended, it lists them for each key under `finished`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np


class StoredKey(NamedTuple):
    """One key's part of a snapshot."""

    states: dict[str, Any]
    queues: dict[str, list[Any]]
    finished: Collection[str]


def join_keys(own: str, paths: Collection[str], keys: Sequence[StoredKey]) -> dict[str, Any]:
    """`own` is the node's path, and `paths` are those of its function's nodes that have state."""
    states: dict[str, Any] = {p: {"by_key": [key.states.get(p) for key in keys]} for p in paths}
    states[own] = {}
    if any(key.queues for key in keys):
        states[own]["by_key"] = [key.queues for key in keys]
    if any(key.finished for key in keys):
        states[own]["finished"] = [list(key.finished) for key in keys]
    return states


def split_keys(own: str, states: dict[str, Any], count: int) -> Iterator[StoredKey]:
    columns = {path: _by_key(state) for path, state in states.items() if path != own}
    queues = states[own].get("by_key", [{}] * count)
    finished = states[own].get("finished", [()] * count)
    for number in range(count):
        mine = {path: each[number] for path, each in columns.items() if each[number] is not None}
        yield StoredKey(mine, queues[number], finished[number])


def stack_keys(own: str, states: dict[str, Any]) -> dict[str, Any]:
    """One array for each Memorize, for a function that has no other state."""
    if any(states[own].get("by_key", ())) or "finished" in states[own]:
        raise ValueError(f"a key of {own!r} has tokens queued, or nodes that have ended")
    return {
        path: state["stacked"]
        if "stacked" in state
        else np.array([each["held"] for each in state["by_key"]])
        for path, state in states.items()
        if path != own
    }


def _by_key(state: dict[str, Any]) -> Sequence[Any]:
    if "stacked" not in state:
        return state["by_key"]  # type: ignore[no-any-return]
    return [{"held": [held[n, ...] for n in range(len(held))]} for held in state["stacked"]]
