"""Loops that shuffle their carried values: results and aliases, against brute force."""

import itertools

import numpy as np
import pytest

import dataflow as df
from dataflow import flow
from tests.running import graph_of, listed

RETURNS = list(itertools.product(range(4), repeat=4))


def shuffling(returns, change=lambda value: value):
    """A loop of `n` iterations whose body gives input `returns[j]` as output j."""
    graph = df.Graph()
    n = graph.input("n", (), "int64")
    starts = [graph.input(name, (2,)) for name in "abcd"]
    *results, _ = flow.while_loop(
        lambda *held: held[4] < n,
        lambda *held: (*(change(held[i]) for i in returns), held[4] + 1),
        *starts,
        0,
    )
    for name, result in zip("abcd", results, strict=True):
        graph.output(name, result)
    return graph, results[0].node


def check_results(graph, backend, returns, change=lambda value: value):
    held, expected = [np.array([n, -n], np.float32) for n in (1, 10, 100, 1000)], []
    feeds = {name: [start] * 6 for name, start in zip("abcd", held, strict=True)}
    for _ in range(6):
        expected.append([each.tolist() for each in held])
        held = [change(held[i]) for i in returns]
    got = listed(df.compile(graph, backend).run_static({"n": range(6), **feeds}))
    assert list(map(list, zip(*got.values(), strict=True))) == expected


def test_every_way_to_return_four_inputs_gives_the_right_values(backend):
    for returns in RETURNS:
        check_results(shuffling(returns)[0], backend, returns)


def test_values_that_a_region_holds_may_feed_each_other():
    for returns in RETURNS[::17]:
        check_results(shuffling(returns, lambda v: v + 1)[0], "native", returns, lambda v: v + 1)


def test_every_way_to_return_four_inputs_gives_the_closure_as_aliases():
    for returns in RETURNS:
        graph, loop = shuffling(returns)
        linked = np.eye(4, dtype=bool)
        for j, i in enumerate(returns):
            linked[i, j] = linked[j, i] = True
        linked = np.linalg.matrix_power(linked, 4)
        condition, body = loop.bodies
        sides = [loop.inputs, loop.outputs, *(b.inputs.values() for b in (condition, body))]
        ports = list(zip(*sides, body.outputs.values(), strict=False))
        for i in range(4):
            expected = {port for j in range(4) if linked[i, j] for port in ports[j]}
            assert all(graph.aliases(port) == expected for port in ports[i])


def test_aliases_cross_levels_and_stop_at_arithmetic():
    graph = df.Graph()
    a, b, c = (graph.input(name, ()) for name in "abc")

    def body(kept, changed):
        return flow.cond(kept > 0, lambda: kept, lambda: b), changed + 1

    kept, changed = flow.while_loop(lambda _, n: n < 3, body, a, c)
    assert {a, b} <= graph.aliases(kept)
    assert graph.node("while_loop/body/cond").outputs[0] in graph.aliases(b)
    assert graph.aliases(changed) & {a, b, c} == {c}
    assert graph.aliases(total := a + b) == {total}
    with pytest.raises(df.GraphError, match="another graph"):
        df.Graph().aliases(a)


def test_a_loop_carries_300_values(backend):
    def build(x):
        row = x + np.arange(300, dtype=np.float32)
        starts = [row[n] for n in range(300)]
        _, *results = flow.while_loop(
            lambda i, *_: i < 7, lambda i, first, *rest: (i + 1, *rest, first), 0, *starts
        )
        return {f"y{n}": result for n, result in enumerate(results)}

    graph = graph_of(build)
    assert len(graph.aliases(graph.outputs["y0"])) == 4 * 300
    got = df.compile(graph, backend).run_static({"x": [0]})
    assert [got[f"y{n}"] for n in range(300)] == [[(n + 7) % 300] for n in range(300)]


def test_the_memory_plan_shares_a_buffer_only_where_lifetimes_allow(run):
    def body(i, total, step, left, right):
        return i + 1, total + step * left, step, right, left

    def build(x):
        return flow.while_loop(lambda i, *_: i < 3, body, 0, x, x, x * 2, x * 3)[1]

    program = df.compile(graph_of(build, (2,)))
    (loop,) = program.report().loops
    assert (loop.resident, loop.unchanged, loop.by_reference) == ((1,), (2,), (0, 3, 4))
    assert listed(run(program, {"x": [[1, 2], [3, 0]]})) == {"y": [[8, 30], [66, 0]]}
