"""Every array operator's rule, and the rule of that rule, against float64 finite differences."""

import itertools
import re

import numpy as np
import pytest

import dataflow as df
from dataflow import ops
from dataflow.graph.registry import OPERATORS
from dataflow.ops.scatter import scatter
from dataflow.ops.shape import along
from tests.autodiff.graphs import check, check_second, noise

SMOOTH = "negative positive abs absolute square exp expm1 tanh sin cos arctan erf relu sigmoid"
STEPS = "rint trunc floor ceil sign zeros_like ones_like"
BINARY = "add subtract multiply divide floor_divide remainder power maximum minimum"
WHOLE_RESULTS = """all any argmax argmin bitwise_and bitwise_or bitwise_xor equal greater
    greater_equal invert isfinite isnan left_shift less less_equal logical_and logical_not
    logical_or logical_xor not_equal right_shift shape size"""
PAIRS = ["x(2, 3), x(2, 3)", "x(2, 1, 3), x(4, 1)", "x(), x(3)", "x(3), 0.7", "2, x(3)"]
PRODUCTS = "3:3 3:3,2 2,3:3 2,3:3,4 2,2,3:3,4 2,3:2,3,4 2,1,2,3:3,3,2 3:2,3,4 2,2,3:3 0,3:3,2"
KEYS = (
    "1 | -1, ::2 | None, ..., 1:3 | ::-1, 2 | [0, 2, 0] | :, [[1, 1], [-1, 0]] | 1, None, [2, 2] "
    "| i(4) | ..., i() | 3:"
)
CASES = [
    *(f"ops.{f}(x(2, 3))" for f in f"{SMOOTH} {STEPS} identity".split()),
    *(f"ops.{f}(p(2, 3))" for f in ["sqrt", "reciprocal", "log", "log10", "log1p"]),
    *(
        f"ops.{f}({pair.replace('x', 'p') if f in ('power', 'divide') else pair})"
        for f in BINARY.split()
        for pair in PAIRS
    ),
    "x(4) ** 3 + x(4) ** 2 + x(4) ** 1 + x(4) ** 0 + x(4) ** i(4)",
    "ops.where(x(3) > 0, x(2, 3), x())",
    "ops.clip(x(9), -0.5, 0.5) + ops.clip(x(9), x(9), x(9)) + ops.clip(x(9), max=x())",
    "ops.astype(x(3), 'float64') * ops.astype(x(3) * 3, 'int32')",
    "along(x(3), x(2))",
    *(
        f"ops.{f}(x(2, 3, 2), {how})"
        for f in ["sum", "mean", "prod", "max", "min"]
        for how in ["None", "1", "(2, 0), keepdims=True", "()"]
    ),
    "ops.prod(x(5) * np.array([1, 0, 1, 1, 1.0])) + ops.sum(x()) + ops.sum(x(0, 2))",
    *(f"ops.softmax(x(2, 3), {axis})" for axis in [-1, 0, None]),
    *("ops.matmul(x({}), x({}))".format(*pair.split(":")) for pair in PRODUCTS.split()),
    "ops.reshape(x(2, 3), (3, -1))",
    "ops.squeeze(ops.expand_dims(x(2, 1), (0, 2)), 3)",
    "ops.transpose(x(2, 3, 2), (1, -1, 0))",
    "ops.swapaxes(x(2, 3, 2).T, 0, 1)",
    "ops.broadcast_to(x(3, 1), (2, 3, 4))",
    "ops.flip(x(2, 3), 1) + ops.flip(x(2, 3))",
    *(f"x(3, 4)[{key}]" for key in KEYS.split("|")),
    "ops.take(x(3, 4), [[1, 1], [3, -1]], -1) + ops.take(x(2, 2), i(2))",
    "ops.concatenate([x(2, 1), np.ones((2, 2)), x(2, 0), x(2, 3)], -1)",
    "ops.stack([x(2), x(2), np.ones(2)], 1)",
    "ops.split(x(2, 6), 3, 1)[1] + ops.split(x(5), [1, 3])[2]",
    *(
        f"ops.pad(x(2, 3), [(1, 0), (2, 5)], {m!r})"
        for m in ["constant", "reflect", "edge", "wrap"]
    ),
    *(
        f"scatter(x(3, 2), {rows}, x(4, 2), {combine!r})"
        for rows in ["np.array([1, -2, 0, 1])", "i(4)"]
        for combine in [None, "add", "multiply", "maximum", "minimum"]
    ),
    *(f"ops.rfft(x(2, {size}), {n})" for size in [5, 6] for n in [None, 4, 9]),
    *(f"ops.{f}(x(4, 2), {n})" for f in ["irfft", "fft", "ifft"] for n in [None, 3, 8, 9]),
    "ops.solve(x(2, 1, 3, 3) + 4 * np.eye(3), x(2, 3, 1))",
    "ops.solve(x(2, 2, 2) + 4 * np.eye(2), x(2)) + ops.inv(x(2, 2) + 4 * np.eye(2))",
    "ops.cholesky(x(3, 3) + 9 * np.eye(3))",
    "np.linalg.det(x(2, 2)) + np.linalg.slogdet(x(2, 2))[1]",
    "ops.norm(x(2, 3)) + ops.norm(x(3), 3) + ops.arctan2(x(3), x(2, 1))",
    "ops.einsum('iij,...k,j->...i', x(2, 2, 3), x(2, 2), x(1))",
    "ops.cumsum(x(2, 3), 1) + ops.cumprod(x(3) * np.array([1, 0, 1.0])) + ops.cumprod(x(2, 3), 0)",
    "np.maximum.accumulate(x(5)) + np.sort(x(5)) + x(5).at[i(2)].set(x(2))",
    *(
        f"np.{f}(x(3) / 9)"
        for f in ["tan", "arcsin", "arccos", "sinh", "cosh", "arcsinh", "arctanh", "cbrt", "exp2"]
    ),
    "np.arccosh(p(3) + 1) + np.log2(p(3)) + np.fabs(x(3)) + np.deg2rad(x(3)) + np.degrees(x(3))",
    *(f"np.{f}(x(3), x(2, 1))" for f in ["hypot", "fmod", "logaddexp", "copysign", "fmax", "fmin"]),
    "ops.conv(x(2, 3, 7), x(4, 3, 3), x(4))",
    "ops.conv(x(1, 4, 9), x(6, 2, 2), strides=[3], pads=[(2, 1)], dilations=[2], groups=2)",
    "ops.conv(x(2, 2, 4, 5), x(2, 1, 2, 3), x(2), strides=[1, 2], pads=[(0, 1), (1, 1)], groups=2)",
]


