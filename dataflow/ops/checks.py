"""A check of the data, which fails only the stream whose token it refuses."""

from __future__ import annotations

from typing import Any

import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.gradient import unchanged
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.types import Array, TokenType
from dataflow.kernels.ir.builder import Builder, Tensor
from dataflow.ops.rules import broadcast


def requiring(name: str, error: type[Exception]) -> Operator:
    """An operator that gives `x`, or raises `error` with its `message` unless all `passed`."""

    def infer(x: TokenType, passed: TokenType, *, message: Any) -> TokenType:
        if passed.dtype != bool or not isinstance(message, str):
            raise GraphError(f"expected bools and a message, got {passed} and {message!r}")
        broadcast(x.dims, passed.dims)
        return x

    def require(x: Array, passed: Array, *, message: str) -> Array:
        if not np.all(passed):
            raise error(message)
        return x

    def lower(builder: Builder, x: Tensor, passed: Tensor, *, message: str) -> Tensor:
        builder.require(passed, message, builder.constant(0, np.int64), error=error)
        return builder.map("select", passed, x, 0)  # so that no state is also reported to hold NaN

    ports = "x", "passed"
    return register(Operator(name, ports, infer, kernel=require, lower=lower, gradient=unchanged))


REQUIRE = requiring("require", ValueError)
