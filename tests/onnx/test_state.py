"""Finding a model's state, starting it, and letting it grow."""

import numpy as np
import pytest

import dataflow as df
from dataflow.graph.types import TokenType
from dataflow.onnx.pairing import find_state
from tests.onnx.models import graph_of, save_accumulator, save_text
from tests.running import listed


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
    assert len(df.compile(graph_of(model))._plan.units) == 1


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
    with pytest.warns(df.DataflowWarning, match=r"start it empty, give it the shape \(0, 2\)"):
        graph_of(df.load_onnx(path, state="auto"))
