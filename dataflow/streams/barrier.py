"""A checkpoint's work inside a network: find a moment to store, and tell the sinks afterwards.

Any moment between two turns will do, as long as no firing is half done. If one is, the nodes that
could begin another such firing are held until it has ended, and all the others go on. A generator
may be waiting for room behind a node that is held, so its channels grow for that while.

A node with many keys or windows takes long to encode. It alone is paused for that, and a thread
reads it while the event loop goes on. Only a control event or its end can change it meanwhile, and
neither waits for the thread: its work is thrown away instead.

None of this waits. `checkpoints.py` does the waiting, in this process or on a cluster's driver.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from dataflow.actors.actor import Actor
from dataflow.actors.calling import Calling
from dataflow.actors.channel import Channel
from dataflow.actors.deadlock import grown
from dataflow.actors.draining import find_sources
from dataflow.actors.network import Network
from dataflow.compiler.plan import Plan
from dataflow.errors import GraphError, StreamFailure
from dataflow.flow.keys.behavior import Keyed
from dataflow.flow.keys.queueing import KeyedQueues
from dataflow.flow.sinks import CommitGate
from dataflow.flow.time_windows import TimeWindow
from dataflow.graph.node import Node, nested_nodes
from dataflow.streams import snapshot
from dataflow.streams.snapshot_file import Kind

MOST_ON_LOOP = 1000
"""The keys or windows of one node that are not worth a thread."""


class Cut(NamedTuple):
    data: bytes | Callable[[], bytes | None]
    """Or what makes them in a thread, while the stream is held. It gives None after a change."""
    counts: dict[str, int]
    """By gate, how many of its tokens are in `data`, or in the sink already."""


class Barrier:
    def __init__(
        self,
        plan: Plan,
        network: Network,
        parameters: Callable[[], Mapping[str, Any]],
        restored: snapshot.Snapshot | None,
    ) -> None:
        """Made before the nodes open."""
        snapshot.check_declared(network)
        self._plan, self._network, self._parameters = plan, network, parameters
        self._gates = {a: a.behavior for a in network.actors if isinstance(a.behavior, CommitGate)}
        self.is_holding = False
        self._sources: set[Actor] = set()
        self._being_read: set[Actor] = set()
        """Those whose state a thread has, and that nothing has changed since the cut."""
        self._widened: dict[Channel, tuple[Any, Any]] = {}
        """The size that each had, and the size that it was given."""
        sinks = {gate.name: gate.outgoing[0].consumer.name for gate in self._gates}
        network.environment.committed = {
            sink: _committed(restored, gate, sink) for gate, sink in sinks.items()
        }

    def is_wanted(self) -> bool:
        """Whether a sink can get no further without a checkpoint."""
        return self._network.failure is None and any(
            gate.wants_checkpoint for gate in self._gates.values()
        )

    def hold(self, holding: bool) -> None:
        network = self._network
        if holding == self.is_holding:
            return
        self.is_holding, self._being_read = holding, set()
        network.set_holding(network.holding + (1 if holding else -1))
        self._pause()
        while self._widened:
            channel, (earlier, given) = self._widened.popitem()
            if (channel.capacity, channel.capacity_bytes) == given:
                channel.resize(*earlier)
        network.notify()

    def cut(self, *, may_postpone: bool = False) -> Cut | None:
        """The stream as it stands, or None if it must be held and asked again."""
        network = self._network
        begun = [actor for actor in network.actors if actor.is_mid_firing()]
        if begun or any(not (a.detached or a.spec.is_source) for a in network.working):
            blocked = [actor for actor in begun if actor in network.blocked]
            for actor in blocked if self.is_holding else ():
                self._make_room(actor)
            if blocked or not (self.is_holding and network.is_quiet):
                return None
        large = list(filter(_is_large, network.actors)) if may_postpone else []
        taken = snapshot.capture(self._plan, network, self._parameters(), postponed=large)
        finish = snapshot.begin_dump(attrs.evolve(taken, nodes=self._plan.derive(outline)))
        counts = {actor.name: gate.count for actor, gate in self._gates.items()}
        if not large:
            return Cut(finish({}, {}), counts)
        self.hold(True)
        self._being_read = set(large)
        self._pause()
        return Cut(functools.partial(self._encode, large, finish), counts)

    def note_change(self, actors: Iterable[Actor]) -> None:
        """A control event is about to change these."""
        self._being_read.difference_update(actors)

    def _encode(self, large: Sequence[Actor], finish: Callable[..., bytes]) -> bytes | None:
        def is_unchanged() -> bool:
            return all(actor in self._being_read and not actor.finished for actor in large)

        try:
            data = finish(*snapshot.states_of(self._plan, large))
        except Exception:
            if is_unchanged():
                raise
            return None
        return data if is_unchanged() else None

    def confirm(self, counts: Mapping[str, int]) -> None:
        """The cut that had these counts is on disk."""
        for actor, gate in self._gates.items():
            gate.release(counts.get(actor.name, 0))

    def pause_sources(self) -> None:
        """For good. Unlike an end, this flushes nothing."""
        if not self._sources:
            self._sources = find_sources(self._network)
            self._pause()

    def is_quiet(self) -> bool:
        return self._network.is_quiet

    def halt(self, failure: StreamFailure) -> None:
        self._network.halt(failure)

    def _pause(self) -> None:
        actors = self._network.actors if self.is_holding else ()
        held = filter(_fires_over_several_turns, actors)
        self._network.pause({*self._sources, *self._being_read, *held})

    def _make_room(self, actor: Actor) -> None:
        if actor.consumers_are_moving():
            return
        for channel in (each for each in actor.outgoing if each.is_full):
            earlier = channel.capacity, channel.capacity_bytes
            while channel.is_full:
                if (size := grown(channel, self._network.wiring.bounds)) is None:
                    raise GraphError(
                        f"node {actor.name!r} has more to give in one firing than "
                        f"{channel.spec.name} can hold; read a long input with a source class, "
                        "or raise max_capacity= and max_capacity_bytes= in compile"
                    )
                channel.resize(*size)
            self._widened[channel] = self._widened.get(channel, (earlier,))[0], size


def _fires_over_several_turns(actor: Actor) -> bool:
    behavior = actor.behavior
    return (
        behavior.code.yields if isinstance(behavior, Calling) else isinstance(behavior, KeyedQueues)
    )


def _is_large(actor: Actor) -> bool:
    behavior = actor.behavior
    if actor.finished or not isinstance(behavior, Keyed | TimeWindow):
        return False
    return behavior.idle_entries > MOST_ON_LOOP


def _committed(restored: snapshot.Snapshot | None, gate: str, sink: str) -> range | None:
    """What a sink's count can be: it has all that has left the snapshot, and may have the rest."""
    if restored is None:
        return range(1)
    batches = list(restored.queues.get(f"{sink}[0]", ()))
    if gate in restored.states:
        batches.append((restored.states[gate]["given"], restored.states[gate]["tokens"]))
    return range(batches[0][0], batches[-1][0] + len(batches[-1][1]) + 1) if batches else None


def outline(plan: Plan) -> dict[str, int]:
    """By path, a digest of each node's kind, wiring and types, but not of its code or constants."""
    nodes = [node for node in nested_nodes(plan.graph.nodes) if not node.is_static]
    return {node.path: zlib.crc32(_described(node).encode()) for node in nodes}


def _described(node: Node) -> str:
    reads = [None if value.node.is_static else value.path for value in node.inputs]
    types = [str(value.type) for value in node.outputs]
    reduce = getattr(node.attributes.get("reduce"), "__name__", None)
    return repr((node.operator.name, sorted(Kind.of(node).settings.items()), reduce, reads, types))
