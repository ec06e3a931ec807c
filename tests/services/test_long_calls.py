"""Calls on a worker thread give the static scheduler's results, whatever comes meanwhile."""

import contextlib
import functools

import numpy as np
import pytest

import dataflow as df
from dataflow import flow
from dataflow.actors import control
from dataflow.actors.batching import Batcher
from dataflow.actors.workers import Workers
from dataflow.compiler import cost
from tests.cluster.simulation import simulated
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


@functools.cache
def gated_sum(backend):
    graph, total = df.Graph(), flow.memorize(np.zeros(2, "float32"))

    @df.operator(shape=(2,), dtype="float32")
    def gate(x):
        return x

    graph.output("y", total.feed(total.previous + gate(graph.input("x", (2,)))))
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
@pytest.mark.parametrize("event", CONTROLS)
def test_a_control_event_falls_between_the_sends(event, pause, on, backend, held, tmp_path):
    program, got, path = running_sum(backend), {}, tmp_path / "run.mcap"
    with program.open_static_stream() as static:
        expected = static.step({"x": [1, 2]})["y"] + static.step({"x": [3, 4]})["y"]
        CONTROLS[event](static)
        expected += static.step({"x": [5, 6]})["y"]

    async def work():
        async with on.stream(program, record=path) as stream:
            await stream.send({"x": [1, 2]})
            await stream.send({"x": [3, 4]})
            await on.sleep(pause)
            CONTROLS[event](stream)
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


@pytest.mark.parametrize("pause", [0.5, 1.5])
def test_an_interrupt_drops_the_call_and_its_state(pause, on, backend, held):
    program, got = gated_sum(backend), {}

    async def work():
        async with on.stream(program) as stream:
            await stream.send({"x": [1, 2]})
            await stream.send({"x": [3, 4]})
            await on.sleep(pause)
            stream.interrupt("gate")
            await stream.send({"x": [5, 6]})
            got.update(await stream.finish())

    assert on(lambda: beside_a_worker(on, held, work)) >= 2
    assert bits(got) == bits(program.run_static({"x": [[5, 6]]}))


def test_a_stream_that_leaves_during_a_call_harms_no_other(on, backend, held):
    program, tokens, got = running_sum(backend), [[1, 2], [3, 4]], {}

    async def work():
        async with on.open_supervisor(program) as service, service.open_stream() as staying:
            with contextlib.suppress(KeyError):
                async with service.open_stream() as leaving:
                    await leaving.send({"x": [7, 8]})
                    await staying.send({"x": tokens[0]})
                    await on.sleep(0.5)
                    assert held
                    raise KeyError
            await staying.send({"x": tokens[1]})
            got.update(await staying.finish())

    assert on(lambda: beside_a_worker(on, held, work)) >= 2
    assert bits(got) == bits(program.run_static({"x": tokens}))


def test_only_the_long_tokens_leave_the_loop_and_order_is_kept(on, held, monkeypatch):
    monkeypatch.setattr(cost, "_SECONDS_PER_ELEMENT", 1e-6)
    graph = df.Graph()
    graph.output("y", -graph.input("x", (None,)))
    program, got = df.compile(graph, "numpy"), {}
    tokens = [np.arange(size, dtype="float32") for size in (4, 4, 20_000, 4, 20_000, 4)]

    async def work():
        async with on.stream(program) as stream:
            await stream.send({"x": tokens[0]})
            for token in tokens[1:]:
                await stream.send({"x": token})
            got.update(await stream.finish())

    assert on(lambda: beside_a_worker(on, held, work)) == 2
    assert bits(got) == bits({"y": [-token for token in tokens]})


def test_short_calls_go_on_during_a_long_one(on, held, monkeypatch):
    monkeypatch.setattr(cost, "_SECONDS_PER_ELEMENT", 1e-6)
    graph = df.Graph()
    graph.output("y", -graph.input("x", (None,)))
    program = df.compile(graph, "numpy")

    async def work():
        async with on.open_supervisor(program) as service:
            async with service.open_stream() as slow, service.open_stream() as quick:
                await slow.send({"x": np.ones(20_000, "float32")})
                await on.sleep(0.25)
                [negated] = (await quick.step({"x": np.ones(2, "float32")}))["y"]
                assert negated.tolist() == [-1, -1]
                assert len(held) == 1
                assert len((await slow.finish())["y"]) == 1

    assert on(lambda: beside_a_worker(on, held, work)) == 1


