"""Streaming cells against onnxruntime's layers."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import dataflow as df
from dataflow import flow, ops
from dataflow.program import plan_of
from tests.running import graph_of, listed

STEPS, BATCH, WIDTH, HIDDEN = 7, 2, 3, 5
GATES = {"lstm": 4, "gru": 3, "rnn": 1}


def normal(rng, *shape):
    return rng.normal(size=shape, scale=0.6).astype(np.float32)


def weights(rng, kind, width):
    rows = GATES[kind] * HIDDEN
    return normal(rng, rows, width), normal(rng, rows, HIDDEN), normal(rng, 2 * rows)


def layer(kind, x, w, r, bias, h0=None, **attributes):
    given = {"w": w, "r": r, "b": bias} | ({} if h0 is None else {"h0": h0})
    inputs = ["x", "w", "r", "b", *(() if h0 is None else ("", "h0"))]
    x_port, y_port = (helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in "xy")
    graph = helper.make_graph(
        [helper.make_node(kind.upper(), inputs, ["y"], hidden_size=HIDDEN, **attributes)],
        kind,
        [x_port],
        [y_port],
        [numpy_helper.from_array(array[None], name) for name, array in given.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0][:, 0]


def hidden(kind, *operands, **options):
    result = getattr(flow, kind)(*operands, **options)
    return result[0] if kind == "lstm" else result


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("kind", GATES)
def test_pop_cells_stack_agrees_with_onnxruntime(kind, layers, backend, run):
    rng = np.random.default_rng(layers)
    stack = [weights(rng, kind, width) for width in (WIDTH, HIDDEN)[:layers]]
    x = expected = normal(rng, 2 * STEPS, BATCH, WIDTH)
    for each in stack:
        expected = layer(kind, expected, *each)

    def build(sequence):
        token = flow.pop(sequence)
        for each in stack:
            token = hidden(kind, token, *each)
        return flow.stack(ops.relu(token) * 2 + token, STEPS)

    program = df.compile(graph_of(build, (STEPS, BATCH, WIDTH)), backend)
    got = np.concatenate(run(program, {"x": np.split(x, 2)})["y"])
    np.testing.assert_allclose(got, np.maximum(expected, 0) * 2 + expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "options"), [("lstm", {}), ("gru", {"linear_before_reset": 1}), ("rnn", {})]
)
def test_initial_state_single_bias_and_parameters(kind, options, backend):
    rng = np.random.default_rng(0)
    (w, r, bias), h0 = weights(rng, kind, WIDTH), normal(rng, 1, HIDDEN)
    bias[len(w) :] = 0
    x = normal(rng, STEPS, 1, WIDTH)
    graph = df.Graph()
    operands = graph.input("x", (WIDTH,)), graph.parameter("w", 0 * w), r.astype(float)
    graph.output("y", hidden(kind, *operands, bias[: len(w)], h0=h0[0], **options))
    got = df.compile(graph, backend).run_static({"x": list(x[:, 0])}, parameters={"w": w})["y"]
    np.testing.assert_allclose(got, layer(kind, x, w, r, bias, h0, **options)[:, 0], atol=1e-5)


def test_a_cells_outputs_are_its_memorize_nodes_and_it_is_one_region():
    graph = df.Graph()
    h, c = flow.lstm(graph.input("x", (WIDTH,)), *weights(np.random.default_rng(0), "lstm", WIDTH))
    graph.output("h", h)
    assert [(v.node.path, v.node.operator.name) for v in (h, c)] == [
        ("lstm/hidden", "memorize"),
        ("lstm/cell", "memorize"),
    ]
    assert len(plan_of(df.compile(graph)).units) == 1


def test_a_cell_in_a_scan_keeps_its_state_from_token_to_token(backend):
    def build(x):
        return flow.scan(
            lambda _, row: (None, flow.rnn(row, [[1]], [[1]], activation=abs)), None, x
        )[1]

    got = df.compile(graph_of(build, (2, 1)), backend).run_static({"x": [[[1], [2]]] * 2})
    assert listed(got) == {"y": [[[1], [3]], [[4], [6]]]}


@pytest.mark.parametrize(
    ("port", "wrong"), [("w", np.zeros((1, 20, 3))), ("r", np.zeros((5, 5))), ("bias", np.zeros(7))]
)
def test_wrong_weights_are_refused_and_leave_no_node(port, wrong):
    graph = df.Graph()
    given = {"w": np.zeros((20, 3)), "r": np.zeros((20, 5)), port: wrong}
    with pytest.raises(df.GraphError, match=rf"test_cells.py.* for {port}, got"):
        flow.lstm(graph.input("x", (3,)), **given)
    assert len(graph.nodes) == 1


def test_an_activation_is_a_function():
    with pytest.raises(df.GraphError, match="test_cells.py.*such as ops.relu, got 'relu'"):
        flow.rnn(df.Graph().input("x", (1,)), [[1]], [[1]], activation="relu")
