"""Narrow dtypes and quantised products are exact, and the same on any processor."""

import itertools

import attrs
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from dataflow.kernels.cpu import jit
from dataflow.kernels.cpu.emit import emit
from dataflow.kernels.cpu.scheduling import schedule
from dataflow.kernels.cpu.target import Target, host
from dataflow.kernels.cpu.weights import Pool, in_memory
from dataflow.kernels.ir.builder import Blocks, Builder
from dataflow.kernels.ir.sizes import symbol
from tests.native.harness import WIDTHS, at_every_width, evaluate, kernel_of, normal, routine_of

PLAIN = Target(host().triple, "generic", "", 16, 16)
NO_DOT_PRODUCT = [
    attrs.evolve(
        each,
        features=each.features.replace("+avx512vnni", "-avx512vnni").replace(
            "+avxvnni", "-avxvnni"
        ),
    )
    for each in WIDTHS
]


def codes(seed, dtype, *shape):
    info = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(info.min, info.max, shape, dtype, endpoint=True)


@pytest.mark.parametrize("target", [host(), PLAIN], ids=["host", "plain"])
def test_every_float16_converts_both_ways_as_in_numpy(target):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    singles = np.sort(halves[np.isfinite(halves)].astype(np.float32))
    ties = (singles[1:] + singles[:-1]) / 2
    extremes = np.float32([65519.9, 65520, -1e9, np.inf, np.nan, 1e-9, -1e-45])
    floats = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), extremes])
    wide, narrow = evaluate(
        lambda b, h, f: [b.cast(h, "float32"), b.cast(f, "float16")], halves, floats, target=target
    )
    with np.errstate(all="ignore"):
        for ours, theirs in (wide, halves.astype("float32")), (narrow, floats.astype("float16")):
            np.testing.assert_array_equal(ours, theirs, strict=True)
            np.testing.assert_array_equal(np.signbit(ours), np.signbit(theirs))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_narrow_integers_are_moved_compared_and_converted(dtype):
    x, y = codes(0, dtype, 5, 37), codes(1, dtype, 37, 5)

    def write(b, x, y):
        y = y.transpose()
        moved = [b.pad(x, [(0, 0), (1, 2)], 100), b.map("select", b.map("less", x, y), x, 7)]
        converted = [b.cast(x, each) for each in ("float32", "bool", "int8", "uint8", "float16")]
        return [*moved, b.map("maximum", x, y), b.reduce("min", x, [1]), *converted]

    expected = [np.pad(x, [(0, 0), (1, 2)], constant_values=100), np.where(x < y.T, x, 7)]
    expected += [np.maximum(x, y.T), x.min(1), *map(x.astype, "f?bBe")]
    for ours, theirs in zip(at_every_width(write, x, y), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "float16"])
def test_narrow_weights_stay_narrow_and_give_the_bits_of_wide_ones(dtype):
    weights = normal(1, 130, 70).astype(dtype) if dtype == "float16" else codes(1, dtype, 130, 70)

    def write(stored, b, x):
        wide = b.cast(b.constant(stored), "float32")
        return [b.matmul(x, wide), b.matmul(wide.transpose(), x.transpose())]

    x, wide = normal(0, 11, 130), weights.astype("float32")
    expected = evaluate(lambda *given: write(wide, *given), x)
    for ours, theirs in zip(
        at_every_width(lambda *g: write(weights, *g), x), expected, strict=True
    ):
        assert ours.tobytes() == theirs.tobytes()
    kernel = kernel_of(routine_of(lambda *given: write(weights, *given), x))
    assert kernel._constants.nbytes < 2 * weights.nbytes


@pytest.mark.parametrize(("left", "right"), list(itertools.product(["uint8", "int8"], repeat=2)))
def test_integer_products_are_exact_at_the_extremes(left, right):
    a, w = codes(0, left, 11, 2051), codes(1, right, 2051, 37)
    (a[0], a[1]), (w[:, 0], w[:, 1]) = (
        (info.max, info.min) for info in map(np.iinfo, (left, right))
    )
    a_zero, w_zero = codes(2, left, 11), codes(3, right, 37)

    def write(b, a, a_zero, varying):
        nothing = b.constant(0, "int8")
        return [
            b.contract_integers(a, nothing, b.constant(w), nothing),
            b.contract_integers(a[:, :64], a_zero, b.constant(w[:64]), b.constant(w_zero)),
            b.contract_integers(a[:, :9], a_zero, varying, b.constant(w_zero)),
        ]

    exact_a, exact_w = a.astype(int) - a_zero[:, None], w.astype(int) - w_zero
    expected = [a.astype(int) @ w, *(exact_a[:, :n] @ exact_w[:n] for n in (64, 9))]
    is_usual = (left, right) == ("uint8", "int8")  # which the others are turned into
    for target in [*WIDTHS, *NO_DOT_PRODUCT, PLAIN] if is_usual else [host()]:
        results = evaluate(write, a, a_zero, w[:9], target=target)
        np.testing.assert_array_equal(results, np.array(expected, "int32"), strict=True)


