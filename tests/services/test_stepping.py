"""Steps of a program that is one region, alone and in batches, among other calls."""

import functools
import random

import numpy as np
import pytest

import dataflow as df
from dataflow.kernels.cpu.kernel import Kernel
from tests.running import listed
from tests.test_memorize_in_meta_operator import accumulate


@functools.cache
def program(backend):
    graph = df.Graph()
    total = accumulate(
        graph.input("x", (2,)) * graph.parameter("gain", 1.0) + graph.input("y", (2,))
    )
    graph.output("total", total)
    graph.output("again", total)
    graph.output("negated", -total)
    return df.compile(graph, backend)


async def random_calls(on, supervisor, seed, record=None):
    rng, got = random.Random(seed), {"total": [], "again": [], "negated": []}
    cancels = random.Random(seed)
    async with supervisor.open_stream(record=record) as stream:
        for number in range(60):
            token, dice = np.full(2, number, rng.choice(["f4"] * 9 + ["f8"])), rng.random()
            if dice < 0.05:
                stream.set(gain=float(rng.randrange(5)))
            elif dice < 0.1:
                await stream.send({"x": token})
                await stream.send({"y": token})
            sent = stream.accepted["x"]
            while stream.accepted["x"] == sent:
                call = stream.step({"x": token, "y": token})
                returned, outputs = await on.cancelled_at(cancels.choice([0, 9, 9]), call)
                for name in got if returned else ():
                    got[name] += outputs[name]
        tail = await stream.finish()
        return listed({name: got[name] + tail[name] for name in got}), stream.accepted


@pytest.mark.parametrize("streams", [1, 7])
def test_it_gives_what_numpy_gives(streams, on, monkeypatch):
    lanes, run = [1], Kernel.run
    monkeypatch.setattr(Kernel, "run", lambda *a: lanes.append(len(a[1])) or run(*a))
    results = {}

    async def main():
        async def client(backend, supervisor, seed):
            results[backend, seed] = await random_calls(on, supervisor, seed)

        for backend in ("numpy", "native"):
            async with on.open_supervisor(program(backend)) as supervisor:
                await on.gather(
                    *(functools.partial(client, backend, supervisor, n) for n in range(streams))
                )

    on(main)
    assert (max(lanes) > 1) == (streams > 1)
    for seed in range(streams):
        assert results["native", seed] == results["numpy", seed]


def test_its_steps_are_recorded(on, tmp_path):
    async def main():
        async with on.open_supervisor(program("native")) as supervisor:
            calls = (
                functools.partial(random_calls, on, supervisor, n, tmp_path / str(n))
                for n in range(3)
            )
            await on.gather(*calls)

    on(main)
    for number in range(3):
        report = df.replay(tmp_path / str(number), program("native"))
        assert (report.matches, report.compared >= 120) == (True, True)


async def test_it_warns_of_nan_counts_firings_and_refuses_bad_tokens():
    ones = np.ones(2, np.float32)
    async with (
        df.open_supervisor(program("native")) as supervisor,
        supervisor.open_stream() as stream,
    ):
        for _ in range(5):
            await stream.step({"x": ones, "y": ones})
        with pytest.raises(df.InputError, match=r"takes float32 of shape \(2,\)"):
            await stream.step({"x": ones[:1], "y": ones})
        with pytest.warns(df.NaNWarning):
            assert len((await stream.step({"x": ones * np.nan, "y": ones}))["total"]) == 1
        assert [node.firings for node in stream.statistics().nodes.values()] == [6]


async def test_a_first_step_delivers_restored_output_and_rules_out_iteration():
    ones = {"x": np.ones(2, np.float32), "y": np.ones(2, np.float32)}
    async with df.open_supervisor(program("native")) as supervisor:
        async with supervisor.open_stream() as stream:
            await stream.step(ones)
            with pytest.raises(df.UsageError, match="cannot be mixed"):
                await anext(stream)
            await stream.send(ones)
            snapshot = await stream.snapshot()
        async with supervisor.open_stream(restore=snapshot) as stream:
            assert listed(await stream.step(ones))["total"] == [[4, 4], [6, 6]]
