"""Which keys a `keyed` node holds, and when they go quiet.

A key is quiet once the watermark, which is the greatest time so far, has moved on by `idle` since
the key's last token. That token's own time does not enter, so a device whose clock is behind keeps
its state for as long as it keeps sending. And the keys go quiet in the order of their last tokens,
so finding them needs no search.

With `max_jump`, a time that is further ahead than that is a *suspect*, as the first of all is. It
moves the watermark only if the next time is near it. Its token is not held back meanwhile.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from dataflow.flow.event_time import Tick, Watermark, as_key
from dataflow.graph.node import Node

State = TypeVar("State")


class KeyTable(Generic[State]):
    def __init__(self, node: Node) -> None:
        self.states: dict[Hashable, State] = {}
        self.idle: Tick | None = node.attributes["idle"]
        self._most: int = node.attributes["max_keys"]
        self._watermark = Watermark(dated=node.attributes["dated"])
        self._seen: OrderedDict[Hashable, Tick] = OrderedDict()
        """Where the watermark stood at each key's last token, oldest first."""
        self._max_jump: Tick | None = node.attributes["max_jump"]
        self._suspect: Tick | None = None
        """The last token's time, if that was too far ahead."""
        self._due: Tick = -math.inf
        """No key is quiet before the watermark gets here."""

    @property
    def keys(self) -> list[Hashable]:
        """In the order in which they are flushed."""
        return list(self.states if self.idle is None else self._seen)

    def add(self, key: Hashable, make: Callable[[], State]) -> State:
        if len(self.states) >= self._most:
            remedy = "lower idle=" if self.idle else "forget quiet keys with time= and idle="
            raise OverflowError(
                f"expected at most {self._most:,} keys, and {key!r:.60} is one more; "
                f"{remedy}, or raise max_keys="
            )
        state = self.states[key] = make()
        return state

    def pass_time(self, key: Hashable, time: Any) -> Sequence[tuple[Hashable, State]]:
        """Note a token. First remove the keys that its time makes quiet, and return them."""
        watermark = self._watermark
        quiet: Sequence[tuple[Hashable, State]] = ()
        if self._max_jump is None:
            watermark.advance(watermark.tick(time))
        else:
            self._advance_with_care(watermark.tick(time), self._max_jump)
        if watermark.greatest >= self._due and watermark.greatest > -math.inf:
            quiet = self._remove_quiet(watermark.greatest)
        self._seen[key] = watermark.greatest
        self._seen.move_to_end(key)
        return quiet

    def _advance_with_care(self, tick: Tick, most: Tick) -> None:
        watermark, suspect, self._suspect = self._watermark, self._suspect, None
        if suspect is not None and abs(tick - suspect) <= most:
            is_first = watermark.greatest == -math.inf
            watermark.advance(suspect)
            for key in list(self._seen) if is_first else [next(reversed(self._seen))]:
                self._seen[key] = suspect
        if tick - watermark.greatest <= most:
            watermark.advance(tick)
        else:
            self._suspect = tick

    def _remove_quiet(self, now: Tick) -> list[tuple[Hashable, State]]:
        assert self.idle is not None
        quiet, self._due = [], now + self.idle
        for key, seen in self._seen.items():
            if seen + self.idle > now:
                self._due = seen + self.idle
                break
            quiet.append((key, self.states.pop(key)))
        for key, _ in quiet:
            del self._seen[key]
        return quiet

    def export_state(self) -> dict[str, Any]:
        if self.idle is None:
            return {"keys": self.keys}
        watermark = self._watermark
        clock = {"dated": watermark.dated, "suspect": self._suspect, **watermark.export_state()}
        return {"keys": self.keys, "seen": list(self._seen.values()), **clock}

    def load_state(self, stored: dict[str, Any]) -> list[Hashable]:
        """Returns the keys, for the caller to `add`."""
        keys = list(map(as_key, stored["keys"]))
        if len(keys) > self._most:
            raise ValueError(f"it has {len(keys):,} keys, and max_keys= is {self._most:,}")
        if len(set(keys)) < len(keys):
            raise ValueError("it has a key twice")
        if self.idle is not None:
            if stored.get("dated") != self._watermark.dated:
                raise ValueError("its keys have no times of the kind that idle= is for")
            self._watermark.load_state(stored)
            self._suspect = stored["suspect"]
            self._seen = OrderedDict(zip(keys, stored["seen"], strict=True))
        return keys
