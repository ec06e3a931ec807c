"""Models with functions, loops, sequences, unknown operators."""

import numpy as np
import pytest

import dataflow as df
from dataflow.graph.generic import KERNELS
from dataflow.program import plan_of
from tests.onnx.models import graph_of, save_text, session

TOKENS = list(np.random.default_rng(0).uniform(-1, 2, (4, 3, 2)).astype(np.float32))
FUNCTION = '<domain: "local", opset_import: ["": 18, "local": 1]>'

NATIVE = {
    "functions": f"""{{ a = local.Twice<slope = 0.5>(x)  y = local.Twice(a) }}
        {FUNCTION} Twice<slope: float = 0.25>(p) => (q) {{
            r = local.Leak<leak = @slope>(p)  q = Add(r, r) }}
        {FUNCTION} Leak<leak>(p, low) => (q) {{
            r = LeakyRelu<alpha: float = @leak>(p)  q = Clip(r, low) }}""",
    "a loop that slices by its counter": """
        <int64 n = {3}, bool yes = {1}, int64[1] axes = {0}, int64[1] one = {1}> {
        none = SequenceEmpty()
        rows = Loop(n, yes, none) <body = b (int64 i, bool c, s) => (bool d, t) {
            start = Unsqueeze(i, axes)  end = Add(start, one)  row = Slice(x, start, end, axes)
            d = Identity(c)  t = SequenceInsert(s, row, i) }>
        shorter = SequenceErase(rows)
        y = ConcatFromSequence<axis = 1>(shorter) }""",
    "a long loop": """<int64 n = {500}, bool yes = {1}> {
        last, y = Loop(n, yes, x) <body = b (int64 i, bool c, float[3, 2] s) => (bool d, t, u) {
            d = Identity(c)  t = Cos(s)  u = Add(t, x) }> }""",
    "a scan": """<float[3] zeros = {0, 0, 0}> {
        last, y = Scan(zeros, x) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_input_directions = [1], scan_output_axes = [-1],
            body = b (float[3] s, float[3] r) => (t, u) { t = Add(s, r)  u = Neg(t) }> }""",
    "a quantised layer": """<int8[2, 2] w = {-128, 5, 127, 9}, int8 w0 = {3}> {
        q, scale, q0 = DynamicQuantizeLinear(x)  p = MatMulInteger(q, w, q0, w0)
        f = Cast<to = 1>(p)  g = Mul(f, scale)
        r = QuantizeLinear(g, scale, q0)  y = DequantizeLinear(r, scale, q0) }""",
}
DYNAMIC = {
    "a loop that the data ends": """<bool yes = {1}, float limit = {20}> {
        last, y = Loop("", yes, x) <body = b (int64 i, bool c, float[3, 2] s) => (bool d, t, u) {
            a = Abs(x)  t = Add(s, a)  u = Neg(t)
            total = ReduceSum<keepdims = 0>(t)  d = Less(total, limit) }> }""",
    "branches of different ranks": """<float half = {0.5}> {
        mean = ReduceMean<keepdims = 0>(x)  high = Greater(mean, half)
        z = If(high) <then_branch = t () => (a) { a = Flatten<axis = 0>(x) },
                      else_branch = e () => (b) { b = Identity(mean) }>
        y = Relu(z) }""",
    "sizes from the data": """<float half = {0.5}> {
        high = Greater(x, half)  places = NonZero(high)  rows = Transpose(places)
        y = GatherND(x, rows) }""",
}


def model_of(tmp_path, body):
    return save_text(tmp_path / "m.onnx", "m (float[3, 2] x) => (y) " + body)


@pytest.mark.parametrize("name", NATIVE | DYNAMIC)
def test_it_agrees_with_onnxruntime(name, tmp_path, backend):
    path = model_of(tmp_path, (NATIVE | DYNAMIC)[name])
    program = df.compile(graph_of(df.load_onnx(path)), backend)
    for x, y in zip(TOKENS, program.run_static({"x": TOKENS})["y"], strict=True):
        np.testing.assert_allclose(y, session(path).run(None, {"x": x})[0], atol=1e-5, strict=True)
    if name in NATIVE and backend == "native":
        assert [unit.node for unit in plan_of(program).units] == [None]


def test_an_unknown_operator_takes_a_registered_kernel(tmp_path, backend, monkeypatch):
    path = model_of(tmp_path, "{ a = local.Roll<by = 1>(x)  y = Transpose(a) }")
    graph = graph_of(df.load_onnx(path))
    with pytest.raises(df.GraphError, match=r"(?s)no kernel .*'local.Roll'.*register_kernel"):
        df.compile(graph, backend)
    monkeypatch.setitem(KERNELS, ("numpy", "local.Roll"), lambda x, by: np.roll(x, by))
    (y,) = df.compile(graph, backend).run_static({"x": TOKENS[:1]})["y"]
    np.testing.assert_array_equal(y, np.roll(TOKENS[0], 1).T)


@pytest.mark.parametrize("operator", ["Gather(x, i)", "GatherND(x, i)", "ScatterND(x, i, row)"])
async def test_an_index_out_of_range_fails_its_stream_alone(operator, tmp_path, backend):
    text = "m (int64[1] i) => (y) <float[2, 1] x = {5, 6}, float[1] row = {7}> { y = %s }"
    program = df.compile(
        graph_of(df.load_onnx(save_text(tmp_path / "m.onnx", text % operator))), backend
    )
    async with (
        df.open_supervisor(program) as supervisor,
        supervisor.open_stream() as good,
        supervisor.open_stream() as bad,
    ):
        with pytest.raises(df.NodeError, match="out of bounds"):
            await bad.step({"i": [2**40]})
        assert (await good.step({"i": [-1]}))["y"][0].flat[-1] in (6, 7)


def test_fixed_sizes_stay_known_beside_one_that_varies(tmp_path):
    text = """m (float[n, 3, 2] x) => (y) <int64[2] order = {2, 0}, int64[1] three = {3}> {
        shape = Shape(x)  picked = Gather(shape, order)  wanted = Concat<axis = 0>(picked, three)
        y = Reshape(x, wanted) }"""
    y = graph_of(df.load_onnx(save_text(tmp_path / "m.onnx", text))).outputs["y"]
    assert (y.shape, y.node.operator.name) == ((2, None, 3), "reshape")
