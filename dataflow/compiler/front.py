"""A region that owns its front: one actor for all that lies between an input and a model.

    input -> decode_pcm -> windows -> resampler -> cut_blocks -> frame -> model
                                  `---- count ------^

A packet spends far longer hopping between these nodes than in them, since they only count and copy
samples. So the model's actor takes the packet itself, and runs their behaviors as *stages*, one
after another, on lists of tokens. A stage *cuts* each token into any number, or else *maps* the
rows that the last cut gave: with a small region, such as a resampler's, or with a node.

One claim's work is bounded. A cut that gives too many tokens passes on the first, and holds the
rest as its *backlog*. The actor is then busy, and its next claims work off the backlogs, latest
first, before it takes more input. Those tokens are what would wait on the channels between the
nodes, and a snapshot says that they do. Each node keeps its own state and its count of firings.

Replay follows each node's moves, and a snapshot may have tokens anywhere. So a stream that is
watched or restored has the plan's own wiring, with an actor for each of these nodes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, islice
from operator import itemgetter
from typing import Any, TypeAlias

import attrs

from dataflow.actors.behavior import Behavior, Claim, Expanding, ParallelFor, Tally, Traits
from dataflow.actors.channel import Channel
from dataflow.actors.wiring import Environment, Wiring
from dataflow.compiler.cost import kernel_seconds
from dataflow.compiler.fusion import RegionBehavior, SharedRegion
from dataflow.compiler.plan import Plan, Unit
from dataflow.compiler.wire import Topology
from dataflow.graph.node import Rates, Value
from dataflow.kernels.cpu.kernel import FEW_STEPS

_Columns: TypeAlias = Sequence[Any]
"""A list of tokens for each output of the last cut, and of each stage since."""

_MOST_STAGE_SECONDS = 100e-6
"""By the pessimistic estimate. A larger region gains more by sharing its calls among streams."""


def wiring_with_fronts(plan: Plan) -> Wiring:
    readers: dict[Value, list[Unit | None]] = {}
    for unit in plan.units:
        for value in dict.fromkeys(unit.inputs):
            readers.setdefault(value, []).append(unit)
    for value in plan.graph.outputs.values():
        readers.setdefault(value, []).append(None)
    heads = (unit for value in plan.graph.inputs.values() for unit in readers.get(value, ()))
    runs = [run for head in heads if head and (run := _run_from(head, readers))]
    if not runs:
        return plan.wiring
    owners = {owner: _Front(stages, owner).unit() for *stages, owner in runs}
    owned = {unit for *stages, _ in runs for unit in stages}
    units = [owners.get(unit, unit) for unit in plan.units if unit not in owned]
    return Topology(plan.graph, units).wiring(plan.wiring.bounds, for_a_period=False)


def _run_from(head: Unit, readers: dict[Value, list[Unit | None]]) -> list[Unit]:
    """The longest run of stages that ends at a region, where nothing else reads what they give."""
    run: list[Unit] = []
    longest: list[Unit] = []
    given: list[Value] = []
    unit: Unit | None = head if _cuts(head) else None
    while unit is not None and (not run or set(unit.pacing) <= set(given)):
        run.append(unit)
        is_closed = all(reader in run for value in given for reader in readers.get(value, ()))
        if is_closed and _is_short_and_sure(unit):
            longest = list(run)
        if is_closed and _cuts(unit):
            given = list(unit.outputs)
        elif _maps(unit):
            given += unit.outputs
        else:
            break
        following = (r for value in given for r in readers.get(value, ()) if r not in run)
        unit = next((r for r in following if r and set(r.pacing) <= set(given)), None)
    return longest


def _only_copies(unit: Unit) -> bool:
    """A token of no declared type would have to be checked, and that could fail."""
    traits = getattr(unit.node and unit.node.operator.behavior, "traits", Traits())
    types = (value.type for value in unit.inputs)
    return traits.only_copies and all(t.dtype is bytes or t.shape is not None for t in types)


def _cuts(unit: Unit) -> bool:
    return len(unit.inputs) == 1 and _only_copies(unit)


def _maps(unit: Unit) -> bool:
    if len(unit.pacing) < len(unit.inputs) or _cuts(unit):
        return False
    if unit.kernel is None:
        return _only_copies(unit)
    return _is_short_and_sure(unit) and kernel_seconds(unit.kernel) <= _MOST_STAGE_SECONDS


def _is_short_and_sure(unit: Unit) -> bool:
    """Whether it is a region whose calls stay on the event loop, and refuse no token."""
    region = unit.region
    return isinstance(region, SharedRegion) and not (region.may_be_long or region.kernel.can_fault)


def _places(wanted: Sequence[Value], given: Sequence[Value]) -> list[int]:
    places = {value: place for place, value in enumerate(given)}
    return [places[value] for value in wanted]


def _picker(places: Sequence[int]) -> Callable[[_Columns], _Columns]:
    return itemgetter(*places) if places[1:] else itemgetter(slice(places[0], places[0] + 1))


class _Front:
    """What all streams share. It is the `BatchFunction` of their actors."""

    may_be_long = False
    shared_seconds = 0.0

    def __init__(self, stages: Sequence[Unit], owner: Unit) -> None:
        assert isinstance(owner.region, SharedRegion)
        self.region, self._units = owner.region, [*stages, owner]
        self.limit = min(unit.region.limit for unit in self._units if unit.region)
        self.stages: list[Callable[[Environment], _Stage]] = []
        given = list(stages[0].inputs)
        for unit in stages:
            kind = _Cut if _cuts(unit) else _Map
            self.stages.append(functools.partial(kind, unit, _places(unit.inputs, given)))
            given = [*([] if kind is _Cut else given), *unit.outputs]
        self.pick = _picker(_places(owner.pacing, given))

    def unit(self) -> Unit:
        return attrs.evolve(
            self._units[-1],
            nodes=[node for unit in self._units for node in unit.nodes],
            inputs=self._units[0].inputs,
            rates=Rates((1,), (None,) * len(self.region.outputs)),
            make=functools.partial(RegionWithFront, self),
        )

    def ports_reading(self, value: Value) -> Iterator[tuple[str, int]]:
        for node in (node for unit in self._units for node in unit.nodes):
            yield from ((node.path, port) for port, read in enumerate(node.inputs) if read is value)

    def estimate(self, inputs: Sequence[Channel], number: int) -> float:
        return 0.0

    def execute(self, claims: Sequence[Claim], parallel_for: ParallelFor | None) -> None:
        most = min(self.limit, max(FEW_STEPS, self.limit // len(claims)))
        counts, fed = [claim.count for claim in claims], []
        for claim in claims:
            behavior: Any = claim.behavior
            try:
                if behavior.run_front(claim, most):
                    fed.append(claim)
            except Exception as error:
                claim.error = error
        if fed:
            self.region.execute(fed, parallel_for)
        for claim, count in zip(claims, counts, strict=True):
            claim.taken = count


class _Stage:
    """One node or small region of a front. Statistics take it for an actor that holds no token."""

    seconds, tally, inputs, finished = 0.0, Tally(), (), False

    def __init__(self, unit: Unit, environment: Environment) -> None:
        self.unit, self.name, self.firings = unit, unit.name, 0
        self.behavior = unit.make(environment)

    def run(self, columns: _Columns, most: int, backlogged: list[_Cut]) -> _Columns:
        """The columns that follow, or none if they would be empty."""
        raise NotImplementedError


class _Map(_Stage):
    def __init__(self, unit: Unit, places: Sequence[int], environment: Environment) -> None:
        super().__init__(unit, environment)
        self._pick, self._claim = _picker(places), Claim(self.behavior)

    def run(self, columns: _Columns, most: int, backlogged: list[_Cut]) -> _Columns:
        claim = self._claim
        claim.tokens, claim.count = self._pick(columns), len(columns[0])
        self.behavior.execute(claim)
        if claim.error is not None:
            raise claim.error
        self.firings += claim.fired
        columns = (*columns, *claim.outputs)
        claim.tokens = claim.outputs = ()
        return columns


class _Cut(_Stage):
    behavior: Expanding
    backlog: Iterator[Any] = iter(())
    """Tokens, or rows of them if it has several outputs. They are views, made as they are taken."""

    def __init__(self, unit: Unit, places: Sequence[int], environment: Environment) -> None:
        super().__init__(unit, environment)
        (self._place,), self._gives_rows = places, len(unit.outputs) > 1

    def run(self, columns: _Columns, most: int, backlogged: list[_Cut]) -> _Columns:
        made: Any = None
        for token in columns[self._place]:
            self.firings += 1
            more = self.behavior.expand(token)
            if made:
                made = made + more if type(made) is type(more) is list else chain(made, more)
            else:
                made = more
        if type(made) is list and len(made) <= most:
            return self.columns_of(made) if self._gives_rows else made and (made,)
        self.backlog = iter(made)
        return self.resume(most, backlogged)

    def resume(self, most: int, backlogged: list[_Cut]) -> _Columns:
        made = list(islice(self.backlog, most))
        if len(made) == most:
            backlogged.append(self)
        return self.columns_of(made)

    def columns_of(self, made: list[Any]) -> _Columns:
        return [*zip(*made)] if self._gives_rows else made and (made,)  # noqa: B905 - it is slow

    def flush(self) -> None:
        self.behavior.flush()
        self.backlog = iter(self.behavior.export_firing() or ())
        self.behavior.abort()


class RegionWithFront(RegionBehavior):
    """A claim takes the front's tokens, and its firings are the region's."""

    traits = Traits()

    def __init__(self, front: _Front, environment: Environment) -> None:
        super().__init__(front.region, environment)
        self.batch = self._front = front
        self._pick, self._token = front.pick, environment.token
        self.needs, self.most_firings = (1,), front.limit
        self.nested_actors = self._stages = [make(environment) for make in front.stages]
        self._backlogged: list[_Cut] = []
        self._unflushed: list[_Cut] = []
        self.flushed: list[str] = []
        """The nodes that have met the end of their input."""

    def execute(self, claim: Claim) -> None:
        taken = claim.count
        if self.run_front(claim, self.most_firings):
            RegionBehavior.execute(self, claim)
        claim.taken = taken

    def run_front(self, claim: Claim, most: int) -> bool:
        """Put up to `most` of the region's tokens in the claim, in place of the input's, if any."""
        if claim.room < most:
            most = claim.room
        columns, stages = self._resume(most) if self.busy else (claim.tokens, self._stages)
        for stage in stages:
            if columns:
                columns = stage.run(columns, most, self._backlogged)
        self.busy = bool(self._backlogged or self._unflushed)
        if not columns:
            return False
        claim.count, claim.tokens = len(columns[0]), self._pick(columns)
        if self.region.parameters:
            claim.tokens = [*claim.tokens, *([self._token(v)] for v in self.region.parameters)]
        return True

    def flush(self) -> None:
        self._unflushed = [stage for stage in self._stages if isinstance(stage, _Cut)]
        self.busy = True

    def _resume(self, most: int) -> tuple[_Columns, list[_Stage]]:
        if self._backlogged:
            cut = self._backlogged.pop()
        else:
            (cut := self._unflushed.pop(0)).flush()
            self.flushed.append(cut.name)
        return cut.resume(most, self._backlogged), self._stages[self._stages.index(cut) + 1 :]

    def export_firing(self) -> list[Any]:
        """No node is within a firing: what a cut has still to pass on is `queued`."""
        return []

    def queued(self) -> dict[str, list[Any]]:
        """The backlogs, by the ports that read them."""
        queues = {}
        for cut in self._backlogged:
            cut.backlog = iter(rest := list(cut.backlog))
            for value, tokens in zip(cut.unit.outputs, cut.columns_of(rest), strict=False):
                for path, port in self._front.ports_reading(value):
                    queues[f"{path}[{port}]"] = list(tokens)
        return queues

    def export_state(self) -> dict[str, Any]:
        states = super().export_state()
        for stage in self._stages:
            states |= stage.behavior.export_state()
        return states

    def load_state(self, states: dict[str, Any]) -> None:
        super().load_state(states)
        for stage in self._stages:
            if any(node.path in states for node in stage.unit.nodes):
                stage.behavior.load_state(states)

    def interrupt(self, paths: Collection[str], fresh: Callable[[], Behavior]) -> None:
        for cut in self._backlogged:
            ports = (
                port for value in cut.unit.outputs for port in self._front.ports_reading(value)
            )
            if cut.name in paths or any(path in paths for path, _ in ports):
                cut.backlog = iter(())
        self.reset(paths, fresh)
