"""Neither a processor without FMA nor the thread's floating-point mode changes a bit."""

import concurrent.futures
import contextlib

import attrs
import numpy as np
import pytest

import dataflow as df
from dataflow import ops
from dataflow.kernels.cpu import jit
from dataflow.kernels.cpu.float_mode import default_mode, swap_mode
from dataflow.kernels.cpu.generate import generate
from dataflow.kernels.cpu.llvm_text import Function
from dataflow.kernels.cpu.target import host
from tests.native.harness import evaluate, kernel_of, normal, routine_of
from tests.running import bits, graph_of

NO_FMA = attrs.evolve(host(), cpu="nehalem", features="", vector_bytes=16, registers=16)
on_x86 = pytest.mark.skipif(not host().is_x86, reason="every AArch64 processor has FMA")


def hard_operands(dtype):
    """Any bits at all, every triple of special values, and sums that cancel or nearly tie."""
    random, info, count = np.random.default_rng(0), np.finfo(dtype), 20_000
    anything = np.frombuffer(random.bytes(3 * count * info.bits // 8), dtype).reshape(3, -1)
    sizes = np.array([0, info.smallest_subnormal, info.tiny, 1, 1 + info.eps, info.max, np.inf])
    special = np.concatenate([sizes, -sizes, [np.nan]])
    x, y = random.normal(size=(2, count)).astype(dtype)
    # (1 + e)(1 - e) is a hair under 1, and here it is half a unit in the last place of the addend.
    e = random.integers(1, 4, count) * info.eps
    ties = [(1 + e) * np.sign(x), 1 - e, (1 + abs(y) % 1) * 2 / info.eps]
    scale = 2.0 ** random.integers(info.minexp - 10, 0, count)
    root = 2.0 ** ((info.minexp - info.nmant - 1) // 2)
    tiny_ties = [ties[0] * root, ties[1] * root, ties[2] // 8 * float(info.smallest_subnormal)]
    parts = [anything, np.reshape(np.meshgrid(*[special] * 3), (3, -1)), [x, y, -x * y], ties]
    with np.errstate(all="ignore"):
        return np.concatenate(
            [*parts, tiny_ties, [x * scale, y, -x * y * scale]], axis=1, dtype=dtype
        )


@on_x86
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_multiply_add_without_fma_rounds_once(dtype):
    def write(b, *operands):
        return [b.map("multiply_add", *operands)]

    operands = hard_operands(dtype)
    (fused,), (emulated,) = (evaluate(write, *operands, target=t) for t in (host(), NO_FMA))
    numbers = ~np.isnan(fused)
    assert emulated[numbers].tobytes() == fused[numbers].tobytes()
    assert np.isnan(emulated[~numbers]).all()


@on_x86
def test_products_and_curves_without_fma_keep_their_bits_and_call_no_library():
    def write(b, x):
        return [b.map("tanh", b.matmul(x, b.constant(normal(1, 40, 9))))]

    x = normal(0, 3, 40)
    assert evaluate(write, x, target=NO_FMA)[0].tobytes() == evaluate(write, x)[0].tobytes()
    assert b"fmaf" not in generate(routine_of(write, x), NO_FMA).code


@contextlib.contextmanager
def flushing():
    """As another library would leave this thread. The block must leave it so too."""
    code = Function()
    code.do(f"ret i64 {swap_mode(code, host(), '%argument')}")
    swap = jit.small_function(code.body)
    former = swap.entry(0, 0, default_mode(host()) | (0x8040 if host().is_x86 else 1 << 24), 0)
    try:
        assert not np.float32(1e-30) * np.float32(1e-10)
        yield
        assert not np.float32(1e-30) * np.float32(1e-10)
    finally:
        swap.entry(0, 0, former, 0)


def with_subnormals(x):
    folded = ops.identity(np.float32(1e-20)) * 1e-20
    large = ops.identity(np.full((80, 80), 1e-20, np.float32)) * 1e-20  # which `compile` folds
    return {"y": ops.log(x * x), "literal": x + 1e-41, "folded": x + folded, "large": x[0] + large}


def test_flush_to_zero_changes_no_bit_of_building_compiling_or_running(backend, monkeypatch):
    def outputs():
        program = df.compile(graph_of(with_subnormals, (2,)), backend)
        return bits(program.run_static({"x": [[0, 1e-20], [1e-42, 1e-21]]}))

    monkeypatch.setenv("DATAFLOW_CACHE_DIR", "")
    expected = outputs()
    with flushing():
        assert outputs() == expected


def test_flush_to_zero_changes_no_bit_of_a_gradient():
    def gradient():
        program = df.compile(graph_of(lambda x: {"loss": ops.tanh(x * 1e-20) * 1e-20}))
        return df.gradients(program, {"x": [1.0]})["x"][0].tobytes()

    expected = gradient()
    with flushing():
        assert gradient() == expected != bytes(4)


def test_flush_to_zero_on_a_helper_thread_changes_no_bit():
    def write(b, x):
        return [b.matmul(x, b.constant(normal(1, 512, 512) * 1e-20))]

    def helped(work):
        with flushing():
            work()

    x = normal(0, 24, 512) * 1e-20
    kernel = kernel_of(routine_of(write, x))
    lanes, tokens, calls = [kernel.new_lane() for _ in range(8)], [[[x]]] * 8, []
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        shared = kernel.run(lanes, tokens, lambda w: calls.append(pool.submit(helped, w).result()))
    assert calls
    assert np.any(shared)
    np.testing.assert_array_equal(shared, kernel.run(lanes, tokens))
