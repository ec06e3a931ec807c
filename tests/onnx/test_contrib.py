"""onnxruntime's own operators against onnxruntime: one by one, and as its tools write them."""

import logging

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16

import dataflow as df
from dataflow.onnx.translate import TRANSLATORS
from tests.onnx.models import port, session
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

U8, I8, I32 = np.uint8, np.int8, np.int32


def rows(*shape):
    return Fed(normal(*shape), 1)


def quantised(*shape, dtype=U8, fed=True):
    x = codes(dtype, *shape)
    return Fed(x, 0) if fed else x, scales(), codes(dtype)


def blocks(bits, size, depth, columns=6):
    count = -(-depth // size)
    given = rows(2, 3, depth), codes(U8, columns, count, size * bits // 8), scales(columns, count)
    return given, {"K": depth, "N": columns, "bits": bits, "block_size": size}


def with_blocks(bits, size, depth, *others):
    given, stated = blocks(bits, size, depth)
    return "MatMulNBits", [*given, *others], stated


OUT = np.float32(0.04), U8(100)
IDS = Fed(I32([[1, 4, 2], [0, 3, 3]]), 1)
MASK = Fed(I32([[1, 1, 1], [1, 1, 0]]), 1)
TABLES = normal(5, 8), normal(4, 8), normal(5, 8), normal(8), normal(8)
QKV = rows(2, 3, 8), normal(8, 24), normal(24)
ANGLES = np.cos(normal(9, 8)), np.sin(normal(9, 8))
PAST = [Fed(normal(1, 2, 4, 16), 2) for _ in "kv"]
GROUPS = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
CASES = [
    ("Gelu", [rows(2, 5)], {}),
    ("BiasGelu", [rows(2, 3, 5), normal(5)], {}),
    ("FastGelu", [rows(2, 3, 5), normal(5)], {}),
    ("QuickGelu", [rows(2, 5)], {}),
    (
        "FusedConv",
        [Fed(normal(1, 4, 9), 2), normal(6, 2, 3), normal(6)],
        {"activation": "Clip", "activation_params": [-1.0, 2.0], "group": 2, "pads": [1, 0]},
    ),
    (
        "FusedConv",
        [Fed(normal(1, 2, 4, 4)), normal(3, 2, 1, 1), None, normal(1, 3, 4, 4)],
        {"activation": "HardSigmoid", "activation_params": [0.3, 0.4]},
    ),
    (
        "FusedGemm",
        [rows(4, 3), normal(5, 4), normal(5)],
        {"activation": "LeakyRelu", "activation_alpha": 0.2, "transA": 1, "transB": 1, "beta": 2.0},
    ),
    (
        "FusedGemm",
        [Fed(normal(3, 4)), normal(4, 5)],
        {"activation": "ScaledTanh", "activation_alpha": 2.0, "activation_beta": 0.5},
    ),
    (
        "FusedMatMul",
        [Fed(normal(3, 2, 4)), Fed(normal(5, 2, 4))],
        {"transBatchA": 1, "transBatchB": 1, "transB": 1, "alpha": 0.5},
    ),
    ("TransposeMatMul", [Fed(normal(2, 4, 3), 2), normal(4, 5)], {"transA": 1}),
    ("SimplifiedLayerNormalization", [rows(2, 3, 8), normal(8)], {"domain": "", "outputs": 2}),
    (
        "SkipLayerNormalization",
        [rows(2, 3, 8), rows(1, 3, 8), normal(8), normal(8), normal(8)],
        {"outputs": [0, 3]},
    ),
    (
        "SkipSimplifiedLayerNormalization",
        [rows(2, 3, 8), rows(2, 3, 8), normal(8), normal(8)],
        {"outputs": [0, 3]},
    ),
    ("EmbedLayerNormalization", [IDS, IDS, *TABLES, MASK], {"outputs": 3}),
    (
        "EmbedLayerNormalization",
        [IDS, None, *TABLES[:2], None, *TABLES[3:], None, I32([[3, 0, 1]])],
        {"outputs": 2},
    ),
    (
        "QEmbedLayerNormalization",
        [IDS, IDS, *(codes(U8, *t.shape) for t in TABLES), MASK, *scales(5), *codes(U8, 5)],
        {"outputs": 2},
    ),
    ("Attention", [*QKV, MASK], {"num_heads": 2}),
    (
        "Attention",
        [*QKV, Fed(I32([3, 2])), None, normal(1, 2, 3, 3)],
        {"num_heads": 2, "qkv_hidden_sizes": [6, 6, 12], "scale": 0.3},
    ),
    ("Attention", [*QKV, Fed(I32([3, 2, 1, 0]))], {"num_heads": 2, "mask_filter_value": -3.0}),
    (
        "Attention",
        [*QKV, None, Fed(normal(2, 2, 2, 5, 4), 3)],
        {"num_heads": 2, "unidirectional": 1, "outputs": 2},
    ),
    (
        "QAttention",
        [
            Fed(codes(U8, 2, 3, 8), 1),
            codes(I8, 8, 24),
            normal(24),
            scales(),
            scales(24),
            MASK,
            U8(120),
            codes(I8, 24),
        ],
        {"num_heads": 2},
    ),
    ("MultiHeadAttention", [*(rows(2, 3, 8) for _ in "qkv"), normal(24), MASK], {"num_heads": 2}),
    (
        "MultiHeadAttention",
        [*(rows(1, 3, 32) for _ in "qkv"), None, None, None, *PAST],
        {"num_heads": 2, "unidirectional": 1, "outputs": 3},
    ),
    ("RotaryEmbedding", [rows(2, 3, 32), Fed(np.array([2])), *ANGLES], {"interleaved": 1}),
    (
        "RotaryEmbedding",
        [Fed(normal(1, 2, 3, 20), 2), Fed(np.array([[5, 0, 8]]), 1), *ANGLES],
        {"rotary_embedding_dim": 16, "num_heads": 2},
    ),
    (
        "GroupQueryAttention",
        [
            rows(1, 3, 64),
            rows(1, 3, 32),
            rows(1, 3, 32),
            *PAST,
            Fed(I32([6])),
            Fed(I32(7)),
            *ANGLES,
        ],
        {**GROUPS, "do_rotary": 1, "softcap": 2.0},
    ),
    (
        "GroupQueryAttention",
        [rows(1, 1, 128), None, None, *PAST, Fed(I32([4])), Fed(I32(5))],
        {**GROUPS, "local_window_size": 2},
    ),
    ("QuantizeLinear", [rows(2, 5), scales(), np.int16(3)], {}),
    ("DequantizeLinear", [Fed(codes(I8, 2, 5), 0), scales(5), codes(I8, 5)], {"axis": 1}),
    (
        "DynamicQuantizeMatMul",
        [rows(2, 3, 20), codes(I8, 20, 9), scales(9), codes(I8, 9), normal(9)],
        {},
    ),
    (
        "MatMulIntegerToFloat",
        [
            Fed(codes(U8, 3, 20), 0),
            codes(U8, 20, 9),
            scales(),
            scales(9),
            U8(7),
            codes(U8, 9),
            normal(9),
        ],
        {},
    ),
    ("MatMulIntegerToFloat", [Fed(codes(U8, 3, 20), 0), codes(I8, 20, 9), scales(9), scales()], {}),
    (
        "DynamicQuantizeLSTM",
        [
            Fed(normal(4, 2, 8), 0),
            codes(I8, 2, 8, 20),
            codes(I8, 2, 5, 20),
            normal(2, 40),
            *[None] * 4,
            scales(2, 20),
            np.zeros((2, 20), I8),
            scales(2),
            np.zeros(2, I8),
        ],
        {"hidden_size": 5, "direction": "bidirectional", "outputs": 3},
    ),
    (
        "QGemm",
        [
            *quantised(3, 8),
            codes(I8, 6, 8),
            scales(6),
            np.zeros(6, I8),
            codes(I8, 6).astype(I32),
            *OUT,
        ],
        {"transB": 1, "alpha": 0.5},
    ),
    ("QGemm", [*quantised(8, 3), *quantised(8, 6, fed=False)], {"transA": 1}),
    ("QLinearAdd", [*quantised(4, 9), *quantised(9, fed=False), *OUT], {}),
    ("QLinearMul", [*quantised(4, 9, dtype=I8), *quantised(4, 1, dtype=I8), OUT[0]], {}),
    ("QLinearSigmoid", [*quantised(4, 9), np.float32(1 / 256), U8(0)], {}),
    ("QLinearLeakyRelu", [*quantised(4, 9), *OUT], {"alpha": 0.3}),
    ("QLinearSoftmax", [*quantised(2, 4, 9), np.float32(1 / 256), U8(0)], {"opset": 13, "axis": 1}),
    ("QLinearSoftmax", [*quantised(2, 4, 9), np.float32(1 / 256), U8(0)], {"opset": 12, "axis": 1}),
    ("QLinearConcat", [*OUT, *quantised(2, 9), *quantised(3, 9)], {"axis": 0}),
    (
        "QLinearAveragePool",
        [*quantised(2, 7, 7, 3), *OUT],
        {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "channels_last": 1},
    ),
    ("QLinearGlobalAveragePool", [*quantised(2, 9, 3, 3), *OUT], {}),
    ("QLinearWhere", [Fed(normal(4, 9) > 0), *quantised(4, 9), *quantised(9, fed=False), *OUT], {}),
    (
        "QLinearConv",
        [*quantised(1, 6, 6, 4), codes(I8, 8, 4, 3, 3), scales(8) / 9, np.zeros(8, I8), *OUT],
        {"channels_last": 1, "pads": [1] * 4},
    ),
    with_blocks(4, 32, 70),
    with_blocks(4, 16, 48, codes(U8, 6, 2), None, normal(6)),
    with_blocks(4, 16, 40, normal(6, 3) + 8),
    with_blocks(4, 16, 32, None, I32(np.arange(32) % 2)),
    with_blocks(8, 32, 64, codes(U8, 6, 2)),
    with_blocks(2, 16, 80, codes(U8, 6, 2)),
    (
        "GatherBlockQuantized",
        [codes(INT4, 5, 48), Fed(np.array([[0, -1, 3]]), 1), scales(5, 2), codes(INT4, 5, 2)],
        {"block_size": 32},
    ),
    (
        "GatherBlockQuantized",
        [codes(UINT4, 40, 3), Fed(np.array([39, -24, 3]), 0), scales(3, 3)],
        {"block_size": 16, "quantize_axis": 0},
    ),
    (
        "GatherBlockQuantized",
        [codes(U8, 5, 24), Fed(np.array([4, 5, -6, 0]), 0), scales(5, 3)],
        {"block_size": 16},
    ),
    (
        "GatherBlockQuantized",
        [codes(U8, 5, 24), Fed(np.array([4, 0]), 0), scales(5, 3), codes(U8, 5, 2)],
        {"block_size": 16},
    ),
]


def single(operator, inputs, stated):
    model, stated = Model(), {"domain": MICROSOFT, "outputs": 1, **stated}
    kept = stated["outputs"] if isinstance(stated["outputs"], list) else range(stated["outputs"])
    getattr(model, operator)(*inputs, **{**stated, "outputs": max(kept) + 1})
    made = model.nodes[0].output
    made[:] = [name if place in kept else "" for place, name in enumerate(made)]
    return model.bytes(*filter(None, made)), model.feeds


def test_every_operator_has_a_case():
    ours = {name.removeprefix(f"{MICROSOFT}.") for name in TRANSLATORS if not onnx.defs.has(name)}
    assert ours == {operator for operator, *_ in CASES}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_it_agrees_with_onnxruntime(case):
    """Compiling costs the most, so of the plain compositions only some go to machine code."""
    place = list(map(id, CASES)).index(id(case))
    check(*single(*case), natively=place % 4 == 1 or case[0].startswith(("Dyn", "Gather", "Mat")))


def test_the_optimisers_layer_normalization_is_read_in_an_opset_that_lacks_it():
    m = Model(opset=11)
    check(
        m.bytes(m.LayerNormalization(rows(2, 3, 8), normal(8), normal(8))), m.feeds, natively=False
    )


def changed(case, inputs=(), **stated):
    (operator, given, before), inputs = case, dict(inputs)
    return operator, [inputs.get(place, x) for place, x in enumerate(given)], before | stated


def case_of(operator):
    return next(case for case in CASES if case[0] == operator)


FOUR_BITS = with_blocks(4, 16, 48, codes(U8, 6, 2))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (changed(FOUR_BITS, {1: codes(U8, 6, 3, 7)}), r"packed weights of shape \(6, 3, 8\)"),
        (changed(FOUR_BITS, {2: scales(3, 6)}), r"scales of shape \(6, 3\)"),
        (changed(FOUR_BITS, {3: codes(U8, 6, 3)}), r"zero points of shape \(6, 2\)"),
        (changed(FOUR_BITS, {2: None}), "lacks its input scales"),
        (changed(FOUR_BITS, block_size=24), "power of 2"),
        (changed(FOUR_BITS, block_size=32), "packed weights"),
        (changed(FOUR_BITS, K=40), "K=40"),
        (changed(FOUR_BITS, bits=3), "bits=3 is not supported"),
        (changed(FOUR_BITS, colour=1), "attribute 'colour' is not supported"),
        (changed(FOUR_BITS, weight_prepacked=1), "one processor.*ORT_ENABLE_EXTENDED"),
        (changed(case_of("GatherBlockQuantized"), block_size=16), r"of shape \(5, 3\)"),
        (changed(case_of("DynamicQuantizeMatMul"), {2: scales(8)}), "one scale"),
        (changed(case_of("DynamicQuantizeLSTM"), {8: scales(2, 5)}), "a scale and a zero point"),
        (changed(case_of("QLinearAdd"), {6: scales(9)}), "one output scale"),
        (changed(case_of("FusedConv"), activation="Swirl"), "activation 'Swirl'"),
        (("Conv", [rows(1, 8, 3)], {"domain": "com.microsoft.nchwc"}), "nchwc.Conv.*one processor"),
        (("NhwcMaxPool", [rows(1, 8, 3)], {}), "NhwcMaxPool.*one processor"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(case, message):
    with pytest.raises(df.GraphError, match=rf"node '{case[0]}0\.0'.*{message}"):
        compiled(single(*case)[0])


def test_a_cache_with_spare_rows_fails_its_stream():
    model, feeds = single(*changed(case_of("GroupQueryAttention"), {5: Fed(I32([3]))}))
    with pytest.raises(df.NodeError, match="no spare rows"):
        run(compiled(model, "numpy"), feeds)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """An embedding, a convolution and a block of a transformer."""
    m, f32 = Model(), np.float32
    x = m.Gather(normal(50, 32), Fed(np.arange(12)[None] * 4, 1))
    y = m.Conv(m.Transpose(x, perm=[0, 2, 1]), normal(32, 32, 3) / 9, normal(32), pads=[1, 1])
    x = m.Add(x, m.Transpose(m.LeakyRelu(y), perm=[0, 2, 1]))
    x = m.LayerNormalization(x, normal(32), normal(32))
    y = m.Add(m.MatMul(x, normal(32, 64) / 6), normal(64))
    y = m.Mul(m.Mul(y, m.Add(m.Erf(m.Div(y, f32(2**0.5))), f32(1))), f32(0.5))
    scores = m.Softmax(m.Div(m.MatMul(y, m.Transpose(y, perm=[0, 2, 1])), f32(32)))
    x = m.Add(x, m.MatMul(m.MatMul(scores, y), normal(64, 32) / 8))
    y = m.Tanh(m.Gemm(m.Squeeze(x, [0]), normal(16, 32) / 9, normal(16), transB=1))
    model = onnx.load_from_string(m.bytes(y))
    model.graph.output[0].CopyFrom(port(y, [None, 16]))
    onnx.save(model, path := tmp_path_factory.mktemp("tools") / "plain.onnx")
    return path, m.feeds


def dynamic(path, made, feeds):
    quantization.quantize_dynamic(path, made, per_channel=True, reduce_range=True)


def static(form):
    def tool(path, made, feeds):
        reader, given = type("Reader", (), {}), iter([feeds])
        reader.get_next = lambda: next(given, None)
        options = {"per_channel": True, "reduce_range": True}
        options["activation_type"] = quantization.QuantType.QUInt8
        quantization.quantize_static(path, made, reader, form, **options)

    return tool


def four_bits(form):
    def tool(path, made, feeds):
        options = {"quant_format": form, "op_types_to_quantize": ("MatMul", "Gather")}
        if form == quantization.QuantFormat.QDQ:
            del options["op_types_to_quantize"]
        quantiser = MatMulNBitsQuantizer(onnx.load(path), block_size=16, **options)
        quantiser.process()
        onnx.save(quantiser.model.model, made, save_as_external_data=True, size_threshold=600)

    return tool


def halves(path, made, feeds):
    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), made)


def optimised(path, made):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(made)
    onnxruntime.InferenceSession(path, options)
    return made


FORMS = quantization.QuantFormat
TOOLS = {
    "none": (lambda path, made, feeds: made.write_bytes(path.read_bytes()), "float32"),
    "dynamic": (dynamic, "int8"),
    "pairs": (static(FORMS.QDQ), "int8"),
    "operators": (static(FORMS.QOperator), "int8"),
    "4 bits": (four_bits(FORMS.QOperator), "uint4"),
    "4-bit pairs": (four_bits(FORMS.QDQ), "uint4"),
    "float16": (halves, "float16"),
}


@pytest.mark.parametrize("name", TOOLS)
def test_a_tools_model_is_as_near_the_float_one_as_in_onnxruntime(name, plain, tmp_path, caplog):
    (path, feeds), (tool, dtype) = plain, TOOLS[name]
    caplog.set_level(logging.ERROR)
    tool(path, made := tmp_path / "made.onnx", feeds)
    (exact,), (theirs,) = (session(each).run(None, feeds) for each in (path, made))
    is_native = name in ("dynamic", "pairs", "float16")
    program = compiled(made, "native" if is_native else "numpy")
    fused = compiled(optimised(made, tmp_path / "fused.onnx"), "numpy")
    for each in program, fused:
        (ours,) = run(each, feeds)
        assert np.linalg.norm(ours - exact) <= 1.1 * np.linalg.norm(theirs - exact) + 1e-4
    if name in ("none", "4 bits"):
        assert_agree(run(fused, feeds), [theirs])
    assert not is_native or program.report().unfused == {}
    assert program.report().bytes_by_type[dtype] >= 2048
