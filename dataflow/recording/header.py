"""What a recording says about its program, and about the stream at its start."""

from __future__ import annotations

import functools
import hashlib
import inspect
import platform
import weakref
from collections.abc import Callable, Collection
from typing import Any

import attrs
import llvmlite
import numpy as np

from dataflow.actors.actor import Actor
from dataflow.compiler.plan import Plan
from dataflow.flow.definition import PythonOperator, is_recorded
from dataflow.graph.graph import Graph
from dataflow.graph.node import Node, nested_nodes
from dataflow.streams import codec
from dataflow.streams.core import StreamCore
from dataflow.version import VERSION

_FINGERPRINTS: weakref.WeakKeyDictionary[Plan, str] = weakref.WeakKeyDictionary()


@attrs.frozen
class ActorEntry:
    name: str
    nodes: list[str]
    values: list[str]
    recorded: bool
    """Its results are in the recording."""
    stepwise: bool
    firings: int


@attrs.frozen
class Header:
    graph: str
    backend: str
    fingerprint: str
    versions: dict[str, str]
    inputs: dict[str, str]
    outputs: dict[str, str]
    rates: dict[str, int]
    actors: list[ActorEntry]
    """Events refer to these by position."""
    delivered: dict[str, int]
    parameters: dict[str, Any]
    snapshot: bytes | None

    def encode(self, on_opaque: Callable[[codec.Unstorable], None]) -> bytes:
        actors = codec.Plain([attrs.asdict(actor) for actor in self.actors])
        fields = attrs.asdict(self, recurse=False) | {"actors": actors}
        return codec.encode(fields, on_opaque=on_opaque)

    @classmethod
    def decode(cls, data: bytes) -> Header:
        fields = codec.decode(data)
        return cls(**fields | {"actors": [ActorEntry(**actor) for actor in fields["actors"]]})


def header_of(core: StreamCore, snapshot: bytes | None, recorded: Collection[Actor]) -> Header:
    plan, network = core.plan, core.network
    return Header(
        graph=str(plan.graph.name),
        backend=plan.backend,
        fingerprint=fingerprint(plan),
        versions=_versions(),
        inputs={name: str(type_) for name, type_ in plan.inputs.items()},
        outputs={name: str(value.type) for name, value in plan.graph.outputs.items()},
        rates=dict(plan.graph.input_rates),
        actors=[
            ActorEntry(
                actor.name,
                list(actor.spec.nodes),
                [value.path for value in actor.spec.values],
                actor in recorded,
                actor.behavior.stepwise,
                actor.firings,
            )
            for actor in network.actors
        ],
        delivered={name: outlet.delivered for name, outlet in network.outlets.items()},
        parameters=dict(core.parameters),
        snapshot=snapshot,
    )


def recorded_names(plan: Plan) -> set[str]:
    return {unit.name for unit in plan.units if unit.node is not None and is_recorded(unit.node)}


def recorded_actors(core: StreamCore) -> set[Actor]:
    names = recorded_names(core.plan)
    return {actor for actor in core.network.actors if actor.name in names}


def fingerprint(plan: Plan) -> str:
    """A hash of the nodes, their wiring, their constants and their Python source.

    The order in which nodes were added is no part of it, since that changes no result.
    """
    if plan not in _FINGERPRINTS:
        nodes = sorted(map(_described, nested_nodes(plan.graph.nodes)))
        text = repr((nodes, _output_paths(plan.graph)))
        _FINGERPRINTS[plan] = hashlib.sha256(text.encode()).hexdigest()[:16]
    return _FINGERPRINTS[plan]


def _described(node: Node) -> str:
    attributes = {key: codec.digest(each) for key, each in sorted(node.attributes.items())}
    parts: list[object] = [node.path, node.operator.name, attributes]
    parts += [value.path for value in node.inputs], [str(value.type) for value in node.outputs]
    parts += map(_output_paths, node.bodies)
    if isinstance(node.operator, PythonOperator):
        definition = node.operator.definition
        parts += _source(definition.code), codec.digest(definition.settings)
    return repr(parts)


def _output_paths(graph: Graph) -> list[tuple[str, str]]:
    return sorted((name, value.path) for name, value in graph.outputs.items())


def _source(code: Callable[..., Any]) -> str:
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):
        return getattr(code, "__qualname__", type(code).__qualname__)


@functools.cache
def _versions() -> dict[str, str]:
    return {
        "python": platform.python_version(),
        "machine": platform.machine(),
        "trio-dataflow": VERSION,
        "numpy": np.__version__,
        "llvmlite": llvmlite.__version__,
    }
