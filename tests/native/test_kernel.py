import threading
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np
import pytest

from dataflow.kernels.cpu import jit
from dataflow.kernels.cpu.emit import emit
from dataflow.kernels.cpu.scheduling import schedule
from dataflow.kernels.cpu.target import Target, host
from dataflow.kernels.cpu.weights import Pool, in_memory
from dataflow.kernels.ir.builder import Builder
from dataflow.kernels.ir.instructions import State
from tests.native.harness import kernel_of, routine_of

WIDTH, DELAY = 37, 3


@pytest.fixture(scope="module")
def routine():
    """Every kind of instruction, before, inside and after a recurrence, at awkward sizes."""
    random, builder = np.random.default_rng(0), Builder()

    def weights(*shape):
        return builder.constant(random.normal(0, 0.3, shape), "float32")

    x, gain = builder.placeholder((5, 19), "float32"), builder.placeholder((), "float32")
    state = builder.placeholder((WIDTH,), "float32")
    rows = builder.map("sigmoid", builder.matmul(x, weights(19, WIDTH)))
    mixed = builder.matmul(builder.matmul(rows, rows.transpose()), rows)
    drive = builder.map("multiply", builder.reduce("sum", mixed, [0]), gain)
    fed = builder.map(
        "tanh", builder.map("add", drive, builder.matmul(state, weights(WIDTH, WIDTH)))
    )
    shuffled = builder.map("exp", builder.take(fed, random.permutation(WIDTH)))
    total = builder.map("log", builder.reduce("sum", shuffled, [0]))
    return builder.finish([x], [shuffled, total], [gain], [State(state, fed, DELAY)])


@pytest.fixture(scope="module")
def kernel(routine):
    return kernel_of(routine)


def tokens_for(seed, count):
    return list(np.random.default_rng(seed).normal(size=(count, 5, 19)).astype("float32"))


def new_lane(kernel, seed):
    lane = kernel.new_lane()
    lane.set_parameter(0, np.float32(0.001 * (seed + 1)))
    return lane


def alone(kernel, seed, count):
    lane = new_lane(kernel, seed)
    steps = [kernel.run_one(lane, [[token]]) for token in tokens_for(seed, count)]
    return [[step[port][0].tobytes() for step in steps] for port in range(2)]


def test_lanes_and_steps_give_the_bits_of_single_tokens(kernel):
    counts = [1] * 61 + [2] * 7 + [5, 13, 130, kernel.most_steps] + [90] * 7
    lanes = [new_lane(kernel, seed) for seed in range(len(counts))]
    results = kernel.run(lanes, [[tokens_for(seed, n)] for seed, n in enumerate(counts)])
    for seed, (count, outputs) in enumerate(zip(counts, results, strict=True)):
        assert [[t.tobytes() for t in port] for port in outputs] == alone(kernel, seed, count)


@pytest.mark.parametrize(("vector_bytes", "registers"), [(16, 16), (16, 32), (32, 16), (64, 32)])
def test_every_vector_width_gives_the_same_bits(routine, kernel, vector_bytes, registers):
    other = kernel_of(routine, attrs.evolve(host(), vector_bytes=vector_bytes, registers=registers))
    (outputs,) = other.run([new_lane(other, 0)], [[tokens_for(0, 23)]])
    assert [[t.tobytes() for t in port] for port in outputs] == alone(kernel, 0, 23)


def test_a_processor_with_no_optional_feature_gives_the_same_bits(routine, kernel):
    plain = kernel_of(routine, Target(host().triple, "generic", "", 16, 16))
    assert alone(plain, 0, 8) == alone(kernel, 0, 8)


@pytest.mark.parametrize(
    ("target", "machine"),
    [
        (Target("aarch64-unknown-linux-gnu", "neoverse-n1", "", 16, 32), 183),
        (Target("x86_64-unknown-linux-gnu", "skylake-avx512", "", 64, 32), 62),
    ],
)
def test_it_compiles_for_other_processors(routine, target, machine):
    text = emit(schedule(routine), target, Pool(in_memory))
    elf = jit.assemble(text, target)
    assert (elf[:4], elf[18]) == (b"\x7fELF", machine)


@pytest.mark.parametrize("bad", [np.zeros((5, 18), "float32"), np.zeros((5, 19)), np.float32(0)])
def test_a_refused_token_changes_no_lane(kernel, bad):
    lanes = [new_lane(kernel, 0), new_lane(kernel, 1)]
    with pytest.raises(TypeError, match="expected float32 of shape"):
        kernel.run(lanes, [[tokens_for(0, 2)], [[bad]]])
    with pytest.raises(TypeError, match="expected float32 of shape"):
        kernel.run_one(lanes[0], [[bad]])
    assert not np.any([lane.get_state(0) for lane in lanes])


