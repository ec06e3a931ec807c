"""Fourier transforms, and the mel filters that go with them."""

from __future__ import annotations

import numpy as np

from dataflow import ops
from dataflow.errors import GraphError
from dataflow.graph.node import Value
from dataflow.graph.operator import constant
from dataflow.graph.symbols import dims_of
from dataflow.kernels.ir.sizes import window_count
from dataflow.onnx import limits
from dataflow.onnx.model import OnnxNode, numpy_dtype
from dataflow.onnx.translate.registry import (
    axis_of,
    counted,
    integer,
    known,
    moved,
    size_of,
    translates,
    unsupported,
)


def _transform(x: Value, n: int | None, *, inverse: bool, onesided: bool) -> Value:
    """Of `x[..., samples, 1 or 2]`."""
    if size_of(x, -1) not in (1, 2):
        raise GraphError(f"expected a last axis of size 1 or 2, got {x.type}; export it again")
    if onesided and not inverse:
        if x.shape[-1] == 2:
            raise unsupported("a one-sided transform of complex samples")
        return ops.rfft(x[..., 0], n)
    pairs = x if x.shape[-1] == 2 else ops.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, 1)])
    if onesided:
        return ops.irfft(pairs, n)[..., None]
    return (ops.ifft if inverse else ops.fft)(pairs, n)


@translates("DFT")
def _dft(
    node: OnnxNode,
    x: Value,
    length: Value | None = None,
    axis: Value | int | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Value:
    chosen = axis_of(x, -2 if axis is None else integer("axis", axis))
    if chosen == x.ndim - 1:
        raise GraphError("its last axis holds real and imaginary parts; transform another")
    n = None if length is None else integer("dft_length", length)
    y = _transform(moved(x, chosen, -2), n, inverse=bool(inverse), onesided=bool(onesided))
    return moved(y, -2, chosen)


@translates("STFT")
def _stft(
    node: OnnxNode,
    signal: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int,
) -> Value:
    x = signal if signal.ndim == 3 else signal[..., None]  # PyTorch leaves the last axis out
    if length is not None:
        size = integer("frame_length", length)
    else:
        size = size_of(x, 1) if window is None else size_of(window, 0)
    hop = integer("frame_step", step)
    if hop < 1:
        raise GraphError(f"expected a frame_step from 1 up, got {hop}; export it again")
    count = window_count(dims_of(x)[1], size, hop)
    limits.check_tensor("its frames", (count, size))
    starts = counted(count) * hop
    frames = ops.take(x, starts[:, None] + np.arange(size), 1)
    weighted = frames if window is None else frames * window[:, None]
    return _transform(weighted, None, inverse=False, onesided=bool(onesided))


@translates("MelWeightMatrix")
def _mel_weight_matrix(node: OnnxNode, *operands: Value, output_datatype: int) -> Value:
    """Triangles whose corners are whole bins, evenly spaced in mels."""
    bands, length, rate, low, high = (known("parameters", each).item() for each in operands)
    limits.check_tensor("its output", (length // 2 + 1, bands))
    lowest, highest = np.log10(1 + np.array([low, high]) / 700)
    hertz = 700 * (10 ** np.linspace(lowest, highest, bands + 2, endpoint=False) - 1)
    corners = (length + 1) * hertz // rate
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    rising = (bins - left) / np.maximum(peak - left, 1)
    falling = (right - bins) / np.maximum(right - peak, 1)
    weights = np.where(bins == peak, 1, np.where(bins < peak, rising, falling))
    return constant(np.maximum(weights, 0), numpy_dtype(output_datatype))
