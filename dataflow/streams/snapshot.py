"""From a stream's actors and channels to a `Snapshot`, which has only nodes and ports, and back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from dataflow.actors.actor import Actor
from dataflow.actors.calling import Calling
from dataflow.actors.channel import Channel
from dataflow.actors.network import Network
from dataflow.compiler.front import RegionWithFront
from dataflow.compiler.plan import Plan, Unit
from dataflow.errors import GraphError, InputError, UsageError
from dataflow.flow.keys.storage import StoredKey
from dataflow.graph.node import Node, Value, nested_nodes
from dataflow.graph.tokens import conform
from dataflow.streams import codec
from dataflow.streams.backlog import Backlog, ports_of
from dataflow.streams.snapshot_file import (
    Kind,
    Snapshot,
    begin_dump,
    dump,
    map_state,
    map_tokens,
    parse,
)

__all__ = [
    "Snapshot",
    "begin_dump",
    "capture",
    "check_declared",
    "dump",
    "map_tokens",
    "mid_firing",
    "parse",
    "restore",
    "states_of",
    "take",
]


def check_declared(network: Network, skipped: Collection[Actor] = ()) -> None:
    """Refuse a graph whose state cannot be known."""
    actors = [actor for actor in network.actors if not (actor in skipped or actor.finished)]
    for actor in actors:
        actors += actor.behavior.nested_actors
        if isinstance(actor.behavior, Calling):
            code, where = actor.behavior.code, f"node {actor.name!r} ({actor.spec.origin})"
            if code.is_class and code.state is None:
                raise GraphError(
                    f"cannot take a snapshot: {where} is a class that has not declared its state; "
                    "name the attributes with @df.operator(state=(...)), or give state=() for none"
                )
            if code.once:
                raise GraphError(
                    f"cannot take a snapshot: {where} keeps its state in a generator that lives "
                    "as long as the stream; write it as a class with `read`, or with declared state"
                )


def mid_firing(network: Network, skipped: Collection[Actor] = ()) -> Actor | None:
    """An actor whose state is not to be had until its firing ends."""
    return next((a for a in network.actors if a not in skipped and a.is_mid_firing()), None)


def take(
    plan: Plan,
    network: Network,
    parameters: Mapping[str, Any],
    skipped: Collection[Actor] = (),
    on_opaque: Callable[[codec.Unstorable], None] | None = None,
) -> bytes:
    return dump(capture(plan, network, parameters, skipped), on_opaque)


def capture(
    plan: Plan,
    network: Network,
    parameters: Mapping[str, Any],
    skipped: Collection[Actor] = (),
    *,
    postponed: Collection[Actor] = (),
) -> Snapshot:
    """It holds the stream's own tokens and state, so dump or copy them before the next firing.

    It lacks the states of the actors that are `postponed`, which `states_of` gives.
    """
    if (actor := mid_firing(network, skipped)) is not None:
        raise UsageError(
            f"cannot take a snapshot: node {actor.name!r} is within a firing, and waits for room; "
            "read the outputs first"
        )
    live = [actor for actor in network.actors if not (actor in skipped or actor.finished)]
    states, kinds = states_of(plan, [actor for actor in live if actor not in postponed])
    finished = _finished(network)
    queues = {
        port: list(channel.tokens)
        for channel in network.channels
        if channel.spec.producer is None and not _is_as_expected(channel, states)
        for port in channel.spec.edges
    }
    for actor in live:
        if isinstance(backlog := actor.behavior, Backlog):
            on_channels = {port: c.tokens for c in actor.inputs for port in c.spec.edges}
            queues |= {port: [*x, *on_channels.get(port, ())] for port, x in backlog.queues.items()}
            finished |= dict.fromkeys(sorted(backlog.finished), False)
        elif isinstance(region := actor.behavior, RegionWithFront):
            queues |= region.queued()
            finished |= dict.fromkeys(region.flushed, False)
    live = [actor for actor in live if not isinstance(actor.behavior, RegionWithFront)]
    return Snapshot(
        parameters=dict(parameters),
        states=states,
        kinds=kinds,
        queues=queues,
        firings={a.name: a.behavior.export_firing() or [] for a in live if a.behavior.busy},
        flushed=[actor.name for actor in live if actor.flushed],
        finished=finished,
        accepted={name: inlet.accepted for name, inlet in network.inlets.items()},
        ended=[name for name, inlet in network.inlets.items() if inlet.closed],
    )


def restore(plan: Plan, network: Network, snapshot: Snapshot, *, strict: bool = True) -> None:
    """Load a network that has not fired. Unless `strict`, states on one side alone are let be."""
    try:
        for name in snapshot.parameters.keys() & plan.defaults.keys() if strict else ():
            _check_whole(f"parameter {name!r}", snapshot.parameters[name])
        states = _fitting_states(plan, network, snapshot, strict)
        queues = _fit_regions(plan, network, snapshot, states)
        _load_states(network, snapshot, states)
        _load_queues(network, queues)
        _load_ends(network, snapshot)
    except (InputError, TypeError, ValueError, LookupError, AttributeError) as error:
        raise InputError(f"the snapshot does not fit graph {plan.graph.name!r}: {error}") from None


class KeyStorage:
    """For the network of one key of a `keyed` node, at rest."""

    @staticmethod
    def capture(plan: Plan, network: Network) -> StoredKey:
        taken = capture(plan, network, {})
        return StoredKey(taken.states, taken.queues, list(taken.finished))

    @staticmethod
    def restore(plan: Plan, network: Network, stored: StoredKey) -> None:
        """The stream's own restore has checked the kinds."""
        finished = dict.fromkeys(stored.finished, False)
        taken = Snapshot({}, stored.states, {}, stored.queues, {}, [], finished, {}, [])
        states = dict(stored.states)
        queues = _fit_regions(plan, network, taken, states)
        _load_states(network, taken, states)
        _load_queues(network, queues)
        _load_ends(network, taken)


