"""Made-up tokens for a model's inputs, to time it with."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

import dataflow as df
from dataflow.cli.models import Model
from dataflow.errors import InputError
from dataflow.graph.types import TokenType
from dataflow.signal.fitting import Sizes, fit_frame, least_shape

Steps: TypeAlias = Sequence[Mapping[str, Any]]
"""Each input's token in some steps, which are sent round and round."""

_DISTINCT_STEPS = 16
_CHUNK = 512


def noise_for(
    model: Model, graph: df.Graph, frame: int | None, growing: Collection[str] = ()
) -> Steps:
    """An input that is `growing` has the length of all of the first input's tokens so far."""
    if not graph.inputs:
        raise InputError("the graph has no input, so it has no step to time; add graph.input(...)")
    declared = model.inputs if model.takes_chunks else {n: v.type for n, v in graph.inputs.items()}
    random = np.random.default_rng(0)
    steps = [
        {name: _token(name, type_, frame, random) for name, type_ in declared.items()}
        for _ in range(_DISTINCT_STEPS)
    ]
    for number, step in enumerate(steps, start=1) if growing else ():
        length = number * next(iter(step.values())).size
        for name in growing:
            shape = [length if size is None else size for size in declared[name].dims]
            step[name] = np.ones(shape, declared[name].dtype)
    if frame and not any(frame in (samples_in(each), np.size(each)) for each in steps[0].values()):
        takes = ", ".join(f"{name!r} takes {type_}" for name, type_ in model.inputs.items())
        raise InputError(f"--frame {frame} fits no input: {takes}; correct it, or leave it out")
    return steps


def samples_in(token: Any) -> int:
    return len(token) if isinstance(token, bytes) or token.ndim else 1


def _token(name: str, type_: TokenType, frame: int | None, random: np.random.Generator) -> Any:
    if type_.dtype is bytes:
        return random.bytes(frame or _CHUNK)
    if not type_.is_array:
        raise InputError(
            f"input {name!r} takes any object, so none can be made up; "
            "declare its shape and dtype in graph.input"
        )
    shape = fit_frame(frame, type_) or _chunk_shape(type_, frame or _CHUNK)
    if type_.dtype.kind != "f":
        return np.zeros(shape, type_.dtype)  # the only value that is likely to be a valid index
    return np.asarray(random.uniform(0, 0.2, shape), type_.dtype)


def _chunk_shape(type_: TokenType, rows: int) -> Sizes:
    least = least_shape(type_)
    return (rows, *least[1:]) if type_.shape is None or type_.shape[:1] == (None,) else least
