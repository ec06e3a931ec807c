"""What is known of the sizes that a branch or a scan gives, in the symbols of its inputs."""

from __future__ import annotations

from collections.abc import Sequence

from dataflow.graph.node import Node, Value
from dataflow.graph.symbols import dims_of, new_symbol, origin_of
from dataflow.graph.types import Dims
from dataflow.kernels.ir.sizes import Dim, symbols_in


def branch_dims(node: Node) -> list[Dims | None]:
    """Two sizes that are equal in every branch are equal, as those of a model's caches are."""
    shared: dict[tuple[Dim, ...], Dim] = {}

    def chosen(value: Value, axis: int, sizes: tuple[Dim, ...]) -> Dim:
        if len(set(sizes)) == 1 and not _starts_inside(node, sizes[0]):
            return sizes[0]
        return shared.setdefault(sizes, new_symbol(value, axis))

    def of(value: Value, *results: Value) -> Dims | None:
        shapes = [each.type.shape for each in (value, *results)]
        if any(shape is None or len(shape) != len(value.shape) for shape in shapes):
            return None
        columns = zip(*map(dims_of, results), strict=True)
        return tuple(chosen(value, axis, sizes) for axis, sizes in enumerate(columns))

    return list(map(of, node.outputs, *(body.outputs.values() for body in node.bodies)))


def scan_dims(node: Node) -> list[Sequence[Dim | None] | None]:
    """A stack is as long as the sequences. With no rows, its other sizes that vary are 0."""
    carried = node.attributes["carried"]
    if not node.attributes["scanned"]:
        return [None] * len(node.outputs)
    length = dims_of(node.inputs[carried])[0]
    stacks = ([length, *y.shape[1:]] if y.type.shape else None for y in node.outputs[carried:])
    return [*[None] * carried, *stacks]


def _starts_inside(node: Node, size: Dim) -> bool:
    return any(origin_of(name)[0].node.owner.holder is node for name in symbols_in([size]))
