"""Run a recording again under the static scheduler, and name the first node that differs."""

from dataflow.replaying.engine import replay
from dataflow.replaying.report import Divergence, ReplayReport

__all__ = ["Divergence", "ReplayReport", "replay"]
