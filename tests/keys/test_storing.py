"""`keyed` in recordings, simulations, saved graphs and on a cluster."""

import contextlib
import pickle
import random

import pytest
import trio

import dataflow as df
from dataflow import flow, testing
from dataflow.cluster import log
from tests.cluster.simulation import at_random, simulated
from tests.cluster.test_resuming import read_all
from tests.keys import functions
from tests.keys.functions import exact, keyed_graph, random_feeds, total
from tests.keys.test_keyed import Count, controlled, feed, numbers, objects, pairs
from tests.loops import On
from tests.running import in_trio, listed, open_stream, rounds

pytestmark = pytest.mark.filterwarnings("ignore::dataflow.LeftoverWarning")


def timed(function, backend="native"):
    return df.compile(keyed_graph(function, idle=9), backend)


@pytest.mark.parametrize("function", [functions.echo, functions.lagging, functions.looping])
def test_a_recording_replays_on_either_back_end(tmp_path, function, backend):
    feeds, path = random_feeds(1, timed=True), tmp_path / "run.mcap"
    outputs = in_trio(lambda: timed(function, backend).run(feeds, record=path))
    report = df.replay(path, timed(function, backend))
    assert report.matches
    assert exact(report.outputs) == exact(outputs)
    assert bool(report.not_run) == (function is functions.looping)
    other = "numpy" if backend == "native" else "native"
    assert df.replay(path, timed(function, other), rtol=1e-4, atol=1e-4).matches
    assert df.replay(path, timed(function, backend), live=["each"]).matches


@pytest.mark.parametrize("wrap", [lambda x: x, functions.halve])
def test_replay_notices_a_changed_function(tmp_path, wrap):
    path = tmp_path / "run.mcap"
    timed(lambda x: total(wrap(x))).run_static(random_feeds(2, timed=True), record=path)
    assert not df.replay(path, timed(lambda x: total(wrap(x)) * 2)).matches
    assert not df.replay(path, df.compile(keyed_graph(lambda x: total(wrap(x)), idle=2))).matches


@pytest.mark.parametrize("pure", [True, False])
def test_a_failure_for_one_key_replays(tmp_path, pure):
    program = objects(df.operator(pure=pure)(lambda x: 1 / x))
    with pytest.raises(df.NodeError):
        program.run_static({"key": list("abc"), "x": [1, 0, 2]}, record=tmp_path / "run.mcap")
    report = df.replay(tmp_path / "run.mcap", program)
    assert report.matches
    assert report.error.node == "each/body/lambda"


@pytest.mark.parametrize("function", [total, functions.lagging, functions.awaited])
def test_a_flight_recorder_starts_from_the_state_of_every_key(tmp_path, function):
    recorder, program = df.FlightRecorder(tmp_path / "last.mcap", seconds=8), timed(function)

    async def main():
        async with open_stream(program, record=recorder) as stream:
            for tokens in rounds(random_feeds(3, timed=True)):
                await stream.step(tokens)
                await trio.sleep(1)

    in_trio(main)
    report = df.replay(recorder.save(), program)
    assert report.matches
    assert 0 < len(report.outputs["y"]) < 20


def test_a_stream_that_is_cut_off_in_a_round_replays(tmp_path):
    program = numbers(lambda x: total(flow.stack(x, 1)))

    async def main(path):
        with contextlib.suppress(KeyError):
            async with open_stream(program, record=path) as stream:
                await stream.step({"key": 0, "x": 1.0})
                for key in range(30):
                    await stream.send({"key": key % 3, "x": 1.0})
                raise KeyError

    in_trio(main, tmp_path / "run.mcap")
    assert df.replay(tmp_path / "run.mcap", program).matches


def test_redaction_reaches_the_keys_in_a_snapshot(tmp_path):
    program = objects(Count())
    with program.open_static_stream() as stream:
        stream.step({"key": "ada@example.com", "x": 0})
        taken = stream.snapshot()
    program.run_static(feed(["ada@example.com"]), restore=taken, record=tmp_path / "run.mcap")

    def scrub(part):
        return "someone" if isinstance(part, str) and "@" in part else part

    report = df.replay(tmp_path / "run.mcap", program, redact=scrub, record=tmp_path / "clean.mcap")
    assert pairs(report.outputs) == [("someone", 2), ("someone", -2)]


@pytest.mark.parametrize("function", [total, functions.lagging, functions.awaited])
def test_a_busy_job_goes_on_from_its_checkpoint(tmp_path, function):
    path, rows = tmp_path / "job", list(zip(*random_feeds(6, 100).values(), strict=True))
    positions, checkpoints = [], {False}

    @df.operator(outputs={"key": None, "x": {"shape": (3,)}})
    class Feed:
        def read(self, position, *, context):
            positions.append(position := position or 0)
            checkpoints.add(path.exists() and path.read_bytes())
            if context["last"] is None and len(checkpoints) > 3:
                context["last"] = position + 1
                raise KeyError
            return None if position == context["last"] else (rows, position + 1)

    graph = df.Graph()
    key, x = Feed()()
    graph.output("y", flow.keyed(function, x, key=key)[1])
    program, options = df.compile(graph), {"context": {"last": None}, "checkpoint": path}
    with pytest.raises(df.NodeError, match="KeyError"):
        trio.run(lambda: program.run(**options, checkpoint_every=0.001))
    positions.clear()
    resumed = exact(program.run_static(**options))
    assert positions[0] > 0
    assert resumed == exact(program.run_static(context=options["context"]))


