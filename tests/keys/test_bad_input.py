"""Each error says what is wrong, and the tokens before it keep their results."""

import datetime as dt

import numpy as np
import pytest

import dataflow as df
from dataflow import flow, signal
from tests.keys.functions import keyed_graph, total
from tests.keys.test_keyed import Count, feed, numbers, objects, pairs

NOON = dt.datetime(2026, 1, 1, 12)


@pytest.mark.parametrize(
    ("options", "feeds", "message"),
    [
        ({}, feed(["a", "a", ["a"], "a"]), "a key that can be hashed, got the list"),
        ({}, feed(["a", "a", ("a", {}), "a"]), "a key that can be hashed, got the dict"),
        ({}, feed(["a", "a", np.zeros(2), "a"]), r"got an array of shape \(2,\)"),
        ({}, feed(["a", "a", np.nan, "a"]), "a key that equals itself"),
        ({"max_keys": 1}, feed("aaba"), "at most 1 keys, and 'b' is one more; forget quiet keys"),
        ({"max_keys": 1, "idle": 9}, feed("aaba", time=range(4)), "lower idle=, or raise max_keys"),
        ({"idle": 9}, feed("aaaa", time=[0, 1, np.nan, 2]), "expected a finite time"),
        ({"idle": 9}, feed("aaaa", time=[0, 1, "2", 2]), "a number or a datetime"),
        ({"idle": 9}, feed("aaaa", time=[0, 1, NOON, 2]), "give the durations as timedeltas"),
        (
            {"idle": dt.timedelta(1)},
            feed("aaaa", time=[NOON, NOON, NOON.replace(tzinfo=dt.UTC), NOON]),
            "a time with no zone",
        ),
    ],
)
def test_a_bad_key_or_time_fails_its_own_firing(backend, run, options, feeds, message):
    with pytest.raises(df.NodeError, match=message) as caught:
        run(numbers(total, backend, **options), {name: list(each) for name, each in feeds.items()})
    assert (caught.value.node, caught.value.firing) == ("each", 2)
    assert pairs(caught.value.outputs) == [("a", 1), ("a", 2)]


def test_a_singular_matrix_names_its_node_and_its_key(backend, run):
    program = numbers(lambda x: np.linalg.inv(total(x).reshape(1, 1))[0, 0], backend)
    with pytest.raises(df.NodeError, match=r"(?i)singular.*for the key 'b'") as caught:
        run(program, {"key": list("ababa"), "x": [1.0, 2.0, 1.0, -2.0, 1.0]})
    assert caught.value.node.startswith("each/body/inv")
    assert pairs(caught.value.outputs) == [("a", 1), ("b", 0.5), ("a", 0.5)]


def test_a_node_that_fails_for_one_key_gives_its_own_error(run):
    @df.operator
    async def invert(x):
        return 1 / x

    with pytest.raises(df.NodeError, match=r"'each/body/invert'.*for the key 'c'") as caught:
        run(objects(invert), {"key": list("abcd"), "x": [1, 2, 0, 4]})
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert pairs(caught.value.outputs) == [("a", 1), ("b", 0.5)]


@pytest.mark.parametrize("hook", ["open", "flush", "close"])
def test_a_failing_hook_of_one_key_fails_the_stream(run, hook):
    def fail(self):
        raise OSError(hook)

    node = df.operator(type("Fragile", (), {"__call__": lambda self, x: x, hook: fail}))
    with pytest.raises(df.NodeError, match=f"each/body/Fragile.*OSError: {hook}"):
        run(objects(node()), feed("ab"))


def test_a_close_that_fails_as_the_owner_leaves_is_reported():
    @df.operator
    class Fragile:
        def __call__(self, x):
            return x

        def close(self):
            raise OSError("disk")

    with pytest.raises(df.NodeError, match="failed in its close: OSError: disk"):
        with objects(Fragile()).open_static_stream() as stream:
            stream.step({"key": "a", "x": 1})


