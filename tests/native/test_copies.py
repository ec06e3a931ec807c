"""Routing and rings change what is copied, and never a value."""

import numpy as np
import pytest

from dataflow.kernels.cpu.scheduling import schedule
from dataflow.kernels.ir.builder import Builder
from dataflow.kernels.ir.instructions import State
from tests.native.harness import evaluate, kernel_of, normal, routine_of


class Plain:
    """The builder's rearranging methods, on NumPy's arrays."""

    concatenate, take, pad = map(staticmethod, (np.concatenate, np.take, np.pad))
    reshape = staticmethod(np.reshape)

    @staticmethod
    def map(function, *operands):
        return getattr(np, function)(*operands)


def rearranged(b, x, seed):
    random, pool = np.random.default_rng(seed), [x]

    def sliced(y):
        starts = [random.integers((size + 1) // 2) for size in y.shape]
        return y[tuple(slice(start, None, random.choice([1, 1, 2, -1])) for start in starts)]

    def joined(y):
        axis, other = random.integers(3), pool[random.integers(len(pool))]
        common = [slice(min(pair)) for pair in zip(y.shape, other.shape, strict=True)]
        common[axis] = slice(None)
        return b.concatenate([y[tuple(common)], other[tuple(common)]], axis)

    moves = [
        sliced,
        joined,
        joined,
        lambda y: y.transpose(random.permutation(3).tolist()),
        lambda y: b.pad(y, random.integers(3, size=(3, 2)).tolist()),
        lambda y: b.reshape(y, y.shape[::-1]),
        lambda y: b.take(y, random.integers(y.shape[1], size=random.integers(1, 9)), 1),
        lambda y: b.map("negative", y),
    ]
    for _ in range(10):
        pool.append(moves[random.integers(len(moves))](pool[-random.integers(1, 3) % len(pool)]))
    return [pool[-1], b.map("absolute", sliced(pool[-2]))]


@pytest.mark.parametrize("seed", range(40))
def test_chains_of_copies_give_what_numpy_gives(seed):
    x = normal(seed, 5, 9, 12)
    results = evaluate(lambda b, x: rearranged(b, x, seed), x)
    for ours, theirs in zip(results, rearranged(Plain, x, seed), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_an_array_that_is_patched_again_and_again_is_copied_once():
    def write(b, x, patch):
        for row in range(0, 12, 4):
            x = b.concatenate([x[:row], patch, x[row + 1 :]])
        return [x]

    steps = schedule(routine_of(write, normal(0, 12, 50), normal(1, 1, 50))).before
    assert sum(step.result.size for step in steps) == 12 * 50


def newest_last(b, cache, x):
    return b.concatenate([cache[:, 1:], x], 1), cache[:, ::5]


def newest_first(b, cache, x):
    return b.concatenate([x, b.map("negative", x), cache[:, :-2]], 1), cache[:, -3:]


def two_caches_and_a_total(b, cache, x):
    total = b.map("add", cache[:, 4:5], cache[:, :1])
    return b.concatenate([cache[:, 1:4], x, total, cache[:, 6:], cache[:, :1]], 1), total


def uneven_shift(b, cache, x):
    return b.concatenate([cache[:, 5:], *[x] * 5], 1), cache


def rotation(b, cache, x):
    return b.concatenate([cache[:, 1:], cache[:, :1]], 1), b.map("add", cache[:, :1], x)


@pytest.mark.parametrize(
    ("update", "lengths"),
    [
        (newest_last, [12]),
        (newest_first, [6]),
        (two_caches_and_a_total, [1, 4, 7]),
        (uneven_shift, [1]),
        (rotation, [12]),
    ],
)
def test_a_shifted_cache_is_a_ring_that_reads_and_writes_as_the_plain_array(update, lengths):
    cache, tokens = normal(0, 8, 12, 25), list(normal(1, 30, 8, 1, 25))
    builder = Builder()
    previous, x = (builder.placeholder(each.shape, "float32") for each in (cache, tokens[0]))
    fed, output = update(builder, previous, x)
    kernel = kernel_of(builder.finish([x], [output], states=[State(previous, fed, 1)]))
    assert sorted(ring.shape[0] for ring in kernel.layout.lane.rings) == lengths
    lanes = [kernel.new_lane(), kernel.new_lane()]
    kernel.run(lanes[1:], [[tokens[:5]]])  # so that the two lanes' rings are out of step
    lanes[0].set_state(0, [cache])
    for turn, start in enumerate(range(0, 30, 10)):
        lane, other = lanes[turn % 2], lanes[1 - turn % 2]
        ((outputs,),) = kernel.run([lane], [[tokens[start : start + 10]]])
        for token, actual in zip(tokens[start:], outputs, strict=False):
            cache, expected = update(Plain, cache, token)
            np.testing.assert_array_equal(actual, expected)
        np.testing.assert_array_equal(lane.get_state(0), [cache])
        other.set_state(0, lane.get_state(0))
