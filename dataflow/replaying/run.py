"""One pass through a recording: follow its events, and have the judge weigh what comes of them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dataflow.actors import deadlock
from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Behavior, Choosing
from dataflow.actors.wiring import ActorSpec, Environment
from dataflow.compiler.plan import Plan
from dataflow.errors import DeadlockError, GraphError, InputError
from dataflow.graph.tokens import conform
from dataflow.recording.events import RecordedEvent
from dataflow.recording.header import Header
from dataflow.recording.signatures import definition_of, single_nodes
from dataflow.replaying.findings import Finding
from dataflow.replaying.follower import Follower, tracks_of
from dataflow.replaying.judge import Judge
from dataflow.replaying.matching import Matching
from dataflow.replaying.script import Script
from dataflow.replaying.stand_in import LIVE_OR_ANEW, Recorded, StandIn
from dataflow.streams import codec
from dataflow.streams.endpoint import Options

_FED = ("input", "set", "result")
"""The events whose tokens the program gets."""


class ReplayRun(Follower):
    judge: Judge

    def __init__(
        self,
        path: Path,
        plan: Plan,
        header: Header,
        options: Options,
        matching: Matching,
        *,
        is_regrouped: bool,
    ) -> None:
        self._path, self._is_regrouped = path, is_regrouped
        self._nodes = single_nodes(plan)
        super().__init__(plan, header, options, matching)
        self.closing: RecordedEvent | None = None
        self.is_stuck = False
        """The program needs a token that the recording cannot give."""

    def play(
        self, judge: Judge, batches: Iterable[Iterable[RecordedEvent]], *, is_same: bool
    ) -> None:
        """`is_same` says that the program is the recorded one."""
        self.judge = judge
        self.network.observers = (judge,)
        self._check_nodes()
        self._check_parameters(self.header.parameters)
        self._resume_firings()
        if self.is_stuck:
            return
        self.begin()
        for events in batches:
            self.follow(self._usable(events))
            if self.is_stuck:
                return
        ended, error, busy = (False, None, None) if self.closing is None else self.closing.fields
        was_deadlocked = error is not None and error[0] == DeadlockError.__name__
        if error and was_deadlocked and is_same:
            self.network.halt(DeadlockError(error[1]))  # its cause may lie in the channels' bounds
        elif self.closing is not None:
            self._let_go(self._idle(() if ended else busy))
            if ended and judge.has_failed_as_recorded:
                self._run_to_the_end()
            judge.look_for_extras(is_complete=ended or busy == [])
        judge.counts_extras = False
        if judge.is_waiting:
            self._let_go(self._idle(()))
        judge.conclude(was_deadlocked=was_deadlocked)

    def _behavior(self, spec: ActorSpec, environment: Environment) -> Behavior:
        real, path, matching = spec.make(environment), spec.name, self.matching
        if path not in matching.scripted:
            return real
        definition, recorded = definition_of(node := self._nodes[path]), None
        if any(self.header.tracks[n].recorded for n in tracks_of([path], self.header, matching)):
            then = matching.then.get(path)
            recorded = Recorded(
                then.timeout if then else None,
                then.retries if then else 0,
                not matching.has_changed(path, "fallback"),
                not matching.has_changed(path, "retry_if"),
            )
        code = None if definition is None else definition.code_for(node, environment)
        return StandIn(real, len(spec.inputs), code, recorded, self.plan.graph.loop, self._differs)

    def _differs(self, actor: Actor, reason: str, *, stale: bool) -> None:
        self.judge.find(Finding(actor.name, actor.firings, reason, actor, is_stale=stale))

    def _check_nodes(self) -> None:
        """Find what voids a node's recorded results or choices, whatever its tokens."""
        matching = self.matching
        for actor in self.network.actors:
            path, behavior = actor.name, actor.behavior
            then, now = matching.then.get(path), matching.now.get(path)
            if isinstance(behavior, StandIn) and not self.tracks[actor]:
                definition = definition_of(self._nodes[path])
                is_fed = any(channel.spec.counted for channel in actor.inputs)
                if behavior.traits.merging or not is_fed or (definition and definition.is_class):
                    reason = f"it is impure and the recording has no results for it; {LIVE_OR_ANEW}"
                    self._differs(actor, reason, stale=True)
            elif not (then and now and isinstance(behavior, StandIn | Choosing)):
                continue
            elif (name := matching.changed_setting(path)) is not None:
                what = f"constant at input {name}" if name.isdigit() else f"setting {name!r}"
                reason = f"its {what} is not the recorded one; record anew"
                self._differs(actor, reason, stale=bool(actor.outputs))
            elif matching.has_changed(path, "pure_parts"):
                reason = f"its bodies have changed, and hold an impure node; {LIVE_OR_ANEW}"
                self._differs(actor, reason, stale=True)
            elif len(then.reads) != len(now.reads) and isinstance(behavior, StandIn):
                reason = f"it has {len(now.reads)} inputs, and had {len(then.reads)}; record anew"
                self._differs(actor, reason, stale=True)

    def _resume_firings(self) -> None:
        for actor in self.network.actors:
            path = self.matching.recorded_path(actor.name) or ""
            begun = self.header.begun.get(path, [])
            if (opaque := codec.find_opaque(begun)) is not None:
                self._stick(actor.name, actor.firings, opaque)
            elif isinstance(actor.behavior, StandIn):
                inputs = actor.inputs  # a constant is on its channel
                firings = [
                    [t or c.tokens[:1] for t, c in zip(f, inputs, strict=False)] for f in begun
                ]
                tokens = ([token for port in ports for token in port] for ports in firings)
                actor.behavior.resume(tokens, has_yielded=path in self.header.yielding)
                self.judge.resume(actor, firings)

    def _check_parameters(self, given: dict[str, Any]) -> None:
        for name, token in given.items():
            if name not in self.plan.defaults and self.header.signatures is not None:
                reason = "the stream set this parameter, and the program has none of that name"
                self.judge.find(Finding(f"parameter:{name}", 0, reason))
            elif name in self.plan.defaults and (opaque := codec.find_opaque(token)) is not None:
                self._stick(f"parameter:{name}", 0, opaque)

    def _usable(self, events: Iterable[RecordedEvent]) -> Iterator[RecordedEvent]:
        """A stand-in must never reach the program."""
        for event in events:
            if event.opaque is None or event.kind not in _FED:
                yield event
                continue
            self._settle()
            if event.kind == "set":
                self._check_parameters(dict(zip(event.fields[0], event.tokens, strict=True)))
            elif event.kind == "input":
                name = event.fields[0]
                self._stick(f"input:{name}", self.network.inlets[name].accepted, event.opaque)
            else:
                node = self.matching.present_path(self.header.tracks[event.fields[0]].nodes[0])
                actor = next((a for a in self.network.actors if a.name == node), None)
                if actor is None or not isinstance(actor.behavior, Script):
                    yield event
                    continue
                self._stick(node, actor.firings, event.opaque)
            return

    def _stick(self, where: str, number: int, opaque: codec.Opaque) -> None:
        self.is_stuck = True
        reason = f"a token cannot be replayed: {opaque.reason}"
        self.judge.find(Finding(where, number, reason, is_stale=True))

    def _follow(self, event: RecordedEvent) -> None:
        self.judge.expect(event)
        if event.kind == "close":
            self.closing = event
        super()._follow(event)

    def _deliver(self) -> None:
        self.judge.deliver()

    def _on_interrupted(self, actor: Actor) -> None:
        self.judge.forget(actor)

    def _input(self, name: str, token: Any) -> Any:
        where, type_ = f"{self._path}: input {name!r}", self.plan.inputs[name]
        was_array = self.header.inputs[name] == str(type_) and type_.is_array
        if was_array and not isinstance(token, np.ndarray):  # nested lists may be of any size
            raise InputError(
                f"{where}: expected an array, got {type(token).__name__}; it is damaged"
            )
        return conform(where, type_, token)

    def _control_as_recorded(self, event: RecordedEvent) -> None:
        if event.kind == "set":
            given = dict(zip(event.fields[0], event.tokens, strict=True))
            self._check_parameters(given)
            self.set({name: token for name, token in given.items() if name in self.plan.defaults})
            return
        try:
            super()._control_as_recorded(event)
        except GraphError as error:
            reason = f"the stream's {event.kind} of it is refused now: {error}"
            self.judge.find(Finding(str(event.fields[0]), 0, reason))

    def _idle_at_control(self, busy: Collection[int] | None) -> list[Actor]:
        """A node that waited within a region would run ahead on its own."""
        return [] if self._is_regrouped else self._idle(busy)

    def _idle(self, busy: Collection[int] | None) -> list[Actor]:
        """Those that had done all they could, and that would come to a stop if they were let go."""
        if busy is None:
            return []
        return [
            actor
            for actor, tracks in self.tracks.items()
            if not any(number in busy for number in tracks)
            and (actor.input_driven or (actor.spec.lazy and not (busy or actor.spec.is_source)))
        ]

    def _run_to_the_end(self) -> None:
        """The recorded stream did, so whatever a changed program has left is run too."""
        network = self.network
        for actor in network.actors:
            if isinstance(actor.behavior, Choosing):
                actor.behavior.chooser = actor.behavior.choose
                actor.wake()
        network.set_collecting(True)
        self._let_go(a for a in network.actors if not isinstance(a.behavior, Script))
        if not any(isinstance(a.behavior, Script) and not a.finished for a in network.actors):
            network.relieve = deadlock.relieve
            network.review()
            self._settle()
