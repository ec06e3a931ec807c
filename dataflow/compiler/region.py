"""A region's machine code with its Memorize nodes. It is how any region is run.

An actor, the keys of `flow.keyed` and a step of a body each hold lanes of one.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from dataflow.actors.behavior import Claim
from dataflow.actors.wiring import Environment
from dataflow.compiler.lower import RegionSpec
from dataflow.compiler.native import kernel_of
from dataflow.errors import NaNWarning
from dataflow.flow.memory import INITIAL
from dataflow.graph.node import Node
from dataflow.kernels.cpu.lane import Fault, Lane


class Region:
    def __init__(self, spec: RegionSpec, memories: Sequence[Node] = ()) -> None:
        self.kernel = kernel_of(spec)
        self.memories = memories
        """The nodes of its states, in their order."""
        self._starts = [memory.inputs[INITIAL] for memory in memories]
        self._last_start: tuple[list[Any], Lane | None] = [], None
        self._counted = len(spec.inputs)

    def start(self, lane: Lane, environment: Environment) -> None:
        """Streams mostly start alike, so the last start is kept, to be copied."""
        initial = list(map(environment.token, self._starts))
        last, template = self._last_start
        if template is None or not all(map(operator.is_, initial, last)):
            template = self.kernel.new_lane()
            for number, (memory, token) in enumerate(zip(self.memories, initial, strict=True)):
                template.set_state(number, [token] * memory.attributes["delay"])
            self._last_start = initial, template
        lane.take_over(template)

    def take_parameters(self, lane: Lane, tokens: Sequence[list[Any]]) -> Sequence[list[Any]]:
        """The last ports are parameters. Set them, and return the other ports' tokens."""
        for number, supplied in enumerate(tokens[self._counted :]):
            lane.set_parameter(number, supplied[0])
        return tokens[: self._counted]

    def export_state(self, lane: Lane) -> dict[str, Any]:
        return {node.path: {"held": lane.get_state(n)} for n, node in enumerate(self.memories)}

    def load_state(self, lane: Lane, states: dict[str, Any]) -> None:
        for number, memory in enumerate(self.memories):
            if held := states.get(memory.path, {}).get("held"):
                if len(held) != (delay := memory.attributes["delay"]):
                    raise ValueError(f"expected {delay} tokens, got {len(held)}")
                lane.set_state(number, held)

    def nan_warning(self, lane: Lane) -> NaNWarning | None:
        first = lane.first_nan
        return None if first is None else NaNWarning.at(self.memories[first].path)


def stop_at(fault: Fault, claim: Claim) -> None:
    """The claim's outputs end where the fault came."""
    claim.taken = claim.fired = len(claim.outputs[0]) if claim.outputs else 0
    claim.error, claim.culprit = fault.error, fault.path
