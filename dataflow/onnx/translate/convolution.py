"""Convolution, and its transpose."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.node import Value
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
    """Plain convolutions with a filter for each phase of the stride, interleaved afterwards.

    Along one axis, out[q * stride + phase] = the sum over t of x[q - t] * w[t * stride + phase].
    """
    sweeps = stated_sweeps(_window(weight, kernel_shape), auto_pad, strides, dilations, pads)
    sweeps = _with_trims(x, sweeps, auto_pad, output_padding, output_shape)
    filters = moved(regrouped(weight, 0, 1, group, -1), 2, 1)
    filters = regrouped(filters, 0, 2, -1)  # [filter, channel of its group, *window]
    y = _by_phases(x, filters, sweeps, [], group)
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


def _by_phases(
    x: Value, filters: Value, sweeps: Sequence[Sweep], plain: list[Sweep], groups: int
) -> Value:
    """The transpose, given the `plain` sweeps that stand for it along its first axes.

    Phases whose taps lie alike share a convolution. The others get their own: a zero in place of
    a missing tap would turn an infinite input into NaN.
    """
    if len(plain) == len(sweeps):
        return _swept(x, filters, None, plain, groups)
    axis, sweep = len(plain) + 2, sweeps[len(plain)]
    stride = sweep.stride
    first = min(sweep.before // stride, (sweep.span - 1) // stride)
    beyond = max(-((sweep.after - sweep.span) // stride), 1)
    parts: list[Value] = []
    phases: list[int] = []
    for lags, taps in _phase_groups(sweep).items():
        if stride == 1:
            chosen = ops.flip(filters, axis)
        else:
            chosen = ops.take(filters, np.array([*taps.values()])[:, ::-1], axis)
            chosen = regrouped(moved(chosen, axis, 1), 0, 2, -1)
        before, after = lags[-1] - first, beyond - 1 - lags[0]
        gap = lags[1] - lags[0] if lags[1:] else 1
        window = Sweep(len(lags), 1, gap, max(before, 0), max(after, 0))
        y = _by_phases(x, chosen, sweeps, [*plain, window], groups)
        if min(before, after) < 0:
            y = sliced(y, axis, slice(max(-before, 0), min(after, 0) or None))
        parts.append(y if stride == 1 else moved(regrouped(y, 1, 2, -1, len(taps)), 2, axis + 1))
        phases += taps
    y = parts[0] if stride == 1 else _interleaved(parts, phases, stride, axis)
    spare = beyond * stride - (sweep.span - sweep.after)
    return sliced(y, axis, slice(sweep.before - first * stride, -spare or None))


def _phase_groups(sweep: Sweep) -> dict[tuple[int, ...], dict[int, list[int]]]:
    """The taps of each phase that has any, grouped by their lags, which are the t above."""
    taps: dict[int, list[int]] = {}
    for tap in range(sweep.taps):
        taps.setdefault(tap * sweep.dilation % sweep.stride, []).append(tap)
    groups: dict[tuple[int, ...], dict[int, list[int]]] = {}
    for phase in sorted(taps):
        lags = tuple(tap * sweep.dilation // sweep.stride for tap in taps[phase])
        groups.setdefault(lags, {})[phase] = taps[phase]
    return groups


def _interleaved(parts: Sequence[Value], phases: list[int], stride: int, axis: int) -> Value:
    """The parts list these `phases` after `axis`. Any other phase is zero."""
    y = ops.concatenate(parts, axis + 1) if parts[1:] else parts[0]
    if len(phases) < stride or phases != sorted(phases):
        sources = np.full(stride, len(phases))
        sources[phases] = range(len(phases))
        with_zero = ops.pad(y, [(0, int(each == axis + 1)) for each in range(y.ndim)])
        y = ops.take(with_zero, sources, axis + 1)
    return regrouped(y, axis, axis + 2, -1)
