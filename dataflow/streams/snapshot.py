"""A stream's state as bytes, by node path, in a layout that does not depend on the back end."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, get_origin, get_type_hints

import attrs

from dataflow.actors.actor import Actor
from dataflow.actors.calling import Calling
from dataflow.actors.channel import Channel
from dataflow.actors.network import Network
from dataflow.compiler.plan import Plan
from dataflow.errors import GraphError, InputError, UsageError
from dataflow.flow.definition import PythonOperator
from dataflow.flow.memory import MEMORIZE
from dataflow.graph.node import Node, nested_nodes
from dataflow.graph.tokens import conform
from dataflow.streams import codec

VERSION = 1
_MAGIC = b"\x89DFSNAP\n"
_HEAD = struct.Struct("<8sII")


@attrs.frozen
class Snapshot:
    parameters: dict[str, Any]
    states: dict[str, Any]
    kinds: dict[str, str]
    """For each node with state, what it is and holds. Restoring needs the same."""
    queues: list[list[Any]]
    """The node ports that read a channel, and the tokens on it."""
    firings: dict[str, list[Any]]
    """The tokens that unfinished firings have still to give."""
    flushed: list[str]
    finished: dict[str, bool]
    """The nodes that have ended, and whether by a failure."""
    accepted: dict[str, int]
    ended: list[str]


_FIELD_KINDS = {name: get_origin(hint) for name, hint in get_type_hints(Snapshot).items()}


def check_declared(network: Network, skipped: Collection[Actor] = ()) -> None:
    """Refuse a graph whose state cannot be known."""
    for actor in network.actors:
        if isinstance(actor.behavior, Calling) and not (actor in skipped or actor.finished):
            code, where = actor.behavior.code, f"node {actor.name!r} ({actor.spec.origin})"
            if code.is_class and code.state is None:
                raise GraphError(
                    f"cannot take a snapshot: {where} is a class that has not declared its state; "
                    "name the attributes with @df.operator(state=(...)), or give state=() for none"
                )
            if code.once:
                raise GraphError(
                    f"cannot take a snapshot: {where} keeps its state in a generator that lives "
                    "as long as the stream; write it as a class with declared state"
                )


def mid_firing(network: Network, skipped: Collection[Actor] = ()) -> Actor | None:
    """An actor whose state is not to be had until its firing ends."""
    for actor in network.actors:
        behavior = actor.behavior
        busy = (behavior.busy or behavior.in_flight) and not (actor in skipped or actor.finished)
        if busy and behavior.export_firing() is None:
            return actor
    return None


def take(
    plan: Plan,
    network: Network,
    parameters: Mapping[str, Any],
    skipped: Collection[Actor] = (),
    on_opaque: Callable[[codec.Unstorable], None] | None = None,
) -> bytes:
    if (actor := mid_firing(network, skipped)) is not None:
        raise UsageError(
            f"cannot take a snapshot: node {actor.name!r} is within a firing, and waits for room; "
            "read the outputs first"
        )

    def packed(where: str, value: Any) -> Any:
        try:
            return codec.Packed(codec.encode(value, on_opaque=on_opaque))
        except codec.Unstorable as error:
            raise GraphError(f"cannot take a snapshot of {where}: {error}") from None

    live = [actor for actor in network.actors if not (actor in skipped or actor.finished)]
    rests = {a.name: a.behavior.export_firing() for a in live if a.behavior.busy}
    states, nodes = _states(live), _nodes(plan)
    snapshot = Snapshot(
        parameters={name: packed(f"parameter {name!r}", v) for name, v in parameters.items()},
        states={path: packed(f"node {path!r}", state) for path, state in states.items()},
        kinds={path: _kind(nodes[path]) for path in states},
        queues=[
            [list(channel.spec.edges), packed(channel.spec.name, channel.tokens)]
            for channel in network.channels
            if channel.spec.producer is None and not _is_as_expected(channel, states)
        ],
        firings={path: packed(f"node {path!r}", rest) for path, rest in rests.items()},
        flushed=[actor.name for actor in live if actor.flushed],
        finished=_finished(network),
        accepted={name: inlet.accepted for name, inlet in network.inlets.items()},
        ended=[name for name, inlet in network.inlets.items() if inlet.closed],
    )
    body = codec.encode(attrs.asdict(snapshot, recurse=False))
    return _HEAD.pack(_MAGIC, VERSION, zlib.crc32(body)) + body


def parse(data: object) -> Snapshot:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InputError(
            f"restore= takes the bytes that `snapshot` gave, got {type(data).__name__}; "
            "read a file with Path(name).read_bytes()"
        )
    view = memoryview(data)
    magic, version, crc = _HEAD.unpack_from(view) if len(view) >= _HEAD.size else (b"", 0, 0)
    if magic != _MAGIC:
        raise InputError("restore= got data that is no snapshot; pass what `snapshot` gave, whole")
    if version != VERSION:
        raise InputError(
            f"the snapshot has format version {version}, and this release reads up to {VERSION}; "
            "upgrade trio-dataflow"
        )
    if zlib.crc32(view[_HEAD.size :]) != crc:
        raise InputError(
            "the snapshot is damaged or cut short: its checksum differs; use a whole copy"
        )
    try:
        snapshot = Snapshot(**codec.decode(view[_HEAD.size :]))
        for name, kind in _FIELD_KINDS.items():
            if not isinstance(getattr(snapshot, name), kind):
                raise ValueError(f"its {name} are malformed")
    except (TypeError, ValueError) as error:
        raise InputError(f"the snapshot cannot be read: {error}") from None
    return snapshot


def restore(plan: Plan, network: Network, snapshot: Snapshot, *, strict: bool = True) -> None:
    """Load a network that has not fired. Unless `strict`, states on one side alone are let be."""
    try:
        _load_states(plan, network, snapshot, strict)
        _load_queues(plan, network, snapshot)
        _load_ends(network, snapshot)
    except (InputError, TypeError, ValueError, LookupError, AttributeError) as error:
        raise InputError(f"the snapshot does not fit graph {plan.graph.name!r}: {error}") from None


def _states(actors: Collection[Actor]) -> dict[str, Any]:
    states: dict[str, Any] = {}
    for actor in actors:
        try:
            states |= actor.behavior.export_state()
        except Exception as error:
            raise GraphError(
                f"cannot take a snapshot of node {actor.name!r} ({actor.spec.origin}): {error}; "
                "each attribute in state= must be set, and be data that can be copied"
            ) from error
    return states


def _finished(network: Network) -> dict[str, bool]:
    return {
        path: any(channel.broken for channel in actor.outgoing)
        for actor in network.actors
        if actor.finished
        for path in actor.spec.nodes
    }


def _nodes(plan: Plan) -> dict[str, Node]:
    return {node.path: node for unit in plan.units for node in nested_nodes(unit.nodes)}


def _kind(node: Node) -> str:
    if isinstance(node.operator, PythonOperator):
        return f"a Python node with the state {sorted(node.operator.definition.state or ())}"
    sizes = {key: each for key, each in sorted(node.attributes.items()) if type(each) is int}
    settings = ", ".join(f"{key}={each}" for key, each in sizes.items())
    return f"{node.operator.name}({settings}) of {node.outputs[0].type if node.outputs else None}"


def _is_as_expected(channel: Channel, states: Mapping[str, Any]) -> bool:
    """At rest a channel is empty, or holds its Memorize's state, which is stored by itself."""
    value = channel.spec.value
    state = states.get(value.node.path, {}) if value.is_delayed else {}
    held = state.get("held", [])
    same = len(held) == len(channel.tokens) and not state.get("owed")
    return channel.abandoned or (
        same and all(a is b for a, b in zip(held, channel.tokens, strict=True))
    )


