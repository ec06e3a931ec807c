"""A quick sample of the comparison with onnxruntime, and the faults that it has found."""

import numpy as np
import onnx
import pytest

import dataflow as df
from dataflow.onnx.translate.walk import is_supported
from tests.onnx.conformance import RANDOM_OPERATORS
from tests.onnx.differential.cases import CASES
from tests.onnx.differential.compare import compare
from tests.onnx.differential.drawing import NEWEST_OPSET
from tests.onnx.models import graph_of, save_text, session


def test_every_operator_that_onnxruntime_may_have_is_drawn():
    schemas = [each for each in onnx.defs.get_all_schemas() if not each.domain]
    names = {s.name for s in schemas if is_supported(s) and onnx.defs.has(s.name, NEWEST_OPSET)}
    assert names - set(CASES) == set(RANDOM_OPERATORS)  # each runtime draws its own numbers


@pytest.mark.parametrize("operator", sorted(CASES))
def test_random_calls(operator):
    """Compiling costs the most, so only every third operator goes to machine code here."""
    compare(operator, 0, ["numpy"])
    compare(operator, 1, ["numpy" if sorted(CASES).index(operator) % 3 else "native"])


@pytest.mark.parametrize("operator", sorted(CASES))
def test_random_calls_of_sizes_that_vary(operator):
    compare(operator, 2, ["native" if sorted(CASES).index(operator) % 6 == 1 else "numpy"], True)


RAMP = np.arange(30, dtype=np.float32).reshape(1, 1, 30)
NEAREST = 'mode = "nearest", coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'
HOLED = np.float32([[[1, np.inf, 2]]])
FOUND = [
    *(
        (f'<float[3] s = {{1, 1, {scale}}}> {{ y = Resize<{NEAREST}>(x, "", s) }}', RAMP)
        for scale in (0.2, 1 / 3, 0.8, 1.2, 1.01)
    ),
    (
        '<float[2] s = {1, 2}> { y = Resize<mode = "linear">(x, "", s) }',
        np.int32([[-9, 0, 7, 7, 2]]),
    ),
    ("<float[1, 1, 3] w = {1, 2, 3}> { y = ConvTranspose<strides = [2]>(x, w) }", HOLED),
    (
        "<float[1, 1, 2] w = {1, 2}> { y = ConvTranspose<strides = [4], dilations = [3]>(x, w) }",
        HOLED,
    ),
    ('<float[1, 1, 3] w = {1, 2, 3}> { y = Conv<auto_pad = "">(x, w) }', RAMP),
    (
        """<int64[1] a = {3}, int64[1] b = {2147483647}, int64[1] back = {-1}> {
        y = Slice(x, a, b, back, back) }""",
        RAMP,
    ),
    ("<float low = {0}> { y = Clip(x, low) }", HOLED),
    ("<int64[4] n = {-1, -2, -3, 2}> { y = Pow(x, n) }", np.int64([2, 1, -1, -3])),
    ("{ y = Shrink<lambd = 1.5, bias = 1.5>(x) }", np.int32([-3, -1, 0, 2, 3])),
    ("{ y = ReduceMean(x) }", np.zeros((2, 0), np.float32)),
    ("{ y = Hardmax(x) }", np.zeros((2, 0), np.float32)),
    ("{ q, y, zero = DynamicQuantizeLinear(x) }", np.zeros(0, np.float32)),
    ("<int64[1] k = {0}> { y, places = TopK(x, k) }", RAMP),
    ("<int64[4] n = {1, 1, 1, 3}> { y = AffineGrid(x, n) }", RAMP[..., :6].reshape(1, 2, 3)),
    ('<string[1] labels = {"a"}> { y = Neg(x) }', RAMP),
    (
        """<float[1, 1, 1] w = {1}, int32[2] n = {3, 0}, float[1, 2, 1] h = {0.5, 0.5}> {
        steps, y = RNN<hidden_size = 1>(x, w, w, "", n, h) }""",
        RAMP[..., :6].reshape(3, 2, 1),
    ),
]


def result(tmp_path, body, x, backend):
    element = "float" if x.dtype.kind == "f" else x.dtype.name
    path = save_text(tmp_path / "m.onnx", f"m ({element}{list(x.shape)} x) => (y) {body}", 20)
    return path, df.compile(graph_of(df.load_onnx(path)), backend).run_static({"x": [x]})["y"][0]


@pytest.mark.parametrize(("body", "x"), FOUND, ids=range(len(FOUND)))
def test_what_it_has_found(body, x, backend, tmp_path):
    path, y = result(tmp_path, body, x, backend)
    np.testing.assert_allclose(y, session(path).run(None, {"x": x})[0], atol=1e-6, strict=True)


def test_a_variance_far_from_zero(backend, tmp_path):
    x = np.random.default_rng(0).normal(1000, 1, (2, 1, 4, 4)).astype(np.float32)
    _, y = result(tmp_path, "{ y = MeanVarianceNormalization(x) }", x, backend)
    np.testing.assert_allclose(y, (x - x.mean(dtype=float)) / x.std(dtype=float), atol=1e-3)
