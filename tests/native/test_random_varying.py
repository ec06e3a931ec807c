"""Random routines over sizes that vary. Run as a module with two seeds, it tries those between.

Each gives NumPy's values, and after the passes every view still lies within its buffer.
"""

import sys

import numpy as np
import pytest

from dataflow.kernels.cpu.scheduling import schedule
from dataflow.kernels.ir.builder import Builder
from dataflow.kernels.ir.instructions import POSITIONS, Product
from dataflow.kernels.ir.sizes import substitute, symbol
from dataflow.kernels.passes.steps import FusedProduct, Tiled
from tests.native.harness import WIDTHS, kernel_of, normal

SHAPES = [(2, "n", 6), (2, "m", 6), (1, "n", "m")]
SIZES = [(0, 0), (1, 1), (0, 2), (3, 0), (1, 5), (2, 1), (4, 4), (19, 7), (30, 67)]


class Plain:
    """The builder's methods, on NumPy's arrays."""

    concatenate, pad, reshape = map(staticmethod, (np.concatenate, np.pad, np.reshape))
    matmul, constant, broadcast = map(staticmethod, (np.matmul, np.asarray, np.broadcast_to))

    def map(self, function, *operands):
        return getattr(np, function)(*operands)

    def reduce(self, function, x, axes, keepdims, may_be_empty):
        first = {"initial": -np.inf} if function == "max" else {}
        return getattr(np, function)(x, tuple(axes), keepdims=keepdims, **first)

    def index(self, x, key):
        return x[tuple(key)]


def program(b, inputs, seed, shapes):
    """`shapes` has each value's symbolic shape, so that both sides make the same choices."""
    random, pool = np.random.default_rng(seed), list(inputs)

    def choose(options):
        return options[random.integers(len(options))]

    def partner(fits):
        return pool[choose([n for n in range(len(pool)) if fits(shapes[n])])]

    def sliced(x, shape):
        key = [slice(None)] * 3
        ends = [None, None, 1, 2, -1, -3, inputs[1].shape[1]]
        key[random.integers(3)] = slice(choose(ends), choose(ends), choose([1, 1, 1, 2, -1]))
        return x[tuple(key)]

    def joined(x, shape):
        axis = int(random.integers(3))
        other = partner(lambda s: all(s[n] == shape[n] for n in range(3) if n != axis))
        return b.concatenate([x, other], axis)

    def added(x, shape):
        other = partner(lambda s: all(a in (1, c) for a, c in zip(s, shape, strict=True)))
        return b.map(choose(["add", "subtract"]), x, other)

    def multiplied(x, shape):
        other = partner(lambda s: s[0] in (1, shape[0]) and s[2] == shape[2])
        return b.map("tanh", b.matmul(x, other.transpose((0, 2, 1))))

    def attended(x, shape):
        other = partner(lambda s: s[0] in (1, shape[0]) and s[2] == shape[2])
        scores = b.map("tanh", b.matmul(x, other.transpose((0, 2, 1))))
        mean = b.map("tanh", b.reduce("sum", scores, [2], True, may_be_empty=True))
        return b.map("tanh", b.matmul(b.map("subtract", scores, mean), other))

    def dense(x, shape):
        if not isinstance(shape[2], int):
            return x
        weights = b.constant(normal(seed, shape[2], choose([1, 3, 6, 50])))
        return b.map("tanh", b.matmul(x, weights))

    def folded(x, shape):
        axes = choose([[0], [1], [2], [1, 2]])
        return b.map("tanh", b.reduce(choose(["sum", "max"]), x, axes, True, may_be_empty=True))

    def repeated(x, shape):
        count, *rest = x.shape
        return b.reshape(b.broadcast(x[:, None], (count, 2, *rest)), (2 * count, *rest))

    moves = [
        *(sliced, sliced, joined, added, added, multiplied, attended, dense, folded, repeated),
        lambda x, _: x.transpose(random.permutation(3).tolist()),
        lambda x, _: b.pad(x, random.integers(3, size=(3, 2)).tolist()),
        lambda x, _: b.reshape(x, (1, x.shape[0] * x.shape[1], x.shape[2])),
        lambda x, _: b.index(b.pad(x, [(0, 0), (1, 0), (0, 0)]), [slice(None), -1, None]),
    ]
    for _ in range(7):
        number = len(pool) - 1 - int(random.integers(3))
        pool.append(choose(moves)(pool[number], shapes[number]))
        shapes[len(pool) - 1 :] = shapes[len(pool) - 1 :] or [pool[-1].shape]
    return [pool[-1], sliced(pool[-2], None)]


def check_views(steps, sizes):
    for step in steps:
        if isinstance(step, Tiled):
            for index in range(substitute(step.count, sizes)):
                check_views(step.body, sizes | {step.index: index})
            continue
        views = [*step.operands, *step.results]
        sums = step.product.result if isinstance(step, FusedProduct) else step.results[0]
        if isinstance(step, Product | FusedProduct) and not substitute(sums.size, sizes):
            continue
        for view in views:
            shape, strides = ([substitute(n, sizes) for n in x] for x in (view.shape, view.strides))
            assert min(shape, default=0) >= 0
            if all(shape) and view.buffer is not POSITIONS:
                reaches = np.multiply(np.subtract(shape, 1), strides)
                start = substitute(view.offset, sizes)
                assert start + reaches.clip(max=0).sum() >= 0
                assert start + reaches.clip(min=0).sum() < substitute(view.buffer.size, sizes)


@pytest.mark.parametrize("seed", range(12))
def test_random_routines(seed):
    builder = Builder()
    shapes = [tuple(symbol(n) if isinstance(n, str) else n for n in shape) for shape in SHAPES]
    inputs = [builder.placeholder(shape, "float32") for shape in shapes]
    routine = builder.finish(inputs, program(builder, inputs, seed, shapes))
    kernel, steps = kernel_of(routine, WIDTHS[seed % 3]), schedule(routine).before
    for n, m in SIZES:
        sizes = {"n": n, "m": m, "workers": 2, "#worker": 1}
        check_views(steps, sizes)
        tokens = [normal(n, *(sizes.get(size, size) for size in shape)) for shape in SHAPES]
        results = kernel.run_one(lane := kernel.new_lane(), [[token] for token in tokens])
        assert lane.fault is None
        for (ours,), theirs in zip(results, program(Plain(), tokens, seed, shapes), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=2e-3, strict=True)


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        try:
            test_random_routines(seed)
        except Exception as error:
            print(seed, repr(error)[:300], flush=True)  # noqa: T201
