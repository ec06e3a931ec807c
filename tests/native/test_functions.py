import math

import numpy as np
import pytest

import dataflow as df
from dataflow import ops
from tests.running import graph_of

EXACT = {
    "exp": np.exp,
    "log": np.log,
    "log10": np.log10,
    "log1p": np.log1p,
    "expm1": np.expm1,
    "sin": np.sin,
    "cos": np.cos,
    "arctan": np.arctan,
    "erf": np.vectorize(math.erf),
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
SPECIALS = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 88.72, 88.73, -103.9, 1e-45, 3.4e38]


def anywhere(count):
    return np.random.default_rng(0).integers(0, 2**32, count, dtype=np.uint32).view(np.float32)


def native(function, x):
    graph = df.Graph()
    graph.output("y", getattr(ops, function)(graph.input("x", x.shape, x.dtype)))
    (y,) = df.compile(graph).run_static({"x": [x]})["y"]
    return y


@pytest.mark.parametrize("function", EXACT)
def test_series_are_good_to_four_ulp_over_all_floats(function):
    random = np.random.default_rng(0)
    x = np.concatenate([anywhere(200_000), random.uniform(-20, 20, 200_000), SPECIALS], dtype="f")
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


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="there is no wider float to judge")
@pytest.mark.parametrize("function", sorted(EXACT.keys() - {"erf", "log10"}))
def test_in_float64_too(function):
    random = np.random.default_rng(0)
    edges = [*SPECIALS, 709.78, 709.79, -745.1, 5e-324, 1.7e308, *(np.pi / 2 * np.arange(99))]
    x = np.concatenate([anywhere(40_000).view("f8"), random.uniform(-20, 20, 20_000), edges])
    x = np.concatenate([x, np.exp(random.uniform(-40, 31, 20_000)), random.uniform(-760, 720, 999)])
    if function == "sigmoid":
        x = x[~(x < -708)]
    actual = native(function, x)
    with np.errstate(all="ignore"):
        exact = EXACT[function](x.astype(np.longdouble))
        rounded = exact.astype(np.float64)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    is_wrapped = (abs(x) > 2**44) & (function in ("sin", "cos"))
    allowed = np.where(is_wrapped, 1e-14, 4 * np.spacing(np.abs(np.where(finite, rounded, 0))))
    assert (np.abs(actual[finite] - exact[finite]) / allowed[finite]).max() <= 1


@pytest.mark.parametrize("function", ["tanh", "sin", "arctan", "erf", "expm1", "log1p"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_sign_of_zero_is_kept(function, dtype):
    assert np.signbit(native(function, dtype([0.0, -0.0]))).tolist() == [False, True]


def test_sine_and_cosine_of_the_float32_nearest_to_a_multiple_of_half_pi():
    x = np.float32([16367173 * 2.0**72, 2.0**44, np.nextafter(np.float32(2**44), np.inf)])
    for name in "sin", "cos":
        np.testing.assert_allclose(native(name, x), EXACT[name](x.astype(np.float64)), rtol=5e-7)


@pytest.mark.parametrize("exponent", [-9, -2, -0.5, 0, 1 / 3, 1.5, 3, 100, np.inf])
def test_powers_of_large_tiny_and_special_numbers(exponent):
    x = np.concatenate([anywhere(2000), SPECIALS], dtype=np.float32)
    program = df.compile(graph_of(lambda x: x**exponent, x.shape))
    with np.errstate(all="ignore"):
        exact = np.power(x.astype(np.float64), np.full(x.shape, np.float32(exponent), np.float64))
        expected = exact.astype(np.float32)
    np.testing.assert_allclose(program.run_static({"x": [x]})["y"][0], expected, 2e-5, 1e-44)