def test_results_that_are_out_of_step_cannot_pile_up():
    graph = keyed_graph(lambda x: (x, flow.keep(x, x > 1)), ())
    with pytest.raises(df.NodeError, match=r"at most 100 tokens.*max_capacity="):
        df.compile(graph, max_capacity=100).run_static(feed("a" * 200))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x, k: flow.keyed(total, x, key="device"), "a key for each token, got a constant"),
        (lambda x, k: flow.keyed(total, x, key=x[None]), "expected one key for each token"),
        (lambda x, k: flow.keyed(total, 1.0, key=k), "a stream of tokens for its function"),
        (lambda x, k: flow.keyed(x, total, key=k), "expected a function"),
        (lambda x, k: flow.keyed(total, x, x, key=k), "called with 2 argument"),
        (lambda x, k: flow.keyed(total, x, key=k, idle=5), "time= and idle= together"),
        (lambda x, k: flow.keyed(total, x, key=k, time=x), "time= and idle= together"),
        (lambda x, k: flow.keyed(total, x, key=k, time=x, idle=0), "idle= above zero"),
        (lambda x, k: flow.keyed(total, x, key=k, time=x, idle="1h"), "a finite number"),
        (lambda x, k: flow.keyed(total, x, key=k, max_jump=5), "max_jump= needs time="),
        (lambda x, k: flow.keyed(total, x, key=k, max_keys=0), "max_keys="),
        (lambda x, k: flow.keyed(lambda x: flow.interrupt("a", x > 0), x, key=k), "one key alone"),
        (lambda x, k: flow.keyed(lambda x: 1.0, x, key=k), "would never end"),
        (lambda x, k: flow.keyed(lambda x: x + flow.stack(x, 2), x, key=k), "rates"),
        (lambda x, k: flow.cond(x > 0, *[lambda: flow.keyed(total, x, key=k)] * 2), "outside"),
    ],
)
def test_a_bad_call_is_refused_before_any_stream(build, message):
    def compile_it():
        graph = df.Graph()
        graph.output("y", build(graph.input("x", ()), graph.input("key", dtype=object))[1])
        df.compile(graph)

    with pytest.raises(df.GraphError, match=message):
        compile_it()


def test_a_snapshot_needs_declared_state_in_every_key():
    node = df.operator(type("Secretive", (), {"__call__": lambda self, x: x}))
    with objects(node()).open_static_stream() as stream:
        with pytest.raises(df.GraphError, match=r"each/body/Secretive.*has not declared"):
            stream.snapshot()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: numbers(Count()), "does not fit"),
        (lambda: df.compile(keyed_graph(total, (2,))), "does not fit"),
        (lambda: numbers(total, max_keys=1), "it has 2 keys, and max_keys= is 1"),
        (lambda: numbers(total, idle=5), "no times"),
    ],
)
def test_a_snapshot_of_another_function_is_refused(backend, other, message):
    with numbers(total, backend).open_static_stream() as stream:
        stream.step({"key": "a", "x": 1.0})
        stream.step({"key": "b", "x": 1.0})
        taken = stream.snapshot()
    with pytest.raises(df.InputError, match=message):
        other().open_static_stream(restore=taken)
    raised = numbers(total, max_keys=5_000_000)
    assert pairs(raised.run_static(feed("a"), restore=taken)) == [("a", 2)]


def test_audio_of_another_rate_than_the_function_needs_is_refused():
    def compiled(rate):
        graph = df.Graph()
        audio, key = graph.input("x", (None,), sample_rate=rate), graph.input("key", dtype=object)
        _, y = flow.keyed(lambda x: signal.resample(x, 16_000, 8_000), audio, key=key)
        graph.output("y", y)
        return df.compile(graph, "numpy")

    compiled(16_000)
    with pytest.raises(df.GraphError, match="44,?100"):
        compiled(44_100)


def test_windows_are_not_returned_beside_late_tokens_and_the_remedies_work():
    def with_a_watermark_for_each_key(finish):
        graph = keyed_graph(lambda x: finish(*flow.time_window(x, time=x, size=2)), None, object)
        return df.compile(graph).run_static({"key": list("abaa"), "x": [5, 1, 7, 0]})["y"]

    for finish in lambda *both: both, lambda windows, late: (df.operator(len)(windows), late):
        with pytest.raises(df.GraphError, match="do not come in pairs"):
            with_a_watermark_for_each_key(finish)

    def to_a_sink(windows, late):
        df.operator(lambda x: seen.append(x), outputs=())(late)
        return windows

    seen, (first, *rest) = [], [(None, 4, 6, [5]), (None, 6, 8, [7]), (None, 0, 2, [1])]
    assert (with_a_watermark_for_each_key(to_a_sink), seen) == ([first, *rest], [0])
    assert with_a_watermark_for_each_key(flow.merge) == [first, 0, *rest]
