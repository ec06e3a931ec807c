"""What lies behind a stream, wherever its actors run. None of these calls waits.

Endpoint           checks, parameters, warnings and failures
  StreamCore       a network in this process, under any scheduler            core.py
  LiveEndpoint     the calls beneath a `Stream`'s awaited ones               waiting.py
    LocalEndpoint  a `StreamCore` under the dispatcher                       local.py
    RemoteEndpoint a `LocalEndpoint` on a worker, reached by messages        cluster/remote.py
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import attrs
import numpy as np

from dataflow.actors.observer import Observer
from dataflow.actors.statistics import Counts, StreamStatistics
from dataflow.compiler.plan import Plan
from dataflow.errors import (
    LOG,
    DataflowError,
    GraphError,
    InputError,
    LeftoverWarning,
    NaNWarning,
    StreamFailure,
    choices,
)
from dataflow.graph.names import frames_to_user
from dataflow.graph.ports import SEED_PARAMETER, check_parameters
from dataflow.graph.tokens import conform
from dataflow.streams import snapshot, telemetry, usage_errors

Outputs: TypeAlias = dict[str, list[Any]]
Offer: TypeAlias = dict[str, Any]
"""Checked tokens by input, which are accepted all together or not at all."""


@attrs.define
class Options:
    """How one stream differs from the others of its program."""

    parameters: Mapping[str, Any] | None = None
    context: Any = None
    restore: bytes | None = None
    watchers: Sequence[Callable[[Any], Observer]] = ()
    """Each is given the stream's `StreamCore`."""
    unfused: bool = False
    """Each node must be an actor of its own, whatever the program's back end."""
    defaults: Mapping[str, Any] = {}
    """Checked parameter values that stand in for the graph's own defaults."""
    traced: bool | Mapping[str, str] = False
    """It has spans if OpenTelemetry is in use. On a worker, these headers name their parent."""
    seed: int | None = None
    checkpointed: bool = False
    fronts: bool = False
    """Regions own their fronts. Not for a stream that is watched, restored or checkpointed."""


