"""Bodies that do not fit their inputs, and loops inside loops."""

import numpy as np
import onnx
import pytest

import dataflow as df
from dataflow import onnx_backend
from dataflow.graph.node import nested_nodes
from dataflow.onnx import limits
from tests.onnx.models import graph_of, save_text, session

X = np.float32([1, 2, 3])
FITS, MISFITS = "g () => (float[?] a) { a = Neg(x) }", "g () => (float[?] b) { b = Add(x, pair) }"
LOOP = "y = Loop(n, k, x) <body = g (int64 i, bool c, float[?] s) => (bool c, float[?] t) {%s}>"


def model_of(tmp_path, nodes, weights=""):
    text = f"""m (bool k, float[N] x) => (float[?] y)
        <float[2] pair = {{1, 2}}, float one = {{1}} {weights}> {{ {nodes} }}"""
    return save_text(tmp_path / "m.onnx", text)


@pytest.mark.parametrize(
    ("nodes", "good"),
    [
        (f"y = If(k) <then_branch = {FITS}, else_branch = {MISFITS}>", True),
        (f"y = If(k) <then_branch = {MISFITS}, else_branch = {FITS}>", False),
        (LOOP % "t = Add(s, pair)", False),
    ],
)
def test_a_body_that_does_not_fit_fails_only_if_it_runs(nodes, good, tmp_path, backend):
    path = model_of(tmp_path, nodes, ", int64 n = {2}")
    graph, feeds = graph_of(df.load_onnx(path), x=(3,)), {"k": np.array(good), "x": X}
    (expected,) = session(path).run(None, feeds)
    df.save(graph, tmp_path / "saved.onnx")
    for each in (graph, df.load(tmp_path / "saved.onnx")):
        program = df.compile(each, backend)
        assert program.run_static({"k": [good], "x": [X]})["y"][0].tolist() == expected.tolist()
        with pytest.raises(df.NodeError, match="does not fit its inputs: Add node"):
            program.run_static({"k": [not good], "x": [X]})
    df.export_onnx(graph, path)
    assert session(path).run(None, feeds)[0].tolist() == expected.tolist()
    with pytest.raises(Exception, match="out of data bounds"):
        session(path).run(None, {**feeds, "k": np.array(not good)})


@pytest.mark.parametrize(
    ("other", "message"),
    [(MISFITS, "Add node"), ("g () => (b) { b = Cast<to = 16>(x) }", "BFLOAT16")],
)
def test_what_could_never_run_or_is_unsupported_is_refused_at_once(other, message, tmp_path):
    first = MISFITS if other == MISFITS else FITS
    path = model_of(tmp_path, f"y = If(k) <then_branch = {first}, else_branch = {other}>")
    with pytest.raises(df.GraphError, match=message):
        graph_of(df.load_onnx(path), x=(3,))


def nested_loops(depth, condition="c", stacks=False):
    """The innermost adds 1 to `s`."""
    nodes = "t0 = Add(s0, one)"
    for d in range(depth):
        row, rows = (f", float[3] t{d}", f", rows{d}") if stacks else ("", "")
        nodes = f"""t{d + 1}{rows} = Loop(n, yes, s{d + 1}) <body = g (int64 i{d}, bool c{d},
            float[3] s{d}) => (bool d{d}, float[3] t{d}{row}) {{ {nodes}
            d{d} = Identity({f"c{d}" if condition == "c" else condition}) }}>"""
    return f"s{depth} = Identity(x)  {nodes}  y = Identity(t{depth})"


@pytest.mark.parametrize(("rounds", "depth"), [(64, 3), (9, 4)])
def test_nested_loops_past_the_budget_become_scans(rounds, depth, tmp_path):
    path = model_of(tmp_path, nested_loops(depth), f", int64 n = {{{rounds}}}, bool yes = {{1}}")
    graph = graph_of(df.load_onnx(path), x=(3,))
    assert len(list(nested_nodes(graph.nodes))) < 3000
    (y,) = df.compile(graph).run_static({"k": [True], "x": [X]})["y"]
    assert y.tolist() == (X + rounds**depth).tolist()


