"""Pooling: the sum or the greatest of each window, over the spatial axes, one after the other."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dataflow.errors import GraphError, choices
from dataflow.graph.node import Value
from dataflow.graph.symbols import dims_of
from dataflow.graph.types import TokenType
from dataflow.kernels.ir.sizes import at_most
from dataflow.ops.convolution import AxisWindow, axis_windows, places_met
from dataflow.ops.decomposition import decomposed
from dataflow.ops.elementwise import add, maximum
from dataflow.ops.indexing import cut, placed_along, take
from dataflow.ops.joining import pad
from dataflow.ops.rules import integers
from dataflow.ops.shape import along, broadcast_to
from dataflow.ops.varying import arange, check_size

_WAYS = ("sum", "max")
_MOST_SLICES = 8
"""A short window is its taps' slices, combined. A longer one is gathered, and reduced."""


def neutral(combine: str, dtype: np.dtype[Any]) -> float:
    """What the padding holds."""
    if combine == "sum" or dtype.kind == "b":
        return 0
    return -np.inf if dtype.kind == "f" else int(np.iinfo(dtype).min)


def _axes(window: Any, **how: Any) -> list[tuple[int, int, AxisWindow]]:
    """The number, the taps and the movement of each spatial axis."""
    taps = integers("the window", window, least=1)
    return list(zip(range(2, 2 + len(taps)), taps, axis_windows(len(taps), **how), strict=True))


def _infer(x: TokenType, *, combine: Any, **how: Any) -> TokenType:
    axes = _axes(**how)
    if combine not in _WAYS:
        raise GraphError(f"cannot pool by {combine!r}; {choices(combine, _WAYS)}")
    if len(x.dims) != 2 + len(axes):
        raise GraphError(f"expected [batch, channels] and {len(axes)} spatial axes, got {x}")
    space = (None if x.dims[a] is None else each.positions(x.dims[a], k) for a, k, each in axes)
    return TokenType((*x.dims[:2], *space), x.dtype)


def _widths(rank: int, axis: int, each: AxisWindow) -> list[tuple[int, int]]:
    return [(each.before, each.after) if other == axis else (0, 0) for other in range(rank)]


def _kernel(x: Any, *, combine: str, **how: Any) -> Any:
    ufunc = np.add if combine == "sum" else np.maximum
    for axis, taps, each in _axes(**how):
        if each.before or each.after:
            x = np.pad(x, _widths(x.ndim, axis, each), constant_values=neutral(combine, x.dtype))
        every = sliding_window_view(x, (taps - 1) * each.dilation + 1, axis)
        starts = (*[slice(None)] * axis, slice(None, None, each.stride))
        x = functools.reduce(ufunc, np.moveaxis(every[starts][..., :: each.dilation], -1, 0))
    return x


def _decomposition(x: Value, *, combine: str, **how: Any) -> Value:
    for axis, taps, each in _axes(**how):
        count = each.positions(dims_of(x)[axis], taps)
        if each.before or each.after:
            x = pad(x, _widths(x.ndim, axis, each), constant_values=neutral(combine, x.dtype))
        size, span = dims_of(x)[axis], (taps - 1) * each.dilation + 1
        before, starts = [slice(None)] * axis, range(0, span, each.dilation)
        if not at_most(span, size):  # the kernel fails where no window fits, and so must this
            first = cut(x, [*before, slice(span)])
            whole = check_size(first, axis, span, "its first window", "so give a longer input")
            x = along(x, whole)
        if taps > _MOST_SLICES:
            windows = take(x, (arange(count) * each.stride)[:, None] + np.array(starts), axis)
            x = (windows.sum if combine == "sum" else windows.max)(axis + 1).astype(x.dtype)
        else:
            parts = (cut(x, [*before, slice(n, n + 1 - span or None, each.stride)]) for n in starts)
            sized = (check_size(part, axis, count, "a tap", "like the others") for part in parts)
            x = functools.reduce(add if combine == "sum" else maximum, sized)
    return x


def _gradient(g: Value, y: Value, x: Value, *, combine: str, **how: Any) -> tuple[Value]:
    """Elements that tie for the greatest share it evenly."""
    _, window, moves = zip(*_axes(**how), strict=True)
    widths = [(0, 0), (0, 0), *((each.before, each.after) for each in moves)]
    padded = pad(x, widths, constant_values=neutral(combine, x.dtype))
    batch, channels, *space = padded.type.sizes
    met = places_met(space, window, y.type.sizes[2:], moves)
    flat = padded.reshape(batch, channels, math.prod(space))
    g, y = (each.reshape(batch, channels, 1, met.shape[1]) for each in (g, y))
    if combine == "max":
        chosen = (take(flat, met, 2) == y).astype(g.dtype)
        g = g / chosen.sum(2, keepdims=True) * chosen
    spread = placed_along(broadcast_to(g, (batch, channels, *met.shape)), 2, met, flat.shape)
    inside = (slice(a, a + size) for (a, _), size in zip(widths, x.type.sizes, strict=True))
    return (spread.reshape(padded.shape)[tuple(inside)],)


POOL = decomposed(
    "pool", ("x",), _infer, kernel=_kernel, decomposition=_decomposition, gradient=_gradient
)
"""Of x[batch, channels, *space]. `window`, `strides`, `dilations` and `pads` are as for `conv`."""
