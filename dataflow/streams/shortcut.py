"""A `step` straight into machine code, for a program that is one region.

When such a stream is at rest with empty channels, a token on each input makes exactly one firing,
and one token on each output. The channels would add nothing but their cost, which for a small model
is as much as the arithmetic. A token is accepted only as it is run, so until then the step can be
cancelled, or fall back to the ordinary path, with nothing to undo.
"""

from __future__ import annotations

import itertools
from time import perf_counter
from typing import Any

import numpy as np

from dataflow.actors.behavior import Claim
from dataflow.actors.supervisor import Dispatcher
from dataflow.compiler.fusion import RegionBehavior
from dataflow.streams.core import Outputs, StreamCore


class Shortcut:
    __slots__ = (
        "_actor", "_behavior", "_core", "_dispatcher", "_inputs", "_network", "_outputs",
        "_results", "_waiting",
    )  # fmt: skip

    def __init__(self, core: StreamCore, dispatcher: Dispatcher, behavior: RegionBehavior) -> None:
        self._core, self._network, self._dispatcher = core, core.network, dispatcher
        (self._actor,) = core.network.actors
        self._behavior = behavior
        self._waiting: dict[Shortcut, Any] = dispatcher.shortcuts
        self._results: Any = None
        types = core.plan.inputs
        self._inputs = [
            (inlet.name, types[inlet.name].shape, types[inlet.name].dtype, inlet, channel)
            for channel in self._actor.inputs
            if channel.spec.counted
            for inlet in [core.network.inlets[channel.producer.name]]
        ]
        self._outputs = [
            (name, port)
            for name, outlet in core.network.outlets.items()
            for port, channels in enumerate(self._actor.outputs)
            if outlet.channel in channels
        ]

    @classmethod
    def find(cls, core: StreamCore, dispatcher: Dispatcher) -> Shortcut | None:
        network = core.network
        if len(network.actors) != 1 or any(each.watches_channels for each in network.observers):
            return None
        (actor,) = network.actors
        behavior = actor.behavior
        if not isinstance(behavior, RegionBehavior) or behavior.region.kernel.can_fault:
            return None
        is_direct = all(
            [channel.consumer for channel in inlet.channels] == [actor]
            for inlet in network.inlets.values()
        ) and all(outlet.channel in actor.outgoing for outlet in network.outlets.values())
        return cls(core, dispatcher, behavior) if is_direct else None

    def open(self) -> None:
        """At the start, and after an ordinary step. Whatever else touches the network closes it."""
        network = self._network
        if network.open_inlets == len(network.inlets) and not network.pending:
            self._behavior.take_parameters([channel.tokens for channel in self._actor.inputs])
            queues = [channel for channel in network.channels if channel.spec.producer is None]
            network.is_quiet = not any(channel.tokens for channel in queues)

    async def step(self, feeds: Any) -> Outputs | None:
        """None means that nothing has happened, and the ordinary path must be taken."""
        if type(feeds) is not dict or len(feeds) != len(self._inputs):
            return None
        tokens = []
        for name, shape, dtype, _, _ in self._inputs:
            token = feeds.get(name)
            if type(token) is not np.ndarray or token.dtype is not dtype or token.shape != shape:
                return None
            tokens.append((token,))
        in_company = self._dispatcher.should_yield(self._core)
        if in_company or self._network.observers:
            tokens = [(token.copy(),) for (token,) in tokens]
        if in_company:
            await self._run_in_company(tokens)
        else:
            await self._dispatcher.loop.check_cancelled()
            self._run([self], [tokens])
        results, self._results = self._results, None
        if results is None:
            return None
        if self._core.warnings:
            self._keep(results)
            return self._core.collect()
        for observer in self._network.observers:
            for name, port in self._outputs:
                observer.on_output(name, results[port])
        return {name: results[port][:] for name, port in self._outputs}

    async def _run_in_company(self, tokens: list[Any]) -> None:
        """The first task to come back from the checkpoint runs the others' tokens with its own."""
        network, waiting = self._network, self._waiting
        network.collecting, waiting[self] = True, tokens
        try:
            await self._dispatcher.loop.checkpoint()
            if self in waiting:
                given = {self: waiting.pop(self)}
                most = self._dispatcher.most_firings(self._behavior.region)
                for other in list(itertools.islice(waiting, most - 1)):
                    given[other] = waiting.pop(other)
                if lanes := [each for each in given if each._network.is_quiet]:
                    self._run(lanes, [given[each] for each in lanes])
        except BaseException:
            waiting.pop(self, None)
            results, self._results = self._results, None
            if results is not None:
                self._keep(results)
            raise
        finally:
            network.collecting = False

    def _run(self, lanes: list[Shortcut], tokens: list[Any]) -> None:
        kernel, start = self._behavior.region.kernel, perf_counter()
        alarms = kernel.alarms
        if len(lanes) == 1:
            results = [kernel.run_one(lanes[0]._behavior.lane, tokens[0])]
        else:
            memories = [each._behavior.lane for each in lanes]
            results = kernel.run(memories, tokens, self._dispatcher.crew)
        seconds = (perf_counter() - start) / len(lanes)
        for each, given, outputs in zip(lanes, tokens, results, strict=True):
            if each._network.observers:
                each._announce(given, outputs)
            each._results = outputs
            each._actor.firings += 1
            each._actor.seconds += seconds
            for _, _, _, inlet, channel in each._inputs:
                inlet.accepted += 1
                channel.produced += 1
            if kernel.alarms != alarms:
                each._behavior.look_for_nan()

    def _announce(self, given: Any, outputs: Any) -> None:
        claim = Claim(
            self._behavior, 1, self._behavior.needs, [], 1, taken=1, fired=1, outputs=outputs
        )
        for observer in self._network.observers:
            for (name, *_), tokens in zip(self._inputs, given, strict=True):
                observer.on_input(name, tokens)
            observer.on_commit(self._actor, claim)

    def _keep(self, results: Any) -> None:
        """Leave the output for the next call."""
        self._network.is_quiet = False
        for name, port in self._outputs:
            self._network.outlets[name].channel.put(results[port])
