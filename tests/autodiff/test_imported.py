"""Imported operators that are several nodes have the gradient of the whole, at every point."""

import numpy as np
import pytest

import dataflow as df
from tests.autodiff.graphs import check, check_second
from tests.onnx.models import graph_of, save_text

NEAR = [-1.5, 0, 0.5]
FAR = [-800, *NEAR, 800]


def graph_for(call, shape, tmp_path):
    text = f"m (double{list(shape)} x) => (loss) <double two = {{2}}> {{ loss = {call} }}"
    return graph_of(df.load_onnx(save_text(tmp_path / "m.onnx", text, opset=22)))


@pytest.mark.parametrize(
    ("call", "x"),
    [
        ("Softplus(x)", FAR),
        ("Asinh(x)", FAR),
        ("Sinh(x)", NEAR),
        ("Cosh(x)", NEAR),
        ("Mod<fmod = 1>(x, two)", NEAR),
    ],
)
def test_smooth_functions_at_zero_and_far_out(call, x, tmp_path):
    graph, feeds = graph_for(call, [len(x)], tmp_path), {"x": [np.float64(x)]}
    check(graph, feeds)
    check_second(graph, feeds)


@pytest.mark.parametrize(
    ("call", "x", "expected"),
    [
        ("Elu(x)", [-200, 0, 200], [0, 1, 1]),
        ("Celu(x)", [-200, 0, 200], [0, 1, 1]),
        ("Selu<gamma = 2.0>(x)", [-200, 0, 200], [0, 2, 2]),
        ("Asinh(x)", [2.0**100], [2.0**-100]),
        ("GlobalLpPool(x)", [[[0, 0], [0, 2]]], [[[0, 0], [0, 1]]]),
        ("LpPool<kernel_shape = [1]>(x)", [[[0, 2]]], [[[0, 1]]]),
        ("LpNormalization(x)", [[0, 0], [0, 2]], [[1, 1], [0.5, 0]]),
    ],
)
def test_silence_and_large_inputs_give_no_nan(call, x, expected, tmp_path):
    text = f"m (float{list(np.shape(x))} x) => (loss) {{ loss = {call} }}"
    graph = graph_of(df.load_onnx(save_text(tmp_path / "m.onnx", text)))
    (found,) = df.gradients(df.compile(graph, "numpy"), {"x": [x]})["x"]
    np.testing.assert_allclose(found, expected, rtol=1e-6)
