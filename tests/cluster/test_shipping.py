"""Graphs and programs on their way to another process."""

import copy
import importlib
import pickle
import pkgutil
import subprocess
import sys

import pytest

import dataflow as df
from dataflow.cluster.shipping import dumps, pack_program
from dataflow.graph.registry import OPERATORS
from tests.onnx.models import node, port, save_model
from tests.running import graph_of

# A worker has imported only what its own module does.
WORKER = """
import pickle, sys
import dataflow.cluster.worker
from dataflow.cluster.shipping import unpack_program
from dataflow.program import Program

program, operators = pickle.load(sys.stdin.buffer)
outputs = Program(unpack_program(program)).run_static({"x": [[3, 1, 4, 2]], "k": [[2]]})
print(outputs["y"][0].tolist(), len(pickle.loads(operators)))
"""


def test_a_fresh_worker_finds_every_built_in_operator(tmp_path):
    inputs = [port("x", (4,)), port("k", (1,), "int64")]
    nodes = [node("TopK", ["x", "k"], ["y", "places"])]
    model = df.load_onnx(save_model(tmp_path / "top.onnx", nodes, inputs, [port("y")]))
    graph = df.Graph()
    graph.output("y", model(graph.input("x", (4,)), graph.input("k", (1,), "int64")))
    assert "onnx_node" in {each.operator.name for each in graph.nodes}
    for module in pkgutil.walk_packages(df.__path__, "dataflow."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)

    shipped = pack_program(df.compile(graph, "numpy")._plan), dumps(list(OPERATORS.values()))
    command = [sys.executable, "-c", WORKER]
    done = subprocess.run(command, input=pickle.dumps(shipped), capture_output=True)
    assert done.stdout.decode().strip() == f"[4.0, 3.0] {len(OPERATORS)}", done.stderr.decode()


def test_pickle_is_refused_with_a_remedy_that_works(backend, tmp_path):
    graph = graph_of(lambda x: x * 2)
    for each in graph, df.compile(graph, backend):
        with pytest.raises(TypeError, match=r"cannot pickle graph.*df\.save"):
            pickle.dumps(each)
    df.save(graph, tmp_path / "graph.onnx")
    assert df.compile(df.load(tmp_path / "graph.onnx")).run_static({"x": [1.0]}) == {"y": [2]}


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copies_need_no_pickling(duplicate):
    graph = graph_of(lambda x: x * 2)
    twin = duplicate(graph)
    twin.output("z", twin.inputs["x"] + 5)
    assert list(graph.outputs) == ["y"]
    program = duplicate(df.compile(twin, "numpy"))
    assert program.run_static({"x": [1.0]}) == {"y": [2], "z": [6]}


def test_a_program_that_a_node_or_a_context_holds_travels():
    program = pickle.loads(dumps(df.compile(graph_of(lambda x: x * 2), "numpy")))
    assert program.run_static({"x": [1.0]}) == {"y": [2]}
