import numpy as np
import pytest

import dataflow as df
from dataflow import flow, ops
from dataflow.compiler.partition import Levels, Lockstep, partition
from dataflow.compiler.pipeline import unfused
from dataflow.graph.bodies import working_nodes
from dataflow.graph.generic import KERNELS
from dataflow.program import plan_of
from dataflow.reach import reachable


def parts_of(graph, policy):
    """The names in each part, with those of the values that leave it."""
    nodes = working_nodes(graph)
    parts = partition(nodes, list(graph.outputs.values()), policy(lambda n: n.path != "apart"))
    return [
        ([node.path for node in part.members], sorted(value.path for value in part.leaving))
        for part in parts
    ]


def test_the_policy_decides_whether_unrelated_nodes_share_a_part():
    graph = df.Graph()
    a, b = ops.exp(graph.input("x", ()), name="a"), ops.exp(graph.input("y", ()), name="b")
    graph.output("a", a)
    graph.output("c", ops.add(ops.exp(a, name="apart"), b, name="c"))
    assert parts_of(graph, Lockstep) == [
        (["a"], ["a"]),
        (["apart"], ["apart"]),
        (["b", "c"], ["c"]),
    ]
    assert parts_of(graph, Levels) == [
        (["a", "b"], ["a", "b"]),
        (["apart"], ["apart"]),
        (["c"], ["c"]),
    ]


def test_a_memorize_whose_previous_is_read_outside_is_not_fused():
    graph = df.Graph()
    memory = flow.memorize(np.float32(0), name="m")
    graph.output("y", memory.feed(ops.add(memory.previous, graph.input("x", ()), name="sum")))
    assert [names for names, _ in parts_of(graph, Lockstep)] == [["sum", "m"]]
    graph.output("z", ops.exp(memory.previous, name="apart"))
    assert sorted(names for names, _ in parts_of(graph, Lockstep)) == [["apart"], ["m"], ["sum"]]


def test_a_walk_gives_each_item_once_nearest_first_and_only_on_demand():
    assert list(reachable([0, 0], lambda n: [(n + 1) % 4, (n + 3) % 4])) == [0, 1, 3, 2]
    assert 5000 in reachable([0], lambda n: [n + 1])


def test_a_plan_keeps_only_the_constants_that_are_read():
    graph = df.Graph()
    table = graph.constant(np.ones(5000, np.float32))
    graph.output("y", graph.input("x", (5000,)) * ((table + 1) * 3))
    (kept,) = plan_of(df.compile(graph, "numpy")).statics.constants.values()
    assert (kept == 6).all()


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_a_program_keeps_its_kernels_however_it_is_run(backend, monkeypatch):
    scale = df.GenericOperator("Scale", ["x"], shape_rule=df.GenericOperator.same_as_inputs)
    monkeypatch.setitem(KERNELS, ("numpy", "Scale"), lambda x: x * 2)
    graph = df.Graph()
    graph.output("y", scale(graph.input("x", ())))
    graph.output("loss", (graph.outputs["y"] * graph.parameter("gain", 1.0)) * 3)
    program = df.compile(graph, backend)
    monkeypatch.setitem(KERNELS, ("numpy", "Scale"), lambda x: x * 100)
    feeds = {"x": [1.0]}
    assert (
        program.run_static(feeds)["y"] == program.run_static(feeds, tapes=[df.Tape()])["y"] == [2]
    )
    assert df.gradients(program, feeds, wrt="gain")["gain"] == 6
    assert unfused(plan_of(program)) is unfused(plan_of(program))
