"""`load_onnx`: ports, state, constants, and files that are wrong."""

import numpy as np
import pytest

import dataflow as df
from dataflow import flow
from tests.onnx.models import graph_of, node, port, save_accumulator, save_model
from tests.shared import CLIP, packaged_silero

STATE = {"total_out": "total"}
ROWS = list(np.float32([[1, 2], [3, 4], [5, 6]]))


@pytest.fixture
def path(tmp_path):
    return save_accumulator(tmp_path / "sum.onnx")


@pytest.fixture(params=["numpy", "native"])
def run(request):
    def run(graph, **inputs):
        results = df.compile(graph, backend=request.param).run_static(inputs)
        return {name: np.array(tokens).tolist() for name, tokens in results.items()}

    return run


def test_state_starts_at_zero_and_carries_over(path, run):
    model = df.load_onnx(path, state=STATE, constants={"gain": 10})
    assert (list(model.inputs), list(model.outputs)) == (["x"], ["y"])
    assert run(graph_of(model), x=ROWS) == {"y": [[10, 20], [40, 60], [90, 120]]}


def test_each_call_has_its_own_state_and_path(path, run):
    model = df.load_onnx(path, state=STATE, constants={"gain": 1})
    graph = df.Graph()
    graph.output("y", model(model(graph.input("x", (2,))), name="again"))
    assert run(graph, x=ROWS) == {"y": [[1, 2], [5, 8], [14, 20]]}
    memories = [each.path for each in graph.nodes if each.operator.name == "memorize"]
    assert memories == ["sum/total", "again/total"]


def test_ports_by_name_and_state_wired_by_hand(path, run):
    graph = df.Graph()
    total = flow.memorize(np.ones(2, np.float32))
    x, gain = graph.input("x", (2,), "float64"), graph.parameter("gain", 2.0)
    y, next_total = df.load_onnx(path)(x, gain=gain, total=total.previous)
    total.feed(next_total)
    graph.output("y", y)
    assert run(graph, x=[np.array([1.0, 2.0])] * 2) == {"y": [[4, 6], [6, 10]]}


def test_names_need_not_be_identifiers(tmp_path):
    nodes = [node("Neg", ["in/put:0"], ["out:0"], name="/encoder/0/Neg")]
    path = save_model(tmp_path / "m.onnx", nodes, [port("in/put:0", [1])], [port("out:0")])
    result = df.load_onnx(path)(**{"in/put:0": df.Graph().input("x", (1,))})
    assert result.path.startswith("m/encoder.0.Neg/")


def test_outputs_that_ignore_an_input_still_come_once_per_step(tmp_path, run):
    path = save_model(
        tmp_path / "m.onnx",
        [node("Add", ["count", "one"], ["next"]), node("Neg", ["count"], ["minus"])],
        [port("x", [2]), port("count", [], "int64")],
        [port("one", [], "int64"), port("minus", [], "int64"), port("next", [], "int64")],
        {"one": 1},
    )
    graph = graph_of(df.load_onnx(path, state={"next": "count"}))
    assert run(graph, x=ROWS) == {"one": [1, 1, 1], "minus": [0, -1, -2]}


def test_a_weight_listed_as_an_input_is_a_default(tmp_path, run):
    ports = [port("x", [2]), port("w", [2])]
    nodes, weights = [node("Mul", ["x", "w"], ["y"])], {"w": np.float32([2, 2])}
    path = save_model(tmp_path / "m.onnx", nodes, ports, [port("y")], weights)
    assert run(graph_of(df.load_onnx(path)), x=ROWS[:1]) == {"y": [[2, 4]]}
    overridden = df.load_onnx(path, constants={"w": np.array([3.0, 0.5])})
    assert run(graph_of(overridden), x=ROWS[:1]) == {"y": [[3, 1]]}


def test_nodes_may_be_listed_in_any_order(tmp_path, run):
    nodes = [node("Abs", ["a"], ["y"]), node("Neg", ["x"], ["a"])]
    path = save_model(tmp_path / "m.onnx", nodes, [port("x", [2])], [port("y")])
    assert run(graph_of(df.load_onnx(path)), x=ROWS[:1]) == {"y": [[1, 2]]}


