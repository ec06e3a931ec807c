import numpy as np
import pytest

import dataflow as df
from dataflow import flow, ops
from dataflow.graph import generic
from dataflow.program import plan_of
from tests.running import graph_of, listed

Generic = df.GenericOperator


@pytest.fixture(autouse=True)
def _no_kernels():
    saved = dict(generic.KERNELS)
    generic.KERNELS.clear()
    yield
    generic.KERNELS.clear()
    generic.KERNELS.update(saved)


def affine():
    return Generic(
        "Affine",
        inputs=["x"],
        parameters=["w"],
        optional=["bias"],
        attributes={"scale": 2.0},
        shape_rule=lambda x, w, bias, scale: [(w[1],)],
    )


def affine_kernel(x, w, bias, *, scale):
    return x @ w * scale + (0 if bias is None else bias)


def affine_graph():
    w, op = np.ones((2, 1), np.float32), affine()
    return graph_of(lambda x: {"plain": op(x, w), "biased": op(x, bias=x[:1], w=w)}, (2,))


def test_a_numpy_kernel_serves_both_back_ends_and_may_come_late(backend, run):
    graph = affine_graph()
    df.register_kernel("numpy", "Affine", affine_kernel)
    got = run(df.compile(graph, backend), {"x": [[1, 2]]})
    assert listed(got) == {"plain": [[6]], "biased": [[7]]}


def test_a_native_kernel_joins_the_region(run):
    df.register_kernel("native", "Affine")(affine_kernel)
    program = df.compile(affine_graph())
    assert all(unit.node is None for unit in plan_of(program).units)
    assert listed(run(program, {"x": [[1, 2]]})) == {"plain": [[6]], "biased": [[7]]}
    with pytest.raises(df.GraphError, match="only a native kernel"):
        df.compile(affine_graph(), "numpy")


@pytest.mark.parametrize("shape", [(2,), (None,)])
def test_a_native_kernel_needs_no_shape_rule_or_fixed_shape(shape):
    df.register_kernel("native", "Both", lambda x: (x + 1, x * 2))
    both = Generic("Both", ["x"], outputs=2)
    graph = graph_of(lambda x: ops.add(*both(x)), shape)
    assert listed(df.compile(graph).run_static({"x": [[1, 2]]})) == {"y": [[4, 7]]}


def test_a_program_keeps_the_kernel_that_it_was_compiled_with(backend):
    graph = graph_of(Generic("Shift", ["x"]))
    df.register_kernel("numpy", "Shift", lambda x: x + 1)
    first = df.compile(graph, backend)
    df.register_kernel("numpy", "Shift", lambda x: x + 2)
    runs = [each.run_static({"x": [0]})["y"] for each in (first, df.compile(graph, backend))]
    assert runs == [[1], [2]]
    assert first.run_static({"x": [0]}, tapes=[df.Tape()])["y"] == [1]


@pytest.mark.parametrize("kind", ["numpy", "native"])
def test_generic_nodes_work_on_constants_and_in_bodies(kind, run):
    twice = Generic("Twice", ["x"], shape_rule=Generic.same_as_inputs)

    def build(x):
        return flow.scan(lambda c, row: (twice(c) + row * twice(0.5), None), 0.0, x)[0]

    graph = graph_of(lambda x: build(x) + twice(50.0), (3,))
    df.register_kernel(kind, "Twice", lambda x: x * 2)
    assert listed(run(df.compile(graph), {"x": [[1, 0, 1]]})) == {"y": [105]}


def test_a_generic_node_with_no_output_is_a_sink(backend, run):
    seen = []
    df.register_kernel("numpy", "Log", seen.append)
    graph = df.Graph()
    assert Generic("Log", ["x"], outputs=0)(graph.input("x", dtype=bytes)) == ()
    run(df.compile(graph, backend), {"x": [b"a", b"b"]})
    assert seen == [b"a", b"b"]


