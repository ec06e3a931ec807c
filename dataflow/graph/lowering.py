"""From array nodes to native instructions, through each operator's own rule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from dataflow.graph.bodies import is_known, working_nodes
from dataflow.graph.graph import Graph
from dataflow.graph.node import Node, Value
from dataflow.graph.symbols import dims_of
from dataflow.graph.types import TokenType, type_of
from dataflow.kernels.ir.builder import Builder, Tensor
from dataflow.kernels.ir.instructions import DTYPES, NARROW, Shape, Unsupported
from dataflow.kernels.ir.sizes import Dim, Size, Varies, substitute, symbol


def can_hold(type_: TokenType) -> bool:
    return type_.is_array and type_.shape is not None and type_.dtype in DTYPES


def can_lower(node: Node) -> bool:
    return (
        node.operator.lower is not None
        and all(can_hold(value.type) for value in (*node.inputs, *node.outputs))
        and all(value.type.is_fixed for value in node.inputs if value.node.is_static)
        and node.operator.lowerable(node)
        and refusal_of(node) is None
    )


def refusal_of(node: Node) -> Varies | Unsupported | None:
    """Where a size varies or a dtype is narrow, the rule is tried. This is why it failed."""
    types = [value.type for value in (*node.inputs, *node.outputs)]
    if all(type_.is_fixed and type_.dtype not in NARROW for type_ in types):
        return None
    builder, given = Builder(), list(dict.fromkeys(node.inputs))
    placeholders = map(builder.placeholder, shapes_of(given), (value.dtype for value in given))
    try:
        Lowering(builder, dict(zip(given, placeholders, strict=True))).add(node)
    except (Varies, Unsupported) as error:
        return error
    return None


def shapes_of(values: Sequence[Value]) -> list[Shape]:
    """In symbols of their own, each of which is the size of some axis among them."""
    shapes = [dims_of(value) for value in values]
    varying = dict.fromkeys(size for dims in shapes for size in dims if isinstance(size, Size))
    fresh = {size: symbol(f"s{number:04}") for number, size in enumerate(varying)}
    shown = {name: new for size, new in fresh.items() for name in size.symbols if str(size) == name}

    def renamed(size: Dim) -> Dim:
        if isinstance(size, Size) and not size.symbols <= shown.keys():
            return fresh[size]
        return substitute(size, shown)

    return [tuple(map(renamed, dims)) for dims in shapes]


def can_lower_body(body: Graph, results: Sequence[TokenType]) -> bool:
    """Whether the whole body lowers, to tensors of just these types."""
    given = [value.type for value in body.outputs.values()]
    return given == list(results) and all(map(can_lower, working_nodes(body)))


@attrs.frozen(eq=False)
class Lowering:
    """The tensor of each value, as nodes are added to a builder."""

    builder: Builder
    tensors: dict[Value, Tensor]
    constants: Mapping[Value, Any] = {}

    def read(self, value: Value) -> Tensor:
        known = self.constants.get(value, value.known)
        if known is not None and not (value in self.tensors and self.tensors[value].is_constant):
            assert type_of(known) == value.type
            self.tensors[value] = self.builder.constant(known)
        return self.tensors[value]

    def add(self, node: Node, path: str | None = None) -> None:
        if is_known(node):
            return
        assert node.operator.lower is not None
        self.builder.path = path or node.path
        lowered = node.operator.lower(self.builder, *map(self.read, node.inputs), **node.attributes)
        tensors = (lowered,) if isinstance(lowered, Tensor) else lowered
        for value, tensor in zip(node.outputs, tensors, strict=True):
            if (tensor.ndim, tensor.dtype) != (value.ndim, value.dtype):
                raise ValueError(f"the lowering of {node} gives {tensor}, not {value.type}")
            axes = zip(tensor.shape, value.shape, strict=True)
            shape = [found if stated is None else stated for found, stated in axes]
            self.tensors[value] = self.builder.conform(tensor, shape)


def lower_body(
    builder: Builder, body: Graph, operands: Sequence[Tensor], path: str | None = None
) -> list[Tensor]:
    """With `path`, all the work is charged to that node, and none to the body's own."""
    lowering = Lowering(builder, dict(zip(body.inputs.values(), operands, strict=True)))
    outer_path = builder.path
    for node in working_nodes(body):
        lowering.add(node, path)
    builder.path = outer_path
    return [lowering.read(value) for value in body.outputs.values()]