def test_a_call_that_is_dropped_warns_of_nothing(on, held, caplog):
    program, got = gated_sum("native"), {}

    async def work():
        async with on.stream(program) as stream:
            await stream.send({"x": [np.nan, 2]})
            await on.sleep(0.5)
            stream.interrupt("gate")
            got.update(await stream.step({"x": [5, 6]}))
            assert not caplog.records
            for _ in range(2):
                with pytest.warns(df.NaNWarning, match="memorize"):
                    await stream.step({"x": [np.nan, 2]})
                stream.reset()

    assert on(lambda: beside_a_worker(on, held, work)) == 4
    assert bits(got) == bits(program.run_static({"x": [[5, 6]]}))


def test_a_short_call_after_a_long_one_still_warns(on, held, monkeypatch):
    async def work():
        async with on.stream(running_sum("native")) as stream:
            await stream.step({"x": [1, 2]})
            monkeypatch.setattr(Batcher, "_predict", lambda self, estimate: 0)
            with pytest.warns(df.NaNWarning):
                await stream.step({"x": [np.nan, 2]})

    assert on(lambda: beside_a_worker(on, held, work)) == 1


def test_a_reset_reaches_a_call_that_began_while_it_waited(on, held, monkeypatch, tmp_path):
    monkeypatch.setattr(control, "MOST_PER_CLAIM", 0)  # it waits for calls, and for no backlog
    graph, total = df.Graph(), flow.memorize(np.zeros(2, "float32"), name="total")
    graph.output("y", total.feed(total.previous + graph.input("x", (2,))))
    graph.output("other", -graph.input("z", (2,)))
    program, got, path = df.compile(graph, "numpy"), {}, tmp_path / "run.mcap"

    async def work():
        async with on.stream(program, record=path) as stream:
            for token in [1, 2], [10, 20], [100, 200]:
                await stream.send({"x": token})
            await on.sleep(0.25)
            await stream.send({"z": [0, 0]})
            await on.sleep(0.25)
            stream.reset("total")
            got.update(await stream.finish())

    on(lambda: beside_a_worker(on, held, work))
    assert np.array(got["y"]).tolist() == [[1, 2], [10, 20], [110, 220]]
    assert df.replay(path, program).matches


def test_a_flight_recording_that_starts_and_ends_within_calls_replays(on, backend, held, tmp_path):
    program, tokens = running_sum(backend), [[n, 1] for n in range(12)]
    flight = df.FlightRecorder(tmp_path / "run.mcap", seconds=4)

    async def work():
        async with on.stream(program, record=flight) as stream:
            for token in tokens:
                await stream.send({"x": token})
            for _ in range(8):
                await anext(stream)
            await on.sleep(0.5)
            assert held
            flight.save()
            await stream.finish()

    on(lambda: beside_a_worker(on, held, work))
    report = df.replay(flight.saved[0], program)
    assert report.matches, str(report)
    whole, kept = bits(program.run_static({"x": tokens}))["y"], bits(report.outputs)["y"]
    assert kept
    assert whole[0] not in kept
    assert kept == whole[whole.index(kept[0]) :][: len(kept)]


@pytest.mark.parametrize("pause", [0.5, 1.5, 2.5])
@pytest.mark.parametrize("event", ["kill", "drain", *CONTROLS])
def test_on_a_cluster_nothing_is_lost_or_repeated(event, pause, on, backend, held, tmp_path):
    program, got, path = running_sum(backend), {}, tmp_path / "run.mcap"
    with program.open_static_stream() as static:
        expected = static.step({"x": [1, 2]})["y"] + static.step({"x": [3, 4]})["y"]
        if event in CONTROLS:
            CONTROLS[event](static)
        expected += static.step({"x": [5, 6]})["y"]

    async def work():
        async with simulated(on, program) as service, service.open_stream(record=path) as stream:
            await stream.send({"x": [1, 2]})
            await stream.send({"x": [3, 4]})
            await on.sleep(pause)
            if event == "kill":
                service.cluster.kill(stream.worker)
            elif event == "drain":
                await service.drain(stream.worker)
            else:
                CONTROLS[event](stream)
            await stream.send({"x": [5, 6]})
            got.update(await stream.finish())

    assert on(lambda: beside_a_worker(on, held, work)) >= 2
    assert bits(got) == bits({"y": expected})
    assert df.replay(path, program).matches


@pytest.mark.parametrize("event", ["nothing", "set", "unchain"])
def test_a_tape_follows_long_calls(event, on, backend, held):
    program, tape = running_sum(backend), df.Tape(wrt=["gain"])

    async def work():
        async with on.stream(program, tapes=[tape]) as stream:
            await stream.send({"x": [1, 2]})
            await on.sleep(0.5)
            assert held
            if event == "set":
                stream.set(gain=3.0)
            elif event == "unchain":
                tape.unchain()
            await stream.send({"x": [3, 4]})
            await stream.finish()

    assert on(lambda: beside_a_worker(on, held, work)) == 4
    assert tape.backward("y")["gain"] == (1 + 2) * 2 + (3 + 4)
