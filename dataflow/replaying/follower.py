"""Follow a stream's events. They say how far each actor had got, and the actors catch up.

Reading a commit raises its actor's allowance of moves. Since the graph is a Kahn network, running
the actors to their allowances in any order leaves every channel as it was at that point of the
recorded run. A control event is applied there. Nothing depends on the recorded order of firings, so
a changed program replays too, and memory stays bounded by one batch.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from dataflow.actors.actor import Actor, Allowance
from dataflow.actors.behavior import Behavior, Choice, Choosing
from dataflow.actors.channel import ALL
from dataflow.actors.network import Network
from dataflow.actors.static import StaticScheduler
from dataflow.actors.wiring import ActorSpec, Environment
from dataflow.compiler.plan import Plan
from dataflow.recording.header import Header
from dataflow.recording.reader import Event
from dataflow.replaying.script import Script, recorded_error
from dataflow.streams import codec, parts
from dataflow.streams.core import Options, StreamCore


class Follower(StreamCore):
    """Call `begin`, `follow` for each batch, and `shut`. The `scripted` nodes are not called."""

    def __init__(
        self,
        plan: Plan,
        header: Header,
        options: Options,
        scripted: set[str],
        on_other_input: Callable[[Actor, str], None] | None = None,
    ) -> None:
        self._header, self._scripted, self._on_other_input = header, scripted, on_other_input
        self._scheduler = StaticScheduler(plan.graph.loop)
        parameters = _usable(plan, header.parameters)
        options = attrs.evolve(options, parameters=parameters, restore=header.snapshot)
        super().__init__(plan, self._scheduler, lambda: None, options)
        self._by_name = {actor.name: actor for actor in self.network.actors}
        self._counterparts: list[list[Actor]] = [[] for _ in header.actors]
        """For each recorded actor, those that hold its nodes in this program."""
        self._unrecorded: list[Actor] = []
        self._choices: dict[Actor, deque[Choice]] = {}
        self._taken: Counter[str] = Counter()
        self._match_actors()

    def begin(self) -> None:
        self.network.relieve = _end_as_recorded
        self.start(strict=False)

    def follow(self, events: Iterable[Event]) -> None:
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
        if spec.name not in self._scripted:
            return real
        return Script(real, len(spec.inputs), self._on_other_input)

    def _interrupt_from_graph(self, node: str) -> None:
        """The recording has the event, at the point where it took effect."""

    def _match_actors(self) -> None:
        numbers = {n: k for k, entry in enumerate(self._header.actors) for n in entry.nodes}
        for actor in self.network.actors:
            behavior, number = actor.behavior, numbers.get(actor.name)
            entry = None if number is None else self._header.actors[number]
            if isinstance(behavior, Script):
                actor.allowance = Allowance(ALL)
                if entry is None or not entry.recorded:
                    self._unrecorded.append(actor)
            elif entry is not None and entry.stepwise == behavior.stepwise:
                actor.allowance = Allowance()
            if number is not None and entry is not None:
                actor.firings = entry.firings
                self._counterparts[number].append(actor)
                if isinstance(behavior, Choosing):
                    self._script_choices(actor, behavior)
        for name, outlet in self.network.outlets.items():
            outlet.delivered = self._header.delivered.get(name, 0)
        for channel in self.network.channels:
            producer = getattr(channel, "producer", None)
            runs_ahead = isinstance(producer, Actor) and not (producer.plain or producer.allowance)
            if channel.spec.producer is None and not runs_ahead:
                channel.capacity = ALL - 1

    def _script_choices(self, actor: Actor, behavior: Choosing) -> None:
        queue = self._choices[actor] = deque()

        def chooser(inputs: Any) -> Choice | None:
            fits = queue and all(len(c.tokens) >= n for c, n in zip(inputs, queue[0], strict=False))
            return queue.popleft() if fits and actor.has_moves_due() else None

        behavior.chooser, behavior.ignores_room = chooser, True

    def _settle(self) -> None:
        self._scheduler.run(self.network)
        self._deliver()

    def _deliver(self) -> None:
        """Take the tokens that the owner had taken by now."""
        for name, count in self._taken.items():
            self._taken[name] -= len(self.network.deliver(self.network.outlets[name], count))

    def _follow(self, event: Event) -> None:
        network = self.network
        match event.kind, event.fields:
            case "fire", [number, _, _, moves, _]:
                for actor in self._counterparts[number]:
                    if actor.allowance is not None:
                        actor.allowance.moves += moves
                        actor.wake()
            case "input", [name, _] if not network.inlets[name].closed:
                network.accept(network.inlets[name], [self._input(name, t) for t in event.tokens])
            case "output", [name, count]:
                self._taken[name] += count
            case "end", [name]:
                network.close_inlet(network.inlets[name])
            case "choice" | "result" | "flush" | "finish" | "fault", [number, *_]:
                for actor in self._counterparts[number]:
                    self._prompt(actor, event)
            case "set" | "reset" | "interrupt", _:
                self._settle()
                self._control_as_recorded(event)

    def _input(self, name: str, token: Any) -> Any:
        return token

    def _prompt(self, actor: Actor, event: Event) -> None:
        if event.kind == "choice" and actor in self._choices:
            self._choices[actor].append(tuple(event.fields[1]))
        elif event.kind == "fault" and isinstance(actor.behavior, Script):
            self._settle()
            self.network.fail(actor, recorded_error(*event.fields[2]), event.fields[1])
        elif isinstance(actor.behavior, Script):
            actor.behavior.events.append(event)
        elif event.kind == "flush" and actor.allowance is not None:
            actor.allowance.may_flush = True
        actor.wake()

    def _control_as_recorded(self, event: Event) -> None:
        if event.kind == "set":
            self.set(_usable(self.plan, dict(zip(event.fields[0], event.tokens, strict=True))))
            return
        argument, firings = event.fields
        node = argument[0] if event.kind == "reset" else argument
        if not parts.has_node(self.plan, node):
            return
        if event.kind == "reset":
            self.reset(node, drained=argument[1])
            return
        self.interrupt(node)
        for actor in filter(None, map(self._by_name.get, firings)):
            actor.firings = firings[actor.name]
            self._on_interrupted(actor)

    def _on_interrupted(self, actor: Actor) -> None:
        """Its firing was cut short, at a point that the events do not tell."""


def _usable(plan: Plan, parameters: dict[str, Any]) -> dict[str, Any]:
    return {
        name: token
        for name, token in parameters.items()
        if name in plan.defaults and not isinstance(token, codec.Opaque)
    }


def _end_as_recorded(network: Network) -> None:
    """Actors held to their allowances are in no deadlock, and channels have no bound to raise."""
    for actor in list(network.ending):
        if actor.allowance is not None and actor.allowance.may_flush:
            actor.end()
