"""The balance equations, and the periodic schedule that follows from them.

If actor A gives p tokens per firing to a channel from which B takes c, the channel stays bounded
only when their repetitions r satisfy  r[A] * p == r[B] * c.

                 3     1         1     2
    input -> Pop ------> Negate ------> Stack         r = 2, 2, 6, 3

A port whose rate depends on the data has no equation with its own actor. It stands in the equations
as an actor of its own, so that its consumers must still agree with each other.

Balance is not enough for a cycle, which also needs enough initial tokens to get through one period.
That is found by running the period on token counts.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction

import attrs

from dataflow.actors.cycles import components
from dataflow.errors import GraphError


@attrs.frozen
class Edge:
    """A channel between two actors, given by number. A rate of None depends on the data."""

    source: int
    port: int
    target: int
    produce: int | Fraction | None
    consume: int | None
    initial: int = 0
    is_return: bool = False
    """It brings back one token for each that its target sent off, so no cycle starves by it."""


@attrs.frozen
class Schedule:
    order: tuple[int, ...]
    """Every actor once. A cycle's members are adjacent, in the order of their first firings."""
    repetitions: tuple[int, ...]
    """Firings per period, relative to the actors that fixed rates tie each one to."""
    bounds: tuple[int | None, ...]
    """The most tokens on each edge during a period, if its rates are fixed."""
    may_starve: frozenset[int]
    """The actors on cycles that could not be checked, as a rate there depends on the data."""


def solve(names: Sequence[str], edges: Sequence[Edge]) -> Schedule:
    repetitions = _balance(names, edges)
    leaving: list[list[int]] = [[] for _ in names]
    for number, edge in enumerate(edges):
        if not edge.is_return:
            leaving[edge.source].append(number)
    bounds = [_tokens_per_period(edge, repetitions) for edge in edges]
    order: list[int] = []
    may_starve: set[int] = set()
    for members in components([[edges[n].target for n in numbers] for numbers in leaving]):
        inside = set(members)
        cycle = {n: edges[n] for m in members for n in leaving[m] if edges[n].target in inside}
        if any(bounds[number] is None for number in cycle):
            may_starve |= inside
        elif cycle:
            members, peaks = _run_period(names, members, cycle, repetitions)
            for number, peak in peaks.items():
                bounds[number] = peak
        order += members
    return Schedule(tuple(order), tuple(repetitions), tuple(bounds), frozenset(may_starve))


@attrs.frozen
class _Tie:
    """One equation, seen from one side: `other` fires `ratio` times as often."""

    other: int
    ratio: Fraction | int
    edge: Edge


def _balance(names: Sequence[str], edges: Sequence[Edge]) -> list[int]:
    ties = _equations(len(names), edges)
    rates: dict[int, Fraction | int] = {}
    repetitions = [1] * len(ties)
    for root in range(len(ties)):
        if root in rates:
            continue
        rates[root] = 1
        tied = [root]
        routes: dict[int, tuple[int, Edge]] = {}
        for actor in tied:
            for tie in ties[actor]:
                rate = rates[actor] * tie.ratio
                if tie.other not in rates:
                    rates[tie.other], routes[tie.other] = rate, (actor, tie.edge)
                    tied.append(tie.other)
                elif rates[tie.other] != rate:
                    ring = _route(routes, actor) ^ _route(routes, tie.other) | {tie.edge}
                    raise _inconsistent(names, ring, Fraction(rate) / rates[tie.other])
        scale = math.lcm(*(rates[actor].denominator for actor in tied))
        for actor in tied:
            repetitions[actor] = int(rates[actor] * scale)
    return repetitions[: len(names)]


def _equations(actors: int, edges: Sequence[Edge]) -> list[list[_Tie]]:
    ties: list[list[_Tie]] = [[] for _ in range(actors)]
    free_ports: dict[tuple[int, int], int] = {}
    for edge in edges:
        if edge.consume is None:
            continue
        source = edge.source
        if not edge.produce:
            source = free_ports.setdefault((edge.source, edge.port), len(ties))
            if source == len(ties):
                ties.append([])
        produce = edge.produce or 1
        ratio = 1 if produce == edge.consume else Fraction(produce) / edge.consume
        ties[source].append(_Tie(edge.target, ratio, edge))
        ties[edge.target].append(_Tie(source, 1 if ratio == 1 else 1 / Fraction(ratio), edge))
    return ties


def _route(routes: dict[int, tuple[int, Edge]], actor: int) -> set[Edge]:
    edges = set()
    while actor in routes:
        actor, edge = routes[actor]
        edges.add(edge)
    return edges


def _tokens_per_period(edge: Edge, repetitions: Sequence[int]) -> int | None:
    if not edge.produce or edge.consume is None:
        return None
    return repetitions[edge.target] * edge.consume + edge.initial


def _run_period(
    names: Sequence[str], members: list[int], cycle: dict[int, Edge], repetitions: Sequence[int]
) -> tuple[list[int], dict[int, int]]:
    """The order of first firings in a cycle's own shortest period, and each edge's peak."""
    common = math.gcd(*(repetitions[member] for member in members))
    due = {member: repetitions[member] // common for member in members}
    tokens: dict[int, Fraction | int] = {number: edge.initial for number, edge in cycle.items()}
    peaks = {number: edge.initial for number, edge in cycle.items()}
    entering: dict[int, list[int]] = {member: [] for member in members}
    leaving: dict[int, list[int]] = {member: [] for member in members}
    for number, edge in cycle.items():
        entering[edge.target].append(number)
        leaving[edge.source].append(number)
    order: dict[int, None] = {}
    turns = list(members)
    for actor in turns:
        count = min(due[actor], *(tokens[n] // (cycle[n].consume or 1) for n in entering[actor]))
        if count:
            due[actor] -= count
            order[actor] = None
            for number in entering[actor]:
                tokens[number] -= count * (cycle[number].consume or 1)
            for number in leaving[actor]:
                tokens[number] += count * (cycle[number].produce or 1)
                peaks[number] = max(peaks[number], math.ceil(tokens[number]))
                turns.append(cycle[number].target)
    if any(due.values()):
        raise _starved(names, cycle, tokens)
    return list(order), peaks


def _inconsistent(names: Sequence[str], ring: set[Edge], factor: Fraction) -> GraphError:
    lines = _describe(names, sorted(ring, key=lambda edge: (edge.source, edge.target)))
    return GraphError(
        "\n  ".join(["inconsistent rates: these channels cannot all stay bounded.", *lines])
        + f"\nOne path carries {max(factor, 1 / factor)} times the tokens of the path that it is "
        "joined with. Even them out with flow.stack or flow.pop."
    )


def _starved(
    names: Sequence[str], cycle: dict[int, Edge], tokens: dict[int, Fraction | int]
) -> GraphError:
    lines = [
        f"{line}; it starts with {edge.initial} and stops with {math.floor(tokens[number])}"
        for line, (number, edge) in zip(
            _describe(names, cycle.values()), cycle.items(), strict=True
        )
    ]
    return GraphError(
        "\n  ".join(["a cycle has too few initial tokens to get round once.", *lines])
        + "\nRaise delay= on its Memorize to cover what one round takes."
    )


def _describe(names: Sequence[str], edges: Iterable[Edge]) -> Iterator[str]:
    for edge in edges:
        given = edge.produce or "a varying number"
        yield (
            f"{names[edge.source]!r} gives {given} per firing to "
            f"{names[edge.target]!r}, which takes {edge.consume}"
        )
