"""Follow a stream's events. They say how far each node had got, and the actors catch up.

Reading a commit raises its nodes' counts of moves, and an actor is held to the least count among
its nodes. Since the graph is a Kahn network, running the actors that far in any order leaves every
channel as it was at that point of the recorded run. A control event is applied there. Nothing
depends on the recorded order of firings or on what was fused, and memory is bounded by one batch.

Counts mean little in a changed program, whose filter may pass more tokens. So a control event also
says which nodes were busy. Each other node had done all that it could, and is let go to do the
same: in the recorded program that changes nothing, and in another it is what a live run would do.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Collection, Iterable, Sequence
from time import perf_counter
from typing import Any

import attrs

from dataflow.actors.actor import Actor, Allowance
from dataflow.actors.behavior import Behavior, Choice, Choosing
from dataflow.actors.channel import ALL
from dataflow.actors.network import Network
from dataflow.actors.static import StaticScheduler
from dataflow.actors.wiring import ActorSpec, Environment
from dataflow.compiler.plan import Plan
from dataflow.recording.errors import recorded_error
from dataflow.recording.events import RecordedEvent
from dataflow.recording.header import Header
from dataflow.replaying.matching import Matching
from dataflow.replaying.script import Script
from dataflow.streams import codec
from dataflow.streams.core import StreamCore
from dataflow.streams.endpoint import Options


class Follower(StreamCore):
    """Call `begin`, `follow` for each batch, and `shut`."""

    def __init__(self, plan: Plan, header: Header, options: Options, matching: Matching) -> None:
        self.header, self.matching = header, matching
        self._scheduler = StaticScheduler(plan.graph.loop)
        parameters = {
            name: token
            for name, token in header.parameters.items()
            if name in plan.defaults and codec.find_opaque(token) is None
        }
        options = attrs.evolve(options, parameters=parameters, restore=header.snapshot)
        super().__init__(plan, self._scheduler, lambda: None, options, perf_counter)
        self.tracks: dict[Actor, list[int]] = {}
        """For each actor, the tracks that its nodes were in."""
        self._counterparts: list[list[Actor]] = [[] for _ in header.tracks]
        self._moves = [0] * len(header.tracks)
        self._granted: Counter[Actor] = Counter()
        self._choices: dict[Actor, deque[Choice]] = {}
        self._taken: Counter[str] = Counter()
        self._match_actors()

    def begin(self) -> None:
        self.network.relieve = _end_as_recorded
        self.start(strict=False)

    def follow(self, events: Iterable[RecordedEvent]) -> None:
        for event in events:
            self._follow(event)
        self._settle()

    def shut(self) -> None:
        try:
            self.close()
            self._scheduler.close(self.network)
        finally:
            self.release()

    def _behavior(self, spec: ActorSpec, environment: Environment) -> Behavior:
        real = spec.make(environment)
        return Script(real, len(spec.inputs)) if spec.name in self.matching.scripted else real

    def _interrupt_from_graph(self, node: str) -> None:
        """The recording has the event, at the point where it took effect."""

    def _match_actors(self) -> None:
        tracks = self.header.tracks
        for actor in self.network.actors:
            behavior = actor.behavior
            mine = tracks_of(actor.spec.nodes, self.header, self.matching)
            if isinstance(behavior, Script):
                mine = [number for number in mine[:1] if tracks[number].recorded]
                actor.allowance = Allowance(ALL)
            elif mine and all(
                tracks[number].stepwise == behavior.traits.stepwise for number in mine
            ):
                actor.allowance = Allowance()
            self.tracks[actor] = mine
            actor.firings = min((tracks[number].firings for number in mine), default=0)
            for number in mine:
                self._counterparts[number].append(actor)
            if mine and isinstance(behavior, Choosing):
                self._script_choices(actor, behavior)
        for name, outlet in self.network.outlets.items():
            outlet.delivered = self.header.delivered.get(name, 0)
        for channel in self.network.channels:
            producer = getattr(channel, "producer", None)
            runs_ahead = isinstance(producer, Actor) and not (
                producer.input_driven or producer.allowance
            )
            if channel.spec.producer is None and not runs_ahead:
                channel.resize(ALL - 1)

    def _script_choices(self, actor: Actor, behavior: Choosing) -> None:
        queue = self._choices[actor] = deque()

        def chooser(inputs: Any) -> Choice | None:
            if not queue:
                is_free = actor.allowance is None and not behavior.traits.on_demand
                return behavior.choose(inputs) if is_free else None
            fits = all(len(c.tokens) >= n for c, n in zip(inputs, queue[0], strict=False))
            return queue.popleft() if fits else None

        behavior.chooser, behavior.ignores_room = chooser, True

    def _settle(self) -> None:
        self._scheduler.run(self.network)
        self._deliver()

    def _deliver(self) -> None:
        """Take the tokens that the owner had taken by now."""
        for name, count in self._taken.items():
            self._taken[name] -= len(self.network.deliver(self.network.outlets[name], count))

    def _follow(self, event: RecordedEvent) -> None:
        network = self.network
        match event.kind, event.fields:
            case "fire", [number, _, _, moves, _]:
                self._moves[number] += moves
                for actor in self._counterparts[number]:
                    self._grant(actor)
            case "input", [name, _] if not network.inlets[name].closed:
                network.accept(network.inlets[name], [self._input(name, t) for t in event.tokens])
            case "output", [name, count]:
                self._taken[name] += count
            case "fail", [node, *_]:
                path = self.matching.present_path(node)
                for actor in network.actors:
                    if isinstance(actor.behavior, Script) and path in actor.spec.nodes:
                        actor.behavior.culprit = path
            case "end", [name]:
                network.close_inlet(network.inlets[name])
            case "choice" | "attempt" | "result" | "flush" | "finish" | "fault", [number, *_]:
                for actor in self._counterparts[number]:
                    self._prompt(actor, event)
            case "set" | "reset" | "interrupt" | "leave", [*_, busy]:
                self._settle()
                held = self._let_go(self._idle_at_control(busy))
                self._control_as_recorded(event)
                for actor, allowance in held.items():
                    actor.allowance = allowance

    def _input(self, name: str, token: Any) -> Any:
        return token

    def _grant(self, actor: Actor) -> None:
        if actor.allowance is not None:
            least = min(self._moves[number] for number in self.tracks[actor])
            actor.allowance.moves += least - self._granted[actor]
            self._granted[actor] = least
            actor.wake()

    def _prompt(self, actor: Actor, event: RecordedEvent) -> None:
        if event.kind == "choice" and actor in self._choices:
            self._choices[actor] += self._in_present_order(actor, event.fields[1])
        elif event.kind == "fault" and isinstance(actor.behavior, Script):
            self._settle()
            self.network.fail(actor, recorded_error(*event.fields[2]), event.fields[1])
        elif isinstance(actor.behavior, Script):
            actor.behavior.events.append(event)
        elif event.kind == "flush" and actor.allowance is not None:
            actor.allowance.may_flush = True
        actor.wake()

    def _in_present_order(self, actor: Actor, choice: Sequence[int]) -> list[Choice]:
        """A merge's inputs may have been listed in another order, or be more or fewer."""
        if not actor.behavior.traits.merging:
            return [tuple(choice)]
        then, now = self.matching.then.get(actor.name), self.matching.now.get(actor.name)
        port = list(choice).index(1)
        if then and now and then.reads != now.reads and then.reads[port] in now.reads:
            port = now.reads.index(then.reads[port])
        ports = range(len(actor.inputs))
        return [tuple(int(each == port) for each in ports)] if port in ports else []

    def _idle_at_control(self, busy: Collection[int] | None) -> list[Actor]:
        """The actors to let go first. The program that was recorded needs none."""
        return []

    def _let_go(self, actors: Iterable[Actor]) -> dict[Actor, Allowance]:
        """Let them do all that they can. Returns what would hold them again, from there."""
        held = {}
        for actor in actors:
            if (allowance := actor.allowance) is not None:
                moves = ALL if isinstance(actor.behavior, Script) else 0
                held[actor], actor.allowance = Allowance(moves, allowance.may_flush), None
                actor.wake()
        self._settle()
        return held

    def _control_as_recorded(self, event: RecordedEvent) -> None:
        match event.kind, event.fields:
            case "set", [names, _]:
                self.set(dict(zip(names, event.tokens, strict=True)))
            case "reset", [node, drained, _]:
                self.reset(node and self.matching.present_path(node), drained=drained)
            case "leave", _:
                self.begin_drain(flush=False)  # the inputs' ends are events of their own
            case "interrupt", [node, firings, _]:
                self.interrupt(self.matching.present_path(node))
                for actor in self.network.actors:
                    paths = map(self.matching.recorded_path, actor.spec.nodes)
                    if counts := [firings[path] for path in paths if path in firings]:
                        actor.firings = min(counts)
                        self._on_interrupted(actor)

    def _on_interrupted(self, actor: Actor) -> None:
        """Its firing was cut short, at a point that the events do not tell."""


def tracks_of(nodes: Iterable[str], header: Header, matching: Matching) -> list[int]:
    """The tracks that these nodes were in, in the order of the nodes."""
    numbers = (header.track_numbers.get(matching.recorded_path(path) or "") for path in nodes)
    return list(dict.fromkeys(number for number in numbers if number is not None))


def _end_as_recorded(network: Network) -> None:
    """Actors held to their allowances are in no deadlock, and channels have no bound to raise."""
    for actor in list(network.ending):
        if actor.allowance is not None and actor.allowance.may_flush:
            actor.end()
