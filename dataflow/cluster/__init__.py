"""Run streams on the workers of a Ray cluster. It needs the `ray` extra."""

import dataflow.cluster.connection  # noqa: F401 - first, for its message if Ray is missing
from dataflow.cluster.errors import ClusterError, WorkerError
from dataflow.cluster.link import WorkerInfo
from dataflow.cluster.remote import Stream
from dataflow.cluster.supervisor import Supervisor, open_supervisor

__all__ = ["ClusterError", "Stream", "Supervisor", "WorkerError", "WorkerInfo", "open_supervisor"]
