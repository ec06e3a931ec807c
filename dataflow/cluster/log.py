"""A stream's log, which the driver keeps: its whole state as a *keyframe*, and the events since.

It is what a flight recorder holds, with two differences. It is pickled, so that any token can be
in it. And it has the states and unfinished firings of the nodes that replay does not call, since
those nodes have to go on afterwards.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

import attrs

from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Claim
from dataflow.actors.calling import Calling
from dataflow.cluster.in_flight import FiringsInFlight, Unfinished
from dataflow.cluster.messages import LogEntry
from dataflow.cluster.shipping import dumps, pack, unpack
from dataflow.compiler.plan import Plan
from dataflow.errors import RecordingWarning
from dataflow.recording.events import RecordedEvent
from dataflow.recording.header import Header, header_of
from dataflow.recording.journal import Witness
from dataflow.replaying.follower import Follower
from dataflow.replaying.matching import Matching
from dataflow.streams import snapshot
from dataflow.streams.core import StreamCore
from dataflow.streams.endpoint import Options

KEYFRAME_BYTES = 64 << 10
"""The events are replaced by a keyframe once they outgrow both this and the last one."""
_CHANGING_STATE = ("result", "reset", "interrupt")


@attrs.frozen
class Keyframe:
    header: Header
    """With the snapshot, and only the parameters that differ from the graph's."""
    states: dict[str, dict[str, Any]]
    """By actor, for those that the snapshot leaves out."""
    unfinished: dict[str, Unfinished]
    discarded: dict[str, int]

    @classmethod
    def take(
        cls,
        core: StreamCore,
        recorded: set[Actor],
        firings: FiringsInFlight,
        states: dict[str, Any],
    ) -> Keyframe:
        network, defaults = core.network, core.plan.defaults
        skipped = [actor for actor in network.actors if actor.name in states]
        header = header_of(core, snapshot.take(core.plan, network, {}, skipped), recorded)
        changed = {n: token for n, token in core.parameters.items() if token is not defaults[n]}
        discarded = {c.spec.name: c.discarded for c in network.channels if c.discarded}
        return cls(
            attrs.evolve(header, parameters=changed), states, firings.unfinished(), discarded
        )

    def load(self, core: StreamCore) -> None:
        """Complete a stream that has started from the snapshot, and has not fired."""
        network = core.network
        for actor, track in zip(network.actors, self.header.tracks, strict=True):
            actor.firings = track.firings
            if states := self.states.get(actor.name):
                actor.behavior.load_state(states)
        for name, outlet in network.outlets.items():
            outlet.delivered = self.header.delivered[name]
        for channel in network.channels:
            count = self.discarded.get(channel.spec.name, 0) - channel.discarded
            channel.discarded += count
            channel.produced += count


class Log(Witness):
    """Writes the log of a stream that has started, and has not fired."""

    def __init__(self, core: StreamCore, resumed: Keyframe | None) -> None:
        super().__init__(core)
        actors = core.network.actors
        # Replay must not hold up the worker, so it calls no node that waits, pure or not.
        self.recorded |= {actor for actor in actors if actor.behavior.traits.asynchronous}
        unfinished = _unfinished(actors, self.recorded, resumed)
        for actor in self.recorded:
            if unfinished[actor]:
                unfinished[actor].rewind(actor)
        self.firings = FiringsInFlight(unfinished, self.recorded, stateful=self.recorded)
        self._gap: str | None = None
        self._warned = False
        self._room = 0

    def keyframe(self) -> LogEntry:
        """Raises whatever keeps the stream's state from being stored."""
        data = dumps(Keyframe.take(self.core, self.recorded, self.firings, self.firings.states()))
        self._entries.clear()
        self._gap, self._room = None, max(KEYFRAME_BYTES, len(data))
        return LogEntry(data, is_keyframe=True)

    def next_entry(self) -> LogEntry:
        if not self._entries:
            return LogEntry(gap=self._gap)
        batch = self._seal()
        self._room -= len(batch or b"")
        is_due = self._gap is not None or self._room < 0
        if is_due and not snapshot.mid_firing(self.core.network, self.recorded):
            try:
                return self.keyframe()
            except Exception as error:
                self._room = KEYFRAME_BYTES
                self._warn(error)
        return LogEntry(batch, gap=self._gap)

    def on_input(self, name: str, tokens: Sequence[Any]) -> None:
        self._entries.append([(["input", name, len(tokens)], self._keep(tokens), ())])

    def on_commit(self, actor: Actor, claim: Claim) -> None:
        self._entries.append(self._commit(actor, actor.firings, claim))

    def on_output(self, name: str, tokens: Sequence[Any]) -> None:
        self._note(["output", name, len(tokens)])

    def _keep(self, tokens: Sequence[Any]) -> list[Any]:
        try:
            return [pack(token) for token in tokens]
        except Exception as error:
            self._gap = f"a token cannot be pickled: {error}"
            return []

    def _seal(self) -> bytes | None:
        events = [(event, parcels) for group in self._entries for event, parcels, _ in group]
        self._entries.clear()
        changed = self.recorded and any(event[0] in _CHANGING_STATE for event, _ in events)
        try:
            states = dumps(self.firings.states()) if changed else None
        except Exception as error:
            self._gap = str(error)
        return None if self._gap else pickle.dumps((events, states), pickle.HIGHEST_PROTOCOL)

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            self.core.warn(RecordingWarning(f"the stream may not survive its worker: {error}"))


def catch_up(plan: Plan, log: Sequence[bytes]) -> Keyframe:
    """The stream as it was at the end of its log."""
    keyframe: Keyframe = pickle.loads(log[0])
    if len(log) == 1:
        return keyframe
    scripted = {track.nodes[0] for track in keyframe.header.tracks if track.recorded}
    follower = Follower(plan, keyframe.header, Options(), Matching(scripted))
    try:
        return _follow(follower, keyframe, scripted, log[1:])
    finally:
        follower.shut()


def _follow(
    follower: Follower, start: Keyframe, scripted: set[str], batches: Sequence[bytes]
) -> Keyframe:
    actors = follower.network.actors
    recorded = {actor for actor in actors if actor.name in scripted}
    unfinished = _unfinished(actors, recorded, start)
    follower.begin()
    start.load(follower)
    firings = FiringsInFlight(unfinished, recorded, stateful=unfinished.keys() - recorded)
    follower.network.observers = (firings,)
    states, latest = start.states, None
    for batch in batches:
        events, changed = pickle.loads(batch)
        latest = changed or latest
        follower.follow(
            RecordedEvent(kind, fields, list(map(unpack, parcels)))
            for (kind, *fields), parcels in events
        )
    states = states if latest is None else pickle.loads(latest)
    return Keyframe.take(follower, recorded, firings, states | firings.states())


def _unfinished(
    actors: Sequence[Actor], recorded: set[Actor], keyframe: Keyframe | None
) -> dict[Actor, Unfinished]:
    known = {} if keyframe is None else keyframe.unfinished
    return {
        actor: known.get(actor.name, Unfinished())
        for actor in actors
        if actor in recorded or isinstance(actor.behavior, Calling)
    }
