"""The transpose of a convolution: each element of the input adds a scaled window to the output.

Machine code gathers instead. Along one axis,

    out[q * stride + phase] = the sum over t of x[q - t] * w[t * stride + phase]

which is a plain convolution with a filter for each phase of the stride, interleaved afterwards.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.node import Node, Value
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.types import TokenType
from dataflow.kernels.ir.builder import Builder, Tensor, supports
from dataflow.kernels.ir.sizes import Dim, is_fixed, maximum
from dataflow.kernels.numpy import convolution
from dataflow.ops.convolution import CONV
from dataflow.ops.joining import pad
from dataflow.ops.rules import integers, promoted, resized, sizes_agree


@attrs.frozen
class _Spread:
    """One spatial axis. `before` and `after` are cut off the output, or added if negative."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def length(self, size: Dim) -> Dim:
        return (size - 1) * self.stride + self.span - self.before - self.after

    def phase_groups(self) -> dict[tuple[int, ...], dict[int, list[int]]]:
        """The taps of each phase that has any, grouped by their lags, which are the t above."""
        taps: dict[int, list[int]] = {}
        for tap in range(self.taps):
            taps.setdefault(tap * self.dilation % self.stride, []).append(tap)
        groups: dict[tuple[int, ...], dict[int, list[int]]] = {}
        for phase in sorted(taps):
            lags = tuple(tap * self.dilation // self.stride for tap in taps[phase])
            groups.setdefault(lags, {})[phase] = taps[phase]
        return groups


def _spreads(window: Sequence[Any], strides: Any, dilations: Any, trims: Any) -> list[_Spread]:
    columns = [
        integers(what, tuple(given), least=1)
        for what, given in (("the window", window), ("strides", strides), ("dilations", dilations))
    ]
    edges = [integers("trims", edge) for edge in trims]
    if any(len(each) != len(window) for each in (*columns, edges)) or {*map(len, edges)} != {2}:
        raise GraphError(f"expected strides, dilations and trims for {len(window)} spatial axes")
    return [_Spread(*row, *edge) for *row, edge in zip(*columns, edges, strict=True)]


def _infer(x: TokenType, weight: TokenType, *bias: TokenType, groups: Any, **how: Any) -> TokenType:
    if len(x.dims) < 3 or len(x.dims) != len(weight.dims) or not weight.is_fixed:
        raise GraphError(
            "expected x[batch, channels, *space] and a fixed weight[channels, filters, *window] "
            f"of one rank, got shapes {x.shape} and {weight.shape}; check the input's shape"
        )
    (groups,), (channels, each, *window) = integers("groups", (groups,), least=1), weight.sizes
    if channels % groups or not sizes_agree(x.dims[1], channels):
        raise GraphError(
            f"expected {channels} channels in {groups} group(s), for a weight of shape "
            f"{weight.shape}, got {x}; put the channels before the spatial axes"
        )
    if bias and not (len(bias[0].dims) == 1 and sizes_agree(*bias[0].dims, each * groups)):
        raise GraphError(f"expected a bias of shape ({each * groups},), got {bias[0]}")
    axes = zip(_spreads(window, **how), x.dims[2:], strict=True)
    space: list[Any] = [None if size is None else spread.length(size) for spread, size in axes]
    if any(isinstance(size, int) and size < 0 for size in space):
        raise GraphError(f"it trims more than it makes of {x}; give a longer input")
    dtype = np.result_type(x.dtype, weight.dtype, *(each.dtype for each in bias))
    natural: list[Any] = [None if size is None else maximum(size, 0) for size in space]
    return TokenType((x.dims[0], each * groups, *natural), dtype)


def _merged(builder: Builder, x: Tensor, axis: int) -> Tensor:
    """With this axis and the next as one."""
    shape = x.shape
    return builder.reshape(x, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))


