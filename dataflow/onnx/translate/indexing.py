"""Operators that pick elements, or add them at the edges."""

from __future__ import annotations

import numpy as np

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.operator import constant
from dataflow.graph.value import Value
from dataflow.onnx import limits
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.registry import (
    Integers,
    Undecided,
    along_axis,
    axis_of,
    integers,
    known,
    moved,
    size_of,
    sizes_of,
    translates,
    unsupported,
)
from dataflow.onnx.translate.scatter import gathered

_OPEN_ENDS = (2**31 - 1, 2**63 - 1)
"""As in onnxruntime, these ends of a slice take all that is left, even going backwards."""


@translates("Gather")
def _gather(node: OnnxNode, x: Value, indices: Value, *, axis: int) -> Value:
    return ops.take(x, indices, axis)


@translates("Slice")
def _slice(
    node: OnnxNode,
    x: Value,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Value:
    firsts, lasts = integers("starts", starts), integers("ends", ends)
    strides = [1] * len(firsts) if steps is None else integers("steps", steps)
    index = [slice(None)] * x.ndim
    chosen = _axes(x, axes, len(firsts))
    for axis, start, end, step in zip(chosen, firsts, lasts, strides, strict=True):
        # Going backwards from before the first element, Python takes nothing and ONNX takes it.
        size = x.shape[axis]
        if step < 0 and start < -1 and size is None:
            result = tuple(None if a in chosen else n for a, n in enumerate(x.shape))
            raise Undecided(f"it needs the size of axis {axis} of {x.type}", result)
        stop = None if end in _OPEN_ENDS else end
        index[axis] = slice(max(start, -size) if step < 0 and size else start, stop, step)
    return x[tuple(index)]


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
    amounts, chosen = integers("pads", pads), _axes(x, axes, x.ndim)
    widths, kept = [(0, 0)] * x.ndim, [slice(None)] * x.ndim
    befores, afters = amounts[: len(chosen)], amounts[len(chosen) :]
    for axis, before, after in zip(chosen, befores, afters, strict=True):
        widths[axis] = (max(before, 0), max(after, 0))
        kept[axis] = slice(max(-before, 0), after if after < 0 else None)
    crop = tuple(kept) if min(amounts, default=0) < 0 else None
    if mode != "constant":
        return ops.pad(x[crop] if crop else x, widths, mode)
    fill = 0 if value is None else known("constant_value", value).item()
    padded = ops.pad(x, widths, constant_values=fill)
    return padded[crop] if crop else padded


@translates("Trilu")
def _trilu(node: OnnxNode, x: Value, k: Value | None = None, *, upper: int) -> Value:
    rows, columns = sizes_of(x, (-2, -1))
    diagonals = constant(np.arange(columns)) - np.arange(rows)[:, None]
    first = 0 if k is None else k.reshape(())
    return ops.where(diagonals >= first if upper else diagonals <= first, x, x.dtype.type(0))


@translates("OneHot")
def _one_hot(node: OnnxNode, indices: Value, depth: Value, values: Value, *, axis: int) -> Value:
    count, places = int(known("depth", depth).item()), ops.astype(indices, np.int64)[..., None]
    limits.check_tensor("its depth", [count])
    wrapped = ops.where(places < 0, places + count, places)
    return moved(ops.where(wrapped == np.arange(count), values[1], values[0]), -1, axis)


@translates("ReverseSequence")
def _reverse_sequence(
    node: OnnxNode, x: Value, lengths: Value, *, batch_axis: int, time_axis: int
) -> Value:
    if {batch_axis, time_axis} != {0, 1}:
        raise unsupported(f"batch_axis={batch_axis} with time_axis={time_axis}")
    times = along_axis(np.arange(size_of(x, time_axis)), time_axis, 2)
    rows = along_axis(np.arange(size_of(x, batch_axis)), batch_axis, 2)
    ends = along_axis(lengths, batch_axis, 2)
    sources = ops.where(ends > times, ends - 1 - times, times)
    return gathered(x, [rows, sources] if time_axis else [sources, rows])


def _axes(x: Value, axes: Integers | None, count: int) -> list[int]:
    listed = range(count) if axes is None else integers("axes", axes)
    chosen = [axis_of(x, axis) for axis in listed]
    if len(set(chosen)) < len(chosen):
        raise GraphError(f"expected distinct axes, got {chosen}; export the model again")
    return chosen
