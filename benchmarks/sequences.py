"""Pop, a recurrence and Stack, beside Aidge's scheduler."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import trio

import dataflow as df
from benchmarks.measure import Stopwatch, race, report
from dataflow import flow
from dataflow.graph.types import Array

# By name, because the type checker cannot parse Aidge's stubs. The back end registers itself.
aidge = importlib.import_module("aidge_core")
importlib.import_module("aidge_backend_cpu")

_STEPS, _INPUTS, _HIDDEN = 1000, 64, 128


def _random(seed: int, *shape: int) -> Array:
    return np.random.default_rng(seed).normal(0, 0.1, shape).astype(np.float32)


def lstm() -> None:
    w, r = _random(1, 4 * _HIDDEN, _INPUTS), _random(2, 4 * _HIDDEN, _HIDDEN)
    bias = _random(3, 8 * _HIDDEN)

    def cell(pop: Any) -> Any:
        node = aidge.LSTM(_INPUTS, _HIDDEN, _STEPS, name="lstm")
        weights = [*np.split(w, 4), *np.split(r, 4), *np.split(bias, 8)]
        for producer, weight in zip(node.get_parents()[1:17], weights, strict=True):
            producer.get_operator().set_output(0, aidge.Tensor(weight))
        for port in 17, 18:
            _zeros(f"initial{port}", 1, _HIDDEN).add_child(node, 0, port)
        pop.add_child(node, 0, 0)
        return node

    _race("LSTM", _random(0, _STEPS, 1, _INPUTS), lambda x: flow.lstm(x, w, r, bias)[0], cell, 3)


def accumulate() -> None:
    def ours(x: df.Value) -> df.Value:
        total = flow.memorize(np.zeros((3, 2), np.float32))
        return total.feed(x + total.previous)

    def cell(pop: Any) -> Any:
        add, total = aidge.Add("add"), aidge.Memorize(_STEPS, "total")
        pop.add_child(add, 0, 0)
        add.add_child(total, 0, 0)
        total.add_child(add, 1, 1)
        _zeros("initial", 3, 2).add_child(total, 0, 1)
        return add

    _race("accumulate", _random(0, _STEPS, 3, 2), ours, cell, 21)


def _zeros(name: str, *shape: int) -> Any:
    return aidge.Producer(aidge.Tensor(np.zeros(shape, np.float32)), name)


def _race(
    name: str,
    sequence: Array,
    our_cell: Callable[[df.Value], df.Value],
    their_cell: Callable[[Any], Any],
    rounds: int,
) -> None:
    graph = df.Graph(name)
    graph.output("y", flow.stack(our_cell(flow.pop(graph.input("x", sequence.shape))), _STEPS))
    program = df.compile(graph)
    aidge.Log.set_console_level(aidge.Level.Error)

    async def ours(stopwatch: Stopwatch) -> object:
        async with df.open_supervisor(program) as supervisor, supervisor.open_stream() as stream:
            with stopwatch:
                return (await stream.step({"x": sequence}))["y"]

    def theirs(stopwatch: Stopwatch) -> Array:
        """A graph runs only once, so each round builds and schedules one, off the clock."""
        pop, stack = aidge.Pop("pop"), aidge.Stack(_STEPS, "stack")
        their_cell(pop).add_child(stack, 0, 0)
        pop.get_operator().associate_input(0, aidge.Tensor(sequence))
        view = aidge.get_connected_graph_view(stack)
        view.set_datatype(aidge.dtype.float32)
        view.set_backend("cpu")
        view.forward_dims()
        scheduler = aidge.SequentialScheduler(view)
        scheduler.generate_scheduling()
        with stopwatch:
            scheduler.forward(False)
        return np.array(stack.get_operator().get_output(0))

    found = race(lambda stopwatch: trio.run(ours, stopwatch), {"Aidge": theirs}, rounds)
    report(f"Pop -> {name} -> Stack, for each step", found, _STEPS)
