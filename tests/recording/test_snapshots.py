import copy
import functools
import json
import random
import subprocess
import sys
import zlib

import attrs
import numpy as np
import pytest
import trio

import dataflow as df
from dataflow import flow, signal
from dataflow.streams import codec, snapshot
from dataflow.streams.backlog import Backlog
from dataflow.streams.snapshot_file import Kind
from tests.codec.samples import SAMPLES, Point
from tests.codec.test_damage import damaged
from tests.random_graphs import random_recipe
from tests.running import (
    bits,
    graph_of,
    in_trio,
    joined,
    listed,
    objects,
    open_stream,
    rounds,
    step_static,
)
from tests.services.test_steering import CASES
from tests.shared import ROOT
from tests.stored.scenarios import SCENARIOS, joining_graph, play, rows
from tests.stored.test_stored import FOLDER, expected
from tests.stored.test_stored import assert_close as assert_stored_close
from tests.stored.test_stored import compiled as stored_program
from tests.test_memorize_in_meta_operator import accumulate
from tests.test_random_graphs import assert_close, compiled

pytestmark = pytest.mark.filterwarnings("ignore::dataflow.LeftoverWarning")


def broken_run(first, second, steps, cut, parameters=None):
    with first.open_static_stream(parameters=parameters) as stream:
        results = list(map(stream.step, steps[:cut]))
        data = stream.snapshot()
    with second.open_static_stream(restore=data) as stream:
        results += [*map(stream.step, steps[cut:]), stream.finish()]
    return joined(first, results)


@pytest.mark.parametrize("seed", range(40))
def test_restoring_gives_the_unbroken_run(seed, backend):
    recipe, program = random_recipe(seed), compiled(seed, backend)
    other = compiled(seed, "numpy" if backend == "native" else "native")
    steps, parameters = rounds(recipe.feeds()), recipe.parameters()
    whole = step_static(program, recipe.feeds(), parameters)
    for cut in {0, len(steps), random.Random(seed).randint(0, len(steps))}:
        assert bits(broken_run(program, program, steps, cut, parameters)) == bits(whole)
        assert_close(broken_run(program, other, steps, cut, parameters), whole)


@pytest.mark.parametrize("case", CASES)
def test_steering_nodes_go_on_from_any_cut(case, backend):
    build, wanted = CASES[case]
    program, steps = df.compile(graph_of(build), backend), [{"x": float(n)} for n in range(5)]
    for cut in range(6):
        assert listed(broken_run(program, program, steps, cut)) == {"y": wanted}


def windows_graph():
    @df.operator(state=("seen",))
    class Seen:
        def __init__(self):
            self.seen = []

        def __call__(self, x):
            self.seen.append(x.tolist())
            return len(self.seen)

    graph = df.Graph()
    total = accumulate(signal.frame(graph.input("x", (None,)), 2) * graph.parameter("gain", 1.0))
    graph.output("total", total)
    graph.output("seen", Seen()(total))
    return graph


RESTORE = """
import sys, dataflow as df
from tests.recording.test_snapshots import listed, windows_graph
program = df.compile(windows_graph(), "numpy")
print(listed(program.run_static({"x": [[1.0]]}, restore=sys.stdin.buffer.read())))
"""


def test_a_live_stream_under_backpressure_goes_on_in_another_process(on):
    async def main():
        async with on.stream(
            df.compile(windows_graph(), capacity=1), parameters={"gain": 2}
        ) as stream:
            await stream.send({"x": np.ones(9)})
            assert (await anext(stream))[1].tolist() == [2, 2]
            return await stream.snapshot()

    command = [sys.executable, "-c", RESTORE]
    printed = subprocess.run(
        command, input=on(main), cwd=ROOT, capture_output=True, check=True
    ).stdout
    totals = [[float(n)] * 2 for n in (4, 6, 8, 10)]
    assert printed.decode().strip() == str({"total": totals, "seen": [1, 2, 3, 4, 5]})


