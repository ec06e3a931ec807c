"""A stream on its worker. It obeys orders and writes reports, and never waits."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from dataflow.actors.actor import Actor
from dataflow.actors.observer import Observer
from dataflow.actors.supervisor import Dispatcher
from dataflow.cluster.counts import Counts
from dataflow.cluster.log import Log, catch_up
from dataflow.cluster.messages import LEAVING, Entry, Goal, Opening, Order, Report, Status
from dataflow.cluster.noting import Noting
from dataflow.cluster.shipping import Parcel, pack, pack_error, unpack, unpack_all, unpack_error
from dataflow.compiler.plan import Plan
from dataflow.errors import DataflowError, DeadlockError, GraphError, StreamFailure
from dataflow.streams.core import Options, StreamCore

_COLLECTING = frozenset({Goal.REST, Goal.OVER, Goal.SINKS_ENDED})
_HOLDING = frozenset({Goal.SNAPSHOT, Goal.LEAVE})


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
        options = Options(parameters, pickle.loads(opening.context), restore)
        self.core = StreamCore(plan, dispatcher, notify, options)
        self.network = self.core.network
        self.is_gone = False
        """It has been closed or given up, and has made its last report."""
        self._goals: dict[int, int] = {}
        self._allowed: dict[str, int] = {}
        self._outputs: list[tuple[str, list[Parcel] | None]] = []
        self._entry: Entry | None = None
        self._noting: Noting | None = None
        self._known_failure: StreamFailure | None = None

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
            Counts.unpack(opening.counts).carry_over(network)
        self._log = Log(self.core, resumed)
        self._entry, self._resumed = self._log.checkpoint(), None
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
        self._pursue(order.goals)
        for name, inlet in network.inlets.items():
            waits = name in order.waiting and inlet.room <= 0 and not inlet.closed
            if waits != inlet.awaits_room:
                network.set_waiting(inlet, waits)
                network.review()
        if not network.collecting:
            self._deliver()

    def report(self, stream: int) -> Report:
        network, core = self.network, self.core
        self._deliver()
        answers = {n: self._answer(goal) for n, goal in self._goals.items() if self._is_met(goal)}
        reached = {self._goals[number] for number in answers}
        if answers:
            self._pursue({n: goal for n, goal in self._goals.items() if n not in answers})
        entries = [] if self._entry is None else [self._entry]
        entries += [] if core.closed else [self._log.next_entry()]
        outputs, self._outputs, self._entry = self._outputs, [], None
        notes = None if self._noting is None else self._noting.take()
        warnings, core.warnings = core.warnings, []
        self.is_gone = Goal.CLOSE in reached or not LEAVING.isdisjoint(reached)
        status, counts, failure = self._status(), Counts.pack(network), self._failure()
        return Report(stream, status, entries, outputs, answers, notes, counts, warnings, failure)

    def on_control(self, kind: str, argument: Any, actors: Sequence[Actor]) -> None:
        """An interrupt also drops the unread tokens that the driver holds."""
        for name, outlet in self.network.outlets.items() if kind == "interrupt" else ():
            if outlet.channel.producer in actors:
                self._outputs.append((name, None))

    def _fail_as_before(self, failure: StreamFailure) -> None:
        network = self.network
        network.failure = self._known_failure = failure
        if isinstance(failure, DeadlockError):
            network.halt()
        for actor in network.actors:
            if actor.spec.is_source:
                actor.lose_consumer()
        network.set_collecting(False)

    def _apply(self, kind: str, argument: Any) -> None:
        core, network = self.core, self.network
        if kind == "input":
            for name, parcel in argument.items() if network.failure is None else ():
                network.accept(network.inlets[name], (unpack(parcel),))
        elif kind == "end":
            core.end(argument)
        elif kind == "set":
            core.set(unpack_all(argument))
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
        was_holding, network.holding = network.holding, len(_HOLDING.intersection(goals.values()))
        for actor in network.actors if was_holding and not network.holding else ():
            if actor.behavior.asynchronous:
                actor.wake()

    def _is_met(self, goal: int) -> bool:
        network = self.network
        if goal == Goal.CLOSE:
            return not network.tasks
        if goal == Goal.OVER:
            return network.is_over
        if goal == Goal.SINKS_ENDED:
            return all(a.finished for a in network.actors if a.plain and not a.outgoing)
        if goal == Goal.REST and network.holding:
            return False  # it is at rest only because firings are held back
        return goal == Goal.LEAVE_NOW or network.is_at_rest

    def _answer(self, goal: int) -> bytes | DataflowError | None:
        if goal != Goal.SNAPSHOT or self.network.failure is not None:
            return None
        try:
            return self.core.snapshot()
        except DataflowError as error:
            return error

    def _deliver(self) -> None:
        network = self.network
        takes_all = network.collecting or network.failure is not None
        for name, outlet in network.outlets.items():
            channel, due = outlet.channel, self._allowed.get(name, 0) - outlet.delivered
            if channel.tokens and (takes_all or due > 0):
                tokens = network.deliver(outlet, len(channel.tokens) if takes_all else due)
                self._outputs.append((name, _packed(name, tokens)))
            elif due > 0 and channel.lazy and not channel.closed:
                channel.want()

    def _status(self) -> Status:
        network = self.network
        is_over = network.is_over
        exhausted = [
            name
            for name, outlet in network.outlets.items()
            if (outlet.channel.closed or is_over) and not outlet.channel.tokens
        ]
        room = {name: inlet.room for name, inlet in network.inlets.items()}
        return Status(network.is_at_rest, is_over, room, exhausted)

    def _failure(self) -> bytes | None:
        failure = self.network.failure
        if failure is None or failure is self._known_failure:
            return None
        self._known_failure, failure.accepted = failure, self.core.accepted
        return pack_error(failure)


def _packed(output: str, tokens: list[Any]) -> list[Parcel]:
    try:
        return [pack(token) for token in tokens]
    except Exception as error:
        raise GraphError(
            f"a token of output {output!r} cannot leave its worker: {error}; give plain data"
        ) from None