@pytest.mark.parametrize("lay_out", [np.asfortranarray, lambda x: x[::-1].copy()[::-1]])
def test_a_batch_may_hold_tokens_of_any_strides(kernel, lay_out):
    first, second = tokens_for(0, 2)
    (outputs,) = kernel.run([new_lane(kernel, 0)], [[[first, lay_out(second)]]])
    assert [[t.tobytes() for t in port] for port in outputs] == alone(kernel, 0, 2)


def test_strides_do_not_matter(kernel):
    (token,) = tokens_for(0, 1)
    strided = np.asfortranarray(token[::-1])[::-1]
    outputs = kernel.run_one(new_lane(kernel, 0), [[strided]])
    assert [[t.tobytes() for t in port] for port in outputs] == alone(kernel, 0, 1)


@pytest.mark.parametrize("cut", range(DELAY + 1))
def test_a_state_moves_to_another_lane(kernel, cut):
    first, second, tokens = new_lane(kernel, 0), new_lane(kernel, 0), tokens_for(0, 9)
    kernel.run([first, second], [[tokens[: cut + 1]], [tokens_for(1, 2)]])
    second.set_state(0, first.get_state(0))
    (outputs,) = kernel.run([second], [[tokens[cut + 1 :]]])
    assert [t.tobytes() for t in outputs[0]] == alone(kernel, 0, 9)[0][cut + 1 :]


def test_only_the_lane_that_met_a_nan_is_marked(kernel):
    lanes, before = [new_lane(kernel, 0), new_lane(kernel, 1)], kernel.nan_events
    for _ in range(2):
        kernel.run(lanes, [[tokens_for(0, 1)], [[np.full((5, 19), np.nan, "float32")]]])
    assert [lane.first_nan for lane in lanes] == [None, 0]
    assert kernel.nan_events == before + 1


def another_thread_alone(work):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


def three_threads(work):
    with ThreadPoolExecutor(3) as pool:
        for future in [pool.submit(work) for _ in range(3)]:
            future.result()


@pytest.mark.parametrize("crew", [another_thread_alone, three_threads])
@pytest.mark.parametrize(("count", "steps"), [(2, 1), (7, 5), (201, 2)])
def test_threads_that_share_a_call_give_the_same_bits(kernel, crew, count, steps, monkeypatch):
    monkeypatch.setattr("dataflow.kernels.cpu.kernel._LEAST_SHARED_WORK", 0)
    lanes, calls, alarms = [new_lane(kernel, seed) for seed in range(count)], [], kernel.nan_events
    tokens = [[tokens_for(seed, steps)] for seed in range(count)]
    tokens[0][0][0][...] = np.nan
    results = kernel.run(lanes, tokens, lambda work: calls.append(crew(work)))
    assert (len(calls), kernel.nan_events - alarms, lanes[0].first_nan) == (1, 1, 0)
    for seed in range(1, count):
        assert [[t.tobytes() for t in port] for port in results[seed]] == alone(kernel, seed, steps)


def test_threads_do_not_share_scratch_memory(kernel):
    results = {}
    threads = [
        threading.Thread(target=lambda seed=seed: results.update({seed: alone(kernel, seed, 300)}))
        for seed in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {seed: alone(kernel, seed, 300) for seed in range(3)}


@pytest.mark.parametrize("shape", [(), (3,), (0, 2)])
@pytest.mark.parametrize("steps", [1, 2, 9])
def test_a_result_holds_nothing_of_other_lanes_and_no_later_call_changes_it(shape, steps):
    tokens = [[[np.full(shape, lane, "float32")] * steps] for lane in range(4)]
    kernel = kernel_of(routine_of(lambda b, x: [x, b.map("absolute", x)], tokens[0][0][0]))
    lanes = [kernel.new_lane() for _ in tokens]
    results = kernel.run(lanes, tokens)
    kernel.run(lanes, tokens[::-1])
    for lane, ports in enumerate(results):
        assert list(map(len, ports)) == [steps, steps]
        for token in (token for port in ports for token in port):
            memory = token if token.base is None else token.base
            if type(memory) is bytes:
                memory = np.frombuffer(memory, token.dtype)
            else:
                assert memory.base is None
            assert (memory == lane).all()
            assert not memory.flags.writeable
