"""The tape: what it keeps, truncation, several tapes, control events and bad input."""

import gc
import weakref

import numpy as np
import pytest

import dataflow as df
from benchmarks.gradients import Lstm
from dataflow import flow, ops, signal
from tests.autodiff.graphs import XS, assert_same, build, noise, scalar_loop


def taped(program, feeds=XS, wrt=None):
    tape = df.Tape(wrt)
    program.run_static(feeds, tapes=[tape])
    return tape


def test_an_lstm_agrees_with_autograd():
    lstm = Lstm(inputs=5, hidden=8)
    assert_same(lstm.ours(), lstm.theirs(), 1e-9)
    assert_same(lstm.ours_on_a_tape(), lstm.theirs(), 1e-9)


def test_a_hessian_vector_product_agrees_with_autograd():
    lstm = Lstm(inputs=5, hidden=8)
    vector = {name: noise(*weight.shape) for name, weight in lstm.weights.items()}
    inner, outer = df.Tape(list(vector)), df.Tape(list(vector))
    lstm.program.run_static(lstm.feeds, tapes=[inner, outer])
    inner.backward(tapes=[outer])
    seeds = {f"dloss/d{name}": [direction] for name, direction in vector.items()}
    assert_same(outer.backward(list(seeds), seed=seeds), lstm.their_product(vector), 1e-9)


def test_a_third_derivative():
    first, second, third = tapes = [df.Tape("x") for _ in range(3)]
    df.compile(build(lambda x, w: x**4, ()), "numpy").run_static({"x": [2.0]}, tapes=tapes)
    assert first.backward(tapes=[second, third]) == {"x": [32]}
    assert second.backward("dloss/dx", tapes=[third]) == {"x": [48]}
    assert third.backward("ddloss/dx/dx") == {"x": [48]}


def test_a_long_stream_needs_no_recursion():
    program = scalar_loop()
    found = df.gradients(program, {"x": [0.0] * 5000}, wrt="h0", parameters={"w": 1.0})
    assert found == {"h0": 10_000}


def test_tapes_do_not_mix():
    whole, cut, narrow = tapes = [df.Tape(), df.Tape(), df.Tape("h0")]
    with scalar_loop().open_static_stream(tapes=tapes) as stream:
        stream.step({"x": 1.0})
        assert cut.backward() == {"x": [6], "w": 6, "h0": 12}
        cut.unchain()
        assert [stream.step({"x": x})["loss"] for x in (2.0, 3.0)] == [[64], [361]]
    assert cut.backward() == {"x": [92, 38], "w": 92 * 3 + 38 * 8, "h0": 0}
    assert whole.backward() == {"x": [190, 92, 38], "w": 770, "h0": 380}
    assert narrow.backward() == {"h0": 380}


def test_an_endless_stream_learns_in_bounded_memory():
    def function(x, w):
        state = flow.memorize(np.zeros(3))
        return state.feed(ops.tanh(state.previous * ops.exp(w) + signal.frame(x, 3, 2)))

    def objects_after(windows):
        for _ in range(windows):
            for chunk in noise(5, 2):
                stream.step({"x": chunk})
            stream.set(**optimizer.step(tape.backward()))
            tape.unchain()
        gc.collect()
        return len(gc.get_objects())

    graph, tape = build(function, (None,)), df.Tape("w")
    optimizer = df.SGD(graph.defaults, 0.01)
    with df.compile(graph, "numpy").open_static_stream(tapes=[tape]) as stream:
        settled = objects_after(10)
        assert objects_after(100) < settled + 50


def test_a_record_keeps_only_what_it_needs_and_frees_it():
    seen = {}

    def spy(value, name):
        df.operator(outputs=())(lambda token: seen.update({name: weakref.ref(token)}))(value)
        return value

    def function(x, w):
        return ops.exp(spy(spy(x + 1, "factor") * spy(w + x, "unwanted"), "product"))

    tape = taped(df.compile(build(function), "numpy"), {"x": [noise(3)]}, "w")
    assert [name for name, token in seen.items() if token() is not None] == ["factor"]
    tape.backward(keep=True)
    assert seen["factor"]() is not None
    tape.backward()
    assert seen["factor"]() is None


