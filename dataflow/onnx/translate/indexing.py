"""Operators that pick elements, or add them at the edges."""

from __future__ import annotations

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.value import Value
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.registry import (
    Integers,
    axis_of,
    integers,
    known,
    translates,
    unsupported,
)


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
            raise unsupported(f"stepping back from {start} along an axis whose size varies")
        index[axis] = slice(max(start, -size) if step < 0 and size else start, end, step)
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
        size = x.shape[axis]
        if size is not None and size + min(before, 0) + min(after, 0) < 0:
            raise unsupported(f"removing more than the {size} elements of axis {axis}")
        widths[axis] = (max(before, 0), max(after, 0))
        kept[axis] = slice(max(-before, 0), after if after < 0 else None)
    cropped = x[tuple(kept)] if min(amounts, default=0) < 0 else x
    if mode != "constant" or value is None:
        return ops.pad(cropped, widths, mode)
    return ops.pad(cropped, widths, constant_values=known("constant_value", value).item())


def _axes(x: Value, axes: Integers | None, count: int) -> list[int]:
    listed = range(count) if axes is None else integers("axes", axes)
    chosen = [axis_of(x, axis) for axis in listed]
    if len(set(chosen)) < len(chosen):
        raise GraphError(f"expected distinct axes, got {chosen}; export the model again")
    return chosen
