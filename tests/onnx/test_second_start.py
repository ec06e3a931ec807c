"""A model from the cache against the same model translated."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import dataflow as df
from dataflow import cache, flow, ops
from dataflow.graph import attribute_json
from dataflow.graph.node import nested_nodes
from dataflow.onnx import read, translate
from tests.onnx.models import graph_of, node, port, save_accumulator, save_model, save_text
from tests.shared import PUBLIC_MODELS, needs_shared, packaged_silero, public_model

ONES = np.ones(2, np.float32)

BRANCH = """
g (float[2] x, bool c) => (float[2] y) {
    doubled = Add(x, x)
    y = If(c) <then_branch = a () => (float[2] t) { t = Mul(doubled, x) },
               else_branch = b () => (float[2] e) { e = Neg(doubled) }>
}"""
LOOP = """
g (float[2] x, int64 n) => (float[2] y) {
    y = Loop(n, , x) <body = b (int64 i, bool c, float[2] h) => (bool d, float[2] k) {
        d = Identity(c)
        k = Add(h, x)
    }>
}"""
COUNTER = """
g (float[2] x, int64 n) => (float[2] y, int64 n_out) <int64 one = {1}> {
    n_out = Add(n, one)
    scale = Cast<to = 1>(n_out)
    y = Mul(x, scale)
}"""


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    """The parsing and translating that has been done."""
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "cache"))
    done = []
    for module, name in (read, "read_model"), (translate, "translate_model"):

        def noting(*given, name=name, real=getattr(module, name)):  # noqa: B008
            done.append(name)
            return real(*given)

        monkeypatch.setattr(module, name, noting)
    return done


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def described(graph):
    def value(each):
        return each.path, each.type, attribute_json.to_text(each.known)

    def ports(of):
        return [
            (name, each.path) for side in (of.inputs, of.outputs) for name, each in side.items()
        ]

    return ports(graph), [
        (
            [(label.name, label.chosen) for label in each.label.lineage],
            (each.operator.name, each.operator.kernel is None, each.is_static),
            attribute_json.to_text(
                {name: a for name, a in each.attributes.items() if name != "bodies"}
            ),
            [list(map(value, side)) for side in (each.inputs, each.outputs)],
            [(body.name, ports(body)) for body in each.bodies],
        )
        for each in nested_nodes(graph.nodes)
    ]


def assert_remembered(build, work):
    first = described(build())
    assert "translate_model" in work
    work.clear()
    assert described(build()) == first
    assert work == []


def run(graph, **feeds):
    made = df.compile(graph, "numpy").run_static({name: [each] for name, each in feeds.items()})
    return made["y"][0].tolist()


@needs_shared
@pytest.mark.parametrize("name", PUBLIC_MODELS)
def test_a_public_model_is_the_same_graph(name, work):
    entry = public_model(name)

    def build():
        file, shapes = entry["file"], {entry["input"]: entry["shape"]}
        model = df.load_onnx(file, state=entry["state"], constants=entry["constants"])
        return graph_of(model, **shapes)

    assert_remembered(build, work)


@pytest.mark.parametrize(("text", "state"), [(BRANCH, {}), (LOOP, {}), (COUNTER, {"n_out": "n"})])
def test_branches_loops_and_counters_are_the_same_graph(text, state, path, work):
    save_text(path, text)
    assert_remembered(lambda: graph_of(df.load_onnx(path, state=state)), work)


def test_a_model_inside_a_body_is_the_same_graph(path, work):
    def build():
        graph, model = df.Graph(), df.load_onnx(path)
        x, c = graph.input("x", (2,)), graph.input("c", (), bool)
        graph.output("y", flow.cond(c, lambda x: model(x, c), ops.negative, model(x, c)))
        return graph

    save_text(path, BRANCH)
    assert_remembered(build, work)
    assert run(build(), x=ONES, c=True) == [8, 8]


def test_a_remembered_node_is_blamed_on_this_call(path):
    model, graph = df.load_onnx(save_text(path, BRANCH)), df.Graph()
    ports = graph.input("x", (2,)), graph.input("c", (), bool)
    model(*ports, name="first")
    y, line = model(*ports, name="second"), sys._getframe().f_lineno
    assert str(y.node) == f"node 'second/If/cond' ({__file__}:{line})"


def test_other_content_constants_or_types_are_translated_afresh(path):
    def made(gain, shape=(2,)):
        model = df.load_onnx(path, state={"total_out": "total"}, constants={"gain": gain})
        return graph_of(model, x=shape)

    save_accumulator(path, ("n",))
    assert run(made(2), x=ONES) == [2, 2]
    assert run(made(3), x=ONES) == [3, 3]
    assert made(3, (4,)).outputs["y"].shape == (4,)
    path.write_bytes(path.read_bytes().replace(b"Mul", b"Sub"))
    assert run(made(3), x=ONES) == [-2, -2]


def test_what_is_known_of_an_input_is_not_remembered(path):
    text = "g (float[6] x, int64[2] s) => (float[a, b] y) { y = Reshape(x, s) }"
    model, graph = df.load_onnx(save_text(path, text)), df.Graph()
    x, wide, tall = graph.input("x", (6,)), graph.input("w", (2, 3)), graph.input("t", (3, None))
    sizes = graph.input("s", (2,), "int64"), ops.shape(wide), ops.shape(tall), np.array([6, 1])
    shapes = [model(x, each).shape for each in sizes * 2]
    assert shapes == [(None, None), (2, 3), (3, 2), (6, 1)] * 2


def test_one_value_for_two_ports_is_not_remembered(path):
    text = "g (float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }"
    model, graph = df.load_onnx(save_text(path, text)), df.Graph()
    a, b = graph.input("a", (2,)), graph.input("b", (2,))
    graph.output("zero", model(a, a))
    graph.output("y", model(a, b))
    assert run(graph, a=3 * ONES, b=ONES) == [2, 2]


def test_new_external_data_is_read(path):
    def write(weights):
        ports = [port("x", (2,))], [port("y", (2,))]
        model = onnx.load(save_model(path, [node("Mul", "xw", "y")], *ports, {"w": weights}))
        path.with_name("weights").unlink(missing_ok=True)
        onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
        return path.read_bytes()

    content = write(2 * ONES)
    assert run(graph_of(df.load_onnx(path)), x=ONES) == [2, 2]
    assert write(5 * ONES) == content
    assert run(graph_of(df.load_onnx(path)), x=ONES) == [5, 5]


def test_a_model_stays_as_it_was_loaded_when_its_file_changes(path):
    df.load_onnx(save_text(path, BRANCH))
    model = df.load_onnx(path)
    path.write_bytes(b"")
    assert run(graph_of(model), x=ONES, c=True) == [2, 2]


def test_a_second_process_imports_neither_onnx_nor_the_code_generator():
    script = f"""
import sys, numpy as np, dataflow as df
graph = df.Graph()
model = df.load_onnx({str(packaged_silero())!r}, state="auto", constants={{"sr": 16000}})
graph.output("y", model(graph.input("x", (1, 576))))
made = df.compile(graph).run_static({{"x": [np.full((1, 576), 0.1)] * 3}})
print(np.array(made["y"]).tobytes().hex())
print(sorted({{"onnx", "dataflow.kernels.cpu.emit"}} & sys.modules.keys()))
"""
    command = [sys.executable, "-c", script]
    first, second = (subprocess.check_output(command, text=True).splitlines() for _ in range(2))
    assert first == [second[0], "['dataflow.kernels.cpu.emit', 'onnx']"]
    assert second[1] == "[]"
