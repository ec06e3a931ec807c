"""Matrix products and convolution."""

from __future__ import annotations

from collections.abc import Sequence

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.value import Value
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.registry import cast, size_of, translates, unsupported


@translates("MatMul")
def _matmul(node: OnnxNode, a: Value, b: Value) -> Value:
    return a @ b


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
    product = (ops.swapaxes(a, -1, -2) if transA and a.ndim > 1 else a) @ (
        ops.transpose(b) if transB else b
    )
    scaled = product if alpha == 1 else product * alpha
    if c is None or beta == 0:
        return scaled
    return scaled + (c if beta == 1 else c * beta)


@translates("Conv")
def _conv(
    node: OnnxNode,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Sequence[int] = (),
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    rank = weight.ndim - 2
    kernel = [size_of(weight, axis + 2) for axis in range(rank)]
    if kernel_shape and list(kernel_shape) != kernel:
        raise GraphError(
            f"kernel_shape is {kernel_shape}, but the weight is {weight.type}; export it again"
        )
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]
        edges = _same_pads(x, spans, strides, extra_after=auto_pad == "SAME_UPPER")
    elif auto_pad == "NOTSET" and pads:
        edges = tuple(zip(pads[:rank], pads[rank:], strict=True))
    elif auto_pad in ("NOTSET", "VALID"):
        edges = ((0, 0),) * rank
    else:
        raise unsupported(f"auto_pad={auto_pad!r}")
    return ops.conv(x, weight, bias, strides=strides, pads=edges, dilations=dilations, groups=group)


def _same_pads(
    x: Value, spans: Sequence[int], strides: Sequence[int], *, extra_after: bool
) -> tuple[tuple[int, int], ...]:
    """Pads that give ceil(size / stride) outputs along each axis."""
    edges = []
    for axis, (span, stride) in enumerate(zip(spans, strides, strict=True), start=2):
        last_step = 1 if stride == 1 else (size_of(x, axis) - 1) % stride + 1
        total = max(span - last_step, 0)
        less, more = total // 2, total - total // 2
        edges.append((less, more) if extra_after else (more, less))
    return tuple(edges)


@translates("BatchNormalization")
def _batch_normalization(
    node: OnnxNode,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    momentum: float,  # it only matters in training, which is refused
) -> Value:
    def by_channel(vector: Value) -> Value:
        return ops.reshape(cast(vector, x.dtype), (-1, *[1] * (x.ndim - 2)))

    if any(node.outputs[1:]):
        raise unsupported("training mode")
    gain = by_channel(scale / ops.sqrt(variance + epsilon))
    return (x - by_channel(mean)) * gain + by_channel(bias)
