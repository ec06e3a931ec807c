"""What a choice leaves out adds nothing to a gradient, even where it is infinite or NaN."""

import numpy as np
import onnx
import pytest

import dataflow as df
from dataflow import ops
from tests.running import graph_of

traceable_exp = df.operator(shape=(2,), dtype="float32", gradient=lambda g, output: g * output)(
    lambda x: np.float32([np.inf, np.exp(x[1])])
)
opaque_exp = df.operator(shape=(), dtype="float32", gradient=lambda g: float(g) * np.inf)(
    lambda x: np.inf
)
E = float(np.e)

# Each is of z = w * [100, 1] at w = 1, and has the gradient of its sum for w.
CASES = {
    "softplus": (lambda z: ops.where(z > 20, z, ops.log1p(ops.exp(z))), 100 + E / (1 + E)),
    "quotient": (lambda z: ops.where(z > 20, 0, 1 / (z - 100)), -1 / 99**2),
    "root": (lambda z: ops.where(z > 20, z, ops.sqrt(2 - z)), 100 - 0.5),
    "power": (lambda z: ops.where(z > 20, 0, (2 - z) ** 1.5), -1.5),
    "minimum": (lambda z: ops.minimum(ops.exp(z), 10), E),
    "clip": (lambda z: ops.clip(ops.log(abs(z - 100)), 0, 9), -1 / 99),
    "index": (lambda z: ops.exp(z)[1], E),
    "min": (lambda z: ops.exp(z).min(), E),
    "own rule": (lambda z: ops.where(z > 20, 0, traceable_exp(z)), E),
    "rule that cannot be traced": (lambda z: ops.where(z[0] > 20, z[1], opaque_exp(z[0])), 1),
}


def program_of(loss, shape=(2,), weight=1.0):
    graph = df.Graph()
    graph.output("loss", loss(graph.input("x", shape), graph.parameter("w", weight)))
    return df.compile(graph, "numpy")


@pytest.mark.parametrize("case", CASES)
def test_what_is_not_chosen_adds_zero(case):
    function, expected = CASES[case]
    program, tape = program_of(lambda x, w: function(x * w).sum()), df.Tape()
    program.run_static({"x": [[100, 1]]}, tapes=[tape])
    for found in tape.backward(), df.gradients(program, {"x": [[100, 1]]}):
        assert found["w"] == pytest.approx(expected, rel=1e-5)
        assert np.isfinite(found["x"]).all()


def test_rows_with_missing_readings_add_nothing_to_a_weight():
    def loss(x, w):
        return ops.where(ops.isnan(x.sum(1, keepdims=True)), 0, ops.tanh(x @ w)).sum()

    rows, w = np.float32([[1, 2], [np.nan, 1], [0.5, -1]]), np.full((2, 3), 0.1, np.float32)
    with_gap, without = (
        df.gradients(program_of(loss, x.shape, w), {"x": [x]}, wrt="w") for x in (rows, rows[::2])
    )
    np.testing.assert_allclose(with_gap["w"], without["w"], rtol=1e-6)


def test_second_derivatives_pass_the_same_guard():
    program = program_of(lambda x, w: CASES["softplus"][0](x * w).sum())
    inner, outer = df.Tape(wrt="w"), df.Tape(wrt="w")
    program.run_static({"x": [[100, 1]]}, tapes=[inner, outer])
    inner.backward(tapes=[outer], keep=True)
    assert outer.backward("dloss/dw")["w"] == pytest.approx(E / (1 + E) ** 2, rel=1e-5)


@pytest.mark.parametrize(
    "function", [lambda z: ops.where(z > 20, ops.sqrt(-z), z), lambda z: ops.log((z - 1) ** 2)]
)
def test_a_nan_on_the_chosen_side_stays(function):
    program = program_of(lambda x, w: function(x * w).sum())
    assert np.isnan(df.gradients(program, {"x": [[100, 1]]})["w"])


MODEL = """
    <ir_version: 9, opset_import: ["" : 18]>
    model (float[1, 2] x) => (float[1, 2] y)
    <float[2] scale = {1, 1}, float[2] bias = {0, 0}, float[2] mean = {0, 0},
     float[2] variance = {0.01, 0.01}, double two = {2}, float root = {0.7}, float tiny = {1e-9}> {
        normal = BatchNormalization(x, scale, bias, mean, variance)
        exponent = Cast <to = 1> (two)
        square = Pow(normal, exponent)
        positive = Add(square, tiny)
        y = Pow(positive, root)
    }
"""


def test_training_every_weight_of_a_model_gives_no_nan(tmp_path):
    onnx.save(onnx.parser.parse_model(MODEL), path := tmp_path / "model.onnx")
    feeds = {"x": [[[-0.03, 0.02]]]}
    graph = graph_of(df.load_onnx(path, trainable="*"), (1, 2))
    assert set(graph.parameters) == {"scale", "bias", "mean", "root"}
    program = df.compile(graph, "numpy")
    found = df.gradients(program, feeds, "y", list(graph.parameters))
    tuned = df.Adam(graph.defaults, 0.05).step(found)
    assert np.isfinite(program.run_static(feeds, parameters=tuned)["y"]).all()
    named = df.compile(graph_of(df.load_onnx(path, trainable=["two"]), (1, 2)), "numpy")
    expected = 0.7 * 0.2**1.4 * np.log(0.2)  # from the positive base alone
    assert df.gradients(named, feeds, "y", "two")["two"] == pytest.approx(expected, rel=1e-2)