def test_a_snapshot_waits_for_a_firing_and_starts_no_other(on):
    @df.operator(state=("total",))
    class Slow:
        total = 0

        async def __call__(self, x):
            await on.sleep(10)
            self.total += x
            return self.total

    program = objects(Slow())

    async def main():
        async with on.stream(program) as stream:
            for number in (1, 2, 3):
                await stream.send({"x": number})
            await on.sleep(1)
            data, when = await stream.snapshot(), on.now()
            assert await stream.finish() == {"y": [1, 3, 6]}
            assert on.now() - when == pytest.approx(20)
        assert await on.run(program, {"x": [4]}, restore=data) == {"y": [1, 3, 6, 10]}

    on(main)


def counting():
    yield from range(1000)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (df.operator(type("A", (), {"__call__": lambda s, x: x}))(), "'A'.*not declared its state"),
        (
            df.operator(state=("a",))(type("B", (), {"__call__": lambda s, x: x, "a": print}))(),
            "'B'.*codec",
        ),
        (
            lambda x: df.operator(lambda a, b: a)(x, df.operator(counting)()),
            "'counting'.*generator",
        ),
    ],
)
def test_state_that_cannot_be_known_is_refused_by_name(node, message):
    with objects(node).open_static_stream() as stream:
        with pytest.raises(df.GraphError, match=message):
            stream.snapshot()
        assert stream.step({"x": 1}) == {"y": [1]}


@pytest.mark.parametrize(
    ("build", "shape", "message"),
    [
        (accumulate, (3,), r"'accumulate/memorize' is .*\(3,\) here, and .*\(2,\) in the snapshot"),
        (lambda x: accumulate(x, name="b"), (2,), "no state for node 'b/memorize'"),
        (lambda x: x + 1, (2,), r"state for \['accumulate/memorize'\], which the graph has no"),
    ],
)
def test_a_snapshot_that_does_not_fit_says_what_differs(build, shape, message, backend):
    with df.compile(graph_of(accumulate, (2,))).open_static_stream() as stream:
        data = stream.snapshot()
    with pytest.raises(df.InputError, match=message):
        df.compile(graph_of(build, shape), backend).open_static_stream(restore=data)
    df.compile(graph_of(lambda x: flow.stack(accumulate(x) * 2, 2), (2,))).run_static(
        {"x": []}, restore=data
    )


def skewed(feeds, rng):
    """Steps in which each input keeps its own pace, so that tokens wait at the joins."""
    left, steps = {name: list(tokens) for name, tokens in feeds.items()}, []
    paces = {name: rng.choice([0.1, 0.5, 1]) for name in left}
    while any(left.values()):
        steps.append({n: t.pop(0) for n, t in left.items() if t and rng.random() < paces[n]})
    return [step for step in steps if step]


@pytest.mark.parametrize("seed", range(40))
def test_tokens_inside_a_region_are_restored_and_stored_again(seed):
    recipe, rng = random_recipe(seed), random.Random(seed)
    programs = [compiled(seed, name) for name in ("numpy", "native", "native", "numpy", "native")]
    steps, data, results = skewed(recipe.feeds(), rng), None, []
    cuts = sorted(rng.randint(0, len(steps)) for _ in programs)
    for program, start, end in zip(programs, [0, *cuts], cuts, strict=False):
        with program.open_static_stream(restore=data, parameters=recipe.parameters()) as stream:
            results += map(stream.step, steps[start:end])
            data = stream.snapshot()
    with program.open_static_stream(restore=data) as stream:
        results += [*map(stream.step, steps[cuts[-1] :]), stream.finish()]
    whole = step_static(programs[0], recipe.feeds(), recipe.parameters())
    assert_close(joined(program, results), whole)


