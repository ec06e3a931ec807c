"""Sequences whose length is known, which import resolves into their tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.folding import fold
from dataflow.graph.node import Value
from dataflow.graph.operator import constant
from dataflow.onnx import limits
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.registry import (
    Operand,
    Tensors,
    axis_of,
    integer,
    known,
    size_of,
    sliced,
    translates,
)


def _position(sequence: Tensors, position: Value | None, last: int) -> int:
    length = len(sequence.items)
    place = last if position is None else integer("position", position)
    if not -length <= place <= last or last < 0:
        raise GraphError(
            f"position {place} is outside a sequence of {length} tensors; "
            "check the shapes given to the model"
        )
    return place + length if place < 0 else place


@translates("SequenceConstruct", "SequenceEmpty")
def _construct(node: OnnxNode, *items: Value, dtype: int | None = None) -> Tensors:
    return Tensors(items)


@translates("SequenceLength")
def _length(node: OnnxNode, sequence: Tensors) -> Value:
    return constant(len(sequence.items), np.int64)


@translates("SequenceAt")
def _at(node: OnnxNode, sequence: Tensors, position: Value) -> Value:
    types = {item.type for item in sequence.items}
    if fold(position) is None and len(types) == 1 and types.pop().is_fixed:
        return ops.take(ops.stack(sequence.items), position.reshape(()), 0)
    return sequence.items[_position(sequence, position, len(sequence.items) - 1)]


@translates("SequenceInsert")
def _insert(
    node: OnnxNode, sequence: Tensors, item: Value, position: Value | None = None
) -> Tensors:
    place = _position(sequence, position, len(sequence.items))
    return Tensors((*sequence.items[:place], item, *sequence.items[place:]))


@translates("SequenceErase")
def _erase(node: OnnxNode, sequence: Tensors, position: Value | None = None) -> Tensors:
    place = _position(sequence, position, len(sequence.items) - 1)
    return Tensors(sequence.items[:place] + sequence.items[place + 1 :])


@translates("SplitToSequence")
def _split(
    node: OnnxNode, x: Value, split: Value | None = None, *, axis: int, keepdims: int
) -> Tensors:
    size = size_of(x, axis_of(x, axis))
    limits.check_nodes(size if split is None else size // max(known("split", split).max(), 1))
    if split is None and not keepdims:
        return Tensors(tuple(sliced(x, axis, each) for each in range(size)))
    lengths = known("split", 1 if split is None else split)
    if lengths.ndim and (lengths.sum() != size or lengths.min() < 0):
        raise GraphError(
            f"it cannot cut axis {axis} of {x.type} into sizes {lengths.tolist()}; "
            "check the shapes given to the model"
        )
    cuts = np.cumsum(lengths)[:-1] if lengths.ndim else range(lengths, size, lengths)
    return Tensors(ops.split(x, list(cuts), axis))


@translates("ConcatFromSequence")
def _concat(node: OnnxNode, sequence: Tensors, *, axis: int, new_axis: int) -> Value:
    return (ops.stack if new_axis else ops.concatenate)(sequence.items, axis)


@translates("SequenceMap")
def _map(
    node: OnnxNode, sequence: Tensors, *others: Operand, body: Callable[..., list[Value]]
) -> Sequence[Tensors]:
    count = len(sequence.items)
    columns = [each.items if isinstance(each, Tensors) else [each] * count for each in others]
    rows = [body(*row) for row in zip(sequence.items, *columns, strict=True)]
    return [Tensors(tuple(row[index] for row in rows)) for index in range(len(node.outputs))]
