"""How building, querying, editing and compiling grow with a graph's size.

Run it as `python -m benchmarks.graphs`. Each line compares a size with ten times that size, so
linear growth is a ratio of 10.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

import numpy as np

import dataflow as df
from benchmarks.measure import on_cores, seconds
from dataflow import cache, flow, ops

Work = Callable[[], object]


def chain(nodes: int) -> df.Graph:
    graph = df.Graph("chain")
    value = graph.input("x", (16,))
    for number in range(nodes):
        value = (ops.negative, ops.absolute, ops.sqrt, ops.square)[number % 4](value)
    graph.output("y", value)
    return graph


def whole_life(nodes: int) -> Work:
    def work() -> None:
        program = df.compile(chain(nodes), "numpy")
        (token,) = program.run_static({"x": [np.full(16, 4.0)]})["y"]
        assert (token == 4).all()

    return work


def path_query(diamonds: int) -> Work:
    """To a node that cannot be reached, which is the query that must rule out every path."""
    graph = df.Graph("diamonds")
    value = start = graph.input("x", ())
    apart = graph.input("apart", ())
    for _ in range(diamonds):
        value = ops.maximum(+value, -value)
    assert graph.has_path(start, value)
    return functools.partial(graph.has_path, start, apart)


def edits(count: int) -> Work:
    """Each edit is at the end of a chain that grows with them, and each is followed by a query."""

    def work() -> None:
        graph = chain(1)
        for _ in range(count):
            graph.predecessors(graph.insert(graph.outputs["y"], ops.negative))

    return work


def native_compile(nodes: int) -> Work:
    return functools.partial(df.compile, chain(nodes))


def layers_compile(nodes: int) -> Work:
    """Layers of ten nodes, with weights of their own, a reduction and a skip connection."""
    graph, rng = df.Graph("layers"), np.random.default_rng(0)
    x = graph.input("x", (16,))
    for _ in range(nodes // 10):
        w, bias = (rng.normal(size=shape).astype(np.float32) for shape in ((16, 16), (16,)))
        y = ops.relu(x @ w + bias)
        x = x + ops.tanh(y - y.mean()) * x
    graph.output("y", x)
    return functools.partial(df.compile, graph)


def scan_compile(steps: int) -> Work:
    graph = df.Graph("scan")
    weights = np.eye(64, dtype=np.float32)
    _, ys = flow.scan(
        lambda h, x: (ops.tanh(h @ weights + x),) * 2, weights[0], graph.input("x", (steps, 64))
    )
    graph.output("y", ys)
    return functools.partial(df.compile, graph)


def report(title: str, prepare: Callable[[int], Work], size: int, rounds: int) -> None:
    works = prepare(size), prepare(10 * size)
    pairs = [[seconds(work) for work in works] for _ in range(rounds)]
    small, large = map(min, zip(*pairs, strict=True))
    print(
        f"{title:<44} {size:>6}: {1e3 * small:8.1f} ms  {10 * size:>6}: {1e3 * large:8.1f} ms  "
        f"{large / small:5.1f}x",
        flush=True,
    )


def main() -> None:
    os.environ[cache.VARIABLE] = ""
    report("build, compile and run a chain (numpy)", whole_life, 10_000, rounds=1)
    report("a path query over diamonds", path_query, 100, rounds=9)
    report("a path query over diamonds", path_query, 1_000, rounds=9)
    report("edits, with a query after each", edits, 1_000, rounds=3)
    report("compile a chain (native)", native_compile, 1_000, rounds=1)
    report("compile dense layers (native)", layers_compile, 1_000, rounds=1)
    report("compile a scan of so many steps (native)", scan_compile, 100, rounds=3)


if __name__ == "__main__":
    with on_cores(1):
        main()