@pytest.mark.parametrize("channels", [8, 3])
def test_an_integer_convolution_in_groups(channels):
    x, w = codes(0, "uint8", 2, 40, channels), codes(1, "int8", 2, 5, channels, 20)

    def write(b, x):
        windows, zeros = x.windows(1, 5).moveaxis(-1, 2), b.constant([[3], [-4]], "int8")
        return [b.contract_integers(windows, b.constant(9), b.constant(w), zeros, batch=1, depth=2)]

    windows = sliding_window_view(x.astype(int) - 9, 5, 1)
    expected = np.einsum("gtck,gkcf->gtf", windows, w - np.reshape([3, -4], (2, 1, 1, 1)))
    np.testing.assert_array_equal(*at_every_width(write, x), expected)


def blocked(bits, size, scale_dtype, has_zeros, columns=50, count=3):
    numbers = codes(0, "uint8", columns, count, size) >> (8 - bits)
    scales = normal(1, columns, count).astype(scale_dtype)
    zeros = codes(2, "uint8", columns, count) >> (8 - bits) if has_zeros else None
    shifts = np.arange(0, 8, bits, dtype="uint8")
    packed = (numbers.reshape(columns, -1, len(shifts)) << shifts).sum(-1, "uint8")
    centred = numbers.astype("float32") - (zeros[..., None] if has_zeros else 1 << bits - 1)
    weights = (centred * scales[..., None].astype("float32")).reshape(columns, -1).T
    return packed, Blocks(bits, size, scales, zeros), weights


@pytest.mark.parametrize(
    "form", [(4, 32, "float32", False), (4, 16, "float16", True), (8, 32, "float32", True)]
)
def test_blocks_give_the_bits_of_their_decoded_weights(form):
    packed, blocks, weights = blocked(*form)
    x = normal(0, 9, len(weights) - 5)
    (ours,) = at_every_width(lambda b, x: [b.matmul_blocks(x, packed, blocks)], x)
    (plain,) = evaluate(lambda b, x: [b.matmul(x, b.constant(weights[:-5]))], x)
    assert ours.tobytes() == plain.tobytes()


@pytest.mark.parametrize("mask", [0xFFFF0000, 0xFFFFE000, 0xFFFFFFFF])
def test_weights_with_nothing_in_their_last_bits_are_packed_without_them(mask, monkeypatch):
    weights = ((normal(1, 3200, 50) + 4).view("uint32") & np.uint32(mask)).view("float32")
    builder = Builder()
    x = builder.placeholder((symbol("n"), 3200), "float32")
    routine = builder.finish([x], [builder.matmul(x, builder.constant(weights))])
    plain = kernel_of(routine)
    monkeypatch.setattr("dataflow.kernels.cpu.product_plan._FAR_BYTES", 0)
    narrow, tokens = kernel_of(routine), [normal(rows, rows, 3200) for rows in (1, 11, 77)]
    (wide_bytes,), (narrow_bytes,) = (
        {w.nbytes for w in k._weights.values()} for k in (plain, narrow)
    )
    assert wide_bytes == narrow_bytes * (1 if mask == 0xFFFFFFFF else 2)
    for token in tokens:
        ours, theirs = (k.run_one(k.new_lane(), [[token]]) for k in (narrow, plain))
        np.testing.assert_array_equal(ours, theirs)


def test_streamed_products_are_the_same_and_compile_for_aarch64():
    builder, (packed, blocks, weights) = Builder(), blocked(4, 32, "float16", True)
    x, a = (builder.placeholder((symbol("n"), n), d) for n, d in ((96, "float32"), (6400, "uint8")))
    w, zero = codes(1, "int8", 6400, 50), builder.constant(0, "int8")
    sums = builder.contract_integers(a, builder.constant(7), builder.constant(w), zero)
    routine = builder.finish([x, a], [builder.matmul_blocks(x, packed, blocks), sums])
    kernel, x, a = kernel_of(routine), normal(0, 45, 96), codes(2, "uint8", 45, 6400)
    (floats,), (integers,) = kernel.run_one(kernel.new_lane(), [[x], [a]])
    np.testing.assert_allclose(floats, x @ weights, atol=1e-4)
    np.testing.assert_array_equal(integers, (a.astype(int) - 7) @ w)
    target = Target("aarch64-unknown-linux-gnu", "neoverse-n1", "", 16, 32)
    assert jit.assemble(emit(schedule(routine), target, Pool(in_memory)), target)[18] == 183
