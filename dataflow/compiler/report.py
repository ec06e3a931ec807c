"""What the compiler made of a graph: the schedule, the regions and the memory plan."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from dataflow.compiler.plan import Plan, Unit
from dataflow.compiler.reasons import why_unfused
from dataflow.compiler.subgraph import CompiledSubgraph, SubgraphStep
from dataflow.flow.memory import FED, MEMORIZE
from dataflow.graph import symbols
from dataflow.graph.bodies import live_nodes
from dataflow.graph.names import printable
from dataflow.graph.node import Node, Value
from dataflow.graph.types import TokenType
from dataflow.kernels.backend import Backend, backend_named
from dataflow.ops.varying import NONZERO, SIZE_FROM

_WIDTH = 100


@attrs.frozen
class ScheduleEntry:
    """An actor's place in the static schedule."""

    actor: str
    """A node's path, or a region's name."""
    repetitions: int
    """Its firings in one period, relative to the actors that fixed rates tie it to."""


@attrs.frozen
class ChannelEntry:
    """A channel into an actor."""

    source: str
    """The path of the value that it carries."""
    target: str
    """The actor that reads it."""
    type: TokenType
    """The `shape` and `dtype` of its tokens."""
    bound: int | None
    """The most tokens in it during a period, or None if that depends on the data."""


@attrs.frozen
class RegionEntry:
    """Some nodes that run as one piece of machine code."""

    name: str
    """The path of one of its nodes. Statistics and traces know it by this."""
    nodes: tuple[str, ...]
    """The paths of its nodes."""
    operators: Mapping[str, int]
    """The number of nodes of each operator, by its name."""
    stream_bytes: int
    """The state and the parameters that each stream holds."""
    arena_bytes: int
    """The scratch memory of a call. A thread's regions share one arena."""


@attrs.frozen
class LoopEntry:
    """Where a loop's carried values, by position, live between iterations."""

    node: str
    """The loop's path."""
    resident: tuple[int, ...]
    """In a region's own memory, from the first iteration to the last."""
    unchanged: tuple[int, ...]
    """Bound once, since the body returns them as they are."""
    by_reference: tuple[int, ...]
    """As tokens, which a region copies in if it reads them."""