@pytest.fixture(scope="module")
def joins():
    return {name: df.compile(joining_graph((3,)), name) for name in ("numpy", "native")}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([], [lambda s: s.reset()]),
        ([lambda s: s.reset("total")], []),
        ([], [lambda s: s.reset("total")]),
    ],
)
def test_a_reset_reaches_tokens_inside_a_region(joins, before, after):
    first = [*rows("a", 3, 3, 3), *rows("b", 3, 3), *before]
    rest = [*after, *rows("c", 3, 3), *rows("abc", 3, 3, 3, 3)]
    (_, whole), (data,) = play(joins["numpy"], first, rest)
    (outputs,), _ = play(joins["native"], rest, restore=data)
    assert len(whole["y"]) >= 4
    assert_stored_close(outputs, whole)


def test_an_input_may_have_ended_inside_a_region(joins):
    async def main():
        async with open_stream(joins["numpy"]) as stream:
            for step in [*rows("a", 3, 3, 3), *rows("b", 3)]:
                await stream.step(step)
            await stream.end("a")
            await trio.sleep(1)
            return await stream.snapshot()

    rest = [*rows("c", 3), *rows("bc", 3, 3, 3)]
    (whole,), _ = play(joins["numpy"], rest, restore=in_trio(main))
    (early, late), (data,) = play(joins["native"], rest[:1], rest[1:], restore=in_trio(main))
    assert len(whole["y"]) == 3
    assert_stored_close({"y": early["y"] + late["y"]}, whole)
    assert_stored_close(play(joins["numpy"], rest[1:], restore=data)[0][0], late)


def test_a_node_that_feeds_only_an_ended_one_holds_up_nothing():
    graph = graph_of(lambda x, y: -(abs(x) + y), inputs="xy")

    async def main():
        async with open_stream(df.compile(graph, "numpy", capacity=1)) as stream:
            for number in (1.0, 2.0):
                await stream.send({"x": number, "y": number})
            await stream.send({"x": 3.0})
            await stream.end("y")
            await trio.sleep(1)
            return await stream.snapshot()

    data = in_trio(main)
    assert list(snapshot.parse(data).finished) == ["add"]
    assert df.compile(graph).run_static({"x": [], "y": []}, restore=data) == {"y": [-2, -4]}


def test_the_machine_code_takes_over_once_the_nodes_are_level(joins, monkeypatch):
    _, (data,) = play(joins["numpy"], rows("a", 3, 3), [])
    with joins["native"].open_static_stream(restore=data) as stream:
        assert [len(stream.step(step)["y"]) for step in rows("bc", 3, 3)] == [1, 1]
        monkeypatch.setattr(Backlog, "execute", None)
        assert len(stream.step(*rows("abc", 3))["y"]) == 1


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_snapshot_of_version_1_restores_on_the_other_back_end(name, backend):
    writer = "numpy" if backend == "native" else "native"
    data = (FOLDER / f"{name}.{writer}.snapshot").read_bytes()
    (outputs,), _ = play(stored_program(name, backend), SCENARIOS[name].after, restore=data)
    # Either way, the tokens that wait at a join have met the gain that was set before them.
    assert_stored_close(outputs, expected(name, "numpy", "after"))


@pytest.mark.parametrize("writer", ["numpy", "native"])
def test_a_snapshot_of_version_1_with_full_channels_restores(writer, backend):
    data = (FOLDER / f"held_up.{writer}.snapshot").read_bytes()
    (outputs,), _ = play(stored_program("phone", backend), [], restore=data)
    assert_stored_close(outputs, json.loads((FOLDER / "held_up.json").read_text()))


def test_kinds_are_compared_on_what_both_sides_know():
    stored = Kind("frame", {"size": 4}, "float32", [4, None])
    assert stored.agrees_with(Kind("frame", {"size": 4, "new": 1}, "float32", [4, 2]))
    for change in (
        {"operator": "hops"},
        {"settings": {"size": 5}},
        {"dtype": "int16"},
        {"shape": [4]},
        {"shape": [5, 2]},
    ):
        assert not stored.agrees_with(attrs.evolve(stored, **change))


