"""A region with a table of states, whose lanes are keys."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from dataflow.actors.behavior import Claim
from dataflow.actors.wiring import Environment
from dataflow.compiler.region import Region, stop_at
from dataflow.flow.memory import INITIAL
from dataflow.kernels.cpu.lane_table import LaneTable


class RegionLanes:
    """It is a `Lanes`."""

    def __init__(self, region: Region, most_firings: int, environment: Environment) -> None:
        self.most_firings = most_firings
        self._region, self._environment = region, environment
        self._table = LaneTable(region.kernel)
        self._starts = [memory.inputs[INITIAL] for memory in region.memories]
        self._initial: list[Any] = [None] * len(self._starts)
        self._parameters: list[Any] = [None] * len(region.kernel.parameters)
        self._starts_vary = any(value in environment.variables for value in self._starts)
        self._set_template()

    def add(self) -> int:
        if self._starts_vary:
            self._set_template()
        return self._table.add()

    def _set_template(self) -> None:
        initial = list(map(self._environment.token, self._starts))
        if any(map(operator.is_not, initial, self._initial)):
            self._initial = initial
            self._region.start(template := self._table.template, self._environment)
            for number, token in enumerate(self._parameters):
                if token is not None:
                    template.set_parameter(number, token)

    def remove(self, lane: int) -> None:
        self._table.remove(lane)

    def export_states(self, lanes: Sequence[int]) -> dict[str, Any]:
        memories = enumerate(self._region.memories)
        return {node.path: self._table.get_states(number, lanes) for number, node in memories}

    def load_states(self, lanes: Sequence[int], states: Mapping[str, Any]) -> None:
        for number, node in enumerate(self._region.memories):
            if node.path in states:
                self._table.set_states(number, lanes, states[node.path])

    def execute(self, lanes: Sequence[int], claim: Claim) -> None:
        kernel = self._region.kernel
        counted, nan_events = len(kernel.inputs), kernel.nan_events
        for number, (token, *_) in enumerate(claim.tokens[counted:]):
            if token is not self._parameters[number]:
                self._table.set_parameter(number, token)
                self._parameters[number] = token
        claim.outputs, fault = self._table.run(lanes, claim.tokens[:counted])
        claim.taken = claim.fired = len(claim.outputs[0])
        if fault is not None:
            stop_at(fault, claim)
        if kernel.nan_events != nan_events:
            warnings = (self._region.nan_warning(self._table.lane(lane)) for lane in lanes)
            if (first := next(filter(None, warnings), None)) is not None:
                self._environment.warn(first)