@attrs.frozen(repr=False)
class Report:
    """What the compiler made of a graph. Print it to read it."""

    graph: str
    """The graph's name."""
    backend: str
    """The back end that the program was compiled for."""
    schedule: tuple[ScheduleEntry, ...]
    """The actors, in the order of the static schedule."""
    buffers: tuple[ChannelEntry, ...]
    """The channels into actors."""
    regions: tuple[RegionEntry, ...]
    """Those inside bodies too."""
    unfused: Mapping[str, str]
    """Why each node that is in no region stayed out, by path."""
    loops: tuple[LoopEntry, ...]
    """The loops that no region took in."""
    constant_bytes: int
    """The size of the constants, which all streams share."""
    bytes_by_type: Mapping[str, int]
    """The same by type, largest first. Packed codes have names such as `uint4`."""
    sizes: Mapping[str, str] = {}
    """The shapes that vary, in symbols: of ports, of what states are fed, and of sizes in the data.

    A symbol has the name that its input gave it, or else that of its axis, as in `ids[1]`.
    """

    def __repr__(self) -> str:
        buffers = [
            (f"{each.source} -> {each.target}", each.type.brief, each.bound or "varies")
            for each in self.buffers
        ]
        turns = [(n, turn.actor, turn.repetitions) for n, turn in enumerate(self.schedule, 1)]
        sections = {
            "Static schedule": table(("order", "actor", "repetitions"), turns),
            "Buffers": table(("channel", "token", "bound"), buffers),
            "Sizes that vary": table(("value", "shape"), _alike(self.sizes)),
            "Regions": [line for region in self.regions for line in _region_lines(region)],
            "Outside regions": self._unfused_lines(),
            "Memory": [*self._memory_lines()],
        }
        if not self.sizes:
            del sections["Sizes that vary"]
        title = f"Program {self.graph!r}, on the {self.backend} back end"
        return "\n\n".join([title, *(section(*each) for each in sections.items())])

    def _unfused_lines(self) -> list[str]:
        if not backend_named(self.backend, "report").makes_regions:
            return [f"every node: the {self.backend} back end makes no regions"]
        return table(("node", "why"), self.unfused.items())

    def _memory_lines(self) -> Iterator[str]:
        sized = [(b.bound, b.type) for b in self.buffers if b.bound and b.type.is_fixed]
        queued = sum(bound * (type_.size or 0) * type_.dtype.itemsize for bound, type_ in sized)
        unsized = len(self.buffers) - len(sized)
        more = f", and {unsized} of no fixed size" if unsized else ""
        yield f"shared by all streams: {_size(self.constant_bytes)} of constants"
        if self.bytes_by_type:
            types = ", ".join(f"{_size(n)} of {name}" for name, n in self.bytes_by_type.items())
            yield from _wrapped(types, indent="  ")
        yield f"each stream: {_size(sum(r.stream_bytes for r in self.regions))} in regions"
        yield f"each stream: {_size(queued)} in buffers at their bounds{more}"
        arena = max((region.arena_bytes for region in self.regions), default=0)
        yield f"each thread: {_size(arena)} of arena"
        for loop in self.loops:
            places = {
                "stay in a region": loop.resident,
                "never change": loop.unchanged,
                "pass by reference": loop.by_reference,
            }
            parts = [f"{list(which)} {how}" for how, which in places.items() if which]
            yield from _wrapped(f"loop {loop.node}: carried values " + "; ".join(parts))


def describe(plan: Plan) -> Report:
    units, schedule = plan.units, plan.schedule
    order = [number for number in schedule.order if number < len(units)]
    channels = [(v, unit) for unit in units for v in unit.inputs if not v.node.is_static]
    pieces = list(_pieces(units[number] for number in order))
    alone = [piece.nodes[0] for piece in pieces if piece.kernel is None]
    actors = {spec.name for spec in plan.static_wiring.actors}
    turns = (ScheduleEntry(units[number].name, schedule.repetitions[number]) for number in order)
    by_type = _constant_bytes(plan, pieces)
    return Report(
        graph=plan.graph.name,
        backend=plan.backend.name,
        schedule=tuple(turn for turn in turns if turn.actor in actors),
        buffers=tuple(
            ChannelEntry(value.path, unit.name, value.type, bound)
            for (value, unit), bound in zip(channels, schedule.bounds, strict=True)
        ),
        regions=tuple(_region(piece) for piece in pieces if piece.kernel is not None),
        unfused={node.path: _reason(node, plan.backend) for node in alone},
        loops=tuple(_loop(p.nodes[0], p.bodies[-1]) for p in pieces if _carries(p)),
        constant_bytes=sum(by_type.values()),
        bytes_by_type=by_type,
        sizes=_sizes(plan),
    )


def _sizes(plan: Plan) -> dict[str, str]:
    values = {f"input {name}": value for name, value in plan.graph.inputs.items()}
    for node in live_nodes(plan.graph):
        if node.operator is MEMORIZE:
            values[f"state {node.path}"] = node.inputs[FED]
        elif node.operator in (SIZE_FROM, NONZERO):
            values[f"node {node.path}"] = node.outputs[0]
    values |= {f"output {name}": value for name, value in plan.graph.outputs.items()}
    return {
        title: f"({', '.join(map(symbols.describe, symbols.dims_of(value)))})"
        for title, value in values.items()
        if None in (value.type.shape or ())
    }


def _alike(sizes: Mapping[str, str]) -> list[tuple[str, str]]:
    """A decoder's many caches take one row."""
    rows: dict[tuple[str, str], list[str]] = {}
    for title, shape in sizes.items():
        rows.setdefault(("" if title.startswith("state ") else title, shape), []).append(title)
    return [
        (first + f" and {len(more)} more" * bool(more), shape)
        for (_, shape), (first, *more) in rows.items()
    ]


