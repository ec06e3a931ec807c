"""The keywords that every way to open a stream takes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypedDict

if TYPE_CHECKING:
    from dataflow.actors.observer import Observer
    from dataflow.streams.core import StreamCore


class Watcher(Protocol):
    """Something that records a stream, such as a `FlightRecorder`."""

    def __watch_stream__(self, core: StreamCore) -> Observer: ...


class StreamOptions(TypedDict, total=False):
    parameters: Mapping[str, Any] | None
    """Values in place of the graph's defaults."""
    seed: int | None
    """For its random nodes: from 0 to 2**64 - 1. The default is 0, or that of `restore`."""
    context: Any
    """Given to each Python node that has a parameter of this name. It is never recorded."""
    restore: bytes | None
    """A snapshot to go on from."""
    checkpoint: str | os.PathLike[str] | None
    """A file that keeps the stream's state. If it exists, the stream goes on from it."""
    checkpoint_every: float | None
    """The seconds between checkpoints."""
    record: str | os.PathLike[str] | Watcher | None
    """A new file for a recording, or a `FlightRecorder`."""
    trace: str | os.PathLike[str] | None
    """A file for a trace that Perfetto opens."""
    tapes: Sequence[Watcher]
    """Gradient tapes. The stream then runs on the NumPy back end."""
