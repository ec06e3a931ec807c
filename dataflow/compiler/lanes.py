"""A region with a table of states, whose lanes are keys."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from dataflow.actors.behavior import Claim
from dataflow.actors.wiring import Environment
from dataflow.errors import NaNWarning
from dataflow.flow.memory import INITIAL
from dataflow.graph.node import Node
from dataflow.kernels.cpu.kernel import Kernel
from dataflow.kernels.cpu.lane_table import LaneTable


class RegionLanes:
    """It is a `Lanes`."""

    def __init__(
        self, kernel: Kernel, memories: Sequence[Node], most_firings: int, environment: Environment
    ) -> None:
        self.most_firings = most_firings
        self._kernel, self._memories, self._environment = kernel, memories, environment
        self._table = LaneTable(kernel)
        self._starts = [memory.inputs[INITIAL] for memory in memories]
        self._initial: list[Any] = [None] * len(memories)
        self._parameters: list[Any] = [None] * len(kernel.parameters)
        self._starts_vary = any(value in environment.variables for value in self._starts)
        self._set_template()

    def add(self) -> int:
        if self._starts_vary:
            self._set_template()
        return self._table.add()

    def _set_template(self) -> None:
        initial = list(map(self._environment.token, self._starts))
        if any(map(operator.is_not, initial, self._initial)):
            self._initial, template = initial, self._table.template
            for number, memory in enumerate(self._memories):
                template.set_state(number, [initial[number]] * memory.attributes["delay"])

    def remove(self, lane: int) -> None:
        self._table.remove(lane)

    def export_state(self, lane: int) -> dict[str, Any]:
        view = self._table.lane(lane)
        return {node.path: {"held": view.get_state(n)} for n, node in enumerate(self._memories)}

    def load_state(self, lane: int, states: dict[str, Any]) -> None:
        view = self._table.lane(lane)
        for number, memory in enumerate(self._memories):
            if held := states.get(memory.path, {}).get("held"):
                if len(held) != (delay := memory.attributes["delay"]):
                    raise ValueError(f"expected {delay} tokens, got {len(held)}")
                view.set_state(number, held)

    def execute(self, lanes: Sequence[int], claim: Claim) -> None:
        kernel, counted = self._kernel, len(self._kernel.inputs)
        for number, (token, *_) in enumerate(claim.tokens[counted:]):
            if token is not self._parameters[number]:
                self._table.set_parameter(number, token)
                self._parameters[number] = token
        nan_events = kernel.nan_events
        claim.outputs, fault = self._table.run(lanes, claim.tokens[:counted])
        claim.taken = claim.fired = len(claim.outputs[0])
        if fault is not None:
            claim.error, claim.culprit = IndexError(fault.message), fault.path
        if kernel.nan_events != nan_events:
            marks = (self._table.lane(lane).first_nan for lane in lanes)
            if (first := next((mark for mark in marks if mark is not None), None)) is not None:
                self._environment.warn(NaNWarning.at(self._memories[first].path))
