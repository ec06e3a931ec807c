"""Calls on a worker thread give the static scheduler's results, whatever comes meanwhile."""

import functools

import numpy as np
import pytest

import dataflow as df
from dataflow import flow
from dataflow.actors.batching import Batcher
from dataflow.actors.workers import Workers
from dataflow.compiler import cost
from tests.running import bits

CONTROLS = {
    "set": lambda stream: stream.set(gain=3.0),
    "reset": lambda stream: stream.reset(),
}


@pytest.fixture(autouse=True)
def held(monkeypatch):
    """Every call counts as long, and waits in this list until the test makes it."""
    calls = []
    for rate in ("MULTIPLY_ADD", "ELEMENT", "WEIGHT"):
        monkeypatch.setattr(cost, f"_SECONDS_PER_{rate}", 1.0)
    monkeypatch.setattr(Batcher, "_predict", lambda self, estimate: estimate)
    monkeypatch.setattr(Workers, "start", lambda self, *steps: calls.append(steps))
    return calls


@functools.cache
def running_sum(backend):
    graph, total = df.Graph(), flow.memorize(np.zeros(2, "float32"))
    scaled = graph.input("x", (2,)) * graph.parameter("gain", np.float32(2))
    graph.output("y", total.feed(total.previous + scaled))
    return df.compile(graph, backend)


async def beside_a_worker(on, held, work):
    """Each call takes a second. Returns how many there were."""
    is_done, count = False, 0

    async def owner():
        nonlocal is_done
        await work()
        is_done = True

    async def worker():
        nonlocal count
        while not is_done:
            await on.sleep(1)
            if held:
                count += 1
                for step in held.pop(0):
                    step()

    await on.gather(owner, worker)
    return count


@pytest.mark.parametrize("pause", [0, 0.5, 1.5, 2.5])
@pytest.mark.parametrize("control", CONTROLS)
def test_a_control_event_falls_between_the_sends(control, pause, on, backend, held, tmp_path):
    program, got, path = running_sum(backend), {}, tmp_path / "run.mcap"
    with program.open_static_stream() as static:
        expected = static.step({"x": [1, 2]})["y"] + static.step({"x": [3, 4]})["y"]
        CONTROLS[control](static)
        expected += static.step({"x": [5, 6]})["y"]

    async def work():
        async with on.stream(program, record=path) as stream:
            await stream.send({"x": [1, 2]})
            await stream.send({"x": [3, 4]})
            await on.sleep(pause)
            CONTROLS[control](stream)
            await stream.send({"x": [5, 6]})
            got.update(await stream.finish())

    assert on(lambda: beside_a_worker(on, held, work)) >= 2
    assert bits(got) == bits({"y": expected})
    assert df.replay(path, program).matches


@pytest.mark.parametrize("checkpoint", range(4))
def test_a_cancelled_step_and_a_snapshot_lose_nothing(checkpoint, on, backend, held):
    program, tokens, got = running_sum(backend), [[1, 2], [3, 4], [5, 6]], []

    async def work():
        async with on.stream(program) as stream:
            while (sent := stream.accepted["x"]) < 2:
                returned, outputs = await on.cancelled_at(
                    checkpoint, stream.step({"x": tokens[sent]})
                )
                got.extend(outputs["y"] if returned else ())
            await on.cancelled_at(checkpoint, stream.snapshot())
            state = await stream.snapshot()
        async with on.stream(program, restore=state) as stream:
            got.extend((await stream.step({"x": tokens[2]}))["y"])

    assert on(lambda: beside_a_worker(on, held, work)) >= 2
    assert bits({"y": got}) == bits(program.run_static({"x": tokens}))
