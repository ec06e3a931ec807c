"""What a node may raise that ends its own stream, and no other."""

from __future__ import annotations

import asyncio

NODE_ERRORS = (Exception, asyncio.CancelledError)
"""Synchronous code is never cancelled. It gets that error by reading a cancelled future, and the
error would silently end the task that works for all the streams."""


def as_error(raised: BaseException) -> Exception:
    if isinstance(raised, Exception):
        return raised
    error = RuntimeError(f"it raised {raised!r}")
    error.__cause__ = raised
    return error
