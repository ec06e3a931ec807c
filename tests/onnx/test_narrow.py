"""Quantised and float16 models give what ONNX says, and their weights stay narrow."""

import numpy as np
import onnx
import pytest
import trio
from onnx import TensorProto

import dataflow as df
from tests.onnx.models import graph_of, save_text, session
from tests.onnx.narrow import (
    INT4,
    MICROSOFT,
    UINT4,
    Fed,
    Model,
    assert_agree,
    check,
    codes,
    compiled,
    normal,
    run,
    scales,
)
from tests.shared import packaged_silero

U8, I8, F16 = np.uint8, np.int8, np.float16


def weight(m, dtype, shape, axis=None, block_size=0, has_zero=True):
    each = () if axis is None else (shape[axis],)
    if block_size:
        each = tuple(-(-n // block_size) if a == axis else n for a, n in enumerate(shape))
    given = codes(dtype, *shape), scales(*each), *[codes(dtype, *each)] * has_zero
    return m.DequantizeLinear(*given, axis=axis or 0, block_size=block_size)


def paired(m, x):
    how = np.float32(0.03), U8(120)
    return m.DequantizeLinear(m.QuantizeLinear(x, *how), *how)


def rows():
    return Fed(normal(3, 80), 0)


def image():
    return Fed(normal(1, 8, 10), 2)


def ids():
    return Fed(np.array([[3, -1, 40]]), 1)


def halved(m, *shape):
    return m.Cast((normal(*shape) / 8).astype(F16), to=TensorProto.FLOAT)


WEIGHTS = {
    "by column": (lambda m: m.MatMul(rows(), weight(m, I8, (80, 64), 1, has_zero=False)), "int8"),
    "with zero points": (lambda m: m.MatMul(Fed(normal(80)), weight(m, U8, (80, 64), 1)), "uint8"),
    "by row": (lambda m: m.MatMul(rows(), weight(m, U8, (80, 64), 0)), "uint8"),
    "on the left": (
        lambda m: m.MatMul(weight(m, I8, (64, 80), 0), Fed(normal(2, 80, 3), 2)),
        "int8",
    ),
    "reshaped": (lambda m: m.MatMul(rows(), m.Reshape(weight(m, I8, (5120,)), [80, 64])), "int8"),
    "in a batch": (lambda m: m.MatMul(rows(), weight(m, I8, (2, 80, 32), 2)), "int8"),
    "pairs": (lambda m: m.MatMul(paired(m, rows()), weight(m, U8, (80, 64))), "uint8"),
    "pairs around Gemm": (
        lambda m: m.Gemm(paired(m, rows()), weight(m, I8, (64, 80), 0), normal(64), transB=1),
        "int8",
    ),
    "blocks": (lambda m: m.MatMul(rows(), weight(m, INT4, (80, 128), 0, 32)), "uint4"),
    "blocks, transposed": (
        lambda m: m.MatMul(rows(), m.Transpose(weight(m, UINT4, (127, 80), 1, 16, False))),
        "uint4",
    ),
    "blocks of bytes": (lambda m: m.MatMul(rows(), weight(m, I8, (80, 64), 0, 20)), "uint8"),
    "4 bits by column": (lambda m: m.MatMul(rows(), weight(m, INT4, (80, 127), 1)), "uint4"),
    "a table": (lambda m: m.Gather(weight(m, U8, (80, 64), 0), ids()), "uint8"),
    "a table in blocks": (lambda m: m.Gather(weight(m, INT4, (160, 64), 1, 32), ids()), "int4"),
    "a table of float16": (lambda m: m.Gather(halved(m, 64, 80), ids(), axis=1), "float16"),
    "Conv": (
        lambda m: m.Conv(image(), weight(m, U8, (256, 4, 5), 0), group=2, pads=[2, 1]),
        "uint8",
    ),
    "pairs around Conv": (
        lambda m: m.Conv(
            paired(m, image()), weight(m, I8, (128, 8, 5), 0), normal(128), pads=[2, 1]
        ),
        "int8",
    ),
    "ConvTranspose": (
        lambda m: m.ConvTranspose(
            image(), weight(m, I8, (8, 128, 5), 1), normal(256), group=2, strides=[2]
        ),
        "int8",
    ),
    "Einsum": (lambda m: m.Einsum(rows(), halved(m, 64, 80), equation="ik,jk->ij"), "float16"),
    "LSTM": (
        lambda m: m.LSTM(
            Fed(normal(3, 1, 8), 0), halved(m, 1, 128, 8), halved(m, 1, 128, 32), hidden_size=32
        ),
        "float16",
    ),
    "GRU": (
        lambda m: m.GRU(
            Fed(normal(3, 1, 8), 0),
            halved(m, 1, 120, 8),
            weight(m, I8, (1, 120, 40), 1),
            hidden_size=40,
        ),
        "int8",
    ),
}


def built(build):
    m = Model()
    return m.bytes(build(m)), m.feeds


def stays_narrow(report, dtype):
    return report.bytes_by_type[dtype] > max(4000, 0.5 * report.constant_bytes)


@pytest.mark.parametrize("name", WEIGHTS)
def test_weights_stay_as_the_file_has_them(name):
    build, dtype = WEIGHTS[name]
    assert stays_narrow(check(*built(build), 3e-5), dtype)


@pytest.mark.parametrize("name", WEIGHTS)
def test_saving_and_export_keep_them_narrow(name, tmp_path):
    model, feeds = built(WEIGHTS[name][0])
    graph, expected = graph_of(df.load_onnx(model)), session(model).run(None, feeds)
    df.save(graph, saved := tmp_path / "saved.onnx")
    df.export_onnx(graph, exported := tmp_path / "exported.onnx")
    assert_agree(session(exported).run(None, feeds), expected, 3e-5)
    sizes = df.compile(graph, "numpy").report().constant_bytes
    for program in df.compile(df.load(saved), "numpy"), compiled(exported, "numpy"):
        assert_agree(run(program, feeds), expected, 3e-5)
        assert program.report().constant_bytes < 1.3 * sizes
    assert sum(t.ByteSize() for t in onnx.load(exported).graph.initializer) < 2 * len(model)


def test_an_export_with_blocks_keeps_its_fourier_transform(tmp_path):
    model, feeds = built(WEIGHTS["blocks"][0])
    graph = df.Graph()
    graph.output("y", abs(df.load_onnx(model)(graph.input("x0", (3, 80)))) + 1)
    graph.output("z", abs(df.ops.rfft(graph.outputs["y"])))
    df.export_onnx(graph, path := tmp_path / "exported.onnx")
    assert_agree(session(path).run(None, feeds), run(df.compile(graph, "numpy"), feeds))


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_integer_products_are_exact_at_the_extremes(backend):
    m, a, b = Model(), np.full((2, 5000), 255, U8), np.full((5000, 20), -128, I8)
    a[1], b[:, 1], a_zero, b_zero = codes(U8, 5000), 127, U8([0, 255]), codes(I8, 20)
    b_zero[:2] = 0
    sums = m.MatMulInteger(Fed(a, 0), b, Fed(a_zero, 0), b_zero)
    taps = m.ConvInteger(Fed(a[..., None]), b.T[..., None], Fed(U8(9)), b_zero, pads=[1, 0])
    sums, taps = run(compiled(m.bytes(sums, taps), backend), m.feeds)
    weights = b.astype(np.int64) - b_zero
    assert sums[0, 0] == 5000 * 255 * -128
    np.testing.assert_array_equal(sums, (a.astype(np.int64) - a_zero[:, None]) @ weights)
    np.testing.assert_array_equal(taps[..., 1], (a.astype(np.int64) - 9) @ weights)
    assert not taps[..., 0].any()


def test_padding_that_varies_is_made_of_the_zero_point():
    m = Model()
    given = Fed(codes(U8, 1, 4, 9), 2), codes(U8, 6, 4, 4), U8(77), U8(3)
    check(m.bytes(m.ConvInteger(*given, auto_pad="SAME_UPPER", strides=[2])), m.feeds)


def test_codes_of_4_bits_are_held_to_their_range():
    m, how = Model(), (np.float32(0.2), np.array(-2, INT4))
    y = m.DequantizeLinear(m.QuantizeLinear(Fed(3 * normal(5, 7), 0), *how), *how)
    check(m.bytes(y), m.feeds)


def test_no_other_operator_takes_them_for_bytes():
    with pytest.raises(df.GraphError, match="CastLike0.0': an input of 2 or 4 bits"):
        compiled(misfit("CastLike", rows(), codes(INT4, 2)))


def dynamic_layer(m):
    quantised, scale, zero = m.DynamicQuantizeLinear(Fed(normal(2, 8), 0), outputs=3)
    total = m.Cast(m.MatMulInteger(quantised, codes(I8, 8, 16), zero), to=TensorProto.FLOAT)
    return m.bytes(m.Mul(total, scale), quantised, scale, zero)


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_each_stream_has_its_own_scale_whatever_the_others_hold(backend):
    model = dynamic_layer(Model())
    tokens = [normal(2, 8), 900 * normal(1, 8), normal(0, 8), np.zeros((1, 8), np.float32)]
    tokens += [np.float32([[1, x, -2, 0, 0, 0, 0, 0]]) for x in (np.inf, -np.inf)]
    tokens += [np.float32([[np.nan, 0, 0, 0, 0, 0, 0, 0], [3, 0, 1, 0, 0, 0, -1, 2]])]
    program, found = compiled(model, backend), {}

    async def one(service, number):
        async with service.open_stream() as stream:
            found[number] = await stream.step({"x0": tokens[number]})

    async def main():
        async with df.open_supervisor(program) as service, trio.open_nursery() as nursery:
            for number in range(len(tokens)):
                nursery.start_soon(one, service, number)

    trio.run(main)
    for number, token in enumerate(tokens):
        for name, theirs in zip(
            program.outputs, session(model).run(None, {"x0": token}), strict=True
        ):
            np.testing.assert_array_equal(found[number][name][0], theirs, strict=True)


def misfit(operator, *inputs, **stated):
    m = Model()
    return m.bytes(getattr(m, operator)(*inputs, **stated))


BYTES = Fed(codes(U8, 4, 6))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (misfit("DequantizeLinear", BYTES, scales(4)), "one scale .* along axis 1, got"),
        (misfit("DequantizeLinear", BYTES, scales(4, 6)), "one scale"),
        (misfit("DequantizeLinear", BYTES, scales(6), codes(U8, 5)), "one zero point"),
        (misfit("DequantizeLinear", BYTES, scales(6), axis=2), "axis 2 is out of range"),
        (misfit("DequantizeLinear", BYTES, scales(4, 3), block_size=4), r"shape \(4, 2\)"),
        (misfit("DequantizeLinear", BYTES, scales(4, 3), block_size=-2), "block_size from 1 up"),
        (
            misfit("QuantizeLinear", Fed(normal(4, 6)), scales(1, 3), block_size=2),
            r"shape \(4, 3\)",
        ),
        (misfit("MatMulInteger", BYTES, codes(I8, 6, 3), None, codes(I8, 6)), "one zero point"),
        (
            misfit("MatMulInteger", BYTES, codes(I8, 6, 3), codes(U8, 4, 6)),
            r"broadcasts to \(4, 1\)",
        ),
        (
            misfit("ConvInteger", Fed(codes(U8, 1, 2, 5)), codes(I8, 3, 2, 1), codes(U8, 2)),
            "one zero point",
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_scale_or_zero_point_that_does_not_fit_is_refused(model, message):
    with pytest.raises(df.GraphError, match=rf"node '\w+0\.0': .*{message}"):
        compiled(model)


@pytest.mark.parametrize("change", [-1, 1])
def test_packed_codes_of_the_wrong_length_are_refused(change):
    model = onnx.load_from_string(built(WEIGHTS["blocks"][0])[0])
    tensor = model.graph.initializer[0]
    tensor.raw_data = bytes(len(tensor.raw_data) + change)
    with pytest.raises(df.GraphError, match="node 'DequantizeLinear0.0': .*5120 bytes"):
        compiled(model)


def test_float16_is_computed_in_float32_and_rounded_where_it_leaves():
    m, x, w = Model(), normal(3, 80, dtype=F16), normal(80, 64, dtype=F16)
    large = m.Mul(m.MatMul(Fed(x, 0), w), F16(60000))
    y = m.FastGelu(m.Div(large, F16(60000)), domain=MICROSOFT)
    program = compiled(m.bytes(y, large))
    y, large = run(program, m.feeds)
    exact = x.astype(float) @ w.astype(float)
    gelu = exact / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (exact + 0.044715 * exact**3)))
    np.testing.assert_allclose(y, gelu, 6e-4, 1e-5)
    assert (y.dtype, large.dtype, np.isinf(large).any()) == (F16, F16, True)
    assert program.report().unfused == {}
    assert stays_narrow(program.report(), "float16")


def test_a_cast_to_float16_still_rounds():
    m = Model()
    half = m.Cast(Fed(np.float32([0.1, 1e6])), to=TensorProto.FLOAT16)
    model = m.bytes(m.Cast(half, to=TensorProto.FLOAT), m.Equal(half, F16(0.1)))
    back, is_same = run(compiled(model), m.feeds)
    assert (back.tolist(), is_same.tolist()) == ([F16(0.1), np.inf], [True, False])


def test_a_cache_of_float16_grows_in_machine_code(tmp_path):
    text = """g (float16[1,2] x, float16[n,2] past) => (float16[2] y, float16[m,2] present) {
        twice = Add(x, x)
        present = Concat<axis=0>(past, twice)
        axes = Constant<value_ints=[0]>()
        y = ReduceSum<keepdims=0>(present, axes) }"""
    program = compiled(save_text(tmp_path / "m.onnx", text), state="auto")
    found = program.run_static({"x": [F16([[1, 0.5]])] * 3})["y"]
    np.testing.assert_array_equal(found, F16([[2, 1], [4, 2], [6, 3]]), strict=True)
    assert program.report().unfused == {}


def wide_layers(m):
    table = m.name(normal(200, 32))
    x = m.Gather(table, Fed(np.array([[3], [199], [7]]), 0))
    x = m.GRU(x, normal(1, 96, 32) / 6, normal(1, 96, 32) / 6, hidden_size=32)
    x = m.Conv(m.Reshape(x, [-1, 32, 1]), normal(32, 32, 1) / 6)
    x = m.Gemm(
        m.Flatten(x),
        normal(32, 32) * np.float32(2) ** np.arange(-31, 1, dtype="f")[:, None],
        transB=1,
    )
    return m.MatMul(x, m.Transpose(table))


@pytest.mark.parametrize(("weights", "tolerance"), [("int8", 0.03), ("float16", 0.002)])
def test_a_float_models_weights_are_narrowed_on_request(weights, tolerance, tmp_path):
    model, feeds = built(wide_layers)
    plain, narrow = compiled(model, "numpy"), compiled(model, weights=weights)
    assert_agree(run(narrow, feeds), run(plain, feeds), tolerance)
    assert_agree(run(narrow, feeds), run(compiled(model, "numpy", weights=weights), feeds))
    sizes = narrow.report().bytes_by_type
    assert sizes[weights] // 32 == (2 * 200 + 2 * 96 + 2 * 32) * np.dtype(weights).itemsize
    assert sizes.get("float32", 0) < 0.2 * sizes[weights]
    assert f"KiB of {weights}" in repr(narrow.report())
    assert weights not in compiled(model, "numpy").report().bytes_by_type  # nor by way of the cache
    df.save(graph_of(df.load_onnx(model, weights=weights)), path := tmp_path / "saved.onnx")
    assert sum(t.ByteSize() for t in onnx.load(path).graph.initializer) < 1.4 * sizes[weights]


def test_a_saved_graph_has_no_wide_copy_in_its_branches(tmp_path):
    graph, path = df.Graph(), tmp_path / "saved.onnx"
    model = df.load_onnx(packaged_silero(), state="auto", weights="int8")
    graph.output("y", model(graph.input("x", (1, 576)), graph.input("sr", (), "int64")))
    df.save(graph, path)
    assert path.stat().st_size < 0.3 * packaged_silero().stat().st_size
    feeds = {"x": normal(1, 576) / 9, "sr": np.array(16000)}
    ours, again = (run(df.compile(each, "numpy"), feeds) for each in (graph, df.load(path)))
    np.testing.assert_array_equal(ours, again)


@pytest.mark.parametrize("weights", ["int8", "float16"])
@pytest.mark.parametrize("odd", [0, np.inf, 1e30, 1e-30])
def test_weights_that_a_narrow_type_cannot_hold_come_to_no_harm(weights, odd):
    table = np.full((64, 32), odd, np.float32)
    table[::2] = 0
    model, feeds = built(lambda m: m.Gather(table, Fed(np.array([0, 1]))))
    np.testing.assert_allclose(
        *run(compiled(model, "numpy", weights=weights), feeds), table[:2], 1e-6
    )


def test_trainable_weights_stay_wide_and_gradients_pass_through_narrow_ones():
    m = Model()
    x = m.MatMul(Fed(normal(3, 40)), normal(40, 80))
    y = m.Add(m.MatMul(x, weight(m, INT4, (80, 64), 0, 32)), m.MatMul(x, normal(80, 64)))
    graph = df.Graph()
    model = df.load_onnx(m.bytes(y), weights="int8", trainable="w0")
    graph.output("loss", model(graph.input("x0", (3, 40))).sum())
    program, feeds = df.compile(graph, "numpy"), {"x0": [m.feeds["x0"]]}
    slopes = df.gradients(program, feeds, "loss")["w0"]
    start, step = graph.defaults["w0"], normal(40, 80)
    (low,), (high,) = (
        program.run_static(feeds, parameters={"w0": w})["loss"] for w in (start, start + step)
    )
    assert high - low == pytest.approx((slopes * step).sum(), rel=1e-3)


def test_another_type_of_weights_is_refused():
    with pytest.raises(df.GraphError, match='weights= takes "int8" or "float16", got \'int4\''):
        df.load_onnx(dynamic_layer(Model()), weights="int4")
