"""A user's number keeps its value wherever it enters a graph, or is refused."""

import numpy as np
import pytest

import dataflow as df
from dataflow import flow, ops
from tests.running import graph_of, objects

START = 1700000001.5
"""float32 is 1.5 out here."""
MASKED = np.ma.masked_equal([20.0, -9999.0], -9999.0)


def as_input(token):
    return df.compile(graph_of(ops.identity, (2,)), "numpy").run_static({"x": [token]})["y"][0]


def as_parameter(token):
    graph = graph_of(lambda x: x, (2,))
    graph.output("p", graph.inputs["x"] * graph.parameter("p", np.ones(2, np.float32)))
    program = df.compile(graph, "numpy")
    return program.run_static({"x": [[1, 1]]}, parameters={"p": token})["p"][0]


def as_result(token):
    node = df.operator(shape=(2,), dtype="float32")(lambda _: token)
    return objects(node).run_static({"x": [0]})["y"][0]


def as_state(token):
    program = objects(lambda x: flow.memorize(np.zeros(2, np.float32)).feed(x))
    return program.run_static({"x": [token]})["y"][0]


def as_constant(token):
    return df.Graph().constant(token, "float32").known


def as_default(token):
    graph = df.Graph()
    graph.parameter("p", token, "float32")
    return graph.defaults["p"]


each_entrance = pytest.mark.parametrize(
    "enter", [as_input, as_parameter, as_result, as_state, as_constant, as_default]
)


@each_entrance
@pytest.mark.parametrize("token", [[1.0, -1e40], np.array([np.inf, -1e40])])
def test_no_finite_number_becomes_infinite(enter, token):
    with pytest.raises(df.DataflowError, match=r"-1e\+40 would be infinite in float32"):
        enter(token)


@each_entrance
@pytest.mark.parametrize("token", [MASKED, MASKED.astype("float32"), list(MASKED)])
def test_no_mask_is_dropped(enter, token):
    with pytest.raises(df.DataflowError, match="masked elements"):
        enter(token)


@each_entrance
@pytest.mark.parametrize("token", [[-np.inf, np.inf], [0.1, 1e-60], np.ma.array([1.0, 2.0])])
def test_what_is_only_rounded_is_taken(enter, token):
    np.testing.assert_array_equal(enter(token), np.array(token, np.float32), strict=True)


def test_array_maths_refuses_a_masked_object_operand_or_start():
    with pytest.raises(df.NodeError, match="masked elements"):
        objects(lambda x: x * 2).run_static({"x": [MASKED]})
    for build in lambda x: x + MASKED, lambda x: flow.memorize(MASKED).feed(x):
        with pytest.raises(df.GraphError, match="masked elements"):
            graph_of(build, (2,), "float64")


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (2.5, "int32"),
        (np.float32([np.nan]), "int64"),
        (np.int64([2**40]), "int32"),
        (np.int8([-1]), "uint8"),
        (70000, "float16"),
        (10**400, "float64"),
        (np.complex64(1j), "float32"),
        (1e40j, "complex64"),
        (2, "bool"),
    ],
    ids=lambda each: f"{each!s:.12}",
)
def test_a_declared_dtype_must_hold_the_numbers(data, dtype):
    with pytest.raises(df.GraphError, match=f"expected numbers that fit {dtype}"):
        df.Graph().constant(data, dtype)


def test_a_declared_dtype_keeps_large_integers():
    assert df.Graph().constant([2**64 - 1, 1], "uint64").known.tolist() == [2**64 - 1, 1]


def test_a_python_number_too_large_for_the_array_beside_it():
    with pytest.raises(df.GraphError, match="would be infinite in float16"):
        graph_of(lambda x: ops.where(x > 0, x, -1e9), (), "float16")
    program = df.compile(graph_of(lambda x: x > 1e40, (2,)), "numpy")
    assert program.run_static({"x": [[3e38, np.inf]]})["y"][0].tolist() == [False, True]
    assert flow.memorize(1e300).previous.dtype == df.Graph().constant([1e40]).dtype == np.float64


USES = {
    "directly": lambda t, start: t - start,
    "after arithmetic": lambda t, start: t + -(start * 2 + 0.1) / 2 + 0.05,
    "after a cast": lambda t, start: t - start.astype("float64"),
    "beside integers": lambda t, start: t.astype("int64") - start,
    "in a comparison": lambda t, start: (t - 1 < start) * 0.5,
    "after a choice": lambda t, start: t - ops.where(t > 0, start, 0.0),
    "popped": lambda t, start: t - flow.pop(start[None]),
    "in a body": lambda t, start: flow.cond(t > 0, lambda: t + -start, lambda: t),
    "as an operand": lambda t, start: flow.cond(t > 0, lambda s: t - s, lambda s: t, start),
    "in a loop": lambda t, start: flow.scan(lambda c, _: (t - start, None), t, length=2)[0],
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("kind", ["constant", "parameter"])
def test_a_python_float_keeps_its_value_beside_float64(use, kind):
    graph = df.Graph()
    start = graph.constant(START) if kind == "constant" else graph.parameter("start", START)
    graph.output("y", USES[use](graph.input("t", (), "float64"), start))
    (y,) = df.compile(graph, "numpy").run_static({"t": [START + 0.5]})["y"]
    assert y == pytest.approx(0.5, abs=1e-6)


def test_a_widened_parameter_is_set_in_float64_and_its_other_readers_keep_float32(
    backend, tmp_path
):
    graph = df.Graph()
    start, x = graph.parameter("start", 0.0), graph.input("x", ())
    graph.output("before", x + start)
    graph.set_defaults({"start": START})
    graph.output("y", graph.input("t", (), "float64") - start)
    graph.output("after", x + start)
    df.save(graph, tmp_path / "graph.onnx")
    feeds = {"x": [0.0], "t": [START + 0.5]}
    for each in graph, graph.copy(), df.load(tmp_path / "graph.onnx"):
        program = df.compile(each, backend)
        assert program.run_static(feeds)["y"] == [0.5]
        outputs = program.run_static(feeds, parameters={"start": START + 0.25})
        assert outputs["y"] == [0.25]
        assert outputs["before"][0].dtype == outputs["after"][0].dtype == np.float32


def test_an_input_of_any_shape_widens_too():
    graph = df.Graph()
    graph.output("y", graph.input("t", dtype="float64") - graph.parameter("start", START))
    assert df.compile(graph).run_static({"t": [START + 0.5]})["y"] == [0.5]


def test_a_state_whose_start_was_rounded_may_not_meet_float64():
    def since(start):
        return graph_of(lambda t: t - (flow.memorize(start).previous + 1), (), "float64")

    with pytest.raises(df.GraphError, match=r"node 'memorize'.*np\.float64"):
        since(START)
    for start in 0.5, np.float32(START), np.float64(START):
        assert since(start).outputs["y"].dtype == np.float64


def test_only_float64_arithmetic_widens_and_only_what_named_no_precision():
    graph = df.Graph()
    t, index = graph.input("t", (), "float64"), graph.input("index", (), "int64")
    assert graph.parameter("table", [0.1, 0.2])[index].dtype == np.float32
    graph.output("a", t - graph.parameter("typed", np.float32(START)))
    graph.output("b", t - graph.parameter("declared", START, "float32"))
    graph.output("c", t - graph.parameter("mixed", START) * np.float32(1))
    assert {default.dtype.name for default in graph.defaults.values()} == {"float32"}
