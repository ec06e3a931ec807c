"""What live and static streams have in common: every decision, and none of the waiting."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

from dataflow.actors.actor import Actor
from dataflow.actors.network import Network
from dataflow.actors.observer import Observer
from dataflow.actors.ports import Inlet
from dataflow.actors.wiring import Environment, Wiring
from dataflow.compiler.plan import Plan
from dataflow.errors import GraphError, InputError, LeftoverWarning, UsageError, choices
from dataflow.graph.names import frames_to_user
from dataflow.graph.tokens import conform

Outputs: TypeAlias = dict[str, list[Any]]
Offer: TypeAlias = list[tuple[Inlet, Any]]


class StreamCore:
    def __init__(
        self,
        plan: Plan,
        wiring: Wiring,
        parameters: Mapping[str, Any] | None,
        enqueue: Callable[[Actor], None],
        notify: Callable[[], None],
        observers: Sequence[Observer] = (),
    ) -> None:
        self.plan = plan
        self.parameters = {**plan.defaults, **self._check_parameters(parameters or {})}
        environment = Environment(plan.producers.constants, self._derive(self.parameters))
        self.network = Network(wiring, environment, enqueue, notify, observers)
        self.closed = False
        self._concluded = False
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
        types = self.plan.inputs
        return [
            (self.inlet(name), conform(f"input {name!r}", types[name], token))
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
            raise UsageError(
                f"cannot {action}: the stream is closed; use it inside its `with` block, "
                "or open another"
            )

    def try_accept(self, offer: Offer) -> bool:
        """Accept all the tokens, or else none and note which inputs are waiting for room."""
        network, fits = self.network, True
        for inlet, _ in offer:
            if inlet.closed:
                raise UsageError(
                    f"cannot send to input {inlet.name!r}: it has ended; "
                    "send everything before `end` or `finish`, or open another stream"
                )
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
        if network.failure is not None or not network.open_inlets:
            self.conclude()
        return {name: network.deliver(outlet) for name, outlet in network.outlets.items()}

    def conclude(self) -> None:
        """Raise the failure of a stream that is over, or warn once of its leftovers."""
        if self.network.failure is not None:
            self.raise_failure()
        if self.network.is_over and not self._concluded:
            self._concluded = True
            if leftovers := self.network.leftovers():
                warnings.warn(self._leftover_warning(leftovers), stacklevel=frames_to_user())

    def raise_failure(self) -> NoReturn:
        network, failure = self.network, self.network.failure
        assert failure is not None
        if not self._concluded:
            self._concluded = True
            failure.outputs = {name: network.deliver(o) for name, o in network.outlets.items()}
            failure.accepted = self.accepted
        raise failure

    @property
    def has_unreported_failure(self) -> bool:
        return self.network.failure is not None and not self._concluded

    def close(self) -> None:
        self.closed = True
        self.network.halt()

    def _check_parameters(self, given: Mapping[str, Any]) -> dict[str, Any]:
        declared = self.plan.graph.parameters
        for name in given:
            if name not in declared:
                raise InputError(
                    f"graph {self.plan.graph.name!r} has no parameter {name!r}; "
                    + choices(name, declared)
                )
        return {n: conform(f"parameter {n!r}", declared[n].type, v) for n, v in given.items()}

    def _derive(self, parameters: Mapping[str, Any]) -> dict[Any, Any]:
        try:
            return self.plan.producers.evaluate(parameters)
        except GraphError as error:
            raise InputError(f"these parameter values do not work: {error}") from error

    def _leftover_warning(self, leftovers: Mapping[str, int]) -> LeftoverWarning:
        listed = ", ".join(f"{count} on {channel}" for channel, count in leftovers.items())
        return LeftoverWarning(
            f"a stream of graph {self.plan.graph.name!r} ended with leftover tokens: {listed}. "
            "Give joined inputs equal lengths, and each Stack a multiple of its size."
        )
