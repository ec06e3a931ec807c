"""Finding a model's state, starting it, and letting it grow."""

import numpy as np
import pytest

import dataflow as df
from dataflow.graph.types import TokenType
from dataflow.onnx.state_detection import find_state
from dataflow.program import plan_of
from tests.onnx.models import graph_of, save_accumulator, save_text
from tests.running import listed
from tests.shared import packaged_silero


def ports(text):
    """`h=4` is a vector of 4. With no size it has 1."""
    pairs = (f"{each}=1".split("=")[:2] for each in text.split())
    return {name: TokenType((int(size),), np.dtype("float32")) for name, size in pairs}


@pytest.mark.parametrize(
    ("inputs", "outputs", "pairs"),
    [
        ("x h0 c0", "y cn hn", "cn<c0 hn<h0"),
        ("x h_0 c_0", "y h_n c_n", "h_n<h_0 c_n<c_0"),
        (
            "wav_in cache_in_0 cache_in_1",
            "wav_out cache_out_1 cache_out_0",
            "cache_out_1<cache_in_1 cache_out_0<cache_in_0",
        ),
        (
            "x past_key_values.0.key past_key_values.1.key",
            "y present.0.key present.1.key",
            "present.0.key<past_key_values.0.key present.1.key<past_key_values.1.key",
        ),
        ("h_in x", "h_out y", "h_out<h_in"),
        ("x:0 encState.1 gain=3", "y:0 new_enc_state", "new_enc_state<encState.1"),
        ("input_2 input_3=4", "activation stack=4", "stack<input_3"),
        ("mic far state=4", "clean stateN=4", "stateN<state"),
        ("audio_in", "audio_out level=2", ""),
    ],
)
def test_pairs_by_name_or_by_type(inputs, outputs, pairs):
    expected = dict(pair.split("<") for pair in pairs.split())
    assert find_state(ports(outputs), ports(inputs), {}) == expected


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        ("x input_2=4 input_3=4", "y output_2=4 output_3=4"),
        ("real imag", "out_r out_i"),
        ("total x=2", "total_out y=2"),
    ],
)
def test_a_choice_is_refused_with_the_candidates(inputs, outputs):
    with pytest.raises(df.GraphError, match=r"ambiguous: '\w+' could take \[.*state=\{"):
        find_state(ports(outputs), ports(inputs), {})


def results(model, backend, tokens):
    return listed(df.compile(graph_of(model), backend).run_static({"x": tokens}))["y"]


def test_initial_state(tmp_path, backend):
    path = save_accumulator(tmp_path / "m.onnx")

    def load(**initial):
        return df.load_onnx(path, state="auto", constants={"gain": 1}, initial_state=initial)

    assert results(load(total=[10, 20]), backend, [[1, 2]] * 2) == [[11, 22], [12, 24]]
    assert results(load(total=5), backend, [[1, 2]]) == [[6, 7]]
    with pytest.raises(df.GraphError, match="initial_state 'total': .* got shape \\(3,\\)"):
        load(total=[1, 2, 3])
    with pytest.raises(df.GraphError, match="'x': that input is not a state"):
        load(x=0)


RING = """ring (float[1] x, float[3] ring, int64[1] step)
=> (float[1] y, float[3] ring_out, int64[1] step_out)
<int64[1] one = {1}, int64[1] three = {3}> {
    place = Mod(step, three)
    y = Gather(ring, place)
    ring_out = ScatterElements(ring, place, x)
    step_out = Add(step, one)
}"""


def test_an_integer_state_indexes_a_ring_buffer(tmp_path, backend):
    model = df.load_onnx(save_text(tmp_path / "m.onnx", RING), state="auto")
    assert results(model, backend, [[n] for n in range(1, 6)]) == [[0], [0], [0], [1], [2]]
    assert len(plan_of(df.compile(graph_of(model))).units) == 1


GROWING = """mean (float[1, 2] x, float[n, 2] past) => (float[2] y, float[m, 2] present)
<int64 zero = {0}, int64 one = {1}> {
    present = Concat<axis = 0>(past, x)
    shape = Shape(present)
    length = Gather(shape, zero)
    ages = Range(length, zero, minus)
    minus = Neg(one)
    weights = Cast<to = 1>(ages)
    y = MatMul(weights, present)
}"""


