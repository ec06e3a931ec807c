"""Small models of each kind whose sizes vary, spelt as exporters spell them."""

import pickle

import numpy as np
import pytest

import dataflow as df
from dataflow.graph.node import nested_nodes
from tests.autodiff.graphs import check
from tests.onnx.models import graph_of, save_text, session

RANDOM = np.random.default_rng(0)


def weights(name, *shape):
    numbers = (
        np.random.default_rng([*name.encode(), *shape])
        .uniform(-1, 1, shape)
        .round(2)
        .ravel()
        .tolist()
    )
    return f"float{list(shape)} {name} = {{{str(numbers)[1:-1]}}}"


def noise(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def ids(length, batch=1):
    return RANDOM.integers(0, 9, (batch, length))


NUMBERS = """int64 i0 = {0}, int64 i1 = {1}, int64 i2 = {2}, int64[1] v0 = {0}, int64[1] v1 = {1},
    int64[1] v2 = {2}, int64[1] back = {-1}, float one = {1}"""

ENCODER = f"""encoder (int64[batch, length] ids, int64[batch, length] mask) => (float[?, ?, 4] y)
<{NUMBERS}, {weights("words", 9, 4)}, {weights("places", 1, 6, 4)}, int64[2] heads = {{-1, 2}},
    int64[2] middle = {{1, 2}}, int64[3] merged = {{0, 0, 4}}, float far = {{30}}> {{
    shape = Shape(ids)  b = Gather(shape, v0)  n = Gather(shape, v1)
    embedded = Gather(words, ids)  positions = Slice(places, v0, n, v1)
    x = Add(embedded, positions)
    parts = Concat<axis = 0>(b, n, heads)  split = Reshape(x, parts)
    q = Transpose<perm = [0, 2, 1, 3]>(split)  k = Transpose<perm = [0, 2, 3, 1]>(split)
    wanted = Concat<axis = 0>(b, back, n, n)  is_kept = Equal(wanted, back)
    actual = Where(is_kept, v1, wanted)
    row = Unsqueeze(mask, middle)  square = Expand(row, actual)  open = Cast<to = 1>(square)
    bonus = Mul(open, far)  raw = MatMul(q, k)  scores = Add(raw, bonus)  p = Softmax(scores)
    mixed = MatMul(p, q)  ordered = Transpose<perm = [0, 2, 1, 3]>(mixed)
    y = Reshape(ordered, merged)
}}"""

SYNTHESISER = f"""synthesiser (int64[1, length] ids, float speed) => (float[1, 1, ?] y)
<{NUMBERS}, {weights("words", 9, 2)}, {weights("w", 2, 8, 2)}, {weights("r", 2, 8, 2)},
    {weights("up", 4, 1, 4)}, int64[3] joined = {{0, 1, -1}}, float[3] twice = {{1, 1, 2}},
    float[3] third = {{1, 1, 0.33333334}}, float[1] zero = {{0}},
    int64[6] edges = {{0, 0, 1, 0, 0, 1}}> {{
    embedded = Gather(words, ids)  steps = Transpose<perm = [1, 0, 2]>(embedded)
    both = LSTM<direction = "bidirectional", hidden_size = 2>(steps, w, r)
    rows = Reshape(both, joined)  text = Transpose<perm = [1, 2, 0]>(rows)
    real = Cast<to = 1>(ids)  slow = Div(real, speed)  raised = Add(slow, one)
    whole = Ceil(raised)
    durations = Gather(whole, i0)  ends = CumSum(durations, i0)  starts = Sub(ends, durations)
    total = ReduceSum<keepdims = 0>(durations)  count = Cast<to = 7>(total)
    numbers = Range(i0, count, i1)  times = Cast<to = 1>(numbers)
    first = Unsqueeze(starts, v1)  last = Unsqueeze(ends, v1)
    after = GreaterOrEqual(times, first)  before = Less(times, last)  inside = And(after, before)
    path = Cast<to = 1>(inside)  frames = MatMul(text, path)
    doubled = Resize<mode = "nearest", coordinate_transformation_mode = "asymmetric",
        nearest_mode = "floor">(frames, "", twice)
    samples = ConvTranspose<strides = [3], pads = [1, 0]>(doubled, up)
    smooth = Resize<mode = "linear">(samples, "", third)
    padded = Pad<mode = "reflect">(smooth, edges)
    is_low = Less(padded, zero)  low = NonZero(is_low)  places = Transpose(low)
    picked = GatherND(padded, places)  squared = Mul(picked, picked)
    y = ScatterND(padded, places, squared)
}}"""

PICTURES = f"""pictures (float[batch, 2, height, width] x) => (float[?, 2, ?] y)
<{NUMBERS}, {weights("w", 2, 2, 3, 3)}, {weights("gain", 2)}, float[2] half = {{0.5, 0.5}}> {{
    same = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)
    peaks = MaxPool<kernel_shape = [2, 2], strides = [2, 2], pads = [1, 0, 0, 1],
        ceil_mode = 1>(same)
    means = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(peaks)
    kept = Shape<end = 2>(x)  space = Shape<start = 2>(x)
    real = Cast<to = 1>(space)  halved = Mul(real, half)  rounded = Ceil(halved)
    smaller = Cast<to = 7>(rounded)  sizes = Concat<axis = 0>(kept, smaller)
    grown = Resize<mode = "linear">(means, "", "", sizes)  sum = Add(grown, same)
    flat = Concat<axis = 0>(kept, back)  rows = Reshape(sum, flat)  y = Tanh(rows)
}}"""

ASSIGNMENT = f"""assignment (float[length, 3] x) => (float[?, 3] y)
<{NUMBERS}, int64[2] column = {{-1, 1}}, int64[2] diagonal = {{1, 1}}> {{
    shape = Shape(x)  n = Gather(shape, i0)  count = Range(i0, n, i1)  rows = Reshape(count, column)
    sum = Add(rows, v2)  grid = Shape(sum)  a = Expand(rows, grid)  b = Expand(v2, grid)
    first = Unsqueeze(a, back)  second = Unsqueeze(b, back)
    places = Concat<axis = -1>(first, second)
    new = ReduceSum(x, v1)  written = ScatterND(x, places, new)
    fewer = Sub(n, i2)  gap = Unsqueeze(fewer, v0)  pads = Concat<axis = 0>(gap, v0, v1, v0)
    twice = Tile(written, diagonal)  longer = Pad(twice, pads)
    y = Slice(longer, back, gap, v0, back)
}}"""

MODELS = {
    "encoder": (ENCODER, [{"ids": x, "mask": x % 2} for x in (ids(5, 2), ids(1), ids(6))]),
    "synthesiser": (SYNTHESISER, [{"ids": ids(n), "speed": np.array(4, "f4")} for n in (4, 1)]),
    "pictures": (PICTURES, [{"x": noise(*s)} for s in [(2, 2, 9, 6), (1, 2, 1, 4), (1, 2, 3, 3)]]),
    "assignment": (ASSIGNMENT, [{"x": noise(n, 3)} for n in (4, 1, 2)]),
}


def by_port(steps):
    return {name: [step[name] for step in steps] for name in steps[0]}


def assert_agrees(program, path, steps):
    found, oracle = program.run_static(by_port(steps))["y"], session(path)
    for y, step in zip(found, steps, strict=True):
        np.testing.assert_allclose(y, oracle.run(["y"], step)[0], 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize("kind", MODELS)
def test_one_program_serves_every_size(kind, backend, tmp_path):
    text, steps = MODELS[kind]
    path = save_text(tmp_path / "m.onnx", text)
    graph = graph_of(df.load_onnx(path))
    assert "onnx_node" not in {node.operator.name for node in nested_nodes(graph.nodes)}
    program = df.compile(graph, backend)
    assert_agrees(program, path, steps)
    if backend == "native":
        left = {path.rpartition("/")[2] for path in program.report().unfused}
        assert left == ({"size_from", "nonzero"} if kind == "synthesiser" else set())


@pytest.mark.parametrize("kind", MODELS)
def test_it_saves_pickles_exports_and_starts_again(kind, tmp_path):
    text, steps = MODELS[kind]
    path = save_text(tmp_path / "m.onnx", text)
    first, second = (graph_of(df.load_onnx(path)) for _ in range(2))
    df.save(first, tmp_path / "saved.onnx")
    for graph in (second, df.load(tmp_path / "saved.onnx"), pickle.loads(pickle.dumps(first))):
        assert_agrees(df.compile(graph, "numpy"), path, steps)
    df.export_onnx(first, tmp_path / "exported.onnx")
    assert_agrees(df.compile(first, "numpy"), tmp_path / "exported.onnx", steps[:2])


@pytest.mark.parametrize("kind", ["pictures", "assignment"])
def test_gradients_pass_through(kind, tmp_path):
    text, steps = MODELS[kind]
    path = save_text(
        tmp_path / "m.onnx", text.replace("float", "double").replace("1>(sp", "11>(sp")
    )
    small = [
        {"x": step["x"][:1, :, :5, :4] if kind == "pictures" else step["x"]} for step in steps[:2]
    ]
    check(graph_of(df.load_onnx(path)), by_port([{"x": s["x"].astype(float)} for s in small]))


@pytest.mark.parametrize(
    "options",
    [
        "strides = [2, 3], pads = [1, 0, 0, 2], group = 2",
        "strides = [3, 1], dilations = [2, 2], output_padding = [2, 0]",
    ],
)
def test_a_transposed_convolution_has_gradients_and_exports(options, tmp_path):
    filters = 4 if "group" in options else 2
    text = f"""m (float[1, 2, n, 2] x, float[2, 2, 2, 3] w, float[{filters}] b) => (y)
        {{ y = ConvTranspose<{options}>(x, w, b) }}"""
    step = {"x": noise(1, 2, 3, 2), "w": noise(2, 2, 2, 3), "b": noise(filters)}
    graph = graph_of(df.load_onnx(save_text(tmp_path / "m.onnx", text)))
    assert graph.outputs["y"].node.operator.name == "conv_transpose"
    df.export_onnx(graph, tmp_path / "exported.onnx")
    assert_agrees(df.compile(graph), tmp_path / "exported.onnx", [step])
    exact = graph_of(df.load_onnx(save_text(tmp_path / "m.onnx", text.replace("float", "double"))))
    check(exact, by_port([{name: x.astype(float) for name, x in step.items()}]))


def test_an_assignment_to_a_slice_needs_no_indices(tmp_path):
    graph = graph_of(df.load_onnx(save_text(tmp_path / "m.onnx", ASSIGNMENT)))
    (region,) = df.compile(graph).report().regions
    assert {"scatter", "arange"}.isdisjoint(region.operators)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (
            {"ids": ids(4), "mask": ids(1)},
            "axis 1 of input 'mask' has size 1, but must have size 4, like axis 1 of input 'ids'",
        ),
        ({"ids": ids(7), "mask": ids(7)}, "a table has size 6, but must have size 7.*too long"),
        ({"ids": ids(2) + 9, "mask": ids(2)}, r"Gather.*index \d+ is out of bounds .* size 9"),
    ],
)
def test_bad_sizes_fail_with_the_ports_or_the_node(step, message, backend, tmp_path):
    graph = graph_of(df.load_onnx(save_text(tmp_path / "m.onnx", ENCODER)))
    with pytest.raises(df.NodeError, match=message):
        df.compile(graph, backend).run_static(by_port([step]))


