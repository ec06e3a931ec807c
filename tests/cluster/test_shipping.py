"""Graphs and programs on their way to another process."""

import copy
import importlib
import pickle
import pkgutil
import subprocess
import sys
import threading
from functools import partial

import pytest

import dataflow as df
from dataflow.cluster.shipping import dumps, pack_program
from dataflow.graph.registry import OPERATORS
from dataflow.program import plan_of
from tests.onnx.models import node, port, save_model
from tests.random_graphs import random_recipe
from tests.running import bits, graph_of, with_leftovers

# A worker has imported only what its own module does.
WORKER = """
import pickle, sys
import dataflow.cluster.worker
from dataflow.cluster.shipping import unpack_program
from dataflow.program import Program

program, operators = pickle.load(sys.stdin.buffer)
outputs = Program(unpack_program(program)).run_static({"x": [[3, 1, 4, 2]], "k": [[0]]})
print(outputs["y"][0].tolist(), len(pickle.loads(operators)))
"""


def test_a_fresh_worker_finds_every_built_in_operator(tmp_path):
    inputs = [port("x", (4,)), port("k", (1,), "int64")]
    nodes = [node("ReduceMax", ["x", "k"], ["y"])]
    model = df.load_onnx(save_model(tmp_path / "top.onnx", nodes, inputs, [port("y")]))
    graph = df.Graph()
    graph.output("y", model(graph.input("x", (4,)), graph.input("k", (1,), "int64")))
    assert "onnx_node" in {each.operator.name for each in graph.nodes}
    for module in pkgutil.walk_packages(df.__path__, "dataflow."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)

    shipped = pack_program(plan_of(df.compile(graph, "numpy"))), dumps(list(OPERATORS.values()))
    command = [sys.executable, "-c", WORKER]
    done = subprocess.run(command, input=pickle.dumps(shipped), capture_output=True)
    assert done.stdout.decode().strip() == f"[4.0] {len(OPERATORS)}", done.stderr.decode()


@pytest.mark.parametrize("seed", range(4))
def test_a_pickled_program_gives_the_same_bits(seed, backend):
    recipe = random_recipe(seed)
    program = df.compile(recipe.graph(), backend)
    results = [
        with_leftovers(partial(each.run_static, parameters=recipe.parameters()), recipe.feeds())[0]
        for each in (program, pickle.loads(pickle.dumps(program)))
    ]
    assert bits(results[0]) == bits(results[1])


def test_a_pickled_graph_keeps_its_python_nodes_and_can_be_edited():
    inner = df.compile(graph_of(lambda x: x * 2), "numpy")
    twice = df.operator(lambda x: inner.run_static({"x": [x]})["y"][0], shape=())
    graph = pickle.loads(pickle.dumps(graph_of(twice)))
    graph.output("z", graph.outputs["y"] + 1)
    assert df.compile(graph, "numpy").run_static({"x": [2.0]}) == {"y": [4], "z": [5]}


def test_a_graph_that_cannot_be_pickled_has_a_remedy(tmp_path):
    lock = threading.Lock()

    @df.operator(shape=())
    def guarded(x):
        with lock:
            return x

    graph = graph_of(guarded)
    for each in graph, df.compile(graph, "numpy"):
        with pytest.raises(TypeError, match=r"cannot pickle graph.*lock.*df\.save"):
            pickle.dumps(each)
    df.save(graph, tmp_path / "graph.onnx")
    program = df.compile(df.load(tmp_path / "graph.onnx", [guarded]), "numpy")
    assert program.run_static({"x": [1.0]}) == {"y": [1]}


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copies_need_no_pickling(duplicate):
    graph = graph_of(lambda x: x * 2)
    twin = duplicate(graph)
    twin.output("z", twin.inputs["x"] + 5)
    assert list(graph.outputs) == ["y"]
    program = duplicate(df.compile(twin, "numpy"))
    assert program.run_static({"x": [1.0]}) == {"y": [2], "z": [6]}
