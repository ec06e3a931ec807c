"""Python nodes and generic operators, with rules of their own and with none."""

import numpy as np
import pytest
import trio

import dataflow as df
from dataflow import flow, ops, signal
from dataflow.testing import check_gradients
from tests.autodiff.graphs import assert_same, build, check, check_second, noise

FEEDS = {"x": list(noise(4, 3))}


def gradients(function, feeds=FEEDS, **options):
    return df.gradients(df.compile(build(function), "numpy"), feeds, **options)


@pytest.mark.parametrize(
    "rule",
    [
        lambda g, a, b: (g * np.cos(a) * b, g * np.sin(a)),
        lambda g, a, b: (g * ops.cos(a) * b, g * ops.sin(a)),
        {"a": lambda g, b, a: g * np.cos(a) * b, "b": lambda g, output, b: g * output / b},
    ],
)
def test_forms_of_a_rule(rule):
    wave = df.operator(gradient=rule)(lambda a, b: np.sin(a) * b)
    graph = build(lambda x, w: wave(x, w) * wave(b=x, a=w * x))
    check(graph, FEEDS)
    check_second(graph, FEEDS)


def test_any_number_of_ports_settings_and_python_floats():
    @df.operator(gradient=lambda g, parts, scale=1: (*[g * scale * np.ones(3)] * len(parts), 0))
    def total(*parts, scale=1):
        return float(sum(parts).sum() * scale)

    check(build(lambda x, w: total(x, w, x * x, scale=2) * w + total(x)), FEEDS)


def test_only_entries_that_lead_to_wrt_run():
    ran = []
    rules = {"a": lambda g: ran.append("a") or g, "b": lambda g: ran.append("b") or g}
    add, tape = df.operator(gradient=rules)(lambda a, b: a + b), df.Tape()
    df.compile(build(add), "numpy").run_static(FEEDS, tapes=[tape])
    tape.backward(wrt="w")
    assert ran == ["b"] * 4


def test_an_output_that_nobody_used_gets_zeros():
    seen = []

    @df.operator(outputs=("a", "b"), gradient=lambda ga, gb: seen.append(gb) or ga)
    def both(x):
        return x, np.ones((2, 2), np.float32) if x[0] > 0 else df.NOTHING

    gradients(lambda x, w: both(x)[0], {"x": [-np.ones(3), np.ones(3)]})
    given, absent = sorted(seen, key=lambda each: each is None)
    np.testing.assert_array_equal(given, np.zeros((2, 2), np.float32), strict=True)
    assert absent is None


def test_a_rule_holds_though_the_node_returns_its_input():
    reverse = df.operator(gradient=lambda g: -3 * g)(lambda x: x)
    assert np.all(np.array(gradients(lambda x, w: reverse(x) + x)["x"]) == -2)


async def test_a_node_whose_firings_overlap(autojump_clock):
    @df.operator(concurrency=3, gradient=lambda g, x: 2 * g * x)
    async def square(x):
        await trio.sleep(abs(float(x[0])))
        return x * x

    tape = df.Tape()
    await df.compile(build(lambda x, w: square(x) * w), "numpy").run(FEEDS, tapes=[tape])
    assert_same(tape.backward(), gradients(lambda x, w: x * x * w))


def test_a_generic_operator():
    scaled = df.GenericOperator(
        "ScaledForGradients",
        ["x"],
        optional=["shift"],
        attributes={"by": 3},
        shape_rule=df.GenericOperator.same_as_input("x"),
        gradient=lambda g, x, by: (2 * g * by * x, g),
    )
    df.register_kernel(
        "numpy", scaled.type_name, lambda x, shift, by: by * x * x + (0 if shift is None else shift)
    )
    graph = build(
        lambda x, w: scaled(x, scaled(w)) * flow.cond(x[0] > 0, lambda: scaled(x), lambda: w)
    )
    check(graph, FEEDS)
    check_second(graph, FEEDS)


@df.operator
def opaque(x):
    return x


