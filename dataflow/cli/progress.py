"""A progress bar on standard error, which appears only when work is long."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from dataflow.graph.types import Array

_PATIENCE_SECONDS = 0.5


class Bar:
    """Counts the rows that are read, out of `total`."""

    def __init__(self, total: int) -> None:
        console = Console(file=sys.stderr)
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not console.is_interactive,
        )
        self._task = self._progress.add_task("", total=total)
        self._due = time.monotonic() + _PATIENCE_SECONDS

    @contextlib.contextmanager
    def showing(self, label: str) -> Iterator[None]:
        """Clear the bar at the end, so that results and errors have the terminal to themselves."""
        self._progress.update(self._task, description=label)
        try:
            yield
        finally:
            if self._progress.live.is_started:
                self._progress.stop()

    def counted(self, blocks: Iterable[Array]) -> Iterator[Array]:
        for block in blocks:
            yield block
            self._progress.advance(self._task, len(block))
            if time.monotonic() >= self._due:
                self._progress.start()
