"""Operators that steer tokens."""

from dataflow.flow.cells import gru, lstm, rnn
from dataflow.flow.control.building import case, cond, scan, while_loop
from dataflow.flow.gathering import collect, window
from dataflow.flow.generation.building import generate
from dataflow.flow.keys.building import keyed
from dataflow.flow.memory import memorize
from dataflow.flow.random import random_bernoulli, random_categorical, random_normal, random_uniform
from dataflow.flow.regroup import pop, stack
from dataflow.flow.steering import buffer, drop, keep, repeat, route, select, take
from dataflow.flow.time_windows import Window, time_window
from dataflow.flow.timing import drop_oldest, interrupt, latest, merge

__all__ = [
    "Window",
    "buffer",
    "case",
    "collect",
    "cond",
    "drop",
    "drop_oldest",
    "generate",
    "gru",
    "interrupt",
    "keep",
    "keyed",
    "latest",
    "lstm",
    "memorize",
    "merge",
    "pop",
    "random_bernoulli",
    "random_categorical",
    "random_normal",
    "random_uniform",
    "repeat",
    "rnn",
    "route",
    "scan",
    "select",
    "stack",
    "take",
    "time_window",
    "while_loop",
    "window",
]
