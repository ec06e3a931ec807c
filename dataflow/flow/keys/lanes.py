"""`keyed` for a function that is one region: a key is a row of a table, and a lane of its calls."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import MOST_PER_CLAIM, Claim, Traits
from dataflow.actors.lanes import Lanes
from dataflow.actors.wiring import Environment
from dataflow.flow.event_time import PLAIN_KEYS, as_key
from dataflow.flow.keys.behavior import Keyed, KeyedFunction, note_key
from dataflow.flow.keys.building import KEY, TIME
from dataflow.flow.keys.storage import stack_keys
from dataflow.flow.keys.table import KeyTable


@attrs.frozen(eq=False)
class KeyedRegion:
    """How the region is joined to the `keyed` node."""

    new_lanes: Callable[[Environment], Lanes]
    inputs: Sequence[int]
    """For each of the region's counted inputs, the node's port."""
    parameters: Sequence[Any]
    """The values that its other inputs read."""
    results: Sequence[int]
    """Each result's place among the region's outputs and then the node's inputs."""


class KeyedLanes(Keyed[int]):
    traits = Traits(regular=True)

    def __init__(
        self, function: KeyedFunction, region: KeyedRegion, environment: Environment
    ) -> None:
        super().__init__(function, environment)
        self._region, self._lanes = region, region.new_lanes(self._environment)
        self.most_firings = min(self._lanes.most_firings, MOST_PER_CLAIM)
        key = function.node.inputs[KEY].type
        self._has_integer_keys = key.is_fixed and key.dtype.kind in "iu"

    def attach(self, actor: Actor) -> None:
        self._inputs = actor.inputs

    def execute(self, claim: Claim) -> None:
        self._supply()
        lanes: list[int] = []
        quiet: list[tuple[Hashable, int]] = []
        try:
            self._find_lanes(claim, lanes, quiet)
        except (TypeError, ValueError, OverflowError) as error:
            claim.error = error
        if lanes:
            self._run(lanes, claim)
        for _, lane in quiet:  # only now, since it may have had a token in this very claim
            self._lanes.remove(lane)

    def _find_lanes(
        self, claim: Claim, lanes: list[int], quiet: list[tuple[Hashable, int]]
    ) -> None:
        """Add to the lists, so that the tokens before a faulty one still get their results."""
        table, states, keys = self._table, self._table.states, self._keys(claim.tokens[KEY])
        if table.idle is None:
            for key in keys:
                lanes.append(states[key] if key in states else table.add(key, self._lanes.add))
            return
        for key, time in zip(keys, claim.tokens[TIME], strict=True):
            quiet += table.pass_time(key, time)
            lanes.append(states[key] if key in states else table.add(key, self._lanes.add))

    def _keys(self, tokens: Sequence[Any]) -> Iterable[Hashable]:
        if self._has_integer_keys:
            return map(np.ndarray.item, tokens)
        return tokens if PLAIN_KEYS.issuperset(map(type, tokens)) else map(as_key, tokens)

    def _run(self, lanes: list[int], claim: Claim) -> None:
        region, count = self._region, len(lanes)
        tokens = [claim.tokens[port][:count] for port in region.inputs]
        tokens += ([self._environment.token(value)] for value in region.parameters)
        self._lanes.execute(lanes, inner := Claim(self, count, tokens=tokens))
        claim.taken = claim.fired = fired = inner.fired
        made = [*inner.outputs, *claim.tokens]
        claim.outputs = [claim.tokens[KEY][:fired], *(made[n][:fired] for n in region.results)]
        if inner.error is not None:
            claim.error = note_key(inner.error, as_key(claim.tokens[KEY][fired]))
            claim.culprit = inner.culprit

    def _supply(self) -> None:
        if self._function.parameters:
            variables = self._variables_for([channel.tokens for channel in self._inputs])
            self._environment.variables = variables

    def _export_keys(self, states: Sequence[int]) -> dict[str, Any]:
        return {path: {"stacked": x} for path, x in self._lanes.export_states(states).items()}

    def _load_keys(self, states: dict[str, Any], count: int) -> list[int]:
        lanes = [self._lanes.add() for _ in range(count)]
        if lanes:
            self._lanes.load_states(lanes, stack_keys(self._path, states))
        return lanes

    def _forget_all(self) -> None:
        self._table = KeyTable(self._function.node)
        self._lanes = self._region.new_lanes(self._environment)

    def _reset_nodes(self, paths: Collection[str]) -> None:
        self._supply()
        lanes, new = list(self._table.states.values()), self._lanes.add()
        initial = self._lanes.export_states([new] * len(lanes))
        self._lanes.remove(new)
        self._lanes.load_states(lanes, {path: x for path, x in initial.items() if path in paths})
