"""Importing, loading and compiling make objects that all stay, so collecting only rescans them."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Only a block that finds the collector on touches it, and that block turns it on again.

    So however the blocks of several threads overlap, the last change turns it on, and no pause
    outlasts the block that began it.
    """
    if not gc.isenabled():
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
