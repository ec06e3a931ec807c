"""Seeded nests of branches, loops and scans: the same function on values and on plain arrays."""

import random
import types

import numpy as np
import pytest

import dataflow as df
from dataflow import flow, ops
from tests.running import bits, graph_of


def plain_while(cond_fn, body_fn, *carried):
    while cond_fn(*carried):
        carried = body_fn(*carried)
    return carried


def plain_scan(body_fn, carry, xs, reverse):
    ys = np.empty_like(xs)
    for place in reversed(range(len(xs))) if reverse else range(len(xs)):
        carry, ys[place] = body_fn(carry, xs[place])
    return carry, ys


PLAIN = types.SimpleNamespace(
    cond=lambda pred, true_fn, false_fn, *given: (true_fn if pred else false_fn)(*given),
    while_loop=plain_while,
    scan=plain_scan,
    python=lambda x: x[::-1],
    stack=np.stack,
    constant=np.array,
)
TRACED = types.SimpleNamespace(
    cond=flow.cond,
    while_loop=flow.while_loop,
    scan=flow.scan,
    python=df.operator(PLAIN.python, shape=(2,), dtype="int64"),
    stack=ops.stack,
    constant=lambda data: ops.identity(np.array(data)),
)


def block(lib, seed, depth, pool, count):
    """`count` values, each made from `pool` or taken from it as it is."""
    rng, pool = random.Random(seed), list(pool)
    for _ in range(rng.randrange(1, 4)):
        pool += statement(lib, rng, depth, tuple(pool))
    return tuple(rng.choice(pool[-5:]) for _ in range(count))


def statement(lib, rng, depth, pool):
    a, b, c = (rng.choice(pool) for _ in range(3))
    seed, other, reverse = rng.random(), rng.random(), rng.random() < 0.5

    def inner(seed, count):
        return lambda *given: block(lib, seed, depth - 1, (*pool, *given), count)

    def row(carry, x):
        *carry, y = inner(seed, 3)(*carry, x)
        return tuple(carry), y

    match rng.randrange(7 if depth else 4):
        case 0 | 1:
            return [a + b, b * 3 - c]
        case 2:
            return [lib.python(a) if reverse else a[::-1]]
        case 3:
            return [lib.constant([1, -2])]
        case 4:
            return lib.cond(a[0] > b[1], inner(seed, 2), inner(other, 2), c)
        case 5:
            limit, step = a[0] % 4, inner(seed, 3)
            loop = lambda i, *_: i < limit, lambda i, *held: (i + 1, *step(*held))
            return lib.while_loop(*loop, 0, a, b, c)[1:]
    carry, ys = lib.scan(row, (a, b), lib.stack([a, b, c]), reverse=reverse)
    return [*carry, ys.sum(axis=0)]


def results(lib, seed, x):
    made = block(lib, seed, 3, [x, x * 2], 3)
    return {name: value + x for name, value in zip("abc", made, strict=True)}


@pytest.mark.parametrize("seed", range(25))
def test_nested_control_flow_equals_plain_python(seed, backend):
    tokens = list(np.random.default_rng(seed).integers(-9, 9, (5, 2)))
    graph = graph_of(lambda x: results(TRACED, seed, x), (2,), "int64")
    with np.errstate(over="ignore"):
        rows = [results(PLAIN, seed, token) for token in tokens]
    expected = {name: [row[name] for row in rows] for name in "abc"}
    assert bits(df.compile(graph, backend).run_static({"x": tokens})) == bits(expected)
