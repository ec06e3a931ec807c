"""The operators whose attributes hold sizes, as standard ONNX nodes: shape arithmetic again."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dataflow.graph.array_limit import TENSOR_BYTES
from dataflow.graph.node import Node
from dataflow.kernels.ir.sizes import Atom, Dim, Size, slice_of
from dataflow.onnx.export.builder import GraphBuilder, Wire
from dataflow.onnx.export.rules import emits, floor_divide
from dataflow.ops.varying import axis_symbol, place_of


def _scalar(s: GraphBuilder, size: Dim, inputs: Sequence[Wire]) -> Wire:
    def of_atom(atom: Atom) -> Wire:
        if not atom.function:
            operand, axis = place_of(atom.text)
            return s.size(inputs[operand], axis)
        operands = [_scalar(s, each, inputs) for each in atom.operands]
        if atom.function == "floordiv":
            return floor_divide(s, *operands)
        if atom.function == "broadcast":
            return functools.reduce(lambda a, b: s.choose(s.differs(a, 1), a, b), operands)
        return s(atom.function.title(), *operands)

    def of_term(atoms: Sequence[Atom], factor: int) -> Wire:
        scale = [] if atoms and factor == 1 else [s.constant(factor, np.int64)]
        return functools.reduce(functools.partial(s, "Mul"), [*map(of_atom, atoms), *scale])

    terms = size.terms if isinstance(size, Size) else {(): size}
    return functools.reduce(functools.partial(s, "Add"), map(of_term, terms, terms.values()))


def _vector(s: GraphBuilder, sizes: Iterable[Dim], inputs: Sequence[Wire]) -> Wire:
    return s("Concat", *(s("Unsqueeze", _scalar(s, n, inputs), [0]) for n in sizes), axis=0)


def _natural(s: GraphBuilder, sizes: Wire) -> Wire:
    """ONNX reads a negative size as the rest, or a negative pad as a crop."""
    return s.unless(s.anywhere(s.test("Less", sizes, 0)), sizes)


def _range(s: GraphBuilder, count: Wire) -> Wire:
    return s("Range", s.constant(0, np.int64), count, 1)


@emits("sizes")
def _sizes(s: GraphBuilder, node: Node, *inputs: Wire, sizes: Any) -> Wire:
    return (_vector if isinstance(sizes, tuple) else _scalar)(s, sizes, inputs)


@emits("arange")
def _arange(s: GraphBuilder, node: Node, *inputs: Wire, count: Dim, dtype: Any) -> Wire:
    return _range(s, _scalar(s, count, inputs))


@emits("varying_reshape")
def _reshape(s: GraphBuilder, node: Node, *inputs: Wire, shape: Any) -> Wire:
    return s("Reshape", inputs[0], _natural(s, _vector(s, shape, inputs)), allowzero=1)


@emits("varying_broadcast_to")
def _broadcast(s: GraphBuilder, node: Node, *inputs: Wire, shape: Any) -> Wire:
    wanted = _vector(s, shape, inputs)
    y = s("Expand", inputs[0], wanted)  # which also broadcasts the shape
    return s.unless(s.anywhere(s.differs(s("Shape", y, gives=np.int64), wanted)), y)


@emits("varying_getitem")
def _slices(s: GraphBuilder, node: Node, *inputs: Wire, index: Any, extremes: Any) -> Wire:
    x = inputs[0]
    for axis, entry in enumerate(index):
        if entry == (None, None, None):
            continue
        start, length, step = slice_of(axis_symbol(0, axis), slice(*entry))
        if step > 0:
            ends = (_vector(s, [end], inputs) for end in (start, start + length * step))
            x = s("Slice", x, *ends, [axis], [step])
        else:  # Slice has no end that means "before the first element" and can be computed
            steps = s("Mul", _range(s, _scalar(s, length, inputs)), step)
            x = s("Gather", x, s("Add", steps, _scalar(s, start, inputs)), axis=axis)
    return x


@emits("varying_pad")
def _pad(s: GraphBuilder, node: Node, *inputs: Wire, pad_width: Any, mode: str, fill: Any) -> Wire:
    amounts = _vector(s, (edge[side] for side in (0, 1) for edge in pad_width), inputs)
    wide = s.wide(inputs[0])
    return s("Pad", wide, _natural(s, amounts), s.constant(fill, wide.dtype), mode=mode)


@emits("check_size")
def _check(s: GraphBuilder, node: Node, *inputs: Wire, axis: int, size: Dim, **_: str) -> Wire:
    return s.unless(s.differs(s.size(inputs[0], axis), _scalar(s, size, inputs)), inputs[0])


@emits("size_from")
def _size_from(s: GraphBuilder, node: Node, count: Wire) -> Wire:
    size = s.reshaped(s.cast(count, np.int64), [1])
    size = s.unless(s.anywhere(s.differs(s("Clip", size, 0, TENSOR_BYTES - 1), size)), size)
    return s("Expand", s.constant(np.empty((1, 0), bool)), s("Concat", size, [0], axis=0))


@emits("nonzero")
def _nonzero(s: GraphBuilder, node: Node, x: Wire) -> Wire:
    return s("NonZero", s.cast(x, bool), gives=np.int64)
