"""What both behaviors of `keyed` share: its keys, its parameters, and its control events."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic

import attrs

from dataflow.actors.behavior import Behavior
from dataflow.actors.wiring import Environment
from dataflow.flow.keys.table import KeyTable, State
from dataflow.graph.node import Node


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

    @property
    def idle_entries(self) -> int:
        """How much state it has that only a firing or a control event changes."""
        return self.keys

    def export_state(self) -> dict[str, Any]:
        own = self._table.export_state()
        states = self._export_keys([self._table.states[key] for key in own["keys"]])
        return states | {self._path: own | states.get(self._path, {})}

    def load_state(self, states: dict[str, Any]) -> None:
        self._forget_all()
        keys = self._table.load_state(states[self._path])
        for key, state in zip(keys, self._load_keys(states, len(keys)), strict=True):
            self._table.states[key] = state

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

    def _export_keys(self, states: Sequence[State]) -> dict[str, Any]:
        """By path, in a form of `storage.py`."""
        raise NotImplementedError

    def _load_keys(self, states: dict[str, Any], count: int) -> Iterable[State]:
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
