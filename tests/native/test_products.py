"""Each way that a product is done gives NumPy's values, and the same bits at any vector width."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from dataflow.kernels.ir.instructions import Product
from tests.native.harness import at_every_width, kernel_of, normal, routine_of


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 7, 130), (3, 20, 24), (4, 5, 60), (11, 9, 5), (33, 16, 16), (7, 70, 1), (1, 45, 9)],
)
def test_weights_on_either_side_or_none(rows, depth, columns):
    x, y = normal(0, rows, depth), normal(1, depth, columns)

    def write(b, left, right, flipped):
        pairs = (left, b.constant(y)), (b.constant(x), right), (left, right)
        return [b.matmul(*pair) for pair in (*pairs, (left, flipped.transpose()))]

    for result in at_every_width(write, x, y, y.T.copy()):
        assert_close(result, x @ y)


@pytest.mark.parametrize("filters", [1, 2, 4])
def test_a_few_long_filters_over_groups(filters):
    x, taps = normal(0, 3, 2, 90), normal(1, 3, 40, filters)

    def write(b, x):
        return [b.contract(x.windows(-1, 40), b.constant(taps), batch=1)]

    (result,) = at_every_width(write, x)
    assert_close(result, sliding_window_view(x, 40, -1) @ taps[:, None])


def mirrored(length, start, odd):
    weights, count = normal(1, length, len(odd)), (length - start) // 2
    weights[: -count - 1 : -1] = weights[start : start + count] * np.where(odd, -1, 1)
    weights[:, 5] = 0
    return weights


@pytest.mark.parametrize(
    ("length", "start", "odd"),
    [
        (64, 1, [False] * 33 + [True] * 33),
        (65, 0, [True] * 64),
        (66, 0, [False, True] * 40),
        (67, 1, [False] * 64),
    ],
)
@pytest.mark.parametrize("is_exact", [True, False])
def test_weights_that_mirror_themselves_take_half_the_work(length, start, odd, is_exact):
    x, weights = normal(0, 3, length), mirrored(length, start, odd)
    weights[9, 9] += 0 if is_exact else 1

    def write(b, x):
        return [b.matmul(x, b.constant(weights))]

    assert_close(*at_every_width(write, x), x @ weights)
    products = [each for each in routine_of(write, x).instructions if isinstance(each, Product)]
    work = sum(each.operands[1].size for each in products) / weights.size
    assert work < 0.52 if is_exact else work == 1


@pytest.mark.parametrize("shape", [(4, 4), (16, 33), (5, 70), (37, 19)])
def test_operands_that_lie_across_each_other(shape):
    x, y, bias = normal(0, *shape), normal(1, *shape[::-1]), normal(2, *shape[::-1])

    def write(b, x, y):
        total = b.map("add", b.map("add", x, y.transpose()), b.constant(bias).transpose())
        return [total, b.map("multiply", b.map("subtract", x, x[::-1]), x).transpose()]

    total, turned = at_every_width(write, x, y)
    np.testing.assert_array_equal(total, x + y.T + bias.T)
    np.testing.assert_array_equal(turned, ((x - x[::-1]) * x).T)


def test_weights_that_are_used_again_are_held_once():
    weights = normal(1, 64, 64)

    def write(b, x):
        for _ in range(10):
            x = b.matmul(x, b.constant(weights))
        return [x]

    assert kernel_of(routine_of(write, normal(0, 64)))._constants.nbytes < 1.5 * weights.nbytes