def _load_states(plan: Plan, network: Network, snapshot: Snapshot, strict: bool) -> None:
    nodes, unplaced = _nodes(plan), dict(snapshot.states)
    for actor in network.actors:
        mine = {}
        for path in () if actor.name in snapshot.finished else actor.behavior.export_state():
            if path in unplaced:
                if snapshot.kinds[path] != _kind(nodes[path]):
                    raise ValueError(
                        f"node {path!r} is {_kind(nodes[path])} here, and {snapshot.kinds[path]} "
                        "in the snapshot"
                    )
                mine[path] = unplaced.pop(path)
            elif strict:
                raise ValueError(f"it has no state for node {path!r}; give nodes the same name=")
        if mine:
            actor.behavior.load_state(mine)
        if actor.name in snapshot.firings:
            rest = _conformed(actor.spec.values[0], snapshot.firings[actor.name])
            actor.behavior.load_firing(rest, flushing=actor.name in snapshot.flushed)
    if unplaced and strict:
        raise ValueError(f"it has state for {sorted(unplaced)}, which the graph has no place for")


def _conformed(value: Any, tokens: list[Any]) -> list[Any]:
    return [conform(f"the channel from {value.path!r}", value.type, token) for token in tokens]


def _load_queues(plan: Plan, network: Network, snapshot: Snapshot) -> None:
    unplaced = {edge: tokens for edges, tokens in snapshot.queues for edge in edges}
    for channel in network.channels:
        found = [unplaced.pop(edge) for edge in channel.spec.edges if edge in unplaced]
        if found and (len(found) < len(channel.spec.edges) or len(set(map(len, found))) > 1):
            raise _fused(plan, channel.spec.edges[0])
        if found and channel.spec.producer is None:
            channel.tokens = _conformed(channel.spec.value, found[0])
            channel.produced = len(channel.tokens)
    if unplaced:
        raise _fused(plan, next(iter(unplaced)))
    for path, state in snapshot.states.items():
        if isinstance(state, dict) and state.get("owed") and _is_fused_memory(plan, path):
            raise _fused(plan, f"{path}[1]")


def _is_fused_memory(plan: Plan, path: str) -> bool:
    fused = (node for unit in plan.units if unit.node is None for node in unit.nodes)
    return any(node.operator is MEMORIZE and node.path == path for node in fused)


def _fused(plan: Plan, edge: str) -> ValueError:
    path = edge.rpartition("[")[0]
    for unit in plan.units:
        if unit.node is None and any(node.path == path for node in unit.nodes):
            return ValueError(
                f"tokens are queued at {edge!r}, inside the native region {unit.name!r}; "
                "restore it on the numpy back end, or take it when the inputs are in step"
            )
    return ValueError(f"tokens are queued at {edge!r}, which the graph does not have")


def _load_ends(network: Network, snapshot: Snapshot) -> None:
    for actor in network.actors:
        actor.flushed = actor.name in snapshot.flushed
        if actor.name in snapshot.finished:
            actor.finish(broken=bool(snapshot.finished[actor.name]))
    for name, inlet in network.inlets.items():
        inlet.accepted = int(snapshot.accepted.get(name, 0))
        if name in snapshot.ended:
            network.close_inlet(inlet)
