import numpy as np
import pytest

import dataflow as df
from dataflow import flow, ops
from tests.graph.test_random_edits import fingerprint
from tests.running import graph_of, listed


def results(graph, *tokens, backend="numpy"):
    return listed(df.compile(graph, backend).run_static({"x": tokens}))


def chain():
    """y = -(2x + 1)."""

    def build(x):
        return ops.negative(ops.add(ops.multiply(x, 2, name="twice"), 1, name="plus"), name="minus")

    return graph_of(build, (2,))


@df.meta_operator
def accumulate(x):
    total = flow.memorize(np.zeros(x.shape, x.dtype), name="total")
    return total.feed(x + total.previous)


def test_a_compiled_program_never_sees_later_edits(backend):
    graph = chain()
    program = df.compile(graph, backend)
    graph.remove("plus", bypass=True)
    graph.replace("minus", lambda x: ops.square(x, name="minus"))
    graph.insert(graph.inputs["x"], accumulate)
    assert results(graph, [1, 2], [1, 0], backend=backend) == {"y": [[4, 16], [16, 16]]}
    assert listed(program.run_static({"x": [[1, 2]]})) == {"y": [[-3, -5]]}


def test_types_and_known_values_follow_an_edit(backend):
    graph = graph_of(lambda x: ops.positive(x, name="gate") * ops.shape(x + 0)[0], (2,))
    graph.insert(graph.inputs["x"], lambda x: ops.concatenate([x, x]))
    assert graph.outputs["y"].shape == (4,)
    assert results(graph, [1, 2], backend=backend) == {"y": [[4, 8, 4, 8]]}


def test_a_body_sees_a_constant_that_replaces_the_one_it_captured(backend):
    graph = df.Graph()
    x, gain = graph.input("x", ()), graph.constant(2.0, name="gain")
    graph.output("y", flow.cond(x > 0, lambda: x * (gain + 1), lambda: x))
    nine = graph.replace("gain", lambda: graph.constant(9.0))
    assert results(graph, 1, backend=backend) == {"y": [10]}
    graph.replace(nine, x)
    assert results(graph, 2, backend=backend) == {"y": [6]}


def test_insert_before_some_readers_only():
    graph = graph_of(lambda x: {"a": ops.negative(x, name="a"), "b": +x, "c": x})
    graph.insert(graph.inputs["x"], lambda x: x * 10, before="a")
    assert results(graph, 1) == {"a": [-10], "b": [1], "c": [1]}


def test_a_meta_operator_is_replaced_or_removed_whole():
    graph = graph_of(lambda x: accumulate(accumulate(x, name="a"), name="b"))
    graph.replace("a", lambda x: x * 2)
    assert results(graph, 1, 2) == {"y": [2, 6]}
    graph.remove("b", bypass=True)
    assert (results(graph, 1, 2), graph.meta_operators) == ({"y": [2, 4]}, {})


def test_removing_values_ports_and_what_is_left_unused():
    graph = chain()
    graph.output("half", graph.node("twice").outputs[0], sample_rate=8000)
    graph.output("other", graph.input("z", (), sample_rate=8000))
    graph.remove_value(graph.outputs["y"])
    graph.remove_value(graph.inputs["z"])
    assert [node.operator.name for node in graph.prune()] == ["constant", "add"]
    assert (results(graph, [1, 2]), graph.input_rates) == ({"half": [[2, 4]]}, {})
    graph.remove_output("half")
    assert (graph.outputs, graph.output_rates) == ({}, {})


def test_wrapping_and_expanding_change_only_paths():
    graph = graph_of(lambda x: accumulate(x * 2, name="sum") + 1)
    part = graph.wrap(["multiply", "sum"], "front")
    assert [value.path for value in part.outputs] == ["front/sum/total.current"]
    assert list(graph.meta_operators) == ["front", "front/sum"]
    graph.wrap(["front/sum/add"], "inner")
    assert graph.node("front/sum/inner/add").operator.name == "add"
    assert results(graph, 1, 2) == {"y": [3, 7]}
    for path in ("front/sum", "front", "inner"):
        graph.expand(path)
    assert {"total", "add", "add_1"} <= {node.path for node in graph.nodes}
    assert (results(graph, 1, 2), graph.meta_operators) == ({"y": [3, 7]}, {})


def head(name="out", shape=(None,)):
    graph = df.Graph("head")
    total = ops.sum(graph.input("features", shape), name="each")
    graph.output(name, accumulate(total, name="sum"))
    return graph


def test_joining_at_a_merge_point_that_moves(backend):
    graph, first = chain(), head("first")
    before = fingerprint(first)
    graph.merge_point("features", graph.outputs["y"])
    graph.join(first)
    graph.move_merge_point("features", graph.inputs["x"])
    joined = graph.join(head(), outputs=False, name="second")
    graph.output("second", joined["out"])
    assert (list(graph.merge_points), fingerprint(first)) == (["features"], before)
    got = results(graph, [1, 2], [0, 0], backend=backend)
    assert (got["first"], got["second"]) == ([-8, -10], [3, 3])
    assert graph.node("second/sum/total") is joined["out"].node


def test_a_join_brings_inputs_parameters_and_merge_points():
    other = df.Graph(loop="trio")
    mixed = other.input("features", (2,)) + other.input("z", (), sample_rate=100)
    other.merge_point("mixed", mixed * other.parameter("gain", 2.0))
    graph = chain()
    graph.merge_point("features", graph.inputs["x"])
    graph.join(other, new_inputs=["z"])
    graph.output("mixed", graph.merge_points["mixed"])
    assert list(graph.copy().merge_points) == ["features", "mixed"]
    got = df.compile(graph).run_static({"x": [[1, 2]], "z": [1]}, parameters={"gain": 3.0})
    assert listed(got)["mixed"] == [[6, 9]]
    assert (graph.input_rates, graph.loop) == ({"z": 100}, "trio")


