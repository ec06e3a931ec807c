"""What both behaviors of `keyed` share: the table of keys, and the stored form of their states.

A key is quiet once the watermark, which is the greatest time so far, has moved on by `idle` since
the key's last token. That token's own time does not enter, so a device whose clock is behind keeps
its state for as long as it keeps sending. And the keys go quiet in the order of their last tokens,
so finding them needs no search.

With `max_jump`, a time that is further ahead than that is a *suspect*, as the first of all is. It
moves the watermark only if the next time is near it. Its token is not held back meanwhile.

The stored form does not depend on the back end. The node's own path has the keys, and each node of
the function has `{"by_key": states}`, in the order of the keys.
"""

from __future__ import annotations

import math
import operator
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import attrs

from dataflow.actors.behavior import Behavior
from dataflow.actors.wiring import Environment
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


class StoredKey(NamedTuple):
    """One key's part of a snapshot."""

    states: dict[str, Any]
    queues: dict[str, list[Any]]
    """The tokens that wait at each port."""
    finished: Collection[str]
    """The nodes that have ended."""


@attrs.frozen(eq=False)
class KeyedFunction:
    """What all streams share of a `keyed` node."""

    node: Node
    inputs: Mapping[str, int]
    """For each of the function's inputs, the node's port that feeds it."""
    parameters: Mapping[str, int]
    """The same, for those of its inputs that are constants or parameters."""
    constants: Mapping[Any, Any]
    derive: Callable[[Mapping[str, Any]], dict[Any, Any]]
    """From those to the function's `Environment.variables`."""


class Keyed(Behavior, Generic[State]):
    def __init__(self, function: KeyedFunction, environment: Environment) -> None:
        node = function.node
        self.needs = (1,) * len(node.inputs)
        self._function, self._path = function, node.path
        self._table = KeyTable[State](node)
        self._given = [environment.token(node.inputs[n]) for n in function.parameters.values()]
        self._variables = self._derive(self._given)
        self._environment = attrs.evolve(
            environment, constants=function.constants, variables=dict(self._variables)
        )

    @property
    def keys(self) -> int:  # type: ignore[override]
        return len(self._table.states)

    def export_state(self) -> dict[str, Any]:
        own = self._table.export_state()
        stored = [self._export_key(self._table.states[key]) for key in own["keys"]]
        if any(each.queues for each in stored):
            own["by_key"] = [each.queues for each in stored]
        if any(each.finished for each in stored):
            own["finished"] = [list(each.finished) for each in stored]
        return {self._path: own} | {
            path: {"by_key": [each.states.get(path) for each in stored]}
            for path in self._stateful_paths()
        }

    def load_state(self, states: dict[str, Any]) -> None:
        self._forget_all()
        own = states[self._path]
        keys = self._table.load_state(own)
        columns = {path: each["by_key"] for path, each in states.items() if path != self._path}
        queues, finished = own.get("by_key", [{}] * len(keys)), own.get("finished")
        for number, key in enumerate(keys):
            mine = {path: each[number] for path, each in columns.items() if each[number]}
            stored = StoredKey(mine, queues[number], finished[number] if finished else ())
            self._table.states[key] = self._load_key(stored)

    def reset(self, paths: Collection[str], fresh: Callable[[], Behavior]) -> None:
        if self._path in paths:
            self._forget_all()
        else:
            self._reset_nodes(paths)

    def _variables_for(self, tokens: Sequence[Sequence[Any]]) -> dict[Any, Any]:
        """The same dict, for as long as the parameters among the node's inputs stay the same."""
        given = [tokens[port][0] for port in self._function.parameters.values()]
        if any(map(operator.is_not, given, self._given)):
            self._variables, self._given = self._derive(given), given
        return self._variables

    def _derive(self, given: Sequence[Any]) -> dict[Any, Any]:
        return self._function.derive(dict(zip(self._function.parameters, given, strict=True)))

    def _stateful_paths(self) -> Collection[str]:
        raise NotImplementedError

    def _export_key(self, state: State) -> StoredKey:
        raise NotImplementedError

    def _load_key(self, stored: StoredKey) -> State:
        raise NotImplementedError

    def _forget_all(self) -> None:
        """With no flush. The watermark starts again too."""
        raise NotImplementedError

    def _reset_nodes(self, paths: Collection[str]) -> None:
        """For every key."""
        raise NotImplementedError


def note_key(error: Exception, key: Hashable) -> Exception:
    error.add_note(f"for the key {key!r:.60}")
    return error
