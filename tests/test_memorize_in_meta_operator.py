"""A meta-operator whose output is a Memorize works with any node after it."""

import numpy as np
import pytest

import dataflow as df
from dataflow import flow, ops
from tests.running import graph_of, listed

DATA = np.array([[[1, 2], [3, 4], [5, 6]], [[2, 3], [4, 5], [6, 7]]], np.float32)
SUMS = np.cumsum(DATA, axis=0).tolist()
ROWS = [[1, 2], [3, 4], [5, 6], [3, 5], [7, 9], [11, 13]]


@df.meta_operator
def accumulate(x):
    total = flow.memorize(np.zeros(x.shape, x.dtype))
    return total.feed(x + total.previous)


@df.meta_operator
def accumulate_twice_from(x, initial):
    total = flow.memorize(initial, steps=2)
    return total.feed(x + total.previous)


@df.operator
def forward(token):
    return token


def nested(operator, depth):
    return nested(df.meta_operator(lambda x: operator(x)), depth - 1) if depth else operator


def two_consumers(total):
    return {"y": flow.pop(total), "stacked": flow.stack(total, 2)}


VARIANTS = {
    "pop": (lambda x, loop: flow.pop(loop(x)), {"y": ROWS}),
    "stack": (lambda x, loop: flow.stack(loop(x), 2), {"y": [SUMS]}),
    "identity": (lambda x, loop: ops.identity(loop(x)), {"y": SUMS}),
    "python": (lambda x, loop: forward(loop(x)), {"y": SUMS}),
    "nothing": (lambda x, loop: loop(x), {"y": SUMS}),
    "two consumers": (lambda x, loop: two_consumers(loop(x)), {"y": ROWS, "stacked": [SUMS]}),
    "two in a row": (
        lambda x, loop: flow.pop(loop(loop(x))),
        {"y": [[1, 2], [3, 4], [5, 6], [4, 7], [10, 13], [16, 19]]},
    ),
    "three deep": (lambda x, loop: flow.pop(nested(loop, 3)(x)), {"y": ROWS}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_from_an_input(variant, backend, run):
    build, expected = VARIANTS[variant]
    graph = graph_of(lambda x: build(flow.pop(x), accumulate), DATA.shape)
    assert listed(run(df.compile(graph, backend), {"x": [DATA]})) == expected


@pytest.mark.parametrize("variant", VARIANTS)
def test_from_a_constant_with_no_input(variant, backend, run):
    build, expected = VARIANTS[variant]

    def loop(x):
        return accumulate_twice_from(x, np.zeros((3, 2), np.float32))

    graph = graph_of(lambda: build(flow.pop(DATA), loop), inputs="")
    assert listed(run(df.compile(graph, backend), {})) == expected


def test_the_initial_value_may_be_an_input(backend, run):
    graph = df.Graph()
    x, initial = graph.input("x", DATA.shape), graph.input("initial", (3, 2))
    graph.output("y", flow.pop(accumulate_twice_from(flow.pop(x), initial)))
    outputs = run(df.compile(graph, backend), {"x": [DATA], "initial": [np.ones((3, 2))]})
    assert listed(outputs) == {"y": (np.array(ROWS) + 1).tolist()}


def test_paths_survive_inlining():
    graph = graph_of(lambda x: df.meta_operator(lambda x: accumulate(x, name="b"))(x, name="a"))
    assert {"a/b/memorize", "a/b/add"} <= {node.path for node in graph.nodes}
