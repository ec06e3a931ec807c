"""Seeded nests of branches, loops, scans and states: one function, on values and on plain arrays.

A carry or a state may be unread, passed through, swapped with another or fed what another is, and a
loop may make no round, or an odd or an even number. All is in integers, so results are exact.
With `waits`, the Python nodes are async, and some bodies have a sink that counts their runs.

    python -m tests.random_control START STOP      checks those seeds on both back ends
"""

import collections
import math
import random
import sys
import types

import numpy as np

import dataflow as df
from dataflow import flow, ops
from tests.running import bits, graph_of, joined, static_steps

_WIDTHS = 2, 2, 2, 3, 16
_RING_ROWS = 18
"""At the greatest width, a state that shifts by one of so many rows is kept as a ring."""
_TOKENS = 5


def _reversed(x):
    return x[::-1]


class _Plain:
    """What the operators mean. A state is known by its `key`, from one token to the next."""

    stack, concatenate, constant, python = map(
        staticmethod, (np.stack, np.concatenate, np.array, _reversed)
    )

    def __init__(self):
        self._held, self.visits = {}, collections.Counter()

    def paced(self, value, x):
        return value

    def visit(self, key):
        self.visits[key] += 1

    def memorize(self, key, initial, delay):
        held = self._held.setdefault(key, collections.deque([initial] * delay, delay))
        return types.SimpleNamespace(previous=held[0], feed=lambda fed: held.append(fed) or fed)

    def cond(self, pred, true_fn, false_fn, *given):
        return (true_fn if pred else false_fn)(*given)

    def while_loop(self, cond_fn, body_fn, *carried):
        while cond_fn(*carried):
            carried = body_fn(*carried)
        return carried

    def scan(self, body_fn, carry, xs, *, reverse):
        ys = np.empty_like(xs)
        for place in reversed(range(len(xs))) if reverse else range(len(xs)):
            carry, ys[place] = body_fn(carry, xs[place])
        return carry, ys


class _Traced:
    stack, concatenate, cond, while_loop, scan = map(
        staticmethod, (ops.stack, ops.concatenate, flow.cond, flow.while_loop, flow.scan)
    )

    def constant(self, data):
        return ops.identity(np.array(data))

    def python(self, x):
        return df.operator(_reversed, shape=x.shape, dtype=x.dtype)(x)

    def memorize(self, key, initial, delay):
        return flow.memorize(initial, delay=delay)

    def paced(self, value, x):
        return value

    def visit(self, key):
        pass


class _Waiting(_Traced):
    def python(self, x):
        return df.operator(_reversed_later, shape=x.shape, dtype=x.dtype)(x)

    def paced(self, value, x):
        """`previous` has a token more than the input, and a sink that it alone drives gets it."""
        return ops.where(x[0] == x[0], value, value)

    def visit(self, key):
        _visit(key)


async def _reversed_later(x, *, context):
    await context.pause()
    return x[::-1]


@df.operator(outputs=())
async def _visit(key, *, context):
    await context.pause()
    context.visits[key] += 1


