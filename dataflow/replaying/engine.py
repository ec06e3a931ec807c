"""Replay a recording: follow its events, and judge what the program gives against them."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable
from typing import Any

from dataflow.actors import deadlock
from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Choosing
from dataflow.compiler.plan import Plan
from dataflow.errors import DeadlockError, InputError, UsageError
from dataflow.graph.tokens import conform
from dataflow.program import Program, watchers_for
from dataflow.recording.header import fingerprint, recorded_names
from dataflow.recording.reader import Event, Recording
from dataflow.replaying.follower import Follower
from dataflow.replaying.judge import Judge
from dataflow.replaying.report import Report
from dataflow.replaying.script import Script
from dataflow.replaying.tokens import Tolerance
from dataflow.streams import codec, parts
from dataflow.streams.core import Options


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
    tolerance = Tolerance.of(rtol, atol)
    with Recording(path) as recording:
        options = Options(context=context, watchers=watchers_for(record, trace))
        with recording.checking():
            run = _Replay(plan, recording, options, scripted, tolerance, keep=keep_outputs)
        try:
            with recording.checking():
                return run.play()
        finally:
            run.shut()


def _check_inputs(recording: Recording, plan: Plan) -> None:
    recorded = recording.header.inputs
    for name in sorted(recorded.keys() ^ plan.inputs.keys()):
        has = "the program" if name in plan.inputs else "the recording"
        raise InputError(
            f"{recording.path}: only {has} has the input {name!r}; replay needs a program with "
            f"the recorded inputs, {list(recorded)}"
        )


class _Replay(Follower):
    def __init__(
        self,
        plan: Plan,
        recording: Recording,
        options: Options,
        scripted: set[str],
        tolerance: Tolerance | None,
        *,
        keep: bool,
    ) -> None:
        self._recording = recording
        _check_inputs(recording, plan)
        on_other_input = self._differs if tolerance is None else None
        super().__init__(plan, recording.header, options, scripted, on_other_input)
        self._judge = Judge(self._header, self.network, tolerance, keep=keep)
        self._closing_event: Event | None = None
        self._lost: str | None = None

    def play(self) -> Report:
        self.network.observers = (self._judge,)
        batches = iter(self._recording)
        first = next(batches, [])
        self._foresee(first)  # a node may fail as it opens
        self.begin()
        for actor in self._unrecorded:
            self._drop_unrecorded(actor)
        for events in itertools.chain([first], batches):
            self._foresee(events)
            self.follow(events)
        return self._report()

    def _foresee(self, events: list[Event]) -> None:
        for event in events:
            if event.kind == "fail":
                self._judge.expect_failure(*event.fields)

    def _differs(self, actor: Actor, reason: str) -> None:
        self._judge.differs(actor.name, actor.firings, reason)

    def _drop_unrecorded(self, actor: Actor) -> None:
        if actor.outputs:
            reason = "it is impure and the recording has no results for it; name it in live="
            self._judge.differs(actor.name, 0, reason)
            self._lost = f"node {actor.name!r} has no recorded results"
        actor.finish(broken=True)

    def _deliver(self) -> None:
        self._judge.deliver()

    def _on_interrupted(self, actor: Actor) -> None:
        self._judge.forget(actor)

    def _follow(self, event: Event) -> None:
        if event.kind == "fire":
            self._judge.expect_firing(event)
        elif event.kind == "output":
            self._judge.expect_output(event.fields[0], event.tokens)
        elif event.kind == "close":
            self._closing_event = event
        super()._follow(event)

    def _input(self, name: str, token: Any) -> Any:
        if isinstance(token, codec.Opaque):
            return token
        return conform(f"{self._recording.path}: input {name!r}", self.plan.inputs[name], token)

    def _report(self) -> Report:
        closing, network = self._closing_event, self.network
        ended, error, unread = (False, None, None) if closing is None else closing.fields
        same_program = self._header.fingerprint == fingerprint(self.plan)
        if error and error[0] == DeadlockError.__name__ and same_program:
            network.halt(DeadlockError(error[1]))  # its cause may lie in the live channels' bounds
        elif ended:
            self._run_free()
        self._judge_unused_results()
        self._judge_deadlock(error)
        self._judge.conclude(unread if ended else None)
        if network.failure is not None:
            network.failure.accepted = self.accepted
        judge = self._judge
        return Report(
            outputs=judge.outputs,
            error=network.failure,
            divergence=judge.divergence,
            cut_short=closing is None,
            same_program=same_program,
            compared=judge.compared,
            lost=self._lost,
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

    def _judge_unused_results(self) -> None:
        for actor in self.network.actors:
            if isinstance(actor.behavior, Script) and not actor.finished and actor.behavior.events:
                self._differs(actor, "it gets less input than was recorded")
                self._lost = f"node {actor.name!r} no longer gets the input for its results"

    def _judge_deadlock(self, recorded: list[str] | None) -> None:
        is_deadlock = isinstance(self.network.failure, DeadlockError)
        if is_deadlock != (recorded is not None and recorded[0] == DeadlockError.__name__):
            reason = "it is in a deadlock" if is_deadlock else "it is no longer in a deadlock"
            self._judge.differs(str(self.plan.graph.name), 0, reason)