def test_a_state_may_grow(tmp_path, backend):
    path, tokens = save_text(tmp_path / "m.onnx", GROWING), [[[1, 0]], [[0, 1]], [[1, 1]]]
    empty = df.load_onnx(path, state="auto", shapes={"past": (0, 2)})
    assert results(empty, backend, tokens) == [[1, 0], [2, 1], [4, 3]]
    primed = df.load_onnx(path, state="auto", initial_state={"past": [[5, 5]]})
    assert results(primed, backend, tokens[:1]) == [[11, 10]]
    assert results(df.load_onnx(path, state="auto"), backend, tokens) == [[1, 0], [2, 1], [4, 3]]


def cache_model(tmp_path, update, x="B, 2", cache="C, T"):
    """`y` is the sum of the cache and `x`, which lie end to end in `both`."""
    text = f"""m (float[{x}] x, float[{cache}] cache) => (float[?] y, float[?, ?] cache_out)
    <int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] back = {{-6}}, int64[1] end = {{9999}}> {{
        both = Concat<axis = 1>(cache, x)  y = ReduceSum<keepdims = 0>(both, one)
        cache_out = {update} }}"""
    return save_text(tmp_path / "m.onnx", text)


def sums(model, batch, declared=2):
    program = df.compile(graph_of(model, x=(batch, declared)), "numpy")
    return [y[0] for y in program.run_static({"x": [np.ones((batch, 2))] * 4})["y"]]


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    ("x", "cache", "declared"),
    [("B, 2", "B, T", 2), ("?, 2", "?, ?", 2), ("B, T", "B, T", 2), ("B, N", "B, T", None)],
)
def test_a_cache_that_grows_starts_empty(tmp_path, batch, x, cache, declared):
    path = cache_model(tmp_path, "Identity(both)", x, cache)
    model = df.load_onnx(path, state="auto", initial_state={"cache": 100})
    assert sums(model, batch, declared) == [2, 4, 6, 8]


@pytest.mark.parametrize(
    ("update", "length", "expected"),
    [
        ("Slice(both, two, end, one)", 6, [602, 404, 206, 8]),  # it keeps its length
        ("Slice(both, back, end, one)", 6, [602, 404, 206, 8]),  # it grows up to a bound
        ("Identity(x)", 2, [202, 4, 4, 4]),  # only the first step shows its length
    ],
)
def test_any_other_open_size_is_refused_with_a_remedy_that_works(
    tmp_path, update, length, expected
):
    path = cache_model(tmp_path, update)
    options = {"state": {"cache_out": "cache"}, "initial_state": {"cache": 100}}
    with pytest.raises(df.GraphError, match=r"axis 1.*shapes=\{'cache': \(3, SIZE\)\}"):
        sums(df.load_onnx(path, **options), 3)
    assert sums(df.load_onnx(path, shapes={"cache": (3, length)}, **options), 3) == expected


@pytest.mark.parametrize(("shape", "batch"), [((1, 576), 1), ((3, 576), 3), ((1, None), 1)])
def test_sileros_batch_is_that_of_its_input(shape, batch):
    options = {"constants": {"sr": 16000}, "shapes": {"input": shape}}
    model = df.load_onnx(packaged_silero(), state="auto", **options)
    program = df.compile(graph_of(model, input=shape), "numpy")
    (y,) = program.run_static({"input": [np.zeros((batch, 576))]})["output"]
    assert y.shape == (batch, 1)


@pytest.mark.parametrize("start", [0, 5])
def test_a_model_that_we_exported_keeps_its_state(tmp_path, start):
    graph, path = df.Graph(), tmp_path / "m.onnx"
    total = df.flow.memorize(np.float32(start), name="total")
    graph.output("y", total.feed(total.previous + graph.input("x", ())))
    pairs = df.export_onnx(graph, path)
    for state in (None, "auto", pairs):
        assert results(df.load_onnx(path, state=state), "numpy", [1, 1]) == [start + 1, start + 2]
    # An empty dict leaves to the caller what a caller can feed.
    assert df.load_onnx(path, state={}).state == (pairs if start else {})


def test_a_state_that_has_a_default_is_not_left_unwired(tmp_path):
    text = """m (float x, float h0) => (float y, float hn) <float h0 = {5}> {
        hn = Add(x, h0)  y = Neg(hn) }"""
    path = save_text(tmp_path / "m.onnx", text)
    with pytest.raises(df.GraphError, match=r"look like state.*state=\{'hn': 'h0'\}"):
        df.load_onnx(path)
    assert results(df.load_onnx(path, state="auto"), "numpy", [1, 1]) == [-6, -7]
    assert results(df.load_onnx(path, constants={"h0": 5}), "numpy", [1, 1]) == [-6, -6]
