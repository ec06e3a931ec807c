import random
import subprocess
import sys

import numpy as np
import pytest

import dataflow as df
from dataflow import flow, signal
from tests.random_graphs import random_recipe
from tests.running import bits, graph_of, joined, listed, objects, rounds, step_static
from tests.services.test_steering import CASES
from tests.shared import ROOT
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
        try:
            assert_close(broken_run(program, other, steps, cut, parameters), whole)
        except df.InputError as error:
            assert backend == "numpy"
            assert "inside the native region" in str(error)  # noqa: PT017


@pytest.mark.parametrize("case", CASES)
def test_steering_nodes_go_on_from_any_cut(case, backend):
    build, expected = CASES[case]
    program, steps = df.compile(graph_of(build), backend), [{"x": float(n)} for n in range(5)]
    for cut in range(6):
        assert listed(broken_run(program, program, steps, cut)) == {"y": expected}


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


def test_tokens_inside_a_region_are_refused_by_name():
    graph = graph_of(lambda x, y: df.ops.add(-x, y, name="join"), inputs="xy")
    with df.compile(graph, "numpy").open_static_stream() as stream:
        stream.step({"x": 1.0})
        data = stream.snapshot()
    with pytest.raises(df.InputError, match=r"'join\[0\]', inside the native region.*numpy back"):
        df.compile(graph).open_static_stream(restore=data)