@pytest.mark.parametrize("length", [1, None])
def test_positions_that_follow_a_cache_end_with_their_table(length, backend, tmp_path):
    text = """m (float[n] x, float[past] past) => (float[?] y, float[more] present)
    <float[3] table = {10, 20, 30}> {
        start = Shape(past)  count = Shape(x)  stop = Add(start, count)
        positions = Slice(table, start, stop)  y = Add(x, positions)
        present = Concat<axis = 0>(past, y) }"""
    model = df.load_onnx(save_text(tmp_path / "m.onnx", text), state="auto")
    program = df.compile(graph_of(model, x=(length,)), backend)
    with pytest.raises(df.NodeError, match=r"has size 0, but must have size 1.*too long") as caught:
        program.run_static({"x": [[1]] * 4})
    assert np.ravel(caught.value.outputs["y"]).tolist() == [11, 21, 31]


def test_one_name_for_unrelated_axes_is_not_believed(backend, tmp_path):
    text = """m (float[length, 2] a, float[length, 2] b) => (float[?, ?] y) {
        columns = Transpose(b)  y = MatMul(a, columns) }"""
    path = save_text(tmp_path / "m.onnx", text)
    program = df.compile(graph_of(df.load_onnx(path)), backend)
    assert_agrees(program, path, [{"a": noise(3, 2), "b": noise(5, 2)}])


