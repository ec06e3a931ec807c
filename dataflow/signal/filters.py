"""Mixing, FIR and biquad filters, and resampling.

A FIR filter and a resampler are one computation. With the taps h, centred at `centre`,

    y[m] = sum over n of x[n] * h[m * down - n * up + centre]

The taps that meet x repeat every `up` outputs. So a run of outputs is a window of x times a banded
matrix, and the next run is a later window times the same matrix.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dataflow import flow, ops
from dataflow.errors import GraphError
from dataflow.graph.node import Value
from dataflow.graph.operator import constant
from dataflow.graph.sample_rates import expect_rate
from dataflow.graph.types import Array, declare_count
from dataflow.signal.blocks import CUT_BLOCKS, windows
from dataflow.signal.chunks import declare_number, float_chunk_of, real_array, scope, silence
from dataflow.signal.design import kaiser_low_pass, kaiser_reach

_COLUMNS = 32
"""The outputs of one matrix: enough to fill the vectors, and few enough to keep its band narrow."""
_MOST_TAPS = 1 << 24
_BLOCKS_PER_SECOND = 100


def mono(x: Any, *, name: str | None = None) -> Value:
    """The mean of the channels of chunks of shape (samples, channels). Mono chunks pass as is."""
    with scope("mono", name, x) as chunks:
        _, *channels = float_chunk_of(chunks.type).sizes
        if len(channels) > 1 or 0 in channels:
            raise GraphError(f"expected shape (samples, channels), got {chunks.type}; reshape it")
        if not channels:
            return chunks
        # A reduction could sum in an order that depends on the chunk's length.
        total: Value = functools.reduce(ops.add, (chunks[:, n] for n in range(channels[0])))
        return total / channels[0]


def resample(
    x: Any,
    rate: int,
    new_rate: int,
    *,
    passband: float = 0.9,
    attenuation: float = 120,
    block: int | None = None,
    name: str | None = None,
) -> Value:
    """Change the sample rate. n samples give ceil(n * new_rate / rate), with no shift in time.

    Up to `passband` of the lower Nyquist frequency is kept, and what lies above that frequency is
    lowered by about `attenuation` dB. Less of either shortens the wait for later samples. It
    takes about `block` samples at a time, or 10 ms.
    """
    with scope("resample", name, x) as chunks:
        float_chunk_of(chunks.type)
        rate, new_rate = declare_count("rate", rate), declare_count("new_rate", new_rate)
        _check_quality(passband, attenuation)
        if rate == new_rate:
            expect_rate(chunks, rate)
            return chunks
        up, down = (each // math.gcd(rate, new_rate) for each in (new_rate, rate))
        if (count := 2 * kaiser_reach(passband, attenuation) * max(up, down)) > _MOST_TAPS:
            raise GraphError(
                f"from {rate} to {new_rate} Hz needs {count:,} taps, and the limit is "
                f"{_MOST_TAPS:,}; choose rates with a larger common factor, or lower the passband"
            )
        taps = (kaiser_low_pass(max(up, down), passband, attenuation) * up).astype(chunks.dtype)
        usual = max(1, rate // _BLOCKS_PER_SECOND)
        centre, wanted = len(taps) // 2, declare_count("block=", usual if block is None else block)
        stride = down * max(1, min(_COLUMNS // up, wanted // down))
        hop = stride * max(1, wanted // stride)
        reach = centre // up + 1
        window, covered = windows(chunks, hop + 2 * reach, hop, lead=reach)
        expect_rate(window, rate)
        samples = _convolve(window, taps, hop, stride, up, down, centre + reach * up)
        return CUT_BLOCKS(samples, covered, hop=hop)


def _check_quality(passband: Any, attenuation: Any) -> None:
    if not 0 < declare_number("passband=", passband) < 1:
        raise GraphError(f"expected a passband between 0 and 1, got {passband}")
    if not 50 <= declare_number("attenuation=", attenuation) <= 200:
        raise GraphError(f"expected an attenuation from 50 to 200 dB, got {attenuation}")


def fir(x: Any, taps: Any, *, block: int = 64, name: str | None = None) -> Value:
    """Filter from silence, as `scipy.signal.lfilter(taps, 1, x)`. `taps` may be a parameter.

    Chunks of a fixed length keep it. Others are filtered `block` samples at a time.
    """
    with scope("fir", name, x) as chunks:
        weights = _coefficients("taps", taps, float_chunk_of(chunks.type).dtype)
        if len(weights.type.dims) != 1 or not weights.type.size:
            raise GraphError(f"expected a 1-d array of taps, got {weights.type}")
        past = weights.type.size - 1

        def filtered(samples: Value) -> Value:
            hop = samples.type.sizes[0]
            history = flow.memorize(silence(samples.type, past), name="history")
            window = ops.concatenate([history.previous, samples])
            history.feed(window[hop:])
            return _convolve(window, weights, hop, min(hop, _COLUMNS), 1, 1, past)

        return _by_block(chunks, block, filtered)


def biquad(x: Any, sections: Any, *, block: int = 64, name: str | None = None) -> Value:
    """Filter from silence, as `scipy.signal.sosfilt(sections, x)`, with float64 inside.

    A section is `[b0, b1, b2, a0, a1, a2]`. Give one, or a row for each; they may be a parameter.
    Chunks of a fixed length keep it. Others are filtered `block` samples at a time.
    """
    with scope("biquad", name, x) as chunks:
        channels = float_chunk_of(chunks.type).sizes[1:]
        given = _coefficients("sections", sections, np.float64)
        if not given.type.size or given.type.dims[-1:] != (6,) or len(given.type.dims) > 2:
            raise GraphError(
                f"expected sections of shape (6,) or (n, 6), got {given.type}; "
                "SciPy's designers give them with output='sos'"
            )
        rows = ops.reshape(given, (-1, 6))
        if rows.known is not None and not rows.known[:, 3].all():
            raise GraphError("expected a0, the fourth number of a section, not to be 0")
        rows = rows / rows[:, 3:4]
        cascade = [[rows[n, k] for k in (0, 1, 2, 4, 5)] for n in range(rows.type.sizes[0])]

        def filtered(samples: Value) -> Value:
            delays = flow.memorize(np.zeros((len(cascade), 2, *channels)), name="delays")
            step = functools.partial(_cascade_step, cascade)
            last, results = flow.scan(step, delays.previous, ops.astype(samples, np.float64))
            delays.feed(last)
            return ops.astype(results, samples.dtype)

        return _by_block(chunks, block, filtered)


def _cascade_step(cascade: list[list[Value]], delays: Value, x: Value) -> tuple[Value, Value]:
    """One sample through sections in the transposed direct form II."""
    following = []
    for n, (b0, b1, b2, a1, a2) in enumerate(cascade):
        y = b0 * x + delays[n, 0]
        following.append(ops.stack([b1 * x - a1 * y + delays[n, 1], b2 * x - a2 * y]))
        x = y
    return ops.stack(following), x


def _coefficients(what: str, given: Any, dtype: Any) -> Value:
    if isinstance(given, Value):
        return ops.astype(given, dtype)
    return constant(real_array(what, given), dtype)


def _by_block(chunks: Value, block: int, filtered: Callable[[Value], Value]) -> Value:
    block = declare_count("block=", block)
    if chunks.type.size:
        return filtered(chunks)
    samples, count = windows(chunks, block, block)
    return CUT_BLOCKS(filtered(samples), count, hop=block)


def _convolve(
    window: Value, taps: Array | Value, hop: int, stride: int, up: int, down: int, centre: int
) -> Value:
    """The outputs for `hop` samples, by matrices that repeat every `stride` samples."""
    size, *channels = window.type.sizes
    count, period = taps.shape[0] or 0, stride * up // down
    columns, rows = min(period, _COLUMNS), -(-hop // stride)
    newest = np.arange(-(-period // columns) * columns).reshape(-1, 1, columns) * down + centre
    width = (count - 1 + (columns - 1) * down) // up + 1
    met = -((count - 1 - newest[..., :1]) // up) + np.arange(width)[:, None]  # [matrix, sample, 1]
    places = newest - met * up
    places[(places < 0) | (places >= count)] = count
    if isinstance(taps, Value):
        matrices: Any = ops.take(ops.pad(taps, (0, 1)), places)
    else:
        matrices = np.pad(taps, (0, 1))[places]
    picks = np.minimum(met.swapaxes(1, 2) + np.arange(rows)[:, None] * stride, size - 1)
    by_channel = ops.transpose(ops.reshape(window, (size, -1)))
    products = ops.take(by_channel, picks, axis=1) @ matrices  # [channel, matrix, row, column]
    runs = ops.reshape(ops.transpose(products, (2, 1, 3, 0)), (rows, -1, *channels))
    return ops.reshape(runs[:, :period], (-1, *channels))[: hop * up // down]
