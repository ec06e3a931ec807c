"""Random operators. The stream's seed and the node's path key them, so `seed` has no effect."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow import flow
from dataflow.graph.node import Value
from dataflow.onnx import limits
from dataflow.onnx.model import OnnxNode, numpy_dtype
from dataflow.onnx.translate.registry import cast, translates

RANDOM_OPERATORS = frozenset(
    f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")
) | {"Bernoulli", "Multinomial"}
"""They keep a count, so they cannot be translated as they fire."""


def _like(x: Value | None, shape: Sequence[int], dtype: int | None) -> dict[str, Any]:
    if x is None:
        limits.check_tensor("its output", tuple(shape), 8)
    chosen = x.dtype if x is not None and dtype is None else numpy_dtype(dtype or 1)
    return {"like": tuple(shape) if x is None else x, "dtype": chosen}


@translates("RandomNormal", "RandomNormalLike")
def _normal(
    node: OnnxNode,
    x: Value | None = None,
    *,
    mean: float,
    scale: float,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    seed: float | None = None,
) -> Value:
    return flow.random_normal(mean=mean, scale=scale, **_like(x, shape, dtype))


@translates("RandomUniform", "RandomUniformLike")
def _uniform(
    node: OnnxNode,
    x: Value | None = None,
    *,
    low: float,
    high: float,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    seed: float | None = None,
) -> Value:
    return flow.random_uniform(low=low, high=high, **_like(x, shape, dtype))


@translates("Bernoulli")
def _bernoulli(
    node: OnnxNode, p: Value, *, dtype: int | None = None, seed: float | None = None
) -> Value:
    return cast(flow.random_bernoulli(p), p.dtype if dtype is None else numpy_dtype(dtype))


@translates("Multinomial")
def _multinomial(
    node: OnnxNode, logits: Value, *, dtype: int, sample_size: int, seed: float | None = None
) -> Value:
    limits.check_tensor("its comparisons", (sample_size, *logits.shape), np.dtype(bool).itemsize)
    return cast(flow.random_categorical(logits, sample_size), numpy_dtype(dtype))
