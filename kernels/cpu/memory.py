"""Memory that starts on a cache line, and scratch for calls."""

from __future__ import annotations

import bisect
import threading

import numpy as np

from dataflow.kernels.ir.instructions import Array

LINE = 64
"""Bytes in a cache line, and in the widest vector."""
_MOST_KEPT_BYTES = 512 << 20
"""One huge token does not hold its memory for good."""


def whole_lines(size: int) -> int:
    return -(-size // LINE) * LINE


def aligned_bytes(size: int) -> Array:
    raw = np.zeros(size + LINE, np.uint8)
    start = -raw.ctypes.data % LINE
    return raw[start : start + size]


class Arena(threading.local):
    """Each thread's scratch memory, which all kernels share. Nothing in it outlives a call."""

    _block = np.zeros(0, np.uint8)

    def take(self, size: int) -> Array:
        if len(self._block) >= size:
            return self._block
        if size > _MOST_KEPT_BYTES:
            return aligned_bytes(size)
        self._block = aligned_bytes(min(max(size, 2 * len(self._block)), _MOST_KEPT_BYTES))
        return self._block


class ScratchPool:
    """Scratch whose size follows the tokens', so that one call may need hundreds of megabytes.

    Long calls run on whichever thread is idle. If each thread kept its own, a lone stream would
    soon hold one of the largest for every thread. Here there are as many as were in use at once.
    """

    def __init__(self) -> None:
        self._free: list[Array] = []
        """The smallest first."""
        self._lock = threading.Lock()

    def take(self, size: int) -> Array:
        with self._lock:
            if (place := bisect.bisect_left(self._free, size, key=len)) < len(self._free):
                return self._free.pop(place)
            outgrown = len(self._free.pop()) if self._free else 0
        return aligned_bytes(max(size, min(2 * outgrown, _MOST_KEPT_BYTES)))

    def give_back(self, block: Array) -> None:
        with self._lock:
            if len(block) + sum(map(len, self._free)) <= _MOST_KEPT_BYTES:
                bisect.insort(self._free, block, key=len)