class Endpoint:
    def __init__(self, plan: Plan, options: Options) -> None:
        self.plan, self.options = plan, options
        self.restored = None if options.restore is None else snapshot.parse(options.restore)
        self.chosen: dict[str, Any] = {}
        """The parameters that were set for this stream alone."""
        if self.restored is not None:
            stored = self.restored.parameters.items()
            self.chosen = check_parameters(
                plan.graph, {n: t for n, t in stored if n in plan.defaults}
            )
        if options.parameters is not None:
            self.chosen |= check_parameters(plan.graph, options.parameters)
        if options.seed is not None and SEED_PARAMETER in plan.defaults:
            word = np.array(options.seed, np.uint64).view(np.int64)
            self.chosen |= check_parameters(plan.graph, {SEED_PARAMETER: word})
        self.parameters = {**plan.defaults, **options.defaults, **self.chosen}
        self.closed = False
        self.warnings: list[Warning] = []
        self._concluded = self._warned_of_nan = False
        self._snapshot_at: dict[str, int] | None = None
        """The inputs' counts at the last snapshot."""
        self.spans = telemetry.spans_for(plan, options.traced)

    @property
    def accepted(self) -> dict[str, int]:
        raise NotImplementedError

    @property
    def leftovers(self) -> dict[str, int]:
        raise NotImplementedError

    @property
    def failure(self) -> DataflowError | None:
        raise NotImplementedError

    @property
    def is_over(self) -> bool:
        """Every input and actor has ended, and no task is left."""
        raise NotImplementedError

    def statistics(self) -> StreamStatistics:
        raise NotImplementedError

    def counts(self) -> Iterable[tuple[str, Counts]]:
        """The nodes' part of `statistics`, in a form that is quick to add up."""
        raise NotImplementedError

    def send_nowait(self, offer: Offer) -> bool:
        """Accept all the tokens, or else none."""
        raise NotImplementedError

    def end(self, names: Sequence[str] = ()) -> None:
        raise NotImplementedError

    def receive_all(self) -> Outputs:
        raise NotImplementedError

    def prepare_change(self, checked: Mapping[str, Any]) -> Callable[[], None]:
        """Do all that may refuse these parameters, and return the call that sets them."""
        raise NotImplementedError

    def reset(self, node: str | None) -> None:
        raise NotImplementedError

    def interrupt(self, node: str) -> None:
        raise NotImplementedError

    def set(self, given: Mapping[str, Any]) -> None:
        self.check_open("set a parameter")
        checked = check_parameters(self.plan.graph, given)
        change = self.prepare_change(checked)
        self.chosen |= checked
        change()

    def check(self, feeds: Mapping[str, Any]) -> Offer:
        """Private, checked copies of the tokens. A refusal changes nothing."""
        if type(feeds) is not dict:
            self.check_mapping(feeds, "token")
        offer, ports = {}, self.plan.input_places
        for name, token in feeds.items():
            if name not in ports:
                self.check_input(name)
            where, expected = ports[name]
            offer[name] = conform(where, expected, token)
        return offer

    def check_input(self, name: str) -> str:
        if name not in self.plan.inputs:
            hint = "; it is a parameter" if name in self.parameters else ""
            raise InputError(
                f"graph {self.plan.graph.name!r} has no input {name!r}{hint}; "
                + choices(name, self.plan.inputs)
            )
        return name

    def check_mapping(self, feeds: object, what: str) -> None:
        if not isinstance(feeds, Mapping):
            example = ", ".join(f"{name!r}: {what}" for name in self.plan.inputs)
            raise InputError(
                f"expected a dict by input name, got {type(feeds).__name__}; write {{{example}}}"
            )

    def check_open(self, action: str) -> None:
        if self.closed:
            raise usage_errors.closed(action)

    def collect(self) -> Outputs:
        """All waiting output of a stream at rest, or its failure."""
        self.conclude()
        return self.receive_all()

    def conclude(self) -> None:
        """Raise the stream's failure, or warn once of the leftovers of one that is over."""
        self.give_warnings()
        if self.failure is not None:
            self.raise_failure()
        if self.is_over:
            self.warn_of_leftovers()

    def raise_failure(self) -> NoReturn:
        failure = self.failure
        assert failure is not None
        if not self._concluded:
            self._concluded = True
            if isinstance(failure, StreamFailure):
                failure.outputs, failure.accepted = self.receive_all(), self.accepted
            self._note_failure()
        raise failure

    def leave(self, *, cleanly: bool) -> None:
        """Tell the owner, as it leaves its block, of whatever it has not heard."""
        if cleanly:
            self.give_warnings()
            if self.failure is not None and not self._concluded:
                self.raise_failure()

    def write_aside(self, write: Callable[[], Warning | None]) -> None:
        """Write a large file, off the event loop if there is one. It is whole once the owner has
        left its block."""
        if warning := write():
            self.warn(warning)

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

    def warn_of_leftovers(self) -> None:
        if self._concluded or self.failure is not None:
            return
        self._concluded = True
        if leftovers := self.leftovers:
            listed = ", ".join(f"{count} on {channel}" for channel, count in leftovers.items())
            message = (
                f"a stream of graph {self.plan.graph.name!r} ended with leftover tokens: {listed}. "
                "Give joined inputs equal lengths, and each Stack a multiple of its size."
            )
            warnings.warn(LeftoverWarning(message), stacklevel=frames_to_user())

    def _end_span(self) -> None:
        if self.spans is not None:
            self.spans.end(self.failure)

    def _flushes_on_leaving(self) -> bool:
        """Not if a snapshot holds all that was accepted, since the stream may go on elsewhere."""
        return self._snapshot_at != self.accepted

    def _note_failure(self) -> None:
        """The owner is about to hear of it."""


def derive(plan: Plan, parameters: Mapping[str, Any]) -> dict[Any, Any]:
    """The static values' tokens that follow from a value for every parameter."""
    try:
        return plan.statics.evaluate(parameters)
    except GraphError as error:
        raise InputError(f"these parameter values do not work: {error}") from error
