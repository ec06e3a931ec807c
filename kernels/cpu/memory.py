"""Memory that starts on a cache line, and each thread's scratch."""

from __future__ import annotations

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
