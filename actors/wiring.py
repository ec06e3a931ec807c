"""The frozen description of a network, which every stream of a program shares."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import attrs

from dataflow.actors.behavior import Behavior, Tally
from dataflow.actors.channel import ChannelSpec
from dataflow.actors.hosts import Host
from dataflow.actors.loop import Waiter
from dataflow.actors.policy import Code, FiringTelemetry, Runner
from dataflow.actors.threads import Threads


class Telemetry(Protocol):
    """What makes a stream's spans. `spans.py` has OpenTelemetry's."""

    def make_current(self) -> None:
        """Make the stream's span the parent of those that begin in this context."""

    def begin_firing(self, node: str) -> FiringTelemetry: ...

    def runner(
        self,
        code: Code,
        waiter: Waiter,
        threads: Threads | None,
        counts: Tally,
        shared: Sequence[int],
    ) -> Runner:
        """One that gives each firing a span."""


@attrs.define
class Environment:
    """What one stream gives its actors."""

    constants: Mapping[Any, Any]
    variables: dict[Any, Any]
    """The producers that depend on the stream's parameters."""
    context: Any = None
    host: Host | None = None
    """Where firings that wait can run."""
    interrupt: Callable[[str], None] = lambda node: None
    """Takes the path of an interrupt node, whose input has turned true."""
    warn: Callable[[Warning], None] = lambda warning: None
    storage: Any = None
    """Has `capture` and `restore` for a nested network, which only the layers above can store."""
    spans: Telemetry | None = None
    committed: Mapping[str, range | None] | None = None
    """If the stream keeps a checkpoint: what each committing sink's count can be, if known."""
    stream: Hashable = attrs.Factory(object)
    """Stands for the stream where streams take turns, as at a limit."""
    seed: int = 0
    """For the jitter of retries. Random nodes read theirs from a parameter."""

    def token(self, producer: Hashable) -> Any:
        return (self.variables if producer in self.variables else self.constants)[producer]


@attrs.frozen
class ActorSpec:
    name: str
    origin: str
    make: Callable[[Environment], Behavior]
    inputs: tuple[int, ...]
    """A channel number for each input port."""
    outputs: tuple[tuple[int, ...], ...]
    """The channel numbers for each output port: one for each consumer."""
    driven: bool = True
    """It is sure to end once the graph's inputs have. Any other stops when nothing needs it."""
    lazy: bool = False
    """It fires only when a consumer lacks nothing else."""
    may_starve: bool = False
    """It is on a cycle whose tokens can run out, since a rate there depends on the data."""
    is_source: bool = False
    """It runs a user's code on no counted input, so it may never end."""
    is_sink: bool = False
    """It runs a user's code whose results nothing reads, or has such a node in a body."""
    nodes: tuple[str, ...] = ()
    values: tuple[Any, ...] = ()
    """What each output port carries, in the terms of the layers above."""


@attrs.frozen
class Bounds:
    """What a channel holds, and what it may grow to if that averts a deadlock."""

    capacity: int = 64
    max_capacity: int = 65_536
    capacity_bytes: int = 16 << 20
    max_capacity_bytes: int = 1 << 30


@attrs.frozen(slots=False)
class Wiring:
    actors: tuple[ActorSpec, ...]
    channels: tuple[ChannelSpec, ...]
    inputs: Mapping[str, tuple[int, ...]]
    outputs: Mapping[str, int]
    bounds: Bounds

    @functools.cached_property
    def has_sinks(self) -> bool:
        return any(actor.is_sink for actor in self.actors)

    @functools.cached_property
    def starvable(self) -> tuple[int, ...]:
        """The ranks of the actors that may starve."""
        return tuple(rank for rank, actor in enumerate(self.actors) if actor.may_starve)
