"""The native back end: each region as one actor, whose claims are the lanes of one call."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from dataflow.actors.batching import LONG_SECONDS
from dataflow.actors.behavior import Behavior, Claim, ParallelFor, Traits
from dataflow.actors.channel import Channel
from dataflow.actors.wiring import Environment
from dataflow.compiler.cost import kernel_seconds
from dataflow.compiler.lanes import RegionLanes
from dataflow.compiler.lower import RegionSpec
from dataflow.compiler.native import kernel_of
from dataflow.compiler.partition import Lockstep, partition
from dataflow.compiler.plan import Unit
from dataflow.compiler.units import node_unit
from dataflow.errors import NaNWarning
from dataflow.flow.memory import FED, INITIAL, MEMORIZE, PREVIOUS
from dataflow.graph.lowering import can_hold, can_lower
from dataflow.graph.node import Node
from dataflow.graph.operator import Rates
from dataflow.graph.value import Value
from dataflow.kernels.cpu.kernel import Lane

WORK_PER_CALL = 48_000_000
"""Multiply-adds, or about a millisecond: one call must not hold the event loop for long."""


def fuse(
    nodes: Sequence[Node], outputs: Sequence[Value], constants: Mapping[Value, Any]
) -> list[Unit]:
    return [
        _Region(part.members, part.leaving, constants).unit()
        if part.is_fused
        else node_unit(*part.members)
        for part in partition(nodes, outputs, Lockstep(_is_fusable))
    ]


def _is_fusable(node: Node) -> bool:
    if node.operator is not MEMORIZE:
        return node.operator.kernel is not None and can_lower(node)
    held = node.attributes["type"]
    return (
        node.attributes["steps"] is None
        and node.inputs[INITIAL].node.is_static
        and all(value.type == held for value in node.inputs)
        and can_hold(held)
    )


class _Region:
    """The machine code that all streams share, and that executes their claims together."""

    def __init__(
        self, nodes: list[Node], leaving: set[Value], constants: Mapping[Value, Any]
    ) -> None:
        inside = set(nodes)
        operands = dict.fromkeys(
            value
            for node in nodes
            for value in (node.inputs[FED:] if node.operator is MEMORIZE else node.inputs)
            if value.node not in inside and value not in constants
        )
        self.nodes = nodes
        self.inputs = [value for value in operands if not value.node.is_static]
        self.parameters = [value for value in operands if value.node.is_static]
        self.outputs = [value for node in nodes for value in node.outputs if value in leaving]
        self.memories = [node for node in nodes if node.operator is MEMORIZE]
        states = [
            (memory.outputs[PREVIOUS], memory.inputs[FED], memory.attributes["delay"])
            for memory in self.memories
        ]
        cut = RegionSpec(nodes, self.inputs, self.parameters, self.outputs, states, constants)
        self.kernel = kernel_of(cut)
        affordable = WORK_PER_CALL // max(1, self.kernel.layout.cost)
        self.limit = max(1, min(affordable, self.kernel.most_steps))
        self._seconds = kernel_seconds(self.kernel)
        self.may_be_long = self._seconds >= LONG_SECONDS

    def estimate(self, inputs: Sequence[Channel], number: int) -> float:
        return self._seconds

    def unit(self) -> Unit:
        inputs = [*self.inputs, *self.parameters]
        rates = Rates((1,) * len(inputs), (1,) * len(self.outputs))
        name = (self.outputs[0].node if self.outputs else self.nodes[-1]).path
        lanes = functools.partial(RegionLanes, self.kernel, self.memories, self.limit)
        return Unit(
            name,
            self.nodes,
            inputs,
            self.outputs,
            rates,
            lambda env: RegionBehavior(self, env),
            kernel=self.kernel,
            lanes=None if self.may_be_long else lanes,
        )

    def execute(self, claims: Sequence[Claim], parallel_for: ParallelFor | None = None) -> None:
        behaviors: list[Any] = [claim.behavior for claim in claims]
        kernel, nan_events = self.kernel, self.kernel.nan_events
        try:
            tokens = [claim.tokens for claim in claims]
            if self.parameters:
                tokens = list(map(RegionBehavior.take_parameters, behaviors, tokens))
            results = kernel.run([behavior.lane for behavior in behaviors], tokens, parallel_for)
        except Exception as error:
            if len(claims) == 1:
                claims[0].error = error
                return
            # The kernel checks before it changes any state, so the culprit can be singled out.
            for claim in claims:
                self.execute([claim])
            return
        for claim, outputs in zip(claims, results, strict=True):
            claim.outputs = outputs
            claim.taken = claim.fired = claim.count
        if kernel.can_fault or kernel.nan_events != nan_events:
            for behavior, claim in zip(behaviors, claims, strict=True):
                behavior.inspect(claim)


class RegionBehavior(Behavior):
    """One stream's part in a region."""

    traits = Traits(regular=True)

    def __init__(self, region: _Region, environment: Environment) -> None:
        self.batch = self.region = region
        self.kernel, self.most_firings = region.kernel, region.limit
        self.needs = (1,) * (len(region.inputs) + len(region.parameters))
        self.lane = Lane(region.kernel)
        self._warn, self._warned = environment.warn, False
        self._parameters: list[Any] = [None] * len(region.parameters)
        for number, memory in enumerate(region.memories):
            initial = environment.token(memory.inputs[INITIAL])
            self.lane.set_state(number, [initial] * memory.attributes["delay"])

    def execute(self, claim: Claim) -> None:
        if claim.count > 1:
            self.region.execute([claim])
            return
        kernel = self.kernel
        nan_events = kernel.nan_events
        tokens = self.take_parameters(claim.tokens) if self._parameters else claim.tokens
        claim.outputs = kernel.run_one(self.lane, tokens)
        claim.taken = claim.fired = 1
        if kernel.can_fault or kernel.nan_events != nan_events:
            self.inspect(claim)

    def inspect(self, claim: Claim) -> None:
        """Look for what the machine code can only leave a mark of."""
        self.look_for_nan()
        if (fault := self.lane.fault) is not None:
            claim.taken = claim.fired = len(claim.outputs[0]) if claim.outputs else 0
            claim.error, claim.culprit = IndexError(fault.message), fault.path

    def look_for_nan(self) -> None:
        if self.lane.first_nan is not None and not self._warned:
            self._warned = True
            self._warn(NaNWarning.at(self.region.memories[self.lane.first_nan].path))

    def export_state(self) -> dict[str, Any]:
        memories = enumerate(self.region.memories)
        return {memory.path: {"held": self.lane.get_state(number)} for number, memory in memories}

    def load_state(self, states: dict[str, Any]) -> None:
        for number, memory in enumerate(self.region.memories):
            if held := states.get(memory.path, {}).get("held"):
                if len(held) != memory.attributes["delay"]:
                    raise ValueError(
                        f"expected {memory.attributes['delay']} tokens, got {len(held)}"
                    )
                self.lane.set_state(number, held)
                self._warned = self.lane.first_nan is not None

    def take_parameters(self, tokens: Sequence[list[Any]]) -> Sequence[list[Any]]:
        """Write the parameters that have changed, and return the other inputs' tokens."""
        counted = len(self.region.inputs)
        for slot, supplied in enumerate(tokens[counted:]):
            if supplied[0] is not self._parameters[slot]:
                self.lane.set_parameter(slot, supplied[0])
                self._parameters[slot] = supplied[0]
        return tokens[:counted]
