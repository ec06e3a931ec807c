"""The quantised operators as standard ONNX nodes, with weights as narrow as they are held."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx

from dataflow.errors import GraphError
from dataflow.graph.folding import fold
from dataflow.graph.node import Node
from dataflow.graph.types import Array
from dataflow.kernels.numpy.quantized import pack, unpack
from dataflow.onnx.export.builder import GraphBuilder, Wire
from dataflow.onnx.export.rules import emits
from dataflow.onnx.parse import subgraphs

_BLOCKS_OPSET, _BLOCKS_IR_VERSION = 21, 10
"""The first with blocks and 4 bits. Only a model that has them asks this much of a runtime."""


@emits("peak")
def _peak(s: GraphBuilder, node: Node, x: Wire) -> Wire:
    flat = s.reshaped(s.wide(x), [-1])
    positive = s.choose(s.test("Greater", flat, 0), flat, 0)
    return s("ReduceMax", s("Pad", positive, [0, 1]), keepdims=0)


@emits("matmul_integer")
def _matmul_integer(
    s: GraphBuilder, node: Node, a: Wire, a_zero: Wire, b: Wire, b_zero: Wire
) -> Wire:
    """onnxruntime takes only one zero point for the left side, and a row for a right matrix."""
    _, left, matrix, right = node.inputs
    if left.size != 1 or (right.size != 1 and matrix.ndim > 2):
        sides = (s("Sub", s.wide(x), s.wide(zero)) for x, zero in ((a, a_zero), (b, b_zero)))
        return s("MatMul", *sides)
    zeros = s.reshaped(a_zero, []), s.reshaped(b_zero, [] if right.size == 1 else [-1])
    return s("MatMulInteger", a, b, *zeros, gives=np.int32)


@emits("conv_integer")
def _conv_integer(
    s: GraphBuilder, node: Node, *operands: Wire, groups: int, pads: Any, **sweep: Any
) -> Wire:
    """onnxruntime takes only one zero point for the weights. Others each meet a window's sum."""
    x, x_zero, weight, zeros = operands
    stated = {"group": groups, "pads": pads and np.transpose(pads).ravel().tolist(), **sweep}
    if node.inputs[3].size == 1:
        return s("ConvInteger", x, weight, x_zero, s.reshaped(zeros, []), gives=np.int32, **stated)
    if (known := node.inputs[3].known) is not None and not known.any():
        return s("ConvInteger", x, weight, x_zero, gives=np.int32, **stated)
    filters, *window = node.inputs[2].type.sizes
    ones = s.constant(np.ones((groups, *window)), weight.dtype)
    y, sums = (s("ConvInteger", x, w, x_zero, gives=np.int32, **stated) for w in (weight, ones))
    by_filter = s("Gather", sums, [n * groups // filters for n in range(filters)], axis=1)
    return s("Sub", y, s("Mul", by_filter, s.reshaped(s.wide(zeros), [-1, *[1] * len(window[1:])])))


@emits("matmul_blocks")
def _matmul_blocks(
    s: GraphBuilder, node: Node, x: Wire, _: Wire, scales: Wire, *__: Wire, bits: int
) -> Wire:
    data, *zeros = map(fold, (node.inputs[1], *node.inputs[3:]))
    points = zeros[0] if zeros else np.full(node.inputs[2].type.sizes, 1 << bits - 1, np.uint8)
    if data is None or points is None:
        raise GraphError("expected constant codes and zero points; keep the graph with df.save")
    codes = unpack(data, bits)
    weights = _codes(s, codes.reshape(len(codes), -1).T, bits), s.wide(s("Transpose", scales))
    wide = s(
        "DequantizeLinear",
        *weights,
        _codes(s, points.T, bits),
        gives=np.float32,
        axis=0,
        block_size=codes.shape[2],
    )
    if spare := codes[0].size - (node.inputs[0].shape[-1] or 0):
        x = s("Pad", x, [0] * (2 * node.inputs[0].ndim - 1) + [spare])
    return s("MatMul", x, wide)


def _codes(s: GraphBuilder, codes: Array, bits: int) -> Wire:
    if bits == 8:
        return s.constant(codes)
    wire, data = s.fresh(np.uint8), pack(codes.reshape(-1), 4).tobytes()
    s.weights.append(
        onnx.helper.make_tensor(wire.name, onnx.TensorProto.UINT4, codes.shape, data, raw=True)
    )
    return wire


def finish_blocks(model: onnx.ModelProto) -> None:
    """Raise the opset of a model that has blocks, and drop the bytes that they were made of."""
    graphs = list(_graphs(model.graph))
    nodes = [node for graph in graphs for node in graph.node]
    if all(node.op_type != "DequantizeLinear" for node in nodes):
        return
    model.opset_import[0].version, model.ir_version = _BLOCKS_OPSET, _BLOCKS_IR_VERSION
    read = {name for node in nodes for name in node.input} | {x.name for x in model.graph.input}
    for graph in graphs:
        for tensor in [each for each in graph.initializer if each.name not in read]:
            graph.initializer.remove(tensor)
        for node in graph.node:
            if node.op_type == "DFT":
                _give_axis_as_input(node, graph)


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for body in subgraphs(node):
            yield from _graphs(body)


def _give_axis_as_input(node: onnx.NodeProto, graph: onnx.GraphProto) -> None:
    """That is all that has changed between the two opsets, in what is exported."""
    for axis in [each for each in node.attribute if each.name == "axis"]:
        name = f"{node.name}.axis"
        graph.initializer.append(onnx.numpy_helper.from_array(np.array(axis.i), name))
        node.input.extend([name] if node.input[1:] else ["", name])
        node.attribute.remove(axis)