def states_of(plan: Plan, actors: Collection[Actor]) -> tuple[dict[str, Any], dict[str, Kind]]:
    states: dict[str, Any] = {}
    for actor in actors:
        try:
            states |= actor.behavior.export_state()
        except Exception as error:
            raise GraphError(
                f"cannot take a snapshot of node {actor.name!r} ({actor.spec.origin}): {error}; "
                "each attribute in state= must be set, and be data that can be copied"
            ) from error
    nodes = plan.derive(_nodes)
    return states, {path: Kind.of(nodes[path]) for path in states}


def _finished(network: Network) -> dict[str, bool]:
    return {
        path: any(channel.broken for channel in actor.outgoing)
        for actor in network.actors
        if actor.finished
        for path in actor.spec.nodes
    }


def _nodes(plan: Plan) -> dict[str, Node]:
    return {node.path: node for unit in plan.units for node in nested_nodes(unit.nodes)}


def _at_rest(value: Value, states: Mapping[str, Any]) -> Any:
    """The state whose `held` tokens are on the value's channels, unless a snapshot has others."""
    return states.get(value.node.path, {}) if value.is_delayed else {}


def _is_as_expected(channel: Channel, states: Mapping[str, Any]) -> bool:
    """At rest a channel is empty, or holds its Memorize's state, which is stored by itself."""
    state = _at_rest(channel.spec.value, states)
    held = state.get("held", [])
    same = len(held) == len(channel.tokens) and not state.get("owed")
    return channel.abandoned or (
        same and all(a is b for a, b in zip(held, channel.tokens, strict=True))
    )


def _has_finished(actor: Actor, snapshot: Snapshot) -> bool:
    """Of a region's nodes, some may have ended while others had tokens left."""
    paths = [actor.name, *(value.node.path for value in actor.spec.values)]
    return all(path in snapshot.finished for path in paths)


def _check_whole(where: str, value: Any) -> None:
    if (opaque := codec.find_opaque(value)) is not None:
        raise ValueError(f"{where} cannot come back whole: {opaque.reason}")


def _array(token: Any) -> Any:
    """No list may be made an array: with shared references, a small one stands for a vast one."""
    if not isinstance(token, np.ndarray | np.generic | bytes):
        raise ValueError(f"expected an array, got {type(token).__name__}")
    return token


def _conformed(value: Value, tokens: list[Any]) -> list[Any]:
    where = f"a token from {value.path!r}"
    _check_whole(where, tokens)
    checked = map(_array, tokens) if value.type.is_array else tokens
    return [conform(where, value.type, token) for token in checked]