def test_compile_names_every_missing_kernel(backend):
    one, two = Generic("One", ["x"]), Generic("Two", ["x"])
    graph = graph_of(lambda x: one(one(flow.cond(x > 0, two, two, x))))
    with pytest.raises(df.GraphError, match=r"(?s)'Two'.*cond/true/Two.*'One'.*and 1 more"):
        df.compile(graph, backend)


def test_the_supplied_shape_rules():
    graph = df.Graph()
    a, b = graph.input("a", (2,)), graph.input("b", (3, None), "int32")
    same = Generic("Same", ["a", "b"], outputs=2, shape_rule=Generic.same_as_inputs)
    assert [value.type for value in same(a, b)] == [a.type, b.type]
    for port in (1, "b"):
        like = Generic("Like", ["a", "b"], outputs=2, shape_rule=Generic.same_as_input(port))
        assert [value.type for value in like(a, b)] == [b.type, b.type]
    mask = Generic("Mask", ["a"], shape_rule=Generic.same_as_input(0), dtype="bool")(a)
    assert (mask.shape, mask.dtype) == ((2,), bool)


def test_one_made_from_a_node_knows_its_shapes_for_like_inputs_only():
    graph = df.Graph()
    x = graph.input("x", (2, 3))
    op = Generic.from_node(x.sum(axis=0).node)
    assert (op.type_name, op.attributes) == ("sum", {"axis": 0, "keepdims": False})
    assert op(x * 2).shape == (3,)
    assert op(x.T).type.shape is None
    joined = Generic.from_node(ops.concatenate([x, x, x]))
    assert joined(x, x, x).shape == (6, 3)


def test_copies_have_their_own_attributes():
    op = Generic("Table", ["x"], attributes={"rows": [1]})
    graph = graph_of(op)
    op.copy().attributes["rows"].append(2)
    graph.copy().outputs["y"].node.attributes["rows"].append(3)
    assert op.attributes == graph.outputs["y"].node.attributes == {"rows": [1]}
    op.attributes["rows"].append(4)
    assert graph.outputs["y"].node.attributes == {"rows": [1]}


def test_a_declaration_restores_the_node():
    node = affine_graph().outputs["biased"].node
    twin = generic.restore(generic.declaration_of(node), node.inputs, "twin")
    assert generic.declaration_of(twin) == generic.declaration_of(node)


def test_a_kernel_that_breaks_its_shape_rule_fails(backend):
    df.register_kernel("numpy", "Same", lambda x: x[:1])
    graph = graph_of(Generic("Same", ["x"], shape_rule=Generic.same_as_inputs), (2,))
    with pytest.raises(df.NodeError, match=r"'output' takes float32 of shape \(2,\)"):
        df.compile(graph, backend).run_static({"x": [[1, 2]]})
    df.register_kernel("native", "Same", lambda x: x[:1])
    with pytest.raises(df.GraphError, match=r"native kernel gives float32 of shape \(1,\)"):
        df.compile(graph)


BAD = {
    "returned 2 shape": lambda x: Generic("G", ["x"], shape_rule=lambda x: [x, x])(x),
    r"write \[shape\]": lambda x: Generic("G", ["x"], shape_rule=lambda x: x)(x),
    "refused the shapes": lambda x: Generic("G", ["x"], shape_rule=lambda x: [x[5]])(x),
    "copies input 3": lambda x: Generic("G", ["x"], shape_rule=Generic.same_as_input(3))(x),
    "takes a constant or a parameter": lambda x: affine()(x, x[:, None]),
    "'w' is not optional": lambda x: affine()(x),
    "did you mean 'bias'": lambda x: affine()(x, bais=x),
    "given twice": lambda x: affine()(x, x=x),
    "distinct port names": lambda x: Generic("G", ["x"], ["x"]),
    "no back end 'cuda'": lambda x: df.register_kernel("cuda", "G", abs),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_use_names_the_users_line(message):
    with pytest.raises(df.GraphError, match=message) as caught:
        graph_of(BAD[message], (2,))
    assert "test_generic.py:" in str(caught.value)
