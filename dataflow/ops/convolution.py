"""Convolution, with channels first and any number of spatial axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.array_methods import plain
from dataflow.graph.node import Node, Value
from dataflow.graph.operator import Operator
from dataflow.graph.registry import register
from dataflow.graph.types import TokenType
from dataflow.kernels.ir.builder import Builder, Tensor, supports
from dataflow.kernels.ir.sizes import Size, window_count
from dataflow.kernels.numpy import convolution
from dataflow.ops.indexing import placed_along, take
from dataflow.ops.joining import pad
from dataflow.ops.rules import Operand, integers, is_integer, promoted, sizes_agree
from dataflow.ops.shape import swapaxes


@attrs.frozen
class AxisWindow:
    """How the window moves along one spatial axis."""

    stride: int
    dilation: int
    before: int
    after: int

    def positions(self, size: Any, taps: Any) -> Any:
        span, padded = (taps - 1) * self.dilation + 1, self.before + size + self.after
        if isinstance(padded - span, Size):
            return window_count(padded, span, self.stride)
        if taps == 0 or span > padded:
            raise GraphError(
                f"expected a window that spans 1 to {padded} elements, the padded input, got "
                f"{max(span, 0)}; give a longer input or more padding"
            )
        return (padded - span) // self.stride + 1


def axis_windows(rank: int, strides: Any, pads: Any, dilations: Any) -> list[AxisWindow]:
    steps, gaps = _per_axis("strides", strides, rank, 1), _per_axis("dilations", dilations, rank, 1)
    edges = _per_axis("pads", pads, rank, (0, 0))
    if not all(len(integers("pads", edge, least=0)) == 2 for edge in edges):
        raise GraphError(
            f"expected (before, after) for each axis in pads, got {pads}; "
            f"write it like {((1, 1),) * rank}"
        )
    steps, gaps = integers("strides", steps, least=1), integers("dilations", gaps, least=1)
    return [
        AxisWindow(step, gap, *edge) for step, gap, edge in zip(steps, gaps, edges, strict=True)
    ]


def _per_axis(what: str, given: Any, rank: int, default: Any) -> tuple[Any, ...]:
    if given is None:
        return (default,) * rank
    if not isinstance(given, tuple) or len(given) != rank:
        raise GraphError(
            f"expected {what} for {rank} spatial axes, got {given!r}; "
            f"write it like {(default,) * rank}"
        )
    return given


def _check_channels(x: TokenType, weight: TokenType, groups: Any) -> None:
    filters, depth = weight.dims[:2]
    if not is_integer(groups) or groups < 1 or (is_integer(filters) and (filters or 0) % groups):
        raise GraphError(
            f"expected a number of groups that divides the {filters} filters, got {groups!r}; "
            "correct groups= or the weight"
        )
    if depth is not None and not sizes_agree(x.dims[1], depth * groups):
        raise GraphError(
            f"expected {depth * groups} channels on axis 1, for a weight of shape {weight.shape} "
            f"in {groups} group(s), got {x}; put the channels before the spatial axes"
        )


def _infer(x: TokenType, weight: TokenType, *bias: TokenType, groups: Any, **how: Any) -> TokenType:
    if len(x.dims) < 3 or len(x.dims) != len(weight.dims):
        raise GraphError(
            "expected x[batch, channels, *space] and weight[filters, channels, *window] of one "
            f"rank, got shapes {x.shape} and {weight.shape}; add missing axes with x[None]"
        )
    _check_channels(x, weight, groups)
    filters = weight.dims[0]
    if bias and not (len(bias[0].dims) == 1 and sizes_agree(bias[0].dims[0], filters)):
        raise GraphError(
            f"expected a bias of shape ({filters},), got {bias[0]}; give one number for each filter"
        )
    axes = zip(axis_windows(len(x.dims) - 2, **how), x.dims[2:], weight.dims[2:], strict=True)
    space = [None if n is None or k is None else sweep.positions(n, k) for sweep, n, k in axes]
    dtype = np.result_type(np.result_type(x.dtype, weight.dtype), *(each.dtype for each in bias))
    return TokenType((x.dims[0], filters, *space), dtype)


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
    result = as_product(builder, x, weight, builder.contract, 0, groups, how)
    if bias is None:
        return result
    return builder.map("add", *promoted(builder, result, bias[(..., *[None] * (x.ndim - 2))]))


def as_product(
    builder: Builder,
    x: Tensor,
    weight: Tensor,
    contract: Callable[..., Tensor],
    fill: Tensor | float,
    groups: int,
    how: Mapping[str, Any],
) -> Tensor:
    """One product whose rows are the windows, read in place, and whose batch is the groups.

    The builder leaves out any tap that meets only padding of zeros.
    """
    filters, depth, *window = weight.shape
    rank = len(window)
    sweeps = axis_windows(rank, **how)
    x = builder.pad(x, [(0, 0), (0, 0), *((sweep.before, sweep.after) for sweep in sweeps)], fill)
    x = builder.reshape(x, (x.shape[0], groups, depth, *x.shape[2:]))
    for axis, (taps, sweep) in enumerate(zip(window, sweeps, strict=True), start=3):
        span = (taps - 1) * sweep.dilation + 1
        message = "expected a padded input of at least {} elements, a window, got {}"
        builder.expect(span, x.shape[axis], message, span, x.shape[axis])
        x = x.windows(axis, int(taps), sweep.stride, sweep.dilation)
    # Channels come last, as they lie in another convolution's result.
    rows = x.moveaxis(2, -1).moveaxis(1, 0)  # [group, batch, *space, *window, channel]
    by_group = builder.reshape(weight, (groups, filters // groups, depth, *window))
    columns = by_group.moveaxis(2, -1).moveaxis(1, -1)
    product = contract(rows, columns, batch=1, depth=1 + rank)
    grouped = product.moveaxis(0, 1).moveaxis(-1, 2)  # [batch, group, filter, *space]
    return builder.reshape(grouped, (x.shape[0], filters, *grouped.shape[3:]))


def _lowerable(node: Node) -> bool:
    return supports("matmul", np.result_type(*(value.dtype for value in node.inputs[:2])))


def _gradient(
    g: Value, y: Value, x: Value, weight: Value, *bias: Value, groups: int, **how: Any
) -> tuple[Value, ...]:
    """The convolution is a `take` of each window's elements, and then a product for each group."""
    (batch, channels, *space), (filters, depth, *window) = x.type.sizes, weight.type.sizes
    sweeps = axis_windows(len(window), **how)
    padded = pad(x, [(0, 0), (0, 0), *((sweep.before, sweep.after) for sweep in sweeps)])
    met = places_met(padded.type.sizes[2:], window, y.type.sizes[2:], sweeps)
    flat = padded.reshape(batch, channels, math.prod(padded.type.sizes[2:]))
    columns = take(flat, met, 2).reshape(batch, groups, depth * len(met), met.shape[1])
    rows = weight.reshape(groups, filters // groups, depth * len(met))
    products = g.reshape(batch, groups, filters // groups, met.shape[1])
    spread = (swapaxes(rows, 1, 2) @ products).reshape(batch, channels, *met.shape)
    inside = (slice(s.before, s.before + size) for s, size in zip(sweeps, space, strict=True))
    return (
        placed_along(spread, 2, met, flat.shape).reshape(padded.shape)[(..., *inside)],
        (products @ swapaxes(columns, 2, 3)).sum(0).reshape(weight.shape),
        *(g.sum((0, *range(2, g.ndim))) for _ in bias),
    )


def places_met(
    space: Sequence[int],
    window: Sequence[int],
    positions: Sequence[int],
    sweeps: Sequence[AxisWindow],
) -> Any:
    """[tap, position]: the place in the flattened space that a tap meets at a position."""
    taps, starts = (np.indices(each).reshape(len(space), -1) for each in (window, positions))
    axes = zip(taps, starts, sweeps, strict=True)
    places = [tap[:, None] * sweep.dilation + start * sweep.stride for tap, start, sweep in axes]
    return np.ravel_multi_index(places, space)


CONV = register(
    Operator(
        "conv",
        ("x", "weight", "*bias"),
        _infer,
        kernel=convolution.conv,
        lower=_lower,
        lowerable=_lowerable,
        gradient=_gradient,
    )
)


def conv(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    *,
    strides: Sequence[int] | None = None,
    pads: Sequence[Sequence[int]] | None = None,
    dilations: Sequence[int] | None = None,
    groups: int = 1,
    name: str | None = None,
) -> Value:
    """Slide `weight[filters, channels / groups, *window]` over `x[batch, channels, *space]`.

    As in neural networks, the window is not flipped. `strides`, `dilations` and `pads` have an
    entry for each spatial axis; one of `pads` is the zeros `(before, after)` it.
    """
    return CONV(
        *((x, weight) if bias is None else (x, weight, bias)),
        name=name,
        strides=plain(strides),
        pads=plain(pads),
        dilations=plain(dilations),
        groups=plain(groups),
    )