def test_states_of_one_name_may_grow_apart(backend, tmp_path):
    text = """m (float[n] x, float[past] past_a, float[past] past_b, float[past] past_c)
    => (float[?] y, float[more] present_a, float[more] present_b, float[more] present_c) {
        present_a = Concat<axis = 0>(past_a, x)  present_b = Concat<axis = 0>(past_b, x, x)
        present_c = Concat<axis = 0>(past_c, x)  sum = Add(present_a, present_c)
        y = Concat<axis = 0>(sum, present_b) }"""
    model = df.load_onnx(save_text(tmp_path / "m.onnx", text), state="auto")
    found = df.compile(graph_of(model), backend).run_static({"x": [[1], [], [2]]})["y"]
    assert [y.tolist() for y in found] == [[2, 1, 1], [2, 1, 1], [2, 4, 1, 1, 2, 2]]


MERGED = """merged (float[batch, length, 2] x, float[batch, frames, 2] heard,
    float[batch, past, 2] past_own, float[batch, frames_out, 2] past_cross,
    bool[1] use_cache_branch)
=> (float[?, ?, 2] y, float[batch, "past + 1", 2] present_own,
    float[batch, frames_out, 2] present_cross) {
    y, present_own, present_cross = If(use_cache_branch) <
        then_branch = step () => (a, a_own, a_cross) {
            a_own = Concat<axis = 1>(past_own, x)
            a_keys = Concat<axis = 1>(a_own, past_cross)  a_t = Transpose<perm = [0, 2, 1]>(a_keys)
            a_raw = MatMul(x, a_t)  a_p = Softmax(a_raw)  a = MatMul(a_p, a_keys)
            a_cross = Constant<value = float[0, 1, 2] {}>()
        },
        else_branch = prefill () => (b, b_own, b_cross) {
            b_own = Identity(x)  b_cross = Tanh(heard)
            b_keys = Concat<axis = 1>(b_own, b_cross)  b_t = Transpose<perm = [0, 2, 1]>(b_keys)
            b_raw = MatMul(x, b_t)  b_p = Softmax(b_raw)  b = MatMul(b_p, b_keys)
        }>
}"""