def test_a_graph_joins_itself_and_shares_its_parameters():
    graph = df.Graph()
    x = graph.input("x", ())
    graph.output("y", flow.cond(x > 0, lambda: x * graph.parameter("gain", 3.0), lambda: x))
    graph.merge_point("x", graph.outputs["y"])
    graph.output("z", graph.join(graph, outputs=False)["y"])
    got = df.compile(graph).run_static({"x": [1]}, parameters={"gain": 2.0})
    assert (got, graph.merge_points["x"].path) == ({"y": [2], "z": [4]}, "cond")
    other = df.Graph()
    other.parameter("gain", 4.0)
    with pytest.raises(df.GraphError, match="parameter 'gain'.*taken"):
        graph.join(other)


def test_a_duplicate_name_adds_nothing():
    graph = chain()
    before = fingerprint(graph)
    with pytest.raises(df.GraphError, match=r"already a node named 'plus' here \(.*test_edits"):
        ops.add(graph.inputs["x"], 1, name="plus")
    assert fingerprint(graph) == before


def test_a_refused_edit_gives_back_what_its_function_made_or_took():
    graph, memory = chain(), flow.memorize(np.zeros(2, np.float32))
    before = fingerprint(graph)

    def build(x):
        graph.remove("minus", bypass=True)
        graph.wrap(["plus"], "inner")
        memory.feed(x * graph.parameter("gain", 1.0))
        raise KeyError("the user's own")

    with pytest.raises(KeyError):
        graph.insert(graph.inputs["x"], build)
    assert fingerprint(graph) == before
    graph.output("z", memory.feed(graph.inputs["x"] * memory.previous))
    assert graph.outputs["z"].node.inputs[1].path == "multiply"
    assert results(graph, [1, 2]) == {"y": [[-3, -5]], "z": [[0, 0]]}


def test_a_removed_value_cannot_be_used_again():
    graph = chain()
    old = graph.outputs["y"]
    graph.remove_value(old)
    with pytest.raises(df.GraphError, match="'minus'.*an edit has removed it"):
        old + 1


def prepared():
    graph = chain()
    x = graph.inputs["x"]
    graph.merge_point("features", x)
    graph.output("sums", accumulate(x, name="sum"))
    graph.output("either", flow.cond(x[0] > 0, ops.sum, ops.max, x, name="total"))
    return graph


REFUSED = {
    "cycle with no Memorize": lambda g: g.reconnect("twice", 0, g.outputs["y"]),
    "'minus'.* left without 'plus'": lambda g: g.remove("plus"),
    "output 'y' would be left": lambda g: g.remove("minus"),
    "left without 'twice'": lambda g: g.remove_value(g.node("twice").outputs[0]),
    "'plus'.*broadcast": lambda g: g.reconnect("plus", 1, np.zeros(3, np.float32)),
    "it holds float32.*would be fed": lambda g: g.reconnect(
        "sum/total", "fed", g.outputs["either"]
    ),
    "input 0 of its bodies": lambda g: g.insert(g.inputs["x"], lambda x: x[:1], before="total"),
    "no input 'z'": lambda g: g.reconnect("plus", "z", 1),
    "one value for each": lambda g: g.replace("plus", lambda a, b: (a, b)),
    "another graph": lambda g: g.reconnect("plus", 0, head().inputs["features"]),
    "belongs to another graph": lambda g: g.remove(chain().node("minus")),
    "did you mean 'plus'": lambda g: g.remove("pluss"),
    "inside a body": lambda g: g.remove("total/true/sum"),
    "a body cannot be edited": lambda g: g.node("total").bodies[0].prune(),
    "one value in and one out": lambda g: g.remove("total", bypass=True),
    "already a node named 'twice'": lambda g: g.wrap(["plus"], "twice"),
    "already a node named 'total'": lambda g: g.expand("sum"),
    "already a node named 'sum'": lambda g: g.join(head()),
    "already a node named 'plus'": lambda g: g.insert(
        g.inputs["x"], lambda x: ops.exp(x, name="plus")
    ),
    "different meta-operators": lambda g: g.wrap(["plus", "sum/add"], "both"),
    "port of the graph": lambda g: g.wrap([g.inputs["x"]], "ports"),
    "no merge point 'feature'": lambda g: g.move_merge_point("feature", g.inputs["x"]),
    "no merge point 'x' for node 'input:x'": lambda g: g.join(chain()),
    "merge point 'features'.*taken": lambda g: g.merge_point("features", g.inputs["x"]),
    "output 'y'.*taken": lambda g: g.join(head("y"), name="again"),
    r"takes float32 of shape \(3,\)": lambda g: g.join(head(shape=(3,))),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refused_edit_says_why_and_changes_nothing(message):
    graph = prepared()
    before = fingerprint(graph)
    with pytest.raises(df.GraphError, match=message) as caught:
        REFUSED[message](graph)
    assert "test_edits.py:" in str(caught.value)
    assert fingerprint(graph) == before
    assert results(graph, [1, 2]) == {"y": [[-3, -5]], "sums": [[1, 2]], "either": [3]}


def test_long_graphs_need_no_recursion_and_diamonds_no_search_of_every_path():
    graph = df.Graph()
    value = x = graph.input("x", ())
    for _ in range(1000):
        value = ops.maximum(+value, -value)
    graph.output("y", value)
    assert graph.has_path(x, value)
    assert not graph.has_path(x, graph.parameter("apart", 0.0))
    graph.insert(x, lambda x: x[None])
    assert graph.topological_order()[-1] is value.node
    assert results(graph, -3) == {"y": [[3]]}
