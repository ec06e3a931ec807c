"""The native back end: each region as one actor, whose claims are the lanes of one call."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

from dataflow.actors.batching import LONG_SECONDS
from dataflow.actors.behavior import Behavior, Claim, ParallelFor, Traits
from dataflow.actors.channel import Channel
from dataflow.actors.wiring import Environment
from dataflow.compiler.cost import step_seconds, weight_seconds
from dataflow.compiler.lanes import RegionLanes
from dataflow.compiler.lower import RegionSpec
from dataflow.compiler.partition import Lockstep, partition
from dataflow.compiler.plan import Unit
from dataflow.compiler.region import Region, stop_at
from dataflow.compiler.units import node_unit
from dataflow.flow.memory import FED, INITIAL, MEMORIZE, PREVIOUS
from dataflow.graph.lowering import can_hold, can_lower
from dataflow.graph.node import Node, Rates, Value
from dataflow.kernels.cpu.kernel import FEW_STEPS

WORK_PER_CALL = 48_000_000
"""Multiply-adds, or about a millisecond: one call must not hold the event loop for long."""


def fuse(
    nodes: Sequence[Node], outputs: Sequence[Value], constants: Mapping[Value, Any]
) -> list[Unit]:
    return [
        SharedRegion(part.members, part.leaving, constants).unit()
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
        and all(held.admits(value.type) for value in node.inputs)
        and can_hold(held)
        and (held.is_fixed or node.attributes["delay"] == 1)
    )


class SharedRegion(Region):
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
        memories = [node for node in nodes if node.operator is MEMORIZE]
        states = [(m.outputs[PREVIOUS], m.inputs[FED], m.attributes["delay"]) for m in memories]
        spec = RegionSpec(nodes, self.inputs, self.parameters, self.outputs, states, constants)
        super().__init__(spec, memories)
        cost, most = self.kernel.layout.cost, self.kernel.most_steps
        self.shared_seconds = weight_seconds(self.kernel)
        self._seconds = step_seconds(max(1, cost)) if isinstance(cost, int) else None
        self.may_be_long = (self._seconds or LONG_SECONDS) + self.shared_seconds >= LONG_SECONDS
        affordable = WORK_PER_CALL // max(1, cost) if isinstance(cost, int) else most
        self.limit = max(1, min(affordable, most))

    def estimate(self, inputs: Sequence[Channel], number: int) -> float:
        if self._seconds is not None:
            return self._seconds
        queues = (channel.tokens for channel in inputs[: len(self.inputs)])
        tokens = [queue[number] if number < len(queue) else None for queue in queues]
        return step_seconds(self.kernel.cost_of(tokens))

    def unit(self) -> Unit:
        inputs = [*self.inputs, *self.parameters]
        rates = Rates((1,) * len(inputs), (1,) * len(self.outputs))
        name = (self.outputs[0].node if self.outputs else self.nodes[-1]).path
        lanes = functools.partial(RegionLanes, self, self.limit)
        return Unit(
            name,
            self.nodes,
            inputs,
            self.outputs,
            rates,
            lambda env: RegionBehavior(self, env),
            kernel=self.kernel,
            region=self,
            lanes=None if self.may_be_long or self.kernel.layout.frame else lanes,
        )

    def execute(self, claims: Sequence[Claim], parallel_for: ParallelFor | None = None) -> None:
        behaviors: list[Any] = [claim.behavior for claim in claims]
        kernel, nan_events = self.kernel, self.kernel.nan_events
        try:
            lanes, tokens = [each.lane for each in behaviors], [claim.tokens for claim in claims]
            if self.parameters:
                tokens = list(map(self.take_parameters, lanes, tokens))
            results = kernel.run(lanes, tokens, parallel_for)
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

    def __init__(self, region: SharedRegion, environment: Environment) -> None:
        self.batch = self.region = region
        self.kernel, self.most_firings = region.kernel, region.limit
        self.needs = (1,) * (len(region.inputs) + len(region.parameters))
        self.lane = region.kernel.new_lane()
        self._environment, self._warned = environment, False
        region.start(self.lane, environment)

    def execute(self, claim: Claim) -> None:
        if (steps := claim.count) > FEW_STEPS:
            self.region.execute([claim])
            return
        kernel, lane, tokens = self.kernel, self.lane, claim.tokens
        nan_events = kernel.nan_events
        if lane.parameters:
            tokens = self.region.take_parameters(lane, tokens)
        claim.outputs = kernel.run_one(lane, tokens, steps)
        claim.taken = claim.fired = steps
        if kernel.can_fault or kernel.nan_events != nan_events:
            self.inspect(claim)

    def inspect(self, claim: Claim) -> None:
        """Look for what the machine code can only leave a mark of."""
        if not self._warned and (warning := self.region.nan_warning(self.lane)) is not None:
            self._warned = True
            self._environment.warn(warning)
        if self.lane.fault is not None:
            stop_at(self.lane.fault, claim)

    def close(self) -> None:
        """A network is cyclic, so a cache that it held would wait long for the collector."""
        if self.lane.held:
            self.region.start(self.lane, self._environment)

    def take_over(self, original: Self) -> None:
        self.lane.take_over(original.lane)
        self._warned = self.lane.first_nan is not None

    def export_state(self) -> dict[str, Any]:
        return self.region.export_state(self.lane)

    def load_state(self, states: dict[str, Any]) -> None:
        self.region.load_state(self.lane, states)
        self._warned = self.lane.first_nan is not None
