"""The size that a state starts with, along each axis that the file and `load_onnx` leave open.

It is never guessed. An axis that shares its symbolic name with one of known size has that size.
A cache starts empty if the expression that it is fed shows that it only ever grows, or that a
branch fills it without reading it. For any other axis the model itself is asked, by translating it
for a few sizes and throwing that away:

- If it fits just one size, which an input has too, that is the size. So it is with a batch.
- If each step gives back more than it took, without end, it is a cache that starts empty.

What is left is refused. A cache that keeps the length that it is given, or that is cut to its last
rows, runs with any start, and only its maker knows the right one.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import TypeAlias

import attrs

from dataflow.errors import GraphError
from dataflow.graph.bodies import live_nodes
from dataflow.graph.graph import Graph
from dataflow.graph.node import Value
from dataflow.graph.symbols import dims_of
from dataflow.graph.types import TokenType
from dataflow.kernels.ir.sizes import Dim, at_most, substitute, symbols_in
from dataflow.onnx.limits import Unsupported
from dataflow.onnx.ports import ModelPort

Axis: TypeAlias = tuple[str, int]
"""An input's name, and the number of one of its axes."""
Types: TypeAlias = Mapping[str, TokenType]
Sizes: TypeAlias = Mapping[Axis, int]
Step: TypeAlias = Callable[[Types], Types]
"""From the types of the inputs to those that the states are fed. It raises if they do not fit."""

_FAR = 1024
"""A cache that is this long and still grows is taken to have no bound."""


def open_axes(types: Types) -> list[Axis]:
    return [
        (name, a) for name, type_ in types.items() for a, n in enumerate(type_.dims) if n is None
    ]


def sized(types: Types, sizes: Sizes) -> dict[str, TokenType]:
    return {
        name: TokenType(tuple(sizes.get((name, a), n) for a, n in enumerate(t.dims)), t.dtype)
        for name, t in types.items()
    }


def by_symbol(
    ports: Mapping[str, ModelPort], types: Types, axes: Collection[Axis]
) -> dict[Axis, int]:
    """The sizes of those axes whose symbolic names have a size among `types`."""
    known = {
        symbol: size
        for name, type_ in types.items()
        for axis, symbol in ports[name].symbols.items()
        if (size := type_.dims[axis]) is not None
    }
    symbols = {(name, axis): ports[name].symbols.get(axis) for name, axis in axes}
    return {axis: known[symbol] for axis, symbol in symbols.items() if symbol in known}


def look_like_caches(
    axes: Collection[Axis], inputs: Mapping[str, ModelPort], fed: Mapping[str, ModelPort]
) -> bool:
    """Whether it is worth a translation to find out: all have names, and some come back renamed."""
    names = [(inputs[name].symbols.get(a), fed[name].symbols.get(a)) for name, a in axes]
    return all(before for before, _ in names) and any(before != after for before, after in names)


def grows(held: Dim, fed: Dim) -> bool:
    """Whether each step adds something that does not depend on what there is."""
    added = fed - held
    return added != 0 and at_most(0, added) and symbols_in([added]).isdisjoint(symbols_in([held]))


def _branches(fed: Value) -> list[tuple[Graph, Value]]:
    """Each body with its result, if a branch makes this value."""
    while fed.node.operator.name == "along":
        fed = fed.node.inputs[0]
    bodies = fed.node.bodies if fed.node.operator.name == "cond" else ()
    results = [(body, list(body.outputs.values())[fed.index]) for body in bodies]
    return results if all(each.type.shape is not None for _, each in results) else []


def fed_sizes(fed: Value, axis: int) -> list[Dim]:
    """The size that a state is fed, in each branch if there are some."""
    return [dims_of(each)[axis] for each in [result for _, result in _branches(fed)] or [fed]]


def may_start_empty(held: Dim, fed: Value, axis: int, same: Mapping[str, Dim]) -> bool:
    """It grows; or in each branch it grows, is left as it is, or is made anew and not read.

    `same` has the symbols that are supposed to equal others.
    """

    def is_read(body: Graph) -> bool:
        values = (v for node in live_nodes(body) for v in node.outputs if v.type.shape is not None)
        return any(substitute(size, same) == held for value in values for size in dims_of(value))

    sizes = [substitute(size, same) for size in fed_sizes(fed, axis)]
    if not (branches := _branches(fed)):
        return grows(held, *sizes)
    return any(size != held for size in sizes) and all(
        size == held or grows(held, size) or not is_read(body)
        for size, (body, _) in zip(sizes, branches, strict=True)
    )


