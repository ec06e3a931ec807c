"""The limit on one array whose size a file, a client or the data chose, for NumPy's kernels."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.node import Node, Value
from dataflow.graph.symbols import dims_of
from dataflow.graph.types import Array, TokenType, type_of
from dataflow.kernels.ir.sizes import typical

TENSOR_BYTES = 2**31
_MOST_UNCHECKED_GROWTH = 4
"""A result of no more than this many times its input's elements is as affordable as that was."""


def check_bytes(result: TokenType) -> None:
    if (needed := math.prod(result.sizes) * result.dtype.itemsize) > TENSOR_BYTES:
        raise MemoryError(
            f"its result of shape {result.shape} would take {needed:,} bytes, past the limit of "
            f"{TENSOR_BYTES:,} for one array; give shorter inputs"
        )


def limited(node: Node) -> Callable[[Sequence[Any], Mapping[str, Any]], tuple[Array, ...]]:
    """Its operator's `evaluate`. If it makes much of little, its type rule is asked first."""
    operator = node.operator
    if not (operator.has_plain_rule and _may_outgrow(node)):
        return operator.evaluate

    def evaluate(tokens: Sequence[Any], attributes: Mapping[str, Any]) -> tuple[Array, ...]:
        with contextlib.suppress(GraphError):  # the kernel says what does not fit
            made = operator.infer(*(type_of(np.asarray(each)) for each in tokens), **attributes)
            for result in made if isinstance(made, tuple) else (made,):
                check_bytes(result)
        return operator.evaluate(tokens, attributes)

    return evaluate


def _may_outgrow(node: Node) -> bool:
    values = (*node.inputs, *node.outputs)
    if all(v.type.is_fixed for v in node.outputs) or any(v.type.shape is None for v in values):
        return False

    def elements(value: Value) -> int:
        return math.prod(map(typical, dims_of(value)))

    given = max((elements(value) for value in node.inputs if not value.type.is_fixed), default=0)
    return max(map(elements, node.outputs)) > _MOST_UNCHECKED_GROWTH * given
