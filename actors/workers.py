"""The threads that run machine code: long calls, and shares of a batch's lanes."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable

import trio

from dataflow.actors.behavior import ParallelFor

_THREADED_SLICES = 2
"""Batches are this much longer when they are shared out, as a hand-off costs about 100 us."""


class Workers:
    """Up to `count` threads work on one call. Any number of dispatchers may share them."""

    def __init__(self, count: int = 1) -> None:
        self.count = count
        self.batch_factor = 1 if count == 1 else _THREADED_SLICES * count
        self.parallel_for: ParallelFor | None = self._on_free_threads if count > 1 else None
        self._helpers = threading.Semaphore(count - 1)

    def start(self, work: Callable[[], None], then: Callable[[], None]) -> None:
        """Run both on a thread. With none to be had, they run here, which is slow but right."""
        try:
            trio.lowlevel.start_thread_soon(work, lambda _: then(), "dataflow worker")
        except RuntimeError:
            work()
            then()

    def _on_free_threads(self, work: Callable[[], None]) -> None:
        """A helper holds its lock while it works. One that finds it taken has come too late."""
        locks = []
        with contextlib.suppress(RuntimeError):
            for _ in range(self.count - 1):
                if self._helpers.acquire(blocking=False):
                    locks.append(threading.Lock())
                    self._start_helper(work, locks[-1])
        try:
            work()
        finally:
            for lock in locks:
                lock.acquire()

    def _start_helper(self, work: Callable[[], None], lock: threading.Lock) -> None:
        def help_() -> None:
            if lock.acquire(blocking=False):
                try:
                    work()
                finally:
                    lock.release()

        try:
            trio.lowlevel.start_thread_soon(
                help_, lambda _: self._helpers.release(), "dataflow worker"
            )
        except RuntimeError:
            self._helpers.release()
            raise
