"""Convolution, and its transpose."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.value import Value
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.registry import (
    along_axis,
    moved,
    regrouped,
    size_of,
    sizes_of,
    sliced,
    translates,
)
from dataflow.onnx.translate.windows import SAME, Sweep, stated_sweeps, sweeps_over


def _window(weight: Value, kernel_shape: Sequence[int]) -> list[int]:
    window = sizes_of(weight, range(2, weight.ndim))
    if kernel_shape and list(kernel_shape) != window:
        raise GraphError(
            f"kernel_shape is {kernel_shape}, but the weight is {weight.type}; export it again"
        )
    return window


def _swept(x: Value, weight: Value, bias: Value | None, sweeps: list[Sweep], groups: int) -> Value:
    return ops.conv(
        x,
        weight,
        bias,
        strides=[sweep.stride for sweep in sweeps],
        pads=[(sweep.before, sweep.after) for sweep in sweeps],
        dilations=[sweep.dilation for sweep in sweeps],
        groups=groups,
    )


@translates("Conv")
def convolve(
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
    window = _window(weight, kernel_shape)
    sweeps = sweeps_over(x, window, auto_pad, strides=strides, dilations=dilations, pads=pads)
    return _swept(x, weight, bias, sweeps, group)


@translates("ConvTranspose")
def _conv_transpose(
    node: OnnxNode,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Sequence[int] = (),
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    """A plain convolution with a filter for each phase of the stride, interleaved afterwards.

    Along one axis, out[q * stride + phase] = the sum over t of x[q - t] * w[t * stride + phase].
    """
    sweeps = stated_sweeps(_window(weight, kernel_shape), auto_pad, strides, dilations, pads)
    sweeps = _with_trims(x, sweeps, auto_pad, output_padding, output_shape)
    filters = moved(regrouped(weight, 0, 1, group, -1), 2, 1)
    filters = regrouped(filters, 0, 2, -1)  # [filter, channel of its group, *window]
    for axis, sweep in enumerate(sweeps, start=2):
        filters = _by_phase(filters, axis, sweep)
    plans = [_phased(sweep) for sweep in sweeps]
    y = _swept(x, filters, None, [plain for plain, _ in plans], group)
    for axis in reversed(range(2, len(sweeps) + 2)):
        if (stride := sweeps[axis - 2].stride) > 1:
            y = regrouped(moved(regrouped(y, 1, 2, -1, stride), 2, axis + 1), axis, axis + 2, -1)
        y = sliced(y, axis, plans[axis - 2][1])
    return y if bias is None else y + along_axis(bias, 1, y.ndim)


def _with_trims(
    x: Value, sweeps: list[Sweep], auto_pad: str, extras: Sequence[int], shape: Sequence[int]
) -> list[Sweep]:
    """A transpose's padding is taken off its output. A negative amount adds to it."""
    rank, trimmed = len(sweeps), []
    for axis, (sweep, extra) in enumerate(zip(sweeps, extras or [0] * rank, strict=True)):
        if shape:
            full = (size_of(x, axis + 2) - 1) * sweep.stride + sweep.span + extra
            total = full - shape[axis - rank]
            extended = attrs.evolve(sweep, before=0, after=total)
            sweep = sweep.padded_by(total, auto_pad) if total > 0 else extended
        elif auto_pad in SAME:
            sweep = sweep.padded_by(max(sweep.span + extra - sweep.stride, 0), auto_pad)
        trimmed.append(attrs.evolve(sweep, after=sweep.after - extra))
    return trimmed


def _by_phase(filters: Value, axis: int, sweep: Sweep) -> Value:
    """Each filter as `stride` filters, flipped along `axis`."""
    if sweep.stride > 1:
        places = np.arange(-(-sweep.span // sweep.stride) * sweep.stride)
        is_tap = (places % sweep.dilation == 0) & (places < sweep.span)
        with_zero = ops.pad(filters, [(0, int(each == axis)) for each in range(filters.ndim)])
        spread = ops.take(with_zero, np.where(is_tap, places // sweep.dilation, sweep.taps), axis)
        phases = regrouped(spread, axis, axis + 1, -1, sweep.stride)
        filters = regrouped(moved(phases, axis + 1, 1), 0, 2, -1)
    return ops.flip(filters, axis)


def _phased(sweep: Sweep) -> tuple[Sweep, slice]:
    """The plain sweep that covers the wanted outputs, and their place in its interleaved ones."""
    stride = sweep.stride
    plain = sweep if stride == 1 else Sweep(-(-sweep.span // stride), 1, 1)
    first = min(sweep.before // stride, plain.span - 1)
    beyond = max(-((sweep.after - sweep.span) // stride), 1)
    spare = beyond * stride - (sweep.span - sweep.after)
    padded = attrs.evolve(plain, before=plain.span - 1 - first, after=beyond - 1)
    return padded, slice(sweep.before - first * stride, -spare or None)
