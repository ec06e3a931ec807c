"""Channels are bounded in bytes, and no result depends on the bound."""

import itertools

import numpy as np
import pytest

import dataflow as df
from dataflow import flow
from tests.running import graph_of, objects

MEGABYTE = np.zeros(1 << 18, "float32")
HEAVY = {
    "fixed": (MEGABYTE.shape, "float32", MEGABYTE),
    "varying": ((None,), "float32", MEGABYTE),
    "bytes": (None, bytes, MEGABYTE.tobytes()),
    "dict": (None, object, {"audio": [MEGABYTE]}),
}


@pytest.mark.parametrize("kind", HEAVY)
def test_a_sender_of_heavy_tokens_waits_for_its_reader(kind, on):
    shape, dtype, token = HEAVY[kind]
    program = df.compile(graph_of(lambda x: x, shape, dtype), "numpy")

    async def main():
        async with on.stream(program) as stream:
            with on.within(1):
                for _ in range(64):
                    await stream.send({"x": token})
            return stream.accepted["x"]

    assert 15 <= on(main) <= 17


def test_a_stack_of_heavy_tokens_grows_its_channel(run):
    graph = graph_of(lambda x: flow.stack(x, 8), (2048,))
    tokens = np.arange(16 * 2048, dtype="float32").reshape(16, 2048)
    outputs = run(df.compile(graph, "numpy", capacity_bytes=1), {"x": list(tokens)})
    assert np.array_equal(outputs["y"], tokens.reshape(2, 8, 2048))


def test_the_error_at_the_limit_names_a_remedy_that_works():
    def join(most):
        pair = df.operator(lambda a, b: b)
        program = objects(pair, "ab", capacity_bytes=8192, max_capacity_bytes=most)
        with program.open_static_stream() as stream:
            for _ in range(8):
                stream.step({"a": bytes(8192)})
            return [stream.step({"b": n})["y"][0] for n in range(8)]

    with pytest.raises(df.DeadlockError, match="raise max_capacity_bytes="):
        join(16384)
    assert join(1 << 20) == list(range(8))


@pytest.mark.parametrize("option", ["capacity_bytes", "max_capacity_bytes"])
@pytest.mark.parametrize("value", [0, -1, 1.5, "1", None])
def test_a_bad_bound_is_refused(option, value):
    with pytest.raises(df.DataflowError, match=option):
        objects(lambda x: x, **{option: value})


@pytest.mark.parametrize("every", [3, 10**6])
def test_an_output_for_rare_cases_does_not_keep_its_node_to_short_claims(every):
    calls = []

    @df.operator(outputs=("all", "rare"))
    def sort(x):
        calls.append("sort")
        return x, df.NOTHING if (x + 1) % every else x

    def build(x):
        usual, rare = sort(x)
        df.operator(outputs=())(lambda x: calls.append("next"))(usual)
        df.operator(outputs=())(lambda x: None)(rare)

    objects(build).run_static({"x": range(500)})
    assert max(len(list(run)) for name, run in itertools.groupby(calls) if name == "sort") > 32
