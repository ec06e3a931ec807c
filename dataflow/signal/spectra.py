"""The short-time Fourier transform, its inverse, and what is computed from a spectrum.

A spectrum has the shape (bins, 2), real then imaginary, or (channels, bins, 2).
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dataflow import flow, ops
from dataflow.errors import GraphError
from dataflow.graph.node import Node, Value
from dataflow.graph.operator import constant
from dataflow.graph.sample_rates import expect_rate
from dataflow.graph.types import Array, declare_count
from dataflow.ops.fourier import RFFT
from dataflow.reach import reachable
from dataflow.signal import design
from dataflow.signal.blocks import HOPS, windows
from dataflow.signal.chunks import declare_number, float_chunk_of, real_array, scope, silence
from dataflow.signal.lengths import trim

_LEAST_WEIGHT = 1e-11
"""Where the squared windows sum to less, nothing of a sample is left to restore."""


def stft(
    x: Any,
    size: int,
    hop: int,
    *,
    window: Any = "hann",
    center: bool = False,
    name: str | None = None,
) -> Value:
    """The spectrum of each window of `size` samples, every `hop` samples, with no scaling.

    The stream starts with `size - hop` zeros, and goes on until its last sample has left the
    window. With `center`, frame k is centred on sample k * hop, both ends are reflected, and n
    samples give ceil(n / hop) + 1 frames. `window` is a name for `signal.window`, or an array.
    """
    with scope("stft", name, x) as chunks:
        weights = _weights(window, size, hop, float_chunk_of(chunks.type).dtype)
        lead, extra = (size // 2, hop) if center else (size - hop, size - hop)
        frames, _ = windows(chunks, size, hop, lead=lead, extra=extra, reflect=bool(center))
        return ops.rfft(ops.transpose(frames, (*range(1, len(frames.type.dims)), 0)) * weights)


def istft(
    spectrum: Any,
    size: int,
    hop: int,
    *,
    window: Any = "hann",
    center: bool = False,
    like: Any = None,
    name: str | None = None,
) -> Value:
    """Undo `stft` with the same arguments. Sample n of the result is sample n of its input.

    Frames do not tell where in the last hop the stream ended. So the result runs to the end of
    that hop, unless `like` gives the original chunks, whose length it then has.
    """
    with scope("istft", name, spectrum) as spectra:
        _check_size(spectra, size)
        weights = _weights(window, size, hop, spectra.dtype)
        _check_invertible(weights, hop)
        frames = ops.irfft(spectra, size) * weights
        rank = len(frames.type.dims)
        sums = _running_sum(ops.transpose(frames, (rank - 1, *range(rank - 1))), hop, "sums")
        squares = (weights * weights).reshape(size, *[1] * (rank - 1))
        cover = _running_sum(constant(squares), hop, "cover")
        restored = sums / ops.maximum(cover, _LEAST_WEIGHT)
        skip, tail = (size // 2, max(0, size // 2 - hop)) if center else (size - hop, 0)
        samples = HOPS(restored, hop=hop, skip=skip, tail=tail)
        return samples if like is None else trim(samples, like=like)


def overlap_add(frames: Any, hop: int, *, name: str | None = None) -> Value:
    """Add frames that start `hop` samples apart along axis 0.

    Each frame gives the `hop` samples that it completes, and the end of the stream gives the rest.
    """
    with scope("overlap_add", name, frames) as given:
        float_chunk_of(given.type)
        size = given.type.dims[0]
        if size is None:
            raise GraphError(f"expected frames of one length, got {given.type}; declare it")
        _check_hop(size, hop)
        return HOPS(_running_sum(given, hop, "sums"), hop=hop, skip=0, tail=size - hop)


def magnitude(spectrum: Any, *, name: str | None = None) -> Value:
    """The absolute value of each bin."""
    with scope("magnitude", name, spectrum) as spectra:
        return ops.sqrt(_power(spectra))


def log_mel(
    spectrum: Any,
    rate: float,
    bands: int = 80,
    *,
    low: float = 0,
    high: float | None = None,
    scale: str = "slaney",
    floor: float = 1e-10,
    size: int | None = None,
    name: str | None = None,
) -> Value:
    """The natural logarithm of the power in each mel band from `low` to `high` Hz, or of `floor`.

    `scale` is "slaney", with bands of equal area, or "htk", with bands of equal height. `size` is
    that of the stft, and is needed only if that is odd and outside the graph.
    """
    with scope("log_mel", name, spectrum) as spectra:
        rate, low = declare_number("rate", rate), declare_number("low=", low)
        high = rate / 2 if high is None else declare_number("high=", high)
        size = _usual_size(spectra) if size is None else size
        _check_size(spectra, size)
        if (floor := declare_number("floor=", floor)) < 0:
            raise GraphError(f"expected a floor from 0 up, got {floor}; it is a power, not a log")
        if not 0 <= low < high <= rate / 2:
            raise GraphError(
                f"expected 0 <= low < high <= {rate / 2:g} Hz, got {low:g} to {high:g}"
            )
        filters = design.mel_filters(rate, size, declare_count("bands", bands), low, high, scale)
        power = _power(spectra)
        expect_rate(power, rate)
        return ops.log(ops.maximum(power @ filters.astype(spectra.dtype), floor))


def _bins(spectra: Value) -> int:
    type_ = spectra.type
    if not (type_.is_fixed and len(type_.dims) > 1 and type_.dims[-1] == 2):
        raise GraphError(f"expected a spectrum of shape (bins, 2), got {type_}; use signal.stft")
    if type_.dtype.kind != "f":
        raise GraphError(f"expected a spectrum of floats, got {type_}; convert it with .astype")
    return type_.sizes[-2]


def _check_size(spectra: Value, size: int) -> None:
    if _bins(spectra) != declare_count("size", size) // 2 + 1:
        raise GraphError(
            f"expected {size // 2 + 1} bins for size {size}, got {spectra.type}; "
            "give the size of the stft"
        )
    if (sizes := _transform_sizes(spectra)) and size not in sizes:
        raise GraphError(f"expected the size of the stft, {min(sizes)}, got {size}; correct it")


def _usual_size(spectra: Value) -> int:
    size, *others = sorted(_transform_sizes(spectra)) or [2 * _bins(spectra) - 2]
    if others:
        raise GraphError(f"it is made from stfts of sizes {size} and {others[0]}; give size=")
    return size


def _transform_sizes(spectra: Value) -> set[int]:
    """Those of the nearest transforms that it comes from. Sizes 2k and 2k + 1 give equal bins."""

    def sources(node: Node) -> list[Node]:
        return [] if node.operator is RFFT else [value.node for value in node.inputs]

    bins, sizes = _bins(spectra), set()
    for node in reachable([spectra.node], sources):
        if node.operator is not RFFT:
            continue
        if (shape := node.inputs[0].type.shape) and not node.is_static:
            sizes.add(node.attributes["n"] or shape[-1] or 0)
    return {size for size in sizes if size // 2 + 1 == bins}


def _power(spectra: Value) -> Value:
    _bins(spectra)
    return ops.square(spectra[..., 0]) + ops.square(spectra[..., 1])


def _check_hop(size: int, hop: int) -> None:
    if declare_count("hop", hop) > declare_count("size", size):
        raise GraphError(f"expected a hop of at most the size, {size}, got {hop}; lower the hop")


def _weights(window: Any, size: int, hop: int, dtype: Any) -> Array:
    """A shorter window is centred among zeros."""
    _check_hop(size, hop)
    is_name = isinstance(window, str)
    weights = design.window(window, size) if is_name else real_array("a name, or a window", window)
    if weights.ndim != 1 or not 0 < len(weights) <= size:
        raise GraphError(f"expected a window of 1 to {size} numbers, got shape {weights.shape}")
    spare = size - len(weights)
    return np.pad(weights.astype(dtype), (spare // 2, spare - spare // 2))


def _check_invertible(weights: Array, hop: int) -> None:
    squares = np.pad(weights * weights, (0, -len(weights) % hop))
    if squares.reshape(-1, hop).sum(axis=0).min() < _LEAST_WEIGHT:
        raise GraphError(
            f"at a hop of {hop}, the windows leave some samples with no weight, so they cannot be "
            "restored; lower the hop, or choose another window"
        )


def _running_sum(frames: Value, hop: int, name: str) -> Value:
    """Each frame, plus what the earlier frames add to the same samples."""
    overlap = flow.memorize(silence(frames.type, frames.type.sizes[0] - hop), name=name)
    total = frames + ops.concatenate([overlap.previous, silence(frames.type, hop)])
    overlap.feed(total[hop:])
    return total