def test_a_parameter_that_changes_gets_the_gradients_of_all_its_values():
    tape = df.Tape("w")
    with df.compile(build(lambda x, w: x * w**2)).open_static_stream(tapes=[tape]) as stream:
        for w in (1.0, 2.0):
            stream.set(w=np.full(3, w))
            stream.step({"x": np.ones(3)})
    assert tape.backward()["w"].tolist() == [6, 6, 6]


def test_a_reset_leads_back_to_the_initial_value():
    tape = df.Tape()
    with scalar_loop().open_static_stream(tapes=[tape]) as stream:
        stream.step({"x": 1.0})
        stream.reset()
        stream.step({"x": 1.0})
    assert tape.backward() == {"x": [6, 6], "w": 12, "h0": 24}


def test_a_taped_stream_can_be_recorded_and_restored(tmp_path):
    program = df.compile(build(lambda x, w: flow.window(signal.frame(x * x, 3, 2), 2), (None,)))
    first, second = df.Tape("x"), df.Tape("x")
    with program.open_static_stream(tapes=[first], record=tmp_path / "run.mcap") as stream:
        stream.step({"x": np.ones(3)})
        saved = stream.snapshot()
    assert df.replay(tmp_path / "run.mcap", program).matches
    program.run_static({"x": [np.ones(1)]}, tapes=[second], restore=saved)
    assert second.backward() == {"x": [2]}


def test_the_results_are_the_callers_own():
    found = df.gradients(df.compile(build(lambda x, w: x + w), "numpy"), {"x": [noise(3)]})
    found["x"][0] += 1
    assert found["w"].tolist() == [1, 1, 1]


def test_an_unused_output_at_a_pole_does_no_harm():
    program = df.compile(build(lambda x, w: (x * w + 1, ops.log(x * w))), "numpy")
    assert df.gradients(program, {"x": [np.zeros(3)]})["x"][0].tolist() == noise(3).tolist()


def test_a_second_pass_over_a_freed_tape():
    tape = taped(scalar_loop())
    assert tape.backward(keep=True) == tape.backward()
    with pytest.raises(df.UsageError, match="node 'multiply.*freed.*keep=True"):
        tape.backward()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wrt": ["ww"]}, "'ww'.*did you mean 'w'"),
        ({"wrt": ["n"]}, "node 'parameter:n'.*int64"),
        ({"wrt": []}, "a name or a list of names"),
        ({"of": "los"}, "did you mean 'loss'"),
        ({"of": "flag"}, "node 'greater'.*bool"),
        ({"seed": [1, 1]}, "node 'multiply'.*1 token.*has 2"),
        ({"seed": [np.ones(2)]}, r"node 'multiply'.*shape \(3,\), got float64 of shape \(2,\)"),
        ({"seed": ["one"]}, "got str"),
        ({"seed": {"other": 1}}, "a dict by the names in of="),
    ],
)
def test_bad_arguments(options, message):
    graph = build(lambda x, w: x * w)
    graph.output("flag", graph.inputs["x"] > graph.parameter("n", 1))
    with pytest.raises(df.InputError, match=message):
        df.gradients(df.compile(graph, "numpy"), {"x": [noise(3)]}, **options)


def test_misused_tapes():
    program = scalar_loop()
    with pytest.raises(df.UsageError, match="watched nothing"):
        df.Tape().backward()
    with pytest.raises(df.UsageError, match="takes a list of df.Tape"):
        df.gradients(program, XS, tapes=df.Tape())
    tape = taped(program, wrt="w")
    with pytest.raises(df.UsageError, match="one stream"):
        program.run_static(XS, tapes=[tape])
    with pytest.raises(df.InputError, match="'x', which this tape does not follow"):
        tape.backward(wrt="x")
    for other in (tape, taped(program)):
        with pytest.raises(df.UsageError, match="other tapes on the same stream"):
            tape.backward(tapes=[other])
    assert tape.backward() == {"w": 770}