@df.operator(state=("held", "last"))
class Hold:
    def __init__(self):
        self.held, self.last = [], None

    def __call__(self, x):
        found = [self.last is each for each in self.held[-1:]]
        self.held.append(x)
        self.last = x
        return found, self.held[0]


def test_everyday_state_is_restored_with_its_sharing():
    program = objects(Hold())
    with program.open_static_stream() as stream:
        stream.step({"x": copy.deepcopy(SAMPLES)})
        data = stream.snapshot()
    ((shared, first),) = program.run_static({"x": [0]}, restore=data)["y"]
    assert shared == [True]
    assert not list(codec.differences(SAMPLES, first))


def test_a_class_that_is_gone_is_refused_by_name():
    program = objects(Hold())
    with program.open_static_stream() as stream:
        stream.step({"x": Point(1.0)})
        data = resealed(stream.snapshot().replace(b":Point", b":Paint"))
    with pytest.raises(df.InputError, match="node 'Hold' cannot come back whole: the class Paint"):
        program.open_static_stream(restore=data)


def resealed(data):
    return data[:12] + zlib.crc32(data[16:]).to_bytes(4, "little") + data[16:]


def fuzz(seed, rounds):
    """How many snapshots were refused, of some that were damaged behind a right checksum."""
    rng, refused = random.Random(seed), 0
    for _ in range(rounds):
        name = rng.choice(["fixed_joins", "steering", "model"])
        data = (FOLDER / f"{name}.numpy.snapshot").read_bytes()
        data = rng.choice([data, snapshot.dump(snapshot.parse(data))])
        data = resealed(data[:16] + damaged(data[16:], rng))
        try:
            with stored_program(name, "native").open_static_stream(restore=data):
                pass
        except df.InputError:
            refused += 1
    return refused


def test_a_damaged_snapshot_is_restored_or_refused():
    assert fuzz(0, 300) > 150


@pytest.mark.parametrize("place", ["parameters", "states", "queues"])
def test_shared_lists_are_not_made_an_array(joins, place):
    vast = functools.reduce(lambda x, _: [x, x], range(50), 1.0)
    stored = snapshot.parse((FOLDER / "fixed_joins.numpy.snapshot").read_bytes())
    changed = {"gain": vast, "total": {"held": [vast] * 2}, "first[0]": [vast]}
    kept = {key: changed.get(key, value) for key, value in getattr(stored, place).items()}
    data = snapshot.dump(attrs.evolve(stored, **{place: kept}))
    with pytest.raises(df.InputError, match="share so many parts|expected an array, got list"):
        joins["numpy"].open_static_stream(restore=data)


def test_a_stream_that_began_with_a_backlog_replays(joins, tmp_path):
    data = (FOLDER / "fixed_joins.numpy.snapshot").read_bytes()
    play(joins["native"], SCENARIOS["fixed_joins"].after, restore=data, record=tmp_path / "a.mcap")
    report = df.replay(tmp_path / "a.mcap", joins["native"])
    assert (report.matches, len(report.outputs["y"])) == (True, 5)


def test_state_with_shared_references_is_not_multiplied_out():
    program = objects(Hold())
    with program.open_static_stream() as stream:
        stream.step({"x": functools.reduce(lambda x, _: [x, x], range(50), 1.0)})
        data = stream.snapshot()
    ((_, first),) = program.run_static({"x": [0]}, restore=data)["y"]
    shared = first[0] is first[1]  # kept out of the assertion, which would print it
    assert shared


def test_a_region_of_one_input_loses_no_token_as_it_takes_over_from_its_backlog():
    program = df.compile(graph_of(lambda x: (x + 1) * 2))
    with program.open_static_stream() as stream:
        empty = snapshot.parse(stream.snapshot())
    queues = {"add[0]": [np.float32(10)], "multiply[0]": [np.float32(5)]}
    data = snapshot.dump(attrs.evolve(empty, queues=queues))
    assert program.run_static({"x": [0.0]}, restore=data) == {"y": [10, 22, 2]}
