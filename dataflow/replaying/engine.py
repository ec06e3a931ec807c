"""Replay. The recording says how far each actor had got, and the actors catch up.

Reading a commit raises its actor's allowance of moves. Since the graph is a Kahn network, running
the actors to their allowances in any order leaves every channel as it was at that point of the
recorded run. A control event is applied there. Nothing depends on the recorded order of firings, so
a changed program replays too, and memory stays bounded by one batch.
"""

from __future__ import annotations

import itertools
import os
from collections import deque
from collections.abc import Iterable
from typing import Any

import attrs

from dataflow.actors import deadlock
from dataflow.actors.actor import Actor, Allowance
from dataflow.actors.behavior import Behavior, Choice, Choosing
from dataflow.actors.channel import ALL
from dataflow.actors.network import Network
from dataflow.actors.static import StaticScheduler
from dataflow.actors.wiring import ActorSpec, Environment
from dataflow.compiler.plan import Plan
from dataflow.errors import DeadlockError, InputError, UsageError, choices
from dataflow.graph.tokens import conform
from dataflow.program import Program, watchers_for
from dataflow.recording.header import fingerprint, recorded_names
from dataflow.recording.reader import Event, Recording
from dataflow.replaying.judge import Judge
from dataflow.replaying.report import Report
from dataflow.replaying.script import Script, recorded_error
from dataflow.replaying.tokens import Tolerance
from dataflow.streams import codec, parts
from dataflow.streams.core import Options, StreamCore


def replay(
    path: str | os.PathLike[str],
    program: Program,
    *,
    live: Iterable[str] = (),
    context: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    keep_outputs: bool = True,
    record: str | os.PathLike[str] | None = None,
    trace: str | os.PathLike[str] | None = None,
) -> Report:
    """Run a recording through a program, with no event loop, network or waiting.

    Impure nodes and sinks give their recorded results, unless they are named in `live`. Every node
    is compared bit for bit; with `rtol` or `atol`, only the outputs are, and within that tolerance.
    `record` writes the replay as a new recording, whose expected outputs are this program's.
    """
    if not isinstance(program, Program):
        raise UsageError(f"replay takes a path and a program, got {type(program).__name__} second")
    plan = program._plan
    called = [live] if isinstance(live, str) else live
    scripted = recorded_names(plan).difference(*(parts.named_paths(plan, name) for name in called))
    tolerance = None if rtol is None and atol is None else Tolerance(rtol or 0.0, atol or 0.0)
    with Recording(path) as recording:
        options = Options(context=context, watchers=watchers_for(record, trace))
        with recording.checking():
            run = _Replay(plan, recording, options, scripted, tolerance, keep_outputs)
        try:
            with recording.checking():
                return run.play()
        finally:
            run.shut()


