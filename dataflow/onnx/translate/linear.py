"""Matrix products and determinants."""

from __future__ import annotations

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.node import Value
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.registry import translates, unsupported
from dataflow.onnx.translate.stored import product, unwidened
from dataflow.ops.linalg import DET


@translates("MatMul")
def _matmul(node: OnnxNode, a: Value, b: Value) -> Value:
    return product(node, a, b)


@translates("Gemm")
def _gemm(
    node: OnnxNode,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Value:
    if (a.ndim != 2 and node.schema.since_version < 29) or b.ndim != 2:
        raise GraphError(f"expected matrices, got {a.type} and {b.type}; check the input's shape")
    if a.dtype.kind != "f" and (alpha, beta) != (1, 1):
        raise unsupported("alpha or beta on integers")
    left = ops.swapaxes(a, -1, -2) if transA and a.ndim > 1 else a
    plain = product(node, left, ops.transpose(b) if transB else b)
    scaled = plain if alpha == 1 else plain * alpha
    if c is None or beta == 0:
        return scaled
    return scaled + (c if beta == 1 else c * beta)


@translates("Det")
def _determinant(node: OnnxNode, x: Value) -> Value:
    return DET(x)


@translates("Einsum")
def _einsum(node: OnnxNode, *operands: Value, equation: str) -> Value:
    given = operands if all(x.node.is_static for x in operands) else map(unwidened, operands)
    return ops.einsum(equation, *given)
