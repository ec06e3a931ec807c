"""A stream's checkpoint on disk: a snapshot that also outlines its graph. One stream has it."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from dataflow import atomic
from dataflow.compiler.plan import Plan
from dataflow.errors import InputError, UsageError
from dataflow.lazy import LazyModule
from dataflow.streams import snapshot
from dataflow.streams.barrier import outline
from dataflow.streams.options import StreamOptions

if TYPE_CHECKING:
    import filelock
else:
    filelock = LazyModule("filelock")

_LEAST_SECONDS = 1.0
_RUN_PER_HOLD = 10
"""By default, a stream runs for this many times as long as its last checkpoint held it up."""
_MOST_NAMED = 3


class CheckpointFile:
    def __init__(self, path: str | os.PathLike[str], every: float | None) -> None:
        self.path, self._every = Path(os.path.realpath(path)), every
        self._lock = filelock.FileLock(f"{self.path}.lock", timeout=0, thread_local=False)
        self._written: bytes | None = None

    def interval(self, held_seconds: float) -> float:
        """From the end of one checkpoint to the start of the next."""
        return self._every or max(_LEAST_SECONDS, _RUN_PER_HOLD * held_seconds)

    def open(self, plan: Plan) -> bytes | None:
        """Take the lock, and return what the stream is to go on from."""
        try:
            self._lock.acquire()
            atomic.remove_drafts(self.path)
            self._written = self.path.read_bytes() if self.path.exists() else None
        except filelock.Timeout:
            raise UsageError(
                f"another stream has the checkpoint {self.path} open; "
                "stop that one, or give each stream a file of its own"
            ) from None
        except OSError as error:
            raise InputError(
                f"cannot keep a checkpoint at {self.path}: {error.strerror}; "
                "name a file in a folder that can be written"
            ) from None
        if self._written is not None:
            self._check(plan, self._written)
        return self._written

    def write(self, data: bytes) -> None:
        """A stream that has not moved leaves the disk alone."""
        if data != self._written:
            with atomic.replacing(self.path, private=True) as file:
                file.write(data)
            atomic.sync_folder(self.path)
            self._written = data

    def close(self) -> None:
        self._written = None
        self._lock.release()

    def _check(self, plan: Plan, data: bytes) -> None:
        try:
            stored = snapshot.parse(data).nodes
        except InputError as error:
            problem = str(error).removeprefix("restore= got").strip().partition(";")[0]
            raise InputError(
                f"cannot go on from the checkpoint {self.path}: {problem}; name the right file, "
                "with the release that wrote it, or remove it to start again"
            ) from None
        present = plan.derive(outline)
        if differing := [
            path for path in stored | present if stored.get(path) != present.get(path)
        ]:
            named = ", ".join(map(repr, differing[:_MOST_NAMED]))
            more = " and others" if len(differing) > _MOST_NAMED else ""
            raise InputError(
                f"the checkpoint {self.path} is of another graph: it differs from "
                f"{plan.graph.name!r} at {named}{more}; give this graph a file of its own, and to "
                "carry the state over, also pass the old one's bytes as restore="
            )


@contextlib.contextmanager
def opened(
    plan: Plan, options: StreamOptions
) -> Iterator[tuple[CheckpointFile | None, StreamOptions]]:
    """The file that the options name, and the options to go on from it. An error closes it."""
    path, every = options.get("checkpoint"), options.get("checkpoint_every")
    _check_options(path, every)
    if path is None:
        yield None, options
        return
    file = CheckpointFile(path, every)
    try:
        data = file.open(plan)
        yield file, options if data is None else {**options, "restore": data}
    except BaseException:
        file.close()
        raise


def _check_options(path: object, every: object) -> None:
    if not (path is None or (isinstance(path, str | os.PathLike) and path)):
        raise UsageError(f"checkpoint= takes the path of a file, got {path!r:.60}")
    if every is None:
        return
    if path is None:
        raise UsageError("checkpoint_every= says how often to write one; give checkpoint= too")
    if isinstance(every, bool) or not (isinstance(every, int | float) and 0 < every <= math.inf):
        raise UsageError(f"checkpoint_every= must be a positive number of seconds, got {every!r}")
