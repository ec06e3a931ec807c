"""Graphs that cannot run: those refused by `compile`, and those found from the counters."""

import numpy as np
import pytest

import dataflow as df
from dataflow import flow, ops, signal
from tests.running import floats, graph_of, listed


def block_loop(x, delay):
    state = flow.memorize(0.0, delay=delay, name="state")
    return state.feed(flow.pop(flow.stack(x + state.previous, 3, name="block")))


def test_inconsistent_rates_name_the_nodes_and_rates(backend):
    graph = graph_of(lambda x: flow.stack(x, 3, name="three") + x)
    with pytest.raises(df.GraphError, match=r"(?s)inconsistent rates.*'three', which takes 3"):
        df.compile(graph, backend)


def test_a_cycle_needs_enough_initial_tokens(backend):
    with pytest.raises(df.GraphError, match=r"(?s)too few initial.*'block', which takes 3.*delay="):
        df.compile(graph_of(lambda x: block_loop(x, 2)), backend)
    program = df.compile(graph_of(lambda x: block_loop(x, 3)), backend)
    assert listed(program.run_static({"x": floats(6)})) == {"y": [0, 1, 2, 3, 5, 7]}


def test_a_memorize_must_be_fed(backend):
    graph = graph_of(lambda x: x + flow.memorize(0.0, name="idle").previous)
    with pytest.raises(df.GraphError, match=r"'idle' \(.*test_rates.py:\d+\).*never fed.*\.feed"):
        df.compile(graph, backend)


def test_a_cycle_must_pass_through_previous():
    graph = df.Graph()
    memory = flow.memorize(0.0)
    total = ops.add(graph.input("x", ()), memory._node.outputs[0], name="total")
    graph.output("y", memory.feed(total))
    with pytest.raises(df.GraphError, match=r"cycle with no Memorize.*'total'.*flow.memorize"):
        df.compile(graph)


def test_an_output_must_be_able_to_end(backend):
    def endless():
        count = flow.memorize(0)
        return count.feed(count.previous + 1)

    with pytest.raises(df.GraphError, match="would never end"):
        df.compile(graph_of(endless, inputs=""), backend)


def test_a_cycle_that_runs_dry_is_reported_with_its_counters(backend, run):
    @df.operator(shape=(None,), dtype="float32")
    def only_small(x):
        return x[None][: int(x < 3)]

    def build(x):
        state = flow.memorize(0.0, name="state")
        return state.feed(flow.pop(only_small(ops.add(x, state.previous, name="add"))))

    with pytest.raises(df.DeadlockError) as caught:
        run(df.compile(graph_of(build), backend), {"x": floats(6)})
    assert {"add", "state"} <= set(caught.value.actors)
    assert "state.previous -> add[1]: produced 3, consumed 3, required 1" in str(caught.value)
    assert listed(caught.value.outputs) == {"y": [0, 1]}


def lagging(x):
    """One path holds back 100 samples, which the other must queue."""
    return flow.pop(x) + flow.pop(signal.frame(x, 100))


def test_a_full_channel_grows(backend, run):
    program = df.compile(graph_of(lagging, (None,)), backend, capacity=2)
    outputs = run(program, {"x": list(np.ones((200, 1)))})
    assert listed(outputs) == {"y": [2] * 200}


def test_a_sender_goes_on_once_a_late_reader_has_emptied_its_other_channel(on):
    graph = graph_of(lambda x, y: {"same": x, "sum": x + y}, inputs="xy")

    async def main():
        async def send():
            for token in floats(2):
                await stream.send({"x": token})
            await stream.end()

        async def read():
            await on.sleep(1)
            assert [token async for token in stream.read("same")] == floats(2)

        with pytest.warns(df.LeftoverWarning):
            async with on.stream(df.compile(graph, "numpy", capacity=1)) as stream:
                await on.gather(send, read)

    on(main)


def test_each_input_grows_in_turn_as_it_leads_the_other(on):
    program = df.compile(graph_of(lambda x, y: x + y, inputs="xy"), "numpy", capacity=1)

    async def main():
        async with on.stream(program) as stream:
            sums = [(await stream.step({name: 1.0}))["y"] for name in "xxyyyyxx"]
        assert sums == [[], [], [2], [2], [], [], [2], [2]]

    on(main)


@pytest.mark.parametrize("way", ["run_static", "step"])
def test_growth_stops_at_the_limit(way, backend):
    program = df.compile(graph_of(lagging, (None,)), backend, capacity=2, max_capacity=16)
    chunks = list(np.ones((200, 1)))

    def step():
        with program.open_static_stream() as stream:
            for chunk in chunks:
                stream.step({"x": chunk})

    with pytest.raises(df.DeadlockError, match=r"(?s)waits for room.*limit of 16.*max_capacity="):
        step() if way == "step" else program.run_static({"x": chunks})