def test_a_cache_that_one_branch_fills_starts_empty_and_is_kept(backend, tmp_path):
    path = save_text(tmp_path / "m.onnx", MERGED)
    model = df.load_onnx(path, state="auto")
    program = df.compile(graph_of(model), backend)
    steps = [
        {"x": noise(1, n, 2), "heard": noise(1, frames, 2), "use_cache_branch": np.array([n == 1])}
        for n, frames in [(3, 5), (1, 0), (1, 5), (2, 4), (1, 4)]
    ]
    state = dict.fromkeys(model.state.values(), noise(1, 0, 2))
    for y, step in zip(program.run_static(by_port(steps))["y"], steps, strict=True):
        expected, *caches = session(path).run(None, step | state)
        state |= {name: new for name, new in zip(state, caches, strict=True) if new.size}
        np.testing.assert_allclose(y, expected, 1e-4, 1e-5, strict=True)
    with pytest.raises(df.NodeError, match="the batch of input 'x' has size 2, but must have"):
        program.run_static(by_port([steps[0] | {"x": noise(2, 3, 2)}]))
    if backend == "native":
        assert len(program.report().regions) >= 2
        assert not any("/cond/" in path for path in program.report().unfused)


def test_what_no_expression_covers_is_deferred_and_the_report_says_why(tmp_path):
    text = "m (float[n, 3] x, int64[1] axes) => (float[?, ?] y) { y = ReduceSum(x, axes) }"
    path = save_text(tmp_path / "m.onnx", text)
    program = df.compile(graph_of(df.load_onnx(path)))
    assert_agrees(program, path, [{"x": noise(2, 3), "axes": np.array([a])} for a in (0, 1)])
    (reason,) = program.report().unfused.values()
    assert reason.startswith("it is translated at each firing, since its axes must be known")