def _fitting_states(
    plan: Plan, network: Network, snapshot: Snapshot, strict: bool
) -> dict[str, Any]:
    nodes, states = plan.derive(_nodes), {}
    for actor in network.actors:
        for path in () if _has_finished(actor, snapshot) else actor.behavior.export_state():
            if path in snapshot.states:
                state, kind = snapshot.states[path], Kind.of(nodes[path])
                if not kind.agrees_with(stored := snapshot.kinds[path]):
                    raise ValueError(f"node {path!r} is {kind} here, and {stored} in the snapshot")
                _check_whole(f"the state of node {path!r}", state)
                states[path] = state if kind.dtype is None else map_state(state, _array)
            elif strict and path not in snapshot.finished:
                raise ValueError(f"it has no state for node {path!r}; give nodes the same name=")
    ended = {path for a in network.actors if _has_finished(a, snapshot) for path in a.spec.nodes}
    if strict and (unplaced := snapshot.states.keys() - states.keys() - ended):
        raise ValueError(f"it has state for {sorted(unplaced)}, which the graph has no place for")
    return states


def _fit_regions(
    plan: Plan, network: Network, snapshot: Snapshot, states: dict[str, Any]
) -> dict[str, list[Any]]:
    """Give a backlog to each region whose nodes are not level, and return the channels' tokens."""
    queues = dict(snapshot.queues)
    regions = {unit.name: unit for unit in plan.units if unit.node is None}
    for actor in network.actors:
        if (unit := regions.get(actor.name)) is None:
            continue
        inner, paths = _take_inner(actor, unit, queues, snapshot), actor.spec.nodes
        is_uneven = any(x in snapshot.finished or states.get(x, {}).get("owed") for x in paths)
        if (inner or is_uneven) and not _has_finished(actor, snapshot):
            mine = {path: states.pop(path) for path in paths if path in states}
            Backlog(actor, unit, inner, mine, snapshot.finished).begin()
    return queues


def _take_inner(
    actor: Actor, unit: Unit, queues: dict[str, list[Any]], snapshot: Snapshot
) -> dict[str, list[Any]]:
    """Leave in `queues` only the tokens that all of a channel's readers have still to read."""
    ports, finished = ports_of(unit), snapshot.finished
    inner = {port: queues.pop(port) for port in ports if port in queues}
    for channel in actor.inputs:
        readers = [x for x in channel.spec.edges if x in ports and ports[x][0].path not in finished]
        if inner.keys().isdisjoint(readers):
            continue
        usual = _at_rest(channel.spec.value, snapshot.states).get("held", [])
        common = min((inner.get(port, usual) for port in readers), key=len)
        queues |= dict.fromkeys(channel.spec.edges, common)
        for port in readers:
            tokens = inner.pop(port, usual)
            if len(tokens) > len(common):
                inner[port] = tokens[: len(tokens) - len(common)]
    return {port: _conformed(ports[port][1], tokens) for port, tokens in inner.items()}


def _load_states(network: Network, snapshot: Snapshot, states: dict[str, Any]) -> None:
    for actor in network.actors:
        if mine := {path: states[path] for path in actor.spec.nodes if path in states}:
            actor.behavior.load_state(mine)
        if (rest := snapshot.firings.get(actor.name)) is not None:
            values = actor.spec.values
            rows = rest if len(values) > 1 else [(token,) for token in rest]
            ports = [_conformed(value, [row[n] for row in rows]) for n, value in enumerate(values)]
            rest = list(zip(*ports, strict=True)) if len(values) > 1 else ports[0]
            actor.behavior.load_firing(rest, flushing=actor.name in snapshot.flushed)


def _load_queues(network: Network, queues: dict[str, list[Any]]) -> None:
    for channel in network.channels:
        found = [queues.pop(port) for port in channel.spec.edges if port in queues]
        if found and channel.spec.producer is None:
            channel.tokens = _conformed(channel.spec.value, found[0])
            channel.produced = len(channel.tokens)
    if unplaced := [port for port, tokens in queues.items() if tokens]:
        raise ValueError(f"tokens are queued at {unplaced[0]!r}, which the graph does not have")


def _load_ends(network: Network, snapshot: Snapshot) -> None:
    for actor in network.actors:
        actor.flushed = actor.name in snapshot.flushed
        if _has_finished(actor, snapshot):
            actor.finish(broken=snapshot.finished[actor.name])
    for name, inlet in network.inlets.items():
        inlet.accepted = snapshot.accepted.get(name, 0)
        if name in snapshot.ended:
            network.close_inlet(inlet)
