"""Random numbers, made of ordinary parts.

A node's numbers are a pure function (`ops/philox.py`) of the stream's seed, the node's path and its
count of draws. The count is a Memorize, and `compile` makes the seed a parameter. So regions, keys,
snapshots, recordings and the cluster carry them with no mechanism of their own.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.flow.memory import memorize
from dataflow.graph.graph import Graph
from dataflow.graph.meta import open_scope
from dataflow.graph.names import user_line
from dataflow.graph.node import Node, Value, nested_nodes
from dataflow.graph.operator import Operator, as_value
from dataflow.graph.ports import SEED_PARAMETER
from dataflow.graph.registry import register
from dataflow.graph.tracing import traced_by
from dataflow.graph.types import declare_count, declare_type
from dataflow.ops.checks import REQUIRE
from dataflow.ops.elementwise import IDENTITY
from dataflow.ops.philox import UNIFORM, WORD
from dataflow.ops.shape import along

Like = Value | Sequence[int] | int
"""A value, for one draw in the shape of each of its tokens, or a shape."""

SEED = register(Operator("seed", (), lambda: WORD, kernel=lambda: None, binds_late=True))
"""The stream's seed, until `bind_seed` puts a parameter behind it."""


def bind_seed(graph: Graph, nodes: Sequence[Node]) -> list[Node]:
    """Key the random nodes among the live `nodes` of a private graph, and return those added."""
    seeds = [node for node in nodes if node.operator is SEED]
    if not seeds:
        return []
    parameter = graph.parameter(SEED_PARAMETER, 0, WORD.dtype)
    for node in seeds:
        node.operator = IDENTITY
        node.rewire([parameter])
    for node in nested_nodes(nodes):
        if node.operator is UNIFORM:
            node.attributes = MappingProxyType({**node.attributes, "path": node.path})
    return [parameter.node]


@contextlib.contextmanager
def _drawing(
    title: str, name: str | None, like: Like, *operands: Any
) -> Iterator[Callable[[Value, DTypeLike], Value]]:
    """A random node's scope, and a function that gives uniform numbers in the shape of a value."""
    with open_scope(title, name, [like, *operands]):
        count = memorize(np.int64(0), name="count")
        paces = [each for each in (like, *operands) if isinstance(each, Value)]
        count.feed(along(count.previous + 1, *paces))
        with traced_by(None):  # a body captures it
            seed = SEED()
        yield lambda x, dtype: UNIFORM(seed, count.previous, x, dtype=np.dtype(dtype), path="")


def numbered_uniform(number: Value) -> Value:
    """A float64 from 0 up to 1 for each token, for a caller that counts its own draws."""
    with traced_by(None):
        seed = SEED()
    return UNIFORM(seed, number, number, dtype=np.dtype(np.float64), path="", name="draw")


def _template(title: str, like: Like, dtype: Any) -> tuple[Value, np.dtype[Any]]:
    where = f"{title} ({user_line()})"
    if isinstance(like, Value):
        if like.type.shape is None:
            raise GraphError(
                f"{where}: expected an array of known rank, got {like.type}; declare its shape"
            )
        if dtype is None and like.dtype.kind == "f":
            dtype = like.dtype
    elif not isinstance(like, int | tuple | list):
        raise GraphError(f"{where}: expected a value or a shape, got {like!r:.60}")
    else:
        shape = declare_type(where, like, bool)
        if not shape.is_fixed:
            raise GraphError(f"{where}: for sizes that vary, give a value that has them")
        like = ops.broadcast_to(False, shape.sizes)
    chosen = declare_type(where, None, np.float32 if dtype is None else dtype).dtype
    if chosen not in (np.float16, np.float32, np.float64):
        raise GraphError(f"{where}: expected a float dtype, got {dtype!r}; convert the result")
    return like, chosen


def _working(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.promote_types(dtype, np.float32)


def _scaled(x: Value, scale: Any, offset: Any, dtype: np.dtype[Any]) -> Value:
    if not isinstance(scale, int | float) or scale != 1:
        x = x * scale
    if not isinstance(offset, int | float) or offset != 0:
        x = x + offset
    return x if x.dtype == dtype else x.astype(dtype)


def random_uniform(
    like: Like,
    low: Any = 0.0,
    high: Any = 1.0,
    *,
    dtype: DTypeLike | None = None,
    name: str | None = None,
) -> Value:
    """Numbers from `low` up to `high`, for each token of `like` and in its shape, or in a shape.

    They have the dtype of `like` if that is a float, and are float32 otherwise.
    """
    template, chosen = _template("random_uniform", like, dtype)
    with _drawing("random_uniform", name, like, low, high) as uniform:
        unit = uniform(template, _working(chosen))
        if chosen == np.float16:  # cut to its 11 digits, since rounding could give 1
            unit = ops.floor(unit * 2**11) / 2**11
        low, high = (as_value(x) if isinstance(x, list | tuple) else x for x in (low, high))
        return _scaled(unit, high - low, low, chosen)


def random_normal(
    like: Like,
    mean: Any = 0.0,
    scale: Any = 1.0,
    *,
    dtype: DTypeLike | None = None,
    name: str | None = None,
) -> Value:
    """As `random_uniform`, from the normal distribution whose standard deviation is `scale`."""
    template, chosen = _template("random_normal", like, dtype)
    with _drawing("random_normal", name, like, mean, scale) as uniform:
        size, turn = (uniform(template, _working(chosen)) for _ in range(2))
        standard = ops.sqrt(-2 * ops.log(1 - size)) * ops.cos(math.tau * turn)  # Box and Muller
        return _scaled(standard, scale, mean, chosen)


def random_bernoulli(p: Any, *, name: str | None = None) -> Value:
    """A bool for each element of `p`, which is true with that probability."""
    chances, dtype = _template("random_bernoulli", as_value(p), None)
    with _drawing("random_bernoulli", name, chances) as uniform:
        problem = "expected probabilities from 0 to 1; clip them, or pass logits through sigmoid"
        checked = REQUIRE(chances, (chances >= 0) & (chances <= 1), message=problem)
        return uniform(chances, _working(dtype)) < checked


def random_categorical(
    logits: Any, samples: int | None = None, *, name: str | None = None
) -> Value:
    """An int64 index along the last axis of `logits`, drawn with the chances of their softmax.

    With `samples`, there are so many independent ones, along a last axis.
    """
    scores, dtype = _template("random_categorical", as_value(logits), None)
    count = 1 if samples is None else declare_count("random_categorical: samples=", samples)
    with _drawing("random_categorical", name, scores) as uniform:
        wide = scores if scores.dtype == _working(dtype) else scores.astype(_working(dtype))
        weights = ops.exp(wide - wide.max(-1, keepdims=True))
        # In float32, the running sum would lose the small weights of a large vocabulary.
        bounds = ops.cumsum(weights.astype(np.float64), -1)
        problem = "expected a finite logit, and none that is NaN or +inf; check what makes them"
        total = REQUIRE(bounds[..., -1:], bounds[..., -1:] > 0, message=problem)
        points = uniform(total + np.zeros(count), np.float64) * total
        chosen = (bounds[..., None, :] <= points[..., None]).sum(-1)
        return chosen[..., 0] if samples is None else chosen
