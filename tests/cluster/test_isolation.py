"""On a cluster too, a stream's data is its own, and so are its failures."""

import contextlib
import contextvars
import sys

import numpy as np
import pytest

import dataflow as df
from dataflow import flow
from tests.cluster.simulation import simulated
from tests.cluster.test_streams import one_stream
from tests.running import objects

ARRAYS = {
    "numbers": np.arange(4),
    "strided": np.arange(8)[::2],
    "dates": np.arange(4).astype("datetime64[D]"),
    "text": np.array(list("abcd")),
    "rows": np.arange(4).astype([("a", "i4"), ("when", "datetime64[s]")]),
}


def spoil(token, _):
    with contextlib.suppress(ValueError):
        token["array"][0] = token["array"][1]
    token["seen"].append("spoilt")
    return token


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_no_node_sees_anothers_change_to_a_token_or_a_parameter(array, on_trio):
    graph = df.Graph()
    token = graph.input("x", dtype=object)
    setting = graph.parameter("setting", {"array": array, "seen": []}, dtype=object)
    look = df.operator(lambda token, _: (token["array"].tolist(), token["seen"]))
    for name, value in ("token", token), ("setting", setting):
        graph.output(name, look(value, df.operator(spoil)(value, token)))

    async def main():
        async with one_stream(on_trio, df.compile(graph, "numpy")) as stream:
            return await stream.step({"x": {"array": array, "seen": []}})

    untouched = [(array.tolist(), [])]
    assert on_trio(main) == {"token": untouched, "setting": untouched}


def test_a_buffer_may_be_reused_as_soon_as_it_is_sent(on_trio):
    async def main():
        buffer, notes = np.zeros(1), []
        async with one_stream(on_trio, objects(lambda x: x)) as stream:
            for number in range(3):
                buffer[0], notes[:] = number, [number]
                await stream.send({"x": (buffer, notes)})
            return (await stream.finish())["y"]

    assert [(a.tolist(), notes) for a, notes in on_trio(main)] == [([n], [n]) for n in range(3)]


def test_each_stream_has_its_own_memory_on_a_worker_that_they_share(on_trio):
    @df.operator
    def remember(x, history):
        history[x] = history.get(x, 0) + 1
        return history

    def build(x):
        memory = flow.memorize({})
        return memory.feed(remember(x, memory.previous))

    async def main():
        async with simulated(on_trio, objects(build), workers=1) as supervisor:
            for name in "ab":
                async with supervisor.open_stream() as stream:
                    (first,) = (await stream.step({"x": name}))["y"]
                    first["reader"] = 1
                    assert await stream.step({"x": name}) == {"y": [{name: 2}]}

    on_trio(main)


CALLER = contextvars.ContextVar("caller", default=None)


def swap_caller(name):
    before = CALLER.get()
    CALLER.set(name)
    return before


def test_a_context_variable_that_a_node_sets_stays_in_its_stream(on_trio):
    program = objects(df.operator(lambda x: swap_caller(x)))

    async def main():
        async with simulated(on_trio, program, workers=1) as supervisor:
            async with supervisor.open_stream() as one, supervisor.open_stream() as other:
                return [await one.step({"x": "one"}), await other.step({"x": "other"})]

    assert on_trio(main) == [{"y": [None]}] * 2


def test_a_node_that_exits_ends_its_stream_and_not_its_worker(on_trio):
    program = objects(df.operator(lambda x: sys.exit(3) if x == "exit" else x))

    async def main():
        async with simulated(on_trio, program, workers=1) as supervisor:
            async with supervisor.open_stream() as one, supervisor.open_stream() as other:
                with pytest.raises(df.NodeError, match="SystemExit"):
                    await one.step({"x": "exit"})
                assert await other.step({"x": 1}) == {"y": [1]}
            assert len(supervisor.cluster.actors) == 1

    on_trio(main)
