"""What an operator's `gradient` may be. With none, a gradient that reaches its node is an error.

An array operator gives a function, `rule(g, y, *inputs, **attributes)`. From the gradient `g` of
the output `y` it builds, with `ops`, a gradient for each input, or None where that is zero. It is
traced on the types of actual tokens, so every shape is fixed. The tracer drops the work for inputs
that nobody asked about, sums over the axes along which an input was broadcast, and casts.

An operator with a behavior gives a `Movement`, and a user's own operator a `Declared`.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from dataflow.errors import GraphError, choices
from dataflow.graph.signatures import signature_of


class Movement(enum.Enum):
    """The gradient of a node that does no arithmetic retraces what its behavior did."""

    PASSES = enum.auto()
    """It gives the very tokens that it got."""
    CONFORMS = enum.auto()
    """Each output gives the tokens of one input, or copies of them in another precision."""
    COPIES = enum.auto()
    """It moves elements, by indexing, `copy`, `astype` and NumPy's concatenate, stack and pad."""


@attrs.frozen
class Expansion:
    """The node stands for others, which depend on its tokens; the gradient is theirs.

    `build(*inputs, **attributes)` adds them, and returns the value that equals the node's output.
    Each input that needs no gradient is a constant there.
    """

    build: Callable[..., Any]


def flat(g: Any, y: Any, *inputs: Any, **attributes: Any) -> tuple[None, ...]:
    """The rule of an operator that is constant wherever it is smooth."""
    return (None,) * len(inputs)


def unchanged(g: Any, y: Any, *inputs: Any, **attributes: Any) -> tuple[Any, ...]:
    """The rule of an operator that gives its first input, perhaps broadcast or cast."""
    return (g, *[None] * (len(inputs) - 1))


@attrs.frozen
class DeclaredEntry:
    """A user's function, from a gradient for each output to one for each of some input ports."""

    ports: tuple[str, ...]
    function: Callable[..., Any]
    reads: tuple[str, ...]
    """The ports and attributes that it names after the gradients."""


@attrs.frozen
class Declared:
    entries: tuple[DeclaredEntry, ...]


def declare_gradient(
    where: str,
    gradient: Any,
    inputs: Sequence[str],
    outputs: Sequence[str],
    attributes: Sequence[str] = (),
) -> Declared | None:
    """Check a user's `gradient=`: a function, or functions by a port or a tuple of ports."""
    if gradient is None:
        return None
    functions = gradient if isinstance(gradient, Mapping) else {tuple(inputs): gradient}
    entries, covered = [], []
    for key, function in functions.items():
        ports = key if isinstance(key, tuple) else (key,)
        for port in ports:
            if port not in inputs:
                raise GraphError(
                    f"{where}: gradient= names {port!r}, which is no input; {choices(port, inputs)}"
                )
            if port in covered:
                raise GraphError(f"{where}: gradient= has two rules for {port!r}; keep one")
            covered.append(port)
        reads = _reads(where, function, outputs, [*inputs, *outputs, *attributes])
        entries.append(DeclaredEntry(ports, function, reads))
    return Declared(tuple(entries))


def _reads(
    where: str, function: Any, outputs: Sequence[str], known: Sequence[str]
) -> tuple[str, ...]:
    try:
        parameters = list(signature_of(function).parameters.values())
    except (TypeError, ValueError):
        raise GraphError(
            f"{where}: gradient= takes a function, or a dict of them by input, got {function!r}"
        ) from None
    if not outputs or len(parameters) < len(outputs):
        raise GraphError(
            f"{where}: a gradient rule first takes a gradient for each of the outputs "
            f"{list(outputs)}, and this one has {len(parameters)} parameter(s)"
        )
    rest = parameters[len(outputs) :]
    for each in rest:
        if each.name not in known and each.default is each.empty:
            raise GraphError(
                f"{where}: its gradient rule asks for {each.name!r}, which the node does not "
                f"have; {choices(each.name, known)}"
            )
    return tuple(each.name for each in rest if each.name in known)
