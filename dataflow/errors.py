"""Every error and warning. A message gives the place, the expected, the actual and a remedy."""

from __future__ import annotations

import difflib
import logging
from collections.abc import Iterable
from typing import Any

LOG = logging.getLogger("dataflow")
LOG.addHandler(logging.NullHandler())


class DataflowError(Exception):
    """The base of every error that this package raises."""


class GraphError(DataflowError):
    """A graph could not be built, loaded or compiled."""


class InputError(DataflowError):
    """A token, parameter or file was refused. The stream it was meant for is still usable."""


class UsageError(DataflowError):
    """A stream or supervisor was used in a way that its state does not allow."""


class OverloadError(DataflowError):
    """A supervisor refused a stream: it has `max_streams` open, or is shutting down."""


class StreamFailure(DataflowError):
    """An error that ended a stream."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.outputs: dict[str, list[Any]] = {}
        """The tokens that the stream made and had not delivered."""
        self.accepted: dict[str, int] = {}
        """The number of tokens that each input took."""


class NodeError(StreamFailure):
    """A node failed. Its own exception is the cause."""

    def __init__(self, message: str, node: str = "", firing: int = 0) -> None:
        super().__init__(message)
        self.node = node
        """The node's path."""
        self.firing = firing
        """The number of the firing that failed, counted from 0."""


class DeadlockError(StreamFailure):
    """Some actors wait for each other, and nothing can release them."""

    def __init__(self, message: str, actors: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.actors = actors
        """The names of those that wait."""


class UndeliveredError(StreamFailure):
    """A stream was closed while tokens were still on their way to its sinks."""

    def __init__(self, message: str, count: int = 0) -> None:
        super().__init__(message)
        self.count = count
        """How many tokens were queued or in flight."""


class CheckpointError(StreamFailure):
    """A checkpoint could not be taken or written. The last one is still whole."""


class DataflowWarning(UserWarning):
    """The base of every warning that this package gives."""


class LeftoverWarning(DataflowWarning):
    """A stream ended with input that never reached an output."""


class NaNWarning(DataflowWarning):
    """A stream's state has turned NaN, and is likely to stay so."""

    @classmethod
    def at(cls, node: str) -> NaNWarning:
        return cls(
            f"the state of node {node!r} has turned NaN, so what follows is likely NaN too; "
            "check the input for NaN or infinite samples, and call stream.reset()"
        )


class RecordingWarning(DataflowWarning):
    """A recording or a trace has stopped, or lacks something. Its stream goes on."""


def choices(wrong: object, names: Iterable[str]) -> str:
    """The remedy for an unknown name: the valid ones, and the nearest of them."""
    valid = list(names)
    if not valid:
        return "there are none"
    listed = "choose from " + ", ".join(map(repr, valid))
    nearest = difflib.get_close_matches(str(wrong), valid, n=1)
    return f"did you mean {nearest[0]!r}? Otherwise {listed}" if nearest else listed