def test_a_simulation_fails_the_calls_of_keys(tmp_path):
    async def lookup(x):
        return x

    def check(outputs):
        assert pairs(outputs)[:3] == [("a", 1), ("b", 1), ("a", 2)]

    def program(**policy):
        return objects(lambda x: Count()(df.operator(lookup, **policy)(x)))

    testing.simulate(program(retries=3), feed("aba"), check, errors=[OSError], runs=20)
    with pytest.raises(testing.SimulationFailure, match="each/body/lookup"):
        testing.simulate(program(), feed("aba"), errors=[OSError], record=tmp_path / "found.mcap")


@pytest.mark.parametrize("function", [functions.gru, functions.framed, functions.lagging])
def test_a_graph_can_be_saved_copied_pickled_and_drawn(tmp_path, function):
    graph, feeds = keyed_graph(function, idle=9, max_jump=50.5), random_feeds(4, timed=True)
    expected = exact(df.compile(graph).run_static(feeds))
    df.save(graph, tmp_path / "graph.onnx")
    loaded = df.load(tmp_path / "graph.onnx", operators=[functions.Lagging])
    for again in loaded, graph.copy():
        assert exact(df.compile(again).run_static(feeds)) == expected
    assert exact(pickle.loads(pickle.dumps(df.compile(graph))).run_static(feeds)) == expected
    assert "each" in graph.draw("mermaid")


def test_export_and_gradients_name_the_node_that_they_cannot_pass(tmp_path):
    graph = keyed_graph(total, (), key_dtype="int64")
    with pytest.raises(df.GraphError, match="'each'"):
        df.export_onnx(graph, tmp_path / "model.onnx")
    with pytest.raises(df.GraphError, match="'each'"):
        df.gradients(df.compile(graph), {"key": [1], "x": [1.0]}, "y", ["x"])


@df.operator(shape=(3,))
async def slow(x):
    await trio.sleep(0.01 * abs(float(x[0])))
    return x


@pytest.mark.parametrize("keyframe_bytes", [1, 1 << 16])
@pytest.mark.parametrize(
    "function", [total, functions.lagging, lambda x: functions.lagging(slow(functions.smooth(x)))]
)
def test_every_key_survives_the_death_of_its_worker(function, keyframe_bytes, monkeypatch):
    monkeypatch.setattr(log, "KEYFRAME_BYTES", keyframe_bytes)
    program, feeds, on = (
        df.compile(keyed_graph(function, idle=9), capacity=4),
        random_feeds(5, 25, timed=True),
        On("trio"),
    )
    deaths = at_random(random.Random(0), 0.3)

    async def main():
        async with simulated(on, program, workers=1, loses_answer=deaths) as supervisor:
            async with supervisor.open_stream() as stream:
                outputs = await read_all(on, stream, rounds(feeds), pause=0.002)
            return outputs, len(supervisor.cluster.actors)

    outputs, workers = on(main)
    assert workers > 2
    assert exact(outputs) == exact(program.run_static(feeds))


def test_a_control_event_keeps_its_place_on_a_cluster(backend):
    program, on = controlled(backend, df.operator(shape=())(lambda x: x)), On("trio")

    async def main():
        async with simulated(on, program) as supervisor, supervisor.open_stream() as stream:
            for number, key in enumerate("abaab"):
                if number == 3:
                    stream.set(gain=10.0)
                await stream.send({"key": key, "x": 1.0})
            outputs = await stream.step({"key": "c", "x": 1.0})
            assert stream.statistics().nodes["each"].keys == 3
            return outputs

    assert listed(on(main))["y"] == [101, 101, 202, 312, 211, 110]


def around_a_call(holder, read=0, given=0, code=lambda x: x, **policy):
    def function(x):
        sides = x + 1, x + 2
        answer = df.operator(code, pure=False, shape=(), dtype="float32", **policy)(
            sides[read], name="call"
        )
        results = answer * sides[0] * sides[1], answer
        df.operator(lambda x: None, outputs=())(results[0], name="log")
        return results[given]

    if holder == "keyed":
        return numbers(function, "numpy")
    return numbers(lambda x: flow.cond(x > 0, function, lambda x: x, x), "numpy")


@pytest.mark.parametrize("holder", ["keyed", "cond"])
def test_replay_notices_any_change_around_a_call_that_it_cannot_run(holder, tmp_path):
    path = tmp_path / "run.mcap"
    around_a_call(holder).run_static(feed("aba"), record=path)
    report = df.replay(path, around_a_call(holder))
    assert (report.matches, report.notes) == (True, [])
    names = {each.rpartition("/")[2] for each in report.not_run}
    assert names >= {"each", "add", "multiply", "call", "log"}
    assert not any(name.startswith(("input", "constant")) for name in names)

    policies = {"retries": 1}, {"restarts": 1}, {"fallback": lambda error, x: x}
    for change in {"read": 1}, {"given": 1}, *policies:
        assert "bodies have changed" in df.replay(path, around_a_call(holder, **change)).stale
    (note,) = df.replay(path, around_a_call(holder, code=lambda x: -x)).notes
    assert "the code of 'each' has changed" in note
