import functools

import numpy as np
import pytest

from dataflow.kernels.cpu.scheduling import schedule
from dataflow.kernels.ir.builder import Builder
from dataflow.kernels.ir.instructions import Product, Repeat, State
from tests.native.harness import evaluate, kernel_of, normal, routine_of


def unrolled(builder, body, carried, sliced=(), count=None, reverse=False):
    """The plain path: `Builder.scan`, with the body written out for each round."""
    rounds = range(sliced[0].shape[0] if sliced else count)
    results = {}
    for index in reversed(rounds) if reverse else rounds:
        carried, results[index] = body(list(carried), [x[index] for x in sliced])
    columns = zip(*(results[index] for index in rounds), strict=True)
    return list(carried), [builder.concatenate([x[None] for x in each]) for each in columns]


def random_body(b, scan, seed, outer, depth=0):
    """A body on 3 x 3 matrices, whose instructions read any mixture of what a body can see."""

    def body(carried, slices):
        random = np.random.default_rng(seed)
        pool = [*carried, *slices, outer, b.constant(normal(seed, 3, 3))]

        def pick():
            return pool[random.integers(len(pool))]

        def nested():
            inner = random_body(b, scan, seed + 1000, pick(), depth + 1)
            rows = b.concatenate([pick()[None], pick()[None], pick()[None]])
            finals, stacks = scan(b, inner, [pick(), pick()], [rows])
            return [finals[0], b.map("add", finals[1], stacks[0][1])][random.integers(2)]

        makers = [
            lambda: b.map("tanh", b.map("add", pick(), pick())),
            lambda: b.matmul(pick(), pick()),
            lambda: b.matmul(pick(), b.constant(normal(seed + 1, 3, 3))),
            lambda: pick().transpose()[::-1],
            lambda: b.concatenate([pick()[:1], pick()[1:]]),
            lambda: b.reduce("max", pick(), [0]).broadcast_to((3, 3)),
            lambda: b.take(pick(), [2, 0, 0, 2, 1, 1, 0, 2, 2, 0], 1)[:, 4:7],
            *([nested] if depth == 0 else []),
        ]
        for _ in range(random.integers(8)):
            pool.append(makers[random.integers(len(makers))]())
        return [pick() for _ in carried], [pick(), pool[-1]]

    return body


