"""What can go wrong with a cluster, as opposed to a graph."""

from __future__ import annotations

from dataflow.errors import DataflowError, StreamFailure


class ClusterError(DataflowError):
    """A cluster cannot be started or joined, or cannot start workers."""


class WorkerError(ClusterError, StreamFailure):
    """A stream has lost its worker, and cannot go on on another."""


class MissingRay(ClusterError, ImportError):
    def __init__(self) -> None:
        super().__init__(
            "running on a cluster needs Ray, which is not installed; "
            "add it with: pip install 'trio-dataflow[ray]'"
        )
