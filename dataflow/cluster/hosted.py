"""A stream on its worker. It obeys orders and writes reports, and never waits."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from dataflow.actors.actor import Actor
from dataflow.actors.channel import ALL
from dataflow.actors.dispatcher import Dispatcher
from dataflow.actors.observer import Observer
from dataflow.cluster.counts import StreamCounts
from dataflow.cluster.log import Log, catch_up
from dataflow.cluster.messages import LEAVING, Goal, LogEntry, Opening, Order, Status, StreamUpdate
from dataflow.cluster.remote_recording import Noting
from dataflow.cluster.shipping import (
    PackedToken,
    pack,
    pack_error,
    unpack,
    unpack_all,
    unpack_error,
)
from dataflow.compiler.plan import Plan
from dataflow.errors import CheckpointError, DataflowError, DeadlockError, GraphError, StreamFailure
from dataflow.streams.barrier import Cut
from dataflow.streams.endpoint import Options
from dataflow.streams.local import LocalEndpoint

_COLLECTING = frozenset({Goal.REST, Goal.OVER})
_DRAINING = frozenset({Goal.DRAIN, Goal.FLUSH})
_STORING = frozenset({Goal.SNAPSHOT, Goal.CUT})
_HOLDING = _STORING | {Goal.LEAVE}


class Hosted(Observer):
    def __init__(
        self, plan: Plan, dispatcher: Dispatcher, opening: Opening, notify: Callable[[], None]
    ) -> None:
        """Call `start` next."""
        self._resumed = catch_up(plan, opening.log) if opening.log else None
        if self._resumed is None:
            parameters, restore = unpack_all(opening.parameters), opening.restore
        else:
            parameters, restore = self._resumed.header.parameters, self._resumed.header.snapshot
        options = Options(
            parameters,
            pickle.loads(opening.context),
            restore,
            traced=opening.span_headers or False,
            seed=opening.seed,
            checkpointed=opening.checkpointed,
        )
        self.core = LocalEndpoint(plan, dispatcher, options, notify)
        self.network = self.core.network
        if self._resumed is not None and (sinks := self.network.environment.committed):
            self.network.environment.committed = dict.fromkeys(sinks)  # checked as it first opened
        self.is_gone = False
        """It has been closed or given up, and has made its last report."""
        self._goals: dict[int, int] = {}
        self._allowed: dict[str, int] = {}
        self._outputs: list[tuple[str, list[PackedToken] | None]] = []
        self._entry: LogEntry | None = None
        self._noting: Noting | None = None
        self._known_failure: StreamFailure | None = None
        self._is_draining = False

    def start(self, opening: Opening) -> None:
        """If this raises, the stream must still be closed."""
        network, resumed = self.network, self._resumed
        if opening.watching is not None:
            self._noting = Noting(self.core, opening.watching, is_new=resumed is None)
            network.observers = tuple(self._noting.observers)  # a node may fail as it opens
        self.core.start(strict=resumed is None)
        if resumed is not None:
            resumed.load(self.core)
        if opening.counts is not None:
            StreamCounts.unpack(opening.counts).carry_over(network)
        self._log = Log(self.core, resumed)
        self._entry, self._resumed = self._log.keyframe(), None
        network.observers = (self._log, self._log.firings, self, *network.observers)
        if self._noting is not None:
            self._noting.follow(self._log.firings)
        if opening.failure is not None:
            self._fail_as_before(unpack_error(opening.failure))

    def obey(self, order: Order) -> None:
        network = self.network
        self._allowed = order.allowed
        for kind, argument in order.commands:
            self._apply(kind, argument)
        if self.core.barrier is not None:
            self.core.barrier.confirm(order.confirmed)
        self._pursue(order.goals)
        for name, inlet in network.inlets.items():
            waits = name in order.waiting and inlet.room <= 0 and not inlet.closed
            if waits != inlet.awaits_room:
                network.set_waiting(inlet, waits)
                network.review()
        if not network.collecting:
            self._deliver()

    def report(self, stream: int) -> StreamUpdate:
        network, core = self.network, self.core
        self._deliver()
        answers = {n: self._answer(goal) for n, goal in self._goals.items() if self._is_met(goal)}
        answers = {n: each for n, each in answers.items() if each or self._goals[n] != Goal.CUT}
        reached = {self._goals[number] for number in answers}
        if answers or not _STORING.isdisjoint(self._goals.values()):
            self._pursue({n: goal for n, goal in self._goals.items() if n not in answers})
        entries = [] if self._entry is None else [self._entry]
        entries += [] if core.closed else [self._log.next_entry()]
        outputs, self._outputs, self._entry = self._outputs, [], None
        notes = None if self._noting is None else self._noting.take()
        warnings, core.warnings = core.warnings, []
        self.is_gone = Goal.CLOSE in reached or not LEAVING.isdisjoint(reached)
        status, counts, failure = self._status(), StreamCounts.pack(network), self._failure()
        return StreamUpdate(
            stream, status, entries, outputs, answers, notes, counts, warnings, failure
        )

    def on_control(self, kind: str, argument: Any, actors: Sequence[Actor]) -> None:
        """An interrupt also drops the unread tokens that the driver holds."""
        for name, outlet in self.network.outlets.items() if kind == "interrupt" else ():
            if outlet.channel.producer in actors:
                self._outputs.append((name, None))

    def _fail_as_before(self, failure: StreamFailure) -> None:
        network = self.network
        network.failure = self._known_failure = failure
        if isinstance(failure, DeadlockError | CheckpointError):
            network.halt()
        network.stop_sources((a for a in network.actors if a.spec.is_source), broken=True)
        network.set_collecting(False)

    def _apply(self, kind: str, argument: Any) -> None:
        core, network = self.core, self.network
        if kind == "input":
            for name, packed_token in argument.items() if network.failure is None else ():
                network.accept(network.inlets[name], (unpack(packed_token),))
        elif kind == "end":
            core.end(argument)
        elif kind == "set":
            core.set(unpack_all(argument))
        elif kind == "halt":
            network.halt(unpack_error(argument))
        elif kind == "reset":
            core.reset(argument)
        else:
            core.interrupt(argument)

    def _pursue(self, goals: dict[int, int]) -> None:
        network, self._goals = self.network, goals
        if Goal.CLOSE in goals.values():
            self.core.close()
            return
        collecting = not _COLLECTING.isdisjoint(goals.values())
        if collecting != network.collecting:
            network.set_collecting(collecting)
        # A firing that is run again has given tokens that a snapshot would make it give twice.
        holders = set(goals.values()) - (_STORING if self._log.firings.is_repeating else set())
        if (barrier := self.core.barrier) is not None:
            barrier.hold(Goal.CUT in holders)
            if Goal.PAUSE in holders:
                barrier.pause_sources()
        network.set_holding(len(_HOLDING & holders))
        if not (self._is_draining or _DRAINING.isdisjoint(goals.values())):
            self._is_draining = True
            self.core.begin_drain(flush=Goal.FLUSH in goals.values())

    def _is_met(self, goal: int) -> bool:
        network = self.network
        if goal == Goal.CLOSE:
            return not network.tasks
        if goal == Goal.OVER:
            return network.is_over
        if goal in _DRAINING:
            return self.core.drain_status() is None
        if goal == Goal.REST:
            return self.core.is_at_rest()
        if goal == Goal.PAUSE or (goal in _STORING and self._log.firings.is_repeating):
            return False
        return goal in (Goal.LEAVE_NOW, Goal.CUT) or network.is_quiet

    def _answer(self, goal: int) -> bytes | Cut | DataflowError | None:
        """A cut that is None is to be tried again."""
        barrier = self.core.barrier
        if goal not in _STORING or self.network.failure is not None or self.core.closed:
            return None
        try:
            return barrier.cut() if barrier and goal == Goal.CUT else self.core.snapshot()
        except DataflowError as error:
            return error

    def _deliver(self) -> None:
        network = self.network
        takes_all = network.collecting or network.failure is not None
        for name, outlet in network.outlets.items():
            due = ALL if takes_all else self._allowed.get(name, 0) - outlet.delivered
            if due > 0 and self.core.can_receive([name]):
                self._outputs.append((name, _packed(name, self.core.receive_nowait(name, due))))

    def _status(self) -> Status:
        network = self.network
        is_over = network.is_over
        exhausted = [
            name
            for name, outlet in network.outlets.items()
            if (outlet.channel.closed or is_over) and not outlet.channel.tokens
        ]
        room = {name: inlet.room for name, inlet in network.inlets.items()}
        return Status(
            network.is_at_rest,
            is_over,
            room,
            exhausted,
            self.core.drain_status(),
            self._is_draining,
            self.core.barrier is not None and self.core.barrier.is_wanted(),
        )

    def _failure(self) -> bytes | None:
        failure = self.network.failure
        if failure is None or failure is self._known_failure:
            return None
        self._known_failure, failure.accepted = failure, self.core.accepted
        return pack_error(failure)


def _packed(output: str, tokens: list[Any]) -> list[PackedToken]:
    try:
        return [pack(token) for token in tokens]
    except Exception as error:
        raise GraphError(
            f"a token of output {output!r} cannot leave its worker: {error}; give plain data"
        ) from None
