"""What a node may raise that ends its own stream, and no other."""

from __future__ import annotations

import signal
import traceback


def ends_program(raised: BaseException) -> bool:
    """Whether it comes from outside, and merely struck while a node was running.

    That is Ctrl-C, or an exit from a signal's handler. A node's own `sys.exit` is its failure.
    """
    if isinstance(raised, Exception):
        return False
    if isinstance(raised, BaseExceptionGroup):
        return any(map(ends_program, raised.exceptions))
    handlers = [getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()]
    frames = traceback.walk_tb(raised.__traceback__)
    return isinstance(raised, KeyboardInterrupt) or any(f.f_code in handlers for f, _ in frames)


def as_error(raised: BaseException) -> Exception:
    """The error of a node that raised this. What ends the program is raised again."""
    if isinstance(raised, Exception):
        return raised
    if ends_program(raised):
        raise raised
    error = RuntimeError(f"it raised {raised!r}")
    error.__cause__ = raised
    return error