@pytest.mark.parametrize("seed", [*range(40), 146])
def test_a_loop_gives_the_values_of_its_body_written_out(seed):
    def write(scan, b, first, second, rows):
        body = random_body(b, scan, seed, first)
        sliced = [rows, b.constant(normal(9, *rows.shape))]
        finals, stacks = scan(b, body, [first, second.transpose()], sliced, reverse=seed % 3 == 0)
        return [*finals, *stacks][: 1 + seed % 4]

    arrays = normal(1, 3, 3), normal(2, 3, 3), normal(3, 1 + seed % 5, 3, 3)
    looped = evaluate(functools.partial(write, Builder.scan), *arrays)
    plain = evaluate(functools.partial(write, unrolled), *arrays)
    for ours, theirs in zip(looped, plain, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("count", range(5))
def test_carried_values_can_swap(count):
    def write(b, x, y):
        finals, stacks = b.scan(lambda pair, _: (pair[::-1], pair[:1]), [x, y], count=count)
        return [*finals, *stacks]

    pair = [np.int64([1, 2]), np.int64([3, 4])]
    x, y, stack = evaluate(write, *pair)
    np.testing.assert_array_equal([x, y], pair[::-1] if count % 2 else pair)
    np.testing.assert_array_equal(stack, np.reshape((pair * 2)[:count], (count, 2)))


def recurrent_layer(b, rows, h):
    entering, mixing, leaving = (b.constant(normal(seed, 9, 9)) for seed in range(3))

    def body(carried, slices):
        total = b.map("add", b.matmul(slices[0], entering), b.matmul(carried[0], mixing))
        new = b.map("tanh", total)
        return [new], [b.matmul(new, leaving)]

    (last,), (stack,) = b.scan(body, [h], [rows])
    return [last, stack]


def test_only_the_recurrent_product_stays_in_the_loop_and_nothing_is_copied_there():
    routine = routine_of(recurrent_layer, normal(0, 1000, 9), normal(1, 9))
    (repeat,) = (each for each in routine.instructions if isinstance(each, Repeat))
    kinds = ["product" if isinstance(each, Product) else each.function for each in repeat.body]
    assert kinds == ["product", "add", "tanh"]


def test_a_loop_carries_a_state_from_token_to_token():
    builder, rows = Builder(), normal(0, 12, 9)
    x, h = builder.placeholder((4, 9), "float32"), builder.placeholder((9,), "float32")
    last, stack = recurrent_layer(builder, x, h)
    kernel = kernel_of(builder.finish([x], [stack], states=[State(h, last, 1)]))
    ((chunks,),) = kernel.run([kernel.new_lane()], [[np.split(rows, 3)]])
    _, whole = evaluate(recurrent_layer, rows, np.zeros(9, "float32"))
    np.testing.assert_array_equal(np.concatenate(chunks), whole)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("shape", [(), (1,), (2, 9)])
def test_take_with_indices_that_arrive_at_run_time(axis, shape):
    x = normal(0, 4, 5, 19)
    indices = np.asarray(np.random.default_rng(axis).integers(-4, 4, shape), "int32")
    along = np.random.default_rng(1).integers(-4, 4, (*x.shape[:axis], 3, *x.shape[axis + 1 :]))
    taken, picked = evaluate(
        lambda b, x, i, j: [b.take(x, i, axis), b.take_along_axis(x, j, axis)], x, indices, along
    )
    np.testing.assert_array_equal(taken, np.take(x, indices, axis), strict=True)
    np.testing.assert_array_equal(picked, np.take_along_axis(x, along, axis), strict=True)


@pytest.mark.parametrize("bad", [5, -6, 2**62, -(2**63)])
@pytest.mark.parametrize("in_a_loop", [False, True])
def test_an_index_out_of_range_fails_its_own_lane_at_its_own_step(bad, in_a_loop):
    def write(b, indices):
        b.path, table = "lookup", b.constant(np.arange(5) * 10)
        if in_a_loop:
            return b.scan(lambda _, i: ([], [b.take(table, i[0])]), [], [indices])[1]
        return [b.take(table, indices)]

    good = np.int64([1, -1])
    kernel = kernel_of(routine_of(write, good))
    lanes = [kernel.new_lane(), kernel.new_lane()]
    results = kernel.run(lanes, [[[good, np.int64([0, bad]), good]], [[good] * 3]])
    assert [np.array(port).tolist() for (port,) in results] == [[[10, 40]], [[10, 40]] * 3]
    message = f"index {bad} is out of bounds for axis 0 with size 5"
    fault, other = (lane.fault for lane in lanes)
    assert (fault.path, repr(fault.error), other) == ("lookup", repr(IndexError(message)), None)
    assert kernel.run_one(lanes[1], [[np.int64([bad, 0])]]) == [[]]


def test_independent_loops_run_as_one_and_dependent_ones_do_not():
    def write(scan, b, rows, h):
        def layer(sliced, reverse):
            def body(carried, slices):
                return [new := b.map("tanh", b.map("add", carried[0], slices[0]))], [new]

            return b.map("negative", scan(b, body, [h], [sliced], reverse=reverse)[1][0])

        both = b.map("add", layer(rows, False), layer(rows, True))
        return [layer(both, False), layer(rows[:3], False)]

    arrays, looped = (normal(0, 5, 3), normal(1, 3)), functools.partial(write, Builder.scan)
    loops = [
        step for step in schedule(routine_of(looped, *arrays)).before if isinstance(step, Repeat)
    ]
    assert [(loop.count, len(loop.body)) for loop in loops] == [(5, 2), (5, 1), (3, 1)]
    plain = evaluate(functools.partial(write, unrolled), *arrays)
    np.testing.assert_array_equal(np.concatenate(evaluate(looped, *arrays)), np.concatenate(plain))


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("feeds_state", [False, True])
def test_a_carry_that_starts_from_a_state_and_is_never_read_ends_as_it_was_fed(count, feeds_state):
    """Its first value is written before the loop, whichever phase of a step the loop is in."""
    b = Builder()
    rows, state = b.placeholder((count,), "int64"), b.placeholder((), "int64")

    def body(carried, slices):
        total = b.map("add", carried[1], slices[0]) if feeds_state else slices[0]
        return [b.map("negative", slices[0]), total], []

    (unread, total), _ = b.scan(body, [state, state], [rows])
    kernel = kernel_of(b.finish([rows], [unread], states=[State(state, total, 1)]))
    tokens = list(np.arange(1, 1 + 2 * count).reshape(2, count))
    assert kernel.run([kernel.new_lane()], [[tokens]]) == [[[-count, -2 * count]]]
