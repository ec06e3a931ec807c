"""Convolution, and its transpose."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import attrs

from dataflow.errors import GraphError
from dataflow.graph.node import Value
from dataflow.onnx.model import OnnxNode
from dataflow.onnx.translate.registry import (
    size_of,
    sizes_of,
    translates,
)
from dataflow.onnx.translate.stored import convolved, spread_by
from dataflow.onnx.translate.windows import SAME, Sweep, stated_sweeps, sweeps_over, swept
from dataflow.ops.transposed_convolution import CONV_TRANSPOSE


def _window(weight: Value, kernel_shape: Sequence[int]) -> list[int]:
    window = sizes_of(weight, range(2, weight.ndim))
    if kernel_shape and list(kernel_shape) != window:
        raise GraphError(
            f"kernel_shape is {kernel_shape}, but the weight is {weight.type}; export it again"
        )
    return window


def conv_sweeps(
    x: Value,
    weight: Value,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> list[Sweep]:
    window = _window(weight, kernel_shape)
    return sweeps_over(x, window, auto_pad, strides=strides, dilations=dilations, pads=pads)


@translates("Conv")
def convolve(
    node: OnnxNode,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    **window: Any,
) -> Value:
    def add(x: Value, **how: Any) -> Value:
        return convolved(node, x, weight, bias, groups=group, **how)

    return swept(x, conv_sweeps(x, weight, **window), 0, add)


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
    sweeps = stated_sweeps(_window(weight, kernel_shape), auto_pad, strides, dilations, pads)
    sweeps = _with_trims(x, sweeps, auto_pad, output_padding, output_shape)
    sizes_of(weight)  # which must be fixed
    add = functools.partial(
        CONV_TRANSPOSE,
        strides=tuple(sweep.stride for sweep in sweeps),
        dilations=tuple(sweep.dilation for sweep in sweeps),
        trims=tuple((sweep.before, sweep.after) for sweep in sweeps),
        groups=group,
    )
    return spread_by(node, x, weight, bias, add)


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
