"""A progress bar on standard error, which appears only when work is long."""

from __future__ import annotations

import sys
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from dataflow.graph.names import printable

_PATIENCE_SECONDS = 0.5


class Bar:
    """Counts jobs, out of `total`, and the share of the present one."""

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
        self._total, self._done = total, -1
        self._due = time.monotonic() + _PATIENCE_SECONDS

    def begin(self, name: str) -> None:
        self._done += 1
        count = f"{self._done + 1}/{self._total} " if self._total > 1 else ""
        self._progress.update(self._task, description=count + printable(name))

    def show(self, share: float) -> None:
        self._progress.update(self._task, completed=self._done + min(1, share))
        if time.monotonic() >= self._due:
            self._progress.start()

    def close(self) -> None:
        """Leave the terminal to results and errors. `show` brings the bar back."""
        if self._progress.live.is_started:
            self._progress.stop()
