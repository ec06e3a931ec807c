"""Operators that steer tokens."""

from dataflow.flow.cells import gru, lstm, rnn
from dataflow.flow.control import case, cond, scan, while_loop
from dataflow.flow.memory import memorize
from dataflow.flow.regroup import pop, stack

__all__ = ["case", "cond", "gru", "lstm", "memorize", "pop", "rnn", "scan", "stack", "while_loop"]
