"""The matrix product."""

from __future__ import annotations

import math

import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.node import Value
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.types import TokenType
from dataflow.ops.rules import (
    Operand,
    broadcast,
    computes_with,
    promoted,
    result_dtype,
    sizes_agree,
)
from dataflow.ops.shape import swapaxes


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


def _gradient(g: Value, y: Value, x1: Value, x2: Value) -> tuple[Value, Value]:
    if x2.ndim == 2:  # any batch axes are just more rows
        rows = math.prod(x1.type.sizes[:-1])
        left, flat = (x if x.ndim == 2 else x.reshape(rows, x.shape[-1]) for x in (x1, g))
        return x2 @ g if x1.ndim == 1 else g @ x2.T, left.T @ flat
    if (x1.ndim, x2.ndim) == (2, 1):
        return g[:, None] @ x2[None], g @ x1
    if x2.ndim == 1:
        return g[..., None] * x2, g[..., None] * x1
    if x1.ndim == 1:
        return (x2 @ g[..., None])[..., 0], x1[:, None] * g[..., None, :]
    return g @ swapaxes(x2, -1, -2), swapaxes(x1, -1, -2) @ g


MATMUL = register(
    Operator(
        "matmul",
        ("x1", "x2"),
        _infer,
        kernel=np.matmul,
        lower=lambda builder, x1, x2: builder.matmul(*promoted(builder, x1, x2)),
        lowerable=computes_with("matmul"),
        gradient=_gradient,
    )
)


def matmul(x1: Operand, x2: Operand, *, name: str | None = None) -> Value:
    """`x1 @ x2`: a product over the last two axes, with the others broadcast."""
    return MATMUL(x1, x2, name=name)