class _Block:
    """Some statements. Each adds values to the pool, all of one shape, from those already in it."""

    def __init__(self, lib, seed, depth, pool, fusable):
        self.lib, self.depth, self.pool, self.fusable = lib, depth, list(pool), fusable
        self.random, self.width = random.Random(seed), pool[0].shape[0]

    def results(self, count, states=0):
        memories = [self.open_state() for _ in range(states)]
        moves = [self.arithmetic, self.arithmetic, self.product, self.rearrange, self.constant]
        moves += [self.scan] * (2 * self.depth + bool(states)) * bool(self.depth)
        if not self.fusable:
            moves += [self.python, *[self.cond, self.while_loop] * self.depth]
        for _ in range(self.random.randrange(bool(states), 3)):
            self.pool += self.random.choice(moves)()
        for feed in memories:
            # Only a state that the input reaches stays within a region.
            fed = self.pick() + self.pool[0] if self.random.random() < 0.6 else self.pick()
            self.pool.insert(self.random.randint(1, len(self.pool)), feed(fed))
        return tuple(self.pick() for _ in range(count))

    def pick(self):
        """With a bias to the input and to the newest, which in a body are its carries."""
        newest = max(self.random.randrange(len(self.pool)) for _ in range(3))
        return self.pool[0 if self.random.random() < 0.25 else newest]

    def numbers(self, *shape):
        return np.int64(self.random.choices(range(-3, 4), k=math.prod(shape))).reshape(shape)

    def inner(self, count):
        seed, pool = self.random.random(), tuple(self.pool)
        states = int(not self.fusable and self.random.random() < 0.15)

        def body(*given):
            if seed < 0.6:
                self.lib.visit(seed)
            block = _Block(self.lib, seed, self.depth - 1, (*pool, *given), self.fusable)
            return block.results(count, states)

        return body

    def open_state(self):
        """Add what a state held to the pool, and return the function that feeds it."""
        key, delay = self.random.random(), self.random.choice([1, 1, 1, 2])
        if self.random.random() < 0.8:
            state = self.lib.memorize(key, self.numbers(self.width), delay)
            self.pool.append(state.previous)
            return state.feed
        window = self.lib.memorize(key, self.numbers(_RING_ROWS, self.width), 1)
        read, last = (self.random.randrange(_RING_ROWS) for _ in range(2))
        self.pool.append(window.previous[read])
        return lambda x: window.feed(self.lib.concatenate([window.previous[1:], x[None]]))[last]

    def arithmetic(self):
        return [self.pick() * 3 - self.pick()]

    def product(self):
        return [self.pick() @ self.numbers(self.width, self.width)]

    def rearrange(self):
        return [self.lib.concatenate([self.pick()[1:], self.pick()[:1]])]

    def constant(self):
        return [self.lib.constant(self.numbers(self.width))]

    def python(self):
        """Joined with the input, or it might never end."""
        return [self.lib.python(self.pick() + self.pool[0])]

    def cond(self):
        pred = self.pick()[0] > self.pick()[1]
        return self.lib.cond(self.paced(pred), self.inner(2), self.inner(2), self.pick())

    def while_loop(self):
        limit, carried = self.paced(self.pick()[0] % 4), self.carried()
        step = self.inner(len(carried))
        loop = lambda i, *_: i < limit, lambda i, *held: (i + 1, *step(*held))
        return self.lib.while_loop(*loop, 0, *carried)[1:]

    def scan(self):
        length, carried = self.random.choice([0, 1, 2, 2, 3, 4, 4, 5]), self.carried()
        xs = self.paced(self.pick() * self.numbers(length, 1))
        step = self.inner(len(carried) + 1)

        def body(carry, x):
            *carry, y = step(x, *carry)
            return tuple(carry), y

        carry, ys = self.lib.scan(body, carried, xs, reverse=self.random.random() < 0.3)
        return [(ys * self.numbers(length, 1)).sum(axis=0), *carry]

    def paced(self, value):
        return self.lib.paced(value, self.pool[0])

    def carried(self):
        return tuple(self.pick() for _ in range(self.random.choice([1, 1, 2, 3])))


def _program(lib, seed, x, waits=False):
    choose = random.Random(f"program {seed}")
    depth, fusable = choose.choice([1, 1, 1, 1, 2, 2, 3]), choose.random() < 0.8
    block = _Block(lib, seed, 2 if waits else depth, [x], fusable and not waits)
    if waits:
        block.pool += choose.choice([block.cond, block.while_loop, block.while_loop, block.scan])()
    (one,) = block.results(1, states=choose.choice([0, 1, 1, 1, 2, 2, 3]))
    most = (n * value for n, value in enumerate(block.pool) if choose.random() < 0.7)
    return {"a": one + x, "b": sum(most, x)}


def random_case(seed, *, waits=False):
    """A graph, its feeds, the bits that plain Python gives, and how often it ran some bodies."""
    width = _WIDTHS[seed % len(_WIDTHS)]
    feeds = {"x": list(np.random.default_rng(seed).integers(-9, 9, (_TOKENS, width)))}
    plain, traced = _Plain(), _Waiting() if waits else _Traced()
    with np.errstate(over="ignore"):
        rows = [_program(plain, seed, token, waits) for token in feeds["x"]]
    expected = bits({name: [row[name] for row in rows] for name in "ab"})
    graph = graph_of(lambda x: _program(traced, seed, x, waits), (width,), "int64")
    return graph, feeds, expected, plain.visits


def check(seed, backend):
    """The program must give what plain Python does, with its tokens all at once and one by one."""
    graph, feeds, expected, _ = random_case(seed)
    program = df.compile(graph, backend)
    assert bits(program.run_static(feeds)) == expected
    assert bits(joined(program, static_steps(program, feeds))) == expected


def _main(start, stop):
    failures = 0
    for seed in range(start, stop):
        for backend in "numpy", "native":
            try:
                check(seed, backend)
            except Exception as error:
                failures += 1
                sys.stderr.write(f"seed {seed} fails on {backend}: {error!r:.300}\n")
        if (seed + 1) % 100 == 0 or seed + 1 == stop:
            sys.stderr.write(f"seeds {start} to {seed}: {failures} failure(s)\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(_main(*map(int, sys.argv[1:])))