def test_unknown_dimensions_of_a_state(tmp_path):
    def output_shape(declared, given, **options):
        path = save_accumulator(tmp_path / "m.onnx", declared)
        model = df.load_onnx(path, state=STATE, constants={"gain": 1}, **options)
        return graph_of(model, x=given).outputs["y"].shape

    assert output_shape([None, 2], (1, 2)) == (1, 2)
    assert output_shape(["batch", 2], (3, 2)) == (3, 2)
    assert output_shape([None, 2], (1, 2), shapes={"total": (4, None)}) == (4, 2)
    assert output_shape([None, 2], (3, 2)) == (3, 2)
    with pytest.raises(df.GraphError, match=r"starts as .*\(1, 2\).* is .*\(3, 2\).*shapes="):
        output_shape([None, 2], (3, 2), shapes={"total": (1, 2)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": {"totl_out": "total"}}, "no output 'totl_out'; did you mean 'total_out'"),
        ({"state": {"total_out": "totl"}}, "no input 'totl'; did you mean 'total'"),
        ({"state": {"total": "total_out"}}, "the output comes first"),
        ({"state": {"total_out": "total", "y": "total"}}, "bound twice"),
        ({"state": {"total_out": "total", "y": "x"}}, "binds every output"),
        ({"state": STATE, "constants": {"total": [0, 0]}}, "bound twice"),
        ({"state": "total_out:total"}, "state= takes a dict"),
        ({"constants": {"gian": 1}}, "no such input; did you mean 'gain'"),
        ({"constants": {"gain": "loud"}}, "give a number"),
        ({"constants": {"gain": [1, 2]}}, r"takes float32 of shape \(\), got shape \(2,\)"),
        ({"constants": {"gain": 1e60}}, "that float32 can hold"),
        ({"shapes": {"y": (2,)}}, "no such input"),
        ({"shapes": {"x": (3,)}}, r"is float32 of shape \(2,\), but is given the shape \(3,\)"),
    ],
)
def test_bad_arguments(path, options, message):
    with pytest.raises(df.GraphError, match=message):
        df.load_onnx(path, **options)


def test_a_fraction_is_not_rounded_into_an_integer_input():
    with pytest.raises(df.GraphError, match="int64 can hold"):
        df.load_onnx(packaged_silero(), constants={"sr": 16000.5})


@pytest.mark.parametrize(
    ("shape", "dtype", "message"),
    [
        ((3,), "float32", r"'x' takes float32 of shape \(2,\), got float32 of shape \(3,\)"),
        ((None,), "float32", r"got float32 of shape \(None,\)"),
        ((2,), "int16", "got int16 .*astype"),
        (None, object, "got any object .*declare shape="),
    ],
)
def test_a_value_of_the_wrong_type(path, shape, dtype, message):
    model = df.load_onnx(path, state=STATE, constants={"gain": 1})
    with pytest.raises(df.GraphError, match=message):
        model(df.Graph().input("x", shape, dtype))


def test_wrong_ports(path):
    model = df.load_onnx(path, state=STATE)
    x = df.Graph().input("x", (2,))
    with pytest.raises(df.GraphError, match=r"no input 'gian' .*test_load.py.*mean 'gain'"):
        model(x, gian=1.0)
    with pytest.raises(df.GraphError, match=r"inputs are \['x', 'gain'\], but it got 3"):
        model(x, x, x)
    for twice in ("x", "total"):
        with pytest.raises(df.GraphError, match=f"'{twice}' is bound twice"):
            model(x, 1.0, **{twice: x})


@pytest.mark.parametrize(
    ("file", "pairs"),
    [
        ("silero_vad.onnx", "state={'stateN': 'state'}"),
        ("silero_vad_16k_sequence.onnx", "state={'hn': 'h', 'cn': 'c'}"),
    ],
)
def test_an_unwired_state_lists_the_likely_pairs(file, pairs):
    with pytest.raises(df.GraphError, match="nothing feeds") as caught:
        df.load_onnx(packaged_silero().with_name(file))(df.Graph().input("x", (1, 576)))
    assert pairs in str(caught.value)


def test_a_failed_call_leaves_the_graph_as_it_was():
    model = df.load_onnx(packaged_silero(), state={"stateN": "state"}, constants={"sr": 16000})
    graph = df.Graph()
    short, whole = graph.input("short", (1, 100)), graph.input("whole", (1, 576))
    before = graph.nodes
    with pytest.raises(df.GraphError, match="Conv node"):
        model(short, name="vad")
    assert graph.nodes == before
    assert model(whole, name="vad").shape == (1, 1)


def test_files_that_are_not_models(tmp_path):
    whole, path = packaged_silero().read_bytes(), tmp_path / "bad.onnx"
    with pytest.raises(df.GraphError, match="bad.onnx.*No such file"):
        df.load_onnx(path)
    with pytest.raises(df.GraphError, match="cannot read it"):
        df.load_onnx(tmp_path)
    path.touch()
    with pytest.raises(df.GraphError, match="got an empty file"):
        df.load_onnx(path)
    for content in (whole[:2], whole[: len(whole) // 2], whole[:-1], b"hello\n", CLIP.read_bytes()):
        path.write_bytes(content)
        with pytest.raises(df.GraphError, match="bad.onnx.*truncated or in another format"):
            df.load_onnx(path)


def test_every_truncation_is_refused(path):
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(df.GraphError):
            df.load_onnx(path)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Add", ["x", "b"], ["y"]), node("Neg", ["y"], ["b"])], "cycle: .*Neg node.*state="),
        ([node("Add", ["x", "y"], ["y"])], "cycle"),
        ([node("Add", ["x", "b"], ["y"])], r"reads \['b'\], which nothing in it makes"),
        ([], r"reads \['y'\]"),
        ([node("Neg", ["x"], ["y"]), node("Abs", ["x"], ["y"])], "'y', which is already defined"),
    ],
)
def test_inconsistent_files(tmp_path, nodes, message):
    with pytest.raises(df.GraphError, match=message):
        df.load_onnx(save_model(tmp_path / "m.onnx", nodes, [port("x")], [port("y")]))
