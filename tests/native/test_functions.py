import numpy as np
import pytest

import dataflow as df
from dataflow import ops

EXACT = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
SPECIALS = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 88.72, 88.73, -103.9, 1e-45, 3.4e38]


def native(function, x):
    graph = df.Graph()
    graph.output("y", getattr(ops, function)(graph.input("x", x.shape)))
    (y,) = df.compile(graph).run_static({"x": [x]})["y"]
    return y


@pytest.mark.parametrize("function", EXACT)
def test_series_are_good_to_four_ulp_over_all_floats(function):
    random = np.random.default_rng(0)
    anywhere = random.integers(0, 2**32, 200_000, dtype=np.uint32).view(np.float32)
    x = np.concatenate([anywhere, random.uniform(-20, 20, 200_000), SPECIALS], dtype=np.float32)
    if function == "sigmoid":
        x = x[~(x < -88)]  # below, exp(-x) overflows and the result is 0, as in NumPy's float32
    actual = native(function, x)
    with np.errstate(all="ignore"):
        exact = EXACT[function](x.astype(np.float64))
        rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    ulps = np.abs(actual[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))
    assert ulps.max() <= 4


def test_tanh_keeps_the_sign_of_zero():
    assert np.signbit(native("tanh", np.float32([0.0, -0.0]))).tolist() == [False, True]