def _pieces(outermost: Iterable[Unit | SubgraphStep]) -> Iterator[Unit | SubgraphStep]:
    for piece in outermost:
        yield piece
        if isinstance(piece, Unit) and piece.plan is not None:
            yield from _pieces(piece.plan.units)
        yield from _pieces(step for body in piece.bodies for step in body.steps)


def _reason(node: Node, backend: Backend) -> str:
    if backend.makes_regions:
        return why_unfused(node)
    return f"the {backend.name} back end makes no regions"


def _region(piece: Unit | SubgraphStep) -> RegionEntry:
    assert piece.kernel is not None
    return RegionEntry(
        name=piece.name if isinstance(piece, Unit) else piece.node.path,
        nodes=tuple(node.path for node in piece.nodes),
        operators=dict(Counter(node.operator.name for node in piece.nodes).most_common()),
        stream_bytes=piece.kernel.layout.lane.size,
        arena_bytes=piece.kernel.layout.call.size,
    )


def _carries(piece: Unit | SubgraphStep) -> bool:
    return bool(piece.bodies and piece.nodes[0].attributes.get("carried"))


def _loop(node: Node, compiled: CompiledSubgraph) -> LoopEntry:
    places, inputs = range(node.attributes["carried"]), list(compiled.body.inputs.values())
    resident = {place for step in compiled.steps for place in step.resident}
    unchanged = {place for place in places if inputs[place] in compiled.steady}
    rest = set(places) - resident - unchanged
    return LoopEntry(node.path, *(tuple(sorted(each)) for each in (resident, unchanged, rest)))


def _constant_bytes(plan: Plan, pieces: Sequence[Unit | SubgraphStep]) -> dict[str, int]:
    """Of the constants that actors read, as opposed to those that they were folded from."""
    found: dict[int, tuple[str, int]] = {}
    for node in (node for piece in pieces for node in piece.nodes):
        for value in node.inputs:
            token = plan.statics.constants.get(value, value.known)
            if isinstance(token, np.ndarray) and token.size:
                found[id(token)] = _packed_type(node, value) or token.dtype.name, token.nbytes
    totals: Counter[str] = Counter()
    for name, count in found.values():
        totals[name] += count
    return dict(totals.most_common())


def _packed_type(node: Node, constant: Value) -> str | None:
    """If the node reads a constant's bytes as codes, or looks up rows of them for `unpack`."""
    if node.operator.name == "take" and constant is node.inputs[0] and constant.dtype == "uint8":
        readers = node.owner.readers(node.outputs[0])
        return next(filter(None, (_packed_type(each, node.outputs[0]) for each in readers)), None)
    data = {"unpack": 0, "matmul_blocks": 1}.get(node.operator.name)
    if data is not None and node.inputs[data] is constant:
        return f"{'' if node.attributes.get('signed') else 'u'}int{node.attributes['bits']}"
    return None


def _region_lines(region: RegionEntry) -> Iterator[str]:
    yield (
        f"{region.name}: {len(region.nodes)} node(s), {_size(region.stream_bytes)} for each "
        f"stream, {_size(region.arena_bytes)} of arena"
    )
    counts = ", ".join(f"{count} {name}" for name, count in region.operators.items())
    yield from _wrapped(counts, indent="  ")


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, _WIDTH - 2, initial_indent=indent, subsequent_indent="  ")


def _size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def table(heading: Sequence[str], rows: Iterable[Sequence[Any]]) -> list[str]:
    """Lines with aligned columns, or none if there are no rows."""
    cells = [list(map(printable, row)) for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells if cells[1:]]


def section(title: str, lines: Sequence[str]) -> str:
    return "\n  ".join([title, *map(printable, lines or ["none"])])
