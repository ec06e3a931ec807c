"""Convolution as one matrix product for each group of channels."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray


def conv(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: tuple[int, ...] | None,
    pads: tuple[tuple[int, int], ...] | None,
    dilations: tuple[int, ...] | None,
    groups: int,
) -> NDArray[Any]:
    """Correlate x[batch, channels, *space] with weight[filters, channels / groups, *window]."""
    x, weight = np.asarray(x), np.asarray(weight)
    filters, _, *window = weight.shape
    rank, ones = len(window), (1,) * len(window)
    if pads is not None and any(map(any, pads)):
        x = np.pad(x, ((0, 0), (0, 0), *pads))
    patches = _patches(x, window, strides or ones, dilations or ones)
    batch, space = x.shape[0], patches.shape[-rank:]
    depth = math.prod(weight.shape[1:])
    columns = patches.reshape(batch, groups, depth, math.prod(space))
    product = weight.reshape(groups, filters // groups, depth) @ columns
    result: NDArray[Any] = product.reshape(batch, filters, *space)
    return result if bias is None else result + np.reshape(bias, (filters, *ones))


def _patches(
    x: NDArray[Any], window: list[int], strides: tuple[int, ...], dilations: tuple[int, ...]
) -> NDArray[Any]:
    """A view of shape [batch, channels, *window, *positions]."""
    positions, taps = range(2, x.ndim), range(x.ndim, x.ndim + len(window))
    spans = [(size - 1) * gap + 1 for size, gap in zip(window, dilations, strict=True)]
    every: NDArray[Any] = sliding_window_view(x, spans, tuple(positions))
    chosen = every[tuple(slice(None, None, step) for step in (1, 1, *strides, *dilations))]
    return chosen.transpose(0, 1, *taps, *positions)


def conv_transpose(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    trims: tuple[tuple[int, int], ...],
    groups: int,
) -> NDArray[Any]:
    """Add a window of weight[channels, filters / groups, *window] for each element of x.

    `trims` are cut off before and after each axis of the result. A negative one adds zeros.
    """
    x, weight = np.asarray(x), np.asarray(weight)
    (batch, _, *space), (channels, each, *window) = x.shape, weight.shape
    rows = weight.reshape(groups, channels // groups, each * math.prod(window)).swapaxes(1, 2)
    terms = rows @ x.reshape(batch, groups, channels // groups, math.prod(space))
    terms = terms.reshape(batch, groups * each, *window, *space)
    axes = list(zip(space, window, strides, dilations, trims, strict=True))
    lengths = [(n - 1) * step + (k - 1) * gap + 1 - sum(trim) for n, k, step, gap, trim in axes]
    if min(lengths) < 0:
        raise ValueError(f"it trims more than it makes of shape {x.shape}; give a longer input")
    room = [n * step + k * gap + abs(a) + abs(b) for n, k, step, gap, (a, b) in axes]
    whole = np.zeros((batch, groups * each, *room), terms.dtype)
    for taps in np.ndindex(*window):
        places = (
            slice(start := tap * gap - min(before, 0), start + n * step, step)
            for tap, (n, _, step, gap, (before, _)) in zip(taps, axes, strict=True)
        )
        key: Any = (..., *places)
        whole[key] += terms[(slice(None), slice(None), *taps)]
    kept = (slice(max(a, 0), max(a, 0) + n) for (a, _), n in zip(trims, lengths, strict=True))
    key = (..., *kept)
    result: NDArray[Any] = whole[key]
    return result if bias is None else result + np.reshape(bias, (-1, *[1] * len(space)))
