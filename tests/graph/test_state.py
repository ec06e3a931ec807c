"""Control flow, cells and generic nodes under snapshots and control events."""

import itertools

import numpy as np
import pytest
import trio

import dataflow as df
from dataflow import flow
from tests.running import graph_of, listed, open_stream

df.register_kernel("numpy", "Halve", lambda x: x / 2)
df.register_kernel("native", "Halve", lambda x: x / 2)
halve = df.GenericOperator("Halve", ["x"], shape_rule=df.GenericOperator.same_as_inputs)
TOKENS = [[-1, 2], [-3, 1], [2, 2], [1, -4], [-2, 0], [5, 1]]


def running_sum(x, delay=1):
    total = flow.memorize(np.zeros(x.shape, x.dtype), delay=delay, name="total")
    return total.feed(total.previous + x)


def stateful():
    """Small whole numbers and halves, which both back ends compute exactly."""
    graph = df.Graph()
    x, gain = graph.input("x", (2,)), graph.parameter("gain", 1.0)

    def step(i, y):
        return i + 1, flow.cond(x[0] > 0, lambda: running_sum(y, 2), lambda: y * gain, name="pick")

    graph.output("loop", flow.while_loop(lambda i, _: i < 3, step, 0, halve(x), name="loop")[1])
    graph.output("scan", flow.scan(lambda _, row: (None, running_sum(row)), None, x)[1])
    graph.output("cell", flow.rnn(x, np.eye(2), np.eye(2), activation=abs))
    return graph


@pytest.fixture(scope="module")
def programs():
    return [df.compile(stateful(), backend) for backend in ("numpy", "native")]


def steps(stream, tokens):
    return [listed(stream.step({"x": token})) for token in tokens]


@pytest.mark.parametrize("cut", range(len(TOKENS)))
def test_a_snapshot_restores_on_either_back_end(programs, cut):
    for first, second in itertools.product(programs, repeat=2):
        with first.open_static_stream() as stream:
            steps(stream, TOKENS[:cut])
            snapshot = stream.snapshot()
            expected = steps(stream, TOKENS[cut:])
        with second.open_static_stream(restore=snapshot) as stream:
            assert steps(stream, TOKENS[cut:]) == expected


@pytest.mark.parametrize("node", [None, "loop", "loop/body/pick", "loop/body/pick/true/total"])
def test_reset_reaches_into_bodies(programs, node):
    for program in programs:
        with program.open_static_stream() as stream:
            first = steps(stream, TOKENS)
            stream.reset(node)
            again = steps(stream, TOKENS)
        assert [out["loop"] for out in again] == [out["loop"] for out in first]
        assert (again == first) == (node is None)


def test_set_reaches_into_bodies(programs):
    for program in programs:
        with program.open_static_stream() as stream:
            assert steps(stream, [[-2, 4]])[0]["loop"] == [[-1, 2]]
            stream.set(gain=2.0)
            assert steps(stream, [[-2, 4]])[0]["loop"] == [[-8, 16]]


def long_count(backend):
    def build(x):
        def step(i, _):
            return i + 1, running_sum(i * 0 + 1)

        return flow.while_loop(lambda i, _: i < x, step, 0.0, 0.0, name="loop")[1]

    return df.compile(graph_of(build), backend)


async def begin(stream, iterations):
    await stream.send({"x": iterations})
    for _ in range(4):
        await trio.lowlevel.checkpoint()


async def drained(stream):
    await stream.end()
    return [token async for _, token in stream]


async def test_a_reset_in_mid_loop_applies_from_the_next_firing(backend):
    async with open_stream(long_count(backend)) as stream:
        await begin(stream, 3000)
        stream.reset()
        await stream.send({"x": 2})
        assert await drained(stream) == [3000, 2]


async def test_an_interrupt_drops_the_loop_in_hand(backend):
    async with open_stream(long_count(backend)) as stream:
        await begin(stream, 900_000)
        stream.interrupt("loop")
        await stream.send({"x": 2})
        assert await drained(stream) == [2]


def test_a_recording_with_control_events_replays_on_either_back_end(programs, tmp_path):
    for number, first in enumerate(programs):
        with first.open_static_stream(record=tmp_path / f"{number}.mcap") as stream:
            steps(stream, TOKENS[:3])
            stream.set(gain=2.0)
            steps(stream, TOKENS[3:])
            stream.reset("loop")
            steps(stream, TOKENS)
            stream.finish()
        for second in programs:
            report = df.replay(tmp_path / f"{number}.mcap", second)
            assert report.matches
            assert len(report.outputs["loop"]) == 2 * len(TOKENS)


def test_replay_does_not_call_an_impure_function_in_a_body(backend, tmp_path):
    calls = itertools.count()
    ticket = df.operator(lambda x: x + next(calls), shape=(), pure=False)
    program = df.compile(graph_of(lambda x: flow.cond(x > 0, ticket, abs, x)), backend)
    with program.open_static_stream(record=tmp_path / "run.mcap") as stream:
        assert steps(stream, [1, -1, 1]) == [{"y": [1]}, {"y": [1]}, {"y": [2]}]
        stream.finish()
    assert df.replay(tmp_path / "run.mcap", program).matches
    assert next(calls) == 2


@pytest.mark.parametrize("event", ["reset", "interrupt"])
async def test_an_event_in_mid_loop_replays(backend, event, tmp_path):
    program = long_count(backend)
    async with open_stream(program, record=tmp_path / "run.mcap") as stream:
        await begin(stream, 3000)
        getattr(stream, event)("loop")
        await stream.send({"x": 2})
        delivered = await drained(stream)
    report = df.replay(tmp_path / "run.mcap", program)
    assert (report.matches, report.outputs["y"]) == (True, delivered)
