"""Streaming signal processing. Every result is the same however the input is cut into chunks."""

from dataflow.signal.framing import frame

__all__ = ["frame"]