def by_trial(
    ports: Mapping[str, ModelPort], given: Types, states: Types, step: Step
) -> dict[Axis, int]:
    """The size of each open axis of the states, or an error that names one which has none."""
    trial, axes = _SizeTrial(ports, given, states, step), open_axes(states)
    found: dict[Axis, int] | None = None
    for size in sorted({1, *(n for type_ in given.values() for n in type_.dims if n)}):
        if (settled := trial.settled_at(size)) is not None:
            found = found or settled
            if len(settled) == len(axes):
                return settled
    name, axis = next(each for each in axes if each not in (found or {}))
    shape = ", ".join(
        "SIZE" if n is None else str(n) for n in sized(states, found or {})[name].dims
    )
    remedy = (
        f"give the shape that it starts with, as in shapes={{{name!r}: ({shape})}} or "
        f"--shape {name}={shape.replace(' ', '')}, with 0 for a cache that starts empty"
    )
    if found is None and isinstance(trial.misfits[0], Unsupported):
        raise trial.misfits[0]
    if found is None:
        raise GraphError(f"{trial.misfits[0]}. If state {name!r} is the cause, {remedy}")
    raise GraphError(
        f"state {name!r} is {states[name]}, and the inputs do not settle the size of its axis "
        f"{axis}; {remedy}"
    )


@attrs.frozen
class _SizeTrial:
    ports: Mapping[str, ModelPort]
    given: Types
    states: Types
    step: Step
    misfits: list[GraphError] = attrs.Factory(list)

    def settled_at(self, size: int) -> dict[Axis, int] | None:
        """What follows if the model fits with this size on every open axis. None if it does not."""
        start = dict.fromkeys(open_axes(self.states), size)
        if (fed := self._fed(start)) is None:
            return None
        growing = self._growing(start, fed)
        kept = [axis for axis in start if axis not in growing and fed[axis] in (size, None)]
        pinned = self._pinned(start, kept)
        if size == 1 and (loose := [axis for axis in kept if axis not in pinned]):
            # An input of size 1 broadcasts against any state. One of size 2 shows what follows it.
            twos = {
                (name, axis): 2
                for name, type_ in self.given.items()
                for axis, stated in enumerate(
                    self.ports[name].type.shape or [None] * len(type_.dims)
                )
                if stated is None and type_.dims[axis] == 1
            }
            doubled = attrs.evolve(self, given=sized(self.given, twos))
            if twos and doubled._fed(pairs := dict.fromkeys(start, 2)) is not None:
                pinned += doubled._pinned(pairs, loose)
        return dict.fromkeys(growing, 0) | dict.fromkeys(pinned, size)

    def _pinned(self, start: Sizes, axes: Collection[Axis]) -> list[Axis]:
        """Those that cannot be twice as long. Axes of one symbolic name go together."""
        groups: dict[object, list[Axis]] = {}
        for name, axis in axes:
            groups.setdefault(self.ports[name].symbols.get(axis, (name, axis)), []).append(
                (name, axis)
            )
        return [
            axis
            for group in groups.values()
            if self._fed({**start, **{axis: 2 * start[axis] for axis in group}}) is None
            for axis in group
        ]

    def _growing(self, start: Sizes, fed: Mapping[Axis, int | None]) -> list[Axis]:
        if varying := open_axes(self.given):  # only fixed inputs show how much a step adds
            fixed = attrs.evolve(self, given=sized(self.given, dict.fromkeys(varying, 1)))
            return fixed._growing(start, fixed._fed(start) or start)
        longer = {axis: n for axis, n in fed.items() if n is not None and n > start[axis]}
        # The model may hold no more than a table of positions has, so a near length will do too.
        for lengths in (dict.fromkeys(longer, _FAR), longer) if longer else ():
            if (after := self._fed({**start, **lengths})) is not None:
                return [axis for axis, length in lengths.items() if (after[axis] or 0) > length]
        return []

    def _fed(self, sizes: Sizes) -> dict[Axis, int | None] | None:
        """The sizes that a step gives back for these. None if they do not fit."""
        try:
            fed = self.step({**self.given, **sized(self.states, sizes)})
        except GraphError as misfit:
            self.misfits.append(misfit)
            return None
        return {(name, a): dict(enumerate(fed[name].shape or ())).get(a) for name, a in sizes}