def _lower(
    builder: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    groups: int,
    **how: Any,
) -> Tensor:
    x, weight = promoted(builder, x, weight)
    channels, _, *window = weight.shape
    spreads = _spreads(window, **how)
    by_group = builder.reshape(weight, resized(weight.shape, 0, groups, channels // groups))
    filters = _merged(builder, by_group.moveaxis(2, 1), 0)  # [filter, its group's channel, *window]
    y = _by_phases(builder, x, filters, spreads, [], groups)
    lengths = [spread.length(size) for spread, size in zip(spreads, x.shape[2:], strict=True)]
    if not is_fixed(*lengths):
        for length in lengths:
            builder.expect(0, length, "it trims more than it makes; give a longer input")
        y = builder.conform(y, (*y.shape[:2], *(maximum(length, 0) for length in lengths)))
    if bias is None:
        return y
    return builder.map("add", *promoted(builder, y, bias[(..., *[None] * len(window))]))


def _by_phases(
    builder: Builder,
    x: Tensor,
    filters: Tensor,
    spreads: Sequence[_Spread],
    plain: list[tuple[int, tuple[int, int]]],
    groups: int,
) -> Tensor:
    """The transpose, given the dilation and pads of the convolution along its first axes.

    Phases whose taps lie alike share a convolution. The others get their own: a zero in place of
    a missing tap would turn an infinite input into NaN.
    """
    if len(plain) == len(spreads):
        dilations, pads = zip(*plain, strict=True)
        assert CONV.lower is not None
        how = {"strides": None, "pads": pads, "dilations": dilations, "groups": groups}
        convolved: Tensor = CONV.lower(builder, x, filters, **how)
        return convolved
    axis, spread = len(plain) + 2, spreads[len(plain)]
    stride = spread.stride
    first = min(spread.before // stride, (spread.span - 1) // stride)
    beyond = max(-((spread.after - spread.span) // stride), 1)
    parts: list[Tensor] = []
    phases: list[int] = []
    for lags, taps in spread.phase_groups().items():
        table = np.array([*taps.values()])[:, ::-1]
        if filters.known is None:
            chosen = builder.take(filters, table, axis)
        else:
            chosen = builder.constant(filters.known.take(table, axis))
        before, after = lags[-1] - first, beyond - 1 - lags[0]
        window = lags[1] - lags[0] if lags[1:] else 1, (max(before, 0), max(after, 0))
        # In each group the phases go before the filters, so the result has its channels last.
        count, each = len(taps), filters.shape[0] // groups
        chosen = builder.reshape(chosen, resized(chosen.shape, 0, groups, each))
        chosen = _merged(builder, _merged(builder, chosen.moveaxis(axis + 1, 1), 0), 0)
        y = _by_phases(builder, x, chosen, spreads, [*plain, window], groups)
        y = y.along(axis, slice(max(-before, 0), min(after, 0) or None))
        y = builder.reshape(y, resized(y.shape, 1, groups, count, each))
        parts.append(_merged(builder, y.moveaxis(2, axis + 2), 1))
        phases += taps
    y = _interleaved(builder, parts, phases, stride, axis)
    spare = beyond * stride - (spread.span - spread.after)
    return y.along(axis, slice(spread.before - first * stride, -spare or None))


def _interleaved(
    builder: Builder, parts: Sequence[Tensor], phases: list[int], stride: int, axis: int
) -> Tensor:
    """The parts list these `phases` after `axis`. Any other phase is zero."""
    y = builder.concatenate(parts, axis + 1) if parts[1:] else parts[0]
    if len(phases) < stride or phases != sorted(phases):
        sources = np.full(stride, len(phases))
        sources[phases] = range(len(phases))
        with_zero = builder.pad(y, [(0, int(each == axis + 1)) for each in range(y.ndim)])
        y = builder.take(with_zero, sources, axis + 1)
    return _merged(builder, y, axis)


def _lowerable(node: Node) -> bool:
    return supports("matmul", np.result_type(*(value.dtype for value in node.inputs[:2])))


def _gradient(
    g: Value, y: Value, x: Value, weight: Value, *bias: Value, trims: Any, **how: Any
) -> tuple[Value, ...]:
    """It is linear in each operand, and the adjoint of the convolution with the same weight."""
    kept = (slice(max(-before, 0), min(after, 0) or None) for before, after in trims)
    whole = pad(g[(..., *kept)], [(0, 0), (0, 0), *np.maximum(trims, 0).tolist()])
    return (
        CONV(whole, weight, pads=None, **how),
        CONV.gradient(x, x, whole, weight, pads=None, **how)[1],
        *(g.sum((0, *range(2, g.ndim))) for _ in bias),
    )


CONV_TRANSPOSE = register(
    Operator(
        "conv_transpose",
        ("x", "weight", "*bias"),
        _infer,
        kernel=convolution.conv_transpose,
        lower=_lower,
        lowerable=_lowerable,
        gradient=_gradient,
    )
)
"""Of x[batch, channels, *space] and weight[channels, filters / groups, *window]."""