def graph_of(case, *, varying=False):
    """In a case, `x(*shape)` is an input, `p` a positive one, and `i` one of indices below 3."""
    graph, feeds, numbers = df.Graph(), {}, itertools.count()

    def port(convert):
        def add(*shape):
            name, dims = f"in{(n := next(numbers))}", [None] * len(shape) if varying else shape
            feeds[name] = [np.asarray(convert(noise(*shape, seed=n + k))) for k in (0, 50)]
            return graph.input(name, dims, feeds[name][0].dtype)

        return add

    ports = {
        "x": port(lambda x: x),
        "p": port(lambda x: abs(x) + 0.5),
        "i": port(lambda x: (abs(x) * 100).astype(int) % 3),
    }
    result = eval(case, {"ops": ops, "np": np, "scatter": scatter, "along": along, **ports})
    graph.output("loss", ops.sin(result))
    return graph, feeds


@pytest.mark.parametrize("case", CASES)
def test_first_and_second_derivatives(case):
    check(*graph_of(case))
    check_second(*graph_of(case))


@pytest.mark.parametrize("case", CASES[::7])
def test_where_every_size_varies(case):
    check(*graph_of(case, varying=True))


def test_every_operator_has_a_rule_or_needs_none():
    assert df.load  # its module registers every operator
    whole = set(WHOLE_RESULTS.split())
    others = [
        "constant",
        "input",
        "parameter",
        "interrupt",
        "decode_pcm",
        "encode_pcm",
        "argsort",
        "seed",
    ]
    others += ["speech_segments", "time_window", "unbatch", "commit_gate"]
    lacking = {n for n, each in OPERATORS.items() if not (each.gradient or each.has_bodies)}
    assert lacking == {*whole, *others}
    assert set(ops.__all__) - set(re.findall(r"ops\.(\w+)", str(CASES))) == {
        *whole,
        "stop_gradient",
    }


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (ops.relu, [0, 1], [0, 1]),
        (ops.absolute, [0, -1], [0, -1]),
        (ops.sqrt, [0, 4], [0, 0.25]),
        (lambda x: x**0.5 + x**0.25, [0, 1], [0, 0.75]),
        (lambda x: ops.maximum(x, 1), [1, 2], [0.5, 1]),
        (ops.max, [2, 2, 1], [0.5, 0.5, 0]),
        (lambda x: ops.clip(x, 0, 1), [0, 1, 2], [1, 1, 0]),
        (ops.prod, [0, 2, 3], [6, 0, 0]),
        (lambda x: x**0 + x**2 + 0**x, [0, 1], [0, 2]),
        (lambda x: scatter(x[:1], [0, 0], x[1:], "multiply"), [2, 0, 3], [0, 6, 0]),
        (lambda x: x * ops.stop_gradient(x), [2, 3], [2, 3]),
    ],
)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_at_kinks_and_zeros(function, x, expected, dtype):
    graph = df.Graph()
    graph.output("loss", function(graph.input("x", len(x), dtype)))
    (found,) = df.gradients(df.compile(graph), {"x": [x]})["x"]
    np.testing.assert_array_equal(found, np.array(expected, dtype), strict=True)


def test_a_gradient_has_the_dtype_of_what_it_is_for():
    graph = df.Graph()
    x, w = graph.input("x", 2, "float32"), graph.parameter("w", np.array([3.0, 4]))
    graph.output("loss", (x * w).astype("float16"))
    found = df.gradients(df.compile(graph, "numpy"), {"x": [[1, 2]]})
    np.testing.assert_array_equal(found["x"][0], np.float32([3, 4]), strict=True)
    np.testing.assert_array_equal(found["w"], np.float64([1, 2]), strict=True)
