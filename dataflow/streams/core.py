"""What live and static streams have in common: every decision, and none of the waiting."""

from __future__ import annotations

import math
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Protocol, TypeAlias

import attrs

from dataflow.actors import control
from dataflow.actors.actor import Actor
from dataflow.actors.behavior import Behavior
from dataflow.actors.draining import Drain
from dataflow.actors.hosts import Host
from dataflow.actors.network import Network
from dataflow.actors.observer import Observer
from dataflow.actors.ports import Inlet
from dataflow.actors.wiring import ActorSpec, Environment
from dataflow.compiler.plan import Plan, make_plan
from dataflow.errors import (
    LOG,
    GraphError,
    InputError,
    LeftoverWarning,
    NaNWarning,
    choices,
)
from dataflow.graph.names import frames_to_user
from dataflow.graph.tokens import conform
from dataflow.streams import misuse, parts, snapshot

Outputs: TypeAlias = dict[str, list[Any]]
Offer: TypeAlias = list[tuple[Inlet, Any]]

_UNFUSED: weakref.WeakKeyDictionary[Plan, Plan] = weakref.WeakKeyDictionary()
_SETTLE_SECONDS = 0.25
"""The longest that a control event holds the event loop, should a firing be very slow."""


@attrs.frozen
class Options:
    """How one stream differs from the others of its program."""

    parameters: Mapping[str, Any] | None = None
    context: Any = None
    restore: bytes | None = None
    watchers: Sequence[Callable[[StreamCore], Observer]] = ()
    unfused: bool = False
    """Each node must be an actor of its own, whatever the program's back end."""
    defaults: Mapping[str, Any] = {}
    """Checked parameter values that stand in for the graph's own defaults."""


class Scheduler(Protocol):
    host: Host

    def enqueue(self, actor: Actor) -> None: ...

    def now(self) -> float: ...


