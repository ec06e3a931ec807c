"""Seeds: the gradients with which a backward pass starts, one for each token of an output."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dataflow.autodiff.ends import Output
from dataflow.autodiff.records import Layout, Link
from dataflow.errors import InputError, choices
from dataflow.graph.conversion import converted
from dataflow.graph.types import Array, loose_array, type_of


def seeds_for(
    outputs: Mapping[str, Output], names: Sequence[str], seed: Any
) -> list[tuple[Link, Array]]:
    """Check a user's `of=` and `seed=`."""
    check_outputs(names, outputs)
    return [
        pair for name in names for pair in _seeds(name, outputs[name], _seed_of(name, names, seed))
    ]


def check_outputs(names: Sequence[str], outputs: Mapping[str, object]) -> None:
    for name in names:
        if name not in outputs:
            raise InputError(f"of= names {name!r}, which is no output; {choices(name, outputs)}")


def _seeds(name: str, output: Output, seed: Any) -> Iterator[tuple[Link, Array]]:
    maker = "" if output.value is None else f", from {output.value.node},"
    where = f"output {name!r}{maker}"
    if output.refused is not None:
        raise InputError(f"{where} gives {output.refused}; only floats have gradients")
    weights = _weights(where, seed, len(output.tokens))
    for number, ((link, layout), weight) in enumerate(zip(output.tokens, weights, strict=True)):
        filled = _filled(f"{where} at token {number}", weight, layout)
        if link is not None:
            yield link, filled


def _seed_of(name: str, names: Sequence[str], seed: Any) -> Any:
    if seed is None or (len(names) == 1 and not isinstance(seed, Mapping)):
        return seed
    if not isinstance(seed, Mapping) or not seed.keys() <= set(names):
        got = list(seed) if isinstance(seed, Mapping) else type(seed).__name__
        raise InputError(f"seed= must be a dict by the names in of=, {list(names)}, got {got}")
    return seed.get(name)


def _weights(where: str, seed: Any, count: int) -> Sequence[Any]:
    if not isinstance(seed, Iterable) or getattr(seed, "ndim", None) == 0:
        return [1 if seed is None else seed] * count
    if len(weights := list(seed)) != count:
        raise InputError(
            f"{where} has {count} token(s) on the tape, but seed= has {len(weights)}; give a list "
            "with a number or an array for each, such as [array] for one"
        )
    return weights


def _filled(where: str, weight: Any, layout: Layout) -> Array:
    array = loose_array(weight)
    if array.dtype.kind not in "biuf" or array.shape not in ((), layout[0]):
        got = type_of(array) if type_of(array).is_array else type(weight).__name__
        raise InputError(
            f"{where} takes as its seed a number or an array of shape {layout[0]}, got {got}"
        )
    try:
        return np.full(layout[0], converted(array, layout[1]))
    except ValueError as error:
        raise InputError(f"{where} cannot take its seed: {error}; scale it down") from None
