"""Coefficients. They must be the same on every processor, since recordings replay bit for bit.

NumPy picks its sine, exponential and summation code by the processor's features. So this file
takes those from `math`, and asks NumPy only for +, -, *, / and sqrt, which IEEE 754 defines.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from dataflow.errors import GraphError, choices
from dataflow.graph.types import Array, declare_count

_COSINE_SUMS = {
    "rectangular": (1.0,),
    "hann": (0.5, -0.5),
    "sqrt_hann": (0.5, -0.5),
    "hamming": (0.54, -0.46),
    "blackman": (0.42, -0.5, 0.08),
}
_BESSEL_TERMS = 40
"""Enough for double precision at any attenuation that `resample` allows."""
_SLANEY_KNEE_HZ, _SLANEY_KNEE, _SLANEY_LOG_STEP = 1000.0, 15.0, math.log(6.4) / 27


def window(kind: str, size: int, *, periodic: bool = True) -> Array:
    """A float32 window: rectangular, hann, sqrt_hann, hamming or blackman.

    A periodic window is the one for an STFT. The other kind is symmetric, for designing filters.
    """
    if not isinstance(kind, str) or kind not in _COSINE_SUMS:
        raise GraphError(f"there is no window {kind!r}; {choices(kind, _COSINE_SUMS)}")
    if declare_count("window: size", size) == 1:
        return np.ones(1, np.float32)
    angles = np.arange(size) * (2 * math.pi / (size if periodic else size - 1))
    terms = (weight * _each(math.cos, k * angles) for k, weight in enumerate(_COSINE_SUMS[kind]))
    values = np.maximum(sum(terms), 0)
    return np.asarray(np.sqrt(values) if kind == "sqrt_hann" else values, np.float32)


def kaiser_reach(passband: float, attenuation: float) -> int:
    """Kaiser's estimate of half a low-pass filter's length, in samples at the lower rate."""
    return math.ceil((attenuation - 7.95) / (2.285 * math.pi * (1 - passband)) / 2)


def kaiser_low_pass(stretch: int, passband: float, attenuation: float) -> Array:
    """A centred filter of unit gain, whose stop band starts at 1 / `stretch` of Nyquist."""
    reach = kaiser_reach(passband, attenuation) * stretch
    offsets = np.arange(1, reach + 1)
    angles = offsets * (math.pi * (1 + passband) / 2 / stretch)
    beta, place = 0.1102 * (attenuation - 8.7), offsets / reach
    side = _each(math.sin, angles) / angles * _bessel(beta * np.sqrt(1 - place * place))
    taps: Array = np.concatenate((side[::-1], _bessel(np.array([beta])), side))
    return taps / math.fsum(taps)


def _bessel(x: Array) -> Array:
    """The modified Bessel function I0, by its power series."""
    quarter, total = x * x / 4, np.ones_like(x)
    for k in range(_BESSEL_TERMS, 0, -1):
        total = 1 + total * quarter / (k * k)
    return total


def mel_filters(rate: float, size: int, bands: int, low: float, high: float, scale: str) -> Array:
    """Triangles as [bin, band]. Slaney's have unit area in hertz, and HTK's have unit height."""
    if not isinstance(scale, str) or scale not in _MEL_SCALES:
        raise GraphError(f"there is no scale {scale!r}; {choices(scale, _MEL_SCALES)}")
    to_mel, to_hertz = _MEL_SCALES[scale]
    step = (to_mel(high) - to_mel(low)) / (bands + 1)
    edges = _each(to_hertz, to_mel(low) + np.arange(bands + 2) * step)
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.arange(size // 2 + 1)[:, None] * (rate / size)
    slopes = np.minimum((hertz - left) / (centre - left), (right - hertz) / (right - centre))
    triangles: Array = np.maximum(slopes, 0) * (2 / (right - left) if scale == "slaney" else 1)
    return triangles


def _slaney_mel(hertz: float) -> float:
    ratio = hertz / _SLANEY_KNEE_HZ
    return _SLANEY_KNEE * ratio if ratio < 1 else _SLANEY_KNEE + math.log(ratio) / _SLANEY_LOG_STEP


def _slaney_hertz(mel: float) -> float:
    above = mel - _SLANEY_KNEE
    return _SLANEY_KNEE_HZ * (
        mel / _SLANEY_KNEE if above < 0 else math.exp(above * _SLANEY_LOG_STEP)
    )


_MEL_SCALES: dict[str, tuple[Callable[[float], float], Callable[[float], float]]] = {
    "slaney": (_slaney_mel, _slaney_hertz),
    "htk": (lambda hertz: math.log1p(hertz / 700), lambda mel: 700 * math.expm1(mel)),
}


def _each(function: Callable[[float], float], x: Array) -> Array:
    return np.fromiter(map(function, x.data), np.float64, len(x))
