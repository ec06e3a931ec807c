import functools
import itertools
import os
import random
import re
import subprocess
import sys

import attrs
import numpy as np
import pytest
import trio

import dataflow as df
from dataflow import flow, ops
from tests.random_graphs import random_recipe
from tests.recording.graphs import Note, converse, is_faithful, meddle_at_random, timing_graph
from tests.running import bits, floats, graph_of, in_trio, objects, open_stream, rounds
from tests.services.test_isolation import chunks, vad  # noqa: F401
from tests.shared import ROOT
from tests.test_memorize_in_meta_operator import accumulate
from tests.test_random_graphs import SEEDS

pytestmark = pytest.mark.filterwarnings("ignore::dataflow.LeftoverWarning")

LOOSELY = {"rtol": 1e-4, "atol": 1e-5}
REPLAY_ALL = """
import pathlib, sys, dataflow as df
from tests.recording.graphs import timing_graph
program = df.compile(timing_graph(), sys.argv[2])
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    report = df.replay(path, program)
    assert report.matches and report.same_program and not report.cut_short, f"{path}: {report}"
    print(report.compared)
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run.mcap"


def test_live_runs_differ_and_each_replays_in_a_new_process(backend, tmp_path):
    program, runs = df.compile(timing_graph(), backend, capacity=3), []

    async def main():
        async with df.open_supervisor(program) as supervisor:
            for seed in range(100):
                runs.append(
                    await converse(supervisor, seed, 6, record=tmp_path / f"{seed:03}.mcap")
                )

    in_trio(main)
    assert len(set(map(repr, runs))) == len(runs)
    done = subprocess.run(
        [sys.executable, "-c", REPLAY_ALL, tmp_path, backend],
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": "4711"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert list(map(int, done.stdout.split())) == list(map(len, runs))


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_replay_on_either_back_end(seed, backend, file):
    recipe = random_recipe(seed)
    program = df.compile(recipe.graph(), backend, capacity=2)
    outputs = in_trio(
        lambda: program.run(recipe.feeds(), parameters=recipe.parameters(), record=file)
    )
    report = df.replay(file, program)
    assert is_faithful(report, recipe), str(report)
    assert bits(report.outputs) == bits(outputs)
    other = df.compile(recipe.graph(), "numpy" if backend == "native" else "native")
    assert is_faithful(report := df.replay(file, other, **LOOSELY), recipe), str(report)


def meddled_run(program, recipe, record):
    """A duplex run with a slow reader, and control events at random moments."""
    rng, read = random.Random(recipe.seed), {name: [] for name in program.outputs}
    paths = [node.path for node in recipe.graph().nodes]
    meddle = functools.partial(meddle_at_random, rng, recipe, paths)

    async def send(stream):
        for tokens in rounds(recipe.feeds()):
            await stream.send(tokens)
            meddle(stream)
        await stream.end()

    async def main():
        async with open_stream(program, record=record) as stream, trio.open_nursery() as nursery:
            nursery.start_soon(send, stream)
            async for name, token in stream:
                read[name].append(token)
                await trio.sleep(rng.choice([0, 1]))
                meddle(stream)

    in_trio(main)
    return read


@pytest.mark.parametrize("seed", SEEDS)
def test_control_events_replay_where_they_fell(seed, backend, file):
    recipe = random_recipe(seed)
    program = df.compile(recipe.graph(), backend, capacity=2)
    read = meddled_run(program, recipe, file)
    report = df.replay(file, program)
    assert is_faithful(report, recipe), str(report)
    assert bits(report.outputs) == bits(read)
    other = df.compile(recipe.graph(), "numpy" if backend == "native" else "native")
    assert is_faithful(report := df.replay(file, other, **LOOSELY), recipe), str(report)
    meddled_run(program, recipe, flight := df.FlightRecorder(file, seconds=3))
    for each in program, other:
        report = df.replay(flight.save(), each, **{} if each is program else LOOSELY)
        assert report.matches or (not report.compared and "nothing to" in str(report)), str(report)


@pytest.mark.parametrize("options", [{}, {"live": ["slow"]}], ids=["pure", "live"])
def test_an_async_class_can_be_called_in_replay(options, file, on):
    @df.operator(pure=not options)
    class Sum:
        total = 0

        async def __call__(self, x):
            self.total += x
            yield self.total

    program = objects(lambda x: Sum()(x, name="slow"), capacity=1)

    async def main():
        async with on.stream(program, record=file) as stream:
            for number in (1, 2):
                await stream.send({"x": number})
            await stream.end()
            await anext(stream)

    on(main)
    report = df.replay(file, program, **options)
    assert (report.matches, report.outputs["y"][0]) == (True, 1)


async def test_a_stream_recorded_among_batch_mates_replays_alone(vad, file):  # noqa: F811
    async def client(number):
        async with supervisor.open_stream(record=file if number == 50 else None) as stream:
            for chunk in chunks(number):
                await stream.step({"audio": chunk})
            await stream.finish()

    async with df.open_supervisor(vad) as supervisor, trio.open_nursery() as nursery:
        for number in range(101):
            nursery.start_soon(client, number)
    report = df.replay(file, vad)
    assert (report.matches, sum(map(len, report.outputs.values()))) == (True, 24)


def chain(middle, backend):
    def build(x):
        counted = df.operator(shape=(), dtype="float32")(lambda x: x)(x + 1, name="first")
        return accumulate(middle(counted) * 2)

    return df.compile(graph_of(build), backend)


def python_node(function):
    return lambda x: df.operator(shape=(), dtype="float32")(function)(x, name="middle")


def twice_from_37(x):
    yield from [x] * (1 + int(x > 37))


CHANGES = {
    "another token": python_node(lambda x: x + (x > 37)),
    "no token": python_node(lambda x: df.NOTHING if x > 37 else x),
    "an extra token": python_node(twice_from_37),
    "an error": python_node(lambda x: x * (1 // int(x <= 37))),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_first_node_that_differs_is_named(change, backend, file):
    chain(python_node(lambda x: x), backend).run_static({"x": floats(600)}, record=file)
    report = df.replay(file, chain(CHANGES[change], backend))
    assert (report.matches, report.same_program) == (False, False)
    assert (report.divergence.node, report.divergence.firing) == ("middle", 37)
    assert "node 'middle' differs at firing 37" in str(report)


@pytest.mark.parametrize(
    ("backend", "node"), [("numpy", "middle"), ("native", "accumulate/memorize")]
)
def test_a_changed_array_node_is_named_with_the_outputs_difference(backend, node, file):
    def program(limit):
        return chain(lambda x: ops.minimum(x, limit, name="middle"), backend)

    program(1000.0).run_static({"x": floats(50)}, record=file)
    found = df.replay(file, program(37.0)).divergence
    assert (found.node, found.firing, found.output, found.index) == (node, 37, "y", 37)
    assert (found.expected, found.actual, found.difference) == (1482, 1480, 2)


def test_a_tolerance_reaches_floats_inside_records(file):
    def program(error):
        return objects(df.operator(lambda x: {"notes": [Note(x + error, frozenset("a"))]}))

    program(0.0).run_static({"x": [1.0]}, record=file)
    assert df.replay(file, program(1e-6)).divergence.difference == pytest.approx(1e-6)
    assert df.replay(file, program(1e-6), atol=1e-5).matches
    assert not df.replay(file, program(1e-3), rtol=1e-5).matches


@pytest.mark.parametrize("bad", [-1, float("nan"), "0.1"])
def test_a_bad_tolerance_is_not_blamed_on_the_file(bad, file):
    with pytest.raises(df.UsageError, match="rtol= must be a number from 0 up"):
        df.replay(file, objects(lambda x: x), rtol=bad)


@pytest.mark.parametrize("seed", [3, 5, 6, 13])
def test_a_graph_that_is_saved_and_loaded_is_the_same_program(seed, backend, file, tmp_path):
    recipe = random_recipe(seed)
    meddled_run(df.compile(recipe.graph(), backend, capacity=2), recipe, file)
    df.save(recipe.graph(), tmp_path / "graph.onnx")
    report = df.replay(file, df.compile(df.load(tmp_path / "graph.onnx"), backend))
    assert (report.matches, report.same_program) == (True, True), str(report)


def test_what_a_body_returns_is_part_of_the_program(file):
    def program(choice):
        return df.compile(
            graph_of(lambda x: flow.cond(x > 0, lambda: [-x, x * 2][choice], lambda: x))
        )

    program(0).run_static({"x": [-1.0]}, record=file)
    assert [df.replay(file, program(choice)).same_program for choice in (0, 1)] == [True, False]


def test_impure_nodes_and_sinks_are_not_called_unless_live(file):
    calls = []

    def program(before=0):
        ask = df.operator(lambda x, context: calls.append("ask") or x + context)
        store = df.operator(outputs=())(lambda x: calls.append("store"))
        known = df.operator(pure=True, blocking=True)(lambda x: calls.append("pure") or x)
        shift = df.operator(lambda x: x + before)
        return objects(
            lambda x: store(x) or known(ask(shift(x, name="shift") if before else x, name="ask"))
        )

    program().run_static({"x": [1]}, context=10, record=file)
    assert b"context" not in file.read_bytes()
    calls.clear()
    assert df.replay(file, program()).outputs == {"y": [11]}
    assert calls == ["pure"]
    assert df.replay(file, program(), live=["ask"], context=10).matches
    assert df.replay(file, program(), live=["ask"], context=20).divergence.actual == 21
    found = df.replay(file, program(before=1)).divergence
    assert (found.node, found.reason) == ("ask", "its input is not the recorded one")


@pytest.mark.parametrize("pure", [True, False])
def test_a_recorded_failure_happens_again(pure, file, on):
    def program(function):
        return objects(lambda x: df.operator(pure=pure)(function)(x, name="invert"))

    with pytest.raises(df.NodeError) as caught:
        on(lambda: on.run(program(lambda x: 1 / x), {"x": [1, 2, 0, 3]}, record=file))
    report = df.replay(file, program(lambda x: 1 / x))
    assert report.matches
    assert (report.error.node, report.error.firing, report.outputs) == (
        "invert",
        2,
        {"y": [1, 0.5]},
    )
    assert isinstance(report.error.__cause__, ZeroDivisionError)
    assert str(report.error.__cause__) == str(caught.value.__cause__)
    if pure:
        found = df.replay(file, program(lambda x: 1 / (x or 1))).divergence
        assert (found.firing, found.reason) == (
            2,
            "it failed when it was recorded, and does not now",
        )


def test_an_interrupt_from_the_graph_replays(file, on):
    def spell(word):
        yield from word

    def build(x, stop):
        flow.interrupt("spell", when=stop)
        return df.operator(spell)(x)

    program = objects(build, inputs=["x", "stop"], capacity=2)

    async def main():
        async with on.stream(program, record=file) as stream:
            await stream.send({"x": "abcdefgh"})
            assert await anext(stream) == ("y", "a")
            await stream.send({"stop": True})
            await on.sleep(1)
            await stream.send({"x": "xyz"})
            assert await stream.finish() == {"y": list("xyz")}

    on(main)
    report = df.replay(file, program)
    assert (report.matches, report.outputs) == (True, {"y": list("axyz")})


def test_a_deadlock_replays(file):
    def build(x):
        state = flow.memorize(0.0)
        total = x + state.previous
        return state.feed(flow.keep(total, total < 3))

    program = df.compile(graph_of(build))
    with pytest.raises(df.DeadlockError):
        program.run_static({"x": floats(6)}, record=file)
    report = df.replay(file, program)
    assert (report.matches, type(report.error)) == (True, df.DeadlockError)


def test_a_token_that_is_changed_later_is_recorded_as_it_was(file):
    @attrs.define
    class Box:
        items: list

    token, program = Box([1]), objects(lambda x: x)
    with program.open_static_stream(record=file) as stream:
        stream.step({"x": token})
        token.items.append(2)
    assert df.replay(file, program).outputs == {"y": [Box([1])]}


def test_a_type_with_no_codec_warns_and_is_compared_once_it_has_one(tmp_path):
    class Handle:
        def __init__(self, number):
            self.number = number

    program = objects(lambda x: {"handle": df.operator(lambda x: Handle(x))(x), "y": x})
    with pytest.warns(df.RecordingWarning, match=r"df\.register_codec\(.*Handle"):
        program.run_static({"x": [1]}, record=tmp_path / "a")
    assert df.replay(tmp_path / "a", program).divergence.output == "handle"
    df.register_codec(Handle, lambda handle: handle.number, Handle)
    program.run_static({"x": [1]}, record=tmp_path / "b")
    changed = objects(lambda x: {"handle": df.operator(lambda x: Handle(2))(x), "y": x})
    assert df.replay(tmp_path / "b", changed).divergence.expected.number == 1


@pytest.mark.parametrize("whole", [True, False], ids=["file", "flight"])
def test_a_codec_that_raises_costs_the_recording_a_token_and_the_stream_nothing(whole, file, on):
    class Fragile:
        pass

    df.register_codec(Fragile, lambda token: 1 / 0, Fragile)
    program = objects(df.operator(lambda x: Fragile()))
    record = file if whole else df.FlightRecorder(file, seconds=1e-9)
    with pytest.warns(df.RecordingWarning) as caught:
        outputs = on(lambda: on.run(program, {"x": [1, 2]}, record=record))
    assert list(map(type, outputs["y"])) == [Fragile] * 2
    assert any(re.search("Fragile.*ZeroDivisionError", str(each.message)) for each in caught)
    assert not df.replay(file if whole else record.save(), program).matches


def test_a_program_with_other_ports_is_told_so(file):
    objects(lambda x: x).run_static({"x": [1]}, record=file)
    with pytest.raises(df.InputError, match="only the recording has the input 'x'"):
        df.replay(file, objects(lambda z: z, inputs="z"))
    assert df.replay(file, objects(lambda x: {"z": x})).divergence.node == "output:y"
    found = df.replay(file, objects(df.operator(lambda x, context: x))).divergence
    assert "name it in live=" in found.reason


@pytest.mark.parametrize("seed", range(15))
def test_a_flight_recording_replays_from_its_snapshot(seed, backend, file):
    program, flight = df.compile(timing_graph(), backend, capacity=3), df.FlightRecorder(file, 2)

    async def main():
        async with df.open_supervisor(program) as supervisor:
            return await converse(supervisor, seed, record=flight)

    in_trio(main)
    assert not file.exists()
    report = df.replay(flight.save(), program)
    assert report.matches, str(report)


def test_a_flight_recorder_keeps_about_as_long_as_asked(file, on):
    program, flight = df.compile(graph_of(accumulate)), df.FlightRecorder(file, seconds=20)

    async def main():
        async with on.stream(program, record=flight) as stream:
            for _ in range(200):
                await on.sleep(1)
                await stream.step({"x": 1.0})
            return df.replay(flight.save(), program)

    report = on(main)
    assert (report.matches, report.outputs["y"][-1]) == (True, 200)
    assert 20 <= report.compared <= 26


def test_a_flight_recorder_is_bounded_and_writes_when_its_stream_fails(file):
    check = df.operator(shape=(), dtype="float32")(lambda x: x * (1 // int(x < 3000)))
    program = df.compile(graph_of(lambda x: check(accumulate(x)[0]), (256,)))
    flight = df.FlightRecorder(file, max_bytes=100_000)
    file.write_text("someone's")
    with pytest.raises(df.NodeError), program.open_static_stream(record=flight) as stream:
        list(map(stream.step, itertools.repeat({"x": np.ones(256)}, 5000)))
    (saved,) = flight.saved
    assert (saved.name, file.read_text()) == ("run-2.mcap", "someone's")
    assert 50_000 < saved.stat().st_size < 130_000
    report = df.replay(saved, program)
    assert (report.matches, report.error.firing, report.outputs["y"][-1]) == (True, 2999, 2999)


def test_a_flight_recorder_with_no_folder_is_refused_before_it_is_needed(tmp_path):
    with pytest.raises(df.InputError, match="its folder does not exist"):
        objects(lambda x: x).open_static_stream(record=df.FlightRecorder(tmp_path / "no" / "x"))


@pytest.mark.parametrize("pure", [True, False])
def test_a_flight_recorder_needs_only_the_pure_nodes_state(pure, file):
    node = df.operator(pure=pure)(type("Secretive", (), {"__call__": lambda self, x: x}))
    program = objects(node())
    if pure:
        with pytest.raises(df.GraphError, match="'Secretive'.*has not declared its state"):
            program.open_static_stream(record=df.FlightRecorder(file))
    else:
        assert program.run_static({"x": [1]}, record=df.FlightRecorder(file, 1e-9)) == {"y": [1]}
