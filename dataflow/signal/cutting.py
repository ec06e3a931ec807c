"""Cutting a stream of samples into windows, for every actor and decoder that does.

The caller keeps `held`, the samples from the next window's start to the newest. `hop <= size`.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from dataflow.graph.types import Array
from dataflow.signal.chunks import frozen


def cut_windows(held: Array, chunk: Array, size: int, hop: int) -> tuple[Iterable[Array], Array]:
    """The windows that `chunk` completes, and the samples to hold next."""
    if len(chunk) > size:
        return _cut_long(held, chunk, size, hop)
    if type(chunk) is type(held) is np.ndarray and chunk.dtype is held.dtype and held.ndim == 1:
        rest = np.frombuffer(held.tobytes() + chunk.tobytes(), held.dtype)  # in half the time
    else:
        rest = frozen(np.concatenate((held, chunk)))
    windows = []
    while len(rest) >= size:
        windows.append(rest[:size])
        rest = rest[hop:]
    return windows, rest


def _cut_long(held: Array, chunk: Array, size: int, hop: int) -> tuple[Iterable[Array], Array]:
    """Only windows that start in the held samples need a copy; the rest are views of the chunk."""
    head, lead = frozen(np.concatenate((held, chunk[:size]))), len(held)
    starts = range(0, lead + len(chunk) - size + 1, hop)
    windows = (
        head[start : start + size] if start < lead else chunk[start - lead : start - lead + size]
        for start in starts
    )
    return windows, chunk[len(starts) * hop - lead :].copy()


def last_windows(held: Array, size: int, hop: int, owed: int | None = None) -> list[Array]:
    """Windows padded with zeros, until their hops cover `owed` samples.

    By default those are the held samples that no window has had yet.
    """
    owed = len(held) - (size - hop) if owed is None else owed
    if owed <= 0:
        return []
    padded = frozen(np.concatenate((held, np.zeros((owed + size, *held.shape[1:]), held.dtype))))
    return [padded[start : start + size] for start in range(0, owed, hop)]