class _Replay(StreamCore):
    def __init__(
        self,
        plan: Plan,
        recording: Recording,
        options: Options,
        scripted: set[str],
        tolerance: Tolerance | None,
        keep: bool,
    ) -> None:
        self._recording, self._header = recording, recording.header
        self._scripted, self._is_exact = scripted, tolerance is None
        self._check_inputs(plan)
        self._scheduler = StaticScheduler(plan.graph.loop)
        parameters = _usable(plan, self._header.parameters)
        options = attrs.evolve(options, parameters=parameters, restore=self._header.snapshot)
        super().__init__(plan, self._scheduler, lambda: None, options)
        self._judge = Judge(self._header, self.network, tolerance, keep=keep)
        self._by_name = {actor.name: actor for actor in self.network.actors}
        self._followers: list[list[Actor]] = [[] for _ in self._header.actors]
        self._unrecorded: list[Actor] = []
        self._choices: dict[Actor, deque[Choice]] = {}
        self._closing_event: Event | None = None
        self._lost: str | None = None
        self._match_actors()

    def play(self) -> Report:
        self.network.observers = (self._judge,)
        self.network.relieve = _end_as_recorded
        batches = iter(self._recording)
        first = next(batches, [])
        self._foresee(first)  # a node may fail as it opens
        self.start(strict=False)
        for actor in self._unrecorded:
            self._drop_unrecorded(actor)
        for events in itertools.chain([first], batches):
            self._foresee(events)
            for event in events:
                self._follow(event)
            self._settle()
        return self._report()

    def shut(self) -> None:
        try:
            self.close()
            self._scheduler.close(self.network)
        finally:
            self.release()

    def _foresee(self, events: list[Event]) -> None:
        for event in events:
            if event.kind == "fail":
                self._judge.expect_failure(*event.fields)

    def _check_inputs(self, plan: Plan) -> None:
        for name in sorted(self._header.inputs.keys() ^ plan.inputs.keys()):
            has = "the program" if name in plan.inputs else "the recording"
            raise InputError(
                f"{self._recording.path}: only {has} has the input {name!r}; replay needs the "
                f"recorded inputs: {choices(name, self._header.inputs)}"
            )

    def _behavior(self, spec: ActorSpec, environment: Environment) -> Behavior:
        real = spec.make(environment)
        if spec.name not in self._scripted:
            return real
        return Script(real, len(spec.inputs), self._differs if self._is_exact else None)

    def _differs(self, actor: Actor, reason: str) -> None:
        self._judge.differs(actor.name, actor.firings, reason)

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
                self._followers[number].append(actor)
                if isinstance(behavior, Choosing):
                    self._script_choices(actor, behavior)
        for name, outlet in self.network.outlets.items():
            outlet.delivered = self._header.delivered.get(name, 0)
        for channel in self.network.channels:
            producer = getattr(channel, "producer", None)
            runs_ahead = isinstance(producer, Actor) and not (producer.plain or producer.allowance)
            if channel.spec.producer is None and not runs_ahead:
                channel.capacity = ALL - 1

    def _drop_unrecorded(self, actor: Actor) -> None:
        if actor.outputs:
            reason = "it is impure and the recording has no results for it; name it in live="
            self._judge.differs(actor.name, 0, reason)
            self._lost = f"node {actor.name!r} has no recorded results"
        actor.finish(broken=True)

    def _script_choices(self, actor: Actor, behavior: Choosing) -> None:
        queue = self._choices[actor] = deque()

        def chooser(inputs: Any) -> Choice | None:
            fits = queue and all(len(c.tokens) >= n for c, n in zip(inputs, queue[0], strict=False))
            return queue.popleft() if fits and actor.has_moves_due() else None

        behavior.chooser, behavior.ignores_room = chooser, True

    def _settle(self) -> None:
        self._scheduler.run(self.network)
        self._judge.deliver()

    def _follow(self, event: Event) -> None:
        network = self.network
        match event.kind, event.fields:
            case "fire", [number, _, _, moves, _]:
                self._judge.expect_firing(event)
                for actor in self._followers[number]:
                    if actor.allowance is not None:
                        actor.allowance.moves += moves
                        actor.wake()
            case "input", [name, _] if not network.inlets[name].closed:
                network.accept(network.inlets[name], [self._input(name, t) for t in event.tokens])
            case "output", [name, _]:
                self._judge.expect_output(name, event.tokens)
            case "end", [name]:
                network.close_inlet(network.inlets[name])
            case "choice" | "result" | "flush" | "finish" | "fault", [number, *_]:
                for actor in self._followers[number]:
                    self._prompt(actor, event)
            case "set" | "reset" | "interrupt", _:
                self._settle()
                self._control_as_recorded(event)
            case "close", _:
                self._closing_event = event

    def _input(self, name: str, token: Any) -> Any:
        if isinstance(token, codec.Opaque):
            return token
        return conform(f"{self._recording.path}: input {name!r}", self.plan.inputs[name], token)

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
            self._judge.forget(actor)

    def _report(self) -> Report:
        closing, network = self._closing_event, self.network
        ended, error, unread = (False, None, None) if closing is None else closing.fields
        same_program = self._header.fingerprint == fingerprint(self.plan)
        if error and error[0] == DeadlockError.__name__ and same_program:
            network.halt(DeadlockError(error[1]))  # its cause may lie in the live channels' bounds
        elif ended:
            self._run_free()
        for actor in network.actors:
            if isinstance(actor.behavior, Script) and not actor.finished and actor.behavior.events:
                self._differs(actor, "it gets less input than was recorded")
                self._lost = (
                    f"node {actor.name!r} no longer gets the input for its recorded results"
                )
        self._judge_deadlock(error)
        self._judge.conclude(unread if ended else None)
        if network.failure is not None:
            network.failure.accepted = self.accepted
        judge = self._judge
        return Report(
            judge.outputs,
            network.failure,
            judge.divergence,
            closing is None,
            same_program,
            judge.compared,
            self._lost,
        )

    def _run_free(self) -> None:
        """The recorded stream ran to its end, so whatever a changed program has left is run too."""
        network = self.network
        for actor in network.actors:
            if not isinstance(actor.behavior, Script):
                actor.allowance = None
                actor.wake()
            if isinstance(actor.behavior, Choosing):
                actor.behavior.chooser = actor.behavior.choose
        network.set_collecting(True)
        self._settle()
        if not any(isinstance(a.behavior, Script) and not a.finished for a in network.actors):
            network.relieve = deadlock.relieve
            network.review()
            self._settle()

    def _judge_deadlock(self, recorded: list[str] | None) -> None:
        is_deadlock = isinstance(self.network.failure, DeadlockError)
        if is_deadlock != (recorded is not None and recorded[0] == DeadlockError.__name__):
            reason = "it is in a deadlock" if is_deadlock else "it is no longer in a deadlock"
            self._judge.differs(str(self.plan.graph.name), 0, reason)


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
