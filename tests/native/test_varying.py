"""Routines whose sizes vary, against NumPy, at every size from 0 up and at every vector width."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dataflow.kernels.cpu import frames, jit
from dataflow.kernels.cpu.emit import emit
from dataflow.kernels.cpu.scheduling import schedule
from dataflow.kernels.cpu.target import Target
from dataflow.kernels.cpu.weights import Pool, in_memory
from dataflow.kernels.ir.builder import Builder
from dataflow.kernels.ir.instructions import Growth, State
from dataflow.kernels.ir.sizes import substitute, symbol, typical
from dataflow.kernels.passes.steps import FusedProduct, Tiled
from tests.native.harness import WIDTHS, kernel_of, normal

n, m = symbol("n"), symbol("m")
SIZES = [(0, 0), (1, 1), (0, 3), (2, 1), (1, 7), (5, 16), (17, 9), (33, 70), (260, 49)]
WEIGHTS, BIAS, DEEP = normal(7, 20, 100), normal(8, 100), normal(9, 3200, 50) / 20


def routine_of(write, *shapes):
    builder = Builder()
    inputs = [builder.placeholder(shape, "float32") for shape in shapes]
    return builder.finish(inputs, write(builder, *inputs))


def tokens_of(shapes, a, b):
    sizes = [[substitute(size, {"n": a, "m": b}) for size in shape] for shape in shapes]
    return [normal(seed, *shape) for seed, shape in enumerate(sizes)]


def softmax(b, x):
    weights = b.map("exp", b.map("subtract", x, b.reduce("max", x, [-1], True, may_be_empty=True)))
    return b.map("divide", weights, b.reduce("sum", weights, [-1], True))


def attention(b, q, k, v, mask):
    k, v = (b.reshape(x[:, None].broadcast_to((2, 3, m, 24)), (6, m, 24)) for x in (k, v))
    scores = b.matmul(q, b.map("multiply", k.transpose((0, 2, 1)), 0.5))
    return [b.matmul(softmax(b, b.map("add", scores, mask)), v).transpose((1, 0, 2))]


def plain_attention(q, k, v, mask):
    weights = np.exp(q @ k.repeat(3, 0).transpose(0, 2, 1) * 0.5 + mask)
    return [(weights / weights.sum(-1, keepdims=True) @ v.repeat(3, 0)).transpose(1, 0, 2)]


def dense(b, x, residual):
    sums = b.map("add", b.matmul(x, b.constant(WEIGHTS)), b.constant(BIAS))
    return [b.map("add", b.map("tanh", sums), residual)]


def convolution(b, x):
    windows = b.pad(x, [(0, 0), (2, 2)]).windows(1, 3, step=2, dilation=2)
    return [
        b.contract(
            windows.transpose((1, 2, 0)), b.constant(WEIGHTS[:18].reshape(3, 6, 100)), depth=2
        )
    ]


def plain_convolution(x):
    padded = np.pad(x, [(0, 0), (2, 2)])
    rows = [padded[:, start : start + 5 : 2].T.reshape(-1) for start in range(0, x.shape[1], 2)]
    return [np.reshape(rows, (-1, 18)) @ WEIGHTS[:18]]


def recurrence(b, x):
    def body(carried, rows):
        mixed = b.matmul(carried[0], b.constant(WEIGHTS[:, :20] / 4))
        state = b.map("tanh", b.map("add", mixed, b.matmul(rows[0], b.constant(WEIGHTS[:, 20:40]))))
        return [state], [state]

    (last,), (states,) = b.scan(body, [b.constant(BIAS[:20])], [x], reverse=True)
    return [last, states]


def plain_recurrence(x):
    state, states = BIAS[:20], []
    for row in x[::-1]:
        states.append(state := np.tanh(state @ WEIGHTS[:, :20] / 4 + row @ WEIGHTS[:, 20:40]))
    return [state, np.reshape(states[::-1], (-1, 20))]


def scattered(b, x, updates):
    table = b.pad(x, [(0, 3), (0, 0)])
    rows = b.cast(b.map("greater", updates[:, 0], 0), "int64")
    return [b.scatter(table, b.map("negative", rows), updates, f) for f in (None, "add")]


def plain_scattered(x, updates):
    replaced, added = (np.pad(x, [(0, 3), (0, 0)]) for _ in range(2))
    replaced[rows := -(updates[:, 0] > 0).astype(int)] = updates
    np.add.at(added, rows, updates)
    return [replaced, added]


CASES = {
    "maps": (
        [(n, m), (m, n), (n, 1)],
        lambda b, x, y, z: [b.map("add", b.map("multiply", x, y.transpose()), z), x, y[::-2]],
        lambda x, y, z: [x * y.T + z, x, y[::-2]],
    ),
    "folds": (
        [(n, 3, m)],
        lambda b, x: [b.reduce("sum", x, axes) for axes in ([0], [1], [2], [0, 1], [0, 1, 2])],
        lambda x: [x.sum(axes) for axes in (0, 1, 2, (0, 1), None)],
    ),
    "slices": (
        [(n, 5), (m, 5)],
        lambda b, x, y: [b.map("absolute", b.concatenate([x[1:-1], y[-2:], x[:m]]))[1::3]],
        lambda x, y: [abs(np.concatenate([x[1:-1], y[-2:], x[: len(y)]]))[1::3]],
    ),
    "positions": (
        [(n, m)],
        lambda b, x: [
            b.map("less", b.arange(n)[:, None], b.arange(m)),
            b.sizes([n - m, 2, n // 3]),
        ],
        lambda x: [np.tri(*x.shape) == 0, np.array([len(x) - x.shape[1], 2, len(x) // 3])],
    ),
    "products": (
        [(n, m), (m, n), (n, 3)],
        lambda b, x, y, z: [b.matmul(x, y), b.matmul(y, z), b.matmul(x.transpose(), z[:, 0])],
        lambda x, y, z: [x @ y, y @ z, x.T @ z[:, 0]],
    ),
    "dense": ([(n, 20), (n, 100)], dense, lambda x, r: [np.tanh(x @ WEIGHTS + BIAS) + r]),
    "deep": ([(m, 3200)], lambda b, x: [b.matmul(x, b.constant(DEEP))], lambda x: [x @ DEEP]),
    "last row": (
        [(n, 20)],
        lambda b, x: [b.matmul(b.map("tanh", x), b.constant(WEIGHTS))[-1:]],
        lambda x: [(np.tanh(x) @ WEIGHTS)[-1:]],
    ),
    "convolution": ([(6, n)], convolution, plain_convolution),
    "attention": ([(6, n, 24), (2, m, 24), (2, m, 24), (n, m)], attention, plain_attention),
    "recurrence": ([(n, 20)], recurrence, plain_recurrence),
    "scatter": ([(n, 5), (m, 5)], scattered, plain_scattered),
}


def three_threads(work):
    with ThreadPoolExecutor(3) as pool:
        for future in [pool.submit(work) for _ in range(3)]:
            future.result()


@pytest.mark.parametrize("case", CASES)
def test_ragged_lanes_give_numpys_values_and_the_same_bits_any_way(case, monkeypatch):
    monkeypatch.setattr("dataflow.kernels.cpu.kernel._LEAST_SHARED_WORK", 0)
    shapes, write, plain = CASES[case]
    routine, tokens = routine_of(write, *shapes), [tokens_of(shapes, *each) for each in SIZES]
    kernels = [kernel_of(routine, target) for target in WIDTHS]
    alone = [kernels[0].run_one(kernels[0].new_lane(), [[x] for x in each]) for each in tokens]
    for outputs, inputs in zip(alone, tokens, strict=True):
        for (ours,), theirs in zip(outputs, plain(*inputs), strict=True):
            assert ours.shape == theirs.shape
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    expected = [[token.tobytes() for (token,) in outputs] for outputs in alone]
    for kernel, (count, threads) in itertools.product(
        kernels, [(None, None), (None, three_threads), (-2, three_threads)]
    ):
        ports = [[[x] for x in each] for each in tokens[count:]]
        together = kernel.run([kernel.new_lane() for _ in ports], ports, threads)
        assert [[token.tobytes() for (token,) in each] for each in together] == expected[count:]


@pytest.mark.parametrize("case", ["attention", "dense"])
def test_it_compiles_for_aarch64(case):
    shapes, write, _ = CASES[case]
    target = Target("aarch64-unknown-linux-gnu", "neoverse-n1", "", 16, 32)
    text = emit(schedule(routine_of(write, *shapes)), target, Pool(in_memory))
    assert jit.assemble(text, target)[18] == 183


def scheduled(case):
    shapes, write, _ = CASES[case]
    return schedule(routine_of(write, *shapes))


def test_attention_holds_no_whole_score_matrix_and_no_repeated_heads():
    planned = scheduled("attention")
    assert any(isinstance(step, Tiled) for step in planned.before)
    sizes = {"n": 1000, "m": 1000, "workers": 1}
    slots = [max(substitute(size, sizes) for size in slot) for slot in planned.layout.frame.slots]
    result, one_heads_keys, block_of_scores = 4 * 6 * 1000 * 24, 4 * 1000 * 24, 4 * 24 * 1000
    assert sum(slots) < result + one_heads_keys + 5 * block_of_scores


def test_a_bias_an_activation_and_a_residual_are_part_of_their_product():
    assert list(map(type, scheduled("dense").before)) == [FusedProduct]


@pytest.mark.parametrize("index", [slice(-1, None), -1])
def test_rows_that_are_dropped_are_not_computed(index):
    def write(b, x):
        return [b.index(b.matmul(b.map("tanh", x), b.constant(WEIGHTS)), [index])]

    assert typical(schedule(routine_of(write, (n, 20))).layout.cost) < 3 * WEIGHTS.size


def test_zeros_at_the_end_change_no_bit_of_a_sum():
    kernel = kernel_of(routine_of(lambda b, x: [b.reduce("sum", x, [0])], (n,)))
    for length in (1, 15, 16, 37, 100):
        x = normal(length, length) * 1000
        (sums,) = kernel.run_one(kernel.new_lane(), [[np.pad(x, (0, k)) for k in range(40)]])
        assert len(sums) == 40
        assert len({each.tobytes() for each in sums}) == 1


@pytest.mark.parametrize("shape", [(70, 45), (3, 100), (40, 3)])
def test_the_order_of_a_sum_does_not_follow_the_strides(shape):
    x, weights = normal(0, *shape) * 100, normal(1, *shape, 5)

    def write(b, x, turned):
        return [
            result
            for y in (x, turned.transpose())
            for result in (
                *(b.reduce("sum", y, axes) for axes in ([0], [1], [0, 1])),
                b.contract(y, b.constant(weights), depth=2),
                b.matmul(y, x[0]),
                b.matmul(x[:, 0], y),
            )
        ]

    kernel = kernel_of(routine_of(write, shape, shape[::-1]))
    results = [each.tobytes() for (each,) in kernel.run_one(kernel.new_lane(), [[x], [x.T]])]
    assert results[:6] == results[6:]


def test_sizes_broadcast_as_in_numpy_and_a_misfit_fails_its_own_lane():
    kernel = kernel_of(routine_of(lambda b, x, y: [b.map("add", x, y)], (n,), (m,)))
    pairs = [(40, 40), (1, 40), (40, 39), (40, 1), (0, 1), (0, 2)]
    tokens, lanes = [tokens_of([(n,), (m,)], *pair) for pair in pairs], []
    lanes += (kernel.new_lane() for _ in pairs)
    results = kernel.run(lanes, [[[x], [y]] for x, y in tokens])
    for lane, (x, y), (outputs,), pair in zip(lanes, tokens, results, pairs, strict=True):
        if pair in ((40, 39), (0, 2)):
            assert not outputs
            assert f"({pair[1]},)" in str(lane.fault.error)
        else:
            np.testing.assert_array_equal(outputs, [x + y])


@pytest.mark.parametrize(
    ("write", "length", "error", "words"),
    [
        (lambda b, x: b.index(x, [4]), 4, IndexError, "index 4 is out .* with size 4"),
        (lambda b, x: b.take(x, b.constant([1, -6])), 5, IndexError, "index -6 .* with size 5"),
        (lambda b, x: b.take(x, b.constant([0, 0])), 0, IndexError, "with size 0"),
        (lambda b, x: b.reshape(x, (-1, 4)), 6, ValueError, r"\(6,\) does not reshape"),
        (lambda b, x: b.reduce("max", x, [0]), 0, ValueError, "empty axis"),
        (lambda b, x: b.map("add", x[:, None], x), 40_000, MemoryError, "need 6,400,000,000"),
    ],
)
def test_a_token_that_does_not_fit_is_refused_after_those_before_it(write, length, error, words):
    kernel = kernel_of(routine_of(lambda b, x: [write(b, x)], (n,)))
    lane, good = kernel.new_lane(), normal(0, 8)
    (outputs,) = kernel.run_one(lane, [[good, normal(0, length), good]])
    assert len(outputs) == 1
    with pytest.raises(error, match=words):
        raise lane.fault.error


@pytest.fixture(scope="module")
def cache():
    builder, growth = Builder(), Growth(1, symbol("room"))
    previous, x = builder.growing((2, m, 3), "float32", growth), builder.placeholder((2, n, 3), "f")
    fed = builder.append(previous, [x], growth)
    total = builder.reduce("sum", fed, [1])
    return kernel_of(builder.finish([x], [total], states=[State(previous, fed, 1, growth)]))


def new_lane(kernel, state):
    lane = kernel.new_lane()
    lane.set_state(0, [state])
    return lane


def test_an_append_leaves_earlier_values_as_they_were_and_seldom_moves(cache):
    plain, kept = np.zeros((2, 0, 3), "float32"), []
    lane = new_lane(cache, plain)
    for seed in range(200):
        plain = np.concatenate([plain, rows := normal(seed, 2, seed % 3, 3)], 1)
        ((total,),) = cache.run_one(lane, [[rows]])
        np.testing.assert_allclose(total, plain.sum(1), atol=1e-4)
        kept.append((*lane.get_state(0), plain))
    for state, expected in kept:
        np.testing.assert_array_equal(state, expected)
    assert len({state.ctypes.data for state, _ in kept}) < 8


def test_two_lanes_that_start_from_one_state_each_append_their_own(cache):
    first = new_lane(cache, normal(0, 2, 1, 3))
    cache.run_one(first, [[normal(1, 2, 4, 3)]])
    (shared,) = first.get_state(0)
    lanes, rows = [first, new_lane(cache, shared)], [normal(seed, 2, 2, 3) for seed in (2, 3)]
    cache.run(lanes, [[[each]] for each in rows])
    for lane, own in zip(lanes, rows, strict=True):
        np.testing.assert_array_equal(lane.get_state(0), [np.concatenate([shared, own], 1)])


def test_a_nan_among_the_new_rows_marks_the_lane(cache):
    lanes = [new_lane(cache, normal(0, 2, 1, 3)) for _ in range(2)]
    rows = normal(1, 2, 2, 30, 3)
    rows[1, 1, 17, 2] = np.nan
    cache.run(lanes, [[[each]] for each in rows])
    assert [lane.first_nan for lane in lanes] == [None, 0]


def test_a_large_state_is_read_in_place_and_a_result_never_changes():
    builder = Builder()
    previous, x = (builder.placeholder((300, 300), "float32") for _ in range(2))
    fed = builder.map("add", previous, x)
    kernel = kernel_of(builder.finish([x], [previous, fed, x], states=[State(previous, fed, 1)]))
    assert isinstance(kernel, frames.FramedKernel)
    assert kernel.layout.lane.size < 1000
    lane, ones = new_lane(kernel, np.zeros((300, 300), "float32")), np.ones((300, 300), "float32")
    results = kernel.run_one(lane, [[ones] * 3])
    ones[...] = 7
    assert [[np.unique(x).item() for x in port] for port in results] == [
        [0, 1, 2],
        [1, 2, 3],
        [1] * 3,
    ]
