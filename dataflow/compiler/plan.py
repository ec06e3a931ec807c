"""The plan: all that the compiler hands to streams, recordings, tapes and servers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar, cast

import attrs

from dataflow.actors.behavior import BatchFunction, Behavior
from dataflow.actors.lanes import Lanes
from dataflow.actors.rates import Schedule
from dataflow.actors.wiring import Environment, Wiring
from dataflow.compiler.fold import Statics
from dataflow.compiler.subgraph import CompiledSubgraph
from dataflow.graph.graph import Graph
from dataflow.graph.node import Node, Rates, Value
from dataflow.graph.types import TokenType
from dataflow.kernels.backend import Backend
from dataflow.kernels.cpu.kernel import Kernel

_T = TypeVar("_T")


@attrs.frozen(eq=False)
class Unit:
    """What becomes one actor in each stream: a node, or a region of nodes."""

    name: str
    nodes: Sequence[Node]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    rates: Rates
    make: Callable[[Environment], Behavior]
    node: Node | None = attrs.field(default=None, kw_only=True)
    """Its one node, unless it is a region."""
    kernel: Kernel | None = attrs.field(default=None, kw_only=True)
    """A region's machine code."""
    region: BatchFunction | None = attrs.field(default=None, kw_only=True)
    """What runs that code for all the streams."""
    lanes: Callable[[Environment], Lanes] | None = attrs.field(default=None, kw_only=True)
    """Makes a table of a region's states, if its calls are always short."""
    plan: Plan | None = attrs.field(default=None, kw_only=True)
    """That of a `keyed` node's function."""
    bodies: Sequence[CompiledSubgraph] = attrs.field(default=(), kw_only=True)
    """The compiled bodies of a branch or a loop."""
    holder: Node | None = attrs.field(default=None, kw_only=True)
    """The branch or loop whose results it gives, if the nodes of the bodies are units too."""

    @property
    def results(self) -> Sequence[Value]:
        """Its outputs, but for those that go to its own bodies."""
        return self.outputs if self.holder is None else self.holder.outputs

    @property
    def pacing(self) -> list[Value]:
        """The inputs whose tokens decide when it fires and when it ends."""
        return [
            value
            for port, value in enumerate(self.inputs)
            if not (value.node.is_static or port in self.rates.sampled)
        ]


@attrs.frozen(eq=False, slots=False)
class Plan:
    """It holds no stream's state, and nothing may change it or what it refers to."""

    graph: Graph
    """A private copy, with its kernels bound. Stored data speaks of these nodes, by path."""
    backend: Backend
    units: tuple[Unit, ...]
    schedule: Schedule
    """The static schedule. It numbers the units first, and then the inputs."""
    wiring: Wiring
    """A stream's actors and channels."""
    static_wiring: Wiring
    """The same, with room in each channel for a whole period of the schedule."""
    statics: Statics
    """The constants, and how to compute what follows from the parameters."""
    inputs: Mapping[str, TokenType]
    defaults: Mapping[str, Any]
    """The value of each parameter that a stream does not set."""
    _derived: dict[Hashable, Any] = attrs.field(factory=dict, init=False, repr=False)

    def derive(self, function: Callable[..., _T], *arguments: Hashable) -> _T:
        """`function(plan, *arguments)`, computed once. It must depend on nothing else.

        This is how a layer above keeps what it has worked out about a plan, for all its streams.
        """
        key = function, *arguments
        if key not in self._derived:
            self._derived.setdefault(key, function(self, *arguments))
        return cast(_T, self._derived[key])

    @functools.cached_property
    def input_places(self) -> dict[str, tuple[str, TokenType]]:
        """What an error calls each input, and its type."""
        return {name: (f"input {name!r}", type_) for name, type_ in self.inputs.items()}

    @functools.cached_property
    def largest_input(self) -> float:
        """The most bytes that an array sent to it may have."""
        types = [type_ for type_ in self.inputs.values() if type_.dtype is not bytes]
        return max(map(most_bytes, types), default=0)


def most_bytes(type_: TokenType) -> float:
    return math.prod(type_.sizes) * type_.dtype.itemsize if type_.is_fixed else math.inf
