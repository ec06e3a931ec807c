"""What a recording says about its program, and about the stream at its start."""

from __future__ import annotations

import functools
import hashlib
import inspect
import platform
from collections.abc import Callable, Collection
from typing import Any

import attrs
import llvmlite
import numpy as np

from dataflow.actors.actor import Actor
from dataflow.compiler.plan import Plan
from dataflow.flow.definition import is_recorded
from dataflow.graph.node import nested_nodes
from dataflow.recording.signatures import (
    Digest,
    Signature,
    describe,
    name_of,
    output_paths,
    signatures,
    single_nodes,
)
from dataflow.streams import codec
from dataflow.streams.core import StreamCore
from dataflow.version import NUMERICS, VERSION


@attrs.frozen
class Track:
    """Nodes that moved in step, so that one event tells of them all.

    A reader takes each event to hold for each of the nodes, and may group them in any other way.
    """

    nodes: list[str]
    values: list[str]
    """Those of the nodes' outputs whose tokens have digests."""
    recorded: bool
    """Its first node's results are in the recording. Any others are in that one's bodies."""
    stepwise: bool
    firings: int


@attrs.frozen(slots=False)
class Header:
    graph: str
    backend: str
    numerics: int
    fingerprint: str
    versions: dict[str, str]
    inputs: dict[str, str]
    outputs: dict[str, str]
    rates: dict[str, int]
    tracks: list[Track]
    """Events refer to these by position."""
    signatures: dict[str, Signature] | None
    """None if they are not known."""
    delivered: dict[str, int]
    parameters: dict[str, Any]
    """Those that were set. The others have whatever default the program gives them."""
    snapshot: bytes | None
    begun: dict[str, list[list[list[Any]]]] = attrs.Factory(dict)
    """By recorded node, the tokens on each port of each firing that is under way. No constants."""
    yielding: list[str] = attrs.Factory(list)
    """The nodes among those whose oldest firing has yielded."""

    @functools.cached_property
    def track_numbers(self) -> dict[str, int]:
        """By node path."""
        return {path: number for number, track in enumerate(self.tracks) for path in track.nodes}

    def encode(self, on_opaque: Callable[[codec.Unstorable], None]) -> bytes:
        known = self.signatures or {}
        fields = attrs.asdict(self, recurse=False) | {
            "tracks": codec.Plain([attrs.asdict(each, recurse=False) for each in self.tracks]),
            "signatures": codec.Plain({path: attrs.asdict(each) for path, each in known.items()}),
        }
        return codec.encode(fields, on_opaque=on_opaque)

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Header:
        known = fields["signatures"]
        parts: dict[str, Any] = {
            "tracks": [Track(**each) for each in fields["tracks"]],
            "signatures": known and {path: Signature(**each) for path, each in known.items()},
        }
        return cls(**fields | parts)


def header_of(core: StreamCore, snapshot: bytes | None, recorded: Collection[Actor]) -> Header:
    plan, network = core.plan, core.network
    return Header(
        graph=str(plan.graph.name),
        backend=plan.backend.name,
        numerics=NUMERICS,
        fingerprint=fingerprint(plan),
        versions=versions(),
        inputs={name: str(type_) for name, type_ in plan.inputs.items()},
        outputs={name: str(value.type) for name, value in plan.graph.outputs.items()},
        rates=dict(plan.graph.input_rates),
        tracks=[
            Track(
                list(actor.spec.nodes),
                [] if actor.behavior.traits.forwards else [v.path for v in actor.spec.values],
                actor in recorded,
                actor.behavior.traits.stepwise,
                actor.firings,
            )
            for actor in network.actors
        ],
        signatures=signatures(plan),
        delivered={name: outlet.delivered for name, outlet in network.outlets.items()},
        parameters={
            name: token
            for name, token in core.parameters.items()
            if name in core.chosen
            or name in core.options.defaults
            or token is not plan.defaults[name]
        },
        snapshot=snapshot,
    )


def fingerprint(plan: Plan, digest: Digest = codec.digest) -> str:
    """A hash of the nodes, their wiring, their constants and their Python source.

    The order in which nodes were added is no part of it, since that changes no result.
    """
    return plan.derive(_fingerprint, digest)


def _fingerprint(plan: Plan, digest: Digest) -> str:
    nodes = sorted(describe(node, digest, _source) for node in nested_nodes(plan.graph.nodes))
    return hashlib.sha256(repr((nodes, output_paths(plan.graph))).encode()).hexdigest()[:16]


def _source(code: Callable[..., Any]) -> str:
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):
        return name_of(code)


def recorded_actors(core: StreamCore) -> set[Actor]:
    names = {path for path, node in single_nodes(core.plan).items() if is_recorded(node)}
    return {actor for actor in core.network.actors if actor.name in names}


@functools.cache
def versions() -> dict[str, str]:
    return {
        "python": platform.python_version(),
        "machine": platform.machine(),
        "trio-dataflow": VERSION,
        "numpy": np.__version__,
        "llvmlite": llvmlite.__version__,
    }
