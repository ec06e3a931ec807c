"""Expressions over symbols, against the same arithmetic on numbers."""

import itertools
import operator
import pickle
import random

import pytest

from dataflow.kernels.ir import sizes
from dataflow.kernels.ir.sizes import Varies, at_most, maximum, minimum, substitute, symbol

n, m = symbol("n"), symbol("m")
POINTS = list(itertools.product([0, 1, 2, 3, 7, 20], repeat=2))


def drawn(rng, depth):
    """An expression, and its plain value at each point."""
    if not depth or rng.random() < 0.15:
        number = rng.randint(-3, 5)
        return rng.choice(
            [(n, [a for a, _ in POINTS]), (m, [b for _, b in POINTS]), (number, [number] * 36)]
        )
    left, lefts = drawn(rng, depth - 1)
    if rng.random() < 0.3:
        function, by = rng.choice([operator.floordiv, operator.mod]), rng.choice([2, 3, 4, -2])
        return function(left, by), [function(each, by) for each in lefts]
    right, rights = drawn(rng, depth - 1)
    same = [(each, each) for each in (operator.add, operator.sub, operator.mul)]
    ours, plain = rng.choice([*same, (minimum, min), (maximum, max)])
    return ours(left, right), list(map(plain, lefts, rights))


def test_normal_forms_and_proofs_agree_with_numbers():
    rng, proved = random.Random(0), 0
    for _ in range(600):
        dim, expected = drawn(rng, 3)
        evaluate = sizes.evaluator(["n", "m"], [dim])
        assert [evaluate(point)[0] for point in POINTS] == expected, dim
        restored = sizes.from_json(sizes.to_json(dim))
        assert substitute(restored, {"n": 7, "m": 2}) == expected[POINTS.index((7, 2))]
        if at_most(0, dim):
            proved += 1
            assert min(expected) >= 0, dim
    assert proved > 200


def test_slices_are_pythons():
    ends = [None, -3, -1, 0, 1, 2, m, -m, m - 2]
    for start, stop, step in itertools.product(ends, ends, [1, 2, -1, -3]):
        evaluate = sizes.evaluator(["n", "m"], sizes.slice_of(n, slice(start, stop, step)))
        for a, b in POINTS:
            first, count, _ = evaluate((a, b))
            cut = slice(substitute(start, {"m": b}), substitute(stop, {"m": b}), step)
            assert range(first, first + count * step, step) == range(a)[cut]


def test_what_shapes_need_is_simplified():
    assert (576 * n * (n + m)) // (64 * n) == 9 * n + 9 * m
    assert ((n + 1) // 2 + 1) // 2 == (n + 3) // 4
    assert sizes.slice_of(n + m, slice(m, None)) == (m, n, 1)
    assert sizes.slice_of(maximum(n - 1, 0), slice(1, None))[1] == maximum(n - 2, 0)
    assert sizes.broadcast(minimum(m, n), n, 1) == n
    assert sizes.broadcast(sizes.broadcast(n, m), n) == sizes.broadcast(m, n)
    assert at_most(maximum(n - 1, 0) + minimum(n, 1), n)
    assert pickle.loads(pickle.dumps(n // 2 + m)) == n // 2 + m


def test_what_is_not_known_is_refused():
    assert n >= 0
    assert not n + 1 <= 0
    for unknown in (lambda: n > 0, lambda: range(n), lambda: min(n, m)):
        with pytest.raises(Varies):
            unknown()
