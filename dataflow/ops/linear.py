"""The matrix product."""

from __future__ import annotations

import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.types import TokenType
from dataflow.graph.value import Value
from dataflow.ops.rules import (
    Operand,
    broadcast,
    computes_with,
    promoted,
    result_dtype,
    sizes_agree,
)


def _infer(x1: TokenType, x2: TokenType) -> TokenType:
    left, right = x1.dims, x2.dims
    if not left or not right:
        raise GraphError(f"expected vectors or matrices, got {x1} and {x2}; scale with * instead")
    depth, columns = (right[0], ()) if len(right) == 1 else (right[-2], right[-1:])
    if not sizes_agree(left[-1], depth):
        raise GraphError(
            f"expected {left[-1]} rows on the right of shape {left}, got {depth} in shape {right}; "
            "transpose or reshape one of them"
        )
    shape = broadcast(left[:-2], right[:-2]) + left[-2:-1] + columns
    return TokenType(shape, result_dtype(np.matmul, x1.dtype, x2.dtype))


MATMUL = register(
    Operator(
        "matmul",
        ("x1", "x2"),
        _infer,
        kernel=np.matmul,
        lower=lambda builder, x1, x2: builder.matmul(*promoted(builder, x1, x2)),
        lowerable=computes_with("matmul"),
    )
)


def matmul(x1: Operand, x2: Operand, *, name: str | None = None) -> Value:
    """`x1 @ x2`: a product over the last two axes, with the others broadcast."""
    return MATMUL(x1, x2, name=name)
