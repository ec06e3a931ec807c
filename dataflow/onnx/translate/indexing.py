"""Operators that pick elements, or add them at the edges."""

from __future__ import annotations

import numpy as np

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.folding import fold
from dataflow.graph.node import Value
from dataflow.graph.symbols import dims_of
from dataflow.kernels.ir.sizes import Dim, at_most, is_fixed, maximum
from dataflow.onnx import limits
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.registry import (
    Integers,
    along_axis,
    axis_of,
    cast,
    counted,
    element,
    integers,
    known,
    moved,
    shape_from,
    stated,
    translates,
    unsupported,
)
from dataflow.onnx.translate.scatter import gathered
from dataflow.onnx.translate.stored import taken
from dataflow.ops.indexing import cut
from dataflow.ops.joining import VARYING_PAD
from dataflow.ops.varying import arange, as_data, check_size, size_from

_OPEN_ENDS = (2**31 - 1, 2**63 - 1)
"""As in onnxruntime, these ends of a slice take all that is left, even going backwards."""


@translates("Gather")
def _gather(node: OnnxNode, x: Value, indices: Value, *, axis: int) -> Value:
    return taken(node, x, indices, axis)


@translates("Slice")
def _slice(
    node: OnnxNode,
    x: Value,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Value:
    firsts, lasts, dims = stated("starts", starts), stated("ends", ends), dims_of(x)
    strides = [1] * len(firsts) if steps is None else integers("steps", steps)
    index = [slice(None)] * x.ndim
    rows = zip(_axes(x, axes, len(firsts)), firsts, lasts, strides, strict=True)
    for place, (axis, start, end, step) in enumerate(rows):
        if step == 0:
            raise GraphError("expected steps other than 0; export the model again")
        if start is None or end is None:
            places = _places(dims[axis], element(starts, place), element(ends, place), step)
            x = ops.take(x, places, axis)
        else:
            index[axis] = _python_slice(dims[axis], start, end, step)
    return cut(x, index)


def _python_slice(size: Dim, start: Dim, end: Dim, step: int) -> slice:
    """Going backwards from before the first element, Python takes nothing and ONNX takes it."""
    stop = None if end in _OPEN_ENDS or (end == size and step > 0) else end
    if step < 0 and size != 0 and not at_most(-1, start):
        start = maximum(start, -size)
    if not is_fixed(size) and step < 0 and at_most(end, -_OPEN_ENDS[0]):  # before any first one
        stop = None
    return slice(start, stop, step)


def _places(size: Dim, start: Value, end: Value, step: int) -> Value:
    """The indices of a slice whose ends are data."""
    length = as_data(size)
    is_open = (end == _OPEN_ENDS[0]) | (end == _OPEN_ENDS[1])
    first, last = (ops.where(each < 0, each + length, each) for each in (start, end))
    if step > 0:
        first, last = ops.clip(first, 0, length), ops.clip(last, 0, length)
    else:
        first = ops.clip(first, 0, length - 1)
        last = ops.where(is_open, -1, ops.clip(last, -1, length - 1))
    return first + step * arange(size_from(ops.maximum(-((first - last) // step), 0)))


@translates("Pad")
def _pad(
    node: OnnxNode,
    x: Value,
    pads: Integers,
    value: Value | float | None = None,
    axes: Value | None = None,
    *,
    mode: str,
) -> Value:
    if mode not in ("constant", "reflect", "edge", "wrap"):
        raise unsupported(f"mode={mode!r}")
    amounts, chosen, dims = _signed("pads", pads), _axes(x, axes, x.ndim), dims_of(x)
    edges: list[tuple[Dim, Dim]] = [(0, 0)] * x.ndim
    for axis, *edge in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        edges[axis] = (edge[0], edge[1])
    widths = tuple((maximum(before, 0), maximum(after, 0)) for before, after in edges)

    def padded(part: Value, fill: object = 0) -> Value:
        return VARYING_PAD.add(part, pad_width=widths, mode=mode, fill=fill)

    if mode != "constant":
        y = padded(_cropped(x, edges))
    elif isinstance(value, Value) and fold(value) is None:
        inside = padded(ops.ones_like(x, bool))
        y = _cropped(ops.where(inside, padded(x), value.reshape(())), edges)
    else:
        y = _cropped(padded(x, 0 if value is None else known("value", value).item()), edges)
    for axis, (before, after) in enumerate(edges):  # the plain sum, in place of minima and maxima
        if not is_fixed(size := before + dims[axis] + after):
            y = check_size(y, axis, size, f"axis {axis} of its result", "which its pads leave")
    return y


def _signed(what: str, operand: Integers) -> list[Dim]:
    """A symbol is never negative, so a number that the data gives is the difference of two."""

    def difference(data: Value) -> Dim:
        return size_from(ops.maximum(data, 0)) - size_from(ops.maximum(-data, 0))

    given = enumerate(stated(what, operand))
    return [difference(element(operand, place)) if n is None else n for place, n in given]


def _cropped(x: Value, edges: list[tuple[Dim, Dim]]) -> Value:
    """Less the amounts that are negative."""
    if all(at_most(0, amount) for edge in edges for amount in edge):
        return x
    return cut(
        x,
        [
            slice(maximum(-before, 0), maximum(size - maximum(-after, 0), 0))
            for size, (before, after) in zip(dims_of(x), edges, strict=True)
        ],
    )


@translates("Trilu")
def _trilu(node: OnnxNode, x: Value, k: Value | None = None, *, upper: int) -> Value:
    rows, columns = dims_of(x)[-2:]
    diagonals = arange(columns) - counted(rows)[:, None]
    first = 0 if k is None else k.reshape(())
    return ops.where(diagonals >= first if upper else diagonals <= first, x, x.dtype.type(0))


@translates("OneHot")
def _one_hot(node: OnnxNode, indices: Value, depth: Value, values: Value, *, axis: int) -> Value:
    (count,), places = (
        shape_from("depth", cast(depth, np.int64)),
        cast(indices, np.int64)[..., None],
    )
    limits.check_tensor("its depth", [count])
    wrapped = ops.where(places < 0, places + as_data(count), places)
    return moved(ops.where(wrapped == counted(count), values[1], values[0]), -1, axis)


@translates("ReverseSequence")
def _reverse_sequence(
    node: OnnxNode, x: Value, lengths: Value, *, batch_axis: int, time_axis: int
) -> Value:
    if {batch_axis, time_axis} != {0, 1}:
        raise unsupported(f"batch_axis={batch_axis} with time_axis={time_axis}")
    times = along_axis(counted(dims_of(x)[time_axis]), time_axis, 2)
    rows = along_axis(counted(dims_of(x)[batch_axis]), batch_axis, 2)
    ends = along_axis(lengths, batch_axis, 2)
    sources = ops.where(ends > times, ends - 1 - times, times)
    return gathered(x, [rows, sources] if time_axis else [sources, rows])


def _axes(x: Value, axes: Integers | None, count: int) -> list[int]:
    listed = range(count) if axes is None else integers("axes", axes)
    chosen = [axis_of(x, axis) for axis in listed]
    if len(set(chosen)) < len(chosen):
        raise GraphError(f"expected distinct axes, got {chosen}; export the model again")
    return chosen