@pytest.mark.parametrize("stacks", [False, True])
def test_loops_that_the_tokens_end_cost_little_at_any_depth(stacks, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "NODES", 600)
    path = model_of(tmp_path, nested_loops(8, "k", stacks), ", int64 n = {3}, bool yes = {1}")
    program = df.compile(graph_of(df.load_onnx(path), x=(3,)), "numpy")
    assert program.run_static({"k": [False], "x": [X]})["y"][0].tolist() == [2, 3, 4]


def test_a_loop_that_must_unroll_is_refused_as_soon_as_its_size_shows(tmp_path):
    nodes = """none = SequenceEmpty()
        all = Loop(n, "", none) <body = g (int64 i, bool c, s) => (bool c, t) {
            t = SequenceInsert(s, x) }>
        y = ConcatFromSequence<axis = 0>(all)"""
    with pytest.raises(df.GraphError, match="limit of 200,000 nodes"):
        graph_of(df.load_onnx(model_of(tmp_path, nodes, ", int64 n = {1000000}")), x=(3,))


def test_a_loop_that_needs_its_iteration_number_is_unrolled_whatever_it_costs(tmp_path):
    """The tensors differ in shape, so only a constant can choose among them."""
    nodes = """parts = SequenceConstruct(one, x)
        y = Loop(two, yes, x) <body = g (int64 j, bool e, float[3] s2) => (bool e, float[3] t2) {
            part = SequenceAt(parts, j)  s1 = Add(s2, part)
            t2 = Loop(n, yes, s1) <body = h (int64 i, bool c, float[3] s) => (bool c, float[3] t) {
                a = Neg(s)  b = Neg(a)  d = Neg(b)  t = Neg(d) }> }>"""
    path = model_of(tmp_path, nodes, ", int64 two = {2}, int64 n = {64}, bool yes = {1}")
    program = df.compile(graph_of(df.load_onnx(path), x=(3,)), "numpy")
    assert program.run_static({"k": [True], "x": [X]})["y"][0].tolist() == [3, 5, 7]


def test_a_count_past_the_limit_is_refused_before_anything_runs(tmp_path):
    path = model_of(tmp_path, nested_loops(1), ", int64 n = {1000001}, bool yes = {1}")
    with pytest.raises(df.GraphError, match="more than 1,000,000 iterations"):
        graph_of(df.load_onnx(path), x=(3,))


def test_rows_whose_size_varies_are_stacked(tmp_path):
    nodes = """last, rows = Loop(n, k, x) <body = g (int64 i, bool c, float[?] s)
        => (bool c, float[?] t, float[?] t) { t = Add(s, one) }>
        y = ReduceSum<keepdims = 0>(rows, first)"""
    path = model_of(tmp_path, nodes, ", int64 n = {2}, int64[1] first = {0}")
    made = df.compile(graph_of(df.load_onnx(path))).run_static({"k": [True, False], "x": [X, X]})
    assert [y.tolist() for y in made["y"]] == [[5, 7, 9], []]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(float[N] x) => (y) { y = Neg(x) }", True),
        ("(float[] x) => (y) { y = Neg(x) }", True),
        (
            "(float[N] x) => (y) { s = SplitToSequence(x)  y = ConcatFromSequence<axis = 0>(s) }",
            True,
        ),
        ("(float[N] x) => (y) { y = local.Unknown(x) }", False),
        ("(float[] x) => (y) { y = RandomNormalLike(x) }", False),
        ("(float[N] x) => (y) { y = Cast<to = 16>(x) }", False),
        ("(float[2] x, float[3] z) => (y) { y = Add(x, z) }", False),
        ("(float[N] x) => (y) { y = SplitToSequence(x) }", False),
    ],
)
def test_a_model_is_compatible_if_it_can_run(text, expected, tmp_path):
    model = onnx.load(save_text(tmp_path / "m.onnx", "m " + text))
    assert onnx_backend.is_compatible(model) == expected
    assert not onnx_backend.is_compatible(model, backend="gpu")
