"""Operators that steer tokens."""

from dataflow.flow.memory import memorize

__all__ = ["memorize"]