class StreamCore:
    def __init__(
        self,
        plan: Plan,
        scheduler: Scheduler,
        notify: Callable[[], None],
        options: Options,
    ) -> None:
        plan = _unfused(plan) if options.unfused else plan
        wiring = plan.static_wiring if scheduler.host.is_static else plan.wiring
        self.plan, self.options, self.now = plan, options, scheduler.now
        self._snapshot = None if options.restore is None else snapshot.parse(options.restore)
        stored = {} if self._snapshot is None else self._snapshot.parameters
        restored = {name: token for name, token in stored.items() if name in plan.defaults}
        self.chosen = check_parameters(plan, restored)
        """The parameters that were set for this stream alone."""
        self.chosen |= check_parameters(plan, options.parameters or {})
        self.parameters = {**plan.defaults, **options.defaults, **self.chosen}
        environment = Environment(
            plan.producers.constants,
            derive(plan, self.parameters),
            options.context,
            scheduler.host,
            self._interrupt_from_graph,
            self.warn,
        )
        self.network = Network(wiring, environment, scheduler.enqueue, notify, self._behavior)
        for name, value in plan.graph.outputs.items():
            self.network.outlets[name].is_mutable = value.type.dtype is object
        self._is_static = scheduler.host.is_static
        self.closed = False
        self._snapshot_at: dict[str, int] | None = None
        """The inputs' counts at the last snapshot."""
        self._concluded = self._warned_of_nan = False
        self.warnings: list[Warning] = []
        self._closing: list[Observer] = []
        self._places = {name: f"input {name!r}" for name in plan.inputs}

    def start(self, *, strict: bool = True) -> None:
        """Open the nodes. If this raises, the stream must still be closed."""
        for watcher in self.options.watchers:
            self.network.observers += (watcher(self),)
        self.network.attach()
        if self._snapshot is not None:
            snapshot.restore(self.plan, self.network, self._snapshot, strict=strict)
            self._snapshot = None
        self.network.start()

    @property
    def accepted(self) -> dict[str, int]:
        return {name: inlet.accepted for name, inlet in self.network.inlets.items()}

    def inlet(self, name: str) -> Inlet:
        if name not in self.network.inlets:
            hint = "; it is a parameter" if name in self.parameters else ""
            raise InputError(
                f"graph {self.plan.graph.name!r} has no input {name!r}{hint}; "
                + choices(name, self.network.inlets)
            )
        return self.network.inlets[name]

    def check(self, feeds: Mapping[str, Any]) -> Offer:
        """Private, checked copies of the tokens. A refusal changes nothing."""
        if type(feeds) is not dict:
            self.check_mapping(feeds, "token")
        types, places = self.plan.inputs, self._places
        return [
            (self.inlet(name), conform(places[name], types[name], token))
            for name, token in feeds.items()
        ]

    def check_mapping(self, feeds: object, what: str) -> None:
        if not isinstance(feeds, Mapping):
            example = ", ".join(f"{name!r}: {what}" for name in self.plan.inputs)
            raise InputError(
                f"expected a dict by input name, got {type(feeds).__name__}; write {{{example}}}"
            )

    def check_open(self, action: str) -> None:
        if self.closed:
            raise misuse.closed(action)

    def try_accept(self, offer: Offer) -> bool:
        """Accept all the tokens, or else none: full inputs count as waiting until `withdraw`."""
        network, fits = self.network, True
        for inlet, _ in offer:
            if inlet.closed:
                raise misuse.input_ended(inlet.name)
            if inlet.room <= 0:
                network.set_waiting(inlet, True)
                fits = False
        if not fits:
            network.review()
            return False
        for inlet, token in offer:
            network.accept(inlet, (token,))
        return True

    def should_retry(self, offer: Offer) -> bool:
        """Whether a refused offer fits now, or the inputs noted as waiting are out of date."""
        if all(inlet.room > 0 for inlet, _ in offer):
            return True
        return any(inlet.closed or inlet.awaits_room != (inlet.room <= 0) for inlet, _ in offer)

    def withdraw(self, offer: Offer) -> None:
        for inlet, _ in offer:
            self.network.set_waiting(inlet, False)
        self.network.notify()  # another sender may be waiting on the same input

    def end(self, names: Sequence[str] = ()) -> None:
        for inlet in [self.inlet(name) for name in names] or self.network.inlets.values():
            self.network.close_inlet(inlet)

    def collect(self) -> Outputs:
        """All waiting output of a stream at rest, or its failure."""
        network = self.network
        if self.warnings or network.failure is not None or not network.open_inlets:
            self.conclude()
        return {name: network.deliver(outlet) for name, outlet in network.outlets.items()}

    def conclude(self) -> None:
        """Raise the failure of a stream that is over, or warn once of its leftovers."""
        self.give_warnings()
        if self.network.failure is not None:
            self.raise_failure()
        if self.network.is_over:
            self.warn_of_leftovers()

    def warn_of_leftovers(self) -> None:
        if not (self._concluded or self.network.failure):
            self._concluded = True
            if leftovers := self.network.leftovers():
                warnings.warn(self.leftover_warning(leftovers), stacklevel=frames_to_user())

    def raise_failure(self) -> NoReturn:
        network, failure = self.network, self.network.failure
        assert failure is not None
        if not self._concluded:
            self._concluded = True
            failure.outputs = {name: network.deliver(o) for name, o in network.outlets.items()}
            failure.accepted = self.accepted
            for observer in network.observers:
                observer.on_failure()
        raise failure

    def begin_drain(self) -> Drain | None:
        """As the owner leaves cleanly: take no more, and send what was accepted on to the sinks.

        What a snapshot holds is not flushed, since the stream may go on elsewhere.
        """
        drain, self.closed = Drain(self.network), True
        if not drain.sinks:
            return None
        self.network.is_quiet = False
        self._announce("leave", None, ())
        drain.begin(flush=self._snapshot_at != self.accepted)
        return drain

    def close(self) -> None:
        self.closed = True
        observers, self.network.observers = self.network.observers, ()
        for observer in observers:
            observer.on_halt()
        self.network.halt()
        self._closing += observers

    def release(self) -> None:
        """The last step, once the nodes have closed."""
        while self._closing:
            self._closing.pop().on_close()

    def leave(self, *, cleanly: bool) -> None:
        """Tell the owner, as it leaves its block, of whatever it has not heard."""
        try:
            if cleanly:
                self.give_warnings()
                if self.network.failure is not None and not self._concluded:
                    self.raise_failure()
        finally:
            for channel in self.network.channels:
                channel.tokens = []  # the network is cyclic, so it may wait long for the collector

    def warn(self, warning: Warning) -> None:
        """Log it now. It is given in the owner's next call, as another task may have the turn."""
        if any(earlier.args == warning.args for earlier in self.warnings) or (
            isinstance(warning, NaNWarning) and self._warned_of_nan
        ):
            return
        self._warned_of_nan |= isinstance(warning, NaNWarning)
        LOG.warning("%s", warning)
        self.warnings.append(warning)

    def give_warnings(self) -> None:
        while self.warnings:
            warnings.warn(self.warnings.pop(0), stacklevel=frames_to_user())

    def set(self, given: Mapping[str, Any]) -> None:
        self.check_open("set a parameter")
        checked = check_parameters(self.plan, given)
        change = self.prepare_change(checked)
        self.chosen |= checked
        change()

    def prepare_change(self, checked: Mapping[str, Any]) -> Callable[[], None]:
        """Do all that may refuse these parameters, and return the call that sets them."""
        known, variables = self.parameters, derive(self.plan, {**self.parameters, **checked})

        def apply() -> None:
            self._announce("set", checked, ())
            is_current = self.parameters is known  # a node may have set others meanwhile
            self.parameters = {**self.parameters, **checked}
            control.supply(
                self.network, variables if is_current else derive(self.plan, self.parameters)
            )

        return lambda: self._control(apply, settle=True)

    def reset(self, node: str | None, *, drained: bool | None = None) -> None:
        self.check_open("reset")
        paths = parts.named_paths(self.plan, node)

        def apply() -> None:
            actors = [a for a in self.network.actors if not paths.isdisjoint(a.spec.nodes)]
            unpaired = (
                node is None and control.is_drained(self.network) if drained is None else drained
            )
            self._announce("reset", [node, unpaired], actors)
            self._warned_of_nan = False
            control.reset(actors, paths, unpaired=unpaired)

        self._control(apply, settle=True)

    def interrupt(self, node: str) -> None:
        self.check_open("interrupt")
        paths = parts.interrupted_paths(self.plan, node)

        def apply() -> None:
            actors = [actor for actor in self.network.actors if actor.name in paths]
            self._announce("interrupt", node, actors)
            control.interrupt(actors, paths)

        self._control(apply, settle=False)

    def check_snapshot(self) -> None:
        self.check_open("take a snapshot")
        if self.network.failure is not None:
            self.raise_failure()
        snapshot.check_declared(self.network)

    def snapshot(self) -> bytes:
        self.check_snapshot()
        taken = snapshot.take(self.plan, self.network, self.parameters)
        self._snapshot_at = self.accepted
        return taken

    def _behavior(self, spec: ActorSpec, environment: Environment) -> Behavior:
        return spec.make(environment)

    def _interrupt_from_graph(self, node: str) -> None:
        self.interrupt(parts.target_of(self.plan, node))

    def _control(self, apply: Callable[[], None], *, settle: bool) -> None:
        network = self.network
        network.is_quiet = False
        if network.executing:
            network.deferred.append(apply)
            return
        if settle:
            self._settle()
        apply()
        network.review()

    def _settle(self) -> None:
        control.settle(self.network, math.inf if self._is_static else _SETTLE_SECONDS)

    def _announce(self, kind: str, argument: Any, actors: Sequence[Actor]) -> None:
        for observer in self.network.observers:
            observer.on_control(kind, argument, actors)

    def leftover_warning(self, leftovers: Mapping[str, int]) -> LeftoverWarning:
        listed = ", ".join(f"{count} on {channel}" for channel, count in leftovers.items())
        return LeftoverWarning(
            f"a stream of graph {self.plan.graph.name!r} ended with leftover tokens: {listed}. "
            "Give joined inputs equal lengths, and each Stack a multiple of its size."
        )


def _unfused(plan: Plan) -> Plan:
    if plan.backend != "numpy" and plan not in _UNFUSED:
        _UNFUSED[plan] = make_plan(
            plan.graph, "numpy", plan.wiring.capacity, plan.wiring.max_capacity
        )
    return _UNFUSED.get(plan, plan)


def check_parameters(plan: Plan, given: Mapping[str, Any]) -> dict[str, Any]:
    """Private, checked copies of the values. It is the one way in for all the layers above."""
    return plan.graph._check_parameters(given)


def derive(plan: Plan, parameters: Mapping[str, Any]) -> dict[Any, Any]:
    """The producers' tokens that follow from a value for every parameter."""
    try:
        return plan.producers.evaluate(parameters)
    except GraphError as error:
        raise InputError(f"these parameter values do not work: {error}") from error