@df.operator
class Late:
    held = np.zeros(3)

    def __call__(self, x, other):
        self.held, held = x if x.any() else self.held, self.held
        return held


@pytest.mark.parametrize(
    ("function", "node"),
    [
        (lambda x, w: opaque(x) * w + x, "opaque"),
        (lambda x, w: Late()(x, w) * w, "Late"),
        (lambda x, w: flow.cond(w[0] > -9, lambda: opaque(x) * w, lambda: x), "cond/true/opaque"),
        (lambda x, w: flow.pop(df.operator(lambda x: list(x))(x), name="items") * w, "items"),
        (lambda x, w: signal.decode_pcm(signal.encode_pcm(x)) * w, "decode_pcm"),
        (lambda x, w: ops.abs(x.astype("complex128") * 1j, name="size") * w, "size"),
        (lambda x, w: df.operator(gradient={"b": lambda g: g})(lambda a, b: a + b)(x, w), "lambda"),
    ],
)
def test_a_path_through_a_node_with_no_rule(function, node):
    tape = df.Tape()
    df.compile(build(function), "numpy").run_static(FEEDS, tapes=[tape])
    with pytest.raises(df.GraphError, match=f"pass through node '{node}'"):
        tape.backward()
    if node != "Late":  # nothing was freed, and a path that avoids the node is fine
        assert tape.backward(wrt="w")["w"].any()


def test_paths_that_need_no_rule():
    index = df.operator(lambda x: int(x.argmax()))
    check(build(lambda x, w: x * w[index(x)] * (opaque(x) > 0)), FEEDS)
    assert not np.any(gradients(lambda x, w: ops.stop_gradient(opaque(x)) * w)["x"])


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda g: g[:2], r"shape \(3,\) for input 0, got float64 of shape \(2,\)"),
        (lambda g: g.sum(), r"shape \(3,\) for input 0, got float64 of shape \(\)"),
        (lambda g: ops.sum(g), r"shape \(3,\) for input 0"),
        (lambda g: None, "got NoneType"),
        (lambda g: (g, g), r"a gradient for each of \['x'\], got 2"),
        (lambda g: 1 // 0, "ZeroDivisionError"),
        (lambda g: np.negative(g, out=g), "read-only"),
    ],
)
def test_a_bad_rule(rule, message):
    with pytest.raises(df.GraphError, match=f"node 'mine'.*{message}"):
        gradients(lambda x, w: df.operator(gradient=rule)(lambda x: x)(x, name="mine"))


def test_a_rule_that_cannot_be_traced_has_no_second_derivative():
    node = df.operator(gradient=lambda g: np.roll(np.asarray(g), -1))(lambda x: np.roll(x, 1))
    graph, tapes = build(lambda x, w: node(x, name="roll") ** 2), [df.Tape(), df.Tape()]
    check(graph, FEEDS)
    df.compile(graph, "numpy").run_static(FEEDS, tapes=tapes)
    with pytest.raises(df.GraphError, match="'roll'.*For second derivatives"):
        tapes[0].backward(tapes=tapes[1:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gradient": 3}, "takes a function"),
        ({"gradient": lambda: 0}, "first takes a gradient"),
        ({"gradient": lambda g, y: 0}, "asks for 'y'"),
        ({"gradient": {"y": abs}}, "'y', which is no input"),
        ({"gradient": abs, "fallback": max}, "fallback="),
    ],
)
def test_a_bad_declaration(options, message):
    with pytest.raises(df.GraphError, match=message):
        df.operator(**options)(lambda x: x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [3, 300])
def test_the_checker_tells_a_right_rule_from_a_wrong_one(size, dtype):
    def graph_with(factor):
        graph = df.Graph()
        square = df.operator(gradient=lambda g, x: factor * g * x)(lambda x: x * x)
        graph.output("y", square(graph.input("x", size, dtype)))
        return graph

    check_gradients(graph_with(2), {"x": [noise(size)]})
    with pytest.raises(AssertionError, match="the gradient for 'x'"):
        check_gradients(graph_with(2.2 if dtype == "float32" else 2.0001), {"x": [noise(size)]})
