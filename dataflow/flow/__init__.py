"""Operators that steer tokens."""

from dataflow.flow.memory import memorize
from dataflow.flow.regroup import pop, stack

__all__ = ["memorize", "pop", "stack"]
